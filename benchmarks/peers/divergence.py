"""Measure how far our int8 and int4, and llama.cpp's Q8_0 and Q4_K_M, diverge from fp32, on real text.

Run from the repository's root: python -m benchmarks.peers.divergence
"""

from __future__ import annotations

import hashlib
import logging
import tempfile
from pathlib import Path
from pydoc_data.topics import topics
from typing import Annotated

import numpy as np
import torch
import transformers
import typer
from tokenizers import Tokenizer

from benchmarks.peers import installation
from benchmarks.peers.processor import processor_name
from handlers.services.families import model_service_for
from utilities.checkpoint.files import locate
from utilities.engine.runners.decoder import DecoderRunner
from utilities.kernels.batch import MAX_SCORED_ROWS, Batch, BatchEntry, StateAccess
from utilities.settings import Settings

# Chapters of Python's language reference that are mostly prose. They come with the interpreter.
TOPICS = ("objects", "naming", "types", "import")
PASSAGE_TOKENS = 512

Passages = list[list[int]]


def english_passages(checkpoint: Path, tokens: int) -> Passages:
    """Return one passage of token ids for each of TOPICS, all of the same length, which is at most `tokens`."""
    tokenizer = Tokenizer.from_file(str(checkpoint / "tokenizer.json"))
    passages = [tokenizer.encode(" ".join(topics[topic].split())).ids for topic in TOPICS]
    length = min(tokens, *map(len, passages))
    return [passage[:length] for passage in passages]


def transformers_logits(checkpoint: Path, passages: Passages, dtype: torch.dtype) -> torch.Tensor:
    """Return transformers' logits at every position of the passages. They take minutes, so they are cached."""

    @torch.no_grad()
    def write(file: Path) -> None:
        model = transformers.AutoModelForCausalLM.from_pretrained(checkpoint, dtype=dtype)
        torch.save(torch.cat([model(torch.tensor([passage])).logits[0] for passage in passages]), file)

    causes = (passages, dtype, torch.__version__, transformers.__version__, processor_name())
    digest = hashlib.sha256(repr(causes).encode()).hexdigest()
    logits: torch.Tensor = torch.load(installation.cached(checkpoint, f"logits-{digest[:12]}.pt", write))
    return logits


def engine_logits(checkpoint: Path, passages: Passages, **options: str) -> torch.Tensor:
    """Return our engine's logits at every position of the passages."""
    properties = {"model_id": str(checkpoint), "device_id": "-1", **options}
    service = model_service_for(properties)
    service.initialize(properties)
    runner = service.engine.runner
    assert isinstance(runner, DecoderRunner)
    # The engine is idle, so every page is free. A hybrid's recurrent state takes the first ones.
    state = range(service.engine.capacity.state_pages)
    pages = range(len(state), service.engine.scheduler.pool.size)
    rows = []
    for passage in passages:
        for start in range(0, len(passage), MAX_SCORED_ROWS):
            tokens = passage[start : start + MAX_SCORED_ROWS]
            access = StateAccess(state if start else (), {len(tokens): state}) if state else None
            logits = runner.forward(Batch.of([BatchEntry(tokens, start, pages, sampled=len(tokens), state=access)]))
            rows.append(logits.to(torch.float32, copy=True))
    return torch.cat(rows)


def llama_cpp_logits(checkpoint: Path, passages: Passages, precision: str) -> torch.Tensor:
    """Return llama.cpp's logits at every position, computed by the same libraries that its programs use."""
    variables = {
        "LLAMA_CPP_LIB_PATH": str(installation.llama_program("llama-batched-bench").parent),
        "PYTHONPATH": str(installation.LLAMA_CPP_PYTHON),
    }
    command = (installation.python(), "-m", "benchmarks.peers.llama_logits")
    weights = installation.gguf_weights(checkpoint, precision)
    with tempfile.TemporaryDirectory() as scratch:
        passages_file, logits_file = Path(scratch, "passages.npy"), Path(scratch, "logits.npy")
        np.save(passages_file, passages)
        installation.run(*command, weights, passages_file, logits_file, **variables)
        return torch.from_numpy(np.load(logits_file))


def mean_divergence(expected: torch.Tensor, actual: torch.Tensor) -> float:
    """Return the mean KL divergence between two sets of logits, in nats.

    It works a row at a time, because all the rows in float64 would take gigabytes.
    """
    rows = ((p.double().log_softmax(0), q.double().log_softmax(0)) for p, q in zip(expected, actual, strict=True))
    return sum(float(log_p.exp() @ (log_p - log_q)) for log_p, log_q in rows) / len(expected)


def agreement(expected: torch.Tensor, actual: torch.Tensor) -> float:
    """Return the share of the positions at which two sets of logits have the same top token."""
    return float((expected.argmax(1) == actual.argmax(1)).double().mean())


def main(
    model: Annotated[str, typer.Argument(metavar="[MODEL]")] = "HuggingFaceTB/SmolLM2-1.7B-Instruct",
    passage_tokens: Annotated[int, typer.Option(min=1, max=PASSAGE_TOKENS)] = PASSAGE_TOKENS,
) -> None:
    """Compare MODEL's next-token distributions with those of transformers in fp32, at every position."""
    checkpoint = locate(Settings(model_id=model)).resolve()
    passages = english_passages(checkpoint, passage_tokens)
    expected = transformers_logits(checkpoint, passages, torch.float32)

    def print_row(name: str, actual: torch.Tensor) -> None:
        print(f"| {name} | {mean_divergence(expected, actual):.2g} | {agreement(expected, actual):.1%} |", flush=True)

    print(f"| {Path(model).name}, {len(expected):,} tokens | mean KL divergence | same top token |")
    print("| --- | ---: | ---: |")
    for quantize, precision in {"int8": "q8_0", "int4": "Q4_K_M"}.items():
        print_row(f"djl-llm {quantize}", engine_logits(checkpoint, passages, quantize=quantize))
        print_row(f"llama.cpp {precision.upper()}", llama_cpp_logits(checkpoint, passages, precision))
        gguf = installation.gguf_weights(checkpoint, precision)
        print_row(f"djl-llm on that {precision.upper()} file", engine_logits(gguf, passages))


if __name__ == "__main__":
    logging.basicConfig(format="%(message)s")
    logging.getLogger("benchmarks").setLevel(logging.INFO)
    typer.run(main)
