"""Packages, unpacked read-only elsewhere and served with only what their image has."""

import hashlib
import json
import os
import re
import shutil
import subprocess
import sys
import tarfile
import tracemalloc
from pathlib import Path

import pytest

from handlers.hosts.model_directory import read_options
from handlers.packaging.archive import write_package
from tests.support import driving, hosts, wheels
from tests.support.adapters import write_adapter
from tests.support.checkpoints import mpt_config, mpt_weights, write, write_mpt
from tests.support.tools import ROOT, SUPPORT, djl_llm, lmi_python, python_path
from utilities.errors import LoadError

# What we import of each image. The toolkit's has no einops, llguidance or pydantic.
LMI_IMAGE = ["torch", "transformers", "psutil", "einops", "pydantic", "llguidance", "prometheus-client", "pip"]
CPU_FULL_IMAGE = ["torch", "numpy", "pydantic", "cloudpickle", "requests"]
TOOLKIT = ["sagemaker-huggingface-inference-toolkit!", "sagemaker-inference!", "multi-model-server!"]
TOOLKIT_IMAGE = ["torch", "transformers", "psutil", "pillow", "scipy", "six", "pip", *TOOLKIT]
COMPILER = re.compile(r"(^|-)(cc|gcc|g\+\+|c\+\+|clang)")
PROMPT = "My garden is"
THIS_PYTHON = f"--python-version={sys.version_info.major}.{sys.version_info.minor}"


@pytest.fixture(scope="module")
def adapter(tiny_mpt, tmp_path_factory):
    return write_adapter(tmp_path_factory.mktemp("adapter"), tiny_mpt)


@pytest.fixture(scope="module")
def reference(tiny_mpt, adapter):
    return driving.load(tiny_mpt, adapters={"mine": adapter})


def image(folder, distributions):
    """The variables of a machine with those distributions, no compiler and no Hub."""
    subprocess.run([lmi_python(), "-m", "tests.support.image", folder / "image", *distributions], cwd=ROOT, check=True)
    (folder / "bin").mkdir()
    for program in (found for entry in os.environ["PATH"].split(os.pathsep) for found in Path(entry).glob("*")):
        if not (COMPILER.search(program.name) or os.path.lexists(folder / "bin" / program.name)):
            (folder / "bin" / program.name).symlink_to(program)
    variables = {
        "PYTHON_EXECUTABLE": folder / "image/bin/python",
        "PATH": folder / "bin",
        "DJL_LLM_CACHE": folder / "cache",
    }
    return {name: str(value) for name, value in variables.items()} | {
        "HF_HUB_OFFLINE": "1",
        "PYTHONDONTWRITEBYTECODE": "1",
    }


def unpacked(folder, *arguments):
    djl_llm("package", arguments[0], folder / "model.tar.gz", *arguments[1:])
    subprocess.run(
        "mkdir model && tar -xf model.tar.gz -C model && chmod -R a-w model", shell=True, cwd=folder, check=True
    )
    return folder / "model"


def listing(folder):
    """Root can write to a read-only folder, so look."""
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize("host", ["engine", "serving"])
@pytest.mark.parametrize("target", ["djl", "jumpstart"])
def test_it_serves_under_djl(cpp, tmp_path, tiny_mpt, adapter, reference, target, host):
    if host == "serving":
        hosts.require_djl_serving()
    hooks = f"-oformatters={SUPPORT / 'formatted_model.py'}"
    folder = unpacked(tmp_path, tiny_mpt, "--target", target, f"--adapter=mine={adapter}", "-omax_model_len=99", hooks)
    before = listing(folder)
    with hosts.start_on_directory(host, folder, image(tmp_path, LMI_IMAGE)) as server:
        assert "C++ back end" in server.log
        assert "no effect" not in server.log
        for name in ("", "mine"):
            expected = driving.generate(reference, PROMPT, adapters=name)["generated_text"]
            assert server.ask({"inputs": PROMPT, "adapters": name}) == {"generated_text": expected, "signed": True}
        assert "limit is 99" in server.post({"inputs": "z" * 150}).text
        assert server.generate(PROMPT, grammar={"type": "regex", "value": "ok"})["generated_text"] == "ok"
    assert listing(folder) == before


