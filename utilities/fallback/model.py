"""Load a checkpoint into transformers' own classes, and run it as a function from tokens to logits."""

from __future__ import annotations

import inspect
import logging
import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any, NamedTuple

import torch

from utilities.checkpoint.pretrained import (
    check_loaded_model,
    folder_for_transformers,
    generating_class,
    transformers_config,
    version_advice,
)
from utilities.checkpoint.reader import Checkpoint
from utilities.errors import LoadError, one_line
from utilities.fallback.dtype import should_widen_to_fp32
from utilities.fallback.kernel_weight import KernelWeight
from utilities.fallback.matrices import Kernels, MatrixMover, move_to_kernels
from utilities.fallback.memory import copy_out_of_files
from utilities.fallback.placeholders import matrices_left_in_files
from utilities.fallback.quick_modules import shorten_modules
from utilities.kernels.cpu.eager import EagerCpuBackend
from utilities.model.positions import rope_stretch
from utilities.settings import Settings

logger = logging.getLogger(__name__)

# Architectures differ in what they call the cache argument of `forward`, and the context length in their config.
CACHE_ARGUMENTS = ("cache", "past_key_values", "cache_params", "state")
CONTEXT_LENGTH_KEYS = ("max_position_embeddings", "max_seq_len", "seq_length", "max_sequence_length")
DEFAULT_POSITIONS = 2048  # for a model that states no context length, because its positions are relative or absent
MAX_REASON_LENGTH = 600
MAX_UNREPORTED_SHARE = 0.1  # of the weights, that option.quantize may leave as they are


class Past(NamedTuple):
    """What a model has computed of one sequence."""

    length: int  # how many tokens it covers
    cache: Any  # None for a model that keeps no cache
    encoder_outputs: Any  # None for a model with no encoder


class TransformersModel:
    """One interface over decoder-only, recurrent and encoder-decoder models, for one sequence at a time."""

    def __init__(
        self, checkpoint: Checkpoint, settings: Settings, device: torch.device, kernels: Kernels | None = None
    ) -> None:
        model = _load_model(checkpoint, settings, device, kernels)
        if kernels and isinstance(kernels.backend, EagerCpuBackend):
            shorten_modules(model, kernels.backend)
        if kernels and kernels.quantize:
            _report_unquantized(model)
        self.module = model
        self._forward_parameters = inspect.signature(model.forward).parameters
        self._cache_argument = next(
            (name for name in CACHE_ARGUMENTS if name in self._forward_parameters), "past_key_values"
        )
        first_layer_is_offloaded = model.device.type == "meta"
        self.device: torch.device = device if first_layer_is_offloaded else model.device
        self.compute_dtype: torch.dtype = model.dtype
        self.dtype: torch.dtype = kernels.backend.dtype if kernels else model.dtype  # of the unquantized matrices
        self.quantize = kernels.quantize if kernels else None
        # Inference mode makes each of torch's operations cheaper, but some quantizers' tensors fail in it.
        self.without_gradients: Callable[[], Any] = torch.inference_mode if kernels else torch.no_grad
        self.backend = kernels.backend if kernels else None
        place = f"the {self.backend.description}" if self.backend else self.device
        self.description = f"transformers' {type(model).__name__} on {place}"

        config = model.config.get_text_config(decoder=True)
        self.text_config = config
        # Unless it is told, the Bamba of transformers 5 rotates every new token as if it were the first.
        self._needs_position_ids = "position_ids" in self._forward_parameters and hasattr(config, "rope_parameters")
        if getattr(config, "attn_logit_softcapping", None):
            model.set_attn_implementation("eager")  # the default of transformers 4 leaves the soft cap out
        stated = stated_positions(config)
        self.positions: int = stated or DEFAULT_POSITIONS
        self.reachable_positions: float = int(stated * rope_stretch(config)) if stated else math.inf
        self.hidden_size: int = getattr(config, "hidden_size", 1)
        self.cache_bytes_per_token = _estimate_cache_bytes_per_token(config, self.compute_dtype)
        self.decoder_start = _decoder_start_tokens(model.generation_config) if model.config.is_encoder_decoder else ()

        probe_tokens = list(self.decoder_start) or [0]
        _, probe_logits = self.extend(None, probe_tokens, source=probe_tokens, rows=1)
        self.vocab_size: int = probe_logits.shape[1]

    def extend(
        self, past: Past | None, tokens: list[int], source: Sequence[int], rows: int
    ) -> tuple[Past, torch.Tensor]:
        """Run the model up to the end of `tokens`, and return its new state and the logits of the last `rows` tokens.

        `past`, if given, covers all of the tokens but the last. The model updates it in place, so it cannot be used
        again. `source` is the encoder's input.
        """
        inputs: dict[str, Any] = {"use_cache": True}
        start = 0
        if past is not None and past.cache is not None:
            start = past.length
            inputs[self._cache_argument] = past.cache
        if "logits_to_keep" in self._forward_parameters:
            inputs["logits_to_keep"] = rows
        if "cache_position" in self._forward_parameters:
            inputs["cache_position"] = self._cache_positions(start, len(tokens))
        if start > 0 and self._needs_position_ids:
            inputs["position_ids"] = torch.arange(start, len(tokens), device=self.device)[None]

        new_ids = torch.tensor([tokens[start:]], device=self.device)
        with self.without_gradients():
            if self.decoder_start:
                encoder_outputs = self._encode(source) if past is None else past.encoder_outputs
                output = self.module(decoder_input_ids=new_ids, encoder_outputs=encoder_outputs, **inputs)
            else:
                encoder_outputs = None
                output = self.module(input_ids=new_ids, **inputs)
        # A copy, so that the logits of the other rows can be freed.
        logits = output.logits[0, -rows:].to(self.device, copy=True)
        return Past(len(tokens), output.get(self._cache_argument), encoder_outputs), logits

    def _cache_positions(self, start: int, end: int) -> torch.Tensor:
        positions = torch.arange(start, end, device=self.device)
        if start > 0 and self._cache_argument == "cache_params":
            # The Mamba of transformers 4 pads a prompt to the width of its convolution.
            positions += getattr(self.module.config, "conv_kernel", 0)
        return positions

    def _encode(self, source: Sequence[int]) -> Any:
        encoder = self.module.get_encoder()
        return encoder(input_ids=torch.tensor([source], device=self.device))


