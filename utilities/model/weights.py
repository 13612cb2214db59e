"""Where a decoder's tensors come from: a checkpoint that is checked against the spec, or a random generator."""

from __future__ import annotations

import logging
import re
import zlib
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial
from typing import Any, Protocol, cast

import torch

from utilities.checkpoint.checksums import digests_of
from utilities.checkpoint.files import INDEX_FILES, small_files, weight_files
from utilities.checkpoint.leftovers import OTHER_PARTS, TASK_HEADS, needed_tensors
from utilities.checkpoint.multimodal import unwrapped_name
from utilities.checkpoint.quantized import open_tensors
from utilities.checkpoint.reader import Checkpoint
from utilities.checkpoint.tensors import FLOAT_TYPES, Tensors
from utilities.errors import LoadError, UnsupportedError
from utilities.model.blocks.attention import RelativeBias
from utilities.model.blocks.base import Block
from utilities.model.blocks.experts import ExpertsBlock, Latent
from utilities.model.blocks.layer_input import LayerInputs
from utilities.model.heads.base import Head
from utilities.model.heads.hidden_states import HiddenStates
from utilities.model.modules import Quantization
from utilities.model.parameters import quantizable_modules, tensor_shapes
from utilities.model.spec import DecoderSpec, WeightNames
from utilities.quantization.converter import IN_TORCH, Converter
from utilities.quantization.formats import QuantizedTensor, Weight
from utilities.quantization.grouping import select
from utilities.quantization.portion import Portion

logger = logging.getLogger(__name__)


class Weights(Protocol):
    """A source of tensors, by their names in a checkpoint."""

    dtype: torch.dtype
    converter: Converter  # what unpacks those that are quantized, and rounds those that are to be

    def read(self, name: str) -> Weight: ...

    def read_portion(self, name: str, portion: Portion) -> Weight:
        whole = self.read(name)
        return select(whole, portion) if isinstance(whole, QuantizedTensor) else portion.of(whole)

    def fingerprint(self) -> str | None:
        """Return a text that changes whenever a tensor does, or None if what is made of them is not worth keeping."""


