"""The static buffers and the padding that a CUDA graph's replay relies on."""

from dataclasses import replace
from functools import partial
from itertools import pairwise

import numpy as np
import torch
from hypothesis import given
from hypothesis import strategies as st

from utilities.kernels.batch import PAGE_TOKENS, Batch, BatchEntry, StepLimits, pending_token
from utilities.kernels.gpu.graphs import GraphedSteps, graph_shapes, one_token
from utilities.kernels.gpu.staging import NO_SLOT, GraphShape, Stager

CPU = torch.device("cpu")
LIMITS = StepLimits(tokens=100, sequences=12, pages=48)
EIGHT_DECODES = GraphShape(8, only_decodes=True, has_adapters=False)


def stager(has_flash_attn=False, groups=1):
    return Stager(CPU, replace(LIMITS, groups=groups), span_tokens=16, has_flash_attn=has_flash_attn)


def decoding(positions, groups=1):
    pages = np.arange(LIMITS.pages * groups)[::-1].reshape(-1, 4 * groups).tolist()
    return Batch.of([BatchEntry([7 + at], at, own, sampled=True) for at, own in zip(positions, pages, strict=False)])


@given(st.integers(1, 2000), st.integers(1, 10_000))
def test_graphs_cover_every_batch_with_little_padding(sequences, prompt_tokens):
    shapes = graph_shapes(StepLimits(sequences + prompt_tokens, sequences, pages=1))
    for only_decodes, largest in [(True, sequences), (False, sequences + prompt_tokens)]:
        sizes = [shape.tokens for shape in shapes if shape.only_decodes == only_decodes and not shape.has_adapters]
        assert sizes == sorted(set(sizes))
        assert sizes[-1] == largest
        assert all(larger <= max(2 * smaller, 32) for smaller, larger in pairwise(sizes))


@given(
    steps=st.lists(st.lists(st.integers(0, 127), min_size=1, max_size=8), min_size=1, max_size=4),
    has_flash_attn=st.booleans(),
    groups=st.sampled_from([1, 3]),
)
def test_the_views_of_a_capture_see_each_later_batch(steps, has_flash_attn, groups):
    buffers = stager(has_flash_attn, groups)
    captured = buffers.upload(one_token(groups), EIGHT_DECODES)
    for positions in steps:
        batch, rows = decoding(positions, groups), len(positions)
        assert buffers.upload(batch, EIGHT_DECODES).chunks is None
        assert captured.token_ids[:rows].tolist() == batch.token_ids.tolist()
        assert captured.positions.tolist() == positions + [0] * (8 - rows)
        assert captured.decode_spans[:, 0].tolist() == list(range(8))  # every padding row is written too
        for group in range(groups):
            table, staged = batch.page_table[:, group::groups], captured.pages[group::groups]
            pages = [table[row, at // PAGE_TOKENS] for row, at in enumerate(positions)]
            slots = [page * PAGE_TOKENS + at % PAGE_TOKENS for page, at in zip(pages, positions, strict=True)]
            assert captured.slots[group].tolist() == slots + [NO_SLOT] * (8 - rows)
            for (_, _, at, first_page), page in zip(captured.decode_spans.tolist(), pages, strict=False):
                assert staged[first_page + at // PAGE_TOKENS] == page
            for _, _, at, first_page in captured.decode_spans[rows:].tolist():
                assert (at, staged[first_page]) == (0, pages[0])  # padding reads a page that cannot have been freed


def test_flash_attn_gets_no_more_cached_keys_than_the_longest_context_has():
    """That is 128 here. A fresh prompt has none, and a short chunk is better left to Triton's splits."""
    chunks = [(70, 25), (20, 3), (70, 25), (0, 25), (5, 1)]
    batch = Batch.of([BatchEntry([0] * tokens, start, [0, 1, 2], sampled=1) for start, tokens in chunks])
    buffers = stager(has_flash_attn=True)
    staged = buffers.upload(batch)
    assert staged.chunks.spans[:, :3].tolist() == [[0, 25, 70], [53, 25, 0]]
    assert staged.prefill_spans[:, :3].tolist() == [[25, 3, 20], [28, 16, 70], [44, 9, 86]]
    assert staged.decode_spans[:, :3].tolist() == [[78, 1, 5]]
    assert buffers.suits_flash_attn(batch)
    assert not stager().suits_flash_attn(batch)


def echo(seen, batch):
    seen.append(batch)
    return batch.token_ids[batch.sampled_rows.long(), None]


def test_steps_replay_the_next_graph_of_their_kind():
    seen = []
    step = GraphedSteps(partial(echo, seen), stager(), CPU, use_graphs=True)
    assert step(decoding([3, 40, 5])).flatten().tolist() == [10, 47, 12]
    assert step(decoding([1, 2, 3, 4])).flatten().tolist() == [8, 9, 10, 11]
    assert step(Batch.of([BatchEntry([1, 2, 3], 0, [0], sampled=2)])).flatten().tolist() == [2, 3]
    assert seen[0] is seen[1]
    assert [len(batch.token_ids) for batch in seen] == [4, 4, 8]


def test_a_failed_capture_leaves_the_same_kernels_to_run_one_by_one(monkeypatch, caplog):
    class FailingGraphs:
        def capture(self, call):
            raise RuntimeError("operation not permitted when stream is capturing")

    monkeypatch.setattr(GraphedSteps, "_start_graphs", lambda _: FailingGraphs())
    step = GraphedSteps(partial(echo, []), stager(), CPU, use_graphs=True)
    assert step(decoding([3, 40, 5])).flatten().tolist() == [10, 47, 12]
    assert caplog.text.count("cannot be captured: operation not permitted") == 1


def test_pending_tokens_are_filled_in_on_the_device():
    entries = [BatchEntry([token], 3, [0], sampled=1) for token in (pending_token(2), 5, pending_token(0))]
    batch = replace(Batch.of(entries), previous_tokens=torch.tensor([70.0, 71.0, 72.0]))
    assert stager().upload(batch).token_ids.tolist() == batch.with_tokens_on_host().token_ids.tolist() == [72, 5, 70]


def test_a_batch_travels_in_one_copy(monkeypatch):
    buffers, made = stager(), []
    copy = torch.Tensor.copy_
    monkeypatch.setattr(torch.Tensor, "copy_", lambda *tensors, **options: made.append(copy(*tensors, **options)))
    staged = buffers.upload(Batch.of([BatchEntry([1], 0, [3], sampled=True)]))
    assert (staged.token_ids.tolist(), staged.pages[0]) == ([1], 3)
    assert len(made) == 1
