"""Tool calls: how a model is told of its tools, how its calls are enforced, and how they are read back."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from pydantic import BaseModel, Field

from utilities.stopping_criteria import start_of_partial_match
from utilities.text.grammar import ANY_OBJECT, Grammars, json_rule
from utilities.types import FinishReason

INSTRUCTIONS = """You can call these functions:
<tools>
{tools}
</tools>
To call one, write:
<tool_call>
{{"name": <its name>, "arguments": <a JSON object>}}
</tool_call>"""


class Function(BaseModel):
    name: str = Field(pattern=r"^[\w.:-]{1,128}$")
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None

    @property
    def rule(self) -> str:
        """Unless its schema says otherwise, a function takes only the arguments that it lists."""
        schema = {**ANY_OBJECT, **(self.parameters or {"properties": {}})}
        closed = {"additionalProperties": False} if "properties" in schema else {}
        return json_rule(closed | schema, lenient=not self.strict)


class Tool(BaseModel):
    type: Literal["function"] = "function"
    function: Function

    def for_template(self) -> dict[str, Any]:
        """Hermes' templates need the keys that OpenAI lets a client leave out."""
        function = self.function.model_dump(exclude_none=True)
        function.setdefault("description", "")
        function.setdefault("parameters", {**ANY_OBJECT, "properties": {}})
        return {"type": self.type, "function": function}


class ToolCall(NamedTuple):
    name: str
    arguments: str  # JSON, or as much of it as there is


@dataclass(frozen=True)
class ToolFormat:
    """A call is one line of JSON. Either it stands between two markers, or it is the whole reply."""

    arguments_key: str
    opening: str = ""
    closing: str = ""

    def header(self, name: str) -> list[str]:
        return ["{", '"name"', ": ", f'"{name}"', ", ", f'"{self.arguments_key}"', ": "]

    def header_terms(self, name: str) -> str:
        """Cut as JSON is, since llguidance's lexer takes the longest match, and a reply in JSON may begin alike."""
        return " ".join(map(json.dumps, self.header(name)))


TAGGED = ToolFormat("arguments", "<tool_call>", "</tool_call>")  # Qwen's and Hermes', and what we teach the others
BARE = ToolFormat("parameters")  # Llama 3.1's and later


def detect_tool_format(template: str) -> ToolFormat | None:
    """None for a template that knows no tools, or that writes calls in a way that we cannot read."""
    if "tools" not in template:
        return None
    if TAGGED.opening in template and re.search(r'arguments\\?"', template):
        return TAGGED
    return BARE if '"parameters": ' in template and "ipython" in template else None


def in_plain_messages(messages: Sequence[Mapping[str, Any]], tools: Sequence[Any]) -> list[dict[str, Any]]:
    """The tools, the calls and their results as ordinary text, in turns that any template accepts."""
    plain: list[dict[str, Any]] = []
    for previous, message in zip([None, *messages], messages, strict=False):
        role, content = message["role"], message["content"]
        for call in message.get("tool_calls", ()):
            content += f"\n{TAGGED.opening}\n{json.dumps(call['function'], ensure_ascii=False)}\n{TAGGED.closing}"
        if role == "tool":
            role, content = "user", f"<tool_response>\n{content}\n</tool_response>"
        if role == "user" and previous and previous["role"] == "tool":
            plain[-1]["content"] += f"\n{content}"
        else:
            plain.append({**message, "role": role, "content": content if message["content"] else content.lstrip()})
            plain[-1].pop("tool_calls", None)
    if tools:  # into the first message, whatever it is: some templates refuse a system message
        listed = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
        plain[0]["content"] = f"{INSTRUCTIONS.format(tools=listed)}\n\n{plain[0]['content']}"
    return plain


@dataclass(frozen=True)
class ToolParser:
    """What one request may or must call."""

    tool_format: ToolFormat
    functions: Sequence[Function]
    required: bool
    several: bool
    reply_rule: str | None  # what a reply with no call must look like, if not free text

    def lark(self, grammars: Grammars) -> str:
        tool_format, rules = self.tool_format, {}
        rules["call"] = " | ".join(
            f'{tool_format.header_terms(function.name)} arguments_{number} "}}"'
            for number, function in enumerate(self.functions)
        )
        rules |= {f"arguments_{number}": function.rule for number, function in enumerate(self.functions)}
        calls, reply = "call", r"/[^{](.|\n)*/"
        if tool_format.opening:
            opening = grammars.literal(tool_format.opening)
            rules["body"] = rf'"\n" call "\n" {grammars.literal(tool_format.closing)}'
            rules["opened"] = rf'body ("\n" {opening} body)*' if self.several else "body"
            # Any text, up to the marker: spelled out, or as the one token that it may be.
            rules |= {"TEXT": r"/(.|\n)*/", "spelled[lazy]": f"TEXT {json.dumps(tool_format.opening)}"}
            asides = " | ".join(f"<[{token}]>" for token in grammars.text_tokens(but=tool_format.opening))
            marker = f"(spelled | TEXT {opening})" if opening.startswith("<[") else "spelled"
            calls, reply = f"{opening} opened", f"(TEXT ({asides}))* " * bool(asides) + f"(TEXT | {marker} opened)"
        rules["reply"] = self.reply_rule or reply
        rules["start"] = calls if self.required else "reply" if self._anywhere else f"{calls} | reply"
        return "\n".join(f"{name}: {rule}" for name, rule in rules.items())

    def read(self, text: str, finish_reason: FinishReason | None) -> tuple[str, list[ToolCall]]:
        """The content and the calls that are certain so far. Both only ever grow as the text does."""
        opening, finished, complete = self.tool_format.opening or "{", bool(finish_reason), finish_reason == "eos_token"
        start = text.find(opening) if self._anywhere else 0 if text.startswith(opening) else -1
        if start < 0:
            return text if finished else text[: start_of_partial_match(text, opening)].rstrip(), []
        header = re.escape("".join(self.tool_format.header("NAME"))).replace("NAME", '([^"]+)')
        calls = [
            # A line's last character may be the brace that closes the call, unless the call was cut short.
            ToolCall(name, rest if finished and not (ended or complete) else rest[:-1])
            for name, rest, ended in re.findall(f"(?m)^{header}(.*)(\n?)", text[start:])
        ]
        if finished and not calls and not self.tool_format.opening:
            return text, []  # JSON that turned out to be the reply itself
        return text[:start].rstrip(), calls

    @property
    def _anywhere(self) -> bool:
        """Whether a call may follow some text."""
        return bool(self.tool_format.opening) and self.reply_rule is None
