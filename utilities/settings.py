"""Validate the `option.` keys of serving.properties. `loading/unused_options.py` reports those with no effect."""

from __future__ import annotations

import json
import os
import re
from collections import Counter
from collections.abc import Iterable, Mapping
from functools import cached_property
from pathlib import Path
from typing import Any, Literal, TypeAlias

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    Json,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    ValidationError,
    field_validator,
)

from utilities.errors import LoadError, describe_validation_error
from utilities.system.machine import default_threads

DTYPE_SPELLINGS = {
    "auto": ("auto",),
    "float32": ("fp32", "float32", "float"),
    "float16": ("fp16", "float16", "half"),
    "bfloat16": ("bf16", "bfloat16"),
}

# Keys that DJL acts on itself, or adds. It passes them to the handler together with our options.
DJL_KEYS = frozenset(
    """
    async_mode batch_size batchifier cluster_size enable_lora enable_venv engine entrypoint env handler job_queue_size
    load_on_devices log_level log_request_metric max_batch_delay max_idle_time maxworkers metric_dimension
    metrics_aggregation minworkers model_loading_timeout mpi_mode modelname parallel_loading predict_timeout
    pythonexecutable retry_threshold rolling_batch
    """.split()
)
DEGREE_VARIABLE = "TENSOR_PARALLEL_DEGREE"  # LMI's, for when option.tensor_parallel_degree is not set
MPI_VARIABLE = "OMPI_COMM_WORLD_RANK"
MAX_DEFAULT_BATCH_SIZE = 256  # on a GPU, where the default follows the memory
QUANTIZE_VALUES = ("int8", "int4")  # the names of RECIPES, which cannot be imported without torch
# vLLM's values of `load_format` that read the usual files, by whether those must be safetensors.
SAFETENSORS_FORMATS = ("safetensors", "fastsafetensors", "runai_streamer")
OTHER_LOAD_FORMATS = ("bitsandbytes", "hf", "mistral", "npcache", "pt")
DEFAULT_MAX_IMAGES = 100
HOST_PATTERN = re.compile(r"[a-z0-9][a-z0-9._-]*(:\d+)?")
MODEL_NAME = re.compile(r"[^,\s]([^,]*[^,\s])?")
GENERATION_CONFIG_VALUES = ("auto", "vllm")
Task: TypeAlias = Literal["text-generation", "text-embedding", "text-ranking", "text-classification"]
# The names that LMI, the Hub and vLLM have for each task.
TASK_SPELLINGS: dict[str, Task] = {
    "text-generation": "text-generation",
    "generate": "text-generation",
    "text-embedding": "text-embedding",
    "feature-extraction": "text-embedding",
    "sentence-similarity": "text-embedding",
    "sentence-embeddings": "text-embedding",
    "embed": "text-embedding",
    "text-ranking": "text-ranking",
    "sentence-ranking": "text-ranking",
    "score": "text-ranking",
    "text-classification": "text-classification",
    "sentiment-analysis": "text-classification",
    "classify": "text-classification",
    "reward": "text-classification",
}
# Options whose value is a file or a folder.
PATH_OPTIONS = ("adapter_root", "family", "flash_attn_wheel_dir", "formatters", "offload_folder")
SHARED_WITH_DRAFT_MODEL = set(
    """
    attention_backend device_id dtype enable_prefix_caching enforce_eager flash_attn_wheel_dir load_format max_model_len
    max_rolling_batch_prefill_tokens model_dir num_threads verify_checksums
    """.split()
)
# Options for the server as a whole. An entry of `models` gets them from the main model, and may not set them.
SERVER_OPTIONS = frozenset(
    """
    adapter_root allow_runtime_lora_updating enable_stateful_sessions metrics_host metrics_interval metrics_port
    model_dir models num_threads request_timeout sessions_expiration shutdown_timeout stored_responses_expiration
    stored_responses_mb
    """.split()
)
# It gets these too, unless it sets them.
INHERITED_OPTIONS = frozenset(
    """
    attention_backend device_id enforce_eager flash_attn_wheel_dir gpu_memory_utilization log_prompts
    max_queued_requests max_request_tokens reserved_memory strict_adapters verify_checksums
    """.split()
)
MAIN_MODEL_OPTIONS = frozenset(("checkpoint", "tensor_parallel_degree", "tp_dimensions"))
MODEL_OPTIONS = ("model_id", "base_model", "speculative_draft_model")  # each a path or a Hub id


