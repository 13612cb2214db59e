import json
from types import SimpleNamespace

import pytest

from benchmarks.peers import processor
from benchmarks.peers.batched.__main__ import run
from benchmarks.peers.batched.engines import INT4, SIXTEEN_BITS, read_timing
from benchmarks.peers.batched.rates import OURS, add_rates, add_shares, long_cases, short_cases
from benchmarks.peers.batched.table import Table
from benchmarks.peers.results import Peaks
from benchmarks.peers.roofline import Shape
from handlers.bench.workloads import Timing

# The shape of granite-3.1-1b-a400m-instruct.
GRANITE = SimpleNamespace(
    hidden_size=1024,
    intermediate_size=512,
    num_hidden_layers=24,
    num_attention_heads=16,
    num_key_value_heads=8,
    num_local_experts=32,
    num_experts_per_tok=8,
    vocab_size=49155,
)
ALL_WEIGHTS, ACTIVE_WEIGHTS = 1335e6, 428e6
ONE_STREAM, STREAMS, PROMPT = short_cases(1)
BATCHED_BENCH_HEADINGS = """\
llama_batched_bench: n_kv_max = 4096, n_batch = 2048
|    PP |     TG |    B |   N_KV |   T_PP s | S_PP t/s |   T_TG s | S_TG t/s |      T s |    S t/s |
|-------|--------|------|--------|----------|----------|----------|----------|----------|----------|
"""


def test_a_peers_timing_gives_the_rate_that_it_printed():
    row = "|     4 |     32 |   16 |    576 |    0.500 |   128.00 |    8.000 |    64.00 |    8.500 |    67.76 |\n"
    assert STREAMS.rates(read_timing(BATCHED_BENCH_HEADINGS + row)) == {"16 streams": 64}


def test_a_peer_that_prints_no_figures_fails_with_its_output():
    with pytest.raises(RuntimeError, match="failed to decode"):
        read_timing(BATCHED_BENCH_HEADINGS + "failed to decode the batch\n")


def test_the_ratio_is_the_median_against_the_best_peer_of_each_round_and_column():
    table, (case,) = Table("title"), long_cases(1)
    for slowdown, ours in [(1, Timing(32, 34)), (2, Timing(16, 20)), (4, Timing(256, 258))]:
        reader, writer = Timing(64 * slowdown, 72 * slowdown), Timing(128 * slowdown, 132 * slowdown)
        add_rates(table, case, {OURS: ours, "reader": reader, "writer": writer}, ["reader", "writer"])
    assert table.markdown().splitlines() == [
        "| title | A prompt of 4,096 | The stream after it |",
        "| --- | ---: | ---: |",
        "| djl-llm | 128.0 | 16.0 |",
        "| reader | 32.0 | 2.0 |",
        "| writer | 16.0 | 4.0 |",
        "| Ours to the best peer | 2.00x | 2.00x |",
    ]


def shares(case, timing, peaks, weights):
    table = Table("title")
    add_shares(table, case, timing, Shape.of(GRANITE), 2 * ALL_WEIGHTS, peaks, weights.arithmetic)
    return {row: cell.figures[0] for row, cells in table.rows.items() for cell in cells.values()}


@pytest.mark.parametrize(("case", "weights_read"), [(ONE_STREAM, ACTIVE_WEIGHTS), (STREAMS, ALL_WEIGHTS)])
def test_a_step_reads_only_the_experts_that_its_streams_choose(case, weights_read):
    ten_steps_a_second = Timing(1, 1 + 3.2)
    assert shares(case, ten_steps_a_second, Peaks(bandwidth=30e9, fp32=300e9), SIXTEEN_BITS) == {
        "Our share of the fp32 peak": pytest.approx(10 * case.streams * 2 * ACTIVE_WEIGHTS / 300e9, rel=0.01),
        "Our share of the bandwidth": pytest.approx(10 * 2 * weights_read / 30e9, rel=0.01),
    }


def test_a_share_is_of_the_highest_peak_that_the_format_can_use():
    peaks = Peaks(bandwidth=30e9, fp32=300e9, bf16=600e9, int16=600e9, int8=1200e9)
    share = shares(PROMPT, Timing(1, 1), peaks, SIXTEEN_BITS)["Our share of the bf16 peak"]
    assert shares(PROMPT, Timing(1, 1), peaks, INT4) == {"Our share of the int8 peak": pytest.approx(share / 2)}


@pytest.mark.parametrize(
    ("cpuinfo", "expected"),
    [("flags : avx2 avx512_bf16", True), ("Features : asimd bf16 i8mm", True), ("flags : f16c avx512_vnni", False)],
)
def test_bf16_is_found_on_x86_and_on_arm(cpuinfo, expected, tmp_path, monkeypatch):
    monkeypatch.setattr(processor, "CPUINFO", tmp_path / "cpuinfo")
    processor.CPUINFO.write_text(cpuinfo)
    assert processor.has_bf16() is expected


def test_a_part_that_fails_keeps_its_finished_rounds_and_stops_no_other(tmp_path, capsys):
    def complete(table):
        table.add("row", "column", 7, "{:.1f}")
        yield

    def broken(table):
        yield from complete(table)
        raise RuntimeError("out of memory")

    assert run([("broken", broken), ("complete", complete)], tmp_path) == ["broken"]
    saved = json.loads((tmp_path / "figures.json").read_text())["tables"]
    assert [table["rows"]["row"]["column"]["figures"] for table in saved] == [[7], [7]]
    assert (tmp_path / "tables.md").read_text().count("| row | 7.0 |") == 2
    assert "| complete | column |" in capsys.readouterr().out
