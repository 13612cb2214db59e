"""Batched sampling on the device against the host's, which other tests compare with transformers."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from utilities.engine.sampling.device_sampler import DeviceSampler
from utilities.engine.sampling.sampler import launch_sampler
from utilities.engine.sampling.state import SamplingState
from utilities.types import Request, Sampling, Stopping

VOCABULARY = 200
SAMPLINGS = st.builds(
    Sampling,
    temperature=st.sampled_from([0, 0.3, 1, 2]),
    top_k=st.sampled_from([0, 1, 20, 5000]),
    top_p=st.sampled_from([1, 0.9, 0.3, 0]),
    min_p=st.sampled_from([0, 0.05, 1]),
    typical_p=st.sampled_from([1, 0.6]),
    repetition_penalty=st.sampled_from([1, 1.7]),
    frequency_penalty=st.sampled_from([0, 1.5]),
    no_repeat_ngram_size=st.integers(0, 2),
    logit_bias=st.sampled_from([{}, {5: 6.0, 199: -3.0}]),
    seed=st.tuples(st.integers(0, 1000)),
)
ROWS = st.lists(
    st.tuples(SAMPLINGS, st.sampled_from([None, 0, 1, 4]), st.none() | st.integers(0, 9)), min_size=1, max_size=5
)


def make_row(sampling, logprobs=None, mask_seed=None):
    row = SamplingState(Request((1, 2), Stopping(9), sampling, logprobs)).next_row([1, 2, 5, 7, 5])
    allowed = np.random.default_rng(mask_seed).integers(0, 256, 32, np.uint8)  # more bits than tokens
    return row if mask_seed is None else replace(row, allowed=allowed)


@given(rows=ROWS, seed=st.integers(0, 1000))
def test_each_row_gets_the_hosts_token(gpu, rows, seed):
    logits = torch.from_numpy(np.random.default_rng(seed).normal(0, 3, (len(rows), VOCABULARY))).float()
    sampling_rows = [make_row(*row) for row in rows]
    on_the_host = launch_sampler(sampling_rows, logits, on_device=False).collect()
    on_the_device = launch_sampler(sampling_rows, logits.to(gpu.device), on_device=True).collect()
    for actual, expected in zip(on_the_device, on_the_host, strict=True):
        assert actual.token == expected.token
        assert actual.logprob == pytest.approx(expected.logprob, abs=1e-4)
        assert dict(actual.top_logprobs) == pytest.approx(dict(expected.top_logprobs), abs=1e-4)


@given(rows=ROWS)
def test_nothing_waits_for_the_device_before_the_results_are_collected(rows):
    """Meta tensors have no values, so anything that would read one on the host raises."""
    sampler = DeviceSampler([make_row(*row) for row in rows])
    assert len(sampler.compute_results(torch.empty(len(rows), VOCABULARY, device="meta"))) == len(rows)


def test_a_row_of_nan_fails_alone(gpu):
    logits = torch.zeros(2, VOCABULARY)
    logits[0], logits[1, 9] = torch.nan, 50
    rows = [make_row(Sampling(temperature=1, top_p=0.9, typical_p=0.9))] * 2
    broken, healthy = launch_sampler(rows, logits.to(gpu.device), on_device=True).collect()
    assert (broken.status, healthy.token) == (500, 9)


@pytest.mark.parametrize("on_device", [False, True])
def test_the_logits_may_be_overwritten_between_launch_and_collect(gpu, on_device):
    logits = torch.arange(VOCABULARY, dtype=torch.float32, device=gpu.device if on_device else "cpu")[None]
    expected = logits[0].log_softmax(0).tolist()
    sampler = launch_sampler([replace(make_row(Sampling()), wants_distribution=True)], logits, on_device)
    logits.zero_()
    (sample,) = sampler.collect()
    assert sample.token == VOCABULARY - 1
    assert sample.distribution.tolist() == pytest.approx(expected)
