"""What `djl-llm doctor` reports: the choices that a load would make here, made for real but without the weights."""

from __future__ import annotations

import platform
import shutil
from collections.abc import Mapping
from importlib import metadata
from typing import Any

import torch

from handlers.families import service_for
from utilities.checkpoint.reader import Checkpoint
from utilities.distributed.tensor_parallel import resolve_degree
from utilities.engine.capacity import Footprint, Memory, plan_capacity
from utilities.engine.loading import weights_remedy
from utilities.errors import LoadError, UnsupportedError
from utilities.kernels.batch import PAGE_TOKENS
from utilities.kernels.gpu import flash_wheels
from utilities.kernels.interface import Attention, Backend
from utilities.machine import available_memory, usable_cores
from utilities.model.backend_selection import select_backend, wheel_folders
from utilities.model.loading import weight_type
from utilities.model.parameters import weight_bytes
from utilities.model.sharding import Shard
from utilities.model.spec import DecoderSpec, LayerSpec, WeightNames
from utilities.model_source import checkpoint_folder
from utilities.quantization import find_weight_format
from utilities.settings import Settings

PACKAGES = ("djl-llm-handlers", "torch", "transformers", "triton", "flash-attn")
# Stands in when no model is named.
ORDINARY_MODEL = DecoderSpec(
    names=WeightNames("embedding", "{}.norm_1", ("{}.qkv",), "{}.out", "{}.norm_2", "{}.up", "{}.down", "norm", "head"),
    vocab_size=128,
    hidden_size=256,
    mlp_size=256,
    layers=[LayerSpec(Attention(heads=2, kv_heads=1, head_dim=128, scale=128**-0.5))],
    max_positions=128,
    activation="silu",
    norm_eps=1e-5,
    rms_norm=True,
    tied_head=True,
)


def diagnose(properties: Mapping[str, str]) -> dict[str, Any]:
    settings = Settings.from_properties(properties)
    report: dict[str, Any] = {
        "hardware": _hardware(),
        "versions": _versions(),
        "flash_attn_wheel": _wheels(settings),
        "problems": [],
    }
    try:
        spec, stored_dtype = _describe(properties, settings) if settings.model_id else (ORDINARY_MODEL, torch.float16)
        if isinstance(spec, UnsupportedError):  # only a load shows what transformers makes of it
            return report | {"backend": {"name": "transformers", "why": str(spec)}}
        if settings.model_id and (degree := resolve_degree(settings)) > 1:  # what the rank with the most would hold
            spec = max(
                (Shard(spec, rank, degree).spec for rank in range(degree)),
                key=lambda each: weight_bytes(each, stored_dtype),
            )
        selection = select_backend(settings, spec, stored_dtype)
        report["backend"] = {
            "name": selection.name,
            "description": selection.backend.description,
            "why": selection.why,
            "passed_over": selection.passed_over,
        }
        if settings.model_id:
            report["model"] = {}
            _fit(settings, spec, selection.backend, report["model"])
    except LoadError as error:
        report["problems"] = [str(error)]
    return report


def _describe(properties: Mapping[str, str], settings: Settings) -> tuple[DecoderSpec | UnsupportedError, torch.dtype]:
    checkpoint = Checkpoint(checkpoint_folder(settings, with_weights=False), with_weights=False)
    return service_for(properties).choose_decoder(checkpoint, settings), checkpoint.stated_dtype


def _fit(settings: Settings, spec: DecoderSpec, backend: Backend, report: dict[str, Any]) -> None:
    weight_format = find_weight_format(settings.quantize)
    memory = Memory.of(backend.device)
    weights = weight_bytes(spec, backend.dtype, weight_format)
    token_bytes = backend.page_bytes(len(spec.layers), spec.head_shape) // PAGE_TOKENS
    report |= {
        "dtype": weight_type(backend.dtype, weight_format),
        "weight_bytes": weights,
        "free_bytes": memory.free,
        "kv_bytes_per_token": token_bytes,
        "fits": False,
    }
    if weights > memory.free:
        raise LoadError(f"The weights do not fit. {weights_remedy(spec, backend.dtype, weight_format)}")
    capacity = plan_capacity(settings, Footprint.of(spec, backend), Memory(memory.free - weights, memory.total))
    report |= {"fits": True, "kv_cache_tokens": capacity.pages * PAGE_TOKENS, "tokens_per_request": capacity.context}


def _hardware() -> dict[str, Any]:
    gpus = map(torch.cuda.get_device_properties, range(torch.cuda.device_count()))
    return {
        "processor": f"{platform.machine()}, {torch.backends.cpu.get_cpu_capability()}",
        "usable_cores": usable_cores(),
        "available_bytes": available_memory(),
        "gpus": [f"{gpu.name}, sm_{gpu.major}{gpu.minor}, {gpu.total_memory / 1e9:.0f} GB" for gpu in gpus],
    }


def _versions() -> dict[str, str | None]:
    def version(package: str) -> str | None:
        try:
            return metadata.version(package)
        except metadata.PackageNotFoundError:
            return None

    return {
        "python": platform.python_version(),
        **{package: version(package) for package in PACKAGES},
        "cuda": torch.version.cuda,
        "djl-serving": shutil.which("djl-serving"),
    }


def _wheels(settings: Settings) -> dict[str, Any]:
    folders = wheel_folders(settings)
    found = flash_wheels.survey(folders)
    return {
        "would_fit": flash_wheels.fitting_name(),
        "folders": [str(folder) for folder in folders],
        "best_match": str(found.fitting[0]) if found.fitting else None,
        "rejected": found.rejected,
    }
