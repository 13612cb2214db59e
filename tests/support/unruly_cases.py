"""Cases that end in every way, for the supervisor of benchmarks.gpu.bringup. They import nothing slow."""

import os
import signal
import subprocess
import time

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


def broken(run):
    raise ImportError("no torch")
