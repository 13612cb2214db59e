"""Grammars for JSON schemas, in every format of calls. jsonschema and `re` say what is valid."""

import ipaddress
import json
import random
import re
import sys

import jsonschema
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.schemas import NAMES, TEXTS, random_schema, random_value
from tests.support.spellings import APART, COMPILER, OneTool, allows, spell_call, spell_json
from utilities.errors import RequestError
from utilities.formats.structured_output import response_format_rule
from utilities.text.tools.formats import HERMES, TOOL_FORMATS, find_tool_format
from utilities.text.tools.xml_arguments import XmlSyntax

XML = TOOL_FORMATS[0]
both_syntaxes = pytest.mark.parametrize("tool_format", [HERMES, XML], ids=["json", "xml"])
STRING, INTEGER = {"type": "string"}, {"type": "integer"}


def grammar_of(schema):
    rule = response_format_rule({"type": "json", "value": schema}, "response_format")
    return COMPILER.compile(f"start: {rule}", "response_format")


def taken_by(tool, tool_format, arguments):
    return tool.arguments_in(spell_call(tool_format, arguments, random.Random(0)))


def same(first, second):
    return json.dumps(first, sort_keys=True) == json.dumps(second, sort_keys=True)


@pytest.mark.parametrize("number", range(len(TOOL_FORMATS)), ids=lambda number: TOOL_FORMATS[number].openings[0])
def test_no_valid_call_is_blocked_or_changed_and_no_invalid_one_is_returned(number):
    tool_format, generator = TOOL_FORMATS[number], random.Random(number)
    shows_types = not isinstance(tool_format.syntax, XmlSyntax) or tool_format.syntax.type_names
    is_first_of_its_kind = all(type(other.syntax) is not type(tool_format.syntax) for other in TOOL_FORMATS[:number])
    schema_count = 40 if is_first_of_its_kind else 12
    valid_count = blocked_count = 0
    for _ in range(schema_count):
        parameters, make_arguments = random_schema(generator, kind="object")
        parameters.setdefault("additionalProperties", False)
        validator = jsonschema.Draft202012Validator(parameters)
        tool = OneTool(tool_format, parameters, strict=generator.random() < 0.5)
        assert not tool.parser.unenforced
        for _ in range(4):
            arguments = make_arguments()
            text = spell_call(tool_format, arguments, generator)
            if validator.is_valid(arguments):
                assert same(tool.arguments_in(text), arguments), (parameters, text)
                valid_count += 1
            arguments[generator.choice([*arguments, *NAMES[:1]])] = random_value(generator)
            taken = tool.arguments_in(spell_call(tool_format, arguments, generator))
            assert taken is None or validator.is_valid(taken), (parameters, arguments)
            if shows_types:  # or else a number, for one, is also a valid string
                assert (taken is not None) == validator.is_valid(arguments), (parameters, arguments)
            blocked_count += taken is None
    assert min(valid_count, blocked_count) > schema_count


@pytest.mark.parametrize("name", ["seed_oss", "glm45", "minimax_m2", "deepseek_v4", "kimi_k3"])
def test_a_closing_tag_in_a_list_is_text_and_a_bounded_number_may_precede_one(name):
    tool_format = find_tool_format("", name)
    properties = {"a": {"type": "array", "items": STRING}, "b": INTEGER | {"minimum": -5, "exclusiveMaximum": 121}}
    tool = OneTool(tool_format, {"properties": properties})
    tag = tool_format.syntax.value_end
    text = tool_format.write([{"name": "f", "arguments": {"a": ["it's TAG"], "b": 73}}])
    assert tool.arguments_in(text.replace("TAG", APART.join(tag))) == {"a": [f"it's {tag}"], "b": 73}


@pytest.mark.parametrize("text", ["it's", 'the dogs\' "bowls"', "a\nb", r"\d+ C:\Windows", "''"])
@pytest.mark.parametrize("quote", "'\"")
def test_a_python_string_may_lack_its_escapes_as_in_lfm2s_templates(text, quote):
    tool = OneTool(find_tool_format("", "lfm2"), {"properties": {"a": STRING, "b": INTEGER}})
    for arguments in (f"a={quote}{text}{quote}, b=1", f"b=1, a={quote}{text}{quote} "):
        assert tool.arguments_in(f"<|tool_call_start|>[f({arguments})]<|tool_call_end|>") == {"a": text, "b": 1}


@pytest.mark.parametrize("tool_format", TOOL_FORMATS, ids=lambda each: each.openings[0])
def test_a_call_that_we_write_for_a_template_is_one_that_the_model_may_write(tool_format):
    arguments = {"a": "it's\n", "b": [True, None, {"c": "d"}], "e": 1.5}
    tool = OneTool(tool_format, {"properties": {"a": STRING, "b": {"type": "array"}, "e": {"type": "number"}}})
    assert tool.arguments_in(tool_format.write([{"name": "f", "arguments": arguments}])) == arguments


