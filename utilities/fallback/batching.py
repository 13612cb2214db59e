"""Run a transformers model on whole batches over our pages, if the evidence says that it stays exact there."""

from __future__ import annotations

import inspect
import random
from collections.abc import Iterator, Mapping
from contextlib import nullcontext
from functools import cached_property, partial
from typing import Any

import torch
from transformers.cache_utils import DynamicCache

from utilities.errors import UnsupportedError, one_line
from utilities.fallback.attention import IMPLEMENTATION, KVCache, PagedAttention
from utilities.fallback.model import MAX_REASON_LENGTH, TransformersModel
from utilities.kernels.batch import Batch, BatchEntry
from utilities.kernels.cpu.eager import EagerCpuBackend
from utilities.kernels.interface import Step
from utilities.model.positions import rope_parameters

# The layers of a cache that hold keys and values, or nothing. By name, because transformers 4 lacks the last.
PLAIN_CACHE_LAYERS = ("DynamicLayer", "DynamicSlidingWindowLayer", "DummyLayer")
# The (start, end) positions of two sequences in each step of the probe. Nearly every row comes straight after a row of
# the other sequence, or starts its step, so that anything but attention that looks at earlier rows goes wrong.
PROBE_STEPS = ([(0, 6)], [(6, 7), (0, 1)], [(7, 8), (1, 3)], [(8, 9), (3, 4)])
PROBE_LENGTHS = (9, 4)
# The relative error of the logits that rounding can explain.
PROBE_TOLERANCES = {torch.float32: 1e-3, torch.float16: 1e-2, torch.bfloat16: 5e-2}


class BatchedModel:
    """Runs a step's flattened batch as one sequence of a transformers model, with true positions and no cache.

    Only attention looks from one token to another, and ours keeps the sequences apart.
    """

    def __init__(self, model: TransformersModel, context: int) -> None:
        """Switch the model to our attention, or leave it as it is and raise `UnsupportedError` with the reason."""
        self._model = model
        self._module = model.module
        self._forward_parameters = inspect.signature(model.module.forward).parameters
        native = model.backend if isinstance(model.backend, EagerCpuBackend) else None
        self._new_cache = partial(KVCache, context=context, native=native)
        self._check_architecture()
        _check_positions(model.text_config, context)
        with native.with_fine_inputs() if native else nullcontext():
            self.page_bytes = self._switch_attention()

    def compile(self, pages: int) -> Step:
        """Allocate the KV cache, and return the function from a batch to its logits."""
        step = partial(self._forward, self._new_cache(pages))
        step(Batch.of([BatchEntry([0], start=0, pages=[0], sampled=1)]))  # the first step does the allocating
        return step

    def _forward(self, cache: KVCache, batch: Batch) -> torch.Tensor:
        device = self._model.device
        attention = PagedAttention(batch, cache, device)
        token_ids = torch.from_numpy(batch.token_ids).to(device, torch.long)[None]
        sampled_rows = torch.from_numpy(batch.sampled_rows).to(device, torch.long)
        inputs = {
            "input_ids": token_ids,
            "position_ids": attention.positions[None],
            # Without a mask, transformers would find the sequences' boundaries, and tie its rule to the rows.
            "attention_mask": torch.ones_like(token_ids),
            "use_cache": False,
        }
        if "cache_position" in self._forward_parameters:
            inputs["cache_position"] = attention.positions
        selects_rows = "logits_to_keep" in self._forward_parameters
        if selects_rows:
            inputs["logits_to_keep"] = sampled_rows
        with self._model.without_gradients(), attention.activated():
            logits: torch.Tensor = self._module(**inputs).logits[0]

        if attention.layers_run == 0:
            raise UnsupportedError("its layers do not use transformers' attention interface")
        if not attention.got_only_rules and self._states_a_window:
            raise UnsupportedError("it builds the mask for its attention window by itself")
        return (logits if selects_rows else logits[sampled_rows]).float()

    @cached_property
    def _states_a_window(self) -> bool:
        config = self._model.text_config.to_dict()
        return any(value for key, value in config.items() if "window" in key or "attention_chunk" in key)

    def _check_architecture(self) -> None:
        """Refuse a model that remembers more of a sequence than keys and values, or that is not on one device."""
        if self._model.decoder_start:
            raise UnsupportedError("it is an encoder-decoder model")
        if len(set(getattr(self._module, "hf_device_map", {}).values())) > 1:
            raise UnsupportedError("its layers are spread over several devices. It would be batched on one")
        past, _ = self._model.extend(None, [0], source=(), rows=1)
        # Exact types, because the subclasses are what adds the state of a convolution, a recurrence or an index.
        is_plain_cache = type(past.cache) is DynamicCache and all(
            type(layer).__name__ in PLAIN_CACHE_LAYERS for layer in past.cache.layers
        )
        if not is_plain_cache:
            raise UnsupportedError("it does not keep an ordinary cache of keys and values")
        if "position_ids" not in self._forward_parameters:
            raise UnsupportedError("it cannot be told its tokens' positions")

    def _switch_attention(self) -> int:
        """Switch to our attention if a probe then gives the model's own logits, and return the size of a page."""
        rng = random.Random(0)
        prompts = [rng.choices(range(self._model.vocab_size), k=length) for length in PROBE_LENGTHS]
        expected = [self._model.extend(None, prompt, source=(), rows=len(prompt))[1] for prompt in prompts]
        original = self._module.config._attn_implementation
        cache = self._new_cache(pages=len(prompts))
        try:
            self._module.set_attn_implementation(IMPLEMENTATION)
            errors = torch.cat(list(self._probe(cache, prompts, expected)))
            is_rounded = self._model.quantize and self._model.dtype == torch.float32  # its inputs then have 16 bits
            _check_errors(errors, torch.float16 if is_rounded else self._model.dtype)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # a model that does more with its mask or its positions can raise anything
            self._module.set_attn_implementation(original)
            if isinstance(error, UnsupportedError):
                raise
            reason = one_line(error)[:MAX_REASON_LENGTH]
            raise UnsupportedError(f"a trial batch raised {type(error).__name__}: {reason}") from error
        return cache.page_bytes

    def _probe(self, cache: KVCache, prompts: list[list[int]], expected: list[torch.Tensor]) -> Iterator[torch.Tensor]:
        """Run the prompts together in ragged chunks, and yield the relative errors of each step's logits."""
        for number, ranges in enumerate(PROBE_STEPS):
            entries, wanted = [], []
            for sequence, (start, end) in enumerate(ranges):
                sampled = end - start if number else 0  # like the first chunk of a long prompt, which needs no logits
                entries.append(BatchEntry(prompts[sequence][start:end], start, pages=[sequence], sampled=sampled))
                wanted.append(expected[sequence][end - sampled : end])
            exact = torch.cat(wanted).float()
            difference = self._forward(cache, Batch.of(entries)) - exact
            yield _spread(difference) / _spread(exact)


