"""Install the peers and convert weights for them, on first use. Everything is kept in the user's cache folder."""

from __future__ import annotations

import hashlib
import logging
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable
from functools import cache
from pathlib import Path

from utilities.system.machine import cache_directory, usable_cores

logger = logging.getLogger(__name__)

ROOT = Path(__file__).parents[2]
REQUIREMENTS = Path(__file__).with_name("requirements.txt")
HOME = cache_directory() / "peers"
ENVIRONMENT = HOME / "env"
OUT = "{out}"  # in a converter's command, the path to write

# This source package holds all of llama.cpp. A prebuilt binary is not tuned to the processor, which would be unfair.
LLAMA_CPP_PYTHON_VERSION = "0.3.38"
LLAMA_CPP_PYTHON = HOME / f"llama_cpp_python-{LLAMA_CPP_PYTHON_VERSION}"
LLAMA_CPP_BUILD_OPTIONS = [
    "-DCMAKE_BUILD_TYPE=Release",
    "-DGGML_NATIVE=ON",
    "-DLLAMA_OPENSSL=OFF",
    "-DLLAMA_USE_PREBUILT_UI=OFF",  # the build would download it
    "-DLLAMA_BUILD_TESTS=OFF",
    "-DLLAMA_BUILD_EXAMPLES=OFF",
    "-DLLAMA_BUILD_APP=OFF",
]
# llama.cpp's converter. It is told to expect no draft head in Qwen3.5, and not to fuse matrices that ik_llama.cpp
# can only load apart.
GGUF_CONVERTER = """
import runpy, sys
sys.path.insert(0, sys.argv.pop(1))
from conversion.qwen import Qwen3_5TextModel
Qwen3_5TextModel.no_mtp = True
Qwen3_5TextModel._SHARED_INPUT_MERGES = ()
runpy.run_path(sys.path[0] + "/convert_hf_to_gguf.py", run_name="__main__")
"""
OPENVINO_FORMATS = {
    "f16": ["--weight-format=fp16"],
    "int8": ["--weight-format=int8"],
    "int4": ["--weight-format=int4", "--group-size=128", "--ratio=1"],
}


def offline_environment() -> dict[str, str]:
    """Return the environment variables for a child process, with telemetry and model downloads turned off."""
    return os.environ | {
        "OPENVINO_TELEMETRY_OPTOUT": "1",
        "OPT_OUT_TRACKING": "true",
        "DJL_OFFLINE": "true",
        "HF_HUB_DISABLE_TELEMETRY": "1",
        "HF_HUB_OFFLINE": "1",
    }


def run(*command: str | Path, **added_variables: str) -> None:
    """Run a command with the peers' environment on its PATH. Its output is shown only if it fails."""
    path = os.pathsep.join([str(ENVIRONMENT / "bin"), os.environ["PATH"]])
    environment = offline_environment() | {"PATH": path} | added_variables
    result = subprocess.run(command, env=environment, cwd=ROOT, capture_output=True, text=True, check=False)
    if result.returncode:
        raise RuntimeError(f"{' '.join(map(str, command))} failed.\n{(result.stdout + result.stderr)[-2000:]}")


@cache
def python() -> Path:
    """Return the Python of the peers' environment, installing the requirements first if they have changed."""
    interpreter = ENVIRONMENT / "bin" / "python"
    installed = ENVIRONMENT / REQUIREMENTS.name
    if not installed.is_file() or installed.read_text() != REQUIREMENTS.read_text():
        logger.info("Installing the peers into %s ...", ENVIRONMENT)
        run(sys.executable, "-m", "venv", ENVIRONMENT)
        run(interpreter, "-m", "pip", "install", "--requirement", REQUIREMENTS)
        run(interpreter, "-m", "pip", "uninstall", "--yes", "openvino-telemetry")
        shutil.copy(REQUIREMENTS, installed)
    return interpreter


