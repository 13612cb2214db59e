"""The stages of benchmarks.gpu.bringup, at tiny shapes."""

import json
import os
import re
import subprocess
import sys

import pytest
import torch

from benchmarks.gpu import check, cpu, models, probes, serve, tune
from benchmarks.gpu.bringup import MACHINE, PARTS
from benchmarks.gpu.device import GPU
from benchmarks.gpu.results import Run, select
from benchmarks.gpu.sizes import LLAMA, Sizes
from benchmarks.gpu.summary import summarize
from benchmarks.gpu.workloads import Workload, measure
from tests.support import wheels
from tests.support.tools import ROOT, STARTUP
from utilities.kernels.gpu import rowwise, staging
from utilities.kernels.gpu.tiling import Tiling
from utilities.kernels.reference import TorchBackend

# What a machine with only torch's and transformers' own requirements, pydantic and llguidance does not have.
ABSENT = ("cloudpickle", "gguf", "hypothesis", "javaproperties", "pytest", "starlette", "uvicorn")
A_MACHINE = {"gpu": "a card", "architecture": "sm_0", "dtype": "", "processor": "", "cores": 1, "versions": {}}
A_MACHINE |= {"part": "machine", "gb_per_s": 1, "tflop_per_s": 1}


def run_command(tmp_path, *arguments, absent=ABSENT):
    hiding = f"import sys; sys.modules.update(dict.fromkeys({absent}))"
    (tmp_path / "sitecustomize.py").write_text((STARTUP / "sitecustomize.py").read_text() + hiding)
    command = [sys.executable, "-m", "benchmarks.gpu.bringup", "--tiny", "--out", tmp_path / "out", *arguments]
    environment = os.environ | {"PYTHONPATH": str(tmp_path)}
    ended = subprocess.run(command, cwd=ROOT, text=True, env=environment, stdout=subprocess.PIPE, check=False)
    assert ended.stdout.endswith((tmp_path / "out/summary.txt").read_text())
    return ended, [json.loads(line) for line in (tmp_path / "out/results.jsonl").read_text().splitlines()]


@pytest.fixture
def run_case(tmp_path):
    """Runs a part's case in this process, and returns all the lines so far, as the supervisor would have them."""
    lines = [A_MACHINE]

    def run(listing, case):
        (part,) = [
            each for each in PARTS if f"benchmarks.gpu{each.cases}" == f"{listing.__module__}:{listing.__name__}"
        ]
        for line in listing(Run(tmp_path, True, list(lines)))[case]():
            lines.append(json.loads(json.dumps({"stage": part.stage, "part": part.name, "case": case} | line)))
        return lines

    threads = torch.get_num_threads()
    yield run
    torch.set_num_threads(threads)


def statuses(lines):
    return [line["status"] for line in select(lines, "status")]


@pytest.mark.variation
def test_the_command_uses_the_wheels_and_goes_on_after_a_case_that_fails(tmp_path):
    """The wheel is of a flash-attn that cannot be called."""
    wheels.build(tmp_path / "wheels")
    options = ["--wheels", tmp_path / "wheels", "--stages", "check", "--only", "flash-attn|RMS", "--workers", "1"]
    ended, lines = run_command(tmp_path, *options)
    assert ended.returncode == 1
    assert "FAILED check, attention, flash-attn: TypeError: flash_attn_varlen_func()" in ended.stdout
    assert statuses(select(lines, "status", stage="check", case="norm, RMS")) == ["right", "done"]


def test_the_command_names_all_that_the_machine_lacks(tmp_path):
    ended, _ = run_command(tmp_path, absent=("llguidance", "pydantic"))
    assert ended.returncode == 1
    assert "llguidance, pydantic cannot be imported" in ended.stdout


@pytest.mark.variation
@pytest.mark.timeout(1300)
def test_the_whole_command(tmp_path):
    ended, lines = run_command(tmp_path, "--seconds", "1200")
    assert ended.returncode == 0
    assert {line["stage"] for line in select(lines, "status", status="done")} >= {"check", "tune", "serve", "cpu"}


@pytest.mark.parametrize(
    "case",
    [
        "attention, past 2^31 elements of keys",
        "experts, chosen by group",
        "LoRA, 40 rows",
        "product, Q4_K, 1 rows",
        "recurrence, delta rule",
        "repacking",
        "sampler, every filter",
    ],
)
def test_each_kind_of_case_agrees_with_torch(run_case, case):
    assert set(statuses(run_case(check.cases, case))) == {"right"}


@pytest.mark.parametrize("spoil", [lambda y: y[:1, :1].add_(0.5), lambda y: y[-1:].copy_(torch.empty_like(y[-1:]))])
def test_one_wrong_or_unwritten_element_is_a_wrong_result(run_case, monkeypatch, spoil):
    activate = rowwise.activate

    def spoiled(*arguments):
        result = activate(*arguments)
        spoil(result)
        return result

    monkeypatch.setattr(rowwise, "activate", spoiled)
    lines = run_case(check.cases, "activation, relu")
    assert re.search(r"WRONG check, activation, relu: .* is allowed\n\nFAILED", summarize(lines, [MACHINE, *PARTS]))


