"""The forms in which models are trained to call tools. To add one, add an entry to `TOOL_FORMATS`."""

from __future__ import annotations

import json
import re
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any, Literal, NamedTuple

import regex

from utilities.text.grammar.json_schema.json_rules import WHITE_SPACE
from utilities.text.tools.xml_arguments import write_xml_arguments

MAX_NAME_LENGTH = 128
NAME_PATTERN = rf"[\w.:-]{{1,{MAX_NAME_LENGTH}}}"
NAME = "NAME"  # stands for the function's name in a header
QUOTED_NAME = '"NAME"'
IDENTIFIER = "IDENTIFIER"  # stands for an id that the model gives its call. Clients get one of ours.
IDENTIFIER_PATTERN = "[A-Za-z0-9_-]{1,64}"
SPACE = ""  # the piece of a format's text that stands for any white space, or none
PIECE = re.compile(r'(\[[A-Z_]+]|"[a-z]+"|"NAME"|NAME|IDENTIFIER)|\s*([{}\[\],:])\s*|^\s+|\s+$')
JSON_HEADER = '{"name": "NAME", "arguments": '
# Prompts describe this opening, so a model may also speak of it. It opens a call only if one seems to follow.
MENTIONED_OPENING = "<tool_call>"
CALL_AHEAD = r"[ \t\r]*([\n{\[]|<function)"


def split_pieces(text: str) -> list[str]:
    """Split a format's text into literals and placeholders, with `SPACE` at its blank ends and around JSON's marks."""
    pieces: list[str] = []
    position = 0
    for match in PIECE.finditer(text):
        whole, mark = match.groups()
        pieces += filter(None, [text[position : match.start()]])
        pieces += [whole] if whole else [SPACE, mark, SPACE] if mark else [SPACE]
        position = match.end()
    pieces += filter(None, [text[position:]])
    return [piece for piece, previous in zip(pieces, [None, *pieces], strict=False) if piece or previous != SPACE]


def _pattern(alternatives: Iterable[Sequence[str]]) -> str:
    """Return a regular expression for any of these runs of pieces."""
    placeholders = {SPACE: f"(?:{WHITE_SPACE})?", IDENTIFIER: IDENTIFIER_PATTERN}
    runs = ("".join(placeholders.get(piece) or re.escape(piece) for piece in pieces) for pieces in alternatives)
    return f"(?:{'|'.join(runs)})"


class Header(NamedTuple):
    """The pieces of a format's headers. Any beginning goes with any ending."""

    beginnings: list[tuple[str, ...]]
    is_name_quoted: bool
    endings: list[tuple[str, ...]]


@dataclass(frozen=True, kw_only=True)
class ToolFormat:
    """How a model writes its calls: `opening start call separator call ... end`.

    A call is `header arguments footer`. Of alternatives, the model may write any, and we write the first.
    """

    parser_names: tuple[str, ...]  # the values of option.tool_call_parser that select it, which are vLLM's
    signature: tuple[str, ...]  # regular expressions that all match in a chat template of this format
    openings: tuple[str, ...]
    first_openings: tuple[str, ...] = ()  # those that count only at the start of the answer, being ordinary text
    opening_is_optional: bool = False  # whether a call that is the whole reply may leave it out
    starts: tuple[str, ...] = ("",)
    headers: tuple[str, ...] = (JSON_HEADER,)
    syntax: Literal["json", "xml"] = "json"  # of the arguments
    footers: tuple[str, ...] = ("}",)
    separator: str | None = None  # None if a turn holds only one call
    end: str = ""
    id_length: int | None = None  # the exact length that its template demands of a past call's id

    # For a template that knows no tools: how we give the model each result, as the user, and what we say after them.
    result: str = "<tool_response>\n{}\n</tool_response>"
    after_results: str = ""

    @property
    def markers(self) -> tuple[str, ...]:
        """All of its fixed text, in which special tokens must reach the reader."""
        return (*self.openings, *self.starts, *self.headers, *self.footers, self.separator or "", self.end)

    @property
    def opens_each_call(self) -> bool:
        """Whether every call of a turn has its own opening, so that text can stand between them."""
        return self.separator is not None and self.separator.strip() in self.openings

    @cached_property
    def header(self) -> Header:
        name = QUOTED_NAME if QUOTED_NAME in self.headers[0] else NAME
        headers = [tuple(split_pieces(header)) for header in self.headers]
        beginnings = dict.fromkeys(pieces[: pieces.index(name)] for pieces in headers)
        endings = dict.fromkeys(pieces[pieces.index(name) + 1 :] for pieces in headers)
        return Header(list(beginnings), name == QUOTED_NAME, list(endings))

    @cached_property
    def header_pattern(self) -> regex.Pattern[str]:
        """Matches any call's header. Its one group holds the function's name, for `name_in`."""
        beginnings, is_name_quoted, endings = self.header
        # Python's \w lacks some letters that pydantic's has. An escape takes up to 12 characters.
        name = rf'([^\s"<>\[\]]{{1,{12 * MAX_NAME_LENGTH}}})'
        return regex.compile(_pattern(beginnings) + (f'"{name}"' if is_name_quoted else name) + _pattern(endings))

    @cached_property
    def footer_pattern(self) -> re.Pattern[str]:
        return re.compile(_pattern(map(split_pieces, self.footers)))

    @staticmethod
    def name_in(header: regex.Match[str]) -> str:
        """Return the name of the function in a header, without any escapes."""
        with suppress(ValueError):
            return str(json.loads(f'"{header[1]}"'))
        return header[1]

    @property
    def example(self) -> str:
        """A call with placeholders, for the instructions."""
        arguments = "<a JSON object>" if self.syntax == "json" else write_xml_arguments({"<a name>": "<its value>"})
        return self._wrap([self._write_call("<its name>", arguments)]).replace('"<its name>"', "<its name>")

    def write(self, calls: Sequence[Mapping[str, Any]]) -> str:
        """Return calls, each with a `name` and `arguments`, as the model would have written them."""
        return self._wrap([self._write_call(call["name"], self._write_arguments(call["arguments"])) for call in calls])

    def _write_arguments(self, arguments: Any) -> str:
        if self.syntax == "xml" and isinstance(arguments, Mapping):
            return write_xml_arguments(arguments)
        return json.dumps(arguments, ensure_ascii=False)

    def _write_call(self, name: str, arguments: str) -> str:
        return self.headers[0].replace(NAME, name) + arguments + self.footers[0]

    def _wrap(self, calls: Sequence[str]) -> str:
        return self.openings[0] + self.starts[0] + (self.separator or "\n").join(calls) + self.end


