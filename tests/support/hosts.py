"""Start the real hosts on loopback, and talk to them."""

import json
import os
import re
import secrets
import socket
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import httpx
import psutil
from prometheus_client.parser import text_string_to_metric_families

from handlers.hosts import embedded
from handlers.hosts.djl.worker import is_worker
from tests.support import driving
from tests.support.tools import ROOT, djl_engine, python_path, require_djl_serving

DJL_LLM = [sys.executable, "-m", "handlers.cli"]
# The engine's JVM only relays, so it does without the optimizing compiler and the parallel collector.
JAVA = ["java", "-XX:TieredStopAtLevel=1", "-XX:+UseSerialGC", "-Dsun.net.httpserver.nodelay=true"]
MODES = {
    "async": {},
    "rolling": {"async_mode": "false", "rolling_batch": "djl-llm"},
    "plain": {"async_mode": "false"},
    "dynamic": {"async_mode": "false", "batch_size": "4"},
}


@dataclass
class Server:
    url: str
    client: httpx.Client
    process: subprocess.Popen | None = None  # a server on a thread has no process, and no log of its own
    log_file: Path | None = None
    host: str = "embedded"
    mode: str = "async"

    @property
    def log(self):
        return self.log_file.read_text(errors="replace")

    @property
    def djl_writes_errors(self):
        return self.host != "embedded" and self.mode in ("async", "rolling")

    def post(self, body, content_type="application/json", headers=None):
        content = body if isinstance(body, bytes | str) else json.dumps(body)
        return self.client.post(
            "/invocations", content=content, headers={"Content-Type": content_type, **(headers or {})}
        )

    def ask(self, body):
        response = self.post(body)
        assert response.status_code == 200, response.text
        return response.json()

    def generate(self, prompt, **parameters):
        return self.ask({"inputs": prompt, "parameters": parameters})

    def stream(self, prompt, **parameters):
        response = self.post({"inputs": prompt, "parameters": parameters, "stream": True})
        assert response.status_code == 200, response.text
        return [json.loads(line) for line in response.text.splitlines()]

    def open_stream(self, prompt, **parameters):
        return self.client.stream(
            "POST", "/invocations", json={"inputs": prompt, "parameters": parameters, "stream": True}
        )


def joined(records):
    return "".join(record["token"]["text"] for record in records)


def metrics(server, headers=None):
    """Return the metrics by name and labels, summed over the models.

    From DJL's log, they are the main model's: counters are summed and gauges give their last value.
    """
    if server.host == "embedded":
        return read_scrape(server.client.get("/metrics", headers=headers).text)
    file, values = server.log_file.with_name("logs") / "model_metric.log", {}
    text = file.read_text() if server.host == "serving" else server.log
    for name, value, status, kind in re.findall(
        r"(\w+)\.\w+:([\d.]+)\|#Model:model(?:,Status:(\d+))?[|\d]*([cg])", text
    ):
        key = f"{name} {status}".strip()
        values[key] = float(value) + (values.get(key, 0) if kind == "c" else 0)
    return values


def read_scrape(text):
    values = {}
    for family in text_string_to_metric_families(text):
        for sample in family.samples:
            key = " ".join([sample.name, *(value for label, value in sample.labels.items() if label != "model_name")])
            values[key] = values.get(key, 0) + sample.value
    return values


def djl_worker(server):
    family = psutil.Process(server.process.pid).children(recursive=True)
    return next(process for process in family if is_alive(process) and is_worker(process.cmdline()))


def is_alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def torchrun_node(folder, arguments):
    """The command and variables of one of two nodes. They meet in a file, since torchrun's store listens everywhere."""
    meeting = [
        "--rdzv-backend=c10d",
        "--rdzv-conf=store_type=file",
        f"--rdzv-endpoint={folder}/meeting",
        "--rdzv-id=test",
    ]
    command = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2", "--local-addr=127.0.0.1", *meeting]
    return [*command, *arguments], {"TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1"}


def free_port():
    """Return a port below those that the system hands out, so that no connection takes it before its server starts."""
    while True:
        with suppress(OSError), socket.create_server(("127.0.0.1", 10_000 + secrets.randbelow(20_000))) as probe:
            return probe.getsockname()[1]


def wait_until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.05)


