"""What a family says about a checkpoint: the decoder's shape, and the names of its weights."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from utilities.errors import LoadError, UnsupportedError
from utilities.kernels.interface import Activation, Attention, HeadShape, Rope

# By the names that transformers' configs use.
ACTIVATIONS: dict[str, Activation] = {
    "relu": "relu",
    "silu": "silu",
    "swish": "silu",
    "gelu": "gelu",
    "gelu_fast": "gelu_tanh",
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
}


@dataclass(frozen=True)
class WeightNames:
    """The checkpoint's name for each module, without `.weight` or `.bias`. `{}` stands for the layer's index.

    Naming an optional module is what adds it to the model.
    """

    embedding: str
    attention_norm: str
    qkv: tuple[str] | tuple[str, str, str]  # one fused module, or three
    attention_output: str
    mlp_norm: str | None  # None where the MLP reads the output of the attention's norm
    mlp_up: str
    mlp_down: str
    final_norm: str
    head: str
    mlp_gate: str | None = None
    positions: str | None = None  # learned position embeddings
    embedding_norm: str | None = None
    qk_norms: tuple[str, str] | None = None


@dataclass(frozen=True)
class Layout:
    """How a checkpoint's matrices differ from the decoder's. Loading undoes it, so the kernels know one layout."""

    transposed: bool = False  # a layer's weights are [inputs, outputs]
    qkv_by_group: bool = False  # each KV head's queries, key and value stand together, not [queries | keys | values]
    adjacent_pairs: bool = False  # RoPE pairs column 2i of a head with 2i + 1


@dataclass(frozen=True)
class LayerSpec:
    """What may differ from one layer to the next. The sizes of the heads may not."""

    attention: Attention
    rope: Rope | None = None

    def __post_init__(self) -> None:
        heads, kv_heads, head_dim = self.attention.heads, self.attention.kv_heads, self.attention.head_dim
        if kv_heads < 1 or heads % kv_heads:
            raise LoadError(f"config.json: {heads} attention heads cannot share {kv_heads} KV heads evenly")
        if self.rope and not 0 < 2 * len(self.rope.frequencies) <= head_dim:
            raise LoadError(f"config.json: RoPE must turn 2 to {head_dim} columns of a head")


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
    qk_norm_per_head: bool = False  # otherwise a QK norm spans all heads
    clip_qkv: float = math.inf
    logit_scale: float = 1.0
    layout: Layout = Layout()

    def __post_init__(self) -> None:
        shapes = {(layer.attention.heads, layer.attention.kv_heads, layer.attention.head_dim) for layer in self.layers}
        if len(shapes) != 1:
            raise LoadError("config.json: there should be at least 1 layer, and all with heads of the same shape")

    @property
    def head_shape(self) -> HeadShape:
        return self.layers[0].attention

    @property
    def qkv_widths(self) -> tuple[int, int, int]:
        return self.head_shape.query_width, self.head_shape.kv_width, self.head_shape.kv_width

    @property
    def reachable_positions(self) -> float:
        """How far `option.max_model_len` may raise `max_positions`. With ALiBi alone there is no limit."""
        if self.names.positions:
            return self.max_positions
        limits = [int(self.max_positions * layer.rope.stretch) for layer in self.layers if layer.rope]
        return min(limits, default=math.inf)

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
