"""Gather a command's options.

They come from MODEL's own serving.properties, from `OPTION_*` variables and from `-o`. A later source wins. MODEL may
come from anywhere, so unless the user trusts it, its file says only how to serve what is in its folder.
"""

from __future__ import annotations

import json
import logging
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import typer

from handlers.cli.common import console
from handlers.hosts.model_directory import options_in_environment, read_options, shipped_file
from handlers.packaging.targets import TARGETS
from utilities.checkpoint.containment import (
    PEFT_FILES,
    is_trusted,
    names_a_path,
    require_inside,
    require_self_contained,
)
from utilities.distributed.launcher import rank_to_join
from utilities.errors import LoadError, naming_model
from utilities.loading.model_source import checkpoint_folder
from utilities.lora.registry import adapters_in
from utilities.settings import MAIN_MODEL_OPTIONS, MODEL_OPTIONS, SERVER_OPTIONS, Settings, is_djl_option

logger = logging.getLogger(__name__)

PROPERTIES_FILES = ("serving.properties", "code/serving.properties")  # where the kinds of package keep theirs
# model_dir is among them because its model.py is imported, and lmi_compat because each adapter's is.
OPTIONS_THAT_RUN_CODE = ("family", "formatters", "lmi_compat", "model_dir", "trust_remote_code")
# All that a folder may set unless it is trusted. None runs code, writes a file, fetches a URL or reveals a prompt.
CHECKPOINT_OPTIONS = frozenset(
    """
    adapters async_scheduling attention_backend base_model chat_template checkpoint device_id device_map dtype
    enable_prefix_caching enable_stateful_sessions enforce_eager generation_config gpu_memory_utilization
    jumpstart_reply kv_cache_share kv_cache_tokens limit_mm_per_prompt load_format max_image_pixels max_memory
    max_model_len max_queued_requests max_request_tokens max_rolling_batch_prefill_tokens max_rolling_batch_size
    metrics_interval mm_processor_kwargs model_id models normalize num_threads output_formatter pooling
    prefix_cache_tokens quantize reasoning_parser reply_shape request_timeout reranking reserved_memory return_full_text
    revision served_model_name sessions_expiration shutdown_timeout sigmoid speculative_draft_model speculative_length
    speculative_tokens stored_responses_expiration stored_responses_mb task tensor_parallel_degree tgi_compat
    tool_call_parser tp_dimensions verify_checksums
    """.split()
)


def gather_properties(
    model: str,
    options: Sequence[str] | None,
    adapters: Sequence[str] | None = None,
    tensor_parallel: int | None = None,
    models: Sequence[str] | None = None,
) -> dict[str, str]:
    """Download the models if need be, and return the properties to initialize a service with.

    Every path in them is absolute, since DJL's worker runs in another directory.
    """
    properties = options_for_model(model, options, models)
    if tensor_parallel:
        properties["tensor_parallel_degree"] = str(tensor_parallel)
    settings = Settings.from_properties(properties)  # a bad option should not wait for a download
    if settings.tp_dimensions:  # DJL gives a worker its GPUs by the degree
        properties["tensor_parallel_degree"] = str(settings.tensor_parallel_degree)

    launched = rank_to_join(settings)
    if launched and launched.rank > 0:  # only rank 0 logs
        logging.disable(logging.WARNING)
    else:
        console.print(f"Loading {model} ...")

    if adapter_folders := _parse_pairs(adapters, "--adapter", "NAME=PATH"):
        properties["adapters"] = json.dumps(settings.adapters | adapter_folders)
    if settings.models:
        others = {name: _fetch_other_model(name, settings) for name in settings.models}
        properties["models"] = json.dumps(others)
    return _with_local_files(properties) | {"served_model_name": ",".join(settings.model_names)}


def _fetch_other_model(name: str, settings: Settings) -> dict[str, str]:
    """Return an entry of `models` with local files. What it gets from the main model stays out of it."""
    properties = settings.other_models()[name]
    with naming_model(name):
        fetched = _with_local_files(properties)
    return {key: value if key == "served_model_name" else fetched[key] for key, value in settings.models[name].items()}


