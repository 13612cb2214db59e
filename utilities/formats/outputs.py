"""Turn the engine's tokens into deltas and outputs, which do not depend on the wire format.

Each generated token becomes one `Delta`. A `SequenceOutput` is nothing but its deltas folded together, so a whole reply
cannot differ from the stream of the same request.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import NamedTuple, TypeAlias

from utilities.formats.request import ParsedRequest
from utilities.text.tools.calls import ToolCall, ToolCallDelta, ToolCallReader, join_tool_calls
from utilities.types import FinishReason, Generated, Request, Token

LARGE_REPLY_LOGPROBS = 4096  # writing this many takes about 30 ms
LARGE_REPLY_TOKENS = 1 << 16


class Delta(NamedTuple):
    """What one token adds to its sequence's reply. Text that may be the start of a tool call comes in a later one."""

    token: Token
    text: str = ""
    reasoning: str | None = None  # None unless the token is in the thought
    tool_calls: Sequence[ToolCallDelta] = ()
    finish_reason: FinishReason | None = None


_shared_delta = lru_cache(maxsize=1 << 15)(Delta)  # a reply keeps all of its deltas, and most of them recur


@dataclass
class SequenceOutput:
    """One sequence's result so far.

    The properties that fold the deltas take time in proportion to the reply, so do not read them at every token.
    """

    index: int  # among all of the request's sequences, in the order of their prompts
    prompt: str
    prompt_length: int  # in tokens
    prompt_tokens: Sequence[Token] = ()  # empty unless the request scores its prompts
    cached_tokens: int = 0
    stop_string: str | None = None  # the one that ended it, if any
    deltas: list[Delta] = field(default_factory=list)

    @property
    def token_count(self) -> int:
        return len(self.deltas)

    @property
    def finish_reason(self) -> FinishReason | None:
        return self.deltas[-1].finish_reason if self.deltas else None

    @property
    def tokens(self) -> list[Token]:
        return [delta.token for delta in self.deltas]

    @property
    def text(self) -> str:
        """The text that is meant for the reader, without its thought and its tool calls."""
        return "".join(delta.text for delta in self.deltas)

    @property
    def reasoning(self) -> str:
        return "".join(delta.reasoning or "" for delta in self.deltas)

    @property
    def reasoning_token_count(self) -> int:
        """The tokens up to the end of the thought, its markers included."""
        return max((count for count, delta in enumerate(self.deltas, 1) if delta.reasoning is not None), default=0)

    @property
    def tool_calls(self) -> list[ToolCall]:
        return join_tool_calls(part for delta in self.deltas for part in delta.tool_calls)

    def raw_text(self, with_prompt: bool) -> str:
        """Return the text as the model wrote it, with no tool calls parsed out of it."""
        generated = "".join(delta.token.text for delta in self.deltas)
        return self.prompt + generated if with_prompt else generated


OutputGroups: TypeAlias = Sequence[Sequence[SequenceOutput]]  # one group per prompt, best first if they were ranked


class Update(NamedTuple):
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
        if not tool_calls and event.token.logprob is None:
            return _shared_delta(event.token, text, event.reasoning, (), event.finish_reason)
        return Delta(event.token, text, event.reasoning, tool_calls, event.finish_reason)


class OutputCollector:
    """Gathers the engine's events for all the sequences of one parsed request."""

    def __init__(self, parsed: ParsedRequest, requests: Sequence[Request]) -> None:
        self._parameters = parsed.parameters
        self._sequence_count = len(requests)
        self._groups: list[list[SequenceOutput]] = [[] for _ in parsed.prompts]
        self._unfinished: dict[Request, tuple[SequenceOutput, DeltaParser]] = {}
        for index, request in enumerate(requests):
            prompt_index = index // parsed.parameters.sequences_per_prompt
            prompt = parsed.prompts[prompt_index].text
            output = SequenceOutput(index, prompt, request.input_length)
            self._groups[prompt_index].append(output)
            self._unfinished[request] = output, DeltaParser(parsed, prompt)

    def is_large_with(self, event: Generated) -> bool:
        """Whether this event shows that the reply takes long to write, if the other sequences are like its own."""
        request = event.request
        if not (event.finish_reason or event.prompt_tokens or request.beams):
            return False
        # A beam search's tokens all come at once.
        tokens = request.stopping.max_new_tokens if request.beams else self._unfinished[request][0].token_count
        logprobs = len(event.prompt_tokens) * (1 + request.prompt_logprobs)
        if request.logprobs is not None or request.beams:
            logprobs += tokens * (1 + (request.logprobs or 0))
        count = self._sequence_count
        return count * logprobs > LARGE_REPLY_LOGPROBS or count * tokens > LARGE_REPLY_TOKENS

    def add(self, event: Generated) -> Update:
        """Add a token to its sequence's output, and return what changed."""
        output, delta_parser = self._unfinished[event.request]
        if not output.deltas:
            output.prompt_tokens = event.prompt_tokens
            output.cached_tokens = event.cached_tokens
        delta = delta_parser.feed(event)
        output.deltas.append(delta)
        if event.finish_reason:
            output.stop_string = event.stop_string
            del self._unfinished[event.request]
        return Update(output, delta, final_outputs=None if self._unfinished else self._ranked_groups())

    def _ranked_groups(self) -> OutputGroups:
        if not self._parameters.needs_ranking:
            return self._groups
        return [sorted(group, key=self._score, reverse=True) for group in self._groups]

    def _score(self, output: SequenceOutput) -> float:
        """Return the sequence's log-probability, normalised for its length as a beam search does it."""
        logprob = sum(token.logprob or 0 for token in output.tokens)
        return float(logprob / output.token_count**self._parameters.length_penalty)
