"""Launch DJL Serving on a model, and stop everything that it started when the launcher ends."""

from __future__ import annotations

import contextlib
import ctypes
import math
import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Mapping
from http.client import HTTPConnection, HTTPException
from pathlib import Path

import psutil

from handlers.hosts.addresses import Address
from handlers.hosts.djl.console import Console
from handlers.hosts.djl.worker import is_worker
from handlers.hosts.management.metrics_port import bind_metrics_port
from handlers.hosts.model_directory import SHIPPED_FOLDER, SOURCE_ROOT, write_model_directory
from utilities.errors import LoadError
from utilities.settings import Settings

COMMAND = "djl-serving"
LOADING_TIMEOUT_SECONDS = 3600
TIMEOUT_MARGIN_SECONDS = 30
LAST_OUTPUT_SECONDS = 1  # for DJL to log a worker's last lines, and for us to print DJL's
MAX_SCRATCH_PATH_LENGTH = 60  # DJL puts Unix sockets there, and their paths are limited to 108 bytes
SPARE_REPLY_THREADS = 64  # to refuse requests while all the admitted ones hold a thread
MAX_JAVA_POOL_THREADS = 32767
MAX_JAVA_INT = 2**31 - 1
PR_SET_PDEATHSIG = 1


def run(
    options: Mapping[str, str],
    inference: Address,
    management: Address,
    log_folder: Path | None,
    on_ready: Callable[[], None],
    verbose: bool = False,
) -> None:
    """Serve until DJL ends or an exception, such as a signal's, interrupts us. `verbose` prints all of DJL's log."""
    settings = Settings.from_properties(options)
    if settings.metrics_port is not None:
        options = {**options, "metrics_port": str(_choose_metrics_port(settings, [inference, management]))}
    scratch_parent = None if len(tempfile.gettempdir()) < MAX_SCRATCH_PATH_LENGTH else "/tmp"
    with tempfile.TemporaryDirectory(prefix="djl-llm-", dir=scratch_parent) as scratch:
        model_directory = Path(scratch, "model")
        write_model_directory(model_directory, _djl_options(options, settings))
        addresses = {"SERVING_INFERENCE_ADDRESS": inference.url, "SERVING_MANAGEMENT_ADDRESS": management.url}
        server = subprocess.Popen(
            [COMMAND, "-m", f"model={model_directory.as_uri()}"],
            env=_djl_environment(settings, scratch, log_folder) | addresses,
            stdin=subprocess.DEVNULL,
            stdout=None if verbose else subprocess.PIPE,
            errors="replace",
            start_new_session=True,  # one process group holds the JVM and its workers
            preexec_fn=_die_with_parent,
        )
        console = Console()
        relay = threading.Thread(target=console.relay, args=[server.stdout or ()], name="DJL's log", daemon=True)
        relay.start()
        see_log = "Its log, above, says why" + ("" if verbose else ", and --verbose prints all of it")
        try:
            is_healthy = _wait_until_healthy(server, inference.reachable)
            if not is_healthy and (message := console.load_error()):
                raise LoadError(message)
            console.end_loading()
            if not is_healthy:
                raise LoadError(f"DJL Serving did not load the model. {see_log}")
            on_ready()
            raise LoadError(f"DJL Serving ended with status {server.wait()}. {see_log}")
        finally:
            # DJL has no shutdown hook to wait for, and a busy worker would outlive a JVM that got SIGTERM.
            with contextlib.suppress(ProcessLookupError):
                os.killpg(server.pid, signal.SIGKILL)
            server.wait()
            relay.join(LAST_OUTPUT_SECONDS)


def _choose_metrics_port(settings: Settings, others: list[Address]) -> int:
    """Return the port that was asked for, if it is free, or for 0 any free one. A worker that DJL restarts keeps it."""
    with bind_metrics_port(settings) as probe:
        port = Address.of(probe.socket).port
    if any(port == address.port for address in others):
        raise LoadError(f"option.metrics_port should differ from --port and --management-port, got {port}")
    return port


