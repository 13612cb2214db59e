"""A small template of our own for each format of calls and of thoughts, with what a model of that format writes."""

from typing import NamedTuple

WEATHER = {
    "name": "weather",
    "description": "",
    "parameters": {"type": "object", "properties": {"city": {"type": "string"}, "days": {"type": "integer"}}},
}
TOOLS = [{"type": "function", "function": function} for function in (WEATHER, {"name": "time"})]
ARGUMENTS = '{"city": "} \\\\\\"<\\n é", "days": 2}'
CALLS = [("weather", ARGUMENTS), ("time", "{}")]
JSON_CALLS = [f'{{"name": "{name}", "arguments": {arguments}}}' for name, arguments in CALLS]


def template(call, turn="{{ m.role }}:{{ m.content }}", tools="{{ tools | tojson }}", prompt="assistant:"):
    """Return a template that writes the tools, and then each message with its calls. `f` is a call's function."""
    calls = "{% for c in m.tool_calls %}{% set f = c.function %}" + call + "{% endfor %}" if call else ""
    generation_prompt = "{% if add_generation_prompt %}" + prompt + "{% endif %}"
    return tools + "{% for m in messages %}" + turn + calls + ";{% endfor %}" + generation_prompt


class Sample(NamedTuple):
    template: str | None
    tokens: tuple[str, ...]  # the markers that the real tokenizer has a token for
    written: str
    calls: list[tuple[str, str]] = CALLS


AS_JSON = '{"name": "{{ f.name }}", "arguments": {{ f.arguments | tojson }}}'
NEEDS_SHORT_IDS = "{% if c.id | length != 9 %}{{ raise_exception('bad id') }}{% endif %}"
ONLY_ONE = "{% if not loop.first %}{{ raise_exception('only one call') }}{% endif %}"
HERMES = Sample(
    template("<tool_call>" + AS_JSON),
    ("<tool_call>", "</tool_call>"),
    "\n".join(f"<tool_call>\n{call}\n</tool_call>" for call in JSON_CALLS),
)
LLAMA = Sample(
    template(ONLY_ONE + AS_JSON.replace('"arguments"', '"parameters"'), tools="ipython{{ tools | tojson }}"),
    ("<|python_tag|>",),
    f'{{"name": "weather", "parameters": {ARGUMENTS}}}',
    CALLS[:1],
)
GPT_OSS = Sample(
    template(
        "{% if loop.first %}{{ m.thinking }} to=functions.{{ f.name }}<|channel|><|message|>{{ f.arguments | tojson }}"
        "{% endif %}",
        tools="{{ reasoning_effort }}{{ tools | tojson }}",
        prompt="<|end|><|start|>assistant",
    ),
    ("<|start|>", "<|end|>", "<|channel|>", "<|message|>", "<|constrain|>"),
    f"<|channel|>commentary to=functions.weather <|constrain|>json<|message|>{ARGUMENTS}",
    CALLS[:1],
)
QWEN3_CODER = Sample(
    template("<tool_call><function={{ f.name }}><parameter={{ f.arguments | tojson }}"),
    HERMES.tokens,
    '<tool_call>\n<function=weather>\n<parameter=city>\n} \\"<\n é\n</parameter>\n<parameter=days>\n2\n</parameter>\n'
    "</function>\n</tool_call>\n<tool_call>\n<function=time>\n</function>\n</tool_call>",
)
CITY = '} \\"<\n é'


def each_argument(text):
    """Return the part of a template that writes this text for each argument, which has a `key` and a `value`."""
    return "{% for key, value in f.arguments | items %}" + text + "{% endfor %}"


