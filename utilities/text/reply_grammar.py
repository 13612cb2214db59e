"""Build the grammar of a chat reply: a thought, which is free, and then tool calls or the answer.

llguidance's lexer takes the longest match and never goes back. So a lexeme of free text must not match what another
would begin with, and text that runs up to a marker is a lazy lexeme. With Qwen3's tokens and one function, the rules
come to about this:

    start: (<think> (ANY <tool_call>)* ANY </think> LINE_BREAKS?)? text
    text:  TEXT | TEXT <tool_call> call text
    call:  '{"name": "weather", "arguments": ' arguments "}" </tool_call>
"""

from __future__ import annotations

import json
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace

from utilities.errors import RequestError
from utilities.system.preparation import check_interrupted
from utilities.text.grammar.compiler import Constraint, CostlyGrammarError, Grammar, GrammarCompiler, enforcing
from utilities.text.grammar.lark import ANY_REST, ANY_TEXT, Rules, either
from utilities.text.reasoning import Reasoning
from utilities.text.tools.call_grammar import CallRules
from utilities.text.tools.calls import ToolParser

WHITE_SPACE = r"/\s*/"
LINE_BREAKS = r"/\n{1,2}/"  # after a thought. Models with the same tags differ in how many they write.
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
    loose = frozenset(name for name, function in tools.functions.items() if not function.strict)
    relaxed = replace(tools, unenforced=loose)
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
    unenforced = set()
    for name, function in tools.functions.items():
        check_interrupted()
        if time.monotonic() > give_up_time:
            raise CostlyGrammarError("tools: trying each function takes too long")
        try:
            ReplyRules(compiler, replace(tools, functions={name: function}, required=True), None, None).compile()
        except RequestError as error:
            if isinstance(error, CostlyGrammarError) or error.status != 400:
                raise
            if not function.strict:
                unenforced.add(name)
    return replace(tools, unenforced=frozenset(unenforced))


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
        self._rules = Rules()

    def compile(self) -> Grammar:
        fields = ["tools"] if self._tools else []
        if self._constraint:
            fields.append(self._constraint.field)
        field = " or ".join(fields)
        with enforcing(field):
            source = self._rules.source(f"{self._thought()} {self._answer()}")
        return self._compiler.compile(source, field, self._tool_markers)

    def _thought(self) -> str:
        """Return the terms for the thought, in which even a drafted call is only text."""
        if self._reasoning is None:
            return ""
        thought_format = self._reasoning.format
        tokens = self._compiler.text_tokens | self._compiler.tokens_in(self._tool_markers)
        tokens -= self._compiler.tokens_in([thought_format.closing])
        text = "".join(f"({ANY_TEXT} {token})*" for token in _one_of_tokens(tokens))
        rest = f"{text} {self._text_until(ANY_TEXT, thought_format.closing)} {LINE_BREAKS}?"
        if self._reasoning.is_open:
            return rest
        opening = self._literal(thought_format.opening)
        if self._tools and self._tools.allows_free_text:  # then the reader also accepts white space before it
            spelled = self._rules.terminal(f"{WHITE_SPACE} {json.dumps(thought_format.opening)}")
            opening = f"({spelled} | {WHITE_SPACE} {opening})" if self._has_tokens(opening) else spelled
        return f"({opening} {rest})?"

    def _answer(self) -> str:
        tools = self._tools
        alternatives = self._answers_with_tools(tools) if tools else []
        if self._constraint and not (tools and tools.required):
            constrained = self._rules.rule(self._constraint.rule)
            channel = f"{self._one_of(self._channel_markers)}? " if self._channel_markers else ""
            alternatives.append(channel + constrained)
        return either(alternatives)

    def _answers_with_tools(self, tools: ToolParser) -> list[str]:
        tool_format = tools.tool_format
        calls = CallRules(self._rules, self._compiler, tools)
        answers = [f"{self._literal(opening)} {calls.all_calls()}" for opening in tool_format.first_openings]
        if not tools.allows_free_text:
            optional = "?" if tool_format.opening_is_optional else ""
            return [*answers, f"{self._one_of(tool_format.openings)}{optional} {calls.all_calls()}"]

        other_beginnings = [json.dumps(opening.lstrip()) for opening in tool_format.first_openings]
        if self._reasoning:
            other_beginnings.append(json.dumps(self._reasoning.format.opening))
        for header, rest in calls.bare_calls().items() if tool_format.opening_is_optional else ():
            other_beginnings.append(header)
            answers.append(f"{self._rules.terminal(f'{WHITE_SPACE} {header}')} {rest}")
        first_text = self._text_without(f"{WHITE_SPACE} {either(other_beginnings)}") if other_beginnings else ANY_TEXT
        return [*answers, self._free_text(first_text, tools, calls)]

    def _free_text(self, first_text: str, tools: ToolParser, calls: CallRules) -> str:
        """Return the terms for free text, which may go on into calls. Text is never forced to become one."""
        tool_format = tools.tool_format
        tokens = self._compiler.text_tokens - self._compiler.tokens_in(tool_format.openings)
        if self._reasoning:
            tokens -= self._compiler.tokens_in([self._reasoning.format.opening])
        markers = [terms for terms in map(self._literal, self._channel_markers) if self._has_tokens(terms)]
        tokens_in_text = [*_one_of_tokens(tokens), *markers]  # no terminal can match these
        any_text, mention = self._rules.new_name(), self._rules.new_name()
        opened = calls.all_calls()
        if tools.parallel and (tool_format.opens_each_call or tool_format.has_text_after_end):
            opened = f"{self._rules.rule(calls.calls(several=not tool_format.opens_each_call))} {any_text}"

        def run(text: str, ending: str) -> list[str]:
            """Return the ways for a run of text to end: with the reply, or at an opening."""
            after = {tool_format.mentioned_opening: either([opened, mention])}
            return [
                ending,
                *(f"{self._text_until(text, each)} {after.get(each, opened)}" for each in tool_format.openings),
            ]

        def beginning_with(text: str, ending: str) -> str:
            return either([*run(text, ending), *(f"{text} {token} {any_text}" for token in tokens_in_text)])

        runs = f"({ANY_TEXT} {either(tokens_in_text)})*" if tokens_in_text else ""
        self._rules.define(any_text, f"{runs} {either(run(ANY_TEXT, ANY_TEXT))}")
        not_a_call = self._text_without(f"/{tools.call_ahead}/")
        self._rules.define(mention, beginning_with(not_a_call, self._rules.terminal(f"{not_a_call} & ~{WHITE_SPACE}")))
        return beginning_with(first_text, first_text)

    def _text_without(self, beginning: str) -> str:
        """Return a terminal for any text that does not have this beginning."""
        return self._rules.terminal(f"{ANY_TEXT} & ~({beginning} {ANY_REST})")

    def _text_until(self, text: str, marker: str) -> str:
        return self._compiler.text_until(self._rules, text, marker)

    def _literal(self, text: str) -> str:
        return self._compiler.literal(text)

    def _one_of(self, texts: Iterable[str]) -> str:
        return either(map(self._literal, texts))

    @staticmethod
    def _has_tokens(terms: str) -> bool:
        return "<[" in terms


def _one_of_tokens(token_ids: Iterable[int]) -> list[str]:
    """Return the term for any one of these tokens, or nothing if there are none."""
    listed = ",".join(map(str, sorted(token_ids)))
    return [f"<[{listed}]>"] if listed else []
