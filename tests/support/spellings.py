"""Write a call in any format, in a random one of the ways that JSON and the format's template allow."""

import json
import re

from tests.support.scripted import byte_tokenizer
from utilities.text.grammar.compiler import GrammarCompiler, Guide
from utilities.text.reply_grammar import compile_reply_grammar
from utilities.text.tools.calls import Function, ToolCallReader, ToolParser, join_tool_calls
from utilities.text.tools.formats import TOOL_FORMATS
from utilities.text.tools.literal_arguments import GEMMA, PYTHON
from utilities.text.tools.xml_arguments import XmlSyntax

SPACES = ["", "", " ", "  ", "\t", "\n", "\r\n    ", "\n" + " " * 20]
APART = "\1"  # keeps its neighbours in a text from being one token
MARKERS = """<tool_call> </tool_call> <|python_tag|> [TOOL_CALLS] [ARGS] [CALL_ID] <|tool_call|> <arg_key> </arg_key>
    <arg_value> </arg_value> ｜DSML｜ <｜tool▁sep｜> <|open|> <|close|> <|sep|> <|tool_call> <|"|>""".split()
# Calls of `f`, by the place of their format in TOOL_FORMATS. An underscore stands for any white space, and @ for the
# arguments.
JSON_CALL = '{_"name"_:_"f"_,_"arguments"_:_@_}'
DEEPSEEK_CALL = "<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>{}<｜tool▁call▁end｜><｜tool▁calls▁end｜>"
CALLS = [
    ["<tool_call>\n<function=f>\n@</function>\n</tool_call>"],
    ["<seed:tool_call>\n<function=f>\n@</function>\n</seed:tool_call>"],
    ["<tool_call>f_@</tool_call>"],
    ['<minimax:tool_call>\n<invoke name="f">_@</invoke>_</minimax:tool_call>'],
    *(
        [f'<｜DSML｜{block}>\n<｜DSML｜invoke name="f">_@</｜DSML｜invoke>_</｜DSML｜{block}>']
        for block in ("function_calls", "tool_calls")
    ),
    [DEEPSEEK_CALL.format("function<｜tool▁sep｜>f\n```json\n@\n```")],
    [DEEPSEEK_CALL.format("f<｜tool▁sep｜>_@")],
    [
        "<|tool_calls_section_begin|><|tool_call_begin|>functions.f:12<|tool_call_argument_begin|>_@<|tool_call_end|>"
        "<|tool_calls_section_end|>"
    ],
    ['<|open|>tools<|sep|><|open|>call tool="f" index="1"<|sep|>@<|close|>call<|sep|><|close|>tools<|sep|>'],
    ["<|tool_call>call:f{_@_}<tool_call|>"],
    ["<|tool_call_start|>[_f(_@_)_]<|tool_call_end|>"],
    [f"<tool_calls>[_{JSON_CALL}_]</tool_calls>"],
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
DSML_ARGUMENT = '<｜DSML｜parameter name="{name}" string="{is_string}">{value}</｜DSML｜parameter>\n'
XML_ARGUMENTS = {
    "qwen3_coder": "<parameter={name}>\n{value}\n</parameter>\n",
    "seed_oss": "<parameter={name}>{value}</parameter>\n",
    "glm45": "<arg_key>{name}</arg_key>{gap}<arg_value>{value}</arg_value>{gap}",
    "minimax_m2": '<parameter name="{name}">{value}</parameter>\n',
    "deepseek_v32": DSML_ARGUMENT,
    "deepseek_v4": DSML_ARGUMENT,
    "kimi_k3": '<|open|>argument key="{name}" type="{type}"<|sep|>{value}<|close|>argument<|sep|>',
}
TYPE_NAMES = {str: "string", bool: "boolean", int: "number", float: "number", dict: "object", list: "array"}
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
    names = shuffled(arguments, random)
    if isinstance(tool_format.syntax, XmlSyntax):
        written = "".join(_spell_xml(tool_format, name, arguments[name], random) for name in names)
    elif tool_format.syntax is PYTHON:
        written = random.choice([", ", ","]).join(f"{name}={_spell_python(arguments[name], random)}" for name in names)
    elif tool_format.syntax is GEMMA:
        written = _spell_gemma(arguments, random)[1:-1]
    else:
        written = spell_json(arguments, random)
    call = random.choice(CALLS_BY_FORMAT[tool_format])
    return re.sub(r"(?<![a-zA-Z])_|_(?![a-zA-Z])", lambda _: random.choice(SPACES), call).replace("@", written)


def _spell_python(value, random):
    return random.choice([repr(value), ascii(value), spell_json(value, random)])


def _spell_gemma(value, random):
    comma = random.choice([",", ", "])
    if isinstance(value, dict):
        members = (f"{name}:{_spell_gemma(value[name], random)}" for name in shuffled(value, random))
        return "{" + comma.join(members) + "}"
    if isinstance(value, list):
        return "[" + comma.join(_spell_gemma(inner, random) for inner in value) + "]"
    return f'<|"|>{value}<|"|>' if isinstance(value, str) else _spell_python(value, random)


def _spell_xml(tool_format, name, value, random):
    parser_name = tool_format.parser_names[0]
    is_python = parser_name == "seed_oss" or (parser_name == "qwen3_coder" and isinstance(value, bool | None))
    return XML_ARGUMENTS[parser_name].format(
        name=name,
        value=value if isinstance(value, str) else (_spell_python if is_python else spell_json)(value, random),
        is_string=json.dumps(isinstance(value, str)),
        type=TYPE_NAMES.get(type(value), "null"),
        gap=random.choice(["", "\n"]),
    )


def allows(grammar, text):
    """Whether a sequence may write this text and end. Each token is looked up in the mask, as the sampler does."""
    guide, previous = Guide(grammar), []
    for token in [*(token for part in text.split(APART) for token in TOKENIZER.encode(part).ids), 0]:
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
        content, deltas = ToolCallReader(self.parser).feed(text.replace(APART, ""), is_last=True)
        (call,) = join_tool_calls(deltas)
        assert (content, call.name) == ("", "f")
        return json.loads(call.arguments)
