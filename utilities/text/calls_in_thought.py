"""Let a reply end with tool calls in a thought that the model never closed, as Qwen 3.5 sometimes does.

The reply's grammar enforces nothing inside a thought, and does not let the reply end there. So the calls in a thought
are checked apart, against what that grammar would demand after the thought.
"""

from __future__ import annotations

from llguidance import LLMatcher

from utilities.text.grammar import Grammar, GrammarCompiler
from utilities.text.markers import find_marker
from utilities.text.reasoning import Reasoning


class CallsInThought:
    """Holds back the end of one sequence's thought for as long as it is valid calls, or the start of some."""

    def __init__(self, reasoning: Reasoning, grammar: Grammar, compiler: GrammarCompiler) -> None:
        self._reasoning = reasoning
        self._grammar = grammar
        self._index = compiler.index
        self._unread = ""  # text that may be the start of a call's opening
        self._calls: list[str] = []  # the text of the calls that `_matcher` has accepted so far
        self._matcher: LLMatcher | None = None

    @property
    def are_complete(self) -> bool:
        """Whether the thought so far ends in whole and valid calls, so that the reply may end."""
        return self._matcher is not None and self._matcher.is_accepting()

    def feed(self, text: str) -> str:
        """Take the next piece of the thought, and return the text that is now known to be no call."""
        if self._matcher and self._accepts(self._matcher, text):
            self._calls.append(text)
            return ""
        thought = self.release() if self._matcher else ""
        text = self._unread + text
        before, opening, after = find_marker(text, self._reasoning.call_openings)
        kept = before.rstrip("\n")  # the line breaks before a call belong to neither
        if opening is None:
            self._unread = text[len(kept) :]
            return thought + kept
        self._unread = ""
        matcher = self._matcher_after_thought()
        if not (self._accepts(matcher, opening) and self._accepts(matcher, after)):
            return thought + text
        self._matcher, self._calls = matcher, [text[len(kept) :]]
        return thought + kept

    def release(self) -> str:
        """Return all that is held, and forget it."""
        held = "".join([*self._calls, self._unread])
        self._unread, self._calls, self._matcher = "", [], None
        return held

    def _matcher_after_thought(self) -> LLMatcher:
        """Return a matcher that has seen an empty thought."""
        thought_format = self._reasoning.format
        matcher = self._grammar.matcher.deep_copy()
        opening = "" if self._reasoning.is_open else thought_format.opening
        self._accepts(matcher, opening + thought_format.closing + thought_format.gap)
        return matcher

    def _accepts(self, matcher: LLMatcher, text: str) -> bool:
        token_ids = self._index.tokenize_str(text)
        return matcher.try_consume_tokens(token_ids) == len(token_ids)
