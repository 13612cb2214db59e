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
