"""Nothing that a user's code does to the public tokenizer changes how the service tokenizes."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.checkpoints import write_llama
from tests.support.driving import ask, load
from utilities.formatters.hooks import Formatters

TEXT = "my garden has a red fox and a red hen"
GREEDY = {"max_tokens": 4, "temperature": 0}
BODIES = [
    {"prompt": TEXT, "echo": True, "logprobs": 0, **GREEDY},
    {"messages": [{"role": "user", "content": TEXT}], "logprobs": True, **GREEDY},
]
CHANGES = {
    "truncate": lambda tokenizer: tokenizer(TEXT, truncation=True, max_length=8),
    "pad": lambda tokenizer: tokenizer(TEXT, padding="max_length", max_length=300),
    "add tokens": lambda tokenizer: tokenizer.add_tokens(["red fox"]),
    "change a special token": lambda tokenizer: setattr(tokenizer, "bos_token", "</s>"),
    "change the template": lambda tokenizer: setattr(tokenizer, "chat_template", "{{ eos_token }}"),
    "change the decoder": lambda tokenizer: setattr(tokenizer.backend_tokenizer, "decoder", None),
}


def choices(service):
    return [ask(service, body)["choices"] for body in BODIES]


@pytest.fixture
def service(tmp_path):
    return load(write_llama(tmp_path), enable_prefix_caching=False)


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_to_the_public_tokenizer_changes_no_reply(service, change):
    expected = choices(service)
    CHANGES[change](service.tokenizer)
    assert choices(service) == expected


def test_input_formatters_may_truncate_on_several_threads(service):
    def truncate(body, tokenizer):
        assert len(tokenizer(TEXT, truncation=True, max_length=8).input_ids) == 8
        return body

    def count_prompt_tokens(_):
        return ask(service, {"prompt": TEXT, **GREEDY})["usage"]["prompt_tokens"]

    expected = count_prompt_tokens(None)
    service.formatters = Formatters(for_input=truncate)
    assert count_prompt_tokens(None) == expected > 8
    with ThreadPoolExecutor(8) as pool:
        assert set(pool.map(count_prompt_tokens, range(32))) == {expected}


def test_the_user_keeps_the_changes_that_they_made(service):
    service.tokenizer.add_tokens(["red fox"])
    assert "red fox" in service.tokenizer.get_vocab()
