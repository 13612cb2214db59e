"""Read a checkpoint's config and tensors, from safetensors or pickle files."""

from __future__ import annotations

import logging
from collections.abc import Iterator, KeysView
from contextlib import contextmanager
from functools import cached_property
from itertools import chain
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file

from utilities.checkpoint.config import translate_config
from utilities.checkpoint.files import (
    GGUF_INDEX,
    INDEX_FILES,
    WEIGHT_FILES,
    read_config,
    read_json,
    read_optional_json,
    weight_files,
)
from utilities.checkpoint.multimodal import is_text_tensor, is_wrapper, text_config
from utilities.checkpoint.safetensors_file import SafetensorsFile
from utilities.errors import LoadError, one_line
from utilities.system.machine import is_out_of_memory

logger = logging.getLogger(__name__)

VALUE_HEAD = "v_head."  # TRL saves one beside a model that it trained by reinforcement learning
QUANTIZATION_FILES = {"gptq": "quantize_config.json", "awq": "quant_config.json"}


class Checkpoint:
    """A model's folder, from which tensors are read one at a time.

    Each read maps its file again, so a tensor's memory leaves the process as soon as the tensor is dropped.
    """

    def __init__(self, folder: Path, *, with_weights: bool = True) -> None:
        self.folder = folder
        self._with_weights = with_weights
        self._safetensors: dict[Path, SafetensorsFile] = {}  # `_file_of` fills it
        self.stored_config = read_config(folder)
        _refuse_other_files(self.stored_config)
        self.is_multimodal = is_wrapper(self.stored_config)
        self.is_gguf = (folder / GGUF_INDEX).is_file()  # then only `GgufTensors` reads its tensors

    @cached_property
    def config(self) -> dict[str, Any]:
        """The text model's config, in the spelling of the installed transformers."""
        try:
            return translate_config(text_config(self.stored_config))
        except LoadError:
            raise
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            raise LoadError(f"config.json is not valid: {type(error).__name__} {one_line(error)}") from error

    @cached_property
    def quantization_config(self) -> dict[str, Any] | None:
        """How the weights are quantized, if they are. Older GPTQ, AWQ and ModelOpt checkpoints have a file for it."""
        stated: dict[str, Any] | None = self.config.get("quantization_config")
        older = self.config.get("compression_config")  # compressed-tensors' first name for it
        if stated is None and isinstance(older, dict) and "config_groups" in older:
            return {"quant_method": "compressed-tensors", **older}
        for method, name in QUANTIZATION_FILES.items():
            if stated is None and (self.folder / name).is_file() and self._has_packed_weights():
                return {"quant_method": method, **read_json(self.folder / name)}
        return self._modelopt_config(stated or {}) or stated

    def _modelopt_config(self, stated: dict[str, Any]) -> dict[str, Any] | None:
        """Return ModelOpt's settings, from its own file and config.json. It has named itself there in several ways."""
        if not str(stated.get("quant_method") or "modelopt").startswith("modelopt"):
            return None
        in_file = read_optional_json(self.folder / "hf_quant_config.json").get("quantization")
        settings = (in_file if isinstance(in_file, dict) else {}) | stated
        return settings | {"quant_method": "modelopt"} if settings.get("quant_algo") else None

    def _has_packed_weights(self) -> bool:
        """Whether it has GPTQ's or AWQ's tensors, or may have. A dequantized checkpoint often keeps their file."""
        return not self.tensor_names or any(name.endswith(".qweight") for name in self.tensor_names)

    @property
    def tensor_names(self) -> KeysView[str]:
        return self._file_of.keys()

    @property
    def stated_dtype(self) -> torch.dtype:
        """The type that the config claims for the weights, for use when there are no weights to look at."""
        stated = self.config.get("dtype") or self.config.get("torch_dtype")
        return {"float32": torch.float32, "bfloat16": torch.bfloat16}.get(str(stated), torch.float16)

    def is_served(self, name: str) -> bool:
        """Whether this tensor has a part in generating text from text."""
        if name.startswith(VALUE_HEAD):
            return False
        return is_text_tensor(name) or not self.is_multimodal

    def report_unserved_parts(self, serves_images: bool) -> None:
        """Warn of each part of the checkpoint that is left out."""
        if self.is_multimodal and not serves_images:
            model_type = self.stored_config["model_type"]
            logger.warning("Only the text model of this %s checkpoint is served. Images are not.", model_type)
        if value_head := sorted(name for name in self.tensor_names if name.startswith(VALUE_HEAD)):
            logger.warning("The value head plays no part in generation, so it is left out: %s", ", ".join(value_head))

    def read(self, name: str) -> torch.Tensor:
        file = self._file_of.get(name)
        if file is None:
            raise LoadError(f"{self.folder} has no tensor {name}, which its config.json calls for")
        with _reading(file):
            if file.suffix != ".safetensors":
                return _unpickle(file)[name].detach()
            return self._safetensors[file].read(name)

    @cached_property
    def meta_tensors(self) -> list[torch.Tensor]:
        """Every tensor's shape and type. A pickle is parsed once for them all, and `read` would parse it for each."""
        files = set(self._file_of.values())
        tensors = (self.read(name) for name, file in self._file_of.items() if file.suffix == ".safetensors")
        pickled = (each for file in files if file.suffix != ".safetensors" for each in read_tensors(file).values())
        return [tensor.to("meta") for tensor in chain(tensors, pickled)]

    @cached_property
    def _file_of(self) -> dict[str, Path]:
        files = weight_files(self.folder) if self._with_weights and not self.is_gguf else []
        return {name: file for file in files for name in self._names_in(file)}

    def _names_in(self, file: Path) -> list[str]:
        with _reading(file):
            if file.suffix != ".safetensors":
                return list(_unpickle(file))
            self._safetensors[file] = SafetensorsFile(file)
            return self._safetensors[file].names


def read_tensors(file: Path) -> dict[str, torch.Tensor]:
    """Read every tensor of one small file."""
    with _reading(file):
        tensors = load_file(file) if file.suffix == ".safetensors" else _unpickle(file)
        return {name: tensor.detach() for name, tensor in tensors.items()}


def _refuse_other_files(config: dict[str, Any]) -> None:
    """Raise if the config tells transformers to read another config, or other weights, than those that we read."""
    usual_values = {"configuration_files": (), "transformers_weights": (*WEIGHT_FILES, *INDEX_FILES)}
    for key, usual in usual_values.items():
        if config.get(key) and config[key] not in usual:
            raise LoadError(f"config.json sets {key} to {config[key]!r}. Give that file the usual name instead")


def _unpickle(file: Path) -> dict[str, torch.Tensor]:
    stored = torch.load(file, map_location="cpu", weights_only=True, mmap=True)
    tensors: dict[str, torch.Tensor] = stored.get("model", stored)  # a trainer's checkpoint has them one level down
    return tensors


@contextmanager
def _reading(file: Path) -> Iterator[None]:
    """Turn any failure to read the file into a `LoadError` that names it."""
    try:
        yield
    except Exception as error:  # pickle, zip and safetensors each raise kinds of their own
        reason = str(error).partition("\n")[0]
        if is_out_of_memory(error):
            raise LoadError(f"There is no memory left to map {file}. Allow this process more") from error
        raise LoadError(f"{file} is damaged or holds more than tensors: {reason}") from error
