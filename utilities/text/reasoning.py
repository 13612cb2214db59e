"""Reasoning: how models mark the thought that comes before an answer, and how the two are read apart."""

from __future__ import annotations

from collections.abc import Container
from dataclasses import dataclass
from typing import Literal

from utilities.text.markers import BlankRun, find_marker, may_become, start_of_partial_match, unfinished_marker_as_text
from utilities.text.tools.calls import ToolParser


@dataclass(frozen=True, kw_only=True)
class ReasoningFormat:
    """How a model marks its thought."""

    parser_names: tuple[str, ...] = ()  # the values of option.reasoning_parser that select it, which are vLLM's
    signature: tuple[str, ...] = ()  # texts that show it in a chat template, or as tokens of the tokenizer
    opening: str
    closing: str
    gap: str = ""  # the white space that we write between the closing and an answer
    # For a reply that is a series of messages in channels, as gpt-oss's is: the markup between them, which is no part
    # of the answer. The first one opens an answer, and may be the closing itself.
    channel_markers: tuple[str, ...] = ()
    answer_tags: tuple[str, ...] = ()  # the two that the model puts around an answer that follows a thought, if any

    def write(self, thought: str) -> str:
        """Return a thought as the model would have written it."""
        return self.opening + thought + self.closing + self.gap

    @property
    def forced_closing(self) -> str:
        """The closing, and then the start of an answer, which keeps a model with channels from thinking again."""
        return "".join(dict.fromkeys([self.closing, *self.channel_markers[:1]]))

    @property
    def has_channels(self) -> bool:
        return bool(self.channel_markers)

    @property
    def markers(self) -> tuple[str, ...]:
        return (self.opening, self.closing, *self.channel_markers, *self.answer_tags)


# The first whose signature is found wins.
REASONING_FORMATS = (
    ReasoningFormat(
        parser_names=("openai_gptoss",),
        signature=("<|channel|>", "<|message|>"),
        opening="<|channel|>analysis<|message|>",
        closing="<|end|><|start|>assistant",
        channel_markers=(
            "<|channel|>final<|message|>",
            "<|channel|>final <|constrain|>json<|message|>",
            "<|channel|>final <|constrain|>JSON<|message|>",
            "<|channel|>final json<|message|>",
            "<|channel|>commentary<|message|>",
            "<|end|>",
            "<|start|>assistant",
        ),
    ),
    ReasoningFormat(
        parser_names=("gemma4",),
        signature=("<|channel>", "<channel|>"),
        opening="<|channel>thought\n",
        closing="<channel|>",
    ),
    ReasoningFormat(
        parser_names=("seed_oss",), signature=("</seed:think>",), opening="<seed:think>", closing="</seed:think>"
    ),
    ReasoningFormat(
        parser_names=("minimax_m3",), signature=("</mm:think>",), opening="<mm:think>", closing="</mm:think>"
    ),
    ReasoningFormat(
        parser_names=("kimi_k3",),
        signature=("<|open|>", "<|close|>", "<|sep|>"),
        opening="<|open|>think<|sep|>",
        closing="<|close|>think<|sep|>",
        channel_markers=("<|open|>response<|sep|>", "<|close|>response<|sep|>", "<|close|>message<|sep|>"),
    ),
    ReasoningFormat(
        parser_names=("cohere_command3",),
        signature=("<|END_THINKING|>", "<|START_RESPONSE|>"),
        opening="<|START_THINKING|>",
        closing="<|END_THINKING|>",
        channel_markers=("<|START_RESPONSE|>", "<|END_RESPONSE|>"),
    ),
    ReasoningFormat(
        parser_names=("cohere_command4",),
        signature=("<|END_THINKING|>", "<|START_TEXT|>"),
        opening="<|START_THINKING|>",
        closing="<|END_THINKING|>",
        channel_markers=("<|START_TEXT|>", "<|END_TEXT|>"),
    ),
    ReasoningFormat(  # Solar Open
        signature=("<|think|>", "<|begin|>", "<|content|>"),
        opening="<|think|>",
        closing="<|end|><|begin|>assistant",
        channel_markers=("<|content|>", "<|end|>", "<|begin|>assistant"),
    ),
    ReasoningFormat(
        parser_names=("inkling",),
        signature=("<|content_thinking|>", "<|message_model|>"),
        opening="<|content_thinking|>",
        closing="<|end_message|><|message_model|>",
        channel_markers=("<|content_text|>", "<|end_message|>", "<|message_model|>"),
    ),
    ReasoningFormat(  # Apriel
        signature=("[BEGIN FINAL RESPONSE]",),
        opening="Here are my reasoning steps:",
        closing="[BEGIN FINAL RESPONSE]",
        gap="\n",
        channel_markers=("[BEGIN FINAL RESPONSE]", "[END FINAL RESPONSE]"),
    ),
    ReasoningFormat(  # Granite 3.3
        signature=("</think>", "<response></response>"),
        opening="<think>",
        closing="</think>",
        answer_tags=("<response>", "</response>"),
    ),
    ReasoningFormat(
        parser_names=(
            "deepseek_r1",
            "deepseek_v3",
            "deepseek_v4",
            "glm45",
            "glm47",
            "kimi_k2",
            "minimax_m2",
            "olmo3",
            "qwen3",
        ),
        signature=("</think>",),
        opening="<think>",
        closing="</think>",
        gap="\n\n",
    ),
    ReasoningFormat(parser_names=("mistral",), signature=("[THINK]",), opening="[THINK]", closing="[/THINK]"),
)