class StoredWeights(Weights):
    """A checkpoint's tensors. It refuses a checkpoint whose tensors and config describe different models."""

    def __init__(self, checkpoint: Checkpoint, spec: DecoderSpec, converter: Converter = IN_TORCH) -> None:
        self.converter = converter
        self._checkpoint = checkpoint
        formats = spec.quantization.formats.values() if spec.quantization else ()
        self._tensors = open_tensors(checkpoint, converter, keeps_fp8=any(each.is_fp8 for each in formats))
        self._shapes = tensor_shapes(spec)
        self._stored_names = {_current_name(name): name for name in self._tensors.names}
        self._position_table = f"{spec.names.positions}.weight"
        self._has_reported_rounding = False
        self._check_unused_tensors(spec)
        self._quantized_names = spec.quantization.stored if spec.quantization else frozenset()
        embedding = f"{spec.names.embedding}.weight"
        is_stated = checkpoint.is_gguf or embedding in self._quantized_names
        stored = None if is_stated else self.read(embedding)
        self.dtype = stored.dtype if isinstance(stored, torch.Tensor) else checkpoint.stated_dtype

    def check(self) -> None:
        """Raise unless every tensor is there, in its shape."""
        for name in self._shapes:
            self.read(name)

    def read(self, name: str) -> Weight:
        shape = self._shapes[name]
        tensor = self._tensors.read(self._stored_names.get(name, name), shape)
        if name == self._position_table:  # the model's limit on positions may have been lowered
            tensor = tensor[: shape[0]]
        if tensor.shape != shape:
            raise LoadError(f"{name} has shape {list(tensor.shape)}, but config.json calls for {list(shape)}")
        return self._checked(name, tensor)

    def read_portion(self, name: str, portion: Portion) -> Weight:
        part = self._tensors.read_quantized(self._stored_names.get(name, name), self._shapes[name], portion)
        return super().read_portion(name, portion) if part is None else self._checked(name, part)

    def _checked(self, name: str, tensor: Weight) -> Weight:
        if isinstance(tensor, QuantizedTensor):
            if not tensor.is_finite():
                raise LoadError(f"{name} is damaged, or has scales that are too large for fp16")
        elif tensor.dtype not in FLOAT_TYPES:
            raise LoadError(
                f"{name} is {tensor.dtype}. It should be fp32, fp16 or bf16, or config.json should have the "
                "quantization_config that describes it"
            )
        elif name in self._quantized_names:
            self._report_rounding(name)
        return tensor

    def fingerprint(self) -> str:
        checkpoint = self._checkpoint
        files = weight_files(checkpoint.folder) + small_files(checkpoint.folder, patterns=INDEX_FILES)
        contents = list(zip((file.name for file in files), digests_of(files), strict=True))
        return repr((checkpoint.stored_config, checkpoint.quantization_config, contents))

    def _report_rounding(self, name: str) -> None:
        if not self._has_reported_rounding:
            message = "Our kernels have no format for %s weights such as %s, so those are rounded to int8."
            logger.warning(message, self._tensors.method, name)
            self._has_reported_rounding = True

    def _check_unused_tensors(self, spec: DecoderSpec) -> None:
        """Raise for a tensor that the spec does not use, unless it is harmless, as a copy of a tied head is."""
        stored = set(filter(self._checkpoint.is_served, self._stored_names))
        unused = stored - self._shapes.keys() - {f"{spec.names.head}.weight"}
        if isinstance(spec.head, HiddenStates):
            unused = {name for name in unused if not TASK_HEADS.match(name)}
        if needed := needed_tensors(self._checkpoint, unused):
            raise LoadError(f"config.json does not account for {len(needed)} tensors, such as {needed[0]}")


def _current_name(name: str) -> str:
    """Return a tensor's name today. The first BERT checkpoints, and many made from them, have TensorFlow's."""
    return name.replace("LayerNorm.gamma", "LayerNorm.weight").replace("LayerNorm.beta", "LayerNorm.bias")


class RandomWeights(Weights):
    """Random tensors that are the same on every read, at a scale where attention, biases and norms all matter."""

    def __init__(
        self, spec: DecoderSpec, dtype: torch.dtype, device: torch.device, converter: Converter = IN_TORCH
    ) -> None:
        self.dtype = dtype
        self.converter = converter
        self._device = device
        self._shapes = tensor_shapes(spec)

    def read(self, name: str) -> torch.Tensor:
        shape = self._shapes[name]
        if len(shape) > 1:
            mean, deviation = 0.0, shape[-1] ** -0.5
        else:  # a norm's weight, or a bias
            mean, deviation = (1.0 if name.endswith(".weight") else 0.0), 0.3
        generator = torch.Generator(self._device).manual_seed(zlib.crc32(name.encode()))
        return torch.empty(shape, dtype=self.dtype, device=self._device).normal_(mean, deviation, generator=generator)

    def fingerprint(self) -> None:
        return None


def match_checkpoint(spec: DecoderSpec, checkpoint: Checkpoint, keeps_fp8: bool = False) -> DecoderSpec:
    """Return the spec with the tensor names that this checkpoint really uses, and the formats that it has them in."""
    tensors = open_tensors(checkpoint, keeps_fp8=keeps_fp8)
    own_names = (name for name in tensors.names if not OTHER_PARTS.match(name))
    spec = _match_stacked_experts(_match_prefix(spec, tensors), tensors, own_names)
    spec = _match_tied_head(spec, tensors)
    alone = _match_formats(replace(spec, mtp=None), tensors)
    try:
        return _match_mtp_head(spec, tensors) or alone
    except LoadError as error:
        logger.warning("The head for multi-token prediction is left out: %s", error)
        return alone


