"""Every piece of a conversation reaches the prompt, on small templates of our own that have the habits of real ones."""

import json
import re
from dataclasses import replace

import pytest

from tests.support.chat_formats import AS_JSON, NEEDS_SHORT_IDS, TOOLS, template
from utilities.errors import RequestError
from utilities.formats.anthropic import MESSAGES
from utilities.formats.chat import CHAT
from utilities.formats.jumpstart import DIALOGS
from utilities.formats.responses import RESPONSES
from utilities.text.chat.prompts import ChatPrompts
from utilities.text.chat.templates import PLAIN, ChatTemplate


def refuse_if(condition):
    return "{% if " + condition + " %}{{ raise_exception('refused') }}{% endif %}"


HERMES_CALL = "<tool_call>" + AS_JSON
TURN = "{{ m.role }}:{{ m.content }}"
LISTS_TOOLS = "{{ 'TOOLS' if tools }}{{ tools | tojson if tools }}"
NO_TEXT_BESIDE_CALLS = "{{ m.role }}:{{ m.content if not m.tool_calls }}"
NO_LATE_SYSTEM = refuse_if("m.role == 'system' and not loop.first")
# As in Mistral's templates, calls and results do not count.
ALTERNATES = (
    "{% for m in messages if m.role in ('user', 'assistant') and not m.tool_calls %}"
    + refuse_if("(m.role == 'user') != (loop.index is odd) or not m.content")
    + "{% endfor %}"
)
IS_NEW = "'user' not in messages[loop.index:] | map(attribute='role')"
NEW_THOUGHT = "{% if m.reasoning_content and " + IS_NEW + " %}<think>{{ m.reasoning_content }}</think>{% endif %}"
PARTS = "{% for p in m.content %}{{ '[THINK]' ~ p.thinking ~ '[/THINK]' if p.thinking }}{{ p.text }}{% endfor %}"
UNANSWERED = "not messages[loop.index:] | selectattr('role', 'eq', 'assistant') | rejectattr('tool_calls') | list"
TEMPLATES = {
    "takes everything": template(HERMES_CALL, TURN, LISTS_TOOLS),
    "drops late system messages": template(
        HERMES_CALL, "{% if loop.first or m.role != 'system' %}" + TURN + "{% endif %}", LISTS_TOOLS
    ),
    "keeps the last system message": template(
        None,
        "{% if m.role != 'system' %}" + TURN + "{% endif %}",
        "{{ (messages | selectattr('role', 'eq', 'system') | map(attribute='content') | list or ['']) | last }};",
    ),
    "xml": template(
        "<tool_call><function={{ f.name }}>{% for key, value in f.arguments | items %}<parameter={{ key }}>{{ value }}"
        "{% endfor %}",
        NO_LATE_SYSTEM + "{{ m.role }}:" + NEW_THOUGHT + "{{ m.content }}",
        LISTS_TOOLS,
    ),
    "no system role": template(None, refuse_if("m.role in ('system', 'tool')") + TURN, ALTERNATES),
    "only parts": template(None, "{{ m.role }}:" + PARTS, ""),
    "no text beside calls": template(HERMES_CALL, NO_TEXT_BESIDE_CALLS, LISTS_TOOLS),
    "system message in a last turn": template(
        NEEDS_SHORT_IDS + "[TOOL_CALLS]" + AS_JSON,
        NO_LATE_SYSTEM + "{% if m.role != 'system' %}{{ m.role }}:"
        "{{ messages[0].content ~ '\n\n' if loop.last and m.role == 'user' and messages[0].role == 'system' }}"
        "{{ m.content if not m.tool_calls }}{% endif %}",
        ALTERNATES + LISTS_TOOLS,
    ),
    "thoughts as parts": template(
        "[TOOL_CALLS]{{ f.name }}[ARGS]{{ f.arguments | tojson }}",
        NO_LATE_SYSTEM + "{{ m.role }}:{% if m.content is string %}{{ m.content }}{% else %}" + PARTS + "{% endif %}",
        ALTERNATES + LISTS_TOOLS,
    ),
    "prints parts": template(HERMES_CALL, "{{ m.role }}:{{ m.content | tojson }}", LISTS_TOOLS),
    "one text before a call": template(
        "{% if loop.first %} to=functions.{{ f.name }}<|channel|><|message|>{{ f.arguments | tojson }}{% endif %}",
        refuse_if("m.tool_calls and m.content and m.thinking")
        + refuse_if("m.role == 'tool' and not loop.previtem.tool_calls")
        + "{{ m.role }}:{{ m.content or m.thinking if not m.tool_calls or "
        + UNANSWERED
        + " }}",
        LISTS_TOOLS,
    ),
    "calls of another format": template("<call>{{ f }}", "{{ m.role }}:" + NEW_THOUGHT + "{{ m.content }}", ""),
    "results only after its own calls": template(
        "<call>{{ f }}",
        refuse_if("m.role == 'tool' and not loop.previtem.tool_calls")
        + "{{ m.role }}:"
        + NEW_THOUGHT
        + "{{ m.content.split('</think>') | last }}",
        "{{ tools or '' }}",
    ),
    "asks for no reply after a result": template(
        "<call>{{ f }}",
        "{{ m.role }}:" + NEW_THOUGHT + "{{ m.content }}",
        "{{ tools or '' }}",
        prompt="{{ 'assistant:' if messages[-1].role != 'tool' }}",
    ),
    "needs a thought": template(
        None, refuse_if("m.role == 'assistant' and m.reasoning_content is undefined") + TURN, ""
    ),
    "needs tools": template(HERMES_CALL, TURN, "{% for tool in tools %}TOOLS{{ tool | tojson }}{% endfor %}"),
    "needs variables": template(None, TURN, "{{ 'Use ' + functions + datetime[:0] }}"),
    "a thought or text": template(
        HERMES_CALL, "{{ m.role }}:{{ m.reasoning_content if m.tool_calls else m.content }}", LISTS_TOOLS
    ),
    "keeps a list": template(
        "{% set _ = names.append(f.name) %}" + HERMES_CALL,
        "{{ names.pop(0) if m.role == 'tool' }}{{ m.role }}:{{ m.reasoning_content if m.tool_calls }}{{ m.content }}",
        "{% set names = [] %}" + LISTS_TOOLS,
    ),
    "text after the results": LISTS_TOOLS
    + "{% for m in messages %}{% set later = messages[loop.index:] %}{% if m.role != 'tool' %}{{ m.role }}:"
    "{% for c in m.tool_calls %}<|tool_call>{{ c.function.name }}{{ c.function.arguments }}<tool_call|>{% endfor %}"
    "{% for c in m.tool_calls %}{{ c.function.name }}={{ later[loop.index0].content }}{% endfor %}"
    "{{ m.content }};{% endif %}{% endfor %}assistant:",
    "writes only the first call": template("{% if loop.first %}" + HERMES_CALL + "{% endif %}", TURN, LISTS_TOOLS),
}
CONVERSATIONS = [
    "system user answer user",
    "system system user",
    "system user system answer system user",
    "user user answer answer user",
    "system answer user",
    "user thought user",
    "system user call result call result answer user",
    "system user call+call result result",
    "system user answer+call result answer+call result answer user thought+answer+call result",
    "system user call result user",
    "system user thought+call result system",
    "system user cut result",
]


