"""What a family says about a checkpoint: the decoder's blocks and its head, and the names of their weights."""

from __future__ import annotations

import math
from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain, count

from utilities.errors import LoadError, UnsupportedError
from utilities.kernels.cache import AnyCacheSpec, CacheSpec
from utilities.kernels.interface import UNLIMITED_WINDOW, Activation, Attention, Rope
from utilities.model.blocks.attention import AttentionBlock
from utilities.model.blocks.base import Block, Mixer
from utilities.model.blocks.experts import ExpertsBlock
from utilities.model.blocks.layer_input import LayerInputs
from utilities.model.blocks.mlp import MlpBlock
from utilities.model.heads.base import Head
from utilities.model.heads.language_model import LanguageModelHead
from utilities.model.images import ImageInputs
from utilities.model.modules import NormSpec, Quantization
from utilities.model.mtp import MtpHead
from utilities.quantization.formats import WeightFormat

# By the names that transformers' configs use.
ACTIVATIONS: dict[str, Activation] = {
    "relu": "relu",
    "relu2": "relu2",
    "silu": "silu",
    "swish": "silu",
    "gelu": "gelu",
    "gelu_fast": "gelu_tanh",
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "quick_gelu": "quick_gelu",
}


@dataclass(frozen=True)
class WeightNames:
    """The checkpoint's name for each module, without `.weight` or `.bias`. `{}` stands for the layer's index.

    Naming an optional module is what adds it to the model.
    """

    embedding: str
    attention_norm: str | None
    qkv: tuple[str] | tuple[str, str, str]  # one fused module, or three
    attention_output: str
    mlp_norm: str | None  # without one, a parallel MLP reads the output of the attention's norm
    mlp_up: str
    mlp_down: str
    final_norm: str | None
    head: str = ""
    mlp_gate: str | None = None
    positions: str | None = None  # learned position embeddings
    embedding_norm: str | None = None
    qk_norms: tuple[str, str] | None = None
    attention_output_norm: str | None = None  # these two act on a block's result, before the residual is added
    mlp_output_norm: str | None = None
    lone_query: str | None = None  # for a layer that computes no keys or values, where `qkv` is one fused module
    token_types: str | None = None  # embeddings that tell the two texts of a pair apart


@dataclass(frozen=True)
class Layout:
    """How a checkpoint's matrices differ from the decoder's. Loading undoes it, so the kernels know one layout."""

    transposed: bool = False  # a layer's weights are [inputs, outputs]
    qkv_by_group: bool = False  # the fused QKV is stored as [q ... q k v] for each KV head
    interleaved_rope: bool = False  # RoPE pairs column 2i of a head with 2i + 1, as GPT-J's does
    fused_gate_up: bool = False  # `mlp_up` holds the gate's rows, and then its own
    norm_offset: float = 0.0  # is added to each norm's weight


@dataclass(frozen=True)
class LayerSpec:
    """The short way to write the usual layer's two blocks: attention, and then an MLP.

    Their names, their biases and the MLP's size come from the `DecoderSpec`.
    """

    attention: Attention
    rope: Rope | None = None
    experts: ExpertsBlock | None = None  # instead of the MLP, with its norms and its activation
    kv_cache_from: int | None = None  # an earlier layer whose keys and values this one reads, having none of its own
    kv_input_from: int | None = None  # an earlier layer whose input this one computes its keys and values from