AS_TEXT = "{{ value if value is string else value | tojson }}"
SEED = Sample(
    template("<seed:tool_call><function={{ f.name }}>" + each_argument("<parameter={{ key }}>{{ value }}</parameter>")),
    ("<seed:tool_call>", "</seed:tool_call>"),
    f"<seed:tool_call>\n<function=weather>\n<parameter=city>{CITY}</parameter>\n<parameter=days>2</parameter>\n"
    "</function>\n</seed:tool_call>\n<seed:tool_call>\n<function=time>\n</function>\n</seed:tool_call>",
)
GLM = Sample(
    template("<tool_call>{{ f.name }}" + each_argument("<arg_key>{{ key }}</arg_key><arg_value>" + AS_TEXT)),
    (*HERMES.tokens, "<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>"),
    f"<tool_call>weather\n<arg_key>city</arg_key>\n<arg_value>{CITY}</arg_value><arg_key>days</arg_key><arg_value>2"
    "</arg_value>\n</tool_call><tool_call>time</tool_call>",
)
GEMMA = Sample(
    template("<|tool_call>call:{{ f.name }}{{ f.arguments }}<tool_call|>"),
    ("<|tool_call>", "<tool_call|>", '<|"|>'),
    f'<|tool_call>call:weather{{city:<|"|>{CITY}<|"|>,days:2}}<tool_call|><|tool_call>call:time{{}}<tool_call|>',
)
LFM2 = Sample(
    template(None, tools="List of tools: [{{ tools | tojson }}]"),
    ("<|tool_call_start|>", "<|tool_call_end|>"),
    f"<|tool_call_start|>[weather(city={CITY!r}, days=2), time()]<|tool_call_end|>",
)
KIMI_K2 = Sample(
    template(
        "<|tool_calls_section_begin|>{{ c.id }}{{ f.arguments | tojson }}", "{{ m.tool_call_id }}:{{ m.content }}"
    ),
    tuple(f"<|tool_{name}|>" for name in ("calls_section_begin", "call_begin", "call_argument_begin", "call_end")),
    "<|tool_calls_section_begin|>"
    + "".join(
        f"<|tool_call_begin|>functions.{name}:{number}<|tool_call_argument_begin|>{arguments}<|tool_call_end|>"
        for number, (name, arguments) in enumerate(CALLS)
    )
    + "<|tool_calls_section_end|>",
)
KIMI_K3 = Sample(
    template("<|open|>argument<|sep|>{{ f | tojson }}<|close|>"),
    ("<|open|>", "<|close|>", "<|sep|>"),
    '<|open|>tools<|sep|><|open|>call tool="weather" index="1"<|sep|><|open|>argument key="city" type="string"<|sep|>'
    f'{CITY}<|close|>argument<|sep|><|open|>argument key="days" type="number"<|sep|>2<|close|>argument<|sep|><|close|>'
    'call<|sep|><|open|>call tool="time" index="2"<|sep|><|close|>call<|sep|><|close|>tools<|sep|>',
)
DEEPSEEK_V31 = Sample(  # Its template writes calls, but not the tools.
    template("<｜tool▁calls▁begin｜>{{ f.name }}<｜tool▁sep｜>{{ f.arguments | tojson }}", tools=""),
    ("<｜tool▁calls▁begin｜>", "<｜tool▁sep｜>", "<｜tool▁call▁end｜>"),
    "<｜tool▁calls▁begin｜>"
    + "".join(f"<｜tool▁call▁begin｜>{name}<｜tool▁sep｜>{arguments}<｜tool▁call▁end｜>" for name, arguments in CALLS)
    + "<｜tool▁calls▁end｜>",
)
DEEPSEEK_V4 = Sample(
    template("<｜DSML｜tool_calls>{{ f | tojson }}"),
    ("｜DSML｜",),
    '<｜DSML｜tool_calls>\n<｜DSML｜invoke name="weather">\n<｜DSML｜parameter name="city" string="true">'
    f'{CITY}</｜DSML｜parameter>\n<｜DSML｜parameter name="days" string="false">2</｜DSML｜parameter>\n'
    '</｜DSML｜invoke>\n<｜DSML｜invoke name="time">\n\n</｜DSML｜invoke>\n</｜DSML｜tool_calls>',
)
TOOL_SAMPLES = {
    "taught": HERMES._replace(template=None),
    "hermes": HERMES,
    "qwen3_coder": QWEN3_CODER,
    "llama3": LLAMA,
    "llama3 with its tag": LLAMA._replace(written=f"<|python_tag|>{LLAMA.written}"),
    "mistral": Sample(
        template(NEEDS_SHORT_IDS + "[TOOL_CALLS]" + AS_JSON),
        ("[TOOL_CALLS]",),
        f"[TOOL_CALLS] [{', '.join(JSON_CALLS)}]",
    ),
    "mistral 3.2": Sample(
        template(NEEDS_SHORT_IDS + "[TOOL_CALLS]{{ f.name }}[ARGS]{{ f.arguments | tojson }}"),
        ("[TOOL_CALLS]", "[ARGS]"),
        "".join(f"[TOOL_CALLS]{name}[ARGS]{arguments}" for name, arguments in CALLS),
    ),
    "granite": Sample(
        template(None, tools="<|start_of_role|>Use <|tool_call|>{{ tools | tojson }}"),
        ("<|tool_call|>",),
        f"<|tool_call|>[{', '.join(JSON_CALLS)}]",
    ),
    "smollm2": Sample(
        template(None, tools="SmolLM, trained by Hugging Face<|im_end|>"),
        (),
        f"<tool_call>[{', '.join(JSON_CALLS)}]</tool_call>",
    ),
    "seed": SEED,
    "glm": GLM,
    "minimax": Sample(
        template('<minimax:tool_call><invoke name="{{ f.name }}">{{ f.arguments | tojson }}'),
        ("<minimax:tool_call>", "</minimax:tool_call>"),
        f'<minimax:tool_call>\n<invoke name="weather">\n<parameter name="city">{CITY}</parameter>\n<parameter name='
        '"days">2</parameter>\n</invoke>\n<invoke name="time">\n</invoke>\n</minimax:tool_call>',
    ),
    "deepseek v3.1": DEEPSEEK_V31,
    "deepseek v4": DEEPSEEK_V4,
    "kimi k2": KIMI_K2,
    "kimi k3": KIMI_K3,
    "gemma": GEMMA,
    "lfm2": LFM2,
    "apriel": Sample(
        template("<tool_calls>[" + AS_JSON, tools="Use <tool_call> tags.{{ tools | tojson }}"),
        ("<tool_calls>", "</tool_calls>"),
        f"<tool_calls>[{', '.join(JSON_CALLS)}]</tool_calls>",
    ),
    "gpt-oss": GPT_OSS,
    "gpt-oss with the recipient first": GPT_OSS._replace(
        written=f" to=functions.weather<|channel|>commentary json<|message|>{ARGUMENTS}"
    ),
}


