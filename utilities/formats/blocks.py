"""A reply as a list of blocks: a thought, a text and tool calls. Responses and Messages both have that shape."""

from __future__ import annotations

from abc import abstractmethod
from dataclasses import dataclass
from typing import Any, ClassVar, TypeAlias

from utilities.errors import RequestError
from utilities.formats.base import Renderer, new_id
from utilities.formats.outputs import Delta, OutputGroups, Part, PartKind, SequenceOutput
from utilities.formats.parameters import Parameters
from utilities.formats.request import ModelInfo, ParsedRequest

Record: TypeAlias = dict[str, Any]


@dataclass
class Block:
    """A part of the output, with its place and its id in the reply."""

    index: int
    id: str
    part: Part
    sent_bytes: int = 0  # of the part, in a stream


class BlockRenderer(Renderer):
    """Writes a sequence's parts as blocks. A subclass writes the events of a block's start, growth and end."""

    ID_PREFIXES: ClassVar[dict[PartKind, str]]

    def __init__(self, parsed: ParsedRequest, model_info: ModelInfo, request_id: str) -> None:
        super().__init__(parsed, model_info, request_id)
        self.blocks: list[Block] = []

    def render_reply(self, outputs: OutputGroups) -> Any:
        ((output,),) = outputs
        for part in output.parts:
            self._add_block(part)
        return self._render_whole(output)

    def render_delta(self, output: SequenceOutput, delta: Delta) -> list[Any]:
        events = self._render_stream_start(output) if output.token_count == 1 else []
        if self.blocks:
            events += self._render_growth(self.blocks[-1])
        for part in output.parts[len(self.blocks) :]:
            if self.blocks:
                events += self._render_block_end(self.blocks[-1], is_cut_short=False)
            block = self._add_block(part)
            events += self._render_block_start(block) + self._render_growth(block)
        if delta.finish_reason and self.blocks:
            events += self._render_block_end(self.blocks[-1], self._is_cut_short(output))
        return events

    def _render_growth(self, block: Block) -> list[Record]:
        """Return the event for what the block has gained since its last, if it has gained anything."""
        gained = block.part.utf8[block.sent_bytes :]
        block.sent_bytes += len(gained)
        return [self._render_block_delta(block, gained.decode())] if gained else []

    def _is_cut_short(self, output: SequenceOutput) -> bool:
        """Whether the reply ended before the model was done: at its length limit, or at a stop string in a call."""
        is_in_call = any(block.part.kind == "call" for block in self.blocks[-1:])
        return output.finish_reason == "length" or (output.finish_reason == "stop_sequence" and is_in_call)

    def _add_block(self, part: Part) -> Block:
        self.blocks.append(Block(len(self.blocks), new_id(self.ID_PREFIXES[part.kind]), part))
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


def refuse_several_sequences(parameters: Parameters) -> None:
    if parameters.sequences_per_prompt > 1:
        raise RequestError(
            f"n and best_of: this format's reply holds 1 sequence, got {parameters.sequences_per_prompt}"
        )