@dataclass(frozen=True)
class DecoderSpec:
    """A model's architecture, in the terms of our decoder. Each family translates its config into one.

    A layer is a list of blocks, or a `LayerSpec`, which stands for two. Only `blocks` reads a `LayerSpec` and the
    fields that fill it in, and everything else reads `blocks`.
    """

    names: WeightNames
    vocab_size: int
    hidden_size: int
    mlp_size: int
    layers: Sequence[LayerSpec | Sequence[Block]]
    max_positions: int
    activation: Activation
    norm_eps: float
    rms_norm: bool
    tied_head: bool  # the head's weight is the embedding table
    norm_bias: bool = False
    qkv_bias: bool = False
    attention_output_bias: bool = False
    mlp_bias: bool = False
    head_bias: bool = False
    parallel_residual: bool = False  # the MLP reads the layer's input, not the attention's result
    post_norm: bool = False  # the attention's and the MLP's norms follow the residual's addition, as BERT's do
    qk_norm: NormSpec | None = None  # the kind of the QK norms, if it is not that of the others
    qk_norm_per_head: bool = False  # otherwise a QK norm spans all heads
    clip_qkv: float = math.inf
    embedding_scale: float = 1.0
    token_types: int = 0  # the rows of that table
    # RoBERTa's learned positions follow this token's id. The token itself has that position, and is not counted.
    padding_id: int | None = None
    is_bidirectional: bool = False  # a text is computed whole, and its tokens see each other. See `in_both_directions`
    residual_scale: float = 1.0  # multiplies each block's result before the residual is added
    logit_scale: float = 1.0
    logit_soft_cap: float | None = None
    head: Head | None = None  # instead of the language-model head
    layout: Layout = Layout()
    quantization: Quantization | None = None  # loading sets it, and not the family
    layer_inputs: LayerInputs | None = None
    mtp: MtpHead | None = None  # the head for multi-token prediction that the checkpoint may have
    images: ImageInputs | None = None  # loading sets it, for a multimodal checkpoint whose images are served

    def __post_init__(self) -> None:
        for index, blocks in enumerate(self.blocks):
            for block in blocks:
                if self.residual_scale != 1 and block.output_norm:
                    raise unsupported("residual_scale", self.residual_scale, "beside norms on the blocks' results")
                for source in (block.cache_from, block.input_from) if isinstance(block, Mixer) else ():
                    if source is not None and not 0 <= source < index:
                        raise LoadError(f"config.json: layer {index} can reuse only an earlier layer, got {source}")
        if not self.caches:
            raise LoadError("config.json: there should be at least 1 layer")
        # States are held in the KV cache's pages, and a sequence that goes back to one needs all the keys before it.
        has_states = len(self.kv_caches) < len(self.caches)
        if has_states and {cache.window for cache in self.kv_caches} != {None}:
            raise UnsupportedError("it has recurrent layers and no attention, or attention with a sliding window")

    @cached_property
    def blocks(self) -> Sequence[Sequence[Block]]:
        """Each layer's blocks."""
        return [self._write_out(layer) if isinstance(layer, LayerSpec) else layer for layer in self.layers]

    @cached_property
    def effective_head(self) -> Head:
        tied_to = self.names.embedding if self.tied_head else None
        usual = LanguageModelHead(self.names.head, tied_to, self.head_bias, self.logit_scale, self.logit_soft_cap)
        return self.head or usual

    @cached_property
    def mtp_spec(self) -> DecoderSpec:
        """The decoder that has the layers of `mtp` for its own."""
        assert self.mtp is not None
        return replace(self, layers=self.mtp.layers, mtp=None, images=None)

    @cached_property
    def mixers(self) -> Sequence[Mixer]:
        return [block for blocks in self.blocks for block in blocks if isinstance(block, Mixer)]

    @cached_property
    def ropes(self) -> Sequence[Rope]:
        return list(dict.fromkeys(mixer.rope for mixer in self.mixers if mixer.rope))

    @cached_property
    def cache_numbers(self) -> Sequence[int]:
        """Which of `caches` each of `mixers` uses."""
        if self.is_bidirectional:  # no keys outlast their layer, so all layers take turns with one cache
            return [0] * len(self.mixers)
        unused = count()
        by_layer: list[list[int]] = []
        for blocks in self.blocks:
            sources = [block.cache_from for block in blocks if isinstance(block, Mixer)]
            by_layer.append([next(unused) if source is None else by_layer[source][0] for source in sources])
        return list(chain(*by_layer))

    @cached_property
    def caches(self) -> Sequence[AnyCacheSpec]:
        """The cache of each mixer that has its own, in order."""
        caches: dict[int, AnyCacheSpec] = {}
        for mixer, number in zip(self.mixers, self.cache_numbers, strict=True):
            caches[number] = _shared_cache(caches[number], mixer.cache) if number in caches else mixer.cache
        if self.is_bidirectional:
            return [replace(cache, window=None) for cache in caches.values() if isinstance(cache, CacheSpec)]
        return list(caches.values())

    @cached_property
    def has_experts(self) -> bool:
        return any(isinstance(block, ExpertsBlock) for blocks in self.blocks for block in blocks)

    @property
    def kv_caches(self) -> Sequence[CacheSpec]:
        return [cache for cache in self.caches if isinstance(cache, CacheSpec)]

    @property
    def norm(self) -> NormSpec:
        return NormSpec(self.norm_eps, self.rms_norm, self.norm_bias)

    @property
    def activation_width(self) -> int:
        """An estimate of how many activations a token has at once, in the layer where it has most."""
        widths = [sum(block.activation_width(self.hidden_size) for block in blocks) for blocks in self.blocks]
        layer_inputs = 3 * len(self.layers) * self.layer_inputs.size if self.layer_inputs else 0
        return 6 * self.hidden_size + max(widths) + layer_inputs

    @property
    def image_width(self) -> int:
        """The width of the row that a step is given for each token of an image."""
        return (1 + self.images.deepstack_layers) * self.hidden_size if self.images else 0

    @property
    def long_rope_after(self) -> int | None:
        """The length beyond which LongRoPE gives a whole sequence other frequencies, if the model has it."""
        return next((rope.long_after for rope in self.ropes if rope.long_after), None)

    @property
    def reachable_positions(self) -> float:
        """How far `option.max_model_len` may raise `max_positions`. With ALiBi alone there is no limit."""
        if self.names.positions:
            return self.max_positions
        return min((int(self.max_positions * rope.stretch) for rope in self.ropes), default=math.inf)

    def format_of(self, tensor_name: str) -> WeightFormat | None:
        """Return the format that this tensor is held in, or None for floating point."""
        return self.quantization.formats.get(tensor_name) if self.quantization else None

    def with_experts(self, experts: ExpertsBlock, indices: Container[int] | None = None) -> DecoderSpec:
        """Return this spec with the experts in place of the MLP: in the layers with these indices, or in all."""
        return self.map_layers(lambda layer: replace(layer, experts=experts), indices)

    def with_mixers(self, layer_types: Sequence[str], mixers: Mapping[str, Mixer | None]) -> DecoderSpec:
        """Return this spec with each layer's attention replaced by the mixer for its type, which takes over its norm.

        A type whose mixer is None keeps the attention.
        """
        layers = []
        for layer_type, (attention, *others) in zip(layer_types, self.blocks, strict=True):
            if layer_type not in mixers:
                raise unsupported("layer_types", layer_type)
            mixer = mixers[layer_type]
            layers.append([replace(mixer, norm=attention.norm) if mixer else attention, *others])
        return replace(self, layers=layers)

    def in_both_directions(self) -> DecoderSpec:
        """Return this spec with attention that reaches as far ahead as it does back. It writes every layer out."""

        def look_ahead(block: Block) -> Block:
            if not isinstance(block, Mixer):
                return block
            if (
                not isinstance(block, AttentionBlock)
                or block.cache_from is not None
                or block.attention.slopes is not None
            ):
                raise UnsupportedError("it looks in both directions, and not all its layers are plain attention")
            lookahead = (block.attention.window or UNLIMITED_WINDOW) - 1
            return replace(block, attention=replace(block.attention, lookahead=lookahead))

        return replace(self.map_blocks(look_ahead), is_bidirectional=True)

    def map_layers(
        self, change: Callable[[LayerSpec], LayerSpec], indices: Container[int] | None = None
    ) -> DecoderSpec:
        """Return this spec with its `LayerSpec`s changed: those with these indices, or all."""
        layers = [
            change(layer) if isinstance(layer, LayerSpec) and (indices is None or index in indices) else layer
            for index, layer in enumerate(self.layers)
        ]
        return replace(self, layers=layers)

    def map_blocks(self, change: Callable[[Block], Block]) -> DecoderSpec:
        """Return this spec with every layer written out, and every block changed. Blocks that were alike stay so."""
        changed = {block: change(block) for block in dict.fromkeys(chain(*self.blocks))}
        return replace(self, layers=[[changed[block] for block in blocks] for blocks in self.blocks])

    def _write_out(self, layer: LayerSpec) -> list[Block]:
        """Return the blocks that a `LayerSpec` stands for."""
        names, layout = self.names, self.layout
        attention = AttentionBlock(
            layer.attention,
            qkv=names.qkv if layer.kv_cache_from is None else (names.lone_query or names.qkv[0],),
            output=names.attention_output,
            norm=names.attention_norm,
            output_norm=names.attention_output_norm,
            rope=layer.rope,
            cache_from=layer.kv_cache_from,
            input_from=layer.kv_input_from,
            qkv_bias=self.qkv_bias,
            output_bias=self.attention_output_bias,
            clip_qkv=self.clip_qkv,
            qk_norms=names.qk_norms,
            qk_norm=self.qk_norm,
            qk_norm_per_head=self.qk_norm_per_head,
            qkv_by_group=layout.qkv_by_group,
            interleaved_rope=layout.interleaved_rope,
        )
        mlp_names = names.mlp_up, names.mlp_down, names.mlp_gate
        mlp = replace(
            layer.experts or MlpBlock(self.mlp_size, *mlp_names, layout.fused_gate_up, self.mlp_bias),
            activation=self.activation,
            norm=names.mlp_norm,
            output_norm=names.mlp_output_norm,
            parallel=self.parallel_residual,
        )
        blocks: list[Block] = [attention, mlp]
        return [replace(each, norm=None, stream_norm=each.norm) for each in blocks] if self.post_norm else blocks


