"""Write the folder that stands for a GGUF model: its config, its tokenizer, links to its files, and an index."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from utilities.checkpoint.files import GGUF_INDEX, GGUF_INDEX_VERSION
from utilities.checkpoint.gguf.architectures import find_architecture
from utilities.checkpoint.gguf.model import Model
from utilities.checkpoint.gguf.reader import QuickReader
from utilities.checkpoint.gguf.tokenizer import build_tokenizer, end_token_ids, tokenizer_config
from utilities.checkpoint.writer import write_json
from utilities.errors import LoadError, one_line

SAMPLING_KEYS = {
    "temp": "temperature",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "penalty_repeat": "repetition_penalty",
}


def write_folder(files: Sequence[Path], folder: Path) -> None:
    """Describe the model in these files, of which the first has the metadata."""
    metadata, readers = _open(files)
    tensors = {file.name: reader.tensors for file, reader in readers.items()}
    try:
        config, index = find_architecture(metadata).describe(Model(metadata, tensors))
        tokenizer = build_tokenizer(metadata).to_str()
        written = {
            "config.json": config | {"eos_token_id": end_token_ids(metadata)},
            "tokenizer_config.json": tokenizer_config(metadata),
            GGUF_INDEX: {"format_version": GGUF_INDEX_VERSION, **index},
        }
    except LoadError as error:
        raise LoadError(f"{files[0]} {error}") from None
    except KeyError as key:
        raise LoadError(f"{files[0]} is not a whole language model: it has no {key}") from None
    except Exception as error:  # a value of the wrong type, or what tokenizers raises, which is a bare Exception
        raise LoadError(f"{files[0]} has metadata that is not valid: {one_line(error)}") from error

    (folder / "tokenizer.json").write_text(tokenizer, encoding="utf-8")
    for file in files:
        (folder / file.name).symlink_to(file.resolve())
    if sampling := _sampling_defaults(metadata):
        written["generation_config.json"] = sampling
    for name, content in written.items():
        write_json(content, folder / name)


def _open(files: Sequence[Path]) -> tuple[dict[str, Any], dict[Path, QuickReader]]:
    """Return the first file's metadata, and a reader for each file."""
    metadata: dict[str, Any] = {}
    readers = {}
    for file in files:
        try:
            readers[file] = QuickReader(file)
            metadata = metadata or {key: field.contents() for key, field in readers[file].fields.items()}
        except Exception as error:  # the library lets numpy's errors through
            raise LoadError(
                f"{file} is damaged, cut short, or not a GGUF file that the gguf library reads: {one_line(error)}"
            ) from error
        if readers[file].byte_order == "S":
            raise LoadError(f"{file} is for big-endian machines. Use the model's ordinary GGUF file")
    if metadata.get("split.count", 0) > len(files):
        raise LoadError(f"{files[0]} is one of {metadata['split.count']} parts, which should keep their own names")
    return metadata, readers


def _sampling_defaults(metadata: dict[str, Any]) -> dict[str, Any]:
    """Return what the converter took from generation_config.json. It kept the numbers in fp32."""
    stated = {name: metadata.get(f"general.sampling.{key}") for key, name in SAMPLING_KEYS.items()}
    defaults = {name: round(value, 6) for name, value in stated.items() if value is not None}
    suppressed = metadata.get("tokenizer.ggml.suppress_tokens")
    return defaults | ({"suppress_tokens": suppressed} if suppressed else {})
