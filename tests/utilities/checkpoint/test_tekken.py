"""A checkpoint whose only tokenizer is tekken.json, against mistral-common."""

import importlib
import json
import sys
from importlib import resources

import pytest

from handlers.packaging.contents import _checkpoint_files
from tests.support.checkpoints import write_llama
from tests.support.driving import ask, load
from tests.support.tools import ROOT
from utilities.checkpoint.reader import Checkpoint
from utilities.checkpoint.tokenizer import load_tokenizer
from utilities.errors import LoadError

LIBRARIES = ROOT / ".venv/mistral"  # where `make test` installs mistral-common
PIECES = 6000  # of Mistral NeMo's, which mistral-common ships. Any first part of them is a whole vocabulary
TEXTS = [(ROOT / name).read_text() for name in ("docs/glossary.md", "utilities/checkpoint/tokenizer.py")]
TEXTS += ["  two  spaces\n\n\tand 12345 tabs ", "Don't! 🦊 café, naïve 東京 Привет", "a/b\r\n//HTTPServer I'LL aaaaaaa"]
MESSAGES = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Is my hen green?"}]


@pytest.fixture(scope="module")
def mistral_common():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "path", [*sys.path, str(LIBRARIES)])
        yield importlib.import_module("mistral_common")


@pytest.fixture(scope="module")
def folder(tmp_path_factory, mistral_common):
    folder = write_llama(tmp_path_factory.mktemp("tekken"), model_type="mistral", vocab_size=PIECES)
    for file in folder.glob("tokenizer*"):
        file.unlink()
    tekken = json.loads((resources.files(mistral_common) / "data/tekken_240718.json").read_text())
    tekken["vocab"], tekken["config"]["default_vocab_size"] = tekken["vocab"][:PIECES], PIECES
    (folder / "tekken.json").write_text(json.dumps(tekken))
    return folder


@pytest.fixture(scope="module")
def oracle(folder):
    from mistral_common.tokens.tokenizers.mistral import MistralTokenizer

    return MistralTokenizer.from_file(folder / "tekken.json")


def assert_agrees(tokenizer, oracle):
    from mistral_common.protocol.instruct.request import ChatCompletionRequest

    tekken = oracle.instruct_tokenizer.tokenizer
    assert (len(tokenizer), tokenizer.eos_token_id) == (tekken.n_words, tekken.eos_id)
    for text in TEXTS:
        assert tokenizer.encode(text) == tekken.encode(text, bos=True, eos=False)
        assert tokenizer.decode(tokenizer.encode(text), skip_special_tokens=True) == text
    expected = oracle.encode_chat_completion(ChatCompletionRequest(messages=MESSAGES)).tokens
    assert tokenizer.apply_chat_template(MESSAGES, return_dict=False) == expected
    return expected


def test_texts_and_a_conversation_have_mistrals_own_tokens(folder, oracle):
    expected = assert_agrees(load_tokenizer(Checkpoint(folder)), oracle)
    reply = ask(load(folder, attention_backend="torch"), {"messages": MESSAGES, "max_tokens": 2})
    assert reply["usage"]["prompt_tokens"] == len(expected)


def test_a_package_needs_no_converter(folder, oracle, tmp_path, monkeypatch):
    for name, content in _checkpoint_files(folder, with_code=False).items():
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.read_bytes())
    monkeypatch.setitem(sys.modules, "mistral_common.tokens.tokenizers.tekken", None)
    assert_agrees(load_tokenizer(Checkpoint(tmp_path)), oracle)
    with pytest.raises(LoadError, match="pip install -U mistral-common"):
        load_tokenizer(Checkpoint(folder))


def test_the_checkpoints_own_template_is_kept(folder, tmp_path):
    for name in ("config.json", "tekken.json"):
        (tmp_path / name).write_bytes((folder / name).read_bytes())
    (tmp_path / "chat_template.json").write_text('{"chat_template": "mine"}')
    assert load_tokenizer(Checkpoint(tmp_path, with_weights=False)).chat_template == "mine"
