"""A tokenizer is what its files say, whichever class they name."""

import json

import pytest
from tokenizers import Tokenizer
from transformers import AutoTokenizer

from tests.support.checkpoints import write_llama
from tests.support.saving import edit_json, keep_only_sentencepiece
from tests.support.version_worker import AWKWARD_TEXTS
from utilities.checkpoint import tokenizer as tokenizer_loading
from utilities.checkpoint.files import small_files
from utilities.checkpoint.reader import Checkpoint
from utilities.errors import LoadError


def load_tokenizer(folder):
    return tokenizer_loading.load_tokenizer(Checkpoint(folder))


def encode_all(encode):
    return [encode(text) for text in AWKWARD_TEXTS]


@pytest.fixture
def folder(tmp_path):
    return write_llama(tmp_path)


@pytest.mark.parametrize("class_name", ["LlamaTokenizerFast", "GemmaTokenizer", "NoSuchTokenizer"])
def test_the_class_that_a_checkpoint_names_does_not_change_tokenizer_json(tmp_path, smollm, class_name):
    for file in small_files(smollm):
        (tmp_path / file.name).write_bytes(file.read_bytes())
    edit_json(tmp_path / "tokenizer_config.json", tokenizer_class=class_name)
    tokenizer, expected = load_tokenizer(tmp_path), Tokenizer.from_file(str(smollm / "tokenizer.json"))
    assert encode_all(tokenizer.encode) == encode_all(lambda text: expected.encode(text).ids)
    assert tokenizer.decode(tokenizer.encode("We are living in the city.")) == "We are living in the city."


@pytest.mark.parametrize(
    ("settings", "before", "after"),
    [
        ({}, [1], []),
        ({"add_bos_token": False}, [], []),
        ({"add_eos_token": True}, [1], [2]),
        ({"add_bos_token": False, "add_eos_token": True}, [], [2]),
    ],
    ids=str,
)
def test_tokenizer_config_decides_on_bos_and_eos(folder, settings, before, after):
    text_ids = Tokenizer.from_file(str(folder / "tokenizer.json")).encode("my hen", add_special_tokens=False).ids
    edit_json(folder / "tokenizer_config.json", **settings)
    assert load_tokenizer(folder).encode("my hen") == [*before, *text_ids, *after]


@pytest.mark.parametrize("model", ["gpt2", "flan_t5"])
def test_published_files_that_leave_settings_to_their_class_load_as_in_transformers(request, model):
    folder = request.getfixturevalue(model)
    ours, theirs = load_tokenizer(folder), AutoTokenizer.from_pretrained(folder)
    assert (ours.bos_token, ours.eos_token) == (theirs.bos_token, theirs.eos_token)
    assert dict(ours("My garden is green.")) == dict(theirs("My garden is green."))


def test_tekken_json_beside_tokenizer_json_is_ignored(tmp_path, monkeypatch):
    """transformers prefers it wherever mistral_common is installed, and that tokenizer has no Rust back end."""
    folder = write_llama(tmp_path, model_type="mistral")
    expected = Tokenizer.from_file(str(folder / "tokenizer.json")).encode("my hen").ids
    (folder / "tekken.json").write_text("{}")
    monkeypatch.setattr(AutoTokenizer, "from_pretrained", lambda *_, **__: object())
    assert load_tokenizer(folder).encode("my hen") == expected


@pytest.mark.parametrize("config", [None, {"tokenizer_class": "LlamaTokenizer"}], ids=str)
def test_tokenizer_model_alone_gives_sentencepieces_tokens(folder, config):
    processor = keep_only_sentencepiece(folder)
    if config:
        (folder / "tokenizer_config.json").write_text(json.dumps(config))
    assert encode_all(load_tokenizer(folder).encode) == processor.encode(AWKWARD_TEXTS, add_bos=True)


def test_a_tokenizer_model_that_converts_wrongly_is_refused(folder):
    keep_only_sentencepiece(folder, normalization_rule_name="nmt_nfkc_cf")  # it folds case, as Llama's class does not
    with pytest.raises(LoadError, match=r"gives other tokens.*Add a tokenizer\.json"):
        load_tokenizer(folder)


def test_a_tokenizer_model_that_needs_its_own_code_is_refused(folder):
    keep_only_sentencepiece(folder)
    config = {"tokenizer_class": "NovelTokenizer", "auto_map": {"AutoTokenizer": ["novel.NovelTokenizer", None]}}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    with pytest.raises(LoadError, match=r"NovelTokenizer.*Add a tokenizer\.json"):
        load_tokenizer(folder)


def test_a_missing_converter_is_named(folder, monkeypatch):
    keep_only_sentencepiece(folder)
    monkeypatch.setattr(tokenizer_loading, "is_sentencepiece_available", lambda: False)
    with pytest.raises(LoadError, match="pip install sentencepiece protobuf"):
        load_tokenizer(folder)


def test_an_additional_template_leaves_the_one_in_tokenizer_config_as_the_default(folder):
    edit_json(folder / "tokenizer_config.json", chat_template="plain")
    (folder / "additional_chat_templates").mkdir()
    (folder / "additional_chat_templates/tool_use.jinja").write_text("tools")
    assert load_tokenizer(folder).chat_template == {"default": "plain", "tool_use": "tools"}


def test_a_processors_template_is_used_if_there_is_no_other(folder):
    (folder / "chat_template.json").write_text(json.dumps({"chat_template": "plain"}))
    assert load_tokenizer(folder).chat_template == "plain"
