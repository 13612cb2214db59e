"""What a family says about a checkpoint: the decoder's shape, and where its weights are."""

from __future__ import annotations

import math
from dataclasses import dataclass

from utilities.errors import LoadError, UnsupportedError
from utilities.kernels.interface import Activation, Attention, Rope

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
    """Module names, without `.weight` or `.bias`. `{}` stands for the layer's number.

    An optional module that is named is part of the model.
    """

    embedding: str
    attention_norm: str
    qkv: tuple[str] | tuple[str, str, str]  # one fused module, or three
    attention_output: str
    mlp_norm: str | None  # None where the MLP reads the attention's norm
    mlp_up: str
    mlp_down: str
    final_norm: str
    head: str
    mlp_gate: str | None = None
    positions: str | None = None
    embedding_norm: str | None = None
    qk_norms: tuple[str, str] | None = None


@dataclass(frozen=True)
class Layout:
    """How a checkpoint's matrices differ from the decoder's. It is undone as they are loaded."""

    transposed: bool = False  # a layer's weights are [inputs, outputs]
    qkv_by_group: bool = False  # each KV head's queries, key and value stand together, not [queries | keys | values]
    adjacent_pairs: bool = False  # RoPE turns column 2i of a head with 2i + 1


@dataclass(frozen=True)
class DecoderSpec:
    names: WeightNames
    vocab_size: int
    hidden_size: int
    mlp_size: int
    layers: int
    max_positions: int
    attention: Attention
    activation: Activation
    norm_eps: float
    rms_norm: bool
    tied_head: bool
    rope: Rope | None = None
    norm_bias: bool = False
    qkv_bias: bool = False
    attention_output_bias: bool = False
    mlp_bias: bool = False
    head_bias: bool = False
    parallel_residual: bool = False  # the MLP reads the layer's input, not the attention's result
    qk_norm_per_head: bool = False
    clip_qkv: float = math.inf
    logit_scale: float = 1.0
    layout: Layout = Layout()
    int8: bool = False  # its matrices are quantized as they are loaded

    def __post_init__(self) -> None:
        heads, kv_heads = self.attention.heads, self.attention.kv_heads
        if kv_heads < 1 or heads % kv_heads:
            raise LoadError(f"config.json: {heads} attention heads cannot share {kv_heads} KV heads evenly")
        if self.rope and not 0 < 2 * len(self.rope.frequencies) <= self.attention.head_dim:
            raise LoadError(f"config.json: RoPE must turn 2 to {self.attention.head_dim} columns of a head")

    @property
    def qkv_widths(self) -> tuple[int, int, int]:
        kv_width = self.attention.kv_heads * self.attention.head_dim
        return self.attention.heads * self.attention.head_dim, kv_width, kv_width

    @property
    def reachable_positions(self) -> float:
        """How far an option may raise `max_positions`. With ALiBi alone there is no end."""
        if self.rope:
            return int(self.max_positions * self.rope.stretch)
        return self.max_positions if self.names.positions else math.inf


def activation_named(name: str, key: str) -> Activation:
    if name not in ACTIVATIONS:
        raise unsupported(key, name, f"it has {', '.join(ACTIVATIONS)}")
    return ACTIVATIONS[name]


def unsupported(key: str, value: object, hint: str = "") -> UnsupportedError:
    suffix = f" ({hint})" if hint else ""
    return UnsupportedError(f"the config sets {key} to {value!r}, which our decoder does not implement{suffix}")


def require_defaults(config: object, **defaults: object) -> None:
    for key, default in defaults.items():
        if getattr(config, key, default) != default:
            raise unsupported(key, getattr(config, key))
