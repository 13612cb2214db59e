"""A Lark grammar as a regular expression, against what llguidance accepts for the grammar itself."""

import itertools
import re

import pytest
from llguidance import LLMatcher, LLTokenizer

from utilities.errors import SchemaError
from utilities.formats.responses.tools import GrammarFormat
from utilities.text.grammar.json_schema.patterns import parse_pattern
from utilities.text.grammar.regular import lark_to_regex

BYTES = LLTokenizer("byte")


@pytest.mark.parametrize(
    "grammar",
    [
        'start: line+ "/"?  // a comment\nline: ("a" | "1") /(.*)/ LF -> alias\n\n%import common.LF',
        '?start: ["a"i] INT\n  | "/"{2,3}\n%import common.INT',
        'start: A B*\r\nA: /a|\\//i\r\nB: "\\n" | "1"',
        r"start: /\w+/ /[^\w]\D/",
    ],
)
def test_it_accepts_what_the_grammar_does(grammar):
    pattern = parse_pattern(GrammarFormat(type="grammar", syntax="lark", definition=grammar).as_pattern())
    matcher = LLMatcher(BYTES, grammar.replace("\r", ""), log_level=0)
    assert not matcher.is_error()

    def is_sentence(text):
        copy = matcher.deep_copy()
        return copy.consume_tokens(list(text.encode())) and copy.is_accepting()

    texts = ["".join(each) for length in range(5) for each in itertools.product("aé1A/\n", repeat=length)]
    sentences = list(filter(is_sentence, texts))
    assert list(filter(pattern.matches, texts)) == sentences != []


@pytest.mark.parametrize(
    ("grammar", "reason"),
    [
        ('start: "(" start? ")"', "start is recursive"),
        ('start: "a"\n%ignore " "', "it has '%ignore"),
        ('start: "a".."z"', "it has '.'"),
        ('start: r0\nr40: "a"\n' + "".join(f"r{n}: r{n + 1} r{n + 1}\n" for n in range(40)), "it comes to over"),
        ("start: r0\n" + "".join(f"r{n}: r{n + 1}\n" for n in range(2000)), "nested too deeply"),
    ],
    ids=["recursion", "directive", "range", "exponential", "deep"],
)
def test_what_has_no_regular_expression_is_refused(grammar, reason):
    with pytest.raises(SchemaError, match=re.escape(reason)):
        lark_to_regex(grammar)
