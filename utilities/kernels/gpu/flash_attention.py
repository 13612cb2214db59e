"""Get a working flash-attn, which is the installed one or else a bundled wheel, and give it chunks of prompts."""

from __future__ import annotations

import importlib
import importlib.util
import sys
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from utilities.errors import UnavailableError
from utilities.kernels.batch import PAGE_TOKENS
from utilities.kernels.cache import HeadShape
from utilities.kernels.gpu import flash_wheels
from utilities.kernels.gpu.gpu_info import AMPERE, GpuInfo
from utilities.kernels.gpu.staging import PromptChunks
from utilities.kernels.interface import UNLIMITED_WINDOW, Attention, LayerCache


@dataclass(frozen=True)
class FlashAttention:
    varlen: Callable[..., Tensor]  # flash_attn_varlen_func
    source: str  # where it was found, for the log


def load_flash_attention(
    gpu: GpuInfo, dtype: torch.dtype, head_shapes: Iterable[HeadShape], folders: Sequence[Path]
) -> FlashAttention:
    """Import a flash-attn that can run this model, or raise `UnavailableError` with the reason and the remedy."""
    if gpu.capability < AMPERE:
        capability = ".".join(map(str, gpu.capability))
        raise UnavailableError(
            f"it needs compute capability 8.0, and {gpu.name} has {capability}. On a newer GPU, "
            f"{flash_wheels.fitting_name()} would fit"
        )
    if dtype == torch.float32:
        raise UnavailableError("it has no fp32 kernels. Set option.dtype to fp16 or bf16")
    for shape in head_shapes:
        if shape.head_dim > 256 or shape.head_dim % 8:
            raise UnavailableError(f"it needs a head size that is a multiple of 8 up to 256, not {shape.head_dim}")

    reasons = []
    if _is_installed():
        try:
            flash_wheels.probe()
            return _import_flash_attn("the installed package")
        except UnavailableError as reason:
            reasons.append(f"the installed package {reason}")
    found = flash_wheels.survey(folders)
    for wheel in found.fitting:
        try:
            sys.path.insert(0, str(flash_wheels.install(wheel)))
            return _import_flash_attn(str(wheel))
        except (UnavailableError, OSError) as reason:
            reasons.append(f"{wheel.name} {reason}")
    why = "; ".join(reasons + found.rejected) or "it is not installed, and there is no wheel"
    raise UnavailableError(f"{why}. {flash_wheels.remedy(folders[0])}")


def _is_installed() -> bool:
    return importlib.util.find_spec("flash_attn") is not None


def _import_flash_attn(source: str) -> FlashAttention:
    importlib.invalidate_caches()
    return FlashAttention(importlib.import_module("flash_attn").flash_attn_varlen_func, source)


class Runs(NamedTuple):
    """Runs of consecutive numbers, laid end to end."""

    numbers: Tensor
    owners: Tensor  # the run that each number is in
    starts: Tensor  # flash-attn's cu_seqlens
    longest: int

    @classmethod
    def of(cls, firsts: Tensor, lengths: Tensor, lengths_on_host: NDArray[np.int64]) -> Runs:
        starts = functional.pad(lengths.cumsum(0, dtype=torch.int32), (1, 0))
        owners = torch.repeat_interleave(lengths.long(), output_size=int(lengths_on_host.sum()))
        numbers = torch.arange(len(owners), device=owners.device) + (firsts - starts[:-1])[owners]
        return cls(numbers, owners, starts, int(lengths_on_host.max()))


class FlashChunks:
    """Attends for one step's chunks of prompts in flash-attn.

    Its paged cache needs pages of a multiple of 256 tokens, so each layer's keys and values are gathered from ours. It
    aligns a sequence's last query with its last key, for the causal mask, the window and ALiBi alike.
    """

    def __init__(self, varlen: Callable[..., Tensor], chunks: PromptChunks, pages: Tensor) -> None:
        self._varlen = varlen
        self._chunks = chunks
        self._pages = pages
        self._rows = Runs.of(chunks.spans[:, 0], chunks.spans[:, 1], chunks.on_host[:, 1])
        self._keys: dict[tuple[int, int | None], Runs] = {}  # their slots, by the cache's group and the window

    def attend(self, queries: Tensor, cache: LayerCache, attention: Attention, out: Tensor) -> None:
        """Write the chunks' rows of `out`."""
        kind = cache.group, attention.window
        if kind not in self._keys:
            self._keys[kind] = self._find_keys(cache, attention.window or UNLIMITED_WINDOW)
        rows, slots = self._rows, self._keys[kind]
        # torch gathers one element at a time, so these are made wider.
        keys, values = cache.tensor.view(torch.int64)[:, slots.numbers].view(queries.dtype)
        soft_cap = {"softcap": attention.soft_cap} if attention.soft_cap else {}  # before 2.6 there is no such argument
        out[rows.numbers] = self._varlen(
            queries[rows.numbers].unflatten(1, (attention.heads, -1)),
            keys,
            values,
            cu_seqlens_q=rows.starts,
            cu_seqlens_k=slots.starts,
            max_seqlen_q=rows.longest,
            max_seqlen_k=slots.longest,
            softmax_scale=attention.scale,
            causal=True,
            window_size=(attention.window - 1, 0) if attention.window else (-1, -1),  # it leaves out the own key
            alibi_slopes=attention.slopes,
            **soft_cap,
        ).flatten(1)

    def _find_keys(self, cache: LayerCache, window: int) -> Runs:
        """Return the slots of the keys that each chunk sees. Pages behind the window may have been freed."""
        _, tokens, cached, first_pages = self._chunks.spans.unbind(1)
        _, tokens_on_host, cached_on_host, _ = self._chunks.on_host.T
        seen = cached.clamp(max=window - 1)
        positions = Runs.of(cached - seen, seen + tokens, cached_on_host.clip(max=window - 1) + tokens_on_host)
        entries = (first_pages[positions.owners] + positions.numbers // PAGE_TOKENS) * cache.groups + cache.group
        return positions._replace(numbers=self._pages[entries].long() * PAGE_TOKENS + positions.numbers % PAGE_TOKENS)