HERMES = ToolFormat(  # Qwen's too, and the one that we teach a model that has none
    parser_names=("hermes",),
    signature=(r"\btools\b", "<tool_call>", r'arguments\\?"'),
    openings=("<tool_call>",),
    starts=("\n",),
    footers=("}\n</tool_call>",),
    separator="\n<tool_call>\n",
)
# The first whose signature is found wins.
TOOL_FORMATS = (
    ToolFormat(
        parser_names=("qwen3_coder", "qwen3_xml"),
        signature=("<tool_call>", "<function=", "<parameter="),
        openings=("<tool_call>",),
        starts=("\n",),
        headers=("<function=NAME>\n",),
        syntax="xml",
        footers=("</function>\n</tool_call>",),
        separator="\n<tool_call>\n",
    ),
    HERMES,
    ToolFormat(
        parser_names=("llama3_json", "llama4_json"),
        signature=(r"\btools\b", '"parameters": ', "ipython"),
        openings=("<|python_tag|>",),
        opening_is_optional=True,
        headers=('{"name": "NAME", "parameters": ', '{"type": "function", "name": "NAME", "arguments": '),
    ),
    ToolFormat(  # since Mistral Small 3.2
        parser_names=("mistral",),
        signature=(r"\[TOOL_CALLS]", r"\[ARGS]"),
        openings=("[TOOL_CALLS]",),
        headers=("NAME[ARGS]", "NAME[CALL_ID]IDENTIFIER[ARGS]"),
        footers=("",),
        separator="[TOOL_CALLS]",
        id_length=9,
    ),
    ToolFormat(
        parser_names=("mistral",),
        signature=(r"\[TOOL_CALLS]",),
        openings=("[TOOL_CALLS]",),
        starts=("[",),
        footers=("}", ', "id": "IDENTIFIER"}'),
        separator=", ",
        end="]",
        id_length=9,
    ),
    ToolFormat(  # Granite 3. Granite 4 has Hermes' format.
        parser_names=("granite",),
        signature=(r"<\|tool_call\|>", r"<\|start_of_role\|>"),
        openings=("<|tool_call|>", "<tool_call>"),
        starts=("[",),
        separator=", ",
        end="]",
    ),
    ToolFormat(  # gpt-oss
        parser_names=("openai",),
        signature=(r"<\|channel\|>", r"functions\."),
        openings=("<|channel|>commentary to=functions.",),
        first_openings=(" to=functions.",),
        headers=(
            "NAME <|constrain|>json<|message|>",
            "NAME json<|message|>",
            "NAME<|message|>",
            "NAME<|channel|>commentary <|constrain|>json<|message|>",
            "NAME<|channel|>commentary json<|message|>",
        ),
        footers=("",),
    ),
    ToolFormat(  # Its template knows no tools, and is recognised by its default system message.
        parser_names=("smollm2",),
        signature=(r"SmolLM, trained by Hugging Face<\|im_end\|>",),
        openings=("<tool_call>",),
        starts=("[",),
        separator=", ",
        end="]</tool_call>",
        # It was trained on calls alone. Unless it is asked to answer, it calls again or invents a result.
        result="Result: {}",
        after_results="\n\nNow answer my question in a plain sentence.",
    ),
)


@lru_cache(maxsize=16)
def find_tool_format(template: str, parser_name: str | None) -> tuple[ToolFormat, bool]:
    """Return the format for a chat template, and whether the template itself describes the tools to the model.

    `parser_name` overrides what the template shows. A template whose format we lack is treated as knowing no tools.
    """
    named = [candidate for candidate in TOOL_FORMATS if parser_name in candidate.parser_names]
    takes_tools = re.search(r"\b(available_)?tools\b", template) is not None
    for candidate in named or TOOL_FORMATS:
        if all(re.search(pattern, template) for pattern in candidate.signature):
            return candidate, takes_tools
    return (named[-1], takes_tools) if named else (HERMES, False)
