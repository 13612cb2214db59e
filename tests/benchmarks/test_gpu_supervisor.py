"""Whatever a case of benchmarks.gpu.bringup does, its lines are kept and the other cases run."""

import json
import os
import sys
import time
from argparse import Namespace
from contextlib import suppress
from unittest import mock

import psutil
import pytest

from benchmarks.gpu import bringup
from benchmarks.gpu.results import Results, Run, lacks_memory, select
from benchmarks.gpu.summary import exit_status, summarize
from benchmarks.gpu.supervisor import Part, Supervisor
from tests.support import wheels
from utilities.errors import DoesNotFitError

PART = Part("check", "check", "tests.support.unruly_cases:cases", share=1, patience=2)


@pytest.fixture
def supervise(tmp_path):
    def run(part=PART, seconds=120, only="", workers=1):
        results = Results(tmp_path / "results.jsonl")
        results.path.touch()
        Supervisor(part, Run(tmp_path, True, []), results, seconds, only).run(workers)
        return [json.loads(line) for line in results.path.read_text().splitlines()]

    return run


def endings(lines):
    return {line["case"]: line["status"] for line in select(lines, "status")}


def test_no_case_hides_another(supervise, tmp_path):
    lines = supervise()
    statuses = {"raises": "failed", "crashes": "crashed", "hangs": "hung", "does_not_apply": "skipped"}
    assert endings(lines) == statuses | {"passes": "done", "passes too": "done"}
    assert [line["before"] for line in select(lines, "before", stage="check")] == ["raising", "crashing", "hanging"]
    assert "in hangs" in (tmp_path / "log.txt").read_text()
    with suppress(psutil.NoSuchProcess):
        assert psutil.Process(select(lines, "child")[0]["child"]).status() == psutil.STATUS_ZOMBIE
    assert "FAILED check, raises: ValueError: no kernel image" in summarize(lines, [PART])
    assert exit_status(lines, [PART]) == 1
    assert exit_status(lines, [PART._replace(is_peer=True)]) != 1


def test_the_deadline_leaves_a_slow_case_and_the_rest_unfinished(supervise):
    part = PART._replace(patience=0.1, slow_cases=("hangs",))
    lines = supervise(part, seconds=1, only="hangs|too")
    assert set(endings(lines).values()) == {"unfinished"}
    assert exit_status(lines, [part]) == 3


def test_a_case_that_keeps_compiling_is_not_hung(supervise, tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    lines = supervise(PART._replace(cases="tests.support.unruly_cases:compiling", patience=1))
    assert endings(lines) == {"load": "done"}


@pytest.mark.parametrize(
    ("error", "expected"),
    [
        (RuntimeError("Triton Error [CUDA]: out of memory"), True),
        (RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`"), True),
        (DoesNotFitError("option.kv_cache_tokens is 34816, but only 0 fit in memory"), True),
        (RuntimeError("CUDA error: an illegal memory access was encountered"), False),
    ],
)
def test_a_lack_of_memory_is_told_from_a_fault(error, expected):
    assert lacks_memory(error) == expected


def test_cases_that_lacked_memory_run_again_alone_and_with_the_wheels(tmp_path, monkeypatch):
    part = Part("check", "check", "tests.support.unruly_cases:crowded", share=1, is_parallel=True)
    monkeypatch.setattr(bringup, "PARTS", [part])
    monkeypatch.setattr(bringup, "MACHINE", bringup.MACHINE._replace(cases="tests.support.unruly_cases:machine"))
    monkeypatch.setattr(sys, "path", [*sys.path])
    wheels.build(tmp_path / "wheels")
    arguments = Namespace(out=tmp_path, wheels=tmp_path / "wheels", tiny=True, workers=None, stages=["check"], only="")
    arguments.seconds, results = 120, Results(tmp_path / "results.jsonl")
    with mock.patch.dict(os.environ):
        bringup.run_parts(arguments, results, tmp_path, time.monotonic() + arguments.seconds)
    first, second = select(results.lines, "process")
    assert first["process"] == second["process"]
    assert first["package"].startswith(str(tmp_path / "site"))
    assert exit_status(results.lines, [part]) == 0


def test_a_second_try_runs_only_what_was_unfinished(tmp_path):
    results = Results(tmp_path / "results.jsonl")
    for case, status in [("passes", "done"), ("passes too", "unfinished")]:
        results.add({"part": "check", "case": case, "status": status, "seconds": 1})
    assert results.take_unfinished("check")
    Supervisor(PART, Run(tmp_path, True, []), results, 120, "passes").run(1)
    assert [line["case"] for line in select(results.lines, "process")] == ["passes too"]
    assert exit_status(results.lines, [PART]) == 0


@pytest.mark.parametrize(("is_isolated", "processes"), [(False, 1), (True, 2)])
def test_an_isolated_case_gets_a_new_process(supervise, is_isolated, processes):
    lines = supervise(PART._replace(is_isolated=is_isolated), only="passes")
    assert len({line["process"] for line in select(lines, "process")}) == processes
    assert exit_status(lines, [PART]) == 0


def test_several_workers_run_each_case_once(supervise):
    lines = supervise(only="passes|apply", workers=2)
    assert sorted(line["case"] for line in select(lines, "seconds")) == ["does_not_apply", "passes", "passes too"]


def test_a_part_that_cannot_start_is_tried_once(supervise):
    lines = supervise(PART._replace(cases="tests.support.unruly_cases:broken"))
    assert [line["reason"] for line in select(lines, "reason", status="failed")] == ["ImportError: no torch"]


def test_a_run_of_no_case_does_not_pass(supervise):
    assert exit_status(supervise(only="misspelt"), [PART]) == 3