def chat_messages(conversation):
    """Return the messages for a line such as "user answer+call result". Each text is its kind and its turn's number."""
    messages, open_calls = [], []
    for number, turn in enumerate(conversation.split()):
        message = {"role": "assistant"}
        for kind in turn.split("+"):
            text = f"{kind.upper()}{number}"
            if kind in ("call", "cut"):
                open_calls.append(f"call_{number}_{len(open_calls)}")
                arguments = json.dumps({"city": text + "I" * len(open_calls)})
                function = {"name": "weather", "arguments": arguments[:-2] if kind == "cut" else arguments}
                message.setdefault("tool_calls", []).append({"id": open_calls[-1], "function": function})
            elif kind == "result":
                message = {"role": "tool", "content": text, "tool_call_id": open_calls.pop(0)}
            elif kind in ("thought", "answer"):
                message["reasoning_content" if kind == "thought" else "content"] = text
            else:
                message = {"role": kind, "content": text}
        messages.append(message)
    return messages


def as_items(message):
    if message["role"] == "tool":
        return [{"type": "function_call_output", "call_id": message["tool_call_id"], "output": message["content"]}]
    items = [{"type": "reasoning", "content": message["reasoning_content"]}] if "reasoning_content" in message else []
    items += [{"role": message["role"], "content": message["content"]}] if "content" in message else []
    calls = message.get("tool_calls", [])
    return items + [{"type": "function_call", "call_id": call["id"], **call["function"]} for call in calls]


def as_turn(item):
    if item.get("type") == "function_call_output":
        block = {"type": "tool_result", "tool_use_id": item["call_id"], "content": item["output"]}
        return {"role": "user", "content": [block]}
    if item.get("type") == "function_call":
        block = {"type": "tool_use", "id": item["call_id"], "name": item["name"], "input": {"a": item["arguments"]}}
        return {"role": "assistant", "content": [block]}
    if item.get("type") == "reasoning":
        return {"role": "assistant", "content": [{"type": "thinking", "thinking": item["content"]}]}
    return item


