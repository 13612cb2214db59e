import numpy as np
import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st

from utilities.engine.sampling.sampler import Sampler
from utilities.engine.sampling.state import SamplingState
from utilities.engine.sampling.types import SamplingRow
from utilities.kernels import reference_sampler
from utilities.kernels.reference_sampler import apply_edits, apply_filters
from utilities.kernels.sampling import Filters
from utilities.types import Request, Sampling, Stopping


def random_logits(seed, size=500):
    return np.random.default_rng(seed).normal(0, 3, size).astype(np.float32)


def state_for(prompt=(0,), stopping=None, **sampling):
    return SamplingState(Request(tuple(prompt), stopping or Stopping(1000), Sampling(**sampling)))


def sample_row(row, logits):
    (result,) = Sampler(reference_sampler.sample, torch.from_numpy(logits)[None], [row]).collect()
    return result


def run_processors(processors, tokens, logits):
    return transformers.LogitsProcessorList(processors)(torch.tensor([tokens]), torch.tensor(logits)[None].double())[0]


@given(
    seed=st.integers(0, 10_000),
    temperature=st.floats(0.2, 3),
    top_k=st.sampled_from([0, 1, 5, 50, 499, 5000]),
    top_p=st.sampled_from([1, 0.99, 0.9, 0.5, 0.01, 0]),
    min_p=st.sampled_from([0, 0.02, 0.3, 1]),
    typical_p=st.sampled_from([1, 0.9, 0.3]),
)
def test_filters_match_transformers(seed, temperature, top_k, top_p, min_p, typical_p):
    logits = random_logits(seed)
    processors = [transformers.TemperatureLogitsWarper(temperature)]
    processors += [transformers.TopKLogitsWarper(top_k)] if top_k else []
    processors += [transformers.TopPLogitsWarper(top_p), transformers.MinPLogitsWarper(min_p)]
    processors += [transformers.TypicalLogitsWarper(typical_p)] if typical_p < 1 else []
    candidates, weights = apply_filters(logits, Filters(temperature, top_k, top_p, min_p, typical_p))
    actual = np.zeros(len(logits))
    actual[candidates] = weights / weights.sum()
    np.testing.assert_allclose(actual, run_processors(processors, [0], logits).softmax(-1), atol=1e-5)


@given(
    prompt=st.lists(st.integers(0, 9), min_size=1, max_size=6),
    penalty=st.sampled_from([0.7, 1.0, 1.5]),
    ngram=st.integers(1, 4),
    minimum=st.integers(0, 8),
)
def test_penalties_match_transformers_step_after_step(prompt, penalty, ngram, minimum):
    stopping = Stopping(100, min_new_tokens=minimum, end_tokens=frozenset({3, 4}))
    bias = {1: 9.0, 2: 8.0, 7: -2.5}
    state = state_for(prompt, stopping, repetition_penalty=penalty, no_repeat_ngram_size=ngram, logit_bias=bias)
    processors = [
        transformers.SequenceBiasLogitsProcessor([[[token], value] for token, value in bias.items()]),
        transformers.RepetitionPenaltyLogitsProcessor(penalty),
        transformers.NoRepeatNGramLogitsProcessor(ngram),
        transformers.MinNewTokensLengthLogitsProcessor(len(prompt), minimum, [3, 4]),
    ]
    tokens = list(prompt)
    for step in range(15):
        logits = random_logits(step, size=30)
        row = state.next_row(tokens)
        np.testing.assert_allclose(
            apply_edits(logits, row.edits), run_processors(processors, tokens, logits), atol=1e-5
        )
        tokens.append(sample_row(row, logits).token)


def test_presence_and_frequency_count_generated_tokens_only():
    edits = state_for([3, 3], presence_penalty=0.5, frequency_penalty=0.25).next_row([3, 3, 0, 0, 1]).edits
    assert apply_edits(np.zeros(4, np.float32), edits).tolist() == [-1.0, -0.75, 0, 0]


def test_draws_follow_the_distribution():
    probabilities = np.array([0.5, 0.0, 0.3, 0.15, 0.05], np.float32)
    with np.errstate(divide="ignore"):
        logits = np.log(probabilities)
    state = state_for(temperature=1, seed=(0,))
    draws = np.bincount(
        [sample_row(state.next_row([0] * length), logits).token for length in range(1, 10_001)], minlength=5
    )
    np.testing.assert_allclose(draws / 10_000, probabilities, atol=0.015)
    assert draws[1] == 0


def test_log_probabilities_match_torch():
    logits = random_logits(0)
    expected = torch.tensor(logits).log_softmax(-1)
    sample = sample_row(SamplingRow(Filters(temperature=5), draw=0.5).with_logprobs(3), logits)
    top_logprobs = sample.top_logprobs
    assert sample.logprob == pytest.approx(float(expected[sample.token]), abs=1e-5)
    assert [token for token, _ in top_logprobs] == expected.topk(3).indices.tolist()
    assert [value for _, value in top_logprobs] == pytest.approx(expected.topk(3).values.tolist(), abs=1e-5)


def test_no_token_left_is_the_clients_error_and_nan_is_ours():
    exhausted = sample_row(state_for([0, 1], no_repeat_ngram_size=1).next_row([0, 1]), np.zeros(2, np.float32))
    broken = sample_row(state_for().next_row([0]), np.array([0, np.nan], np.float32))
    assert (exhausted.status, broken.status) == (400, 500)
    assert "no token" in str(exhausted)
    assert "not finite" in str(broken)
