"""`djl-llm serve`."""

from __future__ import annotations

import enum
import logging
import shutil
import signal
import socket
import sys
from functools import partial
from typing import Annotated

import typer

from handlers.cli.common import Adapters, Model, Options, TensorParallel, console
from handlers.cli.options import gather_options, gather_properties
from handlers.hosts import djl_serving
from utilities.errors import LoadError
from utilities.launcher import place_to_join
from utilities.settings import DJL_KEYS, Settings

logger = logging.getLogger(__name__)

LOOPBACK = "127.0.0.1"
HOW_TO_GET_DJL = "put djl-serving on PATH: https://github.com/deepjavalibrary/djl-serving#installation"
EXAMPLE_BODY = '{"inputs": "The capital of France is", "parameters": {"max_new_tokens": 20}}'


class Server(str, enum.Enum):
    djl = "djl"
    embedded = "embedded"


def serve(
    model: Model,
    port: Annotated[int, typer.Option(min=0, max=65535, help="The port on loopback. 0 picks a free one.")] = 8080,
    server: Annotated[Server | None, typer.Option(help="Default: DJL Serving if it is on PATH.")] = None,
    adapters: Adapters = None,
    tensor_parallel: TensorParallel = None,
    options: Options = None,
) -> None:
    """Serve MODEL at /invocations until Ctrl-C."""
    _exit_on_signals()
    asked = gather_options(options) | ({"tensor_parallel_degree": str(tensor_parallel)} if tensor_parallel else {})
    place = place_to_join(Settings.from_properties(asked))
    if place and server is Server.djl:
        raise LoadError("Under a launcher, use the embedded server. DJL Serving starts its own ranks")
    server = Server.embedded if place else _choose(server)
    with _bind(0 if place and place.rank else port) as listener:  # first, so that a port in use is reported at once
        port = listener.getsockname()[1]
        announce = partial(_announce, f"http://{LOOPBACK}:{port}")
        properties = gather_properties(model, options, adapters, tensor_parallel)
        if server is Server.djl:
            listener.close()
            djl_serving.run(properties, LOOPBACK, port, announce)
            return

        # These bring torch, which the DJL launcher has no use for.
        from handlers.families import service_for
        from handlers.hosts import embedded

        if djl_only := sorted(key for key in properties if key.lower() in DJL_KEYS):
            logger.warning("Only DJL acts on these options, so they have no effect here: %s", ", ".join(djl_only))
        service = service_for(properties)
        service.initialize(properties)
        embedded.run(service, listener, announce)


def _exit_on_signals() -> None:
    """By an exception, so that what we started is cleaned up."""
    for stop in (signal.SIGINT, signal.SIGTERM):
        signal.signal(stop, lambda *_: sys.exit(0))
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # as it is under nohup
        signal.signal(signal.SIGHUP, lambda *_: signal.raise_signal(signal.SIGTERM))


def _choose(asked: Server | None) -> Server:
    if shutil.which(djl_serving.COMMAND):
        return asked or Server.djl
    if asked is Server.djl:
        raise LoadError(f"--server djl needs DJL Serving. To get it, {HOW_TO_GET_DJL}")
    if asked is None:
        console.print(f"Using the embedded server. For DJL Serving, {HOW_TO_GET_DJL}")
    return Server.embedded


def _bind(port: int) -> socket.socket:
    # asyncio turns Nagle's delay off only for sockets that name their protocol.
    listener = socket.socket(socket.AF_INET, socket.SOCK_STREAM, socket.IPPROTO_TCP)
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    try:
        listener.bind((LOOPBACK, port))
    except OSError as error:
        listener.close()
        raise LoadError(f"Port {port} cannot be used: {error.strerror}. Choose another with --port") from error
    return listener


def _announce(url: str) -> None:
    print(f"\nReady at {url}. Try:\n  curl {url}/invocations -H 'Content-Type: application/json' -d '{EXAMPLE_BODY}'\n")
    sys.stdout.flush()