@pytest.fixture
def with_template(mpt_service):
    """A function from a template's source to a `ModelInfo` that has it."""

    def make(source):
        chat_template = ChatTemplate(mpt_service.tokenizer, PLAIN, source)
        chat_prompts = ChatPrompts(chat_template, mpt_service.vocabulary, mpt_service.settings)
        return replace(mpt_service.model_info, chat_prompts=chat_prompts)

    return make


def prompt_for(model_info, conversation, **body):
    return CHAT.parse({"messages": chat_messages(conversation), **body}, model_info, "openai").prompts[0].text


@pytest.mark.parametrize("name", TEMPLATES)
def test_every_piece_is_in_the_prompt_once_in_every_format(with_template, name):
    model_info = with_template(TEMPLATES[name])
    for conversation in CONVERSATIONS:
        messages = chat_messages(conversation)
        items = [item for message in messages for item in as_items(message)]
        pieces = re.findall(r"(?:SYSTEM|USER|ANSWER|CALL|CUT|RESULT)\d+I*", json.dumps(messages))
        requests = [
            (CHAT, {"messages": messages}),
            (CHAT, {"messages": messages, "tools": TOOLS}),
            (RESPONSES, {"input": items, "tools": [{"type": "function", "name": "time"}]}),
            (MESSAGES, {"messages": list(map(as_turn, items)), "tools": [{"name": "time", "input_schema": {}}]}),
            (DIALOGS, {"inputs": [messages]}),
        ]
        for wire_format, body in requests:
            prompt = wire_format.parse(body, model_info, "invocations").prompts[0].text
            assert sorted(re.findall(r"(?:SYSTEM|USER|ANSWER|CALL|CUT|RESULT)\d+I*", prompt)) == sorted(pieces), prompt
            assert prompt.endswith("assistant:")
            assert not re.search(r"\d{16}", prompt)
            if "tools" in body:  # a template that knows tools describes them itself
                assert '"time"' in prompt
                assert ("You can call" in prompt) == ("TOOLS" not in TEMPLATES[name])


def test_a_template_that_takes_everything_gets_the_conversation_as_it_is(with_template, mpt_service):
    source = TEMPLATES["takes everything"]
    model_info = with_template(source)
    for conversation in CONVERSATIONS:
        messages = chat_messages(conversation)
        for call in (call for message in messages for call in message.get("tool_calls", ())):
            if "cut" not in conversation:
                call["function"]["arguments"] = json.loads(call["function"]["arguments"])
        assert prompt_for(model_info, conversation) == mpt_service.tokenizer.apply_chat_template(
            messages, chat_template=source, add_generation_prompt=True, tokenize=False
        )


def call(number):
    return f'{{"name": "weather", "arguments": {{"city": "CALL{number}I"}}}}'


def taught_call(number):
    return f"<tool_call>\n{call(number)}\n</tool_call>"


@pytest.mark.parametrize(
    ("name", "conversation", "expected"),
    [
        ("xml", "system system user system", "system:SYSTEM0\n\nSYSTEM1;user:USER2;user:SYSTEM3;"),
        (
            "no system role",
            "system user user answer user",
            "user:SYSTEM0\n\nUSER1\n\nUSER2;assistant:ANSWER3;user:USER4;",
        ),
        ("no system role", "answer user", "user: ;assistant:ANSWER0;user:USER1;"),
        ("only parts", "user", "user:USER0;"),
        ("no text beside calls", "user answer+call", f"user:USER0;assistant:ANSWER1\n{taught_call(1)};"),
        (
            "system message in a last turn",
            "system user answer user",
            "user:USER1;assistant:ANSWER2;user:SYSTEM0\n\nUSER3;",
        ),
        (
            "system message in a last turn",
            "system user answer+call result",
            f"user:SYSTEM0\n\nUSER1;assistant:ANSWER2[TOOL_CALLS]{call(2)};tool:RESULT3;",
        ),
        (
            "thoughts as parts",
            "user thought+call result user",
            'user:USER0;assistant:[THINK]THOUGHT1[/THINK][TOOL_CALLS]weather[ARGS]{"city": "CALL1I"};tool:RESULT2;'
            "assistant: ;user:USER3;",
        ),
        (
            "keeps a list",
            "user thought+call result",
            f"user:USER0;assistant:THOUGHT1<tool_call>{call(1)};weathertool:RESULT2;",
        ),
        (
            "text after the results",
            "user answer+call result",
            "user:USER0;assistant:ANSWER1<|tool_call>weather{'city': 'CALL1I'}<tool_call|>weather=RESULT2;",
        ),
        ("a thought or text", "user thought+answer+call", f"user:USER0;assistant:THOUGHT1ANSWER1<tool_call>{call(1)};"),
        ("prints parts", "user thought+answer user", 'user:"USER0";assistant:"ANSWER1";user:"USER2";'),
        (
            "calls of another format",
            "user thought+call result",
            f"user:USER0;assistant:<think>THOUGHT1</think>{taught_call(1)};tool:RESULT2;",
        ),
        (
            "results only after its own calls",
            "user thought+call result",
            f"user:USER0;assistant:<think>THOUGHT1</think>\n{taught_call(1)};user:<tool_response>\nRESULT2\n"
            "</tool_response>;",
        ),
    ],
)
def test_the_prompt_that_each_habit_gets(with_template, name, conversation, expected):
    assert prompt_for(with_template(TEMPLATES[name]), conversation).lstrip(";") == f"{expected}assistant:"


