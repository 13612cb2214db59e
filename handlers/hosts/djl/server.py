"""Start DJL Serving on a model, and take everything that it starts down with us."""

from __future__ import annotations

import contextlib
import ctypes
import math
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from http.client import HTTPConnection, HTTPException
from pathlib import Path

import psutil

from handlers.hosts.addresses import Address
from handlers.hosts.model_directory import PACKAGED, SOURCE_ROOT, write_model_directory
from utilities.errors import LoadError
from utilities.settings import Settings

COMMAND = "djl-serving"
LOADING_SECONDS = 3600
MAX_SCRATCH_PATH_LENGTH = 60  # DJL puts Unix sockets there, and their paths end at 108 bytes
SPARE_REPLY_THREADS = 64  # to refuse requests while all the admitted ones hold a thread
PR_SET_PDEATHSIG = 1


def run(
    options: Mapping[str, str],
    inference: Address,
    management: Address,
    log_folder: Path | None,
    on_ready: Callable[[], None],
) -> None:
    """Serve until DJL ends or an exception, such as a signal's, interrupts us."""
    settings = Settings.from_properties(options)
    # Our own deadline should fire first, since it comes with a status and a reason.
    patience = str(min(math.ceil(settings.request_timeout) + 30, 2**31 - 1))
    defaults = {"predict_timeout": patience, "model_loading_timeout": str(LOADING_SECONDS)}
    # Shown a model_id, DJL answers enable_lora by putting the model on GPU 0, even where there is none.
    defaults |= {"enable_lora": "true", "checkpoint": settings.model}
    options = {key: value for key, value in options.items() if key != "model_id"}
    addresses = {"SERVING_INFERENCE_ADDRESS": inference.url, "SERVING_MANAGEMENT_ADDRESS": management.url}
    scratch_parent = None if len(tempfile.gettempdir()) < MAX_SCRATCH_PATH_LENGTH else "/tmp"
    with tempfile.TemporaryDirectory(prefix="djl-llm-", dir=scratch_parent) as scratch:
        write_model_directory(Path(scratch, "model"), {**defaults, **options, "pythonExecutable": sys.executable})
        server = subprocess.Popen(
            [COMMAND, "-m", f"model={Path(scratch, 'model').as_uri()}"],
            env=_environment(settings, scratch, log_folder, patience) | addresses,
            stdin=subprocess.DEVNULL,
            start_new_session=True,  # one process group holds the JVM and its workers
            preexec_fn=_end_with_parent,
        )
        try:
            _wait_until_healthy(server, inference.reachable)
            on_ready()
            raise LoadError(f"DJL Serving ended with status {server.wait()}. Its log, above, says why")
        finally:
            # DJL has no shutdown hook to wait for, and a busy worker would outlive a JVM that was asked nicely.
            with contextlib.suppress(ProcessLookupError):
                os.killpg(server.pid, signal.SIGKILL)
            server.wait()


def _environment(settings: Settings, scratch: str, log_folder: Path | None, patience: str) -> dict[str, str]:
    # Each open reply blocks a thread of the JVM's common pool, which by default has only cores - 1.
    reply_threads = settings.max_rolling_batch_size + settings.max_queued_requests + SPARE_REPLY_THREADS
    java_options = (
        f"-Djava.util.concurrent.ForkJoinPool.common.parallelism={min(reply_threads, 32767)} "
        "-Xmn32m "  # the JVM only relays, yet would fill hundreds of MB with garbage between collections
        f"'-Djava.io.tmpdir={scratch}'"  # two servers that share it kill each other's workers
    )
    environment = {
        "SERVING_CHUNKED_READ_TIMEOUT": patience,
        # The options that came from the environment are in the model directory by now.
        **{name: value for name, value in os.environ.items() if not name.startswith("OPTION_")},
        "MODEL_SERVER_HOME": str(log_folder or scratch),
        "JAVA_OPTS": f"{java_options} {os.environ.get('JAVA_OPTS', '')}",
        "DJL_DEFAULT_ENGINE": "Python",
        "DJL_OFFLINE": "true",
        "OPT_OUT_TRACKING": "true",  # otherwise DJL calls the cloud's metadata address
    }
    environment.pop("HF_MODEL_ID", None)  # DJL would load it as a second model
    if not PACKAGED.is_dir():
        environment["PYTHONPATH"] = os.pathsep.join(filter(None, [str(SOURCE_ROOT), os.environ.get("PYTHONPATH")]))
    return environment


def _end_with_parent() -> None:
    """Covers SIGKILL, which leaves us no chance to clean up."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL)


def _wait_until_healthy(server: subprocess.Popen[bytes], address: Address) -> None:
    """When a load fails in async mode, DJL ends the worker and then deadlocks, so watch the worker too."""
    had_worker = False
    while not _is_healthy(address):
        has_worker = _has_worker(server)
        if server.poll() is not None or (had_worker and not has_worker):
            time.sleep(1)  # for DJL to pass on the worker's last words
            raise LoadError("DJL Serving did not load the model. Its log, above, says why")
        had_worker = has_worker
        time.sleep(0.2)


def _has_worker(server: subprocess.Popen[bytes]) -> bool:
    for child in psutil.Process(server.pid).children(recursive=True):
        with contextlib.suppress(psutil.Error):
            if is_worker(child.cmdline()):
                return True
    return False


def _is_healthy(address: Address) -> bool:
    with contextlib.suppress(OSError, HTTPException), contextlib.closing(HTTPConnection(*address, timeout=2)) as http:
        http.request("GET", "/ping")
        return http.getresponse().status == 200
    return False


def is_worker(command_line: Sequence[str]) -> bool:
    return any(argument.endswith("djl_python_engine.py") for argument in command_line)
