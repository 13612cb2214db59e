"""The decoder of every family: a trunk of blocks and a head, written once against the kernel operations."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import takewhile
from typing import Any, Protocol

from torch import Tensor

from utilities.kernels.interface import ExpertMatrices, LayerCache, Matrix, Norm, Operations, Routing, Rows
from utilities.model.blocks.base import BlockContext, Mixer, MixerContext, norm_if_any
from utilities.model.modules import Loaded
from utilities.model.mtp import MtpHead
from utilities.model.spec import DecoderSpec


class TensorParallelGroup(Protocol):
    """What the decoder needs from the other ranks when it is one shard of a model."""

    is_leader: bool

    def all_reduce(self, tensor: Tensor) -> Tensor:
        """Return the sum of every rank's tensor."""


@dataclass(frozen=True)
class Linear:
    """A matrix in the back end's memory, and the slot in which LoRA adapters keep their changes to it."""

    matrix: Matrix
    lora_slot: int | None = None

    def __call__(self, ops: Operations, x: Rows, **epilogue: Any) -> Rows:
        return ops.linear(x, self.matrix, lora_slot=self.lora_slot, **epilogue)


@dataclass(frozen=True)
class Experts:
    """A mixture of experts in the back end's memory, and the first of its LoRA slots."""

    matrices: ExpertMatrices
    lora_slot: int | None = None

    def __call__(self, ops: Operations, x: Rows, routing: Routing, **keywords: Any) -> Rows:
        return ops.experts(x, self.matrices, routing, lora_slot=self.lora_slot, **keywords)


@dataclass(frozen=True)
class Decoder:
    """A loaded model, or one tensor-parallel rank's shard of it."""

    spec: DecoderSpec
    parameters: Loaded  # those outside the layers
    layers: Sequence[Sequence[Loaded]]  # each block's, as `spec.blocks` has them
    group: TensorParallelGroup | None = None
    tap: Callable[[Tensor], Tensor] | None = None  # is shown every row's final hidden states, and returns them

    def forward(self, ops: Operations, cache: Sequence[LayerCache]) -> Rows:
        """Compute the head's outputs, such as logits, for a batch's sampled rows. `cache` follows `spec.caches`.

        The C++ back end records this function and the Triton back end captures it, each only once. So it may branch
        on the model, but never on the batch.
        """
        hidden = self.trunk(ops, cache, every_row=self.tap is not None)
        if self.tap:
            hidden = ops.keep_sampled(ops.call_torch(self.tap, hidden))
        return self.spec.effective_head.forward(ops, self.parameters, hidden)

    def trunk(self, ops: Operations, cache: Sequence[LayerCache], every_row: bool = False) -> Rows:
        """Compute the final hidden states of a batch's sampled rows, or of every row."""
        spec, all_reduce = self.spec, self.group.all_reduce if self.group else None
        x = self._embed(ops)  # [tokens, hidden]
        layer_inputs = self._layer_inputs(ops, x)
        rotations = {rope: ops.rotation(rope) for rope in spec.ropes}
        reused_inputs: dict[int | None, Rows] = dict.fromkeys(mixer.input_from for mixer in spec.mixers)
        caches = [cache[number] for number in reversed(spec.cache_numbers)]  # each mixer pops its own
        last_readers = list(takewhile(lambda mixer: mixer.cache_from is not None, reversed(spec.mixers)))

        for index, (blocks, loaded) in enumerate(zip(spec.blocks, self.layers, strict=True)):
            if spec.images and index:
                x = spec.images.add_deepstack(ops, x, index, spec.hidden_size)
            if index in reused_inputs:
                reused_inputs[index] = x
            for block, parameters in zip(blocks, loaded, strict=True):
                if not block.parallel:
                    source, normed = x, norm_if_any(ops, x, parameters.get("norm"))
                elif block.norm:
                    normed = ops.norm(source, parameters["norm"])
                if isinstance(block, Mixer):
                    rotation = rotations[block.rope] if block.rope else None
                    context = MixerContext(caches.pop(), rotation, reused_inputs[block.input_from], all_reduce)
                    mixed = block.mix(ops, parameters, normed, context)
                    # Once every cache is written, only the sampled rows still matter.
                    if len(caches) == len(last_readers) and not every_row:
                        x, normed, mixed = map(ops.keep_sampled, (x, normed, mixed))
                        source = ops.keep_sampled(source) if block.parallel else x
                        layer_inputs = {n: ops.keep_sampled(rows) for n, rows in layer_inputs.items() if n >= index}
                else:
                    mixed = block.prepare(ops, parameters, normed, BlockContext(layer_inputs.get(index), all_reduce))
                project = partial(block.project, ops, parameters, mixed)
                x = self._add_block(ops, x, project, parameters.get("output_norm"))
                x = norm_if_any(ops, x, parameters.get("stream_norm"))
                if block.stream_scale:
                    x = ops.multiply(x, scale=parameters["stream_scale"])
        return norm_if_any(ops, x, self.parameters.get("final_norm"))

    def _embed(self, ops: Operations) -> Rows:
        tables = map(self.parameters.get, ("embedding", "positions", "token_types"))
        tokens, positions, types = (table.matrix if table else None for table in tables)
        x = ops.embed(tokens, positions, self.spec.embedding_scale, types)
        x = self._all_reduce(ops, x)
        if self.spec.images:
            x = ops.given(range(self.spec.hidden_size), otherwise=x)
        return norm_if_any(ops, x, self.parameters.get("embedding_norm"))

    def _layer_inputs(self, ops: Operations, embedded: Rows) -> dict[int, Rows]:
        """Return each layer's own input by its index, if the model has those."""
        if not (inputs := self.spec.layer_inputs):
            return {}
        all_reduce = self.group.all_reduce if self.group else None
        rows = inputs.forward(ops, self.parameters, embedded, self.spec.hidden_size, all_reduce)
        return dict(enumerate(ops.split(rows, [inputs.size] * len(self.layers))))

    def _add_block(self, ops: Operations, residual: Rows, block: Callable[..., Rows], output_norm: Norm | None) -> Rows:
        """Add a block's result to the residual stream.

        `block` takes the `scale` and the `residual` that its last operation applies on its way. Under tensor
        parallelism the ranks' results are summed, so only the leader adds the residual there.
        """
        if output_norm:
            return ops.norm(self._all_reduce(ops, block()), output_norm, residual)
        adds_residual = self.group is None or self.group.is_leader
        result = block(scale=self.spec.residual_scale, residual=residual if adds_residual else None)
        return self._all_reduce(ops, result)

    def _all_reduce(self, ops: Operations, x: Rows) -> Rows:
        return ops.call_torch(self.group.all_reduce, x) if self.group else x


class MtpDecoder(Decoder):
    """A loaded head for multi-token prediction. Its batches have a hidden state given for each token."""

    def forward(self, ops: Operations, cache: Sequence[LayerCache]) -> Rows:
        """Compute the logits. Its `tap` is shown only the sampled rows."""
        hidden = self.trunk(ops, cache)
        if self.tap:
            hidden = ops.call_torch(self.tap, hidden)
        return self.spec.effective_head.forward(ops, self.parameters, hidden)

    def _embed(self, ops: Operations) -> Rows:
        return MtpHead.combine(ops, self.parameters, super()._embed(ops), ops.given(range(self.spec.hidden_size)))