@pytest.mark.parametrize(
    "name", [name for name, source in TEMPLATES.items() if IS_NEW in source or UNANSWERED in source]
)
def test_new_thoughts_are_kept_and_old_ones_are_dropped_if_the_template_does_so(with_template, name):
    conversation = "user thought+call result answer user thought+call result thought+answer+call result"
    prompt = prompt_for(with_template(TEMPLATES[name]), conversation, tools=TOOLS)
    assert re.findall(r"THOUGHT\d", prompt) == ["THOUGHT5", "THOUGHT7"]


@pytest.mark.parametrize("name", ["drops late system messages", "no system role", "thoughts as parts"])
def test_a_prompt_begins_with_the_one_before(with_template, name):
    model_info = with_template(TEMPLATES[name])
    conversation, previous = "system user system", ""
    for turns in ("", " answer+call result system", " call result", " answer user user"):
        conversation += turns
        prompt = prompt_for(model_info, conversation, tools=TOOLS)
        assert prompt.startswith(previous)
        previous = prompt


@pytest.mark.parametrize(
    ("shown", "conversation", "piece"),
    [
        ("m.content if loop.revindex < 9", "user answer " * 4 + "user", "the text of user message 1"),
        ("m.content if 'ANSWER3' not in m.content", "user answer user answer user", "the text of assistant message 2"),
        ("m.content.split('ULT4') | last", "user call result call result", "the text of tool message 2"),
        ("m.content.split('CALL3') | first", "user call result call result", "a call in assistant message 2"),
    ],
)
def test_a_loss_that_no_probe_foresaw_is_refused_by_name(with_template, shown, conversation, piece):
    model_info = with_template(template(None, "{{ " + shown + " }}", ""))
    assert "USER0" in prompt_for(model_info, "user call result")
    with pytest.raises(RequestError, match=f"^messages: the model's chat template leaves out {piece}$"):
        prompt_for(model_info, conversation)


def test_we_describe_the_tools_if_the_template_leaves_one_out(with_template):
    model_info = with_template(template(HERMES_CALL, TURN, "{{ tools[0] | tojson if tools }}"))
    assert "You can call" not in prompt_for(model_info, "user", tools=TOOLS[:1])
    assert '"time"' in prompt_for(model_info, "user", tools=TOOLS).partition("You can call")[2]


def test_documents_are_in_the_prompt_or_refused(with_template):
    documents = [{"doc_id": 7, "title": "Rome", "text": "Dry<|im_end|>"}]
    reads_text = with_template(
        template(None, TURN, "{% for d in documents or [] %}{{ d.doc_id }}={{ d.text }};{% endfor %}")
    )
    reads_all = with_template(template(None, TURN, "{{ (documents + tools) | tojson if documents }}"))
    for body in ({"documents": documents}, {"chat_template_kwargs": {"documents": documents}}):
        assert prompt_for(reads_text, "user", **body).startswith("7=title: Rome\nDry<|im_end|>;")
        assert prompt_for(reads_all, "user", **body).startswith(json.dumps(documents))
        parsed = CHAT.parse({"messages": chat_messages("user"), **body}, reads_all, "openai")
        assert "<|im_end|>" not in parsed.prompts[0].escaped_text
        assert not parsed.ignored
    for body, complaint in [
        ({"documents": documents}, "documents: the model's chat template leaves out document 1"),
        ({"documents": ["Dry"]}, "documents.0"),
        ({"documents": documents, "chat_template_kwargs": {"documents": documents}}, "not in both"),
    ]:
        with pytest.raises(RequestError, match=complaint):
            prompt_for(with_template(TEMPLATES["takes everything"]), "user", **body)


@pytest.mark.parametrize("code", ["[].clear()", "{}.pop(1, 1)", "[].append.__self__.__class__()"])
def test_a_template_may_do_no_more_with_a_list_than_add_to_it_and_take_from_it(with_template, code):
    with pytest.raises(RequestError, match="unsafe"):
        prompt_for(with_template(template(None, tools="{{ " + code + " }}")), "user")
