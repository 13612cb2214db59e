"""Tool calls: how a model is told of its tools, how its calls are enforced, and how they are read back."""

from __future__ import annotations

import json
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from pydantic import BaseModel, Field

from utilities.stopping_criteria import start_of_partial_match
from utilities.text.grammar import ANY_OBJECT, Grammar, GrammarCompiler, json_rule
from utilities.types import FinishReason

MAX_NAME_LENGTH = 128
MAX_HEADER_LENGTH = 2 * MAX_NAME_LENGTH  # more than a name and the JSON around it
INSTRUCTIONS = """You can call these functions:
<tools>
{tools}
</tools>
To call one, write:
<tool_call>
{{"name": <its name>, "arguments": <a JSON object>}}
</tool_call>"""


class Function(BaseModel):
    """A function that the client offers to the model."""

    name: str = Field(pattern=rf"^[\w.:-]{{1,{MAX_NAME_LENGTH}}}$")
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None

    @property
    def arguments_rule(self) -> str:
        """The Lark rule for the arguments. Unless the schema says otherwise, only those that it lists are allowed."""
        schema = {**ANY_OBJECT, **(self.parameters or {"properties": {}})}
        closed = {"additionalProperties": False} if "properties" in schema else {}
        return json_rule(closed | schema, lenient=not self.strict)


class Tool(BaseModel):
    type: Literal["function"] = "function"
    function: Function

    def for_template(self) -> dict[str, Any]:
        """Return the tool with every key filled in. Hermes' templates need those that OpenAI lets a client omit."""
        function = self.function.model_dump(exclude_none=True)
        function.setdefault("description", "")
        function.setdefault("parameters", {**ANY_OBJECT, "properties": {}})
        return {"type": self.type, "function": function}


class ToolCall(NamedTuple):
    name: str
    arguments: str  # JSON, or as much of it as there is


class ToolCallDelta(NamedTuple):
    """The start of a call, or more of its arguments."""

    call_index: int
    name: str | None  # set only in a call's first delta
    arguments: str


def join_tool_calls(deltas: Iterable[ToolCallDelta]) -> list[ToolCall]:
    names: list[str] = []
    arguments: list[list[str]] = []
    for delta in deltas:
        if delta.name is not None:
            names.append(delta.name)
            arguments.append([])
        arguments[delta.call_index].append(delta.arguments)
    return [ToolCall(name, "".join(parts)) for name, parts in zip(names, arguments, strict=True)]


@dataclass(frozen=True)
class ToolFormat:
    """How a model writes a call: as one line of JSON, which stands between two markers or is the whole reply."""

    arguments_key: str
    opening: str = ""
    closing: str = ""

    def header_parts(self, name: str) -> list[str]:
        """Return the text of a call up to its arguments, split where a JSON lexer would split it."""
        return ["{", '"name"', ": ", f'"{name}"', ", ", f'"{self.arguments_key}"', ": "]

    def header_rule(self, name: str) -> str:
        """Return the header as Lark terms.

        They are split as JSON is, because llguidance's lexer takes the longest match, and a reply that follows a JSON
        schema may begin the same way as a call.
        """
        return " ".join(json.dumps(part) for part in self.header_parts(name))

    def header_pattern(self) -> re.Pattern[str]:
        """Return a regular expression that matches any call's header, and captures the function's name."""
        header = re.escape("".join(self.header_parts("NAME")))
        return re.compile(header.replace("NAME", f'([^"]{{1,{MAX_NAME_LENGTH}}})'))


TAGGED = ToolFormat("arguments", "<tool_call>", "</tool_call>")  # Qwen's and Hermes', and what INSTRUCTIONS teach
BARE = ToolFormat("parameters")  # Llama 3.1's and later


def detect_tool_format(template: str) -> ToolFormat | None:
    """Return the format in which a chat template writes calls, or None if it has none that we can read."""
    if "tools" not in template:
        return None
    if TAGGED.opening in template and re.search(r'arguments\\?"', template):
        return TAGGED
    if '"parameters": ' in template and "ipython" in template:
        return BARE
    return None


