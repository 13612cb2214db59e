from types import SimpleNamespace

import pytest

from benchmarks.peers.report import table
from benchmarks.peers.results import ENGINE, LLAMA_F16, OPENVINO, Peaks, Results
from benchmarks.peers.roofline import Shape, bound
from handlers.bench.workloads import workloads

SMOLLM = SimpleNamespace(
    hidden_size=576,
    intermediate_size=1536,
    num_hidden_layers=30,
    num_attention_heads=9,
    num_key_value_heads=3,
    vocab_size=49152,
)
PEAKS = Peaks(bandwidth=33e9, fp32=191e9, int16=382e9)


def single(*rounds):
    return Results("owner/model", "a machine", {"single": list(rounds)}, [PEAKS])


def test_a_ratio_is_the_median_over_the_rounds_that_both_ran():
    rounds = [{ENGINE: 10, LLAMA_F16: 5}, {ENGINE: 20, LLAMA_F16: 40}, {ENGINE: 90, LLAMA_F16: 30}, {ENGINE: 1000}]
    assert "| 16-bit / llama.cpp f16 | 2.00x | - | - |" in table([single(*rounds)])


def test_a_failure_is_reported_beside_the_saved_figures_of_the_others(tmp_path):
    results = single({ENGINE: 150, LLAMA_F16: 75})
    results.failures[OPENVINO] = "out of memory"
    results.save(tmp_path / "model.json")
    text = table([Results.load(tmp_path / "model.json")])
    assert f"| {LLAMA_F16} | 75.0 | - | - |" in text
    assert "| 16-bit / OpenVINO f16 | - | - | - |" in text
    assert f"{OPENVINO} failed: out of memory" in text


def test_decoding_is_bound_by_bandwidth_and_prefill_by_arithmetic():
    shape, (decoding, _, prefill) = Shape.of(SMOLLM), workloads(SMOLLM.vocab_size)
    weights, layer, attention = 134.5e6, 3.54e6, 30 * 2 * 576 * 256
    assert bound(decoding, shape, PEAKS, int8=False) == pytest.approx(33e9 / (2 * weights), rel=0.01)
    assert bound(decoding, shape, PEAKS, int8=True) == pytest.approx(33e9 / (34 / 32 * weights), rel=0.01)
    assert bound(prefill, shape, PEAKS, int8=False) == pytest.approx(191e9 / 2 / (29 * layer + attention), rel=0.01)