def test_a_little_noise_on_every_element_is_a_wrong_result_in_bf16(monkeypatch):
    monkeypatch.setattr(probes, "DTYPE", torch.bfloat16)
    probe = probes.Normalising(rows=64, size=1024)
    judge, result = probe.judge(), probe.first_call(TorchBackend(GPU.device, torch.bfloat16, torch.float32))()
    assert judge(result.bfloat16())["status"] == "right"
    assert judge(result + 0.03 * torch.randn_like(result).sign())["status"] == "wrong"


def test_overlap_that_takes_the_wrong_tokens_is_found(run_case, no_self_check, monkeypatch):
    fill = staging._fill_pending_tokens
    monkeypatch.setattr(staging, "_fill_pending_tokens", lambda token_ids, previous: fill(token_ids, previous // 2))
    lines = run_case(check.cases, "graphs and overlap, Llama-3-8B")
    assert {line["compared"]: line["status"] for line in select(lines, "compared")} == {
        "graphs against eager": "right",
        "graphs against torch": "right",
        "overlap against eager": "wrong",
        "overlap against torch": "wrong",
    }


def test_tune_writes_a_table_that_the_kernels_read(run_case, tmp_path, monkeypatch):
    """The times are made up, so that each tile is faster than the one before."""
    times = iter(0.5**power for power in range(100))
    monkeypatch.setattr(probes, "seconds_in_a_graph", lambda calls: (calls[0](), next(times))[1])
    case = "decode after 512, Llama, 1"
    assert set(statuses(run_case(tune.candidate_cases, case))) == {"right"}
    lines = run_case(tune.timing_cases, case)
    assert re.search(r"^decode after 512, Llama +\d+ 0\.\d+$", summarize(lines, [MACHINE, *PARTS]), re.MULTILINE)

    monkeypatch.setenv("DJL_LLM_TILES", str(tmp_path))
    tile = Tiling.of(Sizes(is_tiny=True).attention(LLAMA), GPU, element_bytes=2, decoding=True)
    assert repr(tile) == select(lines, "problem")[-1]["tile"]


def test_a_tile_is_not_blamed_for_a_lack_of_memory(monkeypatch):
    def run_out():
        raise torch.OutOfMemoryError

    monkeypatch.setattr(tune, "synchronize", run_out)
    lines = tune.check_candidates(tune.probes(is_tiny=True)["int4 keys, 1"])
    assert next(lines)["tile"] is None
    with pytest.raises(torch.OutOfMemoryError):
        next(lines)


def test_tune_chooses_the_tile_that_is_right_and_fastest_over_all_probes():
    times = [
        {"default": 10, "narrow": 5, "wide": 8, "broken": 1},
        {"default": 100, "narrow": 200, "wide": 90, "broken": 1},
    ]
    lines = [{"tiles_us": {"shared": each}} for each in times]
    lines += [{"tiles_us": {"noisy": {"default": 100, "wide": 99}}}]
    lines += [{"problem": "shared", "tile": "broken", "status": "wrong"}]
    assert tune.choose_tiles(lines) == {"shared": "wide", "noisy": "default"}


def test_serve_gives_rates_and_the_time_by_kernel(run_case, no_self_check):
    summary = summarize(run_case(serve.cases, "MPT-7B"), [MACHINE, *PARTS])
    for row in ("load, s", "1 stream, of the bandwidth", "64 streams, sampled", "a prompt of 8192"):
        assert re.search(rf"^{row} +\d", summary, re.MULTILINE)
    assert re.search(r"MPT-7B, 64 streams: kernels take [\d.]+ ms of [\d.]+: \S+ \d+%", summary)


@pytest.mark.parametrize(("cache_tokens", "fits"), [(128, True), (96, False)])
def test_streams_that_outgrow_the_cache_give_no_rate(cache_tokens, fits):
    """Both start with one page, and need a second."""
    options = {"attention_backend": "torch", "kv_cache_tokens": cache_tokens}
    with models.loaded("MPT-7B", models.config_of("MPT-7B", is_tiny=True), True, **options) as (service, _):
        line = measure(serve.Ours(service.engine), Workload([28, 28], new_tokens=12), vocabulary=320)
    assert ("tokens_per_s" in line) == fits


def test_cpu_gives_rates_by_the_number_of_threads(run_case, cpp):
    summary = summarize(run_case(cpu.cases, "int4"), [MACHINE, *PARTS])
    assert re.search(r"^threads +1\b.*\nint4, 1 stream +[1-9]", summary, re.MULTILINE)
