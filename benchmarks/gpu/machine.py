"""Describe the machine and measure its peaks, or say what it lacks. Every stage comes after this."""

from __future__ import annotations

import importlib.metadata
import importlib.util
import platform
from collections.abc import Iterator
from functools import partial

from benchmarks.gpu.results import Cases, Line, Run

# The modules that the stages import. The server's are not among them.
NEEDED = "einops filelock llguidance numpy PIL prometheus_client psutil pydantic torch transformers triton".split()
WORKER_BYTES = 6 << 30  # of the GPU's memory
WORKER_RAM_BYTES = 3 << 30
MAX_WORKERS = 14


def cases(run: Run) -> Cases:
    return {"machine": partial(describe, run.is_tiny)}


def describe(is_tiny: bool) -> Iterator[Line]:
    if missing := [name for name in NEEDED if not importlib.util.find_spec(name)]:
        raise ImportError(f"{', '.join(missing)} cannot be imported. Put the wheels in a folder, and pass --wheels")
    import torch  # only now, so that the message above can name all that is missing

    from benchmarks.gpu import device
    from benchmarks.peers.processor import processor_name
    from utilities.kernels.gpu.toolchain import prepare_toolchain
    from utilities.system.machine import available_memory, usable_cores

    prepare_toolchain(compiles=device.IS_CARD)
    workers = min(usable_cores(), available_memory() // WORKER_RAM_BYTES, MAX_WORKERS)
    if device.IS_CARD:
        workers = min(workers, torch.cuda.mem_get_info()[0] // WORKER_BYTES)
    size = 64 if is_tiny else 8192
    matrix, memory = device.random_tensor(size, size), device.random_tensor(8 * size, size)
    yield {
        "gpu": device.GPU.name,
        "architecture": device.GPU.architecture,
        "dtype": str(device.DTYPE),
        "gb_per_s": device.read_bandwidth(memory) / 1e9,
        "tflop_per_s": 2 * size**3 / device.seconds_per_call(lambda: matrix @ matrix) / 1e12,
        "processor": processor_name(),
        "cores": usable_cores(),
        "workers": max(workers, 1),
        "versions": {
            "python": platform.python_version(),
            "torch": str(torch.__version__),
            "triton": importlib.import_module("triton").__version__,
            "transformers": importlib.metadata.version("transformers"),
        },
    }
