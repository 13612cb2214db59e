"""Measure the peak memory of gpt-oss-20b as it is published, in MXFP4, from its load to its first tokens.

Run from the repository's root: python -m benchmarks.engine.mxfp4_memory. It writes 14 GB of random weights to a
temporary folder, and needs as much memory.
"""

from __future__ import annotations

import tempfile
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context
from pathlib import Path

import numpy as np
import torch

from benchmarks.engine.scale import HEADER, measure
from benchmarks.support.shapes import write_checkpoint
from handlers.bench.contenders import EngineContender
from handlers.gpt_oss import GptOssService
from utilities.checkpoint.reader import Checkpoint
from utilities.checkpoint.writer import write_shards
from utilities.model.parameters import tensor_shapes

YARN = {"rope_type": "yarn", "factor": 32.0, "original_max_position_embeddings": 4096, "truncate": False}
GPT_OSS_20B = {
    "model_type": "gpt_oss",
    "hidden_size": 2880,
    "intermediate_size": 2880,
    "num_hidden_layers": 24,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "head_dim": 64,
    "attention_bias": True,
    "num_local_experts": 32,
    "num_experts_per_tok": 4,
    "sliding_window": 128,
    "max_position_embeddings": 131072,
    "rope_theta": 150000,
    "rope_scaling": YARN,
    "vocab_size": 201088,
    "tie_word_embeddings": False,
    "quantization_config": {"quant_method": "mxfp4"},
}
NOISE_LENGTH = 1 << 22  # a tensor repeats this many random numbers, since drawing them all would take minutes


def random_tensors(folder: Path) -> Iterator[tuple[str, torch.Tensor]]:
    """Yield the tensors that the folder's config calls for, under their published names and in their types."""
    generator = np.random.default_rng(0)
    codes = generator.integers(256, size=NOISE_LENGTH, dtype=np.uint8)
    exponents = generator.integers(118, 122, size=NOISE_LENGTH, dtype=np.uint8)
    floats = torch.from_numpy(generator.normal(0, 0.02, NOISE_LENGTH)).bfloat16().view(torch.int16).numpy()
    for name, shape in tensor_shapes(GptOssService().decoder_spec(Checkpoint(folder, with_weights=False))).items():
        if len(shape) == 3:
            experts, inputs, outputs = shape
            yield f"{name}_blocks", torch.from_numpy(np.resize(codes, (experts, outputs, inputs // 32, 16)))
            yield f"{name}_scales", torch.from_numpy(np.resize(exponents, (experts, outputs, inputs // 32)))
        else:
            yield name, torch.from_numpy(np.resize(floats, shape)).view(torch.bfloat16)


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        write_checkpoint(Path(folder), GPT_OSS_20B)
        write_shards(random_tensors(Path(folder)), Path(folder))
        print(HEADER, flush=True)
        load = partial(EngineContender.load, {"model_id": folder})
        with ProcessPoolExecutor(1, get_context("spawn")) as process:
            process.submit(measure, "gpt-oss-20b's shape", load, requests=1, prompt_tokens=128).result()


if __name__ == "__main__":
    main()
