from hypothesis import given
from hypothesis import strategies as st

from tests.support.stops import read_a_character_at_a_time
from utilities.stopping_criteria import StopMatcher, StopStrings

CHUNKS = st.lists(st.text("abc", max_size=4), max_size=10)
STOPS = st.lists(st.text("abc", min_size=1, max_size=5), max_size=3)


@given(chunks=CHUNKS, stops=STOPS, keep=st.booleans())
def test_the_result_does_not_depend_on_the_cuts(chunks, stops, keep):
    matcher, shown, stopped = StopStrings(StopMatcher(stops), keep), "", False
    for chunk in chunks:
        text, stopped = matcher.feed(chunk)
        shown += text
        if stopped:
            break
    assert (shown + matcher.flush(), stopped) == read_a_character_at_a_time("".join(chunks), stops, keep)


def test_only_a_possible_match_is_held_back():
    matcher = StopStrings(StopMatcher([", Thu"]), keep=False)
    assert [matcher.feed(chunk)[0] for chunk in ("Mon,", " T", "ue", ",", " Thursday")] == ["Mon", "", ", Tue", "", ""]


def test_a_stop_before_the_minimum_length_is_ordinary_text():
    matcher = StopStrings(StopMatcher(["ab"]), keep=False)
    assert [matcher.feed("aba", can_stop=False), matcher.feed("b")] == [("ab", False), ("", True)]