def inline_tools(messages: Sequence[Mapping[str, Any]], tools: Sequence[Any]) -> list[dict[str, Any]]:
    """Rewrite the tools, past calls and their results as ordinary text, for a template that knows no tools."""
    inlined: list[dict[str, Any]] = []
    follows_tool_result = False
    for message in messages:
        role, content = message["role"], message["content"]
        for call in message.get("tool_calls", ()):
            content += f"\n{TAGGED.opening}\n{json.dumps(call['function'], ensure_ascii=False)}\n{TAGGED.closing}"
        if role == "tool":
            role = "user"
            content = f"<tool_response>\n{content}\n</tool_response>"
        if role == "user" and follows_tool_result:  # some templates refuse two user turns in a row
            inlined[-1]["content"] += f"\n{content}"
        else:
            if not message["content"]:
                content = content.lstrip()
            other_keys = {key: value for key, value in message.items() if key != "tool_calls"}
            inlined.append({**other_keys, "role": role, "content": content})
        follows_tool_result = message["role"] == "tool"
    if tools:  # they go into the first message, whatever its role, because some templates refuse a system message
        tool_list = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
        inlined[0]["content"] = f"{INSTRUCTIONS.format(tools=tool_list)}\n\n{inlined[0]['content']}"
    return inlined


@dataclass(frozen=True)
class ToolParser:
    """The calls that one request allows. It compiles their grammar, and a `ToolCallReader` reads each sequence."""

    tool_format: ToolFormat
    functions: Sequence[Function]
    required: bool  # whether the reply must be a call
    parallel: bool  # whether it may hold several
    reply_rule: str | None  # the Lark rule for a reply with no call, or None for free text

    @property
    def allows_free_text(self) -> bool:
        return not self.required and self.reply_rule is None

    @property
    def call_may_follow_text(self) -> bool:
        return bool(self.tool_format.opening) and self.reply_rule is None

    def compile_grammar(self, compiler: GrammarCompiler) -> Grammar:
        """Return the grammar that lets the model write only well-formed calls, or a reply where one is allowed."""
        source = "\n".join(f"{name}: {rule}" for name, rule in self._lark_rules(compiler).items())
        field = "tools or response_format" if self.reply_rule else "tools"
        return compiler.compile(source, field, markers=(self.tool_format.opening, self.tool_format.closing))

    def _lark_rules(self, compiler: GrammarCompiler) -> dict[str, str]:
        alternatives = [
            f'{self.tool_format.header_rule(function.name)} arguments_{number} "}}"'
            for number, function in enumerate(self.functions)
        ]
        rules = {"call": " | ".join(alternatives)}
        for number, function in enumerate(self.functions):
            rules[f"arguments_{number}"] = function.arguments_rule

        if self.tool_format.opening:
            rules |= self._tagged_rules(compiler)
            calls = f"{compiler.literal(self.tool_format.opening)} opened"
        else:
            rules["reply"] = r"/[^{](.|\n)*/"
            calls = "call"
        if self.reply_rule:
            rules["reply"] = self.reply_rule

        if self.required:
            rules["start"] = calls
        elif self.call_may_follow_text:
            rules["start"] = "reply"  # which may go on into calls
        else:
            rules["start"] = f"{calls} | reply"
        return rules

    def _tagged_rules(self, compiler: GrammarCompiler) -> dict[str, str]:
        """Return the rules `opened`, for all that follows the first marker, and `reply`, for text that may open."""
        opening = compiler.literal(self.tool_format.opening)
        closing = compiler.literal(self.tool_format.closing)
        # The model may spell the opening marker out, or write it as one token if the tokenizer has one for it.
        opening_is_a_token = opening.startswith("<[")
        text_then_opening = f"(spelled | TEXT {opening})" if opening_is_a_token else "spelled"
        reply = f"(TEXT | {text_then_opening} opened)"
        if added_tokens := compiler.ordinary_added_tokens(excluding=self.tool_format.opening):
            any_added_token = " | ".join(f"<[{token_id}]>" for token_id in added_tokens)
            reply = f"(TEXT ({any_added_token}))* {reply}"
        return {
            "body": rf'"\n" call "\n" {closing}',
            "opened": rf'body ("\n" {opening} body)*' if self.parallel else "body",
            "TEXT": r"/(.|\n)*/",
            "spelled[lazy]": f"TEXT {json.dumps(self.tool_format.opening)}",
            "reply": reply,
        }