class Settings(BaseModel):
    """Holds the validated options. docs/options.md describes each field."""

    model_config = ConfigDict(frozen=True, protected_namespaces=())

    model_id: str | None = None
    models: dict[str, dict[str, str]] = {}  # the options of each other model, by its name
    checkpoint: str | None = None
    revision: str | None = None
    task: Task | None = None
    base_model: str | None = None
    adapters: Json[dict[str, str]] = {}
    strict_adapters: bool = True
    adapter_root: str | None = None
    allow_runtime_lora_updating: bool = False  # vLLM's name for it
    load_format: Literal["auto", "safetensors", "dummy"] = "auto"
    trust_remote_code: bool = False
    verify_checksums: bool = True
    dtype: str = "auto"
    quantize: str | None = None  # one of QUANTIZE_VALUES
    attention_backend: Literal["auto", "torch", "cpu", "triton", "flash_attn"] = "auto"
    num_threads: PositiveInt = Field(default_factory=default_threads, le=1024)
    max_model_len: int | None = Field(None, ge=2)
    max_rolling_batch_size: PositiveInt = 32
    max_rolling_batch_prefill_tokens: PositiveInt | None = None
    kv_cache_tokens: int | None = Field(None, ge=2)
    kv_cache_share: float = Field(1, gt=0, le=1)
    reserved_memory: NonNegativeInt = 0
    enable_prefix_caching: bool = True
    prefix_cache_tokens: PositiveInt | None = None
    speculative_tokens: int | None = Field(None, ge=0, le=32)
    speculative_length: int | None = Field(None, ge=0, le=32)  # LMI's name for it
    speculative_draft_model: str | None = None
    gpu_memory_utilization: float = Field(0.9, gt=0, le=1)
    enforce_eager: bool = False
    async_scheduling: bool | None = None
    flash_attn_wheel_dir: str | None = None
    max_queued_requests: int = Field(1024, ge=0)
    max_request_tokens: PositiveInt = 1 << 22
    request_timeout: PositiveFloat = 600
    shutdown_timeout: float = Field(25, ge=0, le=1e6)
    metrics_interval: float = Field(10, gt=0, le=1e6)
    metrics_port: int | None = Field(None, ge=0, le=65535)
    metrics_host: str = "127.0.0.1"
    log_prompts: bool = False
    stored_responses_mb: float = Field(256, ge=0, le=1e6)
    stored_responses_expiration: float = Field(86400, gt=0, le=1e9)
    enable_stateful_sessions: bool = True  # LMI's, like the next
    sessions_expiration: int = Field(1200, ge=1, le=10**9)

    tensor_parallel_degree: PositiveInt | Literal["max"] | None = None
    tp_dimensions: str | None = None
    device_map: Literal["auto", "balanced", "balanced_low_0", "sequential"] | Json[dict[str, int | str]] | None = None
    max_memory: Json[dict[str, int | str]] | None = None
    offload_folder: str | None = None
    # DJL's own option. Set to false, DJL would wait for a reply from every rank, and only rank 0 sends one.
    use_passive_workers: Literal["true"] = "true"

    jumpstart_reply: Literal["nested", "generated_texts"] = "nested"
    tgi_compat: bool = False
    lmi_compat: bool = False
    chat_template: str | None = None
    reasoning_parser: str | None = None
    tool_call_parser: str | None = None
    generation_config: str = "auto"  # one of GENERATION_CONFIG_VALUES
    reply_shape: Literal["list", "object"] | None = None
    output_formatter: Literal["json", "jsonlines", "sse"] | None = None
    return_full_text: bool = False
    served_model_name: str | None = None
    formatters: str | None = None
    family: str | None = None

    # For images. All but `max_image_pixels` are vLLM's.
    limit_mm_per_prompt: dict[str, NonNegativeInt] = {}
    max_image_pixels: PositiveInt = 1 << 26
    mm_processor_kwargs: Json[dict[str, Any]] = {}
    allowed_media_domains: tuple[str, ...] = ()

    # LMI's options for a model that embeds or reranks.
    pooling: Literal["cls", "lasttoken", "max", "mean", "mean_sqrt_len", "weightedmean"] | None = None
    normalize: bool | None = None
    reranking: bool = False
    sigmoid: bool | None = None

    # DJL supplies these.
    model_dir: str | None = None
    device_id: int | None = Field(None, ge=-1)

    @field_validator("models", mode="before")
    @classmethod
    def _parse_models(cls, value: str) -> dict[str, dict[str, str]]:
        """Accept {"NAME": "ID"} and {"NAME": {"model_id": "ID", ...}}."""
        entries = json.loads(value)
        if not isinstance(entries, dict):
            raise ValueError('should be an object such as {"NAME": "ID or folder"}')
        return {name: _parse_model_entry(name, entry) for name, entry in entries.items()}

    @field_validator("dtype")
    @classmethod
    def _normalize_dtype(cls, value: str) -> str:
        """Return torch's name for any spelling that DJL or torch uses."""
        for name, spellings in DTYPE_SPELLINGS.items():
            if value.lower().removeprefix("torch.") in spellings:
                return name
        raise ValueError("should be auto, fp32, fp16 or bf16")

    @field_validator("quantize", mode="before")
    @classmethod
    def _ignore_other_quantization_methods(cls, value: str | None) -> str | None:
        """Drop a method that we lack. LMI's others do not stop a load, since they may only describe the checkpoint."""
        name = str(value).lower()
        return name if name in QUANTIZE_VALUES else None

    @field_validator("load_format", mode="before")
    @classmethod
    def _accept_vllms_load_formats(cls, value: str) -> str:
        """Map vLLM's loaders to ours. They differ in how they read a checkpoint, and not in the weights that result."""
        name = value.lower()
        if name in SAFETENSORS_FORMATS:
            return "safetensors"
        return "auto" if name in OTHER_LOAD_FORMATS else name

    @field_validator("task", mode="before")
    @classmethod
    def _ignore_other_tasks(cls, value: str | None) -> Task | None:
        return find_task(value)

    @field_validator("reasoning_parser", "tool_call_parser")
    @classmethod
    def _lower_parser_name(cls, value: str | None) -> str | None:
        return value and value.lower()

    @field_validator("generation_config")
    @classmethod
    def _ignore_other_generation_configs(cls, value: str) -> str:
        return value.lower() if value.lower() in GENERATION_CONFIG_VALUES else "auto"

    @field_validator("limit_mm_per_prompt", mode="before")
    @classmethod
    def _parse_media_limits(cls, value: str) -> Any:
        """Accept vLLM's {"image": 4} and LMI's image=4."""
        if value.startswith("{"):
            return json.loads(value)
        return {kind.strip(): count for kind, _, count in (pair.partition("=") for pair in value.split(","))}

    @field_validator("allowed_media_domains", mode="before")
    @classmethod
    def _list_hosts(cls, value: str) -> list[str]:
        hosts = value.lower().replace(",", " ").split()
        if not all(map(HOST_PATTERN.fullmatch, hosts)):
            raise ValueError("should be hosts between commas, each with no scheme, path or wildcard")
        return [host.removesuffix(":443") for host in hosts]

    @classmethod
    def from_properties(cls, properties: Mapping[str, Any]) -> Settings:
        """Validate properties whose keys lack the `option.` prefix. An empty value counts as unset."""
        given = {key: _to_property_value(value) for key, value in properties.items() if value is not None}
        if given.get("tp_dimensions"):
            given["tensor_parallel_degree"] = _degree_from_dimensions(
                given["tp_dimensions"], given.get("tensor_parallel_degree")
            )
        if given.get("device_id") == "-1" and "model_dir" in given and MPI_VARIABLE in os.environ:
            del given["device_id"]  # DJL's MPI mode gives that to every worker, so there it does not ask for the CPU
        if given.get("reranking", "").lower() == "true":  # LMI sets it beside task=text_embedding
            given["task"] = "text-ranking"
        try:
            return cls.model_validate({key: value for key, value in given.items() if value})
        except ValidationError as error:
            raise LoadError(describe_validation_error(error, prefix="option.")) from None

    @property
    def model(self) -> str:
        """The Hub id or the folder to load the weights from."""
        if self.model_id:
            return self.model_id
        if self.checkpoint:
            return str(self.path(self.checkpoint))
        if self.model_dir is None:
            raise LoadError("No model to load: set option.model_id to a Hub id or a folder")
        return self.model_dir

    @property
    def draft_tokens(self) -> int | None:
        """The most draft tokens in a step, under either of the option's names, or None for the default."""
        return self.speculative_length if self.speculative_tokens is None else self.speculative_tokens

    @property
    def uses_draft_model(self) -> bool:
        return bool(self.speculative_draft_model) and self.draft_tokens != 0

    @property
    def max_open_sequences(self) -> int:
        """An upper bound on the sequences that are admitted at once, which is known before the model is loaded."""
        is_chosen = "max_rolling_batch_size" in self.model_fields_set
        own = (self.max_rolling_batch_size if is_chosen else MAX_DEFAULT_BATCH_SIZE) + self.max_queued_requests
        return own + sum(Settings.from_properties(each).max_open_sequences for each in self.other_models().values())

    @property
    def max_images(self) -> int:
        """The most images in one request. 0 turns images off."""
        return self.limit_mm_per_prompt.get("image", DEFAULT_MAX_IMAGES)

    @property
    def places_layers(self) -> bool:
        """Whether accelerate is asked to spread the layers over devices, or to offload some."""
        return bool(self.device_map or self.max_memory or self.offload_folder)

    @property
    def chat_template_file(self) -> Path | None:
        """The file that `chat_template` names, or None if the option is unset or holds the template itself."""
        return self.path(self.chat_template) if self.chat_template and "{" not in self.chat_template else None

    @property
    def path_options(self) -> tuple[str, ...]:
        """The options whose value, if they have one, is a file or a folder."""
        return (*PATH_OPTIONS, "chat_template") if self.chat_template_file else PATH_OPTIONS

    def for_draft_model(self) -> Settings:
        """Return the settings that load `speculative_draft_model`, which is a Hub id or a path, on the same device."""
        assert self.speculative_draft_model is not None
        path = self.path(self.speculative_draft_model)
        shared = self.model_dump(include=SHARED_WITH_DRAFT_MODEL)
        return Settings(model_id=str(path) if path.exists() else self.speculative_draft_model, **shared)

    def other_models(self) -> dict[str, dict[str, Any]]:
        """Return the properties that load each entry of `models`.

        They have no `model_dir`, since the adapters and the formatters in that are the main model's.
        """
        shared = (self.model_fields_set & (SERVER_OPTIONS | INHERITED_OPTIONS)) - {"model_dir", "models"}
        defaults = self.model_dump(include=shared) | {"tensor_parallel_degree": 1}
        others = {}
        for name, options in self.models.items():
            names = ",".join([name, options.get("served_model_name", "")])
            others[name] = self.resolve_paths(defaults | options) | {"served_model_name": names}
        if others:
            entries = [Settings.from_properties(each) for each in others.values()]
            require_distinct_names(name for each in (self, *entries) for name in (*each.model_names, *each.adapters))
        return others

    def resolve_paths(self, properties: Mapping[str, Any]) -> dict[str, Any]:
        """Return one model's properties with their relative paths starting at the model directory."""
        resolved, own = dict(properties), Settings.from_properties(properties)
        for key in MODEL_OPTIONS:
            if getattr(own, key) and self.path(properties[key]).exists():  # otherwise it is a Hub id
                resolved[key] = str(self.path(properties[key]))
        resolved |= {key: str(self.path(properties[key])) for key in own.path_options if getattr(own, key)}
        if own.adapters:
            resolved["adapters"] = json.dumps({name: str(self.path(path)) for name, path in own.adapters.items()})
        return resolved

    def path(self, given: str) -> Path:
        """Resolve a path from an option. A relative one starts at the model directory."""
        return Path(self.model_dir or "", Path(given).expanduser())

    @cached_property
    def model_names(self) -> tuple[str, ...]:
        """The names that clients may use. For a path it is the last component, so that replies reveal no more of it."""
        given = [name.strip() for name in (self.served_model_name or "").split(",") if name.strip()]
        if given:
            return tuple(dict.fromkeys(given))
        path = Path(self.model).expanduser()
        if not path.exists():
            return (self.model,)
        return (path.resolve().name if path.is_dir() else path.name,)

    @property
    def model_name(self) -> str:
        """The name that clients see, where there is room for only one."""
        return self.model_names[0]