class Thought(NamedTuple):
    template: str
    tokens: tuple[str, ...]
    before: str  # what the model writes before its thought
    after: str  # and after it
    answer_start: str = ""  # what it writes before an answer that is not a call
    call: Sample = HERMES


MAY_THINK = template(
    "{{ m.reasoning_content }}<tool_call>" + AS_JSON,
    prompt="assistant:{% if enable_thinking is false %}<think></think>\n\n{% endif %}",
)
THINK_TOKENS = ("<think>", "</think>", *HERMES.tokens)
THOUGHT_SAMPLES = {
    "written by the model": Thought(MAY_THINK, THINK_TOKENS, "<think>\n", "\n</think>\n\n"),
    "opened by the template": Thought(
        template("</think><tool_call>" + AS_JSON, prompt="assistant:<think>\n"), THINK_TOKENS, "", "\n</think>\n\n"
    ),
    "mistral": Thought(
        "{# [THINK] #}" + TOOL_SAMPLES["mistral 3.2"].template,
        ("[THINK]", "[/THINK]", "[TOOL_CALLS]", "[ARGS]"),
        "[THINK]",
        "[/THINK]",
        call=TOOL_SAMPLES["mistral 3.2"],
    ),
    "gemma": Thought(
        "{# <|channel> <channel|> #}" + GEMMA.template,
        ("<|channel>", "<channel|>", *GEMMA.tokens),
        "<|channel>thought\n",
        "\n<channel|>",
        call=GEMMA,
    ),
    "glm": Thought("{# </think> #}" + GLM.template, (*THINK_TOKENS, *GLM.tokens), "<think>", "</think>", call=GLM),
    "gpt-oss": Thought(
        GPT_OSS.template,
        GPT_OSS.tokens,
        "<|channel|>analysis<|message|>",
        "<|end|><|start|>assistant",
        "<|channel|>final<|message|>",
        GPT_OSS,
    ),
}


def token_options(tokens, kind):
    """Return `load_chat_model`'s arguments for markers that are "special" tokens, "added" ones, or "spelled"."""
    return {} if kind == "spelled" else {kind: tokens}