def _match_prefix(spec: DecoderSpec, tensors: Tensors) -> DecoderSpec:
    """Return the spec with the checkpoint's own prefix on its names.

    A model that was saved without its head has none: `GPT2Model` stores `wte.weight` where `GPT2LMHeadModel` stores
    `transformer.wte.weight`. A multimodal model has a longer one, which its text model may keep when saved alone.
    """
    embedding, head = f"{spec.names.embedding}.weight", f"{spec.names.head}.weight"
    prefix, _, bare_embedding = embedding.partition(".")
    if tensors.checkpoint.is_multimodal or f"{prefix}.language_model.{bare_embedding}" in tensors.names:
        stored = {unwrapped_name(name): name for name in tensors.names}
        spec = _replace_prefix(spec, f"{prefix}.", stored.get(embedding, embedding).removesuffix(bare_embedding))
        return replace(spec, names=replace(spec.names, head=stored.get(head, head).removesuffix(".weight")))
    return _replace_prefix(spec, f"{prefix}.", "") if bare_embedding in tensors.names else spec


def _replace_prefix(spec: DecoderSpec, old: str, new: str) -> DecoderSpec:
    """Return the spec with `new` in place of `old` at the start of its tensors' names."""
    rename = partial(rename_tensors, old=old, new=new)
    outside_layers = {field: rename(getattr(spec, field)) for field in ("names", "head", "layer_inputs")}
    return replace(spec.map_blocks(rename), **outside_layers)


def rename_tensors(value: Any, old: str, new: str) -> Any:
    """Return a name, or whatever holds names, with `new` in place of `old` at the start of each."""
    if isinstance(value, str):
        return new + value.removeprefix(old) if value.startswith(old) else value
    if isinstance(value, Block | Head | Latent | LayerInputs | RelativeBias | WeightNames):
        return replace(value, **{field: rename_tensors(each, old, new) for field, each in vars(value).items()})
    return tuple(rename_tensors(each, old, new) for each in value) if type(value) is tuple else value


def _match_stacked_experts(spec: DecoderSpec, tensors: Tensors, stored: Iterable[str]) -> DecoderSpec:
    """Use GGUF's or transformers 5's own names for the experts, if they are stored so instead of as the family says."""
    stacked = (name for name in stored if name.endswith(".experts.down_proj"))
    match: Callable[[ExpertsBlock], ExpertsBlock]
    if tensors.checkpoint.is_gguf:
        match = partial(_with_gguf_names, tensors)
    elif down := min(stacked, default=None):
        match = partial(_with_stacked_names, spec.hidden_size, tensors, down.removesuffix("experts.down_proj"))
    else:
        return spec
    return spec.map_blocks(lambda block: match(block) if isinstance(block, ExpertsBlock) else block)


def _with_gguf_names(tensors: Tensors, block: ExpertsBlock) -> ExpertsBlock:
    """Return the block with GGUF's names inside its layer. There, the gate's rows are apart or come first."""
    layer = re.sub(r"(layers\.[^.]+\.).*", r"\1", block.up)
    router, gate, up, gate_up, down = (
        f"{layer}ffn_{name}.weight" for name in ("gate_inp", "gate_exps", "up_exps", "gate_up_exps", "down_exps")
    )
    block = replace(block, router=router, down=down, interleaved=False, transposed=False)
    if any(name.endswith(gate_up.removeprefix(layer)) for name in tensors.names):
        return replace(block, gate=None, up=gate_up)
    return replace(block, gate=gate if block.gated else None, up=up)


