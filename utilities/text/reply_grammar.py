"""Build the grammar of a chat reply: a thought, which is free, and then tool calls or the answer.

llguidance's lexer takes the longest match and never goes back. So a lexeme of free text must not match what another
would begin with, and text that runs up to a marker is a lazy lexeme. With Qwen3's tokens and one function, the rules
come to about this:

    start: (<think> (THOUGHT <tool_call>)* THOUGHT </think> "\\n\\n")? (TEXT | TEXT <tool_call> calls)
    calls: "\\n" call ("\\n" <tool_call> "\\n" call)*
    call:  '{"name": "weather", "arguments": ' %json {...} "}\\n" </tool_call>
"""

from __future__ import annotations

import json
import re
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

from utilities.errors import RequestError
from utilities.preparation import check_interrupted
from utilities.text.grammar import (
    Constraint,
    CostlyGrammarError,
    Grammar,
    GrammarCompiler,
    check_grammar_length,
    json_rule,
)
from utilities.text.reasoning import Reasoning
from utilities.text.tool_calls import Function, ToolParser
from utilities.text.tool_formats import NAME, ToolFormat
from utilities.text.xml_arguments import XML_RULES, xml_arguments_rule

ANY_TEXT = r"/(.|\n)*/"
WHITE_SPACE = r"/\s*/"
JSON_LEXEME = re.compile(r'"[^"]*"|[:,] |.')
MAX_FITTING_SECONDS = 10  # for finding out which of a request's functions cannot be enforced


def compile_reply_grammar(
    compiler: GrammarCompiler, tools: ToolParser | None, constraint: Constraint | None, reasoning: Reasoning | None
) -> tuple[Grammar | None, ToolParser | None]:
    """Return the reply's grammar, or None if it is all free text, and the tools as that grammar has them.

    A function that is not strict is never refused. If its schema cannot be enforced, it takes any arguments.
    """
    if tools is None:
        return (ReplyRules(compiler, None, constraint, reasoning).compile() if constraint else None), None
    with _unless_unenforceable():
        return ReplyRules(compiler, tools, constraint, reasoning).compile(), tools
    with _unless_unenforceable():  # the schemas may be too large together
        fitted = _fit_each_function(tools, compiler)
        return ReplyRules(compiler, fitted, constraint, reasoning).compile(), fitted
    functions = {name: _unless_strict(function, tools.tool_format) for name, function in tools.functions.items()}
    relaxed = replace(tools, functions=functions)
    return ReplyRules(compiler, relaxed, constraint, reasoning).compile(), relaxed


@contextmanager
def _unless_unenforceable() -> Iterator[None]:
    """Go on after the block if it refuses a grammar. Other errors, such as that of a busy server, are raised."""
    try:
        yield
    except RequestError as error:
        if error.status != 400:
            raise


def _fit_each_function(tools: ToolParser, compiler: GrammarCompiler) -> ToolParser:
    """Try each function alone, and relax those that cannot be enforced. Raise if that proves costly."""
    give_up_time = time.monotonic() + MAX_FITTING_SECONDS
    functions = dict(tools.functions)
    for name, function in tools.functions.items():
        check_interrupted()
        if time.monotonic() > give_up_time:
            raise CostlyGrammarError("tools: trying each function takes too long")
        try:
            ReplyRules(compiler, replace(tools, functions={name: function}, required=True), None, None).compile()
        except RequestError as error:
            if isinstance(error, CostlyGrammarError) or error.status != 400:
                raise
            functions[name] = _unless_strict(function, tools.tool_format)
    return replace(tools, functions=functions)


def _unless_strict(function: Function, tool_format: ToolFormat) -> Function:
    """Return the function with a schema that allows any arguments, unless it is strict."""
    if function.strict:
        return function
    # An open XML schema is not enforced, and its types still tell the reader what is a string.
    is_xml = tool_format.syntax == "xml"
    schema = function.arguments_schema | {"additionalProperties": True} if is_xml else {"type": "object"}
    return function.model_copy(update={"parameters": schema})


