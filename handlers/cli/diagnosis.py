"""Build the report of `djl-llm doctor`, by making the choices that a load would make, but without the weights."""

from __future__ import annotations

import platform
import shutil
from collections.abc import Mapping
from dataclasses import replace
from importlib import metadata
from typing import Any

import torch

from handlers.services.drafting import open_draft
from handlers.services.embedding import EmbeddingService
from handlers.services.fallback import choose_decoder
from handlers.services.families import model_service_for
from handlers.services.trunk import choose_trunk
from handlers.services.vision import VISION_FAMILIES
from utilities.checkpoint.reader import Checkpoint
from utilities.checkpoint.tokenizer import load_tokenizer
from utilities.distributed.tensor_parallel import resolve_degree
from utilities.engine.capacity import Footprint, Memory, leave_room_for_tower, plan_capacity
from utilities.errors import LoadError, UnsupportedError, naming_model
from utilities.kernels.batch import PAGE_TOKENS
from utilities.kernels.gpu import flash_wheels
from utilities.kernels.interface import Attention, Backend
from utilities.loading.backend_selection import select_backend, wheel_folders
from utilities.loading.decoder import as_draft_model
from utilities.loading.draft_capacity import mtp_weight_bytes, plan_mtp_head
from utilities.loading.memory import check_weights_fit, weights_remedy
from utilities.loading.model_source import checkpoint_folder
from utilities.loading.vision import with_images
from utilities.model.loading import weight_type
from utilities.model.parameters import weight_bytes
from utilities.model.recipes import apply_recipe
from utilities.model.sharding import Shard
from utilities.model.spec import DecoderSpec, LayerSpec, WeightNames
from utilities.settings import Settings
from utilities.system.machine import available_memory, usable_cores
from utilities.vision.modules import count_configured_weights