def _djl_options(options: Mapping[str, str], settings: Settings) -> dict[str, str]:
    """Return the options for DJL's serving.properties.

    The weights are named by `checkpoint` and not by `model_id`. Given a `model_id` and `enable_lora`, DJL puts the
    model on GPU 0, even where there is none.
    """
    defaults = {
        "predict_timeout": str(_djl_timeout(settings)),
        "model_loading_timeout": str(LOADING_TIMEOUT_SECONDS),
        "enable_lora": "true",
        "checkpoint": settings.model,
        "tensor_parallel_degree": "1",  # TENSOR_PARALLEL_DEGREE is among the options by now
    }
    given = {key: value for key, value in options.items() if key != "model_id"}
    return defaults | given | {"pythonExecutable": sys.executable}


def _djl_timeout(settings: Settings) -> int:
    """Return DJL's timeout for a request. Our own should expire first, since it comes with a status and a reason."""
    return min(math.ceil(settings.request_timeout) + TIMEOUT_MARGIN_SECONDS, MAX_JAVA_INT)


def _djl_environment(settings: Settings, scratch: str, log_folder: Path | None) -> dict[str, str]:
    """Return the environment variables for the JVM, which its workers inherit."""
    # Each open reply blocks a thread of the JVM's common pool, which by default has only cores - 1.
    reply_threads = settings.max_open_sequences + SPARE_REPLY_THREADS
    java_options = (
        f"-Djava.util.concurrent.ForkJoinPool.common.parallelism={min(reply_threads, MAX_JAVA_POOL_THREADS)} "
        "-Xmn32m "  # the JVM only relays, yet would fill hundreds of MB with garbage between collections
        f"'-Djava.io.tmpdir={scratch}'"  # two servers that share it kill each other's workers
    )
    environment = {
        "SERVING_CHUNKED_READ_TIMEOUT": str(_djl_timeout(settings)),
        # The OPTION_* variables have been written to the model directory.
        **{name: value for name, value in os.environ.items() if not name.startswith("OPTION_")},
        "MODEL_SERVER_HOME": str(log_folder or scratch),
        "JAVA_OPTS": f"{java_options} {os.environ.get('JAVA_OPTS', '')}",
        "DJL_DEFAULT_ENGINE": "Python",
        "DJL_OFFLINE": "true",
        "OPT_OUT_TRACKING": "true",  # otherwise DJL calls the cloud's metadata address
    }
    environment.pop("HF_MODEL_ID", None)  # DJL would load it as a second model
    runs_from_clone = not SHIPPED_FOLDER.is_dir()
    if runs_from_clone:
        environment["PYTHONPATH"] = os.pathsep.join(filter(None, [str(SOURCE_ROOT), os.environ.get("PYTHONPATH")]))
    return environment


def _die_with_parent() -> None:
    """Have Linux kill the JVM when the launcher dies. This covers SIGKILL, which leaves no chance to clean up."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL)


def _wait_until_healthy(server: subprocess.Popen[str], address: Address) -> bool:
    """Wait until DJL answers its health check or the load fails, and return whether it answers.

    When a load fails in async mode, DJL ends the worker and then deadlocks, so the worker is watched as well.
    """
    had_worker = False
    while not _is_healthy(address):
        has_worker = _has_worker(server)
        worker_ended = had_worker and not has_worker
        if server.poll() is not None or worker_ended:
            time.sleep(LAST_OUTPUT_SECONDS)
            return False
        had_worker = has_worker
        time.sleep(0.2)
    return True


def _has_worker(server: subprocess.Popen[str]) -> bool:
    for child in psutil.Process(server.pid).children(recursive=True):
        with contextlib.suppress(psutil.Error):  # it may have just ended
            if is_worker(child.cmdline()):
                return True
    return False


def _is_healthy(address: Address) -> bool:
    try:
        with contextlib.closing(HTTPConnection(address.host, address.port, timeout=2)) as connection:
            connection.request("GET", "/ping")
            return connection.getresponse().status == 200
    except (OSError, HTTPException):
        return False
