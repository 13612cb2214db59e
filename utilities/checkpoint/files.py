"""Find a checkpoint's files, on disk or on the Hub."""

from __future__ import annotations

import glob
import json
import re
from collections.abc import Iterable, Sequence
from importlib.machinery import all_suffixes
from pathlib import Path
from typing import Any

import yaml

from utilities.errors import LoadError, one_line
from utilities.settings import Settings

# These are glob patterns. The small files are all that a model needs beside its weights.
ADDITIONAL_TEMPLATES = "additional_chat_templates/*.jinja"
CHAT_TEMPLATE_FILES = ["chat_template.*", ADDITIONAL_TEMPLATES]
TEKKEN_FILE = "tekken.json"
TOKENIZER_FILES = [
    "tokenizer*",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.*",
    "merges.txt",
    "*.model",
    TEKKEN_FILE,
    *CHAT_TEMPLATE_FILES,
]
MODULES_FILE = "modules.json"  # sentence-transformers' list of the steps after the model, each with a folder
MODULE_WEIGHTS = ["[0-9]_*/model.safetensors", "[0-9]_*/pytorch_model.bin"]
MODULE_FILES = ["[0-9]_*/config.json", *MODULE_WEIGHTS]
IMAGE_PROCESSOR_CONFIG = "preprocessor_config.json"
PROCESSOR_CONFIG = "processor_config.json"  # transformers 5 saves the image processor's config inside it
SMALL_FILES = [
    "config.json",
    "generation_config.json",
    "quant*_config.json",
    "hf_quant_config.json",
    "model_config.yaml",
    "config_sentence_transformers.json",
    "sentence_*_config.json",
    IMAGE_PROCESSOR_CONFIG,
    PROCESSOR_CONFIG,
    "video_preprocessor_config.json",  # transformers needs it to load the processor of a merged checkpoint
    MODULES_FILE,
    *MODULE_FILES,
    *TOKENIZER_FILES,
]
LICENCE_FILES = ["LICEN[SC]E*", "NOTICE*"]
WEIGHT_FILES = ("model.safetensors", "pytorch_model.bin")  # each whole, or as the shards that its index lists
ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_FILES = ("adapter_model.safetensors", "adapter_model.bin")
LITGPT_CONFIG = "model_config.yaml"
LITGPT_WEIGHTS = "lit_model.pth"
GGUF_WEIGHTS = "model.gguf"
GGUF_INDEX = f"{GGUF_WEIGHTS}.index.json"  # only a folder that checkpoint/gguf has written holds one
GGUF_INDEX_VERSION = 2  # packages hold the index, so every version must stay readable
INDEX_FILES = [f"{name}.index.json" for name in (*WEIGHT_FILES, GGUF_WEIGHTS)]
SHARD_SUFFIXES = (".safetensors", ".bin", ".gguf")
# A GGUF file for images, one that holds only a draft head, one of statistics, or a hidden one.
NOT_A_MODEL = re.compile(r"mmproj|^mtp-|imatrix\.gguf$|^\.")
GGUF_PART = re.compile(r"-\d{5}(?=-of-\d{5}\.gguf$)")  # in the name of a model that is split over several files
GGUF_BY_TYPE = re.compile(r"(\w[\w.-]*/[\w.-]+):([\w-]+)")  # llama.cpp's way to name a file: org/repo:Q4_K_M


def locate(settings: Settings, *, with_weights: bool = True) -> Path:
    """Return the folder that holds the model, downloading it first if it is a Hub id."""
    folder = Path(settings.model).expanduser()
    if folder.is_dir():
        _require_config(folder)
        return folder
    if settings.model.startswith(("/", ".", "~")):
        raise LoadError(f"{settings.model} is not a folder")
    return _download_model(settings, with_weights)


def locate_gguf(settings: Settings) -> list[Path]:
    """Return the model's GGUF files, downloading them if need be, or none if it is another kind of checkpoint.

    The options may name a file, a folder with one model in it, or a Hub repository with a file or a type:
    `org/repo/name.gguf` or `org/repo:Q4_K_M`.
    """
    path = Path(settings.model).expanduser()
    if path.is_dir():
        return _gguf_files_in(path)
    if by_type := GGUF_BY_TYPE.fullmatch(settings.model):
        return _download_gguf_of_type(settings.model_copy(update={"model_id": by_type[1]}), by_type[2])
    if path.suffix != ".gguf":
        return []
    if path.is_file():
        return _with_other_parts(path)
    if settings.model.startswith(("/", ".", "~")) or len(path.parts) < 3:
        raise LoadError(f"{settings.model} is not a file. For one on the Hub, write org/repository/name.gguf")
    repository, name = "/".join(path.parts[:2]), "/".join(path.parts[2:])
    patterns = [GGUF_PART.sub("-*", glob.escape(name))]
    folder = _download(settings.model_copy(update={"model_id": repository}), patterns, from_subfolders=True)
    if not (folder / name).is_file():
        raise LoadError(f"The Hub's {repository} has no {name}")
    return _with_other_parts(folder / name)


