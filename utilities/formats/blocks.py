"""A reply as a list of blocks: a thought, a text and tool calls. Responses and Messages both have that shape."""

from __future__ import annotations

from abc import abstractmethod
from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal, TypeAlias

from utilities.errors import RequestError
from utilities.formats.base import Renderer, new_id
from utilities.formats.outputs import Delta, OutputGroups, SequenceOutput
from utilities.formats.parameters import Parameters
from utilities.formats.request import ModelInfo, ParsedRequest

BlockKind: TypeAlias = Literal["thought", "text", "call"]
Piece: TypeAlias = tuple[BlockKind, str | None, str]
Record: TypeAlias = dict[str, Any]


@dataclass
class Block:
    """A thought, a text, or one call with its arguments as JSON."""

    index: int
    kind: BlockKind
    id: str
    name: str | None = None  # of the function
    parts: list[str] = field(default_factory=list)

    @property
    def text(self) -> str:
        return "".join(self.parts)


class BlockRenderer(Renderer):
    """Folds a sequence's deltas into blocks. A subclass writes the events of a block's start, growth and end."""

    ID_PREFIXES: ClassVar[dict[BlockKind, str]]

    def __init__(self, parsed: ParsedRequest, model_info: ModelInfo, request_id: str) -> None:
        super().__init__(parsed, model_info, request_id)
        self.blocks: list[Block] = []

    def render_reply(self, outputs: OutputGroups) -> Any:
        ((output,),) = outputs
        for delta in output.deltas:
            for kind, name, text in _pieces(delta):
                self._add(kind, name, text)
        return self._render_whole(output)

    def render_delta(self, output: SequenceOutput, delta: Delta) -> list[Any]:
        events = self._render_stream_start(output) if output.token_count == 1 else []
        for kind, name, text in _pieces(delta):
            if self._starts_a_block(kind, name) and self.blocks:
                events += self._render_block_end(self.blocks[-1], is_cut_short=False)
            block = self._add(kind, name, text)
            if len(block.parts) == 1:
                events += self._render_block_start(block)
            if text:
                events.append(self._render_block_delta(block, text))
        if delta.finish_reason and self.blocks:
            events += self._render_block_end(self.blocks[-1], self._is_cut_short(output))
        return events

    def _is_cut_short(self, output: SequenceOutput) -> bool:
        """Whether the reply ended before the model was done: at its length limit, or at a stop string in a call."""
        is_in_call = any(block.kind == "call" for block in self.blocks[-1:])
        return output.finish_reason == "length" or (output.finish_reason == "stop_sequence" and is_in_call)

    def _starts_a_block(self, kind: BlockKind, name: str | None) -> bool:
        return name is not None or not self.blocks or self.blocks[-1].kind != kind

    def _add(self, kind: BlockKind, name: str | None, text: str) -> Block:
        if self._starts_a_block(kind, name):
            self.blocks.append(Block(len(self.blocks), kind, new_id(self.ID_PREFIXES[kind]), name))
        self.blocks[-1].parts.append(text)
        return self.blocks[-1]

    @abstractmethod
    def _render_whole(self, output: SequenceOutput) -> Record:
        """Return the finished reply, from `blocks`."""

    @abstractmethod
    def _render_stream_start(self, output: SequenceOutput) -> list[Record]: ...

    @abstractmethod
    def _render_block_start(self, block: Block) -> list[Record]: ...

    @abstractmethod
    def _render_block_delta(self, block: Block, text: str) -> Record: ...

    @abstractmethod
    def _render_block_end(self, block: Block, is_cut_short: bool) -> list[Record]: ...


def _pieces(delta: Delta) -> list[Piece]:
    """Return what a delta adds, in order: each piece's kind, the function's name if it begins a call, and its text."""
    thought: list[Piece] = [("thought", None, delta.reasoning)] if delta.reasoning else []
    text: list[Piece] = [("text", None, delta.text)] if delta.text else []
    calls: list[Piece] = [("call", part.name, part.arguments) for part in delta.tool_calls]
    continued = 1 if calls and delta.tool_calls[0].name is None else 0  # a call ends before the text that follows it
    return thought + calls[:continued] + text + calls[continued:]


def refuse_several_sequences(parameters: Parameters) -> None:
    if parameters.sequences_per_prompt > 1:
        raise RequestError(
            f"n and best_of: this format's reply holds 1 sequence, got {parameters.sequences_per_prompt}"
        )
