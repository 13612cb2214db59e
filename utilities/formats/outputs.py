"""Turn the engine's tokens into deltas and outputs, which do not depend on the wire format.

Each generated token becomes one `Delta`. A `SequenceOutput` is nothing but its deltas folded together, so a whole reply
cannot differ from the stream of the same request. Each delta is folded in as it comes, and is not kept.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal, TypeAlias

from utilities.formats.request import ParsedRequest
from utilities.text.tools.calls import ToolCall, ToolCallDelta, ToolCallReader, join_tool_calls
from utilities.types import FinishReason, Generated, Request, Token

LARGE_REPLY_LOGPROBS = 4096  # writing this many takes about 30 ms
LARGE_REPLY_TOKENS = 1 << 16

PartKind: TypeAlias = Literal["thought", "text", "call"]


@dataclass(slots=True)
class Delta:
    """What one token adds to its sequence's reply. Text that may be the start of a tool call comes in a later one."""

    token: Token
    text: str = ""
    reasoning: str | None = None  # None unless the token is in the thought
    tool_calls: Sequence[ToolCallDelta] = ()
    finish_reason: FinishReason | None = None


@dataclass(slots=True)
class Part:
    """A thought, a text, or one call's arguments as JSON."""

    kind: PartKind
    name: str | None = None  # of the function
    utf8: bytearray = field(default_factory=bytearray)  # it grows in place, which a string cannot

    @property
    def text(self) -> str:
        return self.utf8.decode()


@dataclass(slots=True)
class SequenceOutput:
    """One sequence's result so far.

    Reading its text takes time in proportion to the reply, so do not do that at every token.
    """

    index: int  # among all of the request's sequences, in the order of their prompts
    prompt: str
    prompt_length: int  # in tokens
    prompt_tokens: Sequence[Token] = ()  # empty unless the request scores its prompts
    cached_tokens: int = 0
    stop_string: str | None = None  # the one that ended it, if any
    finish_reason: FinishReason | None = None
    token_count: int = 0
    reasoning_token_count: int = 0  # the tokens up to the end of the thought, its markers included
    tokens: list[Token] = field(default_factory=list)  # empty without log-probabilities; a stream keeps only its first
    parts: list[Part] = field(default_factory=list)
    raw_utf8: bytearray = field(default_factory=bytearray)

    def add(self, delta: Delta) -> None:
        self.token_count += 1
        self.raw_utf8 += delta.token.text.encode()
        if delta.reasoning is not None:
            self.reasoning_token_count = self.token_count
        if delta.reasoning:
            self._extend("thought", None, delta.reasoning)
        calls = delta.tool_calls
        if calls and calls[0].name is None:  # a call ends before the text that follows it
            self._extend("call", None, calls[0].arguments)
            calls = calls[1:]
        if delta.text:
            self._extend("text", None, delta.text)
        for call in calls:
            self._extend("call", call.name, call.arguments)

    def _extend(self, kind: PartKind, name: str | None, text: str) -> None:
        parts = self.parts
        if name is not None or not parts or parts[-1].kind != kind:
            parts.append(Part(kind, name))
        parts[-1].utf8 += text.encode()

    @property
    def text(self) -> str:
        """The text that is meant for the reader, without its thought and its tool calls."""
        return "".join(part.text for part in self.parts if part.kind == "text")

    @property
    def reasoning(self) -> str:
        return "".join(part.text for part in self.parts if part.kind == "thought")

    @property
    def tool_calls(self) -> list[ToolCall]:
        # A part with no name continues the latest call, whose index is -1.
        return join_tool_calls(ToolCallDelta(-1, part.name, part.text) for part in self.parts if part.kind == "call")

    def raw_text(self, with_prompt: bool) -> str:
        """Return the text as the model wrote it, with no tool calls parsed out of it."""
        generated = self.raw_utf8.decode()
        return self.prompt + generated if with_prompt else generated


OutputGroups: TypeAlias = Sequence[Sequence[SequenceOutput]]  # one group per prompt, best first if they were ranked


