"""The C++ attention on long contexts, on many threads, and on the vectors that integers find hardest."""

import math
import platform
import subprocess
from dataclasses import replace

import pytest
import torch

from tests.support import arm, operations
from tests.support.tools import SUPPORT
from utilities.engine.cache.pages import pages_for
from utilities.kernels.batch import Batch, BatchEntry, StepLimits
from utilities.kernels.cpu.backend import CpuBackend
from utilities.kernels.cpu.build import INSTRUCTION_SETS, SOURCES
from utilities.kernels.cpu.library import load_library, usable_instruction_sets
from utilities.kernels.interface import Attention
from utilities.kernels.reference import TorchBackend
from utilities.quantization.formats import Projection

EXACT = TorchBackend(torch.device("cpu"), torch.float32, compute_dtype=torch.float32)


@pytest.fixture(scope="module", params=usable_instruction_sets())
def library(request, cpp):
    return load_library(request.param)


def attend(backend, attention, qkv, chunk_ends=(), rope=None):
    """Return the output for each row of `qkv`, which are one sequence's tokens. A step ends at each of `chunk_ends`."""
    tokens, pages = len(qkv), list(range(pages_for(len(qkv))))
    table = backend.load_matrix(Projection(qkv))
    (cache,) = backend.new_cache([attention.cache], len(pages))
    cache.tensor.fill_(math.nan)

    def forward(ops):
        parts = ops.split(ops.embed(table, None), [attention.query_width, attention.kv_width, attention.kv_width])
        return ops.keep_sampled(ops.attend(*parts, rope and ops.rotation(rope), cache, attention))

    step = backend.compile(forward, StepLimits(tokens, tokens, len(pages)))
    chunks = map(range, (0, *chunk_ends), (*chunk_ends, tokens))
    batches = (Batch.of([BatchEntry(list(chunk), chunk.start, pages, sampled=len(chunk))]) for chunk in chunks)
    return torch.cat([step(batch).clone() for batch in batches])


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 2e-5), (torch.float16, 3e-3)])
@pytest.mark.parametrize(
    ("kv_heads", "group", "head_dim", "window", "positions"),
    [(1, 5, 40, None, "rope"), (2, 1, 33, 300, "alibi"), (1, 14, 8, 2, "none")],
)
def test_a_long_context_has_the_same_bits_however_it_is_shared(
    library, dtype, tolerance, kv_heads, group, head_dim, window, positions
):
    torch.manual_seed(0)
    attention, rope = operations.attention_of(kv_heads, group, head_dim, window, positions, "cpu")
    if window:
        attention = replace(attention, sinks=torch.randn(attention.heads) * 3)
    qkv = torch.randn(800, attention.query_width + 2 * attention.kv_width).half().float()
    whole = attend(CpuBackend(library, dtype, threads=1), attention, qkv, rope=rope)
    torch.testing.assert_close(whole, attend(EXACT, attention, qkv, rope=rope), atol=tolerance, rtol=tolerance)
    # Lone tokens and short chunks, on and across the edges of blocks.
    chunk_ends = (250, 261, 511, 512, 513, 550, 560, 765, 770, 798, 799)
    for threads in (1, 3):
        shared = attend(CpuBackend(library, dtype, threads), attention, qkv, chunk_ends, rope)
        assert torch.equal(shared.view(torch.int32), whole.view(torch.int32))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_so_it_has_on_arm(cpp, tmp_path, dtype):
    """Few rows and small heads, because qemu is slow."""
    torch.manual_seed(0)
    attention, qkv = Attention(1, 1, 6, scale=0.4, window=22), torch.randn(270, 18).bfloat16().float()
    with arm.open_library("NEON-BF16", tmp_path) as library:
        backend = CpuBackend(library, dtype, threads=1)
        whole, chunked = (attend(backend, attention, qkv, ends) for ends in ((), (250, 251, 257, 258, 269)))
    assert backend.cache_dtype == dtype
    torch.testing.assert_close(whole, attend(EXACT, attention, qkv), atol=2e-2, rtol=0)
    assert torch.equal(whole.view(torch.int32), chunked.view(torch.int32))


@pytest.mark.parametrize("head_dim", [1, 2, 64, 512])
@pytest.mark.parametrize("size", [0, 2.0**-20, 1, 60000])
def test_no_sum_overflows_when_all_its_products_are_as_large_as_can_be(library, head_dim, size):
    """Queries and keys are parallel, with either sign. If a sum wrapped round, the other half of the keys would win."""
    signs = torch.tensor([1.0] * 256 + [-1.0] * 44)[:, None].expand(-1, head_dim)
    qkv = torch.cat([signs.abs(), signs, signs * size], dim=1)
    attention = Attention(1, 1, head_dim, scale=20 / head_dim)
    actual = attend(CpuBackend(library, torch.float16, threads=1), attention, qkv)
    torch.testing.assert_close(actual, torch.full_like(actual, size), atol=0, rtol=5e-3)


def test_a_key_that_takes_most_of_the_weight_does_not_drown_the_others(library):
    """As in real models, the first token has a high score and almost no value, and the keys have an outlier channel."""
    torch.manual_seed(0)
    queries, keys, values = torch.randn(3, 300, 64)
    queries[:, 0], keys[:, 0], keys[0, 0], values[0] = 8, 0, 12, values[0] / 1000
    keys[:, 1] += 30
    qkv, attention = torch.cat([queries, keys, values], dim=1).half().float(), Attention(1, 1, 64, scale=1 / 8)
    expected = attend(EXACT, attention, qkv)
    error = attend(CpuBackend(library, torch.float16, threads=1), attention, qkv) - expected
    assert (error.norm(dim=1) / expected.norm(dim=1)).max() < 5e-3


@pytest.mark.parametrize("column", [0, 8, 16], ids=["query", "key", "value"])
@pytest.mark.parametrize("number", [math.nan, math.inf, -math.inf])
def test_what_is_not_finite_is_not_rounded_to_something_that_is(library, column, number):
    qkv = torch.ones(300, 24)
    qkv[-1 if column == 0 else 5, column] = number
    actual = attend(CpuBackend(library, torch.float16, threads=2), Attention(1, 1, 8, scale=1), qkv, [299])
    assert not actual[-1].isfinite().all()


def test_every_thread_gets_a_share_of_one_long_sequence(cpp, tmp_path):
    flags = INSTRUCTION_SETS["AVX2"].compiler_flags if platform.machine() == "x86_64" else []
    program = tmp_path / "plan"
    subprocess.run(
        ["g++", "-std=c++17", *flags, f"-I{SOURCES}", SUPPORT / "attention_plan.cpp", "-o", program], check=True
    )

    def plan(threads, heads, kv_heads, *tokens):
        printed = subprocess.check_output([program, *map(str, (threads, heads, kv_heads, *tokens))])
        tasks, share_of_room = map(float, printed.split())
        assert share_of_room <= 1
        return tasks

    assert plan(64, 8, 1, 16384, 1) >= 64
    assert plan(64, 8, 1, 16384, 1, *[10, 1] * 20) >= 64 + 20  # beside short ones
    assert plan(64, 8, 1, 0, 512) >= 64  # its prompt
    assert plan(192, 8, 1, 130000, 60) >= 192  # more than there is room to split
    assert plan(2, 32, 32, 16384, 1) == 32  # enough without splitting
