"""What a family says about a checkpoint: the decoder's shape, and the names of its weights."""

from __future__ import annotations

import math
from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import dataclass, replace

from utilities.errors import LoadError, UnsupportedError
from utilities.kernels.cache import CacheSpec, HeadShape
from utilities.kernels.interface import Activation, Attention, Rope, Routing
from utilities.quantization.formats import WeightFormat

# By the names that transformers' configs use.
ACTIVATIONS: dict[str, Activation] = {
    "relu": "relu",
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
    final_norm: str
    head: str
    mlp_gate: str | None = None
    positions: str | None = None  # learned position embeddings
    embedding_norm: str | None = None
    qk_norms: tuple[str, str] | None = None
    attention_output_norm: str | None = None  # these two act on a block's result, before the residual is added
    mlp_output_norm: str | None = None
    lone_query: str | None = None  # for a layer that computes no keys or values, where `qkv` is one fused module


@dataclass(frozen=True)
class ExpertsSpec:
    """A mixture of experts, which takes the place of the MLP in the layers that have `has_experts`.

    Its names are those of whole tensors, with `{}` for the layer's index. Where each expert has tensors of its own, a
    second `{}` stands for the expert's. Otherwise a tensor holds all the experts, along its first dimension.
    """

    routing: Routing
    mlp_size: int  # of one expert
    router: str
    gate: str | None  # None where `up` holds the gate's rows, and then its own
    up: str
    down: str

    def __post_init__(self) -> None:
        experts, top_k = self.routing.experts, self.routing.top_k
        if not 1 <= top_k <= experts:
            raise LoadError(f"config.json: a token should go to 1 to {experts} experts, got {top_k}")

    @property
    def is_stacked(self) -> bool:
        return self.up.count("{}") == 1


@dataclass(frozen=True)
class Layout:
    """How a checkpoint's matrices differ from the decoder's. Loading undoes it, so the kernels know one layout."""

    transposed: bool = False  # a layer's weights are [inputs, outputs]
    qkv_by_group: bool = False  # the fused QKV is stored as [q ... q k v] for each KV head
    interleaved_rope: bool = False  # RoPE pairs column 2i of a head with 2i + 1, as GPT-J's does
    fused_gate_up: bool = False  # `mlp_up` holds the gate's rows, and then its own
    norm_offset: float = 0.0  # is added to each norm's weight


@dataclass(frozen=True)
class NormSpec:
    """A kind of norm: LayerNorm, or RMSNorm."""

    eps: float
    rms: bool
    bias: bool


@dataclass(frozen=True)
class LayerSpec:
    """What may differ from one layer to the next. The sizes of the heads may not."""

    attention: Attention
    rope: Rope | None = None
    has_experts: bool = False
    kv_cache_from: int | None = None  # an earlier layer whose keys and values this one reads, having none of its own
    kv_input_from: int | None = None  # an earlier layer whose input this one computes its keys and values from

    def __post_init__(self) -> None:
        heads, kv_heads, head_dim = self.attention.heads, self.attention.kv_heads, self.attention.head_dim
        if kv_heads < 1 or heads % kv_heads:
            raise LoadError(f"config.json: {heads} attention heads cannot share {kv_heads} KV heads evenly")
        if self.rope and not 0 < 2 * len(self.rope.frequencies) <= head_dim:
            raise LoadError(f"config.json: RoPE must turn 2 to {head_dim} columns of a head")


@dataclass(frozen=True)
class Quantization:
    """Which of a model's matrices are quantized, whether by the checkpoint's maker or at load."""

    name: str  # for logs and reports, such as `int4` or `AWQ`
    formats: Mapping[str, WeightFormat]  # by the tensor's name. The others stay in floating point
    stored: frozenset[str] = frozenset()  # the tensors that the checkpoint has quantized


@dataclass(frozen=True)
class DecoderSpec:
    """A model's architecture, in the terms of our decoder. Each family translates its config into one."""

    names: WeightNames
    vocab_size: int
    hidden_size: int
    mlp_size: int
    layers: Sequence[LayerSpec]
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
    qk_norm: NormSpec | None = None  # the kind of the QK norms, if it is not that of the others
    qk_norm_per_head: bool = False  # otherwise a QK norm spans all heads
    clip_qkv: float = math.inf
    embedding_scale: float = 1.0
    residual_scale: float = 1.0  # multiplies each block's result before the residual is added
    logit_scale: float = 1.0
    logit_soft_cap: float | None = None
    experts: ExpertsSpec | None = None
    layout: Layout = Layout()
    quantization: Quantization | None = None  # loading sets it, and not the family

    def __post_init__(self) -> None:
        shapes = {(layer.attention.heads, layer.attention.kv_heads, layer.attention.head_dim) for layer in self.layers}
        if len(shapes) != 1:
            raise LoadError("config.json: there should be at least 1 layer, and all with heads of the same shape")
        if self.residual_scale != 1 and (self.names.attention_output_norm or self.names.mlp_output_norm):
            raise unsupported("residual_scale", self.residual_scale, "beside norms on the blocks' results")
        for index, layer in enumerate(self.layers):
            for source in (layer.kv_cache_from, layer.kv_input_from):
                if source is not None and not 0 <= source < index:
                    raise LoadError(f"config.json: layer {index} can reuse only an earlier layer, got {source}")

    @property
    def norm(self) -> NormSpec:
        return NormSpec(self.norm_eps, self.rms_norm, self.norm_bias)

    @property
    def head_shape(self) -> HeadShape:
        return self.layers[0].attention

    @property
    def qkv_widths(self) -> tuple[int, int, int]:
        return self.head_shape.query_width, self.head_shape.kv_width, self.head_shape.kv_width

    @property
    def caches(self) -> list[CacheSpec]:
        """The cache of each layer that has its own. One that later layers read too has the widest of their windows."""
        owners: list[int] = []
        caches: dict[int, CacheSpec] = {}
        for index, layer in enumerate(self.layers):
            owners.append(index if layer.kv_cache_from is None else owners[layer.kv_cache_from])
            readers = caches.get(owners[-1], layer.attention.cache), layer.attention.cache
            caches[owners[-1]] = max(readers, key=lambda cache: cache.window or math.inf)
        return list(caches.values())

    @property
    def activation_width(self) -> int:
        """An estimate of how many activations a token has at once."""
        width = 6 * self.hidden_size + 2 * sum(self.qkv_widths) + 3 * self.mlp_size
        if self.experts:  # a token has a row for each expert that it goes to
            width += self.experts.routing.top_k * (3 * self.experts.mlp_size + 3 * self.hidden_size)
        return width

    @property
    def cached_layers(self) -> int:
        """How many layers have a KV cache of their own."""
        return sum(layer.kv_cache_from is None for layer in self.layers)

    @property
    def max_window(self) -> int | None:
        """How many keys the widest layer sees, or None if some layer has no sliding window."""
        windows = [layer.attention.window for layer in self.layers]
        return None if None in windows else max(filter(None, windows))

    @property
    def long_rope_after(self) -> int | None:
        """The length beyond which LongRoPE gives a whole sequence other frequencies, if the model has it."""
        return next((layer.rope.long_after for layer in self.layers if layer.rope and layer.rope.long_after), None)

    @property
    def reachable_positions(self) -> float:
        """How far `option.max_model_len` may raise `max_positions`. With ALiBi alone there is no limit."""
        if self.names.positions:
            return self.max_positions
        limits = [int(self.max_positions * layer.rope.stretch) for layer in self.layers if layer.rope]
        return min(limits, default=math.inf)

    def format_of(self, tensor_name: str) -> WeightFormat | None:
        """Return the format that this tensor is held in, or None for floating point."""
        return self.quantization.formats.get(tensor_name) if self.quantization else None

    def with_experts(self, experts: ExpertsSpec, layers: Container[int] | None = None) -> DecoderSpec:
        """Return this spec with the experts in place of the MLP: in the layers with these indices, or in all."""
        changed = [
            replace(layer, has_experts=layers is None or index in layers) for index, layer in enumerate(self.layers)
        ]
        return replace(self, experts=experts, layers=changed)

    def map_layers(self, change: Callable[[LayerSpec], LayerSpec]) -> DecoderSpec:
        """Return this spec with every layer changed. Layers that were alike still share one `LayerSpec`."""
        changed = {layer: change(layer) for layer in dict.fromkeys(self.layers)}
        return replace(self, layers=[changed[layer] for layer in self.layers])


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