@given(
    bounds=st.dictionaries(
        st.sampled_from(["minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"]),
        st.integers(-1100, 1100) | st.decimals(-3, 3, places=2).map(float) | st.sampled_from([1e-7, 1e300, -(2**64)]),
        max_size=2,
    ),
    kind=st.sampled_from(["integer", "number"]),
    generator=st.randoms(use_true_random=False),
)
def test_a_number_is_allowed_exactly_within_its_bounds(bounds, kind, generator):
    schema = {"anyOf": [{"type": kind, **bounds}, {"type": "null"}]}
    grammar, validator = grammar_of(schema), jsonschema.Draft202012Validator(schema)
    near = [bound for bound in (0, 10, *bounds.values()) if abs(bound) < 1e9]
    numbers = [round(bound * factor + step, 9) for bound in near for factor in (1, -10) for step in (0, 1, -1, 0.001)]
    for number in numbers:
        number = round(number) if kind == "integer" else float(number) + 0
        assert allows(grammar, spell_json(number, generator)) == validator.is_valid(number), number


@pytest.mark.parametrize(
    "pattern",
    [
        "é",
        "^.+$",
        r"^[^\s/]{2,3}$",
        "^a|b$",
        "^$|(^[à-ü🦊-🦎]+$)",
        r"(^|/)a(\\|$)",
        r"(?i)^MONTR[^a]AL$",
        r'^(a|)[\W\d]*?"?$',
        r"^[a\]\[]{0}a{,2}\Z",
    ],
)
def test_a_pattern_matches_as_pythons_does_in_any_spelling(pattern):
    grammar, generator = grammar_of({**STRING, "pattern": pattern}), random.Random(0)
    verdicts = {text: bool(re.search(pattern, text, re.ASCII)) for text in TEXTS}
    assert {text: allows(grammar, spell_json(text, generator)) for text in TEXTS} == verdicts
    assert set(verdicts.values()) == {True, False}


@pytest.mark.parametrize(
    ("keywords", "valid", "invalid"),
    [
        ({"pattern": r"^(?<word>[\p{L} ]+)\u{21}$"}, ["Zürich 東京!"], ["Z1!"]),
        ({"pattern": r"(?i)^[^\W_]+$"}, ["SIN", "sin"], ["a_", "a-"]),
        ({"pattern": r"^(?i)[[:alpha:]]\PL[\w-.]$"}, ["a1-", "B+."], ["11a", "aaa", "a1,"]),
        ({"format": "date"}, ["2024-02-29", "2024-12-31"], ["2024-02-30", "2024-04-31", "2024-13-01"]),
        ({"format": "date-time"}, ["2024-01-31T23:59:60.5+01:00"], ["2024-01-31 10:00", "2024-01-31T24:00:00Z"]),
        ({"format": "duration"}, ["P1Y2D", "PT1H0.5S", "P3W"], ["P", "PT", "P1H"]),
        ({"format": "email"}, ["o'neil+a@b.example"], ["a@", "a..b@c"]),
        ({"format": "hostname"}, ["a-b.example"], ["-a", "a..b"]),
        ({"format": "uri"}, ["https://u@[::1]:80/a%20b?c=d&e#f", "urn:a:b", "file:///a"], ["a b:c", "/a", "a:%2"]),
        ({"format": "uuid"}, ["123e4567-E89B-12d3-a456-426614174000"], ["123e4567"]),
        ({"format": "path"}, ["/any thing"], []),
    ],
    ids=lambda value: str(value)[:30],
)
@both_syntaxes
def test_a_known_format_is_enforced_and_any_other_is_an_annotation(tool_format, keywords, valid, invalid):
    tool = OneTool(tool_format, {"properties": {"a": STRING | keywords}}, strict=True)
    assert [text for text in valid + invalid if taken_by(tool, tool_format, {"a": text})] == valid


@given(address=st.ip_addresses())
def test_ip_addresses_are_those_of_pythons_library(address):
    grammar = grammar_of({**STRING, "format": f"ipv{address.version}"})
    for text in (address.exploded, address.compressed, f"{address}:1", f"{address}0", f"{address}::"):
        try:
            is_valid = ipaddress.ip_address(text).version == address.version
        except ValueError:
            is_valid = False
        assert allows(grammar, json.dumps(text)) == is_valid, text


def test_free_text_may_escape_any_character_but_a_name_is_written_plainly():
    grammar = grammar_of({"properties": {"é": {**STRING, "maxLength": 2}, "a": INTEGER}, "additionalProperties": False})
    assert allows(grammar, r'{"\u00e9": "\u0061\ud83e\udd8a"}')
    assert not allows(grammar, r'{"é": "\ud83e"}')
    assert not allows(grammar, r'{"\u0061": 1}')