class ReplyRules:
    """The Lark rules for one request's replies."""

    def __init__(
        self,
        compiler: GrammarCompiler,
        tools: ToolParser | None,
        constraint: Constraint | None,
        reasoning: Reasoning | None,
    ) -> None:
        self._compiler = compiler
        self._tools = tools
        self._constraint = constraint
        self._reasoning = reasoning
        self._channel_markers = reasoning.format.channel_markers if reasoning else ()
        self._tool_markers = tools.tool_format.markers if tools else ()
        self._rules: dict[str, str] = {}

    def compile(self) -> Grammar:
        self._rules["start"] = f"{self._thought()} ({self._answer()})"
        source = "\n".join(f"{name}: {rule}" for name, rule in self._rules.items())
        fields = ["tools"] if self._tools else []
        if self._constraint:
            fields.append(self._constraint.field)
        return self._compiler.compile(source, " or ".join(fields), self._tool_markers)

    def _thought(self) -> str:
        """Return the terms for the thought, in which even a drafted call is only text."""
        if self._reasoning is None:
            return ""
        thought_format = self._reasoning.format
        self._rules["THOUGHT"] = ANY_TEXT
        tokens = self._compiler.text_tokens | self._compiler.tokens_in(self._tool_markers)
        tokens -= self._compiler.tokens_in([thought_format.closing])
        text = self._text_with("THOUGHT", _one_of_tokens(tokens))
        rest = f"{text} {self._text_until('THOUGHT', thought_format.closing)} {self._literal(thought_format.gap)}"
        if self._reasoning.is_open:
            return rest
        opening = self._literal(thought_format.opening)
        if self._tools and self._tools.allows_free_text:  # then the reader also accepts white space before it
            self._rules["SPELLED_THOUGHT"] = f"{WHITE_SPACE} {json.dumps(thought_format.opening)}"
            opening = f"(SPELLED_THOUGHT | {WHITE_SPACE} {opening})" if self._has_tokens(opening) else "SPELLED_THOUGHT"
        return f"({opening} {rest})?"

    def _answer(self) -> str:
        tools = self._tools
        alternatives = []
        if tools:
            self._add_calls(tools)
            if tools.tool_format.opening_is_optional:
                alternatives.append("calls")
            if tools.allows_free_text:
                alternatives.append(self._text_and_then_calls(tools.tool_format))
            else:
                alternatives.append(f"{self._one_of(tools.tool_format.openings)} calls")
            if tools.tool_format.first_openings:
                alternatives.append(f"{self._one_of(tools.tool_format.first_openings)} calls")
        if self._constraint and not (tools and tools.required):
            self._rules["constrained"] = self._constraint.rule
            alternatives.append(
                f"{self._one_of(self._channel_markers)}? constrained" if self._channel_markers else "constrained"
            )
        return " | ".join(alternatives)

    def _text_and_then_calls(self, tool_format: ToolFormat) -> str:
        """Return the terms for free text, which may go on into calls."""
        tokens = self._compiler.text_tokens - self._compiler.tokens_in(tool_format.openings)
        other_beginnings = [opening.lstrip() for opening in tool_format.first_openings]
        if tool_format.opening_is_optional:
            other_beginnings.append(tool_format.headers[0][0])
        if self._reasoning:
            other_beginnings.append(self._reasoning.format.opening)
            tokens -= self._compiler.tokens_in([self._reasoning.format.opening])
        exclusions = [f"~({WHITE_SPACE} {json.dumps(text)} {ANY_TEXT})" for text in other_beginnings]
        self._rules["TEXT"] = " & ".join([ANY_TEXT, *exclusions])

        markers = [terms for terms in map(self._literal, self._channel_markers) if self._has_tokens(terms)]
        text = self._text_with("TEXT", [*_one_of_tokens(tokens), *markers])
        opened = " | ".join(self._text_until("TEXT", opening) for opening in tool_format.openings)
        return f"{text} (TEXT | ({opened}) calls)"

    def _add_calls(self, tools: ToolParser) -> None:
        """Add the rule `calls`, for all that follows the opening marker."""
        tool_format = tools.tool_format
        calls = []
        length = 0
        for number, function in enumerate(tools.functions.values()):
            schema, strict = function.arguments_schema, bool(function.strict)
            if tool_format.syntax == "xml":
                self._rules |= XML_RULES | {f"arguments_{number}": xml_arguments_rule(schema, strict)}
            else:
                self._rules[f"arguments_{number}"] = json_rule(schema, lenient=not strict)
            length += len(self._rules[f"arguments_{number}"])
            check_grammar_length(length, "tools")
            calls.append(f"{self._header(tool_format, function.name)} arguments_{number}")
        self._rules["call"] = f"({' | '.join(calls)}) {self._literal(tool_format.footer)}"
        more = f"({self._literal(tool_format.separator)} call)*" if tools.parallel and tool_format.separator else ""
        self._rules["calls"] = f"{self._one_of(tool_format.starts)} call {more} {self._literal(tool_format.end)}"

    def _header(self, tool_format: ToolFormat, name: str) -> str:
        headers = [header.replace(NAME, name) for header in tool_format.headers]
        if tool_format.opening_is_optional:  # JSON of the client's schema may begin the same way, so split it as JSON
            return " ".join(map(json.dumps, JSON_LEXEME.findall(headers[0])))
        return self._one_of(headers)

    def _text_with(self, text: str, separators: Sequence[str]) -> str:
        """Return the terms for any number of runs of text that each end in one of these separators."""
        return f"({text} ({' | '.join(separators)}))*" if separators else ""

    def _text_until(self, text: str, marker: str) -> str:
        """Return the terms for text up to a marker. The model may spell it out, or write it with its own tokens."""
        spelled = f"until_{len(self._rules)}"
        self._rules[f"{spelled}[lazy]"] = f"{text} {json.dumps(marker)}"
        terms = self._literal(marker)
        return f"({spelled} | {text} {terms})" if self._has_tokens(terms) else spelled

    def _literal(self, text: str) -> str:
        return self._compiler.literal(text)

    def _one_of(self, texts: Iterable[str]) -> str:
        alternatives = [self._literal(text) for text in texts if text]
        return f"({' | '.join(alternatives)})" if alternatives else ""

    @staticmethod
    def _has_tokens(terms: str) -> bool:
        return "<[" in terms


def _one_of_tokens(token_ids: Iterable[int]) -> list[str]:
    """Return the term for any one of these tokens, or nothing if there are none."""
    listed = ",".join(map(str, sorted(token_ids)))
    return [f"<[{listed}]>"] if listed else []
