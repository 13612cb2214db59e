"""What the torch back end does on a GPU, as far as that can be run without one."""

import pytest
import torch

from tests.support.checkpoints import write_llama, write_mpt
from tests.support.driving import divergence, load, random_prompt
from utilities.checkpoint.reader import Checkpoint
from utilities.kernels.batch import Batch, BatchEntry
from utilities.kernels.reference import TorchBackend, TorchOperations
from utilities.model.loading import assemble_decoder
from utilities.model.weights import StoredWeights

MODELS = [
    lambda folder: write_mpt(folder, no_bias=False, attn_config={"qk_ln": True, "clip_qkv": 3}),
    lambda folder: write_mpt(folder, attn_config={"alibi": False}),
    lambda folder: write_llama(folder, model_type="mistral", sliding_window=9),
]


def forward(folder, device, dtype):
    backend, spec = TorchBackend(torch.device(device), dtype, compute_dtype=dtype), load(folder).spec
    decoder = assemble_decoder(StoredWeights(Checkpoint(folder), spec), spec, backend)
    cache = backend.new_cache(spec.caches, pages=3)
    batch = Batch.of([BatchEntry(random_prompt(40), 0, [2, 0], sampled=True), BatchEntry([5], 0, [1], sampled=True)])
    return decoder.forward(TorchOperations(batch, backend.device, dtype), cache)


@pytest.mark.parametrize("write", MODELS)
def test_no_tensor_is_left_on_the_cpu(tmp_path, write):
    logits = forward(write(tmp_path), "meta", torch.bfloat16)
    assert (logits.device.type, logits.dtype, len(logits)) == ("meta", torch.bfloat16, 2)


@pytest.mark.parametrize("write", MODELS)
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float16, 1e-4), (torch.bfloat16, 5e-3)])
def test_sixteen_bit_arithmetic_stays_close(tmp_path, write, dtype, tolerance):
    folder = write(tmp_path)
    assert divergence(forward(folder, "cpu", torch.float32), forward(folder, "cpu", dtype)) < tolerance