@contextmanager
def running(command, port, environment=None, cwd=ROOT, **labels):
    """Run a server until the block ends. `{scratch}` in the command or environment is a folder of its own."""
    with tempfile.TemporaryDirectory() as scratch:
        log_file, url = Path(scratch, "log"), f"http://127.0.0.1:{port}"
        added = {name: value.replace("{scratch}", scratch) for name, value in (environment or {}).items()}
        with log_file.open("wb") as log:
            process = subprocess.Popen(
                [str(part).replace("{scratch}", scratch) for part in command],
                env={**os.environ, "OPT_OUT_TRACKING": "true", **added},
                cwd=cwd,
                stdout=log,
                stderr=subprocess.STDOUT,
            )
        server = Server(url, _client_for(url), process, log_file, **labels)
        try:
            wait_until(lambda: _is_up(server))
            yield server
        finally:
            server.client.close()
            _end(process)


def _client_for(url):
    return httpx.Client(base_url=url, timeout=120, trust_env=False, limits=httpx.Limits(max_keepalive_connections=0))


def _is_up(server):
    assert server.process.poll() is None, server.log
    assert "Failed invoke" not in server.log, server.log  # in async mode DJL would then hang
    with suppress(httpx.TransportError):
        return server.client.get("/ping").status_code == 200
    return False


def _end(process):
    family = []
    with suppress(psutil.NoSuchProcess):
        family = psutil.Process(process.pid).children(recursive=True) if process.poll() is None else []
    for member in [process, *family]:
        with suppress(psutil.NoSuchProcess):
            member.kill()
    process.wait()


def start(host, model, mode="async", model_directory=ROOT, variables=None, **options):
    """Start a host: embedded, engine (DJL's Python engine alone), serving (DJL Serving) or thread.

    The last is the embedded server in this process. It starts at once, so prefer it unless the process is under test.
    """
    if host == "thread":
        return _load_in_thread(model, options)
    port, options = free_port(), {**MODES[mode], **options}
    pairs = [f"{key}={value}" for key, value in options.items()]
    if host == "engine":
        jvm = [*JAVA, "-cp", f"{djl_engine()}{os.pathsep}{djl_engine()}/*", "-Djava.io.tmpdir={scratch}"]
        command = [*jvm, "EngineHost", model_directory, port, *pairs]
        command += [f"model_id={model}"] if model else []
        environment = {
            "PYTHON_EXECUTABLE": sys.executable,
            "PYTHONPATH": python_path(),  # the package is installed, or in the model directory
            "DJL_CACHE_DIR": "{scratch}",
            "DJL_OFFLINE": "true",
            "OMP_NUM_THREADS": "1",  # as DJL's start script sets it
        }
        return running(command, port, environment | (variables or {}), host=host, mode=mode)
    if host == "serving":
        require_djl_serving()
    command = [*DJL_LLM, "serve", model, "--port", port, "--server", "djl" if host == "serving" else "embedded"]
    if host == "serving":
        command.append("--djl-home={scratch}")
    return running([*command, *(f"--option={pair}" for pair in pairs)], port, variables, host=host, mode=mode)


def start_on_directory(host, model_directory, variables):
    """DJL on a model directory as it stands, with nothing of ours to launch it."""
    if host == "engine":
        return start(host, None, model_directory=model_directory, variables=variables)
    require_djl_serving()
    port = free_port()
    environment = {
        "PYTHON_EXECUTABLE": sys.executable,
        "PYTHONPATH": python_path(),  # the package is installed, or in the model directory
        "JAVA_OPTS": "-Djava.io.tmpdir={scratch}",
        "MODEL_SERVER_HOME": "{scratch}",
        "DJL_OFFLINE": "true",
        **{f"SERVING_{name}_ADDRESS": f"http://127.0.0.1:{port}" for name in ("INFERENCE", "MANAGEMENT")},
    }
    return running(["djl-serving", "-m", model_directory], port, environment | variables, host=host)


@contextmanager
def embedded_in_thread(service):
    """Serve a service of this process, which a test can then watch or disturb. Yields the URL."""
    server = embedded.Server(service)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        try:
            yield f"http://127.0.0.1:{listener.getsockname()[1]}"
        finally:
            server.request_exit()
            thread.join()


@contextmanager
def _load_in_thread(model, options):
    service = driving.load(model, **options)
    with closing(service), embedded_in_thread(service) as url, _client_for(url) as client:
        yield Server(url, client)