def detect_reasoning_format(template: str, added_tokens: Container[str]) -> ReasoningFormat | None:
    """Return the format that a checkpoint's chat template writes, or else one that its tokenizer has tokens for."""
    for place in (template, added_tokens):
        for candidate in REASONING_FORMATS:
            if all(text in place for text in candidate.signature):
                return candidate
    return None


@dataclass(frozen=True)
class Reasoning:
    """How one request's reply may think."""

    format: ReasoningFormat
    is_open: bool = False  # whether the prompt ends inside the thought
    budget: int | None = None  # the number of tokens after which the thought is ended for the model
    tool_parser: ToolParser | None = None  # for the calls that the reply may end with, even in the thought


class ThoughtReader:
    """Splits one sequence's text into its thought and its answer as it arrives.

    Only a reply that begins with a thought has one. The line breaks around a thought belong to neither part. The result
    does not depend on where the text is cut.
    """

    def __init__(self, reasoning: Reasoning) -> None:
        self._format = reasoning.format
        self._state: Literal["undecided", "thought", "answer"] = "thought" if reasoning.is_open else "undecided"
        self._held = ""  # text that cannot be returned until more has come
        self._blank_run = BlankRun()
        self._skips_line_breaks = reasoning.is_open
        self._has_thought = False
        self._answer_closing = ""  # the tag that the answer will end with, if it began with one

    @property
    def is_thinking(self) -> bool:
        return self._state == "thought"

    @property
    def may_be_closing(self) -> bool:
        """Whether the thought so far ends in the first part of its closing marker."""
        return self.is_thinking and bool(self._held.strip())

    def feed(self, text: str, is_last: bool) -> tuple[str, str]:
        """Take the next piece of text, and return what it adds to the thought and to the answer."""
        self._held += self._blank_run.pass_on(text, self._held, is_last)
        thought = ""
        while self._state != "answer":
            state = self._state
            if state == "thought":
                thought += self._read_thought(is_last)
            else:
                self._decide(is_last)
            if self._state == state:
                return thought, ""
        return thought, self._read_tagged_answer(is_last) if self._answer_closing else self._read_answer(is_last)

    def _decide(self, is_last: bool) -> None:
        """Enter the thought or the answer, once the text shows which of them comes."""
        text, opening = self._held.lstrip(), self._format.opening
        answer_openings = self._format.answer_tags[:1] if self._has_thought else ()
        if text.startswith(opening):
            self._held = text.removeprefix(opening)
            self._state = "thought"
            self._skips_line_breaks = True
        elif text.startswith(answer_openings):
            answer_opening, self._answer_closing = self._format.answer_tags
            self._held = text.removeprefix(answer_opening)
            self._state = "answer"
            self._skips_line_breaks = True
        elif not may_become(text, [opening, *answer_openings]):
            self._state = "answer"
        elif is_last:
            self._held = unfinished_marker_as_text(self._held)
            self._state = "answer"

    def _read_thought(self, is_last: bool) -> str:
        before, closing, after = find_marker(self._take_held(), [self._format.closing])
        if closing:
            self._held = after
            self._state = "undecided"  # gpt-oss may go on with a second thought
            self._has_thought = True
            self._skips_line_breaks = True
            return before.rstrip("\n")
        if is_last:
            return (before + unfinished_marker_as_text(after)).rstrip("\n")
        thought = before.rstrip("\n")
        self._held = before[len(thought) :] + after
        return thought

    def _read_answer(self, is_last: bool) -> str:
        answer, marker, rest = find_marker(self._take_held(), self._format.channel_markers)
        while marker:
            before, marker, rest = find_marker(rest, self._format.channel_markers)
            answer += before
        if is_last:
            return answer + unfinished_marker_as_text(rest)
        self._held = rest
        return answer

    def _read_tagged_answer(self, is_last: bool) -> str:
        """Return the answer without its closing tag. One that more text follows is part of the answer."""
        text = self._take_held()
        if text.rstrip().endswith(self._answer_closing):
            answer = text.rstrip().removesuffix(self._answer_closing)
        else:
            answer = text if is_last else text[: start_of_partial_match(text, self._answer_closing)]
        self._held = text[len(answer) :]
        return answer

    def _take_held(self) -> str:
        text, self._held = self._held, ""
        if self._skips_line_breaks:
            text = text.lstrip("\n")
            self._skips_line_breaks = not text
        return text