def test_white_space_cannot_go_on_for_ever():
    grammar = grammar_of({"type": "array"})
    assert allows(grammar, "[\n" + " " * 64 + "1]")
    assert not allows(grammar, "[" + "\n" * 9 + "1]")


def test_a_response_format_keeps_its_order_only_where_every_property_is_required():
    both = {"properties": {"reasons": STRING, "answer": INTEGER}, "required": ["reasons", "answer"]}
    assert allows(grammar_of(both), '{"reasons": "", "answer": 1, "note": 1}')
    assert not allows(grammar_of(both), '{"note": 1, "reasons": "", "answer": 1}')
    assert not allows(grammar_of(both), '{"answer": 1, "reasons": ""}')
    assert allows(grammar_of({"items": both | {"required": ["answer"]}}), '[{"answer": 1, "reasons": ""}]')
    assert not allows(grammar_of(both | {"required": []}), '{"answer": 1, "answer": 2}')


@both_syntaxes
@pytest.mark.parametrize("required_count", [3, 64, 70])
def test_an_object_may_have_more_properties_than_a_rule_has_bits(tool_format, required_count):
    names = [f"p{number}" for number in range(100)]
    parameters = {"properties": dict.fromkeys(names, INTEGER), "required": names[:required_count]}
    tool = OneTool(tool_format, parameters, strict=True)

    def taken(order):
        return tool.arguments_in(tool_format.write([{"name": "f", "arguments": dict.fromkeys(order, 1)}]))

    assert taken([*names[:69:-1], *names[49::-1], *names[50:70]]) == dict.fromkeys(names, 1)
    assert taken(names[: required_count - 1] + names[required_count:]) is None


def test_a_map_may_have_thousands_of_keys():
    grammar = grammar_of({"type": "object", "additionalProperties": INTEGER, "minProperties": 1})
    assert allows(grammar, json.dumps(dict.fromkeys(range(2500), 1), separators=",:"))


@both_syntaxes
@pytest.mark.parametrize(
    ("schema", "valid", "invalid"),
    [
        ({**INTEGER, "nullable": True}, [None, 1], ["a"]),
        ({**STRING, "enum": ["a"], "nullable": True}, [None, "a"], ["b"]),
        ({**INTEGER, "default": None}, [None, 1], ["a"]),
        ({"type": "array", "items": STRING, "enum": ["x"]}, [["x"]], ["x"]),
        ({"anyOf": [{"not": {}}, STRING]}, ["12345"], []),
        ({"id": "a", "type": "array", "items": {"$ref": "#/$defs/unit"}}, [["celsius"]], [[5]]),
        ({"type": "float"}, [1.5], ["a"]),
        ({"type": "ARRAY", "items": {"type": "int"}}, [[1]], [["a"]]),
        ({"type": "dict", "properties": {"b": {"type": "bool", "required": True}}}, [{"b": True}], [{"b": 1}]),
        ({**INTEGER, "minimum": "3", "maximum": 5, "enum": None}, [1], [6]),
        ({**INTEGER, "minimum": 1, "exclusiveMinimum": True}, [2], [1]),
        ({**INTEGER, "multipleOf": 5, "maximum": 20}, [15], [7, 25]),
        ({**STRING, "pattern": "^(?!a)", "maxLength": 2}, ["a"], ["abc"]),
        ({"type": "array", "items": [INTEGER], "additionalItems": False, "uniqueItems": True}, [[1]], [[1, 2]]),
        ({"type": "array", "items": {"$ref": "#/nowhere"}}, [[1, "a"]], [1]),
        ({"type": "array", "items": {"$ref": "#"}}, [[{"a": [{}]}]], [[{"a": 1}]]),
        ({"$ref": "#/$defs/unit"}, ["celsius"], ["kelvin"]),
        ({"$ref": "unit.json"}, ["celsius"], ["kelvin"]),
        ({"$ref": "unit.json#degrees"}, ["celsius"], ["kelvin"]),
        ({"anyOf": [STRING, {"type": "array", "items": STRING}]}, ["a b", ["a"], "[1]", "12", '"a"'], []),
        ({"anyOf": [{**STRING, "maxLength": 2}, {"type": "array"}, INTEGER]}, ["ab", [1, 2, 3], 12345], ["abc"]),
        ({"type": ["string", "null"], "pattern": "a"}, ["bab", None], ["b"]),
        ({**STRING, "minLength": 1, "maxLength": 65535}, ["a\n<b>"], [""]),
    ],
    ids=lambda value: str(value)[:40],
)
def test_a_loose_schema_is_read_as_its_author_meant_it(tool_format, schema, valid, invalid):
    unit = {"$id": "unit.json", "$anchor": "degrees", "enum": ["celsius"]}
    annotations = {"$id": "https://example.com/f.json", "$comment": "", "x-owner": "me"}
    tool = OneTool(tool_format, {**annotations, "properties": {"a": schema}, "$defs": {"unit": unit}})
    taken = [taken_by(tool, tool_format, {"a": value}) for value in valid + invalid]
    assert taken == [{"a": value} for value in valid] + [None] * len(invalid)


