"""Put our engine and transformers' `generate` behind one interface, so that the same jobs can be timed on both."""

from __future__ import annotations

import time
from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM, GenerationConfig

from handlers.bench.workloads import Job, Timing
from handlers.services.families import generation_service_for
from handlers.services.generation import TextGenerationService
from utilities.checkpoint.pretrained import folder_for_transformers, transformers_config
from utilities.checkpoint.reader import Checkpoint
from utilities.engine.engine import Engine
from utilities.errors import LoadError, one_line
from utilities.fallback.model import DEFAULT_POSITIONS, TransformersModel, stated_positions
from utilities.kernels.interface import dtype_name
from utilities.model.loading import weight_type
from utilities.model.parameters import weight_bytes
from utilities.settings import Settings
from utilities.types import Failed, Generated, Request, Stopping


class EngineContender:
    """Steps our engine directly, with no server or request format in the way."""

    @classmethod
    def load(cls, properties: Mapping[str, str]) -> EngineContender:
        service = generation_service_for(properties)
        service.initialize(properties)
        return cls(service)

    def __init__(self, service: TextGenerationService) -> None:
        self._service = service
        backend = service.backend
        if service.spec is None or isinstance(backend, TransformersModel):
            raise LoadError("This model runs on transformers itself, so there is nothing to compare")
        self.description = f"{backend.description}, {weight_type(service.spec, backend.dtype)} weights"
        self.weight_bytes = weight_bytes(service.spec, backend.float_weight_bytes)
        # A decode step does not read the tables that are only looked up: per-layer inputs, and an untied embedding.
        multiplied = replace(service.spec, tied_head=True, layer_inputs=None, mtp=None)
        self.bytes_per_token = weight_bytes(multiplied, backend.float_weight_bytes)
        self.context = service.engine.capacity.context
        self.vocab_size = service.vocabulary.size
        self.device = str(backend.device)

    def run(self, jobs: Sequence[Job], in_flight: int) -> Timing:
        return time_jobs(self._service.engine, jobs, in_flight)


def time_jobs(engine: Engine, jobs: Sequence[Job], in_flight: int) -> Timing:
    """Time the jobs in a closed loop: as one ends, the next starts."""
    waiting = deque(jobs)
    running = 0
    first_token = 0.0
    started = time.perf_counter()
    while waiting or running:
        while waiting and running < in_flight:
            job = waiting.popleft()
            engine.add(Request(job.prompt, Stopping(job.new_tokens)))
            running += 1
        for event in engine.step():
            if isinstance(event, Failed):
                raise LoadError(f"A benchmark request failed: {event.error}")
            first_token = first_token or time.perf_counter() - started
            if isinstance(event, Generated) and event.finish_reason is not None:
                running -= 1
    return Timing(first_token, time.perf_counter() - started)


class TransformersContender:
    """Calls transformers' `generate` on left-padded batches."""

    @classmethod
    def load(cls, properties: Mapping[str, str], device: str) -> TransformersContender:
        settings = Settings.from_properties(properties)
        torch.set_num_threads(settings.num_threads)
        dtype = torch.float32 if device == "cpu" else torch.float16  # its fastest type on most processors
        try:
            checkpoint = Checkpoint(Path(settings.model))
            config = transformers_config(checkpoint, trust_remote_code=False)
            with folder_for_transformers(checkpoint, trust_remote_code=False) as folder:
                model: Any = AutoModelForCausalLM.from_pretrained(
                    folder, config=config, dtype=dtype, trust_remote_code=False
                )
        except Exception as error:
            raise LoadError(f"transformers cannot load this checkpoint: {one_line(error)}") from None
        return cls(model.to(device))

    def __init__(self, model: Any) -> None:
        model.generation_config = GenerationConfig(do_sample=False, use_cache=True, pad_token_id=0)  # and no EOS
        self._model = model
        self.description = f"generate on {model.device}, {dtype_name(model.dtype)} weights, padded batches"
        self.weight_bytes = model.num_parameters() * model.dtype.itemsize
        self.context = stated_positions(model.config) or DEFAULT_POSITIONS
        self.vocab_size = model.config.vocab_size
        self.device = str(model.device)

    def run(self, jobs: Sequence[Job], in_flight: int) -> Timing:
        """Time the jobs in batches of `in_flight`. Each batch runs until its longest job is done."""
        clock = _StepClock()
        for start in range(0, len(jobs), in_flight):
            batch = jobs[start : start + in_flight]
            width = max(len(job.prompt) for job in batch)
            ids = [[0] * (width - len(job.prompt)) + list(job.prompt) for job in batch]
            mask = [[0] * (width - len(job.prompt)) + [1] * len(job.prompt) for job in batch]
            self._model.generate(
                torch.tensor(ids, device=self.device),
                attention_mask=torch.tensor(mask, device=self.device),
                max_new_tokens=max(job.new_tokens for job in batch),
                streamer=clock,
            )
        return Timing(first_token=clock.times[1], end=clock.times[-1])


class _StepClock:
    """A transformers streamer that notes the time of each call. The first is for the prompt, and the rest for steps."""

    def __init__(self) -> None:
        self.times: list[float] = []
        self._started = time.perf_counter()

    def put(self, _: torch.Tensor) -> None:
        self.times.append(time.perf_counter() - self._started)

    def end(self) -> None:
        pass