def stated_positions(config: Any) -> int | None:
    """Return the context length that a transformers config states, or None if it states none."""
    for key in CONTEXT_LENGTH_KEYS:
        if length := getattr(config, key, None):
            return int(length)
    return None


def load_pretrained(
    model_class: Any,
    checkpoint: Checkpoint,
    settings: Settings,
    device: torch.device | None = None,
    kernels: Kernels | None = None,
    **options: Any,
) -> Any:
    """Call `from_pretrained`, and refuse a checkpoint that transformers would not load faithfully.

    The model is moved to `kernels` or to `device`, if there is one. It no longer depends on the checkpoint's files.
    """
    dtype = "auto" if settings.dtype == "auto" else getattr(torch, settings.dtype)
    mover = MatrixMover(kernels) if kernels else None
    with _as_load_error(checkpoint):
        config = transformers_config(checkpoint, settings.trust_remote_code)
        with (
            folder_for_transformers(checkpoint, settings.trust_remote_code) as folder,
            matrices_left_in_files(checkpoint, mover) if mover else nullcontext(),
        ):
            model, loading_info = model_class.from_pretrained(
                folder,
                config=config,
                dtype=kernels.backend.compute_dtype if kernels else dtype,
                trust_remote_code=settings.trust_remote_code,
                output_loading_info=True,
                **options,
            )
            check_loaded_model(checkpoint, model, loading_info)
            if mover:
                mover.move_all(model)
            elif device:
                model.to(device)
            copy_out_of_files(model, options.get("offload_folder"))
    model.name_or_path = model.config.name_or_path = str(checkpoint.folder)
    return model.eval()