def require_distinct_names(names: Iterable[str]) -> None:
    """Raise if two of a server's models and adapters have one name, by which only the first could be reached."""
    if repeated := [name for name, count in Counter(names).items() if count > 1]:
        raise LoadError(f"option.models: two models or adapters have the name {repeated[0]!r}. Rename one")


def _parse_model_entry(name: str, entry: Any) -> dict[str, str]:
    """Return the options of one entry of `models`, as serving.properties would hold them."""
    if not MODEL_NAME.fullmatch(name):
        raise ValueError(f"{name!r} should be a name with no comma, and no space at either end")
    given = {"model_id": entry} if isinstance(entry, str) else entry
    if not (isinstance(given, dict) and given.get("model_id") and isinstance(given["model_id"], str)):
        raise ValueError(f"{name} should be a Hub id, a folder, or an object with a model_id")
    options = {key: _to_property_value(each) for key, each in given.items() if each is not None}
    for key in options:
        if key in SERVER_OPTIONS or is_djl_option(key):
            raise ValueError(f"{name} should not set {key}, which is for the whole server")
        if key in MAIN_MODEL_OPTIONS:
            raise ValueError(f"{name} should not set {key}, which only the main model may")
    try:
        Settings.from_properties(options)
    except LoadError as error:
        raise ValueError(f"{name}: {error}") from None
    return options