def _spread(logits: torch.Tensor) -> torch.Tensor:
    """Return the size of each row without its mean, which softmax ignores."""
    size: torch.Tensor = (logits - logits.mean(dim=1, keepdim=True)).norm(dim=1)
    return size


def _check_errors(errors: torch.Tensor, dtype: torch.dtype) -> None:
    """Refuse errors that rounding cannot explain. In 16 bits it may send a few rows to other experts."""
    error = float(errors.max() if dtype == torch.float32 else errors.median())
    if not error <= PROBE_TOLERANCES[dtype]:  # so that NaN fails too
        raise UnsupportedError(f"a trial batch changed its logits, by a relative error of {error:.2g}")


def _check_positions(config: Any, context: int) -> None:
    """Refuse what changes only in sequences far longer than the probe, and would then go by the batch.

    Dynamic RoPE is safe: it changes only beyond the config's positions, which no request may reach.
    """
    if getattr(config, "attn_temperature_tuning", False):
        raise UnsupportedError("its config sets attn_temperature_tuning, which goes by a token's place in the batch")
    rope = rope_parameters(config)
    by_layer_type = [parameters for parameters in rope.values() if isinstance(parameters, Mapping)]
    for parameters in [rope, *by_layer_type]:
        if "long_factor" not in parameters and "long_mscale" not in parameters:
            continue
        stated = [
            parameters.get("original_max_position_embeddings"),
            getattr(config, "original_max_position_embeddings", None),
        ]
        limit = min(filter(None, stated), default=config.max_position_embeddings)
        if context > limit:
            raise UnsupportedError(
                f"its LongRoPE would go by a batch's longest sequence. Set option.max_model_len={limit} to batch it"
            )