def _load_model(checkpoint: Checkpoint, settings: Settings, device: torch.device, kernels: Kernels | None) -> Any:
    """Load the class that generates text for this checkpoint, onto `device` or wherever option.device_map says."""
    with _as_load_error(checkpoint):
        config = transformers_config(checkpoint, settings.trust_remote_code)
        model_class = generating_class(checkpoint, config)
        if settings.load_format == "dummy":
            dtype = checkpoint.stated_dtype if settings.dtype == "auto" else getattr(torch, settings.dtype)
            model = model_class.from_config(config, dtype=dtype, trust_remote_code=settings.trust_remote_code)
            if kernels:
                move_to_kernels(model, kernels)
            return model.eval() if kernels else model.to(device).eval()
    if kernels:
        return load_pretrained(model_class, checkpoint, settings, kernels=kernels)
    if settings.places_layers:
        return _load_across_devices(model_class, checkpoint, settings)
    if "quantization_config" in checkpoint.config:  # a quantized model cannot be moved once it is loaded
        return load_pretrained(model_class, checkpoint, settings, device_map=device)
    if device.type == "cpu" and settings.dtype == "auto" and should_widen_to_fp32(checkpoint):
        settings = settings.model_copy(update={"dtype": "float32"})
    return load_pretrained(model_class, checkpoint, settings, device)


def _load_across_devices(model_class: Any, checkpoint: Checkpoint, settings: Settings) -> Any:
    """Let accelerate spread the layers over the GPUs, the CPU and the disk."""
    # accelerate names a GPU by an integer, and a key in JSON is always a string.
    max_memory = {int(key) if key.isdecimal() else key: size for key, size in (settings.max_memory or {}).items()}
    model = load_pretrained(
        model_class,
        checkpoint,
        settings,
        device_map=settings.device_map or "auto",
        max_memory=max_memory or None,
        offload_folder=settings.path(settings.offload_folder) if settings.offload_folder else None,
    )
    device_map = getattr(model, "hf_device_map", {"": model.device})
    module_counts = Counter(str(device) for device in device_map.values())
    logger.info("Modules per device: %s", ", ".join(f"{count} on {device}" for device, count in module_counts.items()))
    return model


def _report_unquantized(model: Any) -> None:
    """Warn if much of the model is in tensors that our kernels do not take, such as experts of a new kind."""
    sizes = {name: each.numel() for name, each in model.named_parameters() if not isinstance(each, KernelWeight)}
    share = sum(sizes.values()) / sum(each.numel() for each in model.parameters())
    if share > MAX_UNREPORTED_SHARE:
        largest = max(sizes, key=sizes.__getitem__)
        logger.warning("option.quantize leaves %.0f%% of the weights unrounded, such as %s.", 100 * share, largest)


def _decoder_start_tokens(generation_config: Any) -> tuple[int, ...]:
    """Return the tokens that an encoder-decoder model's output starts with."""
    start = generation_config.decoder_start_token_id
    if start is None:
        start = generation_config.bos_token_id
    if generation_config.forced_bos_token_id is None:
        return (start,)
    return (start, generation_config.forced_bos_token_id)


def _estimate_cache_bytes_per_token(config: Any, dtype: torch.dtype) -> int:
    """Return twice the size of ordinary keys and values. It errs high, because each model has its own form of cache."""
    layers: int = getattr(config, "num_hidden_layers", 1)
    # Where layers differ, as Gemma 4's do, only a layer's own config has its sizes.
    by_layer = config.per_layer_config if getattr(config, "is_heterogeneous", False) else [config]
    return math.ceil(4 * layers * max(map(_kv_width, by_layer)) * dtype.itemsize)


def _kv_width(config: Any) -> float:
    heads = getattr(config, "num_attention_heads", None) or 1
    kv_heads = getattr(config, "num_key_value_heads", None) or heads
    width: float = getattr(config, "hidden_size", 1) * kv_heads / heads
    return width


@contextmanager
def _as_load_error(checkpoint: Checkpoint) -> Iterator[None]:
    """Turn whatever transformers raises into a `LoadError`, except running out of memory, which the caller explains."""
    try:
        yield
    except (LoadError, torch.OutOfMemoryError):
        raise
    except Exception as error:  # a config, a quantizer or the checkpoint's own code can raise anything
        if "auto_map" in checkpoint.config and "trust_remote_code" in str(error):
            raise LoadError(
                f"{checkpoint.folder} needs the Python code that it ships. If you trust that code, set "
                "option.trust_remote_code=true"
            ) from error
        reason = one_line(error)[:MAX_REASON_LENGTH]
        raise LoadError(
            f"transformers cannot load {checkpoint.folder}: {reason}{version_advice(checkpoint)}"
        ) from error
