"""Cases that end in every way, for the supervisor of benchmarks.gpu.bringup. They import nothing slow."""

import importlib.util
import os
import signal
import subprocess
import time
from functools import partial
from pathlib import Path

from benchmarks.gpu.results import NotApplicableError


def raises():
    yield {"before": "raising"}
    raise ValueError("no kernel image")


def crashes():
    yield {"before": "crashing"}
    os.kill(os.getpid(), signal.SIGKILL)


def hangs():
    yield {"before": "hanging", "child": subprocess.Popen(["sleep", "600"]).pid}
    time.sleep(600)


def does_not_apply():
    raise NotApplicableError("no flash-attn")


def passes():
    yield {"status": "right", "process": os.getpid()}


def cases(run):
    return {case.__name__: case for case in (raises, crashes, hangs, does_not_apply, passes)} | {"passes too": passes}


def machine(run):
    return {"machine": lambda: iter([{"workers": 2}])}


def crowded(run):
    """Two cases that run out of memory the first time, and then look for a wheel's package."""

    def case(name):
        if not (run.out / name).exists():
            (run.out / name).touch()
            raise RuntimeError("CUDA error: out of memory")
        yield {"process": os.getpid(), "package": importlib.util.find_spec("flash_attn").origin}

    return {name: partial(case, name) for name in ("first", "second")}


def compiling(run):
    def case():
        for kernel in range(15):
            Path(os.environ["TRITON_CACHE_DIR"], str(kernel)).mkdir()
            time.sleep(0.1)
        yield from passes()

    return {"load": case}


def broken(run):
    raise ImportError("no torch")
