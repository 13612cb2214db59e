"""Define `djl-llm serve`, which serves a model on DJL Serving or on the embedded server."""

from __future__ import annotations

import enum
import logging
import os
import shutil
import signal
import socket
import sys
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from handlers.cli.common import REQUEST_LOGGER, Adapters, Model, Models, Options, TensorParallel, console
from handlers.cli.options import gather_properties, user_options
from handlers.hosts.addresses import LOOPBACK, Address, bind, bind_management, warn_if_exposed
from handlers.hosts.djl import server as djl_serving
from handlers.hosts.djl.worker import MANAGEMENT_PORT_VARIABLE
from handlers.hosts.garbage import importing
from utilities.checkpoint.tasks import choose_task
from utilities.distributed.launcher import rank_to_join
from utilities.errors import LoadError
from utilities.settings import Settings, is_djl_option
from utilities.system.api_key import KEY_VARIABLE, split_keys

logger = logging.getLogger(__name__)

HOW_TO_GET_DJL = "put djl-serving on PATH: https://github.com/deepjavalibrary/djl-serving#installation"
EXAMPLE_BODIES = {
    "text-generation": '{"inputs": "The capital of France is", "parameters": {"max_new_tokens": 20}}',
    "text-embedding": '{"input": "The capital of France is Paris.", "dimensions": 4}',
    "text-ranking": '{"query": "Where is Paris?", "documents": ["It is raining.", "Paris is in France."]}',
    "text-classification": '{"inputs": "I loved this film."}',
}


class Server(str, enum.Enum):
    djl = "djl"
    embedded = "embedded"


def serve(
    model: Model,
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 picks a free one.")] = 8080,
    host: Annotated[str, typer.Option(help="The address to listen on.")] = LOOPBACK,
    api_keys: Annotated[
        list[str] | None,
        typer.Option("--api-key", envvar=KEY_VARIABLE, help="Require this bearer token. Repeat it for several."),
    ] = None,
    management_port: Annotated[
        int | None,
        typer.Option(min=0, max=65535, help="The loopback port for managing adapters. Default: a free one."),
    ] = None,
    djl_home: Annotated[Path | None, typer.Option(help="A folder for DJL to keep its logs/ in.")] = None,
    verbose: Annotated[bool, typer.Option("--verbose", help="Print all of DJL Serving's log.")] = False,
    server: Annotated[Server | None, typer.Option(help="Default: DJL Serving if it is on PATH.")] = None,
    models: Models = None,
    adapters: Adapters = None,
    tensor_parallel: TensorParallel = None,
    options: Options = None,
) -> None:
    """Serve MODEL at /invocations until Ctrl-C."""
    _exit_on_signals()
    logging.getLogger(REQUEST_LOGGER).setLevel(logging.INFO)
    requested = user_options(options)
    if tensor_parallel:
        requested["tensor_parallel_degree"] = str(tensor_parallel)
    launched = rank_to_join(Settings.from_properties(requested))
    server = _choose_server(server, under_launcher=launched is not None)
    if server is Server.embedded and (djl_home or verbose):
        logger.warning("--djl-home and --verbose have no effect on the embedded server.")
    has_key = _set_api_keys(api_keys)
    if server is Server.djl and ":" in host:
        raise LoadError("DJL Serving cannot listen on an IPv6 address. Use another --host, or --server embedded")
    if launched and launched.rank > 0:  # only rank 0 serves, so the others must leave its ports free
        host = LOOPBACK
        port = management_port = 0

    # Binding comes before the download and the load, so that a port in use is reported at once.
    with bind(host, port) as listener, bind_management(Address.of(listener), management_port) as management_listener:
        address, management = Address.of(listener), Address.of(management_listener)
        warn_if_exposed(address, has_key)
        properties = gather_properties(model, options, adapters, tensor_parallel, models)
        settings = Settings.from_properties(properties)
        if settings.metrics_port == management.port:
            raise LoadError("option.metrics_port should differ from --management-port, which serves /metrics already")
        task = choose_task(Path(properties["model_id"]), settings.task)
        announce = partial(_announce, address, has_key, management, EXAMPLE_BODIES[task])
        if server is Server.djl:
            with bind(LOOPBACK, 0) as probe:
                djls_own = Address.of(probe)  # the worker passes on to it what is not ours to answer
            listener.close()  # DJL and its worker bind the ports themselves
            management_listener.close()
            os.environ[MANAGEMENT_PORT_VARIABLE] = str(management.port)
            djl_serving.run(properties, address, djls_own, djl_home, on_ready=announce, verbose=verbose)
        else:
            _serve_embedded(properties, listener, management_listener, announce)


def _set_api_keys(flags: list[str] | None) -> bool:
    """Put the flags' keys in the variable that both servers read, and return whether there are any."""
    variable = os.environ.get(KEY_VARIABLE, "")
    if flags and flags != variable.split():  # Typer splits the variable at spaces, which a key may contain
        os.environ[KEY_VARIABLE] = ",".join(flags)
    elif not variable:
        return False
    if not split_keys(os.environ[KEY_VARIABLE]):
        raise typer.BadParameter("is blank, which would let everyone in", param_hint=f"--api-key or {KEY_VARIABLE}")
    return True


def _serve_embedded(
    properties: Mapping[str, str], listener: socket.socket, management: socket.socket, on_ready: Callable[[], None]
) -> None:
    """Load the model in this process, and serve it on the two sockets."""
    with importing():  # here, because these import torch, which the DJL launcher has no use for
        from handlers.hosts import embedded
        from handlers.services.families import service_for

    if djl_only := sorted(key for key in properties if is_djl_option(key)):
        logger.warning("Only DJL acts on these options, so they have no effect here: %s", ", ".join(djl_only))
    service = service_for(properties)
    service.initialize(properties)
    embedded.run(service, listener, on_ready, management)


def _exit_on_signals() -> None:
    """Turn Ctrl-C, SIGTERM and a hang-up into `SystemExit`, so that whatever we started is cleaned up."""
    for signal_number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(signal_number, lambda *_: sys.exit(0))
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # under nohup it must stay ignored
        signal.signal(signal.SIGHUP, lambda *_: signal.raise_signal(signal.SIGTERM))


def _choose_server(requested: Server | None, under_launcher: bool) -> Server:
    """Return the requested server. The default is DJL Serving where it can be used, and otherwise the embedded one."""
    if under_launcher:
        if requested is Server.djl:
            raise LoadError("Under a launcher, use the embedded server. DJL Serving starts its own ranks")
        return Server.embedded
    if shutil.which(djl_serving.COMMAND):
        return requested or Server.djl
    if requested is Server.djl:
        raise LoadError(f"--server djl needs DJL Serving. To get it, {HOW_TO_GET_DJL}")
    if requested is None:
        console.print(f"Using the embedded server. For DJL Serving, {HOW_TO_GET_DJL}")
    return Server.embedded


def _announce(address: Address, has_key: bool, management: Address, example_body: str) -> None:
    """Print that the server is ready, with a curl command to try."""
    url = address.reachable.url
    key_header = f' -H "Authorization: Bearer ${{{KEY_VARIABLE}%%,*}}"' if has_key else ""  # the first
    print(f"\nThe management API is at {management.url}")
    example = f"curl {url}/invocations{key_header} -H 'Content-Type: application/json' -d '{example_body}'"
    print(f"\nReady at {url}. Try:\n  {example}")
    print(f"OpenAI's and Anthropic's clients take base_url=\"{url}/invocations\".\n", flush=True)
