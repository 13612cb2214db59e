"""The `tune` stage: find each problem's fastest tile, and write the table that the kernels read.

First many workers compile every candidate and check its result. Then one worker alone times those that were right.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Iterator
from functools import partial
from typing import Any

from triton.runtime.errors import OutOfResources

from benchmarks.gpu.device import GPU, synchronize
from benchmarks.gpu.probes import Attending, Call, Mixture, Probe, Product, Sampling, poisoned_memory
from benchmarks.gpu.results import FAILED, RIGHT, SKIPPED, WRONG, Cases, Line, Run, lacks_memory, select
from benchmarks.gpu.sizes import LLAMA, SAMPLED, Sizes
from utilities.kernels.gpu.tuning import trying, write_table
from utilities.kernels.interface import Attention, Routing
from utilities.model.modules import Role
from utilities.model.recipes import RECIPES
from utilities.quantization.grouping import format_for

ROWS = [1, 64, 16, 2048, 256, 32, 128, 192, 512, 1024, 8, 4, 2]  # the most important first
MIN_GAIN = 0.03  # over the default. Less is within the timings' noise
# Llama-3-8B's matrices, each with its outputs, its inputs and what `option.quantize` goes by.
MATRICES = {
    "gate and up": (28672, 4096, None),
    "down": (4096, 14336, Role.MLP_DOWN),
    "queries": (4096, 4096, None),
    "keys": (1024, 4096, Role.KEYS),
    "values": (1024, 4096, Role.VALUES),
    "head": (128256, 4096, Role.TABLE),
}
HEADS = {"Llama": LLAMA, "MPT": Attention(32, 32, 128, scale=1.0), "Granite": Attention(12, 4, 128, scale=1.0)}
FUSED_MATRICES = {"gate and up": (28672, 4096), "down": (4096, 14336), "qkv": (6144, 4096), "output": (4096, 4096)}


def probes(is_tiny: bool) -> dict[str, Probe]:
    """Return the probes as "name, rows". Those of the models that `serve` runs come before the others."""
    sizes = Sizes(is_tiny)
    served, others = ([(listing, rows) for rows in sizes.some(ROWS)] for listing in (_served_probes, _other_probes))
    order = [*served[:4], *others[:1], *served[4:], *others[1:]]
    return {f"{name}, {rows}": probe for listing, rows in order for name, probe in listing(sizes, rows)}


def served_products(sizes: Sizes, rows: int) -> Iterator[tuple[str, Probe]]:
    """Yield the products for which the models of `serve` do not use cuBLAS."""
    for name, (outputs, inputs, role) in MATRICES.items():
        if rows <= 512 or name != "head":
            kind = RECIPES["int4"](role, inputs, False)
            yield f"int4 {name}", Product(kind, rows, sizes.width(outputs), sizes.width(inputs))
    granite = Routing(sizes.count(64), sizes.count(6))
    yield "experts, Granite", Mixture(None, rows, sizes.width(1536), sizes.width(512), granite)


def _served_probes(sizes: Sizes, rows: int) -> Iterator[tuple[str, Probe]]:
    is_decoding = rows <= 256
    yield from served_products(sizes, rows)
    for name, heads in sizes.some(list(HEADS.items())):
        attending = partial(Attending, sizes.attention(heads), has_alibi=name == "MPT")
        if is_decoding:
            yield f"decode after 512, {name}", attending(sizes.sequences([(512, 1)] * rows))
        if rows == 2048 or sizes.is_tiny:
            yield f"prefill, {name}", attending(sizes.sequences([(0, 2048)]))
        if rows in (16, 256, 2048):
            yield f"prefill after 6144, {name}", attending([(6144, rows)])
    if is_decoding:
        yield "sampler, top-p", Sampling(rows, sizes.width(128256), [SAMPLED])


def _other_probes(sizes: Sizes, rows: int) -> Iterator[tuple[str, Probe]]:
    if rows <= 256:
        for name, shape in sizes.some(list(FUSED_MATRICES.items())):
            yield f"LoRA {name}", Product(None, rows, *map(sizes.width, shape), rank=16)
        beside = sizes.sequences([(32768, 1), *[(300, 1)] * (rows - 1)])
        yield "decode with one of 32768, Llama", Attending(sizes.attention(LLAMA), beside)
    for title, kind in [("AWQ", format_for(4, 128)), ("FP8", "FP8"), ("int8", "int8"), ("Q4_K", "Q4_K")]:
        for name, shape in sizes.some(list(FUSED_MATRICES.items())):
            yield f"{title} {name}", Product(kind, rows, *map(sizes.width, shape))
    qwen = Routing(sizes.count(128), sizes.count(8))
    yield "int4 experts, Qwen3-30B-A3B", Mixture("int4", rows, sizes.width(2048), sizes.width(768), qwen)


def candidate_cases(run: Run) -> Cases:
    return {name: partial(check_candidates, probe) for name, probe in probes(run.is_tiny).items()}


def check_candidates(probe: Probe) -> Iterator[Line]:
    """Check the operation with every default, and then with each other candidate of each problem that it poses."""
    judge, call = probe.judge(), probe.first_call(probe.backend())
    with trying() as trial, poisoned_memory():
        result = call()
    yield {"tile": None, **judge(result)}
    for problem, tile in _candidates(trial.posed):
        tried = {"problem": repr(problem), "tile": repr(tile)}
        try:
            with trying({problem: tile}), poisoned_memory():
                result = call()
            synchronize()  # so that an illegal access is laid to this tile
        except OutOfResources as error:
            yield tried | {"status": SKIPPED, "reason": str(error)}
        except Exception as error:
            if lacks_memory(error):
                raise
            yield tried | {"status": FAILED, "reason": f"{type(error).__name__}: {str(error)[-200:]}"}
            synchronize()  # which ends the case if the GPU would now fail every other tile too
        else:
            yield tried | judge(result)


def timing_cases(run: Run) -> Cases:
    checked = {line["case"] for line in select(run.earlier, "tile", tile=None, status=RIGHT)}
    listed = probes(run.is_tiny).items()
    return {name: partial(time_candidates, name, probe, run) for name, probe in listed if name in checked}


def time_candidates(name: str, probe: Probe, run: Run) -> Iterator[Line]:
    """Time the baseline, the defaults, and each candidate that was right. Then bring the table up to date."""
    right = {(line["problem"], line["tile"]) for line in select(run.earlier, "problem", case=name, status=RIGHT)}
    baseline = probe.copies(probe.baseline())
    baseline_us = 1e6 * probe.seconds(baseline) if baseline else None
    del baseline
    calls = probe.copies(probe.calls(probe.backend()))
    default_us, posed = _time(probe, calls, {})
    times: dict[str, dict[str, float]] = {repr(each): {repr(tiles[0]): default_us} for each, tiles in posed.items()}
    fastest: dict[Hashable, Any] = {}
    for problem, tile in _candidates(posed):
        if (repr(problem), repr(tile)) in right:
            microseconds, _ = _time(probe, calls, {problem: tile})
            if microseconds < min(times[repr(problem)].values()):
                fastest[problem] = tile
            times[repr(problem)][repr(tile)] = microseconds
    best_us = _time(probe, calls, fastest)[0] if fastest else default_us  # anew, since the least of many is lucky
    line = {"baseline_us": baseline_us, "default_us": default_us, "best_us": best_us, "tiles_us": times}
    yield line
    run.earlier.append(line)
    tiles = choose_tiles(run.earlier)
    yield {"table": str(write_table(run.out, GPU, tiles)), "problems": len(tiles)}


def choose_tiles(lines: list[Line]) -> dict[str, str]:
    """Return each problem's tile. Where several probes pose one problem, it is the fastest over all of them."""
    wrong = {(line["problem"], line["tile"]) for line in select(lines, "problem") if line["status"] in (WRONG, FAILED)}
    timings: dict[str, list[dict[str, float]]] = defaultdict(list)
    for line in select(lines, "tiles_us"):
        for problem, times in line["tiles_us"].items():
            timings[problem].append(times)
    chosen = {}
    for problem, probed in timings.items():
        default, *others = probed[0]
        costs = {default: 1 - MIN_GAIN}
        for tile in others:
            if (problem, tile) not in wrong and all(tile in times for times in probed):
                costs[tile] = sum(times[tile] / next(iter(times.values())) for times in probed) / len(probed)
        chosen[problem] = min(costs, key=costs.__getitem__)
    return chosen


def _candidates(posed: dict[Hashable, list[Any]]) -> list[tuple[Hashable, Any]]:
    return [(problem, tile) for problem, (_, *others) in posed.items() for tile in others]


def _time(probe: Probe, calls: list[Call], tiles: dict[Hashable, Any]) -> tuple[float, dict[Hashable, list[Any]]]:
    with trying(tiles) as trial:
        return 1e6 * probe.seconds(calls), trial.posed
