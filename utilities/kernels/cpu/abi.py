"""The structures and constants of csrc/abi.h, which says what each field means.

A test compiles assertions on every size, offset and value here, so the two files cannot drift apart.
"""

from __future__ import annotations

import ctypes
from typing import Any, get_args

import torch

from utilities.kernels.interface import Activation

Index = ctypes.c_int64
Pointer = ctypes.c_void_p
Float = ctypes.c_float

PANEL_WIDTH = 32
# The values of the enums, in order. Each element also has the torch type that it is stored in.
ELEMENTS = {
    "fp32": torch.float32,
    "fp16": torch.float16,
    "bf16": torch.bfloat16,
    "quantized": torch.int32,
    "int16": torch.int16,
}
ACTIVATIONS = get_args(Activation)
GGML_TYPES: tuple[str, ...] = ("q8_0", "q4_0", "q4_1", "q5_0", "q5_1", "q2_k", "q3_k", "q4_k", "q5_k", "q6_k")
GGML_TYPES += ("iq4_nl", "iq4_xs", "mxfp4", "nvfp4")
CODEBOOK_NAMES = ("none", "fp4", "iq4")


def element_number(dtype: torch.dtype) -> int:
    return list(ELEMENTS.values()).index(dtype)


def _fields(kind: Any, names: str) -> list[tuple[str, Any]]:
    """Declare several fields of one type, as a line of C++ does."""
    return [(name, kind) for name in names.split()]


class AdapterRun(ctypes.Structure):
    _fields_ = (("lora_slots", Pointer), *_fields(Index, "begin end sampled_begin sampled_end"))


class Batch(ctypes.Structure):
    _fields_ = (
        *_fields(Index, "tokens sequences sampled page_table_width adapter_runs"),
        *_fields(Pointer, "token_ids positions first_rows page_table sampled_rows long_context runs"),
        *_fields(Pointer, "state_pages loaded_states saved_states rope_offsets given_rows"),
        *_fields(Pointer, "last_seen token_types position_ids"),
    )


class Rows(ctypes.Structure):
    _fields_ = (("data", Pointer), *_fields(Index, "width stride only_sampled"))


class Format(ctypes.Structure):
    _fields_ = (
        *_fields(Index, "element is_adapter min_input_bits bits group_depth block_depth zero"),
        *_fields(Index, "has_zeros has_mins has_group_scales has_group_mins codebook"),
    )


class WeightRows(ctypes.Structure):
    _fields_ = (("data", Pointer), ("row_bytes", Index), ("gate", Pointer))


class Weights(ctypes.Structure):
    _fields_ = (*_fields(WeightRows, "values scales zeros mins group_scales group_mins"),)


class Quantized(ctypes.Structure):
    _fields_ = (
        *_fields(Index, "outputs depth bits group_depth block_depth"),
        *_fields(Pointer, "levels scales mins zeros group_scales group_mins"),
    )


class FloatWeights(ctypes.Structure):
    _fields_ = (("rows", WeightRows), *_fields(Index, "element inputs"), ("importance", Pointer))


class GgmlBlocks(ctypes.Structure):
    _fields_ = (("rows", WeightRows), ("type", Index))


class PackedLevels(ctypes.Structure):
    _fields_ = (
        *_fields(Pointer, "words input_order"),
        *_fields(Index, "output_stride word_stride bits inputs is_awq"),
    )


class Exceptions(ctypes.Structure):
    _fields_ = (("data", Pointer), *_fields(Index, "room count"))


class Matrix(ctypes.Structure):
    _fields_ = (
        *_fields(Pointer, "data bias input_order input_scales"),
        *_fields(Index, "panels depth gated"),
        ("format", Format),
        ("exceptions", Exceptions),
        ("kernel", Pointer),
        *_fields(Index, "panel_bytes rounded_width"),
    )


class LoraWeights(ctypes.Structure):
    _fields_ = (*_fields(Matrix, "down up"),)


class Embed(ctypes.Structure):
    _fields_ = (*_fields(Matrix, "tokens positions types"), ("out", Rows), ("scale", Float))


