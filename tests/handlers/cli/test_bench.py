import json
import subprocess

import pytest

from handlers.bench.workloads import Timing, workloads
from tests.support import hosts
from tests.support.checkpoints import write_mpt
from tests.support.tools import ROOT


def bench(*arguments):
    command = [*hosts.DJL_LLM, "bench", *map(str, arguments), "--rounds", "1"]
    return subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=True)


def test_json_has_rates_ratios_and_memory(tiny_mpt):
    report = json.loads(bench(tiny_mpt, "--json").stdout)
    assert list(report["workloads"]) == ["single", "concurrent", "prefill"]
    for result in report["workloads"].values():
        rates = result["tokens_per_second"]
        assert result["ratio"] == pytest.approx(rates["djl-llm"] / rates["transformers"])
    ours, peer = report["contenders"]["djl-llm"], report["contenders"]["transformers"]
    assert peer["weight_bytes"] == 2 * ours["weight_bytes"]
    assert ours["imports_bytes"] < ours["loading_peak_bytes"] <= ours["peak_bytes"]


def test_it_says_what_it_cannot_measure(tmp_path):
    result = bench(write_mpt(tmp_path, max_seq_len=200, attn_config={"attn_type": "multiquery_attention"}))
    assert "single" in result.stdout
    assert "without a peer" in result.stderr
    assert "Skipping prefill" in result.stderr


def test_rates_count_the_right_tokens():
    single, concurrent, prefill = workloads(vocab_size=100)
    timing = Timing(first_token=2, end=10)
    assert (single.rate(timing), prefill.rate(timing)) == (127 / 8, 512 / 2)
    assert concurrent.rate(timing) == sum(job.new_tokens for job in concurrent.jobs) / 10
    assert (len(concurrent.jobs), concurrent.in_flight) == (32, 16)