def test_djl_installs_what_its_cpu_image_lacks_with_no_index(cpp, tmp_path, tiny_mpt, reference):
    folder = unpacked(tmp_path, tiny_mpt, "--target=djl-cpu", THIS_PYTHON)
    before = listing(folder)
    # DJL's virtual environment sees only a system's libraries, and the image here is itself a virtual environment.
    variables = image(tmp_path, CPU_FULL_IMAGE) | {"PYTHONPATH": python_path(tmp_path / "image-packages")}
    variables |= {"DJL_VENV_DIR": str(tmp_path / "venvs"), "PIP_COMPILE": "false"}
    with hosts.start_on_directory("engine", folder, variables) as server:
        assert "C++ back end" in server.log
        assert "no effect" not in server.log
        assert server.ask({"inputs": PROMPT}) == driving.ask(reference, {"inputs": PROMPT})
        assert server.generate(PROMPT, grammar={"type": "regex", "value": "ok"})["generated_text"] == "ok"
        assert list(tmp_path.glob("venvs/*/lib/*/site-packages/transformers"))
    assert not list(folder.glob("requirements/torch*")) + list(folder.glob("requirements/numpy*"))
    assert listing(folder) == before


def test_a_jumpstart_package_has_the_adapter_api_with_enable_lora(tmp_path, tiny_mpt, adapter, reference):
    hosts.require_djl_serving()
    folder = unpacked(tmp_path, tiny_mpt, "--target=jumpstart", "-oenable_lora=true")
    with hosts.start_on_directory("serving", folder, {}) as server:
        assert server.client.post("/adapters", params={"name": "mine", "src": str(adapter)}).status_code == 200
        body = {"inputs": PROMPT, "adapters": "mine"}
        assert server.ask(body) == driving.ask(reference, body) != server.ask({"inputs": PROMPT})


@pytest.mark.parametrize(
    ("target", "enable_lora", "config"),
    [
        ("jumpstart", "true", "checkpoint/config.json"),  # where DJL does not see it
        ("jumpstart", "false", "config.json"),
        ("djl", "false", "checkpoint/config.json"),
    ],
)
def test_enable_lora_is_honoured(tmp_path, tiny_mpt, target, enable_lora, config):
    djl_llm("package", tiny_mpt, tmp_path / "out", "--target", target, f"-oenable_lora={enable_lora}")
    options = read_options(tmp_path / "out/serving.properties")
    assert options["enable_lora"] == enable_lora
    assert list(tmp_path.rglob("config.json")) == [tmp_path / "out" / config]
    assert Path(options.get("checkpoint", "")) == Path(config).parent


def test_it_answers_through_the_toolkit_with_workers_that_start_together(cpp, tmp_path, tiny_mpt, reference):
    folder = unpacked(tmp_path, tiny_mpt, "--target=sagemaker-hf", THIS_PYTHON, "-oserved_model_name=modèle")
    environment = os.environ | image(tmp_path, TOOLKIT_IMAGE)
    in_image, options = environment["PYTHON_EXECUTABLE"], {"cwd": "/", "env": environment}
    assert subprocess.run([in_image, "-c", "import pydantic"], capture_output=True, **options).returncode
    subprocess.run([in_image, "-m", "pip", "install", "-qr", folder / "code/requirements.txt"], check=True, **options)

    chat = {"messages": [{"role": "user", "content": "Café?"}], "seed": 1, "ignore_eos": True}
    calls = [["application/json", chat], ["application/json; charset=utf-8", {"inputs": PROMPT}]]
    calls += [["application/json", body] for body in (chat | {"top_p": 7}, chat | {"stream": True})]
    command = [in_image, shutil.copy(SUPPORT / "toolkit.py", tmp_path), folder, json.dumps(calls)]
    workers = [subprocess.Popen(command, stdout=subprocess.PIPE, **options) for _ in range(2)]
    expected = driving.ask(reference, chat | {"max_tokens": 512, "temperature": 0.7, "top_p": 0.9})
    for worker in workers:
        report = json.loads(worker.communicate()[0].splitlines()[-1])
        assert report["backend"].startswith("C++")
        statuses, (chatted, plain, wrong, streamed) = zip(*report["results"], strict=True)
        assert statuses == (200, 200, 400, 400)
        assert (chatted["choices"], chatted["model"]) == (expected["choices"], "modèle")
        assert chatted["usage"]["total_tokens"] == expected["usage"]["total_tokens"]
        assert plain == driving.ask(reference, {"inputs": PROMPT})
        assert ("top_p" in wrong, "cannot stream" in streamed) == (True, True)