def find_task(name: Any) -> Task | None:
    """Return the task that has this name, or None if we do not serve it."""
    return TASK_SPELLINGS.get(str(name).strip().lower().replace("_", "-"))


def _degree_from_dimensions(dimensions: str, stated_degree: str | None) -> str:
    """Convert AxoNN's [x, y, z] to a tensor-parallel degree. z must be 1, since it shards the batch and not a layer."""
    match = re.fullmatch(r"[\[(]?\s*([1-9]\d*)[,\s]+([1-9]\d*)[,\s]+1\s*[])]?", dimensions)
    if not match:
        raise LoadError(f"option.tp_dimensions: should be [x, y, 1], got {dimensions!r}")
    degree = str(int(match[1]) * int(match[2]))
    if stated_degree not in (None, "", "1", degree):  # older packages say 1
        raise LoadError(
            f"option.tp_dimensions makes {degree} ranks, but option.tensor_parallel_degree is {stated_degree}"
        )
    return degree


def _to_property_value(value: Any) -> str:
    """Return a Python value as the text that serving.properties would hold."""
    if isinstance(value, list | tuple):
        return ",".join(map(str, value))
    return json.dumps(value, default=str) if isinstance(value, Mapping) else str(value).strip()


def is_djl_option(key: str) -> bool:
    """Whether DJL acts on this key. Some of its keys take a device's prefix, as in `gpu.maxWorkers`."""
    return key.lower().removeprefix("gpu.").removeprefix("cpu.") in DJL_KEYS


def is_known_option(key: str) -> bool:
    return key in Settings.model_fields or is_djl_option(key)
