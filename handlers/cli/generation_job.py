"""Describe all that decides the results of `djl-llm generate`, so that a resumed run can be checked against it."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from handlers.cli.generation_flags import ADAPTER_NAME
from utilities.checkpoint.checksums import digests_of
from utilities.checkpoint.containment import PEFT_FILES
from utilities.checkpoint.files import small_files, weight_files
from utilities.lora.registry import adapters_in
from utilities.settings import Settings

# These say where and how fast a model runs. A run that was killed for lack of memory must be free to change them.
OPTIONS_THAT_MAY_CHANGE = frozenset(
    """
    async_scheduling device_id device_map enable_prefix_caching enforce_eager flash_attn_wheel_dir
    gpu_memory_utilization kv_cache_share log_prompts max_memory max_queued_requests
    max_rolling_batch_prefill_tokens max_rolling_batch_size num_threads offload_folder prefix_cache_tokens
    request_timeout reserved_memory speculative_draft_model speculative_length speculative_tokens
    tensor_parallel_degree tp_dimensions verify_checksums
    """.split()
)
DESCRIBED_BY_CONTENT = frozenset(("model_id", "base_model", "revision", "adapters", "models"))


def describe_job(rows: Iterable[Any], flags: Mapping[str, Any], properties: Mapping[str, str]) -> dict[str, Any]:
    """Return a JSON object whose keys are named for a user to read. Files count by content, so they may be moved."""
    job = {"the input": _digest(rows), **flags, **_describe_model(properties)}
    for name, other in Settings.from_properties(properties).other_models().items():
        job |= {f"{key} ({name})": value for key, value in _describe_model(other).items()}
    return job


def _describe_model(properties: Mapping[str, Any]) -> dict[str, Any]:
    settings, folder = Settings.from_properties(properties), Path(properties["model_id"])
    weights = [] if settings.load_format == "dummy" else weight_files(folder)
    description: dict[str, Any] = {"the checkpoint": _digest_files(weights + small_files(folder))}
    for name, adapter in (adapters_in([folder]) | settings.adapters).items():
        key = name if name == ADAPTER_NAME else f"the adapter {name}"
        description[key] = _digest_files(Path(adapter, file) for file in PEFT_FILES)
    for key in sorted(settings.model_fields_set - OPTIONS_THAT_MAY_CHANGE - DESCRIBED_BY_CONTENT):
        value = properties.get(key, getattr(settings, key))  # one option can imply another
        is_file = key in settings.path_options and Path(value).is_file()
        description[f"option.{key}"] = _digest_files([Path(value)]) if is_file else str(value)
    return description


def _digest_files(paths: Iterable[Path]) -> dict[str, str]:
    return _digest(digests_of([path for path in paths if path.is_file()]))


def _digest(values: Iterable[Any]) -> dict[str, str]:
    digest = hashlib.sha256()
    for value in values:
        digest.update(json.dumps(value, default=str).encode())
    return {"sha256": digest.hexdigest()}
