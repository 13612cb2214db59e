import json
import logging
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from handlers.hosts.model_directory import write_model_directory
from tests.support import hosts
from tests.support.checkpoints import write_llama, write_mpt
from tests.support.driving import generate, load, token_ids
from tests.support.tools import ROOT, require, variation


def run(*arguments, **environment):
    command = [*hosts.DJL_LLM, "serve", *map(str, arguments)]
    return subprocess.run(
        command, cwd=ROOT, capture_output=True, text=True, timeout=90, env={**os.environ, **environment}
    )


def path_without_djl():
    folders = os.environ["PATH"].split(os.pathsep)
    return os.pathsep.join(folder for folder in folders if not shutil.which("djl-serving", path=folder))


def test_the_readmes_commands_work_and_the_default_server_is_named(smollm):
    require("curl", "make")
    port = hosts.free_port()
    readme = (ROOT / "README.md").read_text().replace("\\\n", "").replace(":8080", f":{port}")
    command = [*re.search(r"^make serve\b", readme, re.MULTILINE)[0].split(), f"PORT={port}"]
    command += ["--assume-old=.venv/installed"]
    if (script := Path(sys.executable).with_name("djl-llm")).exists():  # .venv-lmi has none of its own
        command += [f"BIN={script.parent}"]
    with hosts.running(command, port, {"PATH": path_without_djl(), "OPTION_REVISION": smollm.name}) as server:
        plain, streamed, printed = (
            subprocess.check_output(line, shell=True, text=True)
            for line in re.findall(r"^ *(curl .*)$", readme + server.log, re.MULTILINE)
        )
        assert "Using the embedded server" in server.log
        assert f"Ready at {server.url}" in server.log
    assert plain.strip() in readme
    assert hosts.joined(map(json.loads, streamed.splitlines())) == json.loads(plain)["generated_text"]
    assert "Paris" in printed


@pytest.mark.parametrize("host", ["embedded", "serving"])
@pytest.mark.parametrize("stop", [signal.SIGINT, variation(signal.SIGTERM)])
def test_it_listens_on_loopback_only_and_leaves_no_process_behind(smollm, host, stop):
    with (
        hosts.start(host, smollm, shutdown_timeout=1 if stop == signal.SIGTERM else 600) as server,
        server.open_stream("Monday", max_new_tokens=8000, ignore_eos_token=True) as stream,
    ):
        launcher = psutil.Process(server.process.pid)
        family = [launcher, *launcher.children(recursive=True)]
        connections = [connection for member in family for connection in member.net_connections()]
        listening = {connection.laddr.ip for connection in connections if connection.status == "LISTEN"}
        assert {address.removeprefix("::ffff:") for address in listening} == {"127.0.0.1"}
        server.process.send_signal(stop)
        if host == "embedded":
            assert json.loads(stream.read().splitlines()[-1])["code"] == 503
        assert server.process.wait(30) == 0
        hosts.wait_until(lambda: not any(map(hosts.is_alive, family)), seconds=10)
        assert "Traceback" not in server.log


@pytest.mark.parametrize(("server", "flag"), [("embedded", "--port"), ("djl", "--port"), ("djl", "--management-port")])
def test_a_port_in_use_is_one_line(tiny_mpt, server, flag):
    if server == "djl":
        hosts.require_djl_serving()
    with socket.create_server(("127.0.0.1", 0)) as taken:
        result = run(tiny_mpt, "--port=0", flag, taken.getsockname()[1], "--server", server)
    assert result.returncode == 1
    assert re.fullmatch(rf"Error: Port \d+ cannot be used: .* {flag}\n", result.stderr)


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        (["./nowhere"], "./nowhere is not a folder"),
        (["./nowhere", "-o", "dtype=int3"], "option.dtype"),
        (["./nowhere", "-o", "dtype"], "KEY=VALUE"),
        (["./nowhere", "--api-key= "], "is blank"),
        (["./nowhere", "--server", "djl"], "djl-serving on PATH"),
    ],
)
def test_mistakes_are_explained_without_a_traceback(arguments, complaint):
    result = run(*arguments, "--port", 0, PATH=path_without_djl())
    assert result.returncode != 0
    assert complaint in result.stderr
    assert "Traceback" not in result.stderr


@pytest.mark.parametrize("server", ["embedded", "djl"])
def test_a_model_that_cannot_load_ends_the_command(tmp_path, server):
    if server == "djl":
        hosts.require_djl_serving()
    result = run(write_mpt(tmp_path, attn_config={"prefix_lm": True}), "--port", 0, "--server", server)
    assert result.returncode == 1
    assert "prefix_lm" in result.stdout + result.stderr
    assert "Ready" not in result.stdout


def test_djl_reads_the_model_directory_that_we_write(tmp_path):
    model = write_mpt(tmp_path / "modèle 🦊 \\n=1")
    write_model_directory(tmp_path / "written", {"model_id": str(model), "rolling_batch": "ours", "max_model_len": "9"})
    with hosts.start("engine", None, model_directory=tmp_path / "written") as server:
        assert "rolling batch mode" in server.log
        assert "limit is 9" in server.post({"inputs": "z" * 20}).text


def test_it_survives_a_hang_up_under_nohup(tiny_mpt):
    port = hosts.free_port()
    with hosts.running(
        ["nohup", *hosts.DJL_LLM, "serve", tiny_mpt, "--port", port, "--server", "embedded"], port
    ) as server:
        server.process.send_signal(signal.SIGHUP)
        with pytest.raises(subprocess.TimeoutExpired):
            server.process.wait(2)
        assert server.post({"inputs": "Monday"}).status_code == 200


@pytest.mark.parametrize("write", [write_llama, variation(write_mpt)])
def test_it_generates_on_the_triton_back_end(tmp_path, write, no_self_check, caplog):
    caplog.set_level(logging.INFO)
    pytest.importorskip("triton")
    expected = generate(load(write(tmp_path), attention_backend="torch"), "my garden", max_new_tokens=4)
    with hosts.start("thread", tmp_path, attention_backend="triton", dtype="fp32") as server:
        assert "Triton back end" in caplog.text
        assert token_ids(server.generate("my garden", max_new_tokens=4, details=True)) == token_ids(expected)


def test_neither_the_command_nor_the_djl_launcher_imports_torch(tiny_mpt, tmp_path, monkeypatch):
    monkeypatch.setenv("DJL_LLM_CACHE", str(tmp_path))  # so that the GGUF file is new
    script = f"""
import sys
from handlers.cli.options import gather_properties
from handlers.hosts.djl import server
gather_properties({str(tiny_mpt)!r}, [])
gather_properties("tests/gguf_files/llama.gguf", [])
print({{"torch", "transformers"}} & sys.modules.keys())
"""
    assert subprocess.check_output([sys.executable, "-c", script], cwd=ROOT, text=True) == "set()\n"
