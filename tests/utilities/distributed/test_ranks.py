"""Ranks as real processes: our own children, and a launcher's."""

import json
import os
import shutil
import subprocess
import sys
import time

import psutil
import pytest

from tests.support import driving, hosts
from tests.support.checkpoints import llama_config, write_model
from tests.support.driving import divergence, load, random_prompt, trace
from tests.support.tools import ROOT, variation
from utilities.distributed.launcher import RankInfo, rank_to_join
from utilities.errors import LoadError
from utilities.settings import Settings

ENDLESS = {"max_new_tokens": 2000, "ignore_eos_token": True}
GENERATE = ["-m", "handlers.cli", "generate", "--raw", "--prompt=Monday", "--max-new-tokens=12", "--json"]


def followers_of(process):
    children = psutil.Process(process).children(recursive=True)
    return [child for child in children if "_follower_main" in str(child.as_dict(["cmdline"]))]


@pytest.mark.parametrize("ranks", [variation(2), 3])
def test_smollm_gives_one_ranks_logits_and_its_children_end_with_it(smollm, smollm_service, ranks):
    service, prompts = load(smollm, tensor_parallel_degree=ranks), [random_prompt(40), random_prompt(3)]
    for (tokens, logits), (split_tokens, split_logits) in zip(
        trace(smollm_service, prompts, 8), trace(service, prompts, 8), strict=True
    ):
        assert split_tokens == tokens
        assert divergence(logits, split_logits) < 5e-4  # products in bf16 alone give 1e-4
    followers = followers_of(os.getpid())
    addresses = {connection.laddr.ip for child in followers for connection in child.net_connections()}
    assert (len(followers), addresses) == (ranks - 1, {"127.0.0.1"})
    service.close()
    assert not any(map(hosts.is_alive, followers))


@pytest.mark.parametrize("host", ["embedded", variation("engine"), "serving"])
def test_when_a_rank_dies_open_requests_fail_within_seconds(tiny_mpt, mpt_service, host):
    expected = driving.generate(mpt_service, "Monday")["generated_text"]
    with hosts.start(host, tiny_mpt, tensor_parallel_degree=2) as server:
        assert "over 2 ranks" in server.log
        assert server.generate("Monday")["generated_text"] == expected
        with server.open_stream("Monday", **ENDLESS) as stream:
            lines = stream.iter_lines()
            next(lines)
            followers_of(server.process.pid)[0].kill()
            killed = time.monotonic()
            last = json.loads(list(lines)[-1])
        assert time.monotonic() - killed < 10
        assert last["code"] == 503
        assert "rank 1 was killed" in last["error"]
        if host == "embedded":
            assert server.process.wait(20) == 1
        else:  # DJL starts a new worker, which starts new ranks
            hosts.wait_until(lambda: server.log.count("MptService loaded") == 2)
            hosts.wait_until(lambda: server.post({"inputs": "Monday"}).status_code == 200)
            (follower,) = followers_of(server.process.pid)
            follower.parent().kill()
            hosts.wait_until(lambda: not hosts.is_alive(follower), seconds=5)


def test_an_idle_death_is_noticed_too(tiny_mpt):
    service = load(tiny_mpt, tensor_parallel_degree=2)
    followers_of(os.getpid())[0].kill()
    service.failure.result(timeout=5)
    assert driving.chunks_for(service, {"inputs": "Monday"})[0].status == 503
    service.close()


def test_a_checkpoint_that_cannot_load_leaves_no_rank(tmp_path, tiny_mpt):
    folder = shutil.copytree(tiny_mpt, tmp_path / "model")
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"expansion_ratio": 2}))
    with pytest.raises(LoadError, match="has shape"):
        load(folder, tensor_parallel_degree=2)
    assert not followers_of(os.getpid())


def outputs_of(commands):
    started = [
        subprocess.Popen(
            command, cwd=ROOT, env=os.environ | added, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
        )
        for command, added in commands
    ]
    try:
        outputs = [process.communicate(timeout=120) for process in started]
    finally:
        for process in started:
            process.kill()
    assert [process.returncode for process in started] == [0] * len(started), outputs
    assert sum("over 2 ranks" in log for _, log in outputs) == 1
    return [json.loads(printed)["generated_text"] for printed, _ in outputs if printed]


def test_two_torchrun_nodes_generate_together(tmp_path, tiny_mpt, mpt_service):
    nodes = [hosts.torchrun_node(tmp_path, [*GENERATE, tiny_mpt]) for _ in range(2)]
    assert outputs_of(nodes) == [driving.generate(mpt_service, "Monday", max_new_tokens=12)["generated_text"]]


@pytest.mark.variation  # of the launch by torchrun
def test_slurms_variables_start_the_same_thing(tiny_mpt, mpt_service):
    job = {"SLURM_STEP_NUM_TASKS": "2", "SLURM_STEP_NUM_NODES": "2", "SLURM_LOCALID": "0"}
    job |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(hosts.free_port())}
    tasks = [
        ([sys.executable, *GENERATE, tiny_mpt, "-otp_dimensions=[2,1,1]"], job | {"SLURM_PROCID": rank})
        for rank in "01"
    ]
    assert outputs_of(tasks) == [driving.generate(mpt_service, "Monday", max_new_tokens=12)["generated_text"]]


MPI = {
    f"OMPI_COMM_WORLD_{name}": value
    for name, value in [("RANK", "5"), ("SIZE", "8"), ("LOCAL_RANK", "1"), ("LOCAL_SIZE", "4")]
}


@pytest.mark.parametrize(
    ("variables", "degree", "expected"),
    [
        (MPI, 8, RankInfo(5, 8, 1, 4)),
        (MPI | {"RANK": "5", "WORLD_SIZE": "8"}, "max", RankInfo(5, 8, 1, 4)),
        (MPI, None, None),
        ({"SLURM_PROCID": "0", "SLURM_NTASKS": "4"}, 4, None),  # a batch script, where we start the ranks
    ],
)
def test_which_launchers_ranks_are_joined(monkeypatch, variables, degree, expected):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert rank_to_join(Settings(tensor_parallel_degree=degree)) == expected


def test_degrees_that_cannot_be_are_refused(tmp_path, monkeypatch):
    assert (
        Settings.from_properties({"tp_dimensions": [2, 3, 1], "tensor_parallel_degree": 1}).tensor_parallel_degree == 6
    )
    with pytest.raises(LoadError, match=r"\[x, y, 1\]"):
        Settings.from_properties({"tp_dimensions": "[2, 1, 2]"})
    with pytest.raises(LoadError, match="device_map"):
        load(write_model(tmp_path, llama_config(model_type="stablelm")), tensor_parallel_degree=2)
    for name, value in MPI.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(LoadError, match="the launcher made 8"):
        rank_to_join(Settings(tensor_parallel_degree=2))
