"""The last part of `serve`: the same models and workloads on vLLM, with its own defaults and random weights."""

from __future__ import annotations

import os
import tempfile
import time
from collections.abc import Iterator
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any

from benchmarks.gpu.device import DTYPE
from benchmarks.gpu.models import CONTEXT, MAX_STREAMS, config_of
from benchmarks.gpu.results import Cases, Line, Run
from benchmarks.gpu.sizes import MODELS, SAMPLED
from benchmarks.gpu.workloads import measure_all
from benchmarks.support.shapes import write_checkpoint

ARCHITECTURES = {
    "llama": "LlamaForCausalLM",
    "mpt": "MPTForCausalLM",
    "granitemoehybrid": "GraniteMoeHybridForCausalLM",
}
INT4 = {"quant_method": "gptq", "bits": 4, "group_size": 128, "desc_act": False, "sym": True}  # which runs on Marlin
ENVIRONMENT = {
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
    "VLLM_WORKER_MULTIPROC_METHOD": "spawn",  # this process has opened the GPU, so it cannot fork
}


class Vllm:
    def __init__(self, engine: Any) -> None:
        self._engine = engine
        self._numbers = count()

    def add(self, prompt: list[int], new_tokens: int, is_sampled: bool) -> None:
        from vllm.sampling_params import RequestOutputKind, SamplingParams

        filters = {"temperature": SAMPLED.temperature, "top_p": SAMPLED.top_p} if is_sampled else {"temperature": 0}
        sampling = SamplingParams(
            max_tokens=new_tokens, ignore_eos=True, detokenize=False, output_kind=RequestOutputKind.DELTA, **filters
        )
        self._engine.add_request(str(next(self._numbers)), {"prompt_token_ids": prompt}, sampling)

    def step(self) -> list[str]:
        return [output.request_id for output in self._engine.step() for _ in output.outputs[0].token_ids]


def cases(run: Run) -> Cases:
    return {name: partial(serve, name, run.is_tiny) for name in MODELS}


def serve(name: str, is_tiny: bool) -> Iterator[Line]:
    os.environ.update(ENVIRONMENT)
    import vllm

    config = config_of(name, is_tiny)
    config |= {"architectures": [ARCHITECTURES[config["model_type"]]]}
    if MODELS[name].quantize:
        config |= {"quantization_config": INT4}
    with tempfile.TemporaryDirectory() as folder:
        write_checkpoint(Path(folder), config, DTYPE)
        started = time.monotonic()
        llm = vllm.LLM(
            folder,
            load_format="dummy",
            skip_tokenizer_init=True,
            max_model_len=CONTEXT,
            max_num_seqs=MAX_STREAMS,
            enable_prefix_caching=False,
        )
        yield {"load_seconds": time.monotonic() - started, "back_end": f"vLLM {vllm.__version__}"}
        yield from measure_all(Vllm(llm.llm_engine), config["vocab_size"], is_tiny)
