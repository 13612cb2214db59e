import logging
import os
import subprocess
from types import SimpleNamespace

from tests.support.tools import require
from utilities.system import timeline


def test_each_stage_gets_its_time_and_the_imports_count_from_the_start_of_the_process(monkeypatch, caplog):
    caplog.set_level(logging.INFO)
    monkeypatch.setattr(timeline, "process_age", lambda: 2.0)
    monkeypatch.setattr(
        timeline, "time", SimpleNamespace(monotonic=iter([100, 101, 101.5, 101.51, 105, 105.3]).__next__)
    )
    start = timeline.Timeline()
    for stage in ("tokenizer", "config", "weights", "tokenizer"):
        start.begin(stage)
    start.report()
    assert caplog.messages == ["Started in 7.3 s: imports 3.0 s, tokenizer 0.8 s, weights 3.5 s"]


def test_the_age_of_the_process_agrees_with_ps():
    def age_by_ps():
        return int(subprocess.check_output(["ps", "-o", "etimes=", "-p", str(os.getpid())]))

    require("ps")
    assert age_by_ps() - 1 <= timeline.process_age() <= age_by_ps() + 1.1
