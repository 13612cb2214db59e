"""Let a reply end with tool calls in a thought that the model never closed, as Qwen 3.5 sometimes does.

The reply's grammar enforces nothing inside a thought, and does not let the reply end there. So the calls in a thought
are checked apart, against what that grammar would demand after the thought.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

from llguidance import LLTokenizer

from utilities.text.grammar.compiler import Grammar, GrammarCompiler
from utilities.text.markers import find_marker
from utilities.text.reasoning import Reasoning
from utilities.text.tools.calls import ToolCallReader, ToolParser


class CallsInThought:
    """Holds back the end of one sequence's thought for as long as it is valid calls, or the start of some."""

    def __init__(self, reasoning: Reasoning, tools: ToolParser, grammar: Grammar, compiler: GrammarCompiler) -> None:
        self._openings = tools.tool_format.openings
        self._new_check: Callable[[], CallCheck] = partial(CallCheck, reasoning, tools, grammar, compiler.index)
        self._unread = ""  # text that may be the start of a call's opening
        self._calls: list[str] = []  # the text that `_check` has accepted so far
        self._check: CallCheck | None = None

    @property
    def are_complete(self) -> bool:
        """Whether the thought so far ends in whole and valid calls, so that the reply may end."""
        return self._check is not None and self._check.is_complete

    def feed(self, text: str) -> str:
        """Take the next piece of the thought, and return the text that is now known to be no call."""
        if self._check and self._check.accepts(text):
            self._calls.append(text)
            return ""
        thought = self.release() if self._check else ""
        text, self._unread = self._unread + text, ""
        before, opening, after = find_marker(text, self._openings)
        before = before.rstrip("\n")  # the line breaks before a call belong to neither
        if opening is None:
            self._unread = text[len(before) :]
            return thought + before
        check = self._new_check()
        if not check.accepts(opening + after):
            return thought + text
        self._check, self._calls = check, [text[len(before) :]]
        return thought + before

    def release(self) -> str:
        """Return all that is held, and forget it."""
        held = "".join([*self._calls, self._unread])
        self._unread, self._calls, self._check = "", [], None
        return held


class CallCheck:
    """Follows a text as if it came after an empty thought, for as long as it is valid calls and nothing else."""

    def __init__(self, reasoning: Reasoning, tools: ToolParser, grammar: Grammar, index: LLTokenizer) -> None:
        self._index = index
        self._matcher = grammar.matcher.deep_copy()
        self._reader = ToolCallReader(tools)
        self._has_call = False
        opening = "" if reasoning.is_open else reasoning.format.opening
        self._consume(opening + reasoning.format.closing)

    @property
    def is_complete(self) -> bool:
        return self._has_call and self._matcher.is_accepting()

    def accepts(self, text: str) -> bool:
        """Take the next piece of text. Once one has been refused, the check is of no more use."""
        if not self._consume(text):
            return False
        content, deltas = self._reader.feed(text, is_last=False)
        self._has_call |= bool(deltas)
        return not content.strip()

    def _consume(self, text: str) -> bool:
        token_ids = self._index.tokenize_str(text)
        return self._matcher.try_consume_tokens(token_ids) == len(token_ids)
