"""The Triton kernels for LoRA against plain products."""

from dataclasses import replace

import pytest
import torch

from utilities.kernels.gpu.lora import DeviceAdapter, Lora, LoraTile, add_lora
from utilities.kernels.gpu.tuning import trying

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
