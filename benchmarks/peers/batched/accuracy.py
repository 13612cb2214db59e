"""Measure how far our engine at 16 bits, and transformers in bf16, diverge from fp32 on real text."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path

import torch

from benchmarks.peers.batched.table import Table
from benchmarks.peers.divergence import agreement, engine_logits, english_passages, mean_divergence, transformers_logits

DIVERGENCE = "Mean KL divergence"


def compare(checkpoint: Path, passage_tokens: int, table: Table) -> Iterator[None]:
    """Add the figures to the table, and yield. There is one round, since nothing is timed."""
    passages = english_passages(checkpoint, passage_tokens)
    expected = transformers_logits(checkpoint, passages, torch.float32)

    def add_row(name: str, actual: torch.Tensor) -> float:
        divergence = mean_divergence(expected, actual)
        table.add(name, DIVERGENCE, divergence, "{:.2g}")
        table.add(name, "Same top token", agreement(expected, actual), "{:.1%}")
        return divergence

    ours = add_row("djl-llm", engine_logits(checkpoint, passages))
    theirs = add_row("transformers, bf16", transformers_logits(checkpoint, passages, torch.bfloat16))
    table.add("Ours to transformers'", DIVERGENCE, ours / theirs, "{:.2g}x")
    yield
