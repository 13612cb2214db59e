"""The Triton kernels for LoRA against plain products."""

from dataclasses import replace

import pytest
import torch

from tests.support import operations
from utilities.kernels.batch import Batch, BatchEntry, StepLimits
from utilities.kernels.gpu.backend import TritonBackend
from utilities.kernels.gpu.lora import DeviceAdapter, Lora, LoraTile, add_lora
from utilities.kernels.gpu.tuning import trying
from utilities.kernels.interface import Attention, ExpertWeights, LoraWeights, Routing
from utilities.quantization.formats import Projection

INPUTS, OUTPUTS = 150, 70  # neither fills its last block


@pytest.mark.parametrize(
    ("dtype", "output_dtype", "multiprocessors", "tolerance"),
    [
        (torch.float32, torch.float32, 1, 1e-4),
        (torch.half, torch.half, 2, 2e-2),
        (torch.half, torch.float32, 1, 2e-2),  # as a router's logits are
    ],
)
def test_each_span_gets_its_own_adapter_when_programs_share_inputs_ranks_and_spans(
    gpu, dtype, output_dtype, multiprocessors, tolerance
):
    torch.manual_seed(0)

    def random(*shape):
        return torch.randn(shape).to(gpu.device, dtype)

    narrow, wide = ((random(rank, INPUTS) / INPUTS**0.5, random(OUTPUTS, rank) / rank**0.5) for rank in (3, 40))
    adapters = [DeviceAdapter([None, weights], gpu.device) for weights in (wide, narrow, None)]
    x, y = random(24, INPUTS + 5)[:, 5:], random(24, OUTPUTS).to(output_dtype)
    expected = y.float().clone()
    for rows, (down, up) in [(slice(1, 17), wide), (slice(19, 21), narrow)]:
        expected[rows] += x[rows].float() @ down.float().T @ up.float().T
    spans = [(1, 16, adapters[0].address), (0, 0, 0), (19, 2, adapters[1].address), (21, 2, adapters[2].address)]

    with trying({Lora(INPUTS, OUTPUTS, dtype.itemsize): LoraTile(32, 64, programs_per_multiprocessor=1)}):
        add_lora(x, y, torch.tensor(spans, device=gpu.device), 1, replace(gpu, multiprocessors=multiprocessors))
    torch.testing.assert_close(y.float(), expected, atol=tolerance, rtol=tolerance)


def test_an_adapter_changes_a_16_bit_mixtures_router_and_experts_for_its_own_rows(gpu):
    """The router's adapter reverses the order of its logits, which are so far apart that rounding changes no choice."""
    torch.manual_seed(0)
    hidden, mlp_size, routing = 32, 48, Routing(experts=4, top_k=2)

    def matrix(outputs, inputs):
        return Projection(torch.randn(outputs, inputs) / inputs**0.5)

    x = torch.randn(5, hidden)
    x[:, : routing.experts] = torch.rand(5, routing.experts).argsort() / 4
    router = Projection(torch.eye(routing.experts, hidden))
    experts, lora_slots = [], [LoraWeights(router, Projection(-2 * torch.eye(routing.experts)))]
    for _ in range(routing.experts):
        experts.append(ExpertWeights(matrix(mlp_size, hidden), matrix(mlp_size, hidden), matrix(hidden, mlp_size)))
        lora_slots.append(LoraWeights(matrix(3, hidden), matrix(mlp_size, 3), matrix(mlp_size, 3)))
        lora_slots.append(LoraWeights(matrix(3, mlp_size), matrix(hidden, 3)))

    def run(backend):
        table, matrices = backend.load_matrix(Projection(x)), backend.load_experts(router, experts)
        step = backend.compile(
            lambda ops: ops.keep_sampled(
                ops.experts(ops.embed(table, None), matrices, routing, activation="silu", lora_slot=0)
            ),
            StepLimits(tokens=8, sequences=2, pages=2),
        )
        entries = [BatchEntry([0, 1], 0, [0], 2), BatchEntry([2, 3, 4], 0, [1], 3, backend.load_adapter(lora_slots))]
        return step(Batch.of(entries)).clone()

    operations.compare(run, TritonBackend(gpu, torch.half, [Attention(1, 1, 16, 1.0)]), 2e-2)
