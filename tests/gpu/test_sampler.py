"""The C++ and Triton sampling kernels against the reference, which other tests compare with transformers."""

from functools import partial

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support import arm
from utilities.engine.sampling.sampler import Sampler
from utilities.engine.sampling.state import SamplingState
from utilities.kernels import reference_sampler
from utilities.kernels.cpu import sampler as cpu_sampler
from utilities.kernels.gpu import sampler as gpu_sampler
from utilities.kernels.gpu.gpu_info import INTERPRETER
from utilities.kernels.gpu.tuning import trying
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


@pytest.fixture(scope="module", params=[*arm.INSTRUCTION_SETS, "triton"])
def start(request, gpu, tmp_path_factory):
    """Starts a `Sampler` on one of the kernels, given logits on the host."""
    if request.param == "triton":
        yield lambda logits, rows: Sampler(gpu_sampler.sample, logits.to(gpu.device), rows)
        return
    request.getfixturevalue("cpp")
    with arm.open_library(request.param, tmp_path_factory.mktemp("arm")) as library:
        yield partial(Sampler, partial(cpu_sampler.sample, library, 2))


def make_row(sampling, logprobs=None, mask_seed=None, vocabulary=VOCABULARY):
    row = SamplingState(Request((1, 2), Stopping(9), sampling, logprobs)).next_row([1, 2, 5, 7, 5])
    allowed = np.random.default_rng(mask_seed).integers(0, 256, (vocabulary // 32 + 1) * 4, np.uint8)
    return row if mask_seed is None else row._replace(allowed=allowed)


def test_each_row_gets_the_references_token(start, gpu, request):
    is_slow = gpu is INTERPRETER and request.node.callspec.params["start"] == "triton"

    @settings(max_examples=16 if is_slow else 40)
    @given(
        rows=ROWS,
        seed=st.integers(0, 1000),
        vocabulary=st.sampled_from([VOCABULARY] * 4 + [4500]),
        rounds=st.booleans(),
    )
    def check(rows, seed, vocabulary, rounds):
        logits = torch.from_numpy(np.random.default_rng(seed).normal(0, 3, (len(rows), vocabulary))).float()
        if rounds:  # as a 16-bit model's logits are, so that many are equal
            logits = logits.bfloat16()
        sampling_rows = [make_row(*row, vocabulary) for row in rows]
        references = Sampler(reference_sampler.sample, logits, sampling_rows).collect()
        for actual, expected in zip(start(logits, sampling_rows).collect(), references, strict=True):
            assert actual.token == expected.token
            assert actual.logprob == pytest.approx(expected.logprob, abs=1e-4)
            actual_top, expected_top = ([value for _, value in each.top_logprobs] for each in (actual, expected))
            assert actual_top == pytest.approx(expected_top, abs=1e-4)

    check()


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # numpy's, in Triton's interpreter
def test_a_row_with_no_token_fails_alone(start):
    logits = torch.zeros(4, VOCABULARY)
    logits[0], logits[1, 3], logits[3, 9] = torch.nan, torch.inf, 50
    row = make_row(Sampling(temperature=1, top_p=0.9, typical_p=0.9))
    *broken, healthy = start(logits, [row, row, row._replace(allowed=np.zeros(28, np.uint8)), row]).collect()
    assert ([error.status for error in broken], healthy.token) == ([500, 500, 400], 9)


def test_the_logits_may_be_overwritten_before_the_results_are_collected(start):
    logits = torch.arange(VOCABULARY, dtype=torch.float32)[None]
    expected = logits[0].log_softmax(0).tolist()
    sampler = start(logits, [make_row(Sampling())._replace(wants_distribution=True)])
    logits.zero_()
    (sample,) = sampler.collect()
    assert sample.token == VOCABULARY - 1
    assert sample.distribution.tolist() == pytest.approx(expected)


@pytest.mark.parametrize("rounds", [False, True])
def test_rows_cut_into_slices_of_several_blocks_get_the_references_tokens(gpu, rounds):
    """The last slice is short, and the edits, the best tokens and the drawn ones fall in different slices."""
    vocabulary = 600
    samplings = [
        Sampling(temperature=0, logit_bias={599: 30.0, 300: 30.0}),
        Sampling(temperature=1.5, top_k=60, top_p=0.9, typical_p=0.8, repetition_penalty=2, seed=(rounds + 3,)),
    ]
    logits = torch.from_numpy(np.random.default_rng(0).normal(0, 1, (2, vocabulary))).float()
    logits[0, [300, 599]] = 1
    logits = logits.mul(4).round().div(4) if rounds else logits
    rows = [make_row(each, 0, mask_seed, vocabulary) for each, mask_seed in zip(samplings, [None, 1], strict=True)]
    tile = gpu_sampler.SampleTile(block=128, warps=4, programs_per_multiprocessor=6)
    with trying({gpu_sampler.Sample(vocabulary): tile}):
        actual = Sampler(gpu_sampler.sample, logits.to(gpu.device), rows).collect()
    expected = Sampler(reference_sampler.sample, logits, rows).collect()
    assert [each[:2] for each in actual] == [pytest.approx(each[:2], abs=1e-4) for each in expected]