def _with_local_files(given: Mapping[str, str]) -> dict[str, str]:
    """Download one model, and return its properties with an absolute path for everything that they name."""
    properties, settings = dict(given), Settings.from_properties(given)
    for key in settings.path_options:
        if properties.get(key):
            properties[key] = _absolute(properties[key])
    if settings.adapters:
        properties["adapters"] = json.dumps({name: _absolute(folder) for name, folder in settings.adapters.items()})
    properties["model_id"] = _absolute(checkpoint_folder(settings))
    if settings.speculative_draft_model:
        properties["speculative_draft_model"] = _absolute(checkpoint_folder(settings.for_draft_model()))
    return properties


def options_for_model(model: str, options: Sequence[str] | None, models: Sequence[str] | None = None) -> dict[str, str]:
    """Return the options from all three sources, with `model_id` naming the weights. Nothing is downloaded."""
    given = user_options(options)
    stored = _stored_options(Path(model).expanduser(), given)
    properties = stored | given | {"model_id": stored.get("model_id", model)}
    properties.pop("checkpoint", None)
    if entries := model_entries(properties, models):
        properties["models"] = json.dumps({name: _with_own_options(entry) for name, entry in entries.items()})
    return properties


def model_entries(properties: Mapping[str, str], models: Sequence[str] | None) -> dict[str, dict[str, str]]:
    """Return the entries of `option.models`, and those that `--model` adds."""
    added = {name: {"model_id": model} for name, model in _parse_pairs(models, "--model", "NAME=ID").items()}
    return Settings.from_properties({"models": properties.get("models")}).models | added


def _with_own_options(entry: Mapping[str, str]) -> dict[str, str]:
    """Return an entry laid over the serving.properties of its folder, without what that says about a server."""
    stored = _stored_options(Path(entry["model_id"]).expanduser(), entry) if entry["model_id"] else {}
    if "models" in stored:
        logger.warning("The further models of %s are not loaded. Name each with --model.", entry["model_id"])
    left_out = SERVER_OPTIONS | MAIN_MODEL_OPTIONS | {"served_model_name"}
    own = {key: value for key, value in stored.items() if key not in left_out}
    return {**own, **entry, "model_id": stored.get("model_id", entry["model_id"])}


def user_options(options: Sequence[str] | None) -> dict[str, str]:
    """Return the options from `OPTION_*` variables and `-o`."""
    given = _parse_options(options)
    if "model_id" in given:
        raise typer.BadParameter("give the model as MODEL, not as model_id", param_hint="-o")
    if "checkpoint" in given:
        logger.warning("option.checkpoint has no effect here: MODEL names the weights.")
    return options_in_environment() | given


def options_as_written(model: str, options: Sequence[str] | None) -> dict[str, str]:
    """Return the options from all three sources exactly as they were given, with no path resolved."""
    file = _find_properties_file(Path(model).expanduser())
    stored = read_options(file) if file else {}
    return stored | options_in_environment() | _parse_options(options)


def _parse_options(options: Sequence[str] | None) -> dict[str, str]:
    return {key.removeprefix("option."): value for key, value in _parse_pairs(options, "-o", "KEY=VALUE").items()}


def _parse_pairs(arguments: Sequence[str] | None, flag: str, expected_form: str) -> dict[str, str]:
    """Parse the values of a repeatable flag, each of which is a key, `=` and a value."""
    pairs = {}
    for argument in arguments or ():
        key, equals, value = argument.partition("=")
        if not (key.strip() and equals):
            raise typer.BadParameter(f"expected {expected_form}, got {argument!r}", param_hint=flag)
        pairs[key.strip()] = value
    return pairs


def _absolute(path: str | Path) -> str:
    return str(Path(path).expanduser().resolve())


