"""`ToolFormat`: how a model writes its calls. The grammar, the reader and the prompt all derive from it."""

from __future__ import annotations

import json
import re
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import regex

from utilities.text.grammar.json_schema.json_rules import WHITE_SPACE
from utilities.text.tools.json_arguments import JSON
from utilities.text.tools.syntax import Syntax, to_json

MAX_NAME_LENGTH = 128
NAME_PATTERN = rf"[\w.:-]{{1,{MAX_NAME_LENGTH}}}"
NAME = "NAME"  # stands for the function's name in a header
QUOTED_NAME = '"NAME"'
IDENTIFIER = "IDENTIFIER"  # stands for an id that the model gives its call. Clients get one of ours.
IDENTIFIER_PATTERN = "[A-Za-z0-9_-]{1,64}"
SPACE = ""  # the piece of a format's text that stands for any white space, or none
PIECE = re.compile(r'(\[[A-Z_]+]|"[a-z]+"|"NAME"|NAME|IDENTIFIER)|\s*([{}\[\],]|(?<!\w):)\s*|^\s+|\s+$|\s*\n\s*')
# Python's \w lacks some letters that pydantic's has, and a name in JSON may have escapes.
NAME_CHARACTER = r"(?:[\w.:\\-]|[^\x00-\x7f])"
JSON_HEADER = '{"name": "NAME", "arguments": '
CALL_AHEAD = r"[ \t\r]*([\n{\[]|<function|<invoke)"  # what shows that an opening is more than mentioned


def split_pieces(text: str) -> list[str]:
    """Split a format's text into literals and placeholders, with `SPACE` at its blank ends and line breaks.

    There is also one on each side of JSON's marks.
    """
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

    parser_names: tuple[str, ...] = ()  # the values of option.tool_call_parser that select it, which are vLLM's
    signature: tuple[str, ...] = ()  # regular expressions that all match in a chat template of this format
    openings: tuple[str, ...]
    first_openings: tuple[str, ...] = ()  # those that count only at the start of the answer, being ordinary text
    opening_is_optional: bool = False  # whether a call that is the whole reply may leave it out
    may_be_mentioned: bool = False  # whether prompts describe the last opening, so that a model may also speak of it
    starts: tuple[str, ...] = ("",)
    headers: tuple[str, ...] = (JSON_HEADER,)
    syntax: Syntax = JSON  # of the arguments
    footers: tuple[str, ...] = ("}",)
    separator: str | None = None  # None if a turn holds only one call
    end: str = ""
    has_text_after_end: bool = False  # whether the model goes on after its calls
    id_length: int | None = None  # the exact length that its template demands of a past call's id
    id_form: str | None = None  # that of a past call's id, for a template that writes it in place of the name

    # For a template that knows no tools: how we give the model each result, as the user, and what we say after them.
    result: str = "<tool_response>\n{}\n</tool_response>"
    after_results: str = ""

    @property
    def markers(self) -> tuple[str, ...]:
        """All of its fixed text, in which special tokens must reach the reader."""
        call = (*self.headers, *self.syntax.markers, *self.footers)
        return (*self.openings, *self.starts, *call, self.separator or "", self.end)

    @property
    def mentioned_opening(self) -> str | None:
        """The opening that is text unless a call seems to follow it, if there is one."""
        return self.openings[-1] if self.may_be_mentioned else None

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
        name = f"({NAME_CHARACTER}{{1,{12 * MAX_NAME_LENGTH}}})"  # an escape takes up to 12 characters
        if is_name_quoted:
            name = f'"{name}"'
        elif not any(map(any, endings)):  # then only the next character shows that the name has ended
            name += f"(?!{NAME_CHARACTER})(?=(?s:.))"
        return regex.compile(_pattern(beginnings) + name + _pattern(endings))

    @cached_property
    def last_footer_pattern(self) -> re.Pattern[str]:
        """Matches all that follows the arguments, if no other call comes before the next opening."""
        return re.compile(_pattern(split_pieces(footer + self.end) for footer in self.footers))

    @staticmethod
    def name_in(header: regex.Match[str]) -> str:
        """Return the name of the function in a header, without any escapes."""
        with suppress(ValueError):
            return str(json.loads(f'"{header[1]}"'))
        return header[1]

    @property
    def example(self) -> str:
        """A call with placeholders, for the instructions."""
        arguments = "<a JSON object>" if self.syntax is JSON else self.syntax.write({"<a name>": "<its value>"})
        return self._wrap([self._write_call("<its name>", arguments)]).replace(': "<its name>"', ": <its name>")

    def write(self, calls: Sequence[Mapping[str, Any]]) -> str:
        """Return calls, each with a `name` and `arguments`, as the model would have written them."""
        written = [(call["name"], self._write_arguments(call["arguments"])) for call in calls]
        return self._wrap([self._write_call(*call, number) for number, call in enumerate(written)])

    def _write_arguments(self, arguments: Any) -> str:
        return self.syntax.write(arguments) if isinstance(arguments, Mapping) else to_json(arguments)

    def _write_call(self, name: str, arguments: str, number: int = 0) -> str:
        header, footer = (text.replace(IDENTIFIER, str(number)) for text in (self.headers[0], self.footers[0]))
        return header.replace(NAME, name) + arguments + footer

    def _wrap(self, calls: Sequence[str]) -> str:
        separator = "\n" if self.separator is None else self.separator
        return self.openings[0] + self.starts[0] + separator.join(calls) + self.end
