"""Find a checkpoint's files, on disk or on the Hub."""

from __future__ import annotations

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import yaml
from huggingface_hub import snapshot_download

from utilities.errors import LoadError, one_line
from utilities.settings import Settings

TOKENIZER_FILES = (
    "tokenizer* special_tokens_map.json added_tokens.json vocab.* merges.txt *.model chat_template.*".split()
)
SMALL_FILES = [*"config.json generation_config.json quant*_config.json model_config.yaml".split(), *TOKENIZER_FILES]
WEIGHT_FILES = ("model.safetensors", "pytorch_model.bin")  # each whole, or as the shards that its index lists
ADAPTER_CONFIG, ADAPTER_FILES = "adapter_config.json", ("adapter_model.safetensors", "adapter_model.bin")
LITGPT_CONFIG, LITGPT_WEIGHTS = "model_config.yaml", "lit_model.pth"


def locate(settings: Settings, *, with_weights: bool = True) -> Path:
    """The folder that holds the model, downloaded first if it is a Hub id. Its code comes only if it is trusted."""
    model, revision = settings.model, settings.revision
    folder = Path(model).expanduser()
    if folder.is_dir():
        if not any((folder / name).is_file() for name in ("config.json", ADAPTER_CONFIG, LITGPT_CONFIG)):
            inside = ", ".join(sorted(found.parent.name for found in folder.glob("*/*config.json"))[-3:])
            remedy = (
                f"Name a folder inside it, such as {inside}"
                if inside
                else "Set option.model_id to a Hub id or a checkpoint's folder"
            )
            raise LoadError(f"{folder} has no config.json. {remedy}")
        return folder
    if model.startswith(("/", ".", "~")):
        raise LoadError(f"{model} is not a folder")
    code = ["*.py"] if settings.trust_remote_code else []
    folder = _download(model, revision, [*SMALL_FILES, ADAPTER_CONFIG, "*.index.json", *code])
    choices = [*WEIGHT_FILES, LITGPT_WEIGHTS, *ADAPTER_FILES]
    for name in choices if with_weights else ():
        _download(model, revision, [file.name for file in _files_of(folder, name)])
        if all(file.is_file() for file in _files_of(folder, name)):
            break
    return folder


def is_adapter(folder: Path) -> bool:
    """Trainers often leave a config.json beside an adapter, so it takes whole weights to make it anything else."""
    has_weights = any(any(folder.glob(f"{name}*")) for name in WEIGHT_FILES)
    return (folder / ADAPTER_CONFIG).is_file() and not has_weights


def is_litgpt(folder: Path) -> bool:
    """LitGPT keeps the config.json, and at first the weights, of the checkpoint that it converted."""
    has_weights = any(folder.glob(f"{LITGPT_WEIGHTS}*"))
    return (folder / LITGPT_CONFIG).is_file() and (has_weights or not (folder / "config.json").is_file())


def read_config(folder: Path) -> dict[str, Any]:
    if not is_litgpt(folder):
        return read_json(folder / "config.json")
    try:
        return {**yaml.safe_load((folder / LITGPT_CONFIG).read_bytes()), "model_type": "litgpt"}
    except (OSError, yaml.YAMLError, TypeError) as error:
        raise LoadError(f"{folder / LITGPT_CONFIG} cannot be read as a YAML mapping: {one_line(error)}") from error


def small_files(folder: Path, with_code: bool = False, patterns: Sequence[str] = SMALL_FILES) -> list[Path]:
    """By name, since a training run's folder also holds data and logs."""
    found = {file for pattern in (*patterns, *["*.py"] * with_code) for file in folder.glob(pattern)}
    return sorted(file for file in found if file.is_file())


def weight_files(folder: Path) -> list[Path]:
    if is_litgpt(folder):
        if not (folder / LITGPT_WEIGHTS).is_file():
            raise LoadError(f"{folder} has no {LITGPT_WEIGHTS}. After a LoRA run, litgpt merge_lora writes it")
        return [folder / LITGPT_WEIGHTS]
    for name in WEIGHT_FILES:
        if all(file.is_file() for file in _files_of(folder, name)):
            return _files_of(folder, name)
    for name in WEIGHT_FILES:
        if (folder / f"{name}.index.json").is_file():
            missing = ", ".join(file.name for file in _files_of(folder, name) if not file.is_file())
            raise LoadError(f"{folder} lacks {missing}, which {name}.index.json lists")
    raise LoadError(f"{folder} has no weights: expected model.safetensors or pytorch_model.bin, whole or sharded")


def read_json(file: Path) -> dict[str, Any]:
    try:
        content = json.loads(file.read_bytes())
    except (OSError, ValueError) as error:
        raise LoadError(f"{file} cannot be read as JSON: {error}") from error
    if not isinstance(content, dict):
        raise LoadError(f"{file} should hold a JSON object")
    return content


def _files_of(folder: Path, name: str) -> list[Path]:
    """Where the weights would be in this format, whether or not they are there."""
    index = folder / f"{name}.index.json"
    sharded = index.is_file() and not (folder / name).is_file()
    shards = read_json(index).get("weight_map", {}).values() if sharded else ()
    return sorted({folder / shard for shard in shards}) or [folder / name]


def _download(model: str, revision: str | None, patterns: list[str]) -> Path:
    try:
        return Path(snapshot_download(model, revision=revision, allow_patterns=patterns, ignore_patterns=["*/*"]))
    except Exception as error:  # the Hub client's errors share no base class across its versions
        raise LoadError(f"{model} is not a folder, and the Hub did not supply it: {one_line(error)}") from error