def _gguf_files_in(folder: Path) -> list[Path]:
    """Return a folder's GGUF model, unless it has weights that come first."""
    if any(any(folder.glob(f"{name}*")) for name in (*WEIGHT_FILES, *ADAPTER_FILES, LITGPT_WEIGHTS, GGUF_INDEX)):
        return []
    return _only_model(folder.glob("*.gguf"), folder, f"{folder} has several GGUF models")


def _download_gguf_of_type(settings: Settings, type_name: str) -> list[Path]:
    """Download the model whose name ends in this type, in capitals or not, from any of a repository's folders."""
    name = "*[-._]" + "".join(f"[{each.upper()}{each.lower()}]" if each.isalpha() else each for each in type_name)
    patterns = [f"{name}.gguf", f"{name}-?????-of-?????.gguf"]
    folder = _download(settings, patterns, from_subfolders=True)
    found = (file for pattern in patterns for file in folder.rglob(pattern))
    if files := _only_model(found, folder, f"The Hub's {settings.model} has several models in {type_name}"):
        return files
    raise LoadError(f"The Hub's {settings.model} has no GGUF file whose name ends in {type_name}")


def _only_model(files: Iterable[Path], folder: Path, if_several: str) -> list[Path]:
    """Return the parts of the one model that is among these GGUF files, or nothing if there is none."""
    candidates = sorted((file for file in files if not NOT_A_MODEL.search(file.name)), reverse=True)
    models = {file.with_name(GGUF_PART.sub("", file.name)): file for file in candidates}
    if len(models) > 1:
        names = ", ".join(sorted(str(file.relative_to(folder)) for file in models.values()))
        raise LoadError(f"{if_several}. Name one of them: {names}")
    return _with_other_parts(candidates[-1]) if candidates else []


def _with_other_parts(file: Path) -> list[Path]:
    if not file.is_file():
        raise LoadError(f"{file} is a link to a file that is missing")
    if not GGUF_PART.search(file.name):
        return [file]
    count = int(file.stem[-5:])
    parts = [file.with_name(GGUF_PART.sub(f"-{number:05}", file.name)) for number in range(1, count + 1)]
    if missing := [part.name for part in parts if not part.is_file()]:
        raise LoadError(f"{file} is one of {count} parts, and {', '.join(missing)} should be beside it")
    return parts or [file]


def _has_config(folder: Path) -> bool:
    return any((folder / name).is_file() for name in ("config.json", ADAPTER_CONFIG, LITGPT_CONFIG))


def _require_config(folder: Path) -> None:
    """Raise if the folder holds no model. People often name a training run's folder, so point at what is inside."""
    if _has_config(folder):
        return
    subfolders = sorted({config.parent.name for config in folder.glob("*/*config.json")})
    if subfolders:
        raise LoadError(f"{folder} has no config.json. Name a folder inside it, such as {', '.join(subfolders[-3:])}")
    raise LoadError(f"{folder} has no config.json. Set option.model_id to a Hub id or a checkpoint's folder")


def _download_model(settings: Settings, with_weights: bool) -> Path:
    """Download the small files, any code that is trusted, and the weights in the first format that is there."""
    code = ["*.py"] if settings.trust_remote_code else []
    folder = _download(settings, [*SMALL_FILES, ADAPTER_CONFIG, "*.index.json", *code])
    # Few models have these files, and the Hub's client complains if no pattern matches.
    _download(settings, [ADDITIONAL_TEMPLATES, *MODULE_FILES, "config.json"], from_subfolders=True)
    if with_weights:
        for name in (*WEIGHT_FILES, LITGPT_WEIGHTS, *ADAPTER_FILES):
            files = _expected_files(folder, name)
            _download(settings, [file.name for file in files])
            if all(file.is_file() for file in files):
                break
    if not _has_config(folder):
        raise LoadError(f"{settings.model} has no config.json. For GGUF, name a file: {settings.model}/NAME.gguf")
    return folder


def is_adapter(folder: Path) -> bool:
    """Whether the folder holds an adapter and no full weights. Trainers often leave a config.json beside one."""
    has_weights = any(any(folder.glob(f"{name}*")) for name in WEIGHT_FILES)
    return (folder / ADAPTER_CONFIG).is_file() and not has_weights


