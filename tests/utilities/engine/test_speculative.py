import pytest
import torch

from tests.support.checkpoints import write_model
from tests.support.driving import generate, load, rows_computed, token_ids, trace
from utilities.engine.speculative import PromptLookup

PASSAGE = "The harbour was quiet that morning, and the fishing boats lay in rows along the old stone wall."
COPYING = f"{PASSAGE}\n{PASSAGE}\nThe harbour"


@pytest.fixture(scope="module")
def plain(smollm):
    return load(smollm, speculative_tokens=0, enable_prefix_caching=False)


@pytest.mark.parametrize(
    ("text", "proposed"),
    [
        ("abcd", ""),
        ("abcXabc", ""),
        ("abcdWXYZabcd", "WXY"),
        ("abcdefghUVWXYZ efgh. abcdefgh", "UVWXY"),  # the longer match beats the later one
        ("abcd1.abcd2,abcd", "2,a"),
        ("abababababab", "ababa"),
    ],
)
def test_a_longer_match_earns_more_draft_tokens(text, proposed):
    assert PromptLookup(max_length=100).propose(list(text.encode()), 5, batch_size=1) == tuple(proposed.encode())


def test_the_logits_are_the_same_bits_with_and_without(cpp, smollm, plain):
    service = load(smollm)
    prompts = [service.vocabulary.encode(text, False) for text in (COPYING, "one red fox, one red hen, one red")]
    steps = rows_computed(service)
    for (tokens, logits), (same_tokens, same) in zip(
        trace(plain, prompts, 24), trace(service, prompts, 24), strict=True
    ):
        assert tokens == same_tokens
        assert torch.equal(logits, same)
    steps.clear()
    trace(service, prompts[:1], 24)
    assert len(steps) < 24 / 2


@pytest.mark.parametrize(
    "parameters",
    [
        {"max_new_tokens": 7},
        {"stop": ["boats"]},
        {"stop_token_ids": [28], "min_new_tokens": 4},
        {"stop_token_ids": [28], "min_new_tokens": 5},
        {"repetition_penalty": 1.5},
        {"temperature": 1.5, "seed": 1},
    ],
    ids=str,
)
def test_the_reply_is_the_same(cpp, smollm_service, plain, parameters):
    parameters = {"max_new_tokens": 12, **parameters}
    assert generate(smollm_service, COPYING, **parameters) == generate(plain, COPYING, **parameters)


def test_draft_tokens_stay_inside_a_table_of_positions(tmp_path):
    service = load(write_model(tmp_path, {"model_type": "gpt2", "n_layer": 1, "n_embd": 48, "n_positions": 64}))
    rows = rows_computed(service)
    reply = generate(service, "aaaa", logit_bias={100: 100}, max_length=64)
    assert max(rows[1:]) > 1
    assert sum(rows) == 63
    assert set(token_ids(reply)) == {100}
