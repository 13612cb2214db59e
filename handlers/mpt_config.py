"""MPT's config.json, with llm-foundry's keys and defaults. transformers' MPT config drops or rejects many of them."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from typing import Annotated, Any, ClassVar, Literal

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    NegativeInt,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    ValidationError,
    field_validator,
    model_validator,
)
from transformers import PretrainedConfig

from utilities.checkpoint.reader import Checkpoint
from utilities.errors import LoadError, describe_validation_error
from utilities.model.spec import unsupported

logger = logging.getLogger(__name__)

# The low-precision norms differ only under autocast, and Triton's only in speed.
NormType = Annotated[
    Literal["layernorm", "low_precision_layernorm", "rmsnorm", "low_precision_rmsnorm", "triton_rmsnorm"],
    BeforeValidator(lambda name: str(name).lower()),
]


class Section(BaseModel):
    """A part of the config. A null stands for the default, and an unknown key is refused."""

    model_config = ConfigDict(extra="forbid", frozen=True)
    ignored_keys: ClassVar[tuple[str, ...]] = ()  # known to leave the logits as they are

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls_and_ignored_keys(cls, section: Any) -> Any:
        if not isinstance(section, dict):
            return section
        return {key: value for key, value in section.items() if value is not None and key not in cls.ignored_keys}


class DailRopeConfig(Section):
    ignored_keys = ("xpos_scale_base",)

    type: str = "original"
    pos_idx_in_fp32: bool = True


class HfRopeConfig(Section):
    type: str = "no_scaling"
    factor: PositiveFloat = 1.0
    low_freq_factor: PositiveFloat | None = None  # these three are for `llama3`
    high_freq_factor: PositiveFloat | None = None
    original_max_position_embeddings: PositiveInt | None = None


class TemperatureTuningConfig(Section):
    floor_scale: PositiveFloat = 8192
    attn_scale: float = 0.0


class LayerAttentionConfig(Section):
    """The keys of `attn_config` that both the model and a block override may set."""

    sliding_window_size: int = Field(default=-1, ge=-1)  # how many keys before its own a query sees, or -1 for all
    attn_temperature_tuning: TemperatureTuningConfig = TemperatureTuningConfig()


class AttentionConfig(LayerAttentionConfig):
    ignored_keys = ("attn_pdrop", "attn_uses_sequence_id", "seq_parallel_world_size")  # for training

    attn_type: Literal["multihead_attention", "multiquery_attention", "grouped_query_attention"] = "multihead_attention"
    attn_impl: str = "flash"
    kv_n_heads: PositiveInt | None = None
    kv_dim: PositiveInt | None = None
    fused_qkv: bool = True
    clip_qkv: NonNegativeFloat = 0  # 0 turns it off
    softmax_scale: float | None = None
    attn_logit_softcapping: PositiveFloat | None = None
    qk_ln: bool = False
    qk_gn: bool = False
    # These two are the QK norms' own. llm-foundry does not hand them the model's `norm_type` or `norm_eps`.
    norm_type: NormType = "low_precision_layernorm"
    norm_eps: NonNegativeFloat = 1e-5
    alibi: bool
    alibi_bias_max: float = 8
    rope: bool = False
    rope_theta: PositiveFloat = 10000
    rope_impl: str = "dail"
    rope_dail_config: DailRopeConfig = DailRopeConfig()
    rope_hf_config: HfRopeConfig = HfRopeConfig()
    nope: Literal[False] = False  # only a block override may set it
    prefix_lm: Literal[False] = False


class AttentionOverride(LayerAttentionConfig):
    nope: bool = False  # the layer has no position encoding
    reuse_kv_layer_idx: NegativeInt | None = None  # both count back from the layer itself
    reuse_kv_x_layer_idx: NegativeInt | None = None


class BlockOverride(Section):
    attn_config: AttentionOverride = AttentionOverride()


class BlockOrder(Section):
    """A run of layers: one kind of layer or a list of runs, repeated."""

    name: str | None = None
    order: Sequence[BlockOrder] | None = None
    repeat: NonNegativeInt = 1

    def expand(self) -> list[str]:
        """Return the name of each layer's kind."""
        if self.name is not None and self.order is None:
            return [self.name] * self.repeat
        if self.order is not None and self.name is None:
            return [name for run in self.order for name in run.expand()] * self.repeat
        raise LoadError("config.json: each entry of block_overrides should have either a name or an order")


class BlockOverrides(BlockOrder):
    overrides: dict[str, BlockOverride]


class FfnConfig(Section):
    ignored_keys = ("fc_type",)  # llm-foundry overwrites it with the model's

    ffn_type: Literal["mptmlp", "mptglu"] = "mptmlp"
    ffn_hidden_size: PositiveInt | None = None
    ffn_act_fn: dict[str, Any] = {"name": "gelu"}  # a function of torch.nn.functional, and its arguments


class LinearConfig(Section):
    ignored_keys = ("bias", "device")  # llm-foundry overwrites them

    name: Literal["torch", "te"] = "torch"  # Transformer Engine's layer has the same tensors


