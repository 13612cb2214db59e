"""What a family says about a checkpoint: the decoder's shape, and where its weights are."""

from __future__ import annotations

import math
from dataclasses import dataclass

from utilities.errors import LoadError
from utilities.kernels.interface import Activation, Attention, Rope

ACTIVATIONS: dict[str, Activation] = {
    "relu": "relu",
    "silu": "silu",
    "swish": "silu",
    "gelu": "gelu",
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
    qkv: tuple[str] | tuple[str, str, str]  # one module whose rows are [queries | keys | values], or three
    attention_output: str
    mlp_norm: str
    mlp_up: str
    mlp_down: str
    final_norm: str
    head: str
    mlp_gate: str | None = None
    positions: str | None = None
    qk_norms: tuple[str, str] | None = None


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
    attention_bias: bool = False
    mlp_bias: bool = False
    qk_norm_per_head: bool = False
    clip_qkv: float = math.inf
    logit_scale: float = 1.0

    def __post_init__(self) -> None:
        heads, kv_heads = self.attention.heads, self.attention.kv_heads
        if kv_heads < 1 or heads % kv_heads:
            raise LoadError(f"config.json: {heads} attention heads cannot share {kv_heads} KV heads evenly")
        if self.rope and 2 * len(self.rope.frequencies) != self.attention.head_dim:
            raise LoadError("config.json: RoPE must turn whole heads, so no partial_rotary_factor or odd head_dim")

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
        raise unsupported(key, name, f"use one of {', '.join(ACTIVATIONS)}")
    return ACTIVATIONS[name]


def unsupported(key: str, value: object, hint: str = "") -> LoadError:
    return LoadError(f"config.json sets {key} to {value!r}, which is not implemented{hint and ': ' + hint}")
