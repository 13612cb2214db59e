"""Start our engine and its peers on one model, in one format of weights, with no server."""

from __future__ import annotations

import logging
import shutil
import subprocess
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple

from benchmarks.peers import contenders, installation
from benchmarks.peers.contenders import Run
from benchmarks.peers.processor import has_bf16
from handlers.bench.contenders import EngineContender
from handlers.bench.workloads import NO_SHORTCUTS, Job, Timing
from utilities.system.machine import default_threads

logger = logging.getLogger(__name__)

PROGRAM = "llama-batched-bench"
CONTEXT_STEP = 256  # llama.cpp gives a stream a multiple of this many positions
WARM_UP = [Job(tuple(range(stream, stream + 4)), new_tokens=3) for stream in range(0, 64, 4)]


class Format(NamedTuple):
    """One of our formats of weights, and the peers' that compete with it."""

    name: str
    quantize: str | None
    gguf: str
    openvino: str
    arithmetic: tuple[str, ...]  # the peaks that bound our kernels, of which the highest counts


class Contender(NamedTuple):
    name: str
    weight_bytes: int
    run: Run


SIXTEEN_BITS = Format("16 bits", None, "bf16" if has_bf16() else "f16", "f16", ("fp32", "bf16", "amx_bf16"))
INT8 = Format("int8", "int8", "q8_0", "int8", ("fp32", "int16"))
INT4 = Format("int4", "int4", "Q4_K_M", "int4", ("fp32", "int8", "amx_int8"))


def our_engine(model: Path, quantize: str | None, context: int) -> EngineContender:
    properties = {"model_id": str(model), "device_id": "-1", "max_model_len": str(context), **NO_SHORTCUTS}
    engine = EngineContender.load(properties | ({"quantize": quantize} if quantize else {}))
    engine.run(WARM_UP, len(WARM_UP))
    return engine


def gguf_peers(gguf: Path) -> list[Contender]:
    """Return llama.cpp, and ik_llama.cpp if it is on the PATH."""
    return [
        Contender(f"{peer}, {gguf.stem.upper()}", gguf.stat().st_size, partial(_run_batched_bench, command, gguf))
        for peer, command in _commands().items()
    ]


@contextmanager
def openvino(checkpoint: Path, precision: str) -> Iterator[Contender]:
    weights = installation.openvino_weights(checkpoint, precision)
    with contenders.openvino(weights, default_threads()) as run:
        run(WARM_UP, len(WARM_UP))
        yield Contender(f"OpenVINO, {precision}", (weights / "openvino_model.bin").stat().st_size, run)


def read_timing(output: str) -> Timing:
    """Return the timing in the one row of the table that a `llama-batched-bench` printed."""
    rows = [[cell.strip() for cell in line.split("|")] for line in output.splitlines() if line.count("|") > 8]
    if len(rows) != 3:  # the headings, a rule, and the figures
        raise RuntimeError(f"{PROGRAM} did not print one row of figures.\n{output[-2000:]}")
    figures = dict(zip(rows[0], rows[2], strict=True))
    return Timing(first_token=float(figures["T_PP s"]), end=float(figures["T s"]))


def _run_batched_bench(command: list[str], weights: Path, jobs: Sequence[Job], in_flight: int) -> Timing:
    """Time one batch of equal jobs. The program chooses its own tokens, and its load and warm-up do not count."""
    prompt_tokens, decode_steps = len(jobs[0].prompt), jobs[0].new_tokens - 1
    context = ((prompt_tokens + decode_steps) // CONTEXT_STEP + 1) * CONTEXT_STEP
    sizes = {"-c": context * in_flight, "-npl": in_flight, "-npp": prompt_tokens, "-ntg": decode_steps}
    flags = {"-m": weights, "-t": default_threads(), **sizes}
    return read_timing(_output_of([*command, *(str(word) for pair in flags.items() for word in pair)]))


@cache
def _commands() -> dict[str, list[str]]:
    commands = {"llama.cpp": [str(installation.llama_program(PROGRAM))]}
    on_path = shutil.which(PROGRAM)
    if on_path and "--run-time-repack" in _output_of([on_path, "--help"]):  # which only ik_llama.cpp has
        commands["ik_llama.cpp"] = [on_path, "--flash-attn", "on", "--run-time-repack"]
    else:
        logger.warning("ik_llama.cpp does not take part, because its %s is not on the PATH.", PROGRAM)
    return commands


def _output_of(command: list[str]) -> str:
    with tempfile.TemporaryDirectory() as scratch:  # ik_llama.cpp leaves a log where it runs
        result = subprocess.run(command, cwd=scratch, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, check=False)
    return result.stdout.decode(errors="replace")