@dataclass(slots=True)
class Update:
    """One token's worth of progress on a request."""

    output: SequenceOutput  # the sequence that grew, which already includes the delta
    delta: Delta
    final_outputs: OutputGroups | None  # set only in the request's last update


class DeltaParser:
    """Splits one sequence's tokens into text and tool calls, without looking back at the reply so far."""

    def __init__(self, parsed: ParsedRequest, prompt: str) -> None:
        # After a template that ends as `[/INST]` does, the first space only separates the reply from the template.
        starts_a_turn = parsed.is_chat_turn and not parsed.continues_message
        self._drops_leading_space = starts_a_turn and not prompt[-1:].isspace()
        self._tool_call_reader = ToolCallReader(parsed.tool_parser) if parsed.tool_parser else None

    def feed(self, event: Generated) -> Delta:
        text = event.token.text
        tool_calls: Sequence[ToolCallDelta] = ()
        if self._tool_call_reader:
            text, tool_calls = self._tool_call_reader.feed(text, is_last=event.finish_reason is not None)
        if text and self._drops_leading_space:
            text = text.removeprefix(" ")
            self._drops_leading_space = False
        return Delta(event.token, text, event.reasoning, tool_calls, event.finish_reason)


class OutputCollector:
    """Gathers the engine's events for all the sequences of one parsed request."""

    def __init__(self, parsed: ParsedRequest, requests: Sequence[Request]) -> None:
        self._parameters = parsed.parameters
        self._streams = parsed.streams
        self._sequence_count = len(requests)
        self._is_large = False
        self._groups: list[list[SequenceOutput]] = [[] for _ in parsed.prompts]
        self._unfinished: dict[Request, tuple[SequenceOutput, DeltaParser]] = {}
        for index, request in enumerate(requests):
            prompt_index = index // parsed.parameters.sequences_per_prompt
            prompt = parsed.prompts[prompt_index].text
            output = SequenceOutput(index, prompt, request.input_length)
            self._groups[prompt_index].append(output)
            self._unfinished[request] = output, DeltaParser(parsed, prompt)

    def is_slow(self, event: Generated) -> bool:
        """Whether this event may take long to write: it begins or ends a sequence of a large reply, or is a beam's.

        A reply counts as large once it would be if all its sequences were like one of them.
        """
        request = event.request
        if not (event.finish_reason or event.prompt_tokens or request.beams):
            return False
        # A beam search's tokens all come at once.
        tokens = request.stopping.max_new_tokens if request.beams else self._unfinished[request][0].token_count
        logprobs = len(event.prompt_tokens) * (1 + request.prompt_logprobs)
        if request.logprobs is not None or request.beams:
            logprobs += tokens * (1 + (request.logprobs or 0))
        count = self._sequence_count
        self._is_large |= count * logprobs > LARGE_REPLY_LOGPROBS or count * tokens > LARGE_REPLY_TOKENS
        return self._is_large

    def add(self, event: Generated) -> Update:
        """Add a token to its sequence's output, and return what changed."""
        output, delta_parser = self._unfinished[event.request]
        if not output.token_count:
            output.prompt_tokens = event.prompt_tokens
            output.cached_tokens = event.cached_tokens
        if event.request.logprobs is not None and not (self._streams and output.tokens):
            output.tokens.append(event.token)
        delta = delta_parser.feed(event)
        output.add(delta)
        if event.finish_reason:
            output.finish_reason, output.stop_string = event.finish_reason, event.stop_string
            del self._unfinished[event.request]
        return Update(output, delta, None if self._unfinished else self._ranked_groups())

    def _ranked_groups(self) -> OutputGroups:
        if not self._parameters.needs_ranking:
            return self._groups
        return [sorted(group, key=self._score, reverse=True) for group in self._groups]

    def _score(self, output: SequenceOutput) -> float:
        """Return the sequence's log-probability, normalised for its length as a beam search does it."""
        logprob = sum(token.logprob or 0 for token in output.tokens)
        return float(logprob / output.token_count**self._parameters.length_penalty)