class Given(ctypes.Structure):
    _fields_ = (*_fields(Rows, "otherwise out"), ("first_column", Index))


class Norm(ctypes.Structure):
    _fields_ = (
        *_fields(Rows, "input out residual"),
        *_fields(Pointer, "weight bias"),
        *_fields(Index, "size groups subtract_mean"),
        ("eps", Float),
    )


class Linear(ctypes.Structure):
    _fields_ = (
        *_fields(Rows, "input out residual reduced rounded"),
        ("matrix", Matrix),
        *_fields(Index, "lora_slot activation"),
        *_fields(Float, "scale clip soft_cap"),
    )


class Experts(ctypes.Structure):
    _fields_ = (
        *_fields(Rows, "input out residual router_logits choices sorted hidden rounded reduced"),
        *_fields(Pointer, "up down"),
        ("lora_slot", Index),
        *_fields(Pointer, "choice_bias expert_scales"),
        *_fields(Index, "top_k renormalize sigmoid groups top_groups activation"),
        *_fields(Float, "scale eps"),
    )


class Multiply(ctypes.Structure):
    _fields_ = (*_fields(Rows, "input gate out residual"), ("activation", Index), ("scale", Float))


class Rotation(ctypes.Structure):
    _fields_ = (("out", Rows), *_fields(Pointer, "frequencies long_frequencies axes"), ("scale", Float))


class Attention(ctypes.Structure):
    _fields_ = (
        *_fields(Rows, "queries keys values rotation out relative_bias"),
        *_fields(Pointer, "cache slopes sinks"),
        *_fields(Index, "page_stride group groups element heads kv_heads head_dim window lookahead"),
        *_fields(Float, "scale soft_cap tuning_period tuning_strength tuning_offset"),
    )


class State(ctypes.Structure):
    _fields_ = (("memory", Pointer), *_fields(Index, "page_size offset"))


class Convolve(ctypes.Structure):
    _fields_ = (*_fields(Rows, "input out weights"), ("state", State), *_fields(Index, "taps activation"))


class Scan(ctypes.Structure):
    _fields_ = (
        *_fields(Rows, "queries keys values steps strengths out"),
        *_fields(Pointer, "log_rates step_bias skip"),
        ("state", State),
        *_fields(Index, "heads key_heads key_dim value_dim"),
        ("eps", Float),
    )


class KeepSampled(ctypes.Structure):
    _fields_ = (*_fields(Rows, "input out"),)


class Instruction(ctypes.Structure):
    _fields_ = (("kind", Index), ("arguments", Pointer))


# The operations, in the order of the enum `Kind`.
KINDS = (Embed, Given, Norm, Linear, Experts, Multiply, Rotation, Attention, Convolve, Scan, KeepSampled)


class SamplingBatch(ctypes.Structure):
    _fields_ = (
        *_fields(Pointer, "logits filters draws edits edit_bounds masks mask_numbers results"),
        *_fields(Index, "rows vocabulary stride mask_bytes"),
    )


# The functions of csrc/step.cpp, with their arguments. None returns anything.
FUNCTIONS: dict[str, list[Any]] = {
    "find_peaks": [ctypes.POINTER(FloatWeights), Index, Pointer, Index],
    "round_weights": [ctypes.POINTER(FloatWeights), ctypes.POINTER(Quantized), Index],
    "read_ggml_blocks": [ctypes.POINTER(GgmlBlocks), ctypes.POINTER(Quantized), Index],
    "repack_levels": [ctypes.POINTER(PackedLevels), ctypes.POINTER(Quantized), Index],
    "choose_kernel": [ctypes.POINTER(Matrix)],
    "pack_panels": [ctypes.POINTER(Matrix), ctypes.POINTER(Weights), Index, Index, Index],
    "run_step": [ctypes.POINTER(Instruction), Index, ctypes.POINTER(Batch), Index],
    "multiply_rows": [ctypes.POINTER(Matrix), Pointer, Pointer, Pointer, Index, Index, Index],
    "sample_rows": [ctypes.POINTER(SamplingBatch), Index],
}