class MptConfig(Section):
    """The whole config. Unknown keys at this level are ignored, as llm-foundry ignores them."""

    model_config = ConfigDict(extra="ignore")

    d_model: PositiveInt
    n_heads: PositiveInt
    n_layers: PositiveInt
    max_seq_len: PositiveInt
    vocab_size: PositiveInt
    head_dim: PositiveInt | None = None
    expansion_ratio: PositiveFloat = 4
    learned_pos_emb: bool = True
    no_bias: bool
    attention_bias: bool | None = None  # of the QKV projections, where it overrules `no_bias`
    norm_type: NormType = "low_precision_layernorm"
    norm_eps: NonNegativeFloat | None = None
    layer_norm_epsilon: NonNegativeFloat = 1e-5  # transformers' name for `norm_eps`
    fuse_norm_attn_norm: bool = False
    logit_scale: float | Literal["inv_sqrt_d_model"] = 1.0
    final_logit_softcapping: PositiveFloat | None = None
    tie_word_embeddings: bool = True
    attn_config: AttentionConfig
    ffn_config: FfnConfig = FfnConfig()
    fc_type: LinearConfig = LinearConfig()
    block_overrides: BlockOverrides | None = None

    @field_validator("fc_type", mode="before")
    @classmethod
    def _accept_a_bare_name(cls, fc_type: Any) -> Any:
        return {"name": fc_type} if isinstance(fc_type, str) else fc_type

    @property
    def has_learned_positions(self) -> bool:
        """ALiBi and RoPE overrule `learned_pos_emb`, which published checkpoints leave on."""
        return self.learned_pos_emb and not (self.attn_config.alibi or self.attn_config.rope)

    @property
    def has_qkv_bias(self) -> bool:
        return not self.no_bias if self.attention_bias is None else self.attention_bias

    @property
    def effective_norm_eps(self) -> float:
        return self.layer_norm_epsilon if self.norm_eps is None else self.norm_eps

    def layer_configs(self) -> list[AttentionOverride]:
        """Return each layer's settings: those of its block override, laid over the model's."""
        default = self.attn_config.model_dump(include=set(LayerAttentionConfig.model_fields))
        kinds = {"default": AttentionOverride(**default)}
        if self.block_overrides is None:
            return [kinds["default"]] * self.n_layers
        for name, override in self.block_overrides.overrides.items():
            if name == "default":
                raise LoadError("config.json: block_overrides.overrides cannot redefine 'default'")
            kinds[name] = AttentionOverride(**_overlay(default, override.attn_config.model_dump(exclude_unset=True)))
        names = self.block_overrides.expand()
        if len(names) != self.n_layers:
            raise LoadError(f"config.json: block_overrides lists {len(names)} layers, but n_layers is {self.n_layers}")
        if undefined := sorted(set(names) - kinds.keys()):
            raise LoadError(f"config.json: block_overrides.overrides does not define {undefined[0]!r}")
        return [kinds[name] for name in names]


def read_mpt_config(checkpoint: Checkpoint) -> MptConfig:
    """Parse a checkpoint's config. An unknown key or choice raises `unsupported`, and a bad value a `LoadError`."""
    config = dict(checkpoint.config)
    attention = _without_transformers_keys(config.get("attn_config") or {})
    # llm-foundry and transformers disagree on these two defaults, so the tensors decide.
    if config.get("no_bias") is None:
        config["no_bias"] = "transformer.blocks.0.ffn.up_proj.bias" not in checkpoint.tensor_names
    if attention.get("alibi") is None:
        attention["alibi"] = _implies_alibi(checkpoint)
    try:
        return MptConfig.model_validate(config | {"attn_config": attention})
    except ValidationError as error:
        problem = error.errors()[0]
        if problem["type"] in ("extra_forbidden", "literal_error"):
            raise unsupported(".".join(map(str, problem["loc"])), problem["input"]) from None
        raise LoadError(f"config.json: {describe_validation_error(error)}") from None


def _implies_alibi(checkpoint: Checkpoint) -> bool:
    """Whether a config that does not mention ALiBi has it, as transformers assumes and llm-foundry does not."""
    attention = checkpoint.config.get("attn_config") or {}
    if attention.get("rope") or "transformer.wpe.weight" in checkpoint.tensor_names:
        return False
    # Without a table of positions, llm-foundry can load only a config that says it has none.
    is_saved_by_transformers = "model_type" in attention
    return is_saved_by_transformers or checkpoint.config.get("learned_pos_emb", True) is not False


def _without_transformers_keys(attention: dict[str, Any]) -> dict[str, Any]:
    """Return a copy of `attn_config` without what transformers adds when its own MPT class saves one.

    That class makes the section a config of its own, with a `model_type` and, in some versions, every key that any
    config has. Which keys those are depends on the version, so one that the installed version lacks gets a warning.
    """
    if "model_type" not in attention:
        return dict(attention)
    added = attention.keys() - {*AttentionConfig.model_fields, *AttentionConfig.ignored_keys}
    generic = PretrainedConfig().to_dict()
    if unknown := sorted(key for key in added if key not in generic and not key.startswith("_")):
        logger.warning("transformers saved these keys in attn_config, and they have no effect: %s.", ", ".join(unknown))
    return {key: value for key, value in attention.items() if key not in added}


def _overlay(base: dict[str, Any], changes: dict[str, Any]) -> dict[str, Any]:
    """Return `base` with the changes, which may set only some keys of a nested section."""
    return base | {
        key: _overlay(base[key], value) if isinstance(value, dict) else value for key, value in changes.items()
    }