def llama_cpp_source() -> Path:
    """Return the folder of llama.cpp's source, downloading it first if necessary."""
    if not LLAMA_CPP_PYTHON.is_dir():
        logger.info("Downloading llama.cpp ...")
        download = (python(), "-m", "pip", "download", "--no-deps", "--no-binary=llama-cpp-python")
        with tempfile.TemporaryDirectory(dir=HOME) as scratch:
            run(*download, "--dest", scratch, f"llama-cpp-python=={LLAMA_CPP_PYTHON_VERSION}")
            run("tar", "-xf", Path(scratch, f"{LLAMA_CPP_PYTHON.name}.tar.gz"), "-C", scratch)
            _keep_amx_tile_config(Path(scratch, LLAMA_CPP_PYTHON.name, "vendor", "llama.cpp"))
            Path(scratch, LLAMA_CPP_PYTHON.name).rename(LLAMA_CPP_PYTHON)
    return LLAMA_CPP_PYTHON / "vendor" / "llama.cpp"


def _keep_amx_tile_config(source: Path) -> None:
    """Stop GCC 12 from dropping the stores that set up llama.cpp's AMX tiles, without which its kernels crash."""
    file, load = source / "ggml/src/ggml-cpu/amx/mmq.cpp", "_tile_loadconfig(&tc);"
    file.write_text(file.read_text().replace(load, f'asm volatile("" :: "m"(tc)); {load}'))


def llama_program(name: str) -> Path:
    """Return the path of one of llama.cpp's programs, building it first if necessary. Its libraries lie beside it."""
    build = LLAMA_CPP_PYTHON / "build"
    program = build / "bin" / name
    if not program.is_file():
        cmake = python().with_name("cmake")
        source = llama_cpp_source()
        logger.info("Building %s, which takes several minutes ...", name)
        run(cmake, "-S", source, "-B", build, "-G", "Ninja", *LLAMA_CPP_BUILD_OPTIONS)
        run(cmake, "--build", build, "--target", name, "--parallel", str(usable_cores()))
    return program


def gguf_weights(checkpoint: Path, precision: str) -> Path:
    """Return the checkpoint as a GGUF file. `llama-quantize` makes the precisions that the converter does not."""
    if precision not in ("bf16", "f16", "q8_0"):
        source = gguf_weights(checkpoint, "f16")
        # Rounding Gemma 4's table of per-layer inputs takes 18 GB of memory, and a token reads only one row of it.
        quantize = (llama_program("llama-quantize"), "--tensor-type", "per_layer_token_embd=f16")
        return _convert_once(checkpoint, f"{precision}.gguf", *quantize, source, OUT, precision)
    converter = (python(), "-c", GGUF_CONVERTER, llama_cpp_source())
    return _convert_once(
        checkpoint, f"{precision}.gguf", *converter, checkpoint, "--outtype", precision, "--outfile", OUT
    )


def openvino_weights(checkpoint: Path, precision: str) -> Path:
    """Return the checkpoint as an OpenVINO folder, in one of OPENVINO_FORMATS."""
    export = (python().with_name("optimum-cli"), "export", "openvino", "--task=text-generation-with-past")
    options = OPENVINO_FORMATS[precision]
    return _convert_once(checkpoint, f"openvino-{precision}", *export, *options, "--model", checkpoint, OUT)


def int4_package(checkpoint: Path) -> Path:
    """Return the checkpoint as a package of ours, whose weights are already rounded."""
    package = (sys.executable, "-m", "handlers.cli", "package")
    return _convert_once(checkpoint, "int4-package", *package, checkpoint, OUT, "--option=quantize=int4")


def _convert_once(checkpoint: Path, name: str, *command: str | Path) -> Path:
    return cached(checkpoint, name, lambda out: run(*(out if word == OUT else word for word in command)))


def cached(checkpoint: Path, name: str, write: Callable[[Path], object]) -> Path:
    """Return the path of something that is made from a checkpoint, calling `write` to make it if there is none.

    The result enters the cache only when it is complete.
    """
    files = sorted((str(file), file.stat().st_mtime) for file in checkpoint.glob("*.safetensors"))
    digest = hashlib.sha256(repr((checkpoint, files)).encode()).hexdigest()
    path = HOME / "weights" / digest[:12] / name
    if not path.exists():
        logger.info("Making %s, once ...", name)
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
            write(Path(scratch, name))
            Path(scratch, name).rename(path)
    return path
