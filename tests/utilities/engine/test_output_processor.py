"""Stop matching and detokenizing together, against the tokenizer's own decoding of the whole output."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.checkpoints import write_llama
from tests.support.driving import load
from tests.support.stops import read_a_character_at_a_time
from utilities.engine.output_processor import OutputProcessor
from utilities.engine.sampling.types import SampledToken
from utilities.types import Request, Stopping

ALPHABET = "the .\né🦊"


@pytest.fixture(scope="module", params=["byte level", "sentencepiece"])
def vocabulary(request, mpt_service, tmp_path_factory):
    if request.param == "byte level":
        return mpt_service.vocabulary
    return load(write_llama(tmp_path_factory.mktemp("llama"))).vocabulary


@given(
    text=st.text(ALPHABET, min_size=1, max_size=20),
    stops=st.lists(st.text(ALPHABET, min_size=1, max_size=3), max_size=3),
    keep=st.booleans(),
    ends_by_eos=st.booleans(),
)
def test_the_tokens_texts_join_to_the_whole_text_cut_at_its_first_stop(vocabulary, text, stops, keep, ends_by_eos):
    prompt, tokens, decode = vocabulary.encode("a"), vocabulary.encode(text, False), vocabulary.backend.decode
    expected, stopped = read_a_character_at_a_time(decode([*prompt, *tokens])[len(decode(prompt)) :], stops, keep)
    if ends_by_eos:
        tokens += (min(vocabulary.end_ids),)
    stopping = Stopping(len(tokens), 0, vocabulary.end_ids, tuple(stops), keep)
    output_processor, events = OutputProcessor(Request(prompt, stopping), vocabulary), []
    while not (events and events[-1].finish_reason):
        events.append(output_processor.process_token(SampledToken(tokens[len(events)]), cached_tokens=0))
    assert "".join(event.token.text for event in events) == expected
    reason_without_a_stop = "eos_token" if ends_by_eos else "length"
    assert events[-1].finish_reason == ("stop_sequence" if stopped else reason_without_a_stop)