PACKAGES = ("djl-llm-handlers", "torch", "transformers", "triton", "flash-attn")
# The back end is chosen for this model when none is named.
ORDINARY_MODEL = DecoderSpec(
    names=WeightNames(
        embedding="embedding",
        attention_norm="{}.norm_1",
        qkv=("{}.qkv",),
        attention_output="{}.out",
        mlp_norm="{}.norm_2",
        mlp_up="{}.up",
        mlp_down="{}.down",
        final_norm="norm",
        head="head",
    ),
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
    """Return the report's sections. A `LoadError` is listed under "problems", with all that was found before it."""
    settings = Settings.from_properties(properties)
    report: dict[str, Any] = {
        "hardware": _describe_hardware(),
        "versions": _installed_versions(),
        "flash_attn_wheel": _describe_flash_wheels(settings),
        "problems": [],
    }
    try:
        if settings.model_id:
            _diagnose_model(properties, settings, report, _diagnose_other_models(settings, report))
        else:
            _diagnose_backend(settings, apply_recipe(ORDINARY_MODEL, settings.quantize), torch.float16, report)
    except LoadError as error:
        report["problems"] = [str(error)]
    return report


def _diagnose_other_models(settings: Settings, report: dict[str, Any]) -> int:
    """Add the size of the weights of each entry of `option.models` to the report, and return their total."""
    sizes = {}
    for name, properties in settings.other_models().items():
        own_report: dict[str, Any] = {}
        with naming_model(name):
            _diagnose_model(properties, Settings.from_properties(properties), own_report, other_bytes=0)
        sizes[f"{name}_bytes"] = own_report.get("model", {}).get("weight_bytes")
        report["other_models"] = sizes
    return sum(filter(None, sizes.values()))


def _diagnose_model(
    properties: Mapping[str, str], settings: Settings, report: dict[str, Any], other_bytes: int
) -> None:
    """Add the model's back end to the report, and whether it would fit beside `other_bytes` of other models."""
    checkpoint = Checkpoint(checkpoint_folder(settings, with_weights=False), with_weights=False)
    service = model_service_for(properties)
    if isinstance(service, EmbeddingService):
        spec = choose_trunk(checkpoint, settings)
    else:
        spec = choose_decoder(service, checkpoint, settings)
    stored_dtype = checkpoint.stated_dtype
    if isinstance(spec, UnsupportedError):  # only a load would show how much memory transformers takes
        report["backend"] = {"name": "transformers", "why": str(spec)}
        return
    if isinstance(service, EmbeddingService):  # it has no KV cache to speak of
        backend = _diagnose_backend(settings, spec, stored_dtype, report)
        size = weight_bytes(spec, backend.float_weight_bytes)
        report["model"] = {"dtype": weight_type(spec, backend.dtype), "weight_bytes": size}
        check_weights_fit(size + other_bytes, backend.device, weights_remedy(spec, backend))
        return
    if vision := VISION_FAMILIES.get(checkpoint.stored_config["model_type"]):
        spec = with_images(spec, vision, checkpoint, settings, count_configured_weights)
    degree = resolve_degree(settings)
    if degree > 1:  # the largest shard is the one that must fit
        shards = [Shard(spec, rank, degree).spec for rank in range(degree)]
        spec = max(shards, key=lambda shard: weight_bytes(shard, stored_dtype.itemsize))
    backend = _diagnose_backend(settings, spec, stored_dtype, report)
    draft_bytes = 0
    if settings.uses_draft_model:
        _, draft_spec = open_draft(settings, load_tokenizer(checkpoint), with_weights=False)
        draft_bytes = weight_bytes(as_draft_model(draft_spec, backend.device), backend.float_weight_bytes)
    _diagnose_memory(settings, spec, backend, draft_bytes, other_bytes, report)


def _diagnose_backend(
    settings: Settings, spec: DecoderSpec, stored_dtype: torch.dtype, report: dict[str, Any]
) -> Backend:
    """Select a back end, add the choice and its reasons to the report, and return it."""
    selection = select_backend(settings, spec, stored_dtype)
    report["backend"] = {
        "name": selection.name,
        "description": selection.backend.description,
        "why": selection.why,
        "passed_over": selection.passed_over,
    }
    return selection.backend


def _diagnose_memory(
    settings: Settings, spec: DecoderSpec, backend: Backend, draft_bytes: int, other_bytes: int, report: dict[str, Any]
) -> None:
    """Add the sizes of the weights and the KV cache to the report. Raise a `LoadError` if either does not fit."""
    memory = Memory.of(backend.device)
    alone = replace(spec, mtp=None)
    weights = weight_bytes(alone, backend.float_weight_bytes) + draft_bytes
    footprint = Footprint.of(alone, backend)
    report["model"] = {
        "dtype": weight_type(spec, backend.dtype),
        "weight_bytes": weights,
        "free_bytes": memory.free,
        "kv_bytes_per_token": footprint.page_bytes // PAGE_TOKENS,
        "fits": False,
    }
    check_weights_fit(weights + other_bytes, backend.device, weights_remedy(alone, backend))
    free = memory.free - weights - other_bytes
    memory = leave_room_for_tower(settings, footprint, replace(memory, free=free))
    if spec.images:
        report["model"]["vision_reserve_bytes"] = free - memory.free
    if plan := plan_mtp_head(settings, spec, backend, footprint, memory):
        capacity, _ = plan
        report["model"]["weight_bytes"] += mtp_weight_bytes(spec, backend)
        report["model"]["kv_bytes_per_token"] = Footprint.of(spec, backend).page_bytes // PAGE_TOKENS
    else:
        capacity = plan_capacity(settings, footprint, memory)
    report["model"] |= {
        "fits": True,
        "kv_cache_tokens": capacity.pages * PAGE_TOKENS,
        "tokens_per_request": capacity.context,
    }


def _describe_hardware() -> dict[str, Any]:
    gpus = [torch.cuda.get_device_properties(index) for index in range(torch.cuda.device_count())]
    return {
        "processor": f"{platform.machine()}, {torch.backends.cpu.get_cpu_capability()}",
        "usable_cores": usable_cores(),
        "available_bytes": available_memory(),
        "gpus": [f"{gpu.name}, sm_{gpu.major}{gpu.minor}, {gpu.total_memory / 1e9:.0f} GB" for gpu in gpus],
    }


def _installed_versions() -> dict[str, str | None]:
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


def _describe_flash_wheels(settings: Settings) -> dict[str, Any]:
    folders = wheel_folders(settings)
    found = flash_wheels.survey(folders)
    return {
        "would_fit": flash_wheels.fitting_name(),
        "folders": [str(folder) for folder in folders],
        "best_match": str(found.fitting[0]) if found.fitting else None,
        "rejected": found.rejected,
    }
