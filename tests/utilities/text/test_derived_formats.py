"""Formats that have no entry in our tables, on small templates of our own. What a template writes must be read back."""

import json

import pytest
from transformers import PreTrainedTokenizerFast

from tests.support.chat_formats import AS_JSON, AS_TEXT, CALLS, ONLY_ONE, TOOLS, each_argument, template
from tests.support.scripted import EOS, chat_reply, load_chat_model
from tests.support.spellings import COMPILER, TOKENIZER, allows
from utilities.text.chat.conversation import Conversation
from utilities.text.chat.derived_formats import derive_tool_format
from utilities.text.chat.templates import PLAIN, ChatTemplate
from utilities.text.reply_grammar import compile_reply_grammar
from utilities.text.tools.calls import Function, ToolCallReader, ToolParser, join_tool_calls

PROPERTIES = {"city": {"type": "string"}, "days": {"type": "array", "items": {"type": ["integer", "string"]}}}
FUNCTIONS = {name: Function(name=name, parameters={"properties": PROPERTIES}) for name in ("weather", "time")}
MADE_CALLS = [("time", {}), ("weather", {"days": [1, "a"], "city": "Ro\nme"}), ("weather", {"city": "12"})]


def in_a_block(opening, call, separator, end):
    return "{{ '" + opening + "' if loop.first else '" + separator + "' }}" + call + "{{ '" + end + "' if loop.last }}"


def ending_turns(call, **parts):
    return template(call, **parts).replace(";", EOS)


ARGUMENTS = "{{ f.arguments | tojson }}"
NUMBERED = '{"call_id": "{{ loop.index }}", "tool": "{{ f.name }}", "input": ' + ARGUMENTS + "}"
KEYS_AND_VALUES = each_argument("<x:key>{{ key }}</x:key>\n<x:value>" + AS_TEXT + "</x:value>\n")
KEYWORDS = each_argument("{{ ', ' if not loop.first }}{{ key }}={{ value | tojson }}")
USUAL = {
    "a list": in_a_block("<CALLS>[", AS_JSON, ", ", "]</CALLS>"),
    "numbered": in_a_block("<|act|>[\n  ", NUMBERED, ",\n  ", "\n]<|acted|>"),
    "the name as a key": in_a_block("<|calls|>[", '{"{{ f.name }}": ' + ARGUMENTS + "}", ", ", "]"),
    "an id first": in_a_block("<|calls|>", "<|id|>{{ c.id }}<|name|>{{ f.name }}<|with|>" + ARGUMENTS, "", ""),
    "an opening for each": "[CALL]" + AS_JSON + "[/CALL]",
    "only one": ONLY_ONE + "<|call|>" + AS_JSON,
    "keys and values": in_a_block(
        "<x:all>\n", "<x:one>{{ f.name }}\n" + KEYS_AND_VALUES + "</x:one>", "\n", "</x:all>"
    ),
    "attributes and python": '<use><f id="{{ f.name }}">' + each_argument('<a id="{{ key }}">{{ value }}</a>') + "</f>",
    "keywords": in_a_block("<calls>", "{{ f.name }}(" + KEYWORDS + ")", "\n", "</calls>"),
}
UNUSUAL = {
    "no tag": "Action: " + AS_JSON,
    "the name twice": "<call>{{ f.name }}" + AS_JSON,
    "escaped values": "<call>{{ f.name }}" + each_argument('<a id="{{ key }}">{{ value | e }}</a>') + "</call>",
    "tags named by keys": "<call>{{ f.name }}" + each_argument("<{{ key }}>" + AS_TEXT + "</{{ key }}>") + "</call>",
    "refused": "{{ raise_exception('no calls') }}",
}


@pytest.fixture(scope="module")
def tokenizer():
    return PreTrainedTokenizerFast(tokenizer_object=TOKENIZER)


@pytest.mark.parametrize("shape", USUAL)
def test_the_calls_that_a_template_writes_are_allowed_and_read_back(tokenizer, shape):
    chat_template = ChatTemplate(tokenizer, PLAIN, ending_turns(USUAL[shape], turn="{{ m.content }}", tools=""))
    tool_format = derive_tool_format(chat_template, None, [EOS])
    calls = MADE_CALLS[1:2] if shape == "only one" else MADE_CALLS
    tool_calls = [{"id": "a1", "function": {"name": name, "arguments": arguments}} for name, arguments in calls]
    turn = {"role": "assistant", "content": "", "tool_calls": tool_calls}
    text = chat_template.render(Conversation([turn], end="after_message")).removesuffix(EOS)

    parser = ToolParser(tool_format, FUNCTIONS, required=False, parallel=True, has_constraint=False)
    grammar, _ = compile_reply_grammar(COMPILER, parser, None, None)
    assert allows(grammar, text)
    assert not allows(grammar, text.replace("days", "weeks"))
    content, deltas = ToolCallReader(parser).feed(text, is_last=True)
    assert (content, [(call.name, json.loads(call.arguments)) for call in join_tool_calls(deltas)]) == ("", calls)


@pytest.mark.parametrize("shape", UNUSUAL)
def test_nothing_is_derived_that_would_misread_a_call(tokenizer, shape):
    assert derive_tool_format(ChatTemplate(tokenizer, PLAIN, ending_turns(UNUSUAL[shape])), None, [EOS]) is None


def test_nothing_is_derived_if_no_token_ends_the_calls(tokenizer):
    assert derive_tool_format(ChatTemplate(tokenizer, PLAIN, template(USUAL["a list"])), None, [EOS]) is None


def test_a_new_model_thinks_and_calls_in_its_own_way(tmp_path):
    turn = "{{ m.role }}:<x:muse>{{ m.reasoning_content }}</x:muse>{{ m.content }}"
    source = ending_turns(USUAL["keys and values"], turn=turn, tools="Use <x:all>.{{ tools | tojson }}")
    service = load_chat_model(tmp_path, source, added=("<x:muse>", "</x:muse>", "<x:all>", "</x:value>", "</think>"))
    written = "<x:muse>Hm.</x:muse>I use <x:all> tags.<x:all>\n<x:one>time\n</x:one></x:all>"
    assert chat_reply(service, written, tools=TOOLS) == ("Hm.", "I use <x:all> tags.", CALLS[1:], "tool_calls")