def _with_stacked_names(hidden_size: int, tensors: Tensors, one_prefix: str, block: ExpertsBlock) -> ExpertsBlock:
    """Return the block with the names that transformers 5 has in memory. `one_prefix` is that of some layer."""
    layer, prefix = re.findall(r"\d+", one_prefix)[0], re.sub(r"\d+", "{}", one_prefix)
    up, down = f"{prefix}experts.{'gate_up_proj' if block.gated else 'up_proj'}", f"{prefix}experts.down_proj"
    if block.up == up:  # a method that packs a matrix stores it by output, and under another name
        return replace(block, transposed=block.transposed and up.format(layer) in tensors.checkpoint.tensor_names)
    block = cast(ExpertsBlock, rename_tensors(block, block.up.partition("experts.")[0], prefix))
    block = replace(block, router=_stacked_router(block, prefix, layer, tensors), gate=None, up=up, down=down)
    return replace(block, transposed=_is_stored_by_input(block, layer, hidden_size, tensors.checkpoint))


def _stacked_router(block: ExpertsBlock, prefix: str, layer: str, tensors: Tensors) -> str:
    """Return the name that the router has beside stacked experts: the family's own, or one of transformers' two."""
    routers = (block.router, f"{prefix}gate.weight", f"{prefix}router.weight")
    return next((name for name in routers if name.format(layer) in tensors.names), block.router)


def _is_stored_by_input(block: ExpertsBlock, layer: str, hidden_size: int, checkpoint: Checkpoint) -> bool:
    """Whether stacked experts are [experts, inputs, outputs], which only their shapes can tell.

    Qwen3-VL was published so, and is saved again either way.
    """
    names = [name.format(layer) for name in (block.up, block.down)]
    shapes = [checkpoint.read(name).shape[1:] for name in names if name in checkpoint.tensor_names]
    return shapes == [(hidden_size, 2 * block.mlp_size), (block.mlp_size, hidden_size)]


def _match_tied_head(spec: DecoderSpec, tensors: Tensors) -> DecoderSpec:
    """Find a tied table under either of its names. If both are stored and differ, untie them, as transformers does."""
    embedding, head = f"{spec.names.embedding}.weight", f"{spec.names.head}.weight"
    if not spec.tied_head or head not in tensors.names:
        return spec
    if embedding not in tensors.names:
        return replace(spec, names=replace(spec.names, embedding=spec.names.head))
    shape = (spec.vocab_size, spec.hidden_size)
    if any(tensors.format_of(name, shape, is_table=True) for name in (embedding, head)):
        return replace(spec, tied_head=False)
    if torch.equal(tensors.checkpoint.read(embedding), tensors.checkpoint.read(head)):
        return spec
    logger.warning("config.json ties %s to %s, but they differ, so both are used.", head, embedding)
    return replace(spec, tied_head=False)


def _match_mtp_head(spec: DecoderSpec, tensors: Tensors) -> DecoderSpec | None:
    """Return the spec with its head for multi-token prediction as that is stored, or None if it is not.

    Fine-tuning often drops the head. Before the weights are downloaded, it is taken to be there.
    """
    head = spec.mtp
    if head is None or (tensors.names and f"{head.projection}.weight" not in tensors.names):
        return None
    stored = (name for name in tensors.names if name.startswith(head.prefix))
    layers = _match_stacked_experts(spec.mtp_spec, tensors, stored).blocks
    return _match_formats(replace(spec, mtp=replace(head, layers=layers)), tensors)


def _match_formats(spec: DecoderSpec, tensors: Tensors) -> DecoderSpec:
    """Return the spec with the format of each matrix that the checkpoint has quantized."""
    shapes, formats, inexact = tensor_shapes(spec), {}, set()
    for module in quantizable_modules(spec):
        *stack, rows, columns = shapes[module.weight]
        shape = (*stack, columns, rows) if module.transposed else (*stack, rows, columns)
        if weight_format := tensors.format_of(module.weight, shape, module.is_table):
            if module.expert and module.transposed and module.weight in tensors.checkpoint.tensor_names:
                raise UnsupportedError(f"{module.weight} is both quantized and transposed, which our decoder lacks")
            formats[module.weight] = weight_format
            if tensors.needs_rounding(module.weight, shape):
                inexact.add(module.weight)
    if not formats:
        return spec
    return replace(spec, quantization=Quantization(tensors.method, formats, frozenset(formats), frozenset(inexact)))