class ToolCallReader:
    """Splits one sequence's text into content and tool calls as it arrives.

    It returns only what is certain, so nothing is ever taken back, and the result does not depend on where the text is
    cut. Content comes first. From the opening marker on, the text is read line by line, one call to a line.
    """

    def __init__(self, tool_parser: ToolParser) -> None:
        tool_format = tool_parser.tool_format
        self._has_markers = bool(tool_format.opening)
        self._opening = tool_format.opening or "{"
        self._call_may_follow_text = tool_parser.call_may_follow_text
        self._header = tool_format.header_pattern()
        self._held = ""  # text that cannot be returned until more has come
        self._has_content = False
        self._is_opened = False
        self._is_in_arguments = False
        self._call_count = 0
        self._text_before_first_call: list[str] = []  # from the opening on

    def feed(self, text: str, finish_reason: FinishReason | None) -> tuple[str, list[ToolCallDelta]]:
        """Take the next piece of text, and return the content and the parts of calls that it makes certain."""
        content = ""
        if not self._is_opened:
            content, text = self._read_content(text, is_last=finish_reason is not None)
            if not self._is_opened:
                return content, []

        deltas = self._read_calls(text, is_cut_short=finish_reason not in (None, "eos_token"))
        if not (self._has_markers or self._call_count):
            # With no markers, JSON that never turns out to be a call is the reply itself.
            self._text_before_first_call.append(text)
            if finish_reason:
                content = "".join(self._text_before_first_call)
        return content, deltas

    def _read_content(self, text: str, is_last: bool) -> tuple[str, str]:
        """Return the new content, and the text from the opening marker on if that has come."""
        text = self._held + text
        start = text.find(self._opening)
        opens_the_reply = start == 0 and not self._has_content
        if opens_the_reply or (start >= 0 and self._call_may_follow_text):
            self._is_opened = True
            self._held = ""
            return text[:start].rstrip(), text[start:]
        if is_last:
            return text, ""
        # Hold back what may be the start of the marker, and the white space that would be dropped before it.
        content = text[: start_of_partial_match(text, self._opening)].rstrip()
        self._held = text[len(content) :]
        if content:
            self._has_content = True
        return content, ""

    def _read_calls(self, text: str, is_cut_short: bool) -> list[ToolCallDelta]:
        *ended_lines, open_line = text.split("\n")
        deltas = []
        for line in ended_lines:
            deltas.append(self._read_line(line, is_cut_short=False))
            self._held = ""
            self._is_in_arguments = False
        deltas.append(self._read_line(open_line, is_cut_short))
        return [delta for delta in deltas if delta is not None]

    def _read_line(self, text: str, is_cut_short: bool) -> ToolCallDelta | None:
        """Take more of the current line, and return what it adds to that line's call, if anything."""
        text = self._held + text
        name = None
        if not self._is_in_arguments:
            header = self._header.match(text)
            if header is None:
                self._held = text[:MAX_HEADER_LENGTH]  # a longer line can never match, so the rest is not needed
                return None
            name = header[1]
            text = text[header.end() :]
            self._is_in_arguments = True
            self._call_count += 1
        # The line's last character is the brace that closes the call, unless the call was cut short.
        arguments = text if is_cut_short else text[:-1]
        self._held = text[len(arguments) :]
        if name is None and not arguments:
            return None
        return ToolCallDelta(self._call_count - 1, name, arguments)
