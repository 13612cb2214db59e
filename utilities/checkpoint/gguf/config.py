"""Translate a GGUF model's metadata, and its tensors' names, back into transformers' terms."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

from utilities.errors import LoadError

Config = dict[str, Any]

MODEL_TYPES = {
    **{name: name for name in "gemma2 granite granitemoe llama mpt olmo2 olmoe phi3 qwen2 qwen3 smollm3".split()},
    "gemma3": "gemma3_text",
    "qwen3moe": "qwen3_moe",
}
# In these, llama.cpp's converter has interleaved the two halves of each head's queries and keys.
INTERLEAVED = ("granite", "granitemoe", "llama", "smollm3")
GEMMAS = ("gemma2", "gemma3")
# Gemma's largest models, known by their layers, scale attention by the hidden size and not by the head's.
GEMMA_27B_LAYERS = {"gemma2": 46, "gemma3": 62}

LLAMA_MODULES = {
    "token_embd": "model.embed_tokens",
    "output_norm": "model.norm",
    "output": "lm_head",
    "attn_norm": "input_layernorm",
    "attn_q": "self_attn.q_proj",
    "attn_k": "self_attn.k_proj",
    "attn_v": "self_attn.v_proj",
    "attn_q_norm": "self_attn.q_norm",
    "attn_k_norm": "self_attn.k_norm",
    "attn_output": "self_attn.o_proj",
    "post_attention_norm": "post_attention_layernorm",
    "ffn_norm": "post_attention_layernorm",
    "ffn_gate": "mlp.gate_proj",
    "ffn_up": "mlp.up_proj",
    "ffn_down": "mlp.down_proj",
    "post_ffw_norm": "post_feedforward_layernorm",
}
GEMMA_MODULES = LLAMA_MODULES | {"ffn_norm": "pre_feedforward_layernorm"}
MODULES = {
    "gemma2": GEMMA_MODULES,
    "gemma3": GEMMA_MODULES,
    "phi3": LLAMA_MODULES | {"attn_qkv": "self_attn.qkv_proj", "ffn_up": "mlp.gate_up_proj"},
    "mpt": {
        "token_embd": "transformer.wte",
        "position_embd": "transformer.wpe",
        "output_norm": "transformer.norm_f",
        "output": "lm_head",
        "attn_norm": "norm_1",
        "attn_qkv": "attn.Wqkv",
        "attn_q_norm": "attn.q_ln",
        "attn_k_norm": "attn.k_ln",
        "attn_output": "attn.out_proj",
        "ffn_norm": "norm_2",
        "ffn_up": "ffn.up_proj",
        "ffn_down": "ffn.down_proj",
    },
}
TENSOR_NAME = re.compile(r"(blk\.(?P<layer>\d+)\.)?(?P<module>\w+)\.(?P<part>weight|bias|scale)")
ROPE_TENSORS = ("rope_freqs.weight", "rope_factors_short.weight", "rope_factors_long.weight")
# Keys that repeat what other keys, or the tensors, say. The last stands for either of two keys of config.json, of which
# transformers reads only one. llama.cpp ignores it in these architectures, and derives the factor from YaRN's.
HARMLESS_KEYS = {"vocab_size", "attention.value_length", "rope.scaling.finetuned", "rope.scaling.yarn_attn_factor"}
IMAGE_KEYS = ("vision.", "mm.")  # Google's own files of Gemma 3 describe the encoder that is in another file
# The keys outside an architecture's own by which llama.cpp changes what its weights mean.
TRANSFORM_KEYS = ("prism.",)


class Architecture:
    """One GGUF model. Its errors are sentences that lack the file's name at their start."""

    def __init__(self, metadata: Mapping[str, Any], tensors: Mapping[str, Any]) -> None:
        self._name = name = metadata["general.architecture"]
        if metadata.get("general.type") == "adapter":
            raise LoadError("is a LoRA adapter. Serve its base model, with the adapter in peft's format")
        if name not in MODEL_TYPES:
            raise LoadError(
                f"has the architecture {name!r}, and from GGUF we load only {', '.join(sorted(MODEL_TYPES))}. Use the "
                "model's safetensors checkpoint"
            )
        if "blk.0.ffn_gate.0.weight" in tensors:
            raise LoadError("has its experts in a layout that llama.cpp too has dropped. Use a newer GGUF file")
        if transform := next((key for key in metadata if key.startswith(TRANSFORM_KEYS)), None):
            raise LoadError(f"sets {transform}, which we do not read. Use a GGUF file whose weights are not rotated")
        self._tensors = tensors
        self._unread = {key.removeprefix(f"{name}."): metadata[key] for key in metadata if key.startswith(f"{name}.")}
        self._hidden, self._layers = self._take("embedding_length"), self._take("block_count")
        self._context, self._heads = self._take("context_length"), self._take("attention.head_count")
        self._kv_heads = self._take("attention.head_count_kv", self._heads)
        self._head_dim = self._take("attention.key_length", self._hidden // self._heads)

    def config(self) -> Config:
        """Return the model's config.json. Call it once."""
        config = {
            "model_type": MODEL_TYPES[self._name],
            "vocab_size": int(self._tensors["token_embd.weight"].shape[-1]),
            "tie_word_embeddings": "output.weight" not in self._tensors,
            "torch_dtype": self._dtype(),
            "quantization_config": {"quant_method": "gguf"},
            **(self._mpt() if self._name == "mpt" else self._llama()),
        }
        if self._take("attention.causal", True) is False:
            config["is_causal"] = False
        unread = {key for key, value in self._unread.items() if value and not key.startswith(IMAGE_KEYS)}
        if unknown := sorted(unread - HARMLESS_KEYS):
            raise LoadError(f"sets {self._name}.{unknown[0]}, which we do not read. Use its safetensors checkpoint")
        return config

    def parts_of(self, tensor: Any) -> list[Any]:
        """Return the tensors that transformers has for one of the file's. The converter's --fuse-qkv joins three."""
        rows = {"q": self._heads * self._head_dim} | dict.fromkeys("kv", self._kv_heads * self._head_dim)
        is_fused = re.search(r"\.attn_qkv\.(weight|bias)", tensor.name) and tensor.shape[-1] == sum(rows.values())
        if not is_fused or "attn_qkv" in MODULES.get(self._name, LLAMA_MODULES):
            return [tensor]
        parts, offset = [], tensor.data_offset
        for letter, count in rows.items():
            shape, size = tensor.shape.copy(), tensor.n_bytes * count // sum(rows.values())
            shape[-1] = count
            name = tensor.name.replace("qkv", letter)
            parts.append(tensor._replace(name=name, shape=shape, n_bytes=size, data_offset=offset))
            offset += size
        return parts

    def name_of(self, tensor_name: str) -> str | None:
        """Return a tensor's name in transformers, or None if it is in the config. The experts keep GGUF's names."""
        if tensor_name in ROPE_TENSORS:
            return None
        parts, modules = TENSOR_NAME.fullmatch(tensor_name), MODULES.get(self._name, LLAMA_MODULES)
        if parts is None or parts["module"] not in modules:
            return tensor_name
        layers = "transformer.blocks" if self._name == "mpt" else "model.layers"
        prefix = f"{layers}.{parts['layer']}." if parts["layer"] else ""
        return f"{prefix}{modules[parts['module']]}.{parts['part']}"

    def changes_to(self, tensor_name: str) -> Config:
        """Return what llama.cpp's converter did to a tensor, which reading it must undo."""
        if self._name in INTERLEAVED and re.search(r"\.attn_[qk]\.(weight|bias)", tensor_name):
            return {"interleaved_head_dim": self._head_dim}
        if self._name in GEMMAS and tensor_name.endswith("norm.weight"):
            return {"added": 1}
        return {}

    def _take(self, key: str, *default: Any) -> Any:
        """Return a setting, and count it as read. GGUF has a number in fp32, so 1e-05 has to be rounded back."""
        value = self._unread.pop(key, *default)
        if isinstance(value, list) and len(set(value)) == 1 and not key.endswith("pattern"):  # one for each layer
            value = value[0]
        return float(f"{value:.7g}") if isinstance(value, float) else value

    def _dtype(self) -> str:
        """Return the type for what is not quantized. A GPU also computes in it, and Gemma's values overflow fp16."""
        types = {tensor.tensor_type.name for tensor in self._tensors.values()}
        if "BF16" in types or self._name in GEMMAS:
            return "bfloat16"
        return "float32" if types == {"F32"} else "float16"

    def _has(self, name: str) -> bool:
        return f"blk.0.{name}" in self._tensors

    def _mpt(self) -> Config:
        alibi_bias_max = self._take("attention.max_alibi_bias", 0)
        attention = {
            "alibi": bool(alibi_bias_max),
            "alibi_bias_max": int(alibi_bias_max or 8),
            "clip_qkv": self._take("attention.clamp_kqv", None),
            "qk_ln": self._has("attn_q_norm.weight"),
        }
        if self._kv_heads != self._heads:
            attention |= {"attn_type": "grouped_query_attention", "kv_n_heads": self._kv_heads}
        self._take("feed_forward_length", None)  # the converter writes four times the hidden size, whatever it is
        return {
            "d_model": self._hidden,
            "n_heads": self._heads,
            "n_layers": self._layers,
            "max_seq_len": self._context,
            "norm_eps": self._take("attention.layer_norm_epsilon"),
            "no_bias": not self._has("attn_qkv.bias"),
            "attn_config": attention,
            "ffn_config": {
                "ffn_type": "mptmlp",
                "ffn_hidden_size": int(self._tensors["blk.0.ffn_up.weight"].shape[-1]),
            },
        }

    def _llama(self) -> Config:
        """Return the config of Llama or of one of its descendants."""
        config = {
            "hidden_size": self._hidden,
            "intermediate_size": self._take("feed_forward_length"),
            "num_hidden_layers": self._layers,
            "num_attention_heads": self._heads,
            "num_key_value_heads": self._kv_heads,
            "head_dim": self._head_dim,
            "max_position_embeddings": self._context,
            "rms_norm_eps": self._take("attention.layer_norm_rms_epsilon"),
            "attention_bias": self._has("attn_q.bias") or self._has("attn_qkv.bias"),
            "mlp_bias": self._has("ffn_up.bias"),
            "pad_token_id": None,
            **self._rope(),
            **self._experts(),
        }
        if self._name in GEMMAS:
            return config | self._gemma()
        if self._name.startswith("granite"):
            if self._take("rope.scaling.finetuned", True) is False:
                raise LoadError("is a Granite without RoPE, which we lack. Use its safetensors checkpoint")
            # Granite 4's converter also describes the kinds of layer that its dense models do not have.
            for key in [key for key in self._unread if key.startswith(("ssm.", "expert_shared_"))]:
                self._take(key)
            return config | {
                "attention_multiplier": self._take("attention.scale", self._head_dim**-0.5),
                "embedding_multiplier": self._take("embedding_scale", 1.0),
                "residual_multiplier": self._take("residual_scale", 1.0),
                "logits_scaling": self._take("logit_scale", 1.0),
            }
        if self._name == "phi3":
            return config | {"sliding_window": self._take("attention.sliding_window", 0) or None}
        if self._name == "smollm3":
            has_rope = self._take("attention.rope_pattern", [(index + 1) % 4 > 0 for index in range(self._layers)])
            return config | {"no_rope_layers": list(map(int, has_rope))}
        return config

    def _gemma(self) -> Config:
        is_largest = self._layers == GEMMA_27B_LAYERS[self._name]
        is_gemma_2 = self._name == "gemma2"  # whose first files leave these settings to llama.cpp's defaults
        window = self._take("attention.sliding_window", 4096 if is_gemma_2 else None)
        period = 2 if is_gemma_2 else 6
        is_local = [bool(window) and (index + 1) % period != 0 for index in range(self._layers)]
        config = {
            "query_pre_attn_scalar": self._hidden // self._heads if is_largest else self._head_dim,
            "sliding_window": window,
            "layer_types": ["sliding_attention" if local else "full_attention" for local in is_local],
            "attn_logit_softcapping": self._take("attn_logit_softcapping", 50.0 if is_gemma_2 else None),
            "final_logit_softcapping": self._take("final_logit_softcapping", 30.0 if is_gemma_2 else None),
        }
        if not is_gemma_2:
            config["rope_local_base_freq"] = self._take("rope.freq_base_swa", 10000.0)
        return config

    def _experts(self) -> Config:
        count, used = self._take("expert_count", 0), self._take("expert_used_count", 0)
        if not count:
            return {}
        if self._name in ("qwen3moe", "olmoe"):
            config = {"num_experts": count, "norm_topk_prob": self._name == "qwen3moe"}
            if self._name == "qwen3moe":
                config["moe_intermediate_size"] = self._take("expert_feed_forward_length")
        else:
            config = {"model_type": "mixtral" if self._name == "llama" else "granitemoe", "num_local_experts": count}
        return config | {"num_experts_per_tok": used}

    def _rope(self) -> Config:
        config = {"rope_theta": self._take("rope.freq_base", 10000.0)}
        if (columns := self._take("rope.dimension_count", self._head_dim)) != self._head_dim:
            config["partial_rotary_factor"] = columns / self._head_dim
        factor = self._take("rope.scaling.factor", self._take("rope.scale_linear", 0)) or 1.0
        kind = self._take("rope.scaling.type", "none" if factor == 1 else "linear")
        original = self._take("rope.scaling.original_context_length", self._context)
        plain, short, long = (
            self._tensors[name].data.tolist() if name in self._tensors else None for name in ROPE_TENSORS
        )
        if plain:  # Llama 3's scaling, stored as a divisor for each frequency, which is what LongRoPE's config can say
            short, long, original = plain, plain, self._context
        if short:
            self._take("rope.scaling.attn_factor", None)  # it follows from the two lengths
            scaling = {"type": "longrope", "short_factor": short, "long_factor": long}
            return config | {"rope_scaling": scaling, "original_max_position_embeddings": original}
        if kind == "yarn":
            stated = {
                "beta_fast": self._take("rope.scaling.yarn_beta_fast", None),
                "beta_slow": self._take("rope.scaling.yarn_beta_slow", None),
                "truncate": self._take("rope.scaling.yarn_truncate", None),
            }
            scaling = {"rope_type": kind, "factor": factor, "original_max_position_embeddings": original}
            return config | {"rope_scaling": scaling | {key: stated[key] for key in stated if stated[key] is not None}}
        if kind == "linear":
            return config | {"rope_scaling": {"rope_type": kind, "factor": factor}}
        if kind != "none":
            raise LoadError(f"has the RoPE scaling {kind!r} without its factors. Use its safetensors checkpoint")
        return config