def _stored_options(folder: Path, given: Mapping[str, str]) -> dict[str, str]:
    """Return the options of the folder's own serving.properties, if it has one. `given` are the user's."""
    file = _find_properties_file(folder)
    if file is None:
        return {}
    trust = Settings.from_properties({key: given.get(key) for key in ("trust_remote_code", "model_dir")})
    if is_trusted(folder, trust):
        return _resolve_paths(_read_allowed_options(file, _is_plain_option), folder)
    require_self_contained(folder)
    stored = _resolve_paths(_read_allowed_options(file, CHECKPOINT_OPTIONS.__contains__), folder)
    overridden = given.keys() - {"model_id"}  # the folder's own model_id is the one that counts
    _require_paths_inside({key: value for key, value in stored.items() if key not in overridden}, folder, file)
    return stored


def _find_properties_file(folder: Path) -> Path | None:
    return next((folder / name for name in PROPERTIES_FILES if (folder / name).is_file()), None)


def _is_plain_option(key: str) -> bool:
    """Whether an option runs no code, has no URL fetched and does not change how DJL starts."""
    return key not in (*OPTIONS_THAT_RUN_CODE, "allowed_media_domains") and not is_djl_option(key)


def _read_allowed_options(file: Path, is_allowed: Callable[[str], bool]) -> dict[str, str]:
    """Read a serving.properties. A warning names what is left out, unless we would have set it so ourselves."""
    stored = read_options(file)
    defaults = read_options(shipped_file("serving.properties")) | TARGETS["djl-cpu"].options
    if notable := [key for key in stored if not is_allowed(key) and stored[key] not in (defaults.get(key), "false")]:
        logger.warning("Not taken from %s: %s. Pass them with -o.", file, ", ".join(notable))
    allowed = {key: value for key, value in stored.items() if is_allowed(key) and value}
    if others := Settings.from_properties({"models": allowed.get("models")}).models:
        if left_out := [f"{name}'s {key}" for name, entry in others.items() for key in entry if not is_allowed(key)]:
            logger.warning("Not taken from %s: %s. Pass option.models with -o.", file, ", ".join(left_out))
        others = {name: {key: entry[key] for key in filter(is_allowed, entry)} for name, entry in others.items()}
        allowed["models"] = json.dumps(others)
    return allowed


def _require_paths_inside(stored: Mapping[str, str], folder: Path, file: Path) -> None:
    """Raise if an option from the folder's own file, with its path resolved, leads out of the folder."""
    settings = Settings.from_properties(stored)
    paths = [(key, stored[key]) for key in MODEL_OPTIONS if key in stored and names_a_path(stored[key])]
    paths += [(key, stored[key]) for key in settings.path_options if key in stored]
    paths += [("adapters", f"{adapter}/{name}") for adapter in settings.adapters.values() for name in PEFT_FILES]
    for key, path in paths:
        try:
            require_inside(folder, [Path(path).expanduser()])
        except LoadError as error:
            remedy = "or if you trust that folder, pass -o trust_remote_code=true"
            raise LoadError(f"{file} sets {key}: {error}, {remedy}") from None
    for entry in settings.models.values():
        _require_paths_inside(entry, folder, file)


def _resolve_paths(stored: dict[str, str], folder: Path) -> dict[str, str]:
    """Return the stored options with their relative paths starting at the folder, as they would under DJL."""
    options = dict(stored)
    settings = Settings.from_properties(options | {"model_dir": str(folder.absolute())})
    if settings.checkpoint:
        options.setdefault("model_id", settings.checkpoint)
    options = settings.resolve_paths(options)
    if settings.models:
        options["models"] = json.dumps({name: settings.resolve_paths(entry) for name, entry in settings.models.items()})

    # The service finds the folder's adapters by itself only when the weights are in the same folder.
    adapters = adapters_in([folder.absolute()]) if "model_id" in options else {}
    adapters |= {name: settings.path(path) for name, path in settings.adapters.items()}
    if adapters:
        options["adapters"] = json.dumps(adapters, default=str)
    return options