@both_syntaxes
def test_a_call_has_only_the_arguments_that_its_schema_lists_somewhere(tool_format):
    entries = [{"properties": {name: INTEGER}, "required": [name]} for name in "ab"]
    tool = OneTool(tool_format, {"properties": {"c": INTEGER}, "anyOf": entries}, strict=True)
    assert taken_by(tool, tool_format, {"a": 1, "b": 2, "c": 3}) == {"a": 1, "b": 2, "c": 3}
    assert [taken_by(tool, tool_format, arguments) for arguments in ({"c": 3}, {"a": 1, "d": 4})] == [None, None]
    conditional = OneTool(tool_format, {"properties": {"c": INTEGER}, "if": entries[0], "then": entries[1]})
    assert taken_by(conditional, tool_format, {"a": 1, "b": 2}) == {"a": 1, "b": 2}


def test_an_xml_value_takes_its_type_from_the_option_that_all_the_arguments_fit():
    kinds = {"count": INTEGER, "zip": STRING}
    options = [{"properties": {"kind": {"const": kind}, "value": value}} for kind, value in kinds.items()]
    tool = OneTool(XML, {"anyOf": options}, strict=True)
    for arguments in ({"value": "12345", "kind": "zip"}, {"kind": "count", "value": 12345}, {}):
        assert tool.arguments_in(XML.write([{"name": "f", "arguments": arguments}])) == arguments


def test_an_empty_xml_value_may_have_one_line_break():
    written = XML.write([{"name": "f", "arguments": {"a": "", "b": "\nx"}}]).replace("\n\n<", "\n<")
    assert OneTool(XML, {"properties": {"a": STRING, "b": STRING}}).arguments_in(written) == {"a": "", "b": "\nx"}


def test_a_long_enum_has_pythons_two_spellings():
    names = [f"{chr(0x4E00 + number)}市" for number in range(1000)]
    grammar = grammar_of({"enum": names})
    assert all(allows(grammar, json.dumps(names[-1], ensure_ascii=escapes)) for escapes in (False, True))
    assert not allows(grammar, '"市"')


def test_a_one_of_is_enforced_if_its_entries_exclude_each_other():
    pets = {name: {"properties": {"kind": {"const": name}}, "required": ["kind"]} for name in ("cat", "dog")}
    grammar = grammar_of({"oneOf": [{"$ref": f"#/$defs/{name}"} for name in pets], "$defs": pets})
    assert [allows(grammar, json.dumps({"kind": kind})) for kind in ("cat", "dog", "fox")] == [True, True, False]


def nested(depth):
    return {"type": "array", "items": nested(depth - 1)} if depth else {}


@pytest.mark.parametrize(
    ("schema", "complaint"),
    [
        ({"oneOf": [INTEGER, {"type": "number"}]}, "several entries of a oneOf"),
        ({"oneOf": [{"enum": [1, 2]}, {"enum": [True, 2]}]}, "several entries of a oneOf"),
        ({"pattern": "[a&&b]"}, "cannot have &&"),
        ({"type": "int"}, "'int' is not a type"),
        ({"minimum": "3"}, "minimum cannot be '3'"),
        ({"pattern": "a(?=b)"}, "has a lookaround"),
        ({"pattern": "("}, "is not valid"),
        ({"pattern": r"\p{L}" * 999}, "over 32768 characters"),
        ({**INTEGER, "exclusiveMinimum": 1, "maximum": 1.5}, "no value fits"),
        ({"$ref": "#"}, r"its own \$ref"),
        (nested(sys.getrecursionlimit() // 3), "nested too deeply"),
        ({"allOf": [{"anyOf": [{"minimum": low}, {"maximum": low}]} for low in range(40)]}, "too many combinations"),
        ({"enum": ["a" * 2**20]}, "the limit is 1048576"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_schema_that_must_hold_is_refused_if_it_cannot(schema, complaint):
    with pytest.raises(RequestError, match=f"response_format: cannot be enforced: .*{complaint}"):
        grammar_of(schema)


@both_syntaxes
def test_a_definition_is_written_once_for_all_who_use_it(tool_format):
    properties = {f"p{number}": {"$ref": "#/$defs/long"} for number in range(100)}
    tool = OneTool(tool_format, {"properties": properties, "$defs": {"long": {"const": "a" * 20_000}}}, strict=True)
    assert tool.grammar.length < 40_000