def is_litgpt(folder: Path) -> bool:
    """Whether the folder is LitGPT's. It may still hold the config.json and weights that it was converted from."""
    has_weights = any(folder.glob(f"{LITGPT_WEIGHTS}*"))
    return (folder / LITGPT_CONFIG).is_file() and (has_weights or not (folder / "config.json").is_file())


def read_config(folder: Path) -> dict[str, Any]:
    """Return config.json, or LitGPT's YAML config with a `model_type` added."""
    if not is_litgpt(folder):
        return read_json(folder / "config.json")
    try:
        return {**yaml.safe_load((folder / LITGPT_CONFIG).read_bytes()), "model_type": "litgpt"}
    except (OSError, yaml.YAMLError, TypeError) as error:
        raise LoadError(f"{folder / LITGPT_CONFIG} cannot be read as a YAML mapping: {one_line(error)}") from error


def small_files(folder: Path, with_code: bool = False, patterns: Sequence[str] = SMALL_FILES) -> list[Path]:
    """Return the model's files other than its weights. It goes by name, since a run's folder also has data and logs.

    A pattern never brings in code, such as a tokenizers.py that would be imported from the top of a package.
    """
    found = {file for pattern in patterns for file in folder.glob(pattern) if file.suffix not in all_suffixes()}
    if with_code:
        found.update(folder.glob("*.py"))
    return sorted(file for file in found if file.is_file())


def weight_files(folder: Path) -> list[Path]:
    """Return the files that hold the weights, preferring safetensors, or raise with what is missing."""
    if is_litgpt(folder):
        if not (folder / LITGPT_WEIGHTS).is_file():
            raise LoadError(f"{folder} has no {LITGPT_WEIGHTS}. After a LoRA run, litgpt merge_lora writes it")
        return [folder / LITGPT_WEIGHTS]
    for name in (*WEIGHT_FILES, GGUF_WEIGHTS):
        if all(file.is_file() for file in _expected_files(folder, name)):
            return _expected_files(folder, name)
    for name in (*WEIGHT_FILES, GGUF_WEIGHTS):
        if (folder / f"{name}.index.json").is_file():
            missing = ", ".join(file.name for file in _expected_files(folder, name) if not file.is_file())
            raise LoadError(f"{folder} lacks {missing}, which {name}.index.json lists")
    raise LoadError(
        f"{folder} has no weights: expected model.safetensors or pytorch_model.bin, whole or sharded. For GGUF on the "
        "Hub, name a file: org/repository/name.gguf"
    )


def read_json(file: Path) -> dict[str, Any]:
    try:
        content = json.loads(file.read_bytes())
    except (OSError, ValueError) as error:
        raise LoadError(f"{file} cannot be read as JSON: {error}") from error
    if not isinstance(content, dict):
        raise LoadError(f"{file} should hold a JSON object")
    return content


def read_optional_json(file: Path) -> dict[str, Any]:
    return read_json(file) if file.is_file() else {}


def shards_in(index: Path) -> list[Path]:
    """Return the files that an index lists, whether or not they exist. A missing index lists none."""
    weight_map = read_optional_json(index).get("weight_map", {})
    if not isinstance(weight_map, dict):
        raise LoadError(f"{index} should have a weight_map from each tensor's name to its file's")
    shards = sorted({Path(str(name)) for name in weight_map.values()})
    for shard in shards:
        if shard.is_absolute() or ".." in shard.parts or shard.suffix not in SHARD_SUFFIXES:
            raise LoadError(f"{index} names {shard}, which should be a .safetensors or .bin file in the same folder")
    return [index.parent / shard for shard in shards]


def _expected_files(folder: Path, name: str) -> list[Path]:
    """Return the file called `name`, or else the shards that its index lists, whether or not they exist."""
    whole = folder / name
    return [whole] if whole.is_file() else shards_in(folder / f"{name}.index.json") or [whole]


def _download(settings: Settings, patterns: list[str], from_subfolders: bool = False) -> Path:
    from huggingface_hub import snapshot_download  # here, so that a model on disk does not wait for the Hub's client

    model, revision = settings.model, settings.revision
    ignored = ["*mmproj*.gguf"] if from_subfolders else ["*/*"]  # in the Hub's patterns, * also matches a slash
    try:
        return Path(snapshot_download(model, revision=revision, allow_patterns=patterns, ignore_patterns=ignored))
    except Exception as error:  # the Hub client's errors share no base class across its versions
        raise LoadError(f"{model} is not a folder, and the Hub did not supply it: {one_line(error)}") from error
