"""Start each contender with its best settings.

A contender is a context manager that yields a `Run`: a function that times some jobs at a given concurrency.
"""

from __future__ import annotations

import json
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path

import javaproperties
from tokenizers import Tokenizer

from benchmarks.peers import installation, results
from benchmarks.peers.clients import run_completions, run_stock_handler
from benchmarks.peers.processes import LOOPBACK, free_port, serving, stop_process_tree
from handlers.bench.contenders import EngineContender, TransformersContender
from handlers.bench.workloads import NO_SHORTCUTS, Job, Timing

Run = Callable[[Sequence[Job], int], Timing]


@dataclass(frozen=True)
class Setup:
    """The model and the resources that every contender is given."""

    checkpoint: Path
    tokenizer: Tokenizer
    threads: int
    in_flight: int
    context: int

    @property
    def engine_options(self) -> dict[str, str]:
        return {"num_threads": str(self.threads), "device_id": "-1", **NO_SHORTCUTS}


@contextmanager
def engine_in_process(setup: Setup) -> Iterator[Run]:
    yield EngineContender.load({"model_id": str(setup.checkpoint), **setup.engine_options}).run


@contextmanager
def engine_served(
    setup: Setup, server: str, variables: Mapping[str, str] | None = None, **options: str
) -> Iterator[Run]:
    """Run `djl-llm serve` with this server, `djl` or `embedded`."""
    port = free_port()
    command = [sys.executable, "-m", "handlers.cli", "serve", setup.checkpoint, "--server", server]
    pairs = [f"--option={key}={value}" for key, value in (setup.engine_options | options).items()]
    with serving([*command, "--port", port, *pairs], port, "/ping", variables) as url:
        yield partial(run_completions, f"{url}/invocations")


@contextmanager
def llama_cpp(setup: Setup, precision: str) -> Iterator[Run]:
    """Run llama-server on the checkpoint, converted to GGUF in this precision."""
    port = free_port()
    command = [
        installation.llama_program("llama-server"),
        *("--model", installation.gguf_weights(setup.checkpoint, precision)),
        *("--host", LOOPBACK, "--port", port, "--offline", "--no-ui"),
        *("--threads", setup.threads, "--threads-batch", setup.threads),
        *("--parallel", setup.in_flight, "--ctx-size", setup.in_flight * setup.context, "--no-kv-unified"),
        *("--flash-attn", "on"),
        *("--no-cache-prompt", "--cache-ram", 0),
        *("--samplers", "top_k", "--top-k", 1),  # its cheapest way to be greedy
    ]
    with serving(command, port, "/health") as url:
        yield partial(run_completions, f"{url}/v1/completions")


def openvino_f16(setup: Setup) -> AbstractContextManager[Run]:
    return openvino(installation.openvino_weights(setup.checkpoint, "f16"), setup.threads, KV_CACHE_PRECISION="f16")


@contextmanager
def openvino(weights: Path, threads: int, **properties: str) -> Iterator[Run]:
    """Run OpenVINO GenAI in a worker process, because it is installed only in the peers' environment."""
    as_json = json.dumps({"INFERENCE_NUM_THREADS": threads, **properties})
    worker = subprocess.Popen(
        [installation.python(), "-m", "benchmarks.peers.openvino_worker", weights, as_json],
        env=installation.offline_environment(),
        cwd=installation.ROOT,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
    )

    def run(jobs: Sequence[Job], in_flight: int) -> Timing:
        assert worker.stdin
        assert worker.stdout
        worker.stdin.write(json.dumps([[asdict(job) for job in jobs], in_flight]).encode() + b"\n")
        worker.stdin.flush()
        line = worker.stdout.readline()
        if not line:
            raise RuntimeError(f"Its process ended with status {worker.wait()}")
        return Timing(**json.loads(line))

    try:
        yield run
    finally:
        stop_process_tree(worker)


@contextmanager
def transformers(setup: Setup) -> Iterator[Run]:
    yield TransformersContender.load({"model_id": str(setup.checkpoint), "num_threads": str(setup.threads)}, "cpu").run


@contextmanager
def stock_handler(setup: Setup) -> Iterator[Run]:
    """Run DJL Serving with its own `huggingface` handler and dynamic batching."""
    if not shutil.which("djl-serving"):
        raise RuntimeError("djl-serving is not on the PATH")
    properties = {
        "engine": "Python",
        "option.entryPoint": "djl_python.huggingface",
        "option.model_id": str(setup.checkpoint),
        "option.task": "text-generation",
        "option.dtype": "fp32",  # its fastest type on most processors
        "option.rolling_batch": "disable",  # its rolling batch would need vLLM
        "option.predict_timeout": "3600",
        "batch_size": str(setup.in_flight),
        "max_batch_delay": "50",  # milliseconds: enough for a whole batch to arrive
        "minWorkers": "1",
        "maxWorkers": "1",
        "load_on_devices": "-1",
    }
    port = free_port()
    with tempfile.TemporaryDirectory() as scratch:
        model = Path(scratch, "model")
        model.mkdir()
        (model / "serving.properties").write_text(javaproperties.dumps(properties))
        variables = {
            "OMP_NUM_THREADS": str(setup.threads),  # DJL's start script would make it 1
            "PYTHON_EXECUTABLE": sys.executable,
            "JAVA_OPTS": f"-Djava.io.tmpdir={scratch}",  # two servers that share it kill each other's workers
            "MODEL_SERVER_HOME": scratch,
            **{f"SERVING_{api}_ADDRESS": f"http://{LOOPBACK}:{port}" for api in ("INFERENCE", "MANAGEMENT")},
        }
        with serving(["djl-serving", "-m", f"model={model.as_uri()}"], port, "/ping", variables) as url:
            yield partial(run_stock_handler, f"{url}/invocations", setup.tokenizer)


# The contenders take turns in this order, which puts each one next to those that it is compared with.
CONTENDERS: dict[str, Callable[[Setup], AbstractContextManager[Run]]] = {
    results.TRANSFORMERS: transformers,
    results.STOCK_HANDLER: stock_handler,
    results.ENGINE_ON_DJL: partial(engine_served, server="djl"),
    results.ENGINE_IN_PROCESS: engine_in_process,
    results.OPENVINO: openvino_f16,
    results.ENGINE: partial(engine_served, server="embedded"),
    results.LLAMA_F16: partial(llama_cpp, precision="f16"),
    results.ENGINE_INT8: partial(engine_served, server="embedded", quantize="int8"),
    results.LLAMA_Q8: partial(llama_cpp, precision="q8_0"),
}
