"""`djl-llm serve`."""

from __future__ import annotations

import enum
import logging
import os
import shutil
import signal
import sys
from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from handlers.cli.common import REQUEST_LOGGER, Adapters, Model, Options, TensorParallel, console
from handlers.cli.options import gather_options, gather_properties
from handlers.hosts.addresses import LOOPBACK, Address, bind, management_address, warn_if_exposed
from handlers.hosts.djl import server as djl_serving
from utilities.api_key import KEY_VARIABLE
from utilities.distributed.launcher import rank_to_join
from utilities.errors import LoadError
from utilities.settings import Settings, is_djl_option

logger = logging.getLogger(__name__)

HOW_TO_GET_DJL = "put djl-serving on PATH: https://github.com/deepjavalibrary/djl-serving#installation"
EXAMPLE_BODY = '{"inputs": "The capital of France is", "parameters": {"max_new_tokens": 20}}'


class Server(str, enum.Enum):
    djl = "djl"
    embedded = "embedded"


def serve(
    model: Model,
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 picks a free one.")] = 8080,
    host: Annotated[str, typer.Option(help="The address to listen on.")] = LOOPBACK,
    api_key: Annotated[str | None, typer.Option(envvar=KEY_VARIABLE, help="Require this bearer token.")] = None,
    management_port: Annotated[
        int | None, typer.Option(min=0, max=65535, help="A port on loopback for DJL's management API alone.")
    ] = None,
    djl_home: Annotated[Path | None, typer.Option(help="A folder for DJL to keep its logs/ in.")] = None,
    server: Annotated[Server | None, typer.Option(help="Default: DJL Serving if it is on PATH.")] = None,
    adapters: Adapters = None,
    tensor_parallel: TensorParallel = None,
    options: Options = None,
) -> None:
    """Serve MODEL at /invocations until Ctrl-C."""
    _exit_on_signals()
    logging.getLogger(REQUEST_LOGGER).setLevel(logging.INFO)
    asked = gather_options(options) | ({"tensor_parallel_degree": str(tensor_parallel)} if tensor_parallel else {})
    place = rank_to_join(Settings.from_properties(asked))
    if place and server is Server.djl:
        raise LoadError("Under a launcher, use the embedded server. DJL Serving starts its own ranks")
    server = Server.embedded if place else _choose(server)
    if server is Server.embedded and (management_port is not None or djl_home):
        logger.warning("--management-port and --djl-home have no effect on the embedded server.")
    if api_key is not None and not api_key.strip():
        raise typer.BadParameter("is blank, which would let everyone in", param_hint="--api-key")
    if server is Server.djl and ":" in host:
        raise LoadError("DJL Serving cannot listen on an IPv6 address. Use another --host, or --server embedded")
    if api_key:
        os.environ[KEY_VARIABLE] = api_key
    # First, so that a port in use is reported at once.
    with bind(LOOPBACK, 0) if place and place.rank else bind(host, port) as listener:
        address = Address.of(listener)
        warn_if_exposed(address, has_key=bool(api_key))
        announce = partial(_announce, address, bool(api_key))
        if server is Server.djl:
            management = management_address(address, management_port, has_key=bool(api_key))
            properties = gather_properties(model, options, adapters, tensor_parallel)
            listener.close()
            djl_serving.run(properties, address, management, djl_home, partial(announce, management))
            return

        properties = gather_properties(model, options, adapters, tensor_parallel)
        # These bring torch, which the DJL launcher has no use for.
        from handlers.families import service_for
        from handlers.hosts import embedded

        if djl_only := sorted(key for key in properties if is_djl_option(key)):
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


def _announce(address: Address, has_key: bool, management: Address | None = None) -> None:
    url, key = address.reachable.url, f' -H "Authorization: Bearer ${KEY_VARIABLE}"' * has_key
    if management and management != address:
        print(f"\nDJL's management API is at {management.url}")
    example = f"curl {url}/invocations{key} -H 'Content-Type: application/json' -d '{EXAMPLE_BODY}'"
    print(f"\nReady at {url}. Try:\n  {example}\n", flush=True)
