import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support import tokenizers
from utilities.text.detokenizer import Detokenizer

TOKENIZERS = {kind.__name__: kind()[0] for kind in (tokenizers.byte_level, tokenizers.sentencepiece)}
TEXT = st.text(alphabet="the garden  .\né🦊語", min_size=1, max_size=20)


def pieces(tokenizer, prompt, generated, skip_special_tokens=True):
    detokenizer = Detokenizer(tokenizer, prompt, skip_special_tokens)
    return [*map(detokenizer.feed, generated), detokenizer.flush()]


@pytest.mark.parametrize("kind", TOKENIZERS)
@given(prompt=TEXT, continuation=TEXT)
def test_pieces_join_to_what_the_tokenizer_decodes(kind, prompt, continuation):
    tokenizer = TOKENIZERS[kind]
    head, tail = tokenizer.encode(prompt).ids, tokenizer.encode(continuation, add_special_tokens=False).ids
    assert tokenizer.decode(head) + "".join(pieces(tokenizer, head, tail)) == tokenizer.decode(head + tail)


@pytest.mark.parametrize("kind", TOKENIZERS)
@given(text=TEXT, cut=st.integers(0, 60))
def test_an_answer_cut_anywhere_has_only_whole_characters(kind, text, cut):
    tokenizer = TOKENIZERS[kind]
    prompt, tokens = tokenizer.encode("a").ids, tokenizer.encode(text, add_special_tokens=False).ids
    assert "".join(pieces(tokenizer, prompt, tokens)).startswith("".join(pieces(tokenizer, prompt, tokens[:cut])))


@pytest.mark.parametrize("kind", TOKENIZERS)
@given(tokens=st.lists(st.integers(0, 310), max_size=30))
def test_text_survives_any_tokens_before_it(kind, tokens):
    tokenizer = TOKENIZERS[kind]
    ending = tokenizer.encode(" the end", add_special_tokens=False).ids
    assert "".join(pieces(tokenizer, tokenizer.encode("é").ids, tokens + ending)).endswith(" the end")


def test_sentencepiece_keeps_every_space():
    tokenizer = TOKENIZERS["sentencepiece"]
    tokens = [tokenizer.token_to_id(piece) for piece in ("▁a", "▁b", "</s>", "▁c")]
    assert pieces(tokenizer, tokenizer.encode("hi").ids, tokens) == [" a", " b", "", " c", ""]
    assert pieces(tokenizer, tokenizer.encode("hi").ids, tokens, skip_special_tokens=False)[2] == "</s>"


@pytest.mark.parametrize("length", [63, 64, 65, 200])
def test_a_long_run_of_broken_characters_is_not_held_back(length):
    tokenizer = TOKENIZERS["byte_level"]
    lead_byte, *_ = tokenizer.encode("語").ids
    tokens = [lead_byte] * length + tokenizer.encode("語 ends").ids
    written = pieces(tokenizer, tokenizer.encode("a").ids, tokens)
    assert "".join(written) == tokenizer.decode(tokens)
    assert max(map(len, written)) <= 66