def _shared_cache(first: AnyCacheSpec, second: AnyCacheSpec) -> CacheSpec:
    """Return the cache that serves two readers, which is the one with the wider window."""
    if not (isinstance(first, CacheSpec) and isinstance(second, CacheSpec)):
        raise LoadError("config.json: only layers with attention can share a cache")
    if replace(first, window=second.window) != second:
        raise LoadError("config.json: layers that share a KV cache should have heads of the same shape")
    return max(first, second, key=lambda cache: cache.window or math.inf)


def find_activation(name: str, key: str) -> Activation:
    """Return the activation that a config calls `name` under `key`, or raise `unsupported`."""
    if name not in ACTIVATIONS:
        raise unsupported(key, name, f"it has {', '.join(ACTIVATIONS)}")
    return ACTIVATIONS[name]


def unsupported(key: str, value: object, hint: str = "") -> UnsupportedError:
    """Build the error for a config value that our decoder lacks. Raising it hands the model to transformers."""
    suffix = f" ({hint})" if hint else ""
    return UnsupportedError(f"the config sets {key} to {value!r}, which our decoder does not implement{suffix}")


def require_defaults(config: object, **defaults: object) -> None:
    """Raise `unsupported` if the config sets any of these keys to another value."""
    for key, default in defaults.items():
        if getattr(config, key, default) != default:
            raise unsupported(key, getattr(config, key))
