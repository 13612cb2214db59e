"""A checkpoint in transformers' own classes, as a function from tokens to logits."""

from __future__ import annotations

import inspect
import logging
import math
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForSeq2SeqLM

from utilities.checkpoint.reader import Checkpoint
from utilities.errors import LoadError, one_line
from utilities.settings import Settings

logger = logging.getLogger(__name__)

CACHE_NAMES = ("cache", "past_key_values", "cache_params", "state")
LENGTH_KEYS = ("max_position_embeddings", "max_seq_len", "seq_length", "max_sequence_length")
UNSTATED_POSITIONS = 2048  # for a model with relative positions, or none


class Past(NamedTuple):
    length: int
    cache: Any  # None for a model that keeps none
    encoded: Any


class TransformersModel:
    def __init__(self, checkpoint: Checkpoint, settings: Settings, device: torch.device) -> None:
        self._model = model = _load(checkpoint, settings, device)
        self.device: torch.device = (
            device if model.device.type == "meta" else model.device
        )  # its first layer is offloaded
        self.dtype: torch.dtype = model.dtype
        self.description = f"transformers' {type(model).__name__} on {self.device}"
        self._accepted = inspect.signature(model.forward).parameters
        self._cache_name = next((name for name in CACHE_NAMES if name in self._accepted), "past_key_values")

        config = model.config.get_text_config(decoder=True)
        stated = stated_positions(config)
        self.positions: int = stated or UNSTATED_POSITIONS
        self.reachable_positions: float = stated or math.inf
        self.decoder_start = _decoder_start(model.generation_config) if model.config.is_encoder_decoder else ()
        probe = list(self.decoder_start) or [0]
        self.vocab_size: int = self.extend(None, probe, probe, rows=1)[1].shape[1]
        # An upper estimate, since the cache's form is the model's own affair.
        heads = getattr(config, "num_attention_heads", None) or 1
        kv_share = (getattr(config, "num_key_value_heads", None) or heads) / heads
        layers, width = getattr(config, "num_hidden_layers", 1), getattr(config, "hidden_size", 1)
        self.hidden_size: int = width
        self.token_bytes = math.ceil(4 * layers * width * kv_share * self.dtype.itemsize)

    @torch.no_grad()
    def extend(
        self, past: Past | None, tokens: list[int], source: Sequence[int], rows: int
    ) -> tuple[Past, torch.Tensor]:
        """The logits of the last `rows` of `tokens`. `past`, which is used up, covers all of them but the last."""
        start = past.length if past and past.cache is not None else 0
        new = torch.tensor([tokens[start:]], device=self.device)
        positions = torch.arange(start, len(tokens), device=self.device)
        if start and self._cache_name == "cache_params":  # transformers 4's Mamba pads a prompt to its kernel's width
            positions += getattr(self._model.config, "conv_kernel", 0)
        optional = {"logits_to_keep": rows, "cache_position": positions}
        inputs: dict[str, Any] = {name: value for name, value in optional.items() if name in self._accepted}
        inputs |= {self._cache_name: past.cache} if past and start else {}
        encoded = None
        if self.decoder_start:
            encode = self._model.get_encoder()
            encoded = past.encoded if past else encode(input_ids=torch.tensor([source], device=self.device))
            output = self._model(decoder_input_ids=new, encoder_outputs=encoded, use_cache=True, **inputs)
        else:
            output = self._model(input_ids=new, use_cache=True, **inputs)
        return Past(len(tokens), output.get(self._cache_name), encoded), output.logits[0, -rows:].to(
            self.device, copy=True
        )


def _decoder_start(generation: Any) -> tuple[int, ...]:
    start = generation.bos_token_id if generation.decoder_start_token_id is None else generation.decoder_start_token_id
    return (start,) if generation.forced_bos_token_id is None else (start, generation.forced_bos_token_id)


def stated_positions(config: Any) -> int | None:
    return next(filter(None, (getattr(config, key, None) for key in LENGTH_KEYS)), None)


def pretrained(model_class: Any, checkpoint: Checkpoint, settings: Settings, **options: Any) -> Any:
    with _explained(checkpoint):
        model, report = model_class.from_pretrained(
            checkpoint.folder,
            dtype="auto" if settings.dtype == "auto" else getattr(torch, settings.dtype),
            trust_remote_code=settings.trust_remote_code,
            output_loading_info=True,
            **options,
        )
    # transformers fills them with random numbers. BERT's pooler is absent from many checkpoints, and feeds nothing.
    if missing := sorted(name for name in report["missing_keys"] if not name.startswith("pooler.")):
        raise LoadError(
            f"{checkpoint.folder} lacks {len(missing)} tensors of {type(model).__name__}, such as {missing[0]}"
        )
    return model.eval()


def _load(checkpoint: Checkpoint, settings: Settings, device: torch.device) -> Any:
    with _explained(checkpoint):
        config = AutoConfig.from_pretrained(checkpoint.folder, trust_remote_code=settings.trust_remote_code)
        auto = AutoModelForSeq2SeqLM if config.is_encoder_decoder else AutoModelForCausalLM
        if settings.load_format == "dummy":
            dtype = checkpoint.stated_dtype if settings.dtype == "auto" else getattr(torch, settings.dtype)
            return auto.from_config(config, dtype=dtype, trust_remote_code=settings.trust_remote_code).to(device).eval()
    if settings.places_layers:
        limits = {int(key) if key.isdecimal() else key: size for key, size in (settings.max_memory or {}).items()}
        folder = settings.offload_folder and settings.path(settings.offload_folder)
        placement = {
            "device_map": settings.device_map or "auto",
            "max_memory": limits or None,
            "offload_folder": folder,
        }
        model = pretrained(auto, checkpoint, settings, **placement)
        places = Counter(map(str, getattr(model, "hf_device_map", {"": model.device}).values()))
        logger.info("Modules per device: %s", ", ".join(f"{count} on {place}" for place, count in places.items()))
        return model
    if "quantization_config" in checkpoint.config:  # it cannot be moved once it is loaded
        return pretrained(auto, checkpoint, settings, device_map=device)
    return pretrained(auto, checkpoint, settings).to(device)


@contextmanager
def _explained(checkpoint: Checkpoint) -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # a config, a quantizer or the checkpoint's own code can raise anything
        if "auto_map" in checkpoint.config and "trust_remote_code" in str(error):
            raise LoadError(
                f"{checkpoint.folder} needs the Python code that it ships. If you trust that code, set "
                "option.trust_remote_code=true"
            ) from error
        raise LoadError(f"transformers cannot load {checkpoint.folder}: {one_line(error)[:600]}") from error
