"""Write a call in any format, in a random one of the ways that JSON and the format's template allow."""

import json
import re

from tests.support.scripted import byte_tokenizer
from utilities.text.grammar.compiler import GrammarCompiler, Guide
from utilities.text.reply_grammar import compile_reply_grammar
from utilities.text.tools.calls import Function, ToolCallReader, ToolParser, join_tool_calls
from utilities.text.tools.formats import TOOL_FORMATS

SPACES = ["", "", " ", "  ", "\t", "\n", "\r\n    ", "\n" + " " * 20]
MARKERS = ["<tool_call>", "</tool_call>", "<|python_tag|>", "[TOOL_CALLS]", "[ARGS]", "[CALL_ID]", "<|tool_call|>"]
# Calls of `f`, by the place of their format in TOOL_FORMATS. An underscore stands for any white space, and @ for the
# arguments.
JSON_CALL = '{_"name"_:_"f"_,_"arguments"_:_@_}'
CALLS = [
    ["<tool_call>\n<function=f>\n@</function>\n</tool_call>"],
    [f"<tool_call>_{JSON_CALL}_</tool_call>"],
    [
        '{_"name"_:_"f"_,_"parameters"_:_@_}',
        '{"type": "function", "name": "f", "parameters": @}',
        f"<|python_tag|>{JSON_CALL}",
    ],
    ["[TOOL_CALLS]f[ARGS]_@", "[TOOL_CALLS]f[CALL_ID]a1B2c3D4e[ARGS]@"],
    [f"[TOOL_CALLS]_[_{JSON_CALL}_]", '[TOOL_CALLS][{"name": "f", "arguments": @, "id": "a1B2c3D4e"}]'],
    [f"<|tool_call|>_[_{JSON_CALL}_]", f"<tool_call>[{JSON_CALL}]"],
    ["<|channel|>commentary to=functions.f <|constrain|>json<|message|>_@", " to=functions.f<|message|>@"],
    [f"<tool_call>_[_{JSON_CALL}_]_</tool_call>"],
]
CALLS_BY_FORMAT = dict(zip(TOOL_FORMATS, CALLS, strict=True))
TOKENIZER, _ = byte_tokenizer(special=MARKERS)()
COMPILER = GrammarCompiler(TOKENIZER, TOKENIZER.get_vocab_size(), frozenset([0]))


def shuffled(items, random):
    return random.sample(list(items), len(items))


def spell_json(value, random, shuffles=True):
    def spaced(text):
        return random.choice(SPACES) + text + random.choice(SPACES)

    def spell(inner):
        return spaced(spell_json(inner, random, shuffles))

    if isinstance(value, dict):
        names = shuffled(value, random) if shuffles else value
        return "{" + (",".join(f"{spell(name)}:{spell(value[name])}" for name in names) or random.choice(SPACES)) + "}"
    if isinstance(value, list):
        return "[" + (",".join(map(spell, value)) or random.choice(SPACES)) + "]"
    if isinstance(value, str):
        return '"' + "".join(_spell_character(character, random) for character in value) + '"'
    if isinstance(value, float) and value:
        plain = repr(value)
        scientific = f"{value:.16e}" if float(f"{value:.3e}") != value else f"{value:.3e}"
        return random.choice([plain, plain, plain if "e" in plain else plain + "0", scientific, scientific.upper()])
    return json.dumps(value)


def _spell_character(character, random):
    """Escape it, or not, if Python's, Go's, PHP's or .NET's encoder does."""
    spellings = [json.dumps(character, ensure_ascii=False)[1:-1]]
    if not " " <= character <= "~" or character in "\"\\/<>&'+=`":
        units = re.findall("....", character.encode("utf-16-be").hex())
        spellings += ["".join(rf"\u{case(unit)}" for unit in units) for case in (str.lower, str.upper)]
    return random.choice([*spellings, r"\/"] if character == "/" else spellings)


def spell_call(tool_format, arguments, random):
    if tool_format.syntax == "xml":
        written = "".join(
            f"<parameter={name}>\n{_spell_xml_value(arguments[name], random)}\n</parameter>\n"
            for name in shuffled(arguments, random)
        )
    else:
        written = spell_json(arguments, random)
    call = re.sub(
        r"(?<![a-zA-Z])_|_(?![a-zA-Z])", lambda _: random.choice(SPACES), random.choice(CALLS_BY_FORMAT[tool_format])
    )
    return call.replace("@", written)


def _spell_xml_value(value, random):
    if isinstance(value, str):
        return value
    return (
        random.choice([str(value), json.dumps(value)])
        if value is None or isinstance(value, bool)
        else spell_json(value, random)
    )


def allows(grammar, text):
    """Whether a sequence may write this text and end. Each token is looked up in the mask, as the sampler does."""
    guide, previous = Guide(grammar), []
    for token in [*TOKENIZER.encode(text).ids, 0]:
        if not guide.allowed_after(previous)[token // 8] >> token % 8 & 1:
            return False
        previous = [token]
    return True


class OneTool:
    """A request that offers the function `f`."""

    def __init__(self, tool_format, parameters, strict=False):
        functions = {"f": Function(name="f", parameters=parameters, strict=strict)}
        parser = ToolParser(tool_format, functions, required=False, parallel=True, has_constraint=False)
        self.grammar, self.parser = compile_reply_grammar(COMPILER, parser, None, None)

    def arguments_in(self, text):
        """Return the arguments that a client gets if the model writes this one call, or None if it is blocked."""
        if not allows(self.grammar, text):
            return None
        content, deltas = ToolCallReader(self.parser).feed(text, is_last=True)
        (call,) = join_tool_calls(deltas)
        assert (content, call.name) == ("", "f")
        return json.loads(call.arguments)