def test_it_is_reproducible_and_its_manifest_is_true(cpp, tmp_path, tiny_mpt, adapter, monkeypatch):
    monkeypatch.setenv("OPTION_HF_TOKEN", str(tmp_path))  # neither a secret nor a local path may get in
    wheel = wheels.build(tmp_path)
    arguments = ["--target=jumpstart", f"--adapter=mine={adapter}", f"--flash-attn-wheel={wheel}"]
    for name in ("first.tar.gz", "folder", "second.tar.gz"):
        wheel.touch()
        djl_llm("package", tiny_mpt, tmp_path / name, *arguments)
    assert (tmp_path / "first.tar.gz").read_bytes() == (tmp_path / "second.tar.gz").read_bytes()
    files = listing(tmp_path / "folder")
    with tarfile.open(tmp_path / "first.tar.gz") as tar:
        assert {entry.name: tar.extractfile(entry).read() for entry in tar} == files
    manifest = json.loads(files.pop("manifest.json"))
    assert manifest["format_version"] == 1
    assert manifest["files"] == {
        name: {"bytes": len(data), "sha256": hashlib.sha256(data).hexdigest()} for name, data in files.items()
    }
    assert {"model.safetensors", "code/inference.py", f"code/lib/extra_dependencies/{wheel.name}"} < files.keys()
    assert not [
        name for name, data in files.items() if str(tmp_path.parent).encode() in data and "adapter_config" not in name
    ]
    with pytest.raises(LoadError, match="--force"):
        djl_llm("package", tiny_mpt, tmp_path / "first.tar.gz")


@pytest.mark.parametrize("as_tar", [False, True])
def test_weights_are_streamed(tmp_path, as_tar):
    (tmp_path / "weights").write_bytes(bytes(64 << 20))
    tracemalloc.start()
    write_package({"weights": tmp_path / "weights"}, {}, tmp_path / "out", as_tar)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 8 << 20


def test_what_would_not_load_is_refused_and_leaves_nothing(tmp_path, tiny_mpt):
    mismatched = write(tmp_path / "model", mpt_config(expansion_ratio=2), mpt_weights(mpt_config()))
    for arguments, complaint in [
        ([mismatched], "has shape"),
        ([tiny_mpt, f"--adapter=a={mismatched}"], "adapter 'a' is refused"),
        ([tiny_mpt, f"--flash-attn-wheel={mismatched / 'config.json'}"], "should be a flash-attn wheel"),
    ]:
        with pytest.raises(LoadError, match=complaint):
            djl_llm("package", arguments[0], tmp_path / "out.tar.gz", *arguments[1:])
    assert list(tmp_path.iterdir()) == [mismatched]


@pytest.mark.parametrize(("folder", "warns"), [("offload", True), ("/tmp/offload", False), ("~/offload", False)])
@pytest.mark.parametrize("stored", [False, True])
def test_the_offload_folder_is_not_resolved_on_this_machine(tmp_path, caplog, folder, warns, stored):
    model = write_mpt(tmp_path / "model")
    if stored:
        (model / "serving.properties").write_text(f"option.offload_folder={folder}")
    djl_llm("package", model, tmp_path / "out", "-otrust_remote_code=true" if stored else f"-ooffload_folder={folder}")
    assert read_options(tmp_path / "out/serving.properties")["offload_folder"] == folder
    assert ("read-only" in caplog.text) == warns
