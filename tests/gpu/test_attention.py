"""How a step's attention is shared out: between the Triton kernel's programs, and with flash-attn."""

from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support import flash_attn_in_torch, operations
from utilities.kernels.batch import PAGE_TOKENS
from utilities.kernels.gpu import splits
from utilities.kernels.gpu.backend import TritonBackend
from utilities.kernels.gpu.flash_attention import FlashAttention
from utilities.kernels.gpu.tiling import Tiling
from utilities.kernels.gpu.tuning import trying
from utilities.kernels.interface import Attention

LLAMA = Attention(32, 8, 128, 1.0)
H100_MULTIPROCESSORS = 132


def plan(gpu, contexts, tokens=1, window=None, multiprocessors=H100_MULTIPROCESSORS):
    """Plan for a span at the end of each context. A context of 0 stands for a graph's padding."""
    gpu = replace(gpu, multiprocessors=multiprocessors)
    spans = [(0, tokens, context - tokens, 0) if context else (0, 0, 0, 0) for context in contexts]
    spans = torch.tensor(spans, dtype=torch.int32, device=gpu.device)
    return splits.plan(spans, spans, window, 0, Tiling.of(LLAMA, gpu, 2, decoding=tokens == 1), gpu)


def task_lengths(plan):
    return [end - begin for _, begin, end, _ in plan.tasks.tolist() if end]


@settings(max_examples=12)
@given(
    contexts=st.lists(st.sampled_from([0, 5, 64, 65, 700, 5000]), min_size=1, max_size=4),
    repeats=st.sampled_from([1, 90]),
    tokens=st.sampled_from([1, 5]),
    window=st.sampled_from([None, 1, 300]),
    multiprocessors=st.sampled_from([1, 9, 40]),
)
def test_the_tasks_cover_each_key_once_and_fit_their_scratch_space(
    gpu, contexts, repeats, tokens, window, multiprocessors
):
    contexts = [9000, *contexts * repeats]
    made = plan(gpu, contexts, tokens, window, multiprocessors)
    by_span, split_spans = {}, []
    for task, (span, begin, end, split) in enumerate(made.tasks.tolist()):
        if end:
            by_span.setdefault(span, []).append((task, begin, end, split))
    assert sorted(by_span) == [span for span, context in enumerate(contexts) if context]
    for span, tasks in by_span.items():
        numbers, begins, ends, own_splits = map(list, zip(*tasks, strict=True))
        oldest = max(contexts[span] - tokens + 1 - window, 0) if window else 0
        assert [*begins, contexts[span]] == [oldest - oldest % PAGE_TOKENS, *ends]
        assert own_splits == ([splits.WHOLE.value] if len(tasks) == 1 else list(range(len(tasks))))
        if len(tasks) > 1:
            assert numbers[-1] == numbers[0] + len(tasks) - 1 < made.max_splits
            split_spans.append([numbers[0], len(tasks)])
    assert [each for each in made.split_spans.tolist() if each[1]] == split_spans


def test_one_long_context_is_split_first_and_its_short_neighbours_are_not(gpu):
    made = plan(gpu, [1000] * 30 + [32768] + [1000] * 33)
    assert made.split_spans[:2].tolist() == [[0, 22], [0, 0]]
    assert max(task_lengths(made)) <= 1536


def test_a_few_tokens_after_a_long_prefix_fill_the_gpu(gpu):
    assert len(task_lengths(plan(gpu, [32768], tokens=5))) * LLAMA.kv_heads >= H100_MULTIPROCESSORS


@pytest.mark.parametrize("kind", ["sinks and a window", "lookahead"])
def test_split_spans_of_several_tokens_merge_to_the_references_result(gpu, kind, monkeypatch):
    """With the smallest tiles, so that a short context makes many splits, some of which a row does not see at all."""
    attention = Attention(2, 1, 12, 0.25, window=70, sinks=torch.tensor([3.0, -1.0], device=gpu.device))
    if kind == "lookahead":
        attention = operations.looking_ahead(Attention(2, 1, 12, 0.25), 1000, gpu.device)
    backend, merged, merge = TritonBackend(gpu, torch.float32, [attention]), [], splits.merge
    with trying() as trial:
        for decoding in (False, True):
            Tiling.of(attention, gpu, 4, decoding, has_bias=attention.relative_bias is not None)
    forced = {key: replace(tiles[0], keys=16, programs_per_multiprocessor=4) for key, tiles in trial.posed.items()}

    def record(parts, log_totals, spans, plan, *others):
        merged.append((parts.shape[1] > 1, int(plan.split_spans[0, 1]) > 1))
        merge(parts, log_totals, spans, plan, *others)

    monkeypatch.setattr(splits, "merge", record)
    with trying(forced):
        operations.check_attention(backend, attention, None, [(94, 4)], 1e-4)
    assert {(True, True), (False, True)} <= set(merged)


@pytest.mark.parametrize(("window", "positions"), [(None, "alibi"), (40, "rope")])
def test_flash_attn_takes_long_chunks_after_cached_keys_wherever_they_are_in_the_batch(gpu, window, positions):
    attention, rope = operations.attention_of(2, 2, 16, window, positions, gpu.device)
    neighbour = Attention(1, 1, 8, 0.2, window=20)
    flash = FlashAttention(flash_attn_in_torch.flash_attn_varlen_func, "the tests")
    backend = TritonBackend(gpu, torch.float16, [neighbour, attention], flash, use_graphs=False)
    flash_attn_in_torch.CALLS.clear()
    operations.check_attention(backend, attention, rope, [(2, 3), (50, 70), (3, 2)], 6e-3, neighbour)
    assert flash_attn_in_torch.CALLS == [[2, 50, 3]] * 2 + [[70]] * 2
