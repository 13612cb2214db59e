import psutil
import torch

from benchmarks.engine.mxfp4_memory import GPT_OSS_20B, random_tensors
from benchmarks.support.shapes import write_checkpoint
from tests.support.driving import load, trace
from utilities.checkpoint.writer import write_shards
from utilities.quantization.formats import MXFP4

TINY = {"hidden_size": 64, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 8, "vocab_size": 320}


def test_its_checkpoint_loads_and_the_load_returns_the_heaps_holes(cpp, tmp_path):
    write_checkpoint(tmp_path, GPT_OSS_20B | TINY)
    write_shards(random_tensors(tmp_path), tmp_path)
    trace(load(tmp_path, max_model_len=64), [[1, 2, 3]], 1)  # so that what only a first load allocates is there

    pieces = [torch.ones(1 << 14) for _ in range(6400)]  # 420 MB, in pieces too small to be mapped by themselves
    pieces = pieces[::100]
    before = psutil.Process().memory_info().rss
    service = load(tmp_path, max_model_len=64)
    assert before - psutil.Process().memory_info().rss > 200e6
    assert set(service.spec.quantization.formats.values()) == {MXFP4}
