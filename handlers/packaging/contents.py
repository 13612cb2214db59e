"""List the files of a package, and check that it will load."""

from __future__ import annotations

import json
import logging
import re
import tempfile
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from handlers.hosts.model_directory import SHIPPED_FOLDER, SOURCE_ROOT, format_properties, shipped_file
from handlers.packaging.archive import Contents
from handlers.packaging.targets import Target
from handlers.services.drafting import open_draft
from handlers.services.embedding import EmbeddingService
from handlers.services.fallback import choose_decoder
from handlers.services.families import model_service_for
from utilities.checkpoint.containment import is_trusted, require_inside
from utilities.checkpoint.files import ADAPTER_CONFIG, LICENCE_FILES, TEKKEN_FILE, is_litgpt, small_files, weight_files
from utilities.checkpoint.reader import Checkpoint
from utilities.checkpoint.sentence_transformers import SentenceTransformersConfig
from utilities.checkpoint.tekken import convert_tekken, has_only_tekken
from utilities.checkpoint.tokenizer import load_tokenizer, needs_sentencepiece
from utilities.errors import LoadError, naming_model
from utilities.kernels.cpu.build import BuildError, buildable_instruction_sets
from utilities.kernels.cpu.library import library_file
from utilities.kernels.gpu.flash_wheels import parse_wheel_name
from utilities.loading.backend_selection import WHEEL_FOLDER, select_converter, wheel_folders
from utilities.loading.unused_options import report_unused_options
from utilities.lora.own_template import TEMPLATE_FILES
from utilities.lora.peft import PeftAdapter
from utilities.lora.registry import FOLDER, adapters_in, refusal
from utilities.lora.serving import servable_deltas
from utilities.model.saving import write_quantized
from utilities.model.spec import DecoderSpec
from utilities.model.weights import StoredWeights
from utilities.settings import Settings, is_known_option
from utilities.system.interpreter import OUR_PACKAGES

logger = logging.getLogger(__name__)

# These options point at files on this machine, or on the Hub. In a package those files have fixed places.
CODE_OPTIONS = ("family", "formatters")
LOCAL_OPTIONS = (*CODE_OPTIONS, "adapters", "base_model", "checkpoint", "flash_attn_wheel_dir", "model_id", "revision")
CODE_SUFFIXES = (".py", ".h", ".cpp", ".json")
DRAFT_FOLDER = "draft"
MODELS_FOLDER = "models"


class Prefixes(NamedTuple):
    """Where one model's files go. Each is a folder with its trailing slash, or "" for the top."""

    checkpoint: str
    code: str  # for the files that its options name
    others: str  # for its adapters and its draft model


def list_contents(
    properties: Mapping[str, str], target: Target, flash_wheels: Sequence[Path], scratch: Path
) -> Contents:
    """Return the package's files. Whatever would keep it from loading is refused here, and not on the endpoint.

    With `option.quantize`, the small weights are written into `scratch`.
    """
    settings = Settings.from_properties(properties)
    contents: dict[str, Path | bytes] = {target.code_prefix + name: file for name, file in _code_files().items()}
    for wheel in _flash_attn_wheels(settings, flash_wheels):
        contents[f"{target.code_prefix}{WHEEL_FOLDER}/{wheel.name}"] = wheel
    for name, source_code in target.entry_points.items():
        contents[name] = source_code.encode() if source_code else shipped_file("model.py")

    entries = {}
    for name, folder in _model_folders(settings.models).items():
        prefixes = Prefixes(checkpoint=f"{folder}/", code=f"{folder}/", others=f"{folder}/")
        with naming_model(name):
            options = _add_model(contents, settings.models[name], prefixes, scratch)
        entries[name] = {"model_id": folder, **options}
    main = {key: value for key, value in properties.items() if key != "models"}
    prefixes = Prefixes(target.checkpoint_prefix, target.code_prefix, others="")
    options = target.options | _add_model(contents, main, prefixes, scratch)
    if entries:
        options["models"] = json.dumps(entries)
    properties_file = "serving.properties" if target.runs_djl else f"{target.code_prefix}serving.properties"
    return contents | {properties_file: format_properties(options, for_djl=target.runs_djl).encode()}


def _model_folders(names: Iterable[str]) -> dict[str, str]:
    """Return a folder for each entry of `option.models`. A name may be a Hub id, which is not fit for one."""
    folders: dict[str, str] = {}
    for number, name in enumerate(names):
        stem = re.sub(r"[^a-z0-9]+", "-", name.lower())
        folders[name] = f"{MODELS_FOLDER}/{stem}" if stem == name else f"{MODELS_FOLDER}/{stem}_{number}"
    return folders


def _add_model(
    contents: dict[str, Path | bytes], properties: Mapping[str, str], prefixes: Prefixes, scratch: Path
) -> dict[str, str]:
    """Add one model's files to the contents, and return its options as the package will have them."""
    settings = Settings.from_properties(properties)
    checkpoint = Checkpoint(Path(settings.model))
    tokenizer = load_tokenizer(checkpoint)
    spec = _check_loadable(checkpoint, properties, settings)

    report_unused_options(properties)  # they stay out of the package, since they may be secrets
    options = {key: value for key, value in properties.items() if is_known_option(key) and key not in LOCAL_OPTIONS}

    if settings.speculative_draft_model:
        draft, draft_spec = open_draft(settings, tokenizer)
        StoredWeights(draft, draft_spec).check()
        folder = options["speculative_draft_model"] = prefixes.others + DRAFT_FOLDER
        contents |= {f"{folder}/{name}": file for name, file in _checkpoint_files(draft.folder, False).items()}
    adapter_files = _adapter_files(checkpoint.folder, settings, spec)
    contents |= {prefixes.others + name: file for name, file in adapter_files.items()}
    for option in CODE_OPTIONS:
        if python_file := getattr(settings, option):
            options[option] = f"{prefixes.code}{option}.py"
            contents[options[option]] = Path(python_file)
    if settings.chat_template_file:
        options["chat_template"] = f"{prefixes.code}configured_template.jinja"
        contents[options["chat_template"]] = settings.chat_template_file

    files = _checkpoint_files(checkpoint.folder, settings.trust_remote_code)
    if spec and settings.quantize and checkpoint.quantization_config is None:  # last, since it takes longest
        files = _with_quantized_weights(files, checkpoint, spec, settings, Path(tempfile.mkdtemp(dir=scratch)))
    contents |= {prefixes.checkpoint + name: file for name, file in files.items()}
    return options


def _check_loadable(checkpoint: Checkpoint, properties: Mapping[str, str], settings: Settings) -> DecoderSpec | None:
    """Check the config and the weights' shapes. Return the spec, or None if transformers will run it."""
    service = model_service_for(properties)
    if isinstance(service, EmbeddingService):
        SentenceTransformersConfig.read(checkpoint.folder)
        return None
    spec = choose_decoder(service, checkpoint, settings)
    if not isinstance(spec, DecoderSpec):
        return None
    spec = replace(spec, mtp=None)  # a head is packaged as it is stored, since no load depends on it
    StoredWeights(checkpoint, spec).check()
    return spec


def _checkpoint_files(folder: Path, with_code: bool) -> dict[str, Path | bytes]:
    """Return the files that a load reads, and the licences. Weights in a second format are left out."""
    licences = small_files(folder, patterns=LICENCE_FILES)
    found = [*_weights_and_index(folder), *licences, *small_files(folder, with_code)]
    files: dict[str, Path | bytes] = {file.relative_to(folder).as_posix(): file for file in found}
    files.pop(TEKKEN_FILE, None)
    if has_only_tekken(folder):  # both are converted here, so that the image needs no converter
        files |= convert_tekken(folder)
    elif needs_sentencepiece(folder):
        files["tokenizer.json"] = load_tokenizer(Checkpoint(folder)).backend_tokenizer.to_str().encode()
    return files


def _weights_and_index(folder: Path) -> list[Path]:
    weights = weight_files(folder)
    return weights + [index for index in folder.glob("*.index.json") if weights[0].suffix in index.suffixes]


def _with_quantized_weights(
    files: dict[str, Path | bytes], checkpoint: Checkpoint, spec: DecoderSpec, settings: Settings, scratch: Path
) -> dict[str, Path | bytes]:
    """Return a checkpoint's files with small weights, and a config that says so, in place of its own."""
    if is_litgpt(checkpoint.folder):
        logger.warning("LitGPT's config cannot describe quantized weights, so they will be rounded at each start.")
        return files
    logger.info("Rounding the weights, which takes a while ...")
    converter = select_converter(settings.model_copy(update={"attention_backend": "cpu"}))
    write_quantized(checkpoint, spec, scratch, converter)
    replaced = _weights_and_index(checkpoint.folder)
    kept = {name: file for name, file in files.items() if file not in replaced}
    return kept | {file.name: file for file in scratch.iterdir()}


def _code_files() -> dict[str, Path]:
    """Return our source files by relative path, and the C++ kernels, which are built first if need be."""
    files = {
        file.relative_to(SOURCE_ROOT).as_posix(): file
        for package in OUR_PACKAGES
        for file in (SOURCE_ROOT / package).rglob("*")
        if file.suffix in CODE_SUFFIXES and file.parent != SHIPPED_FOLDER
    }
    for instruction_set in buildable_instruction_sets():
        try:
            library = library_file(instruction_set)
        except BuildError as error:
            lacking = f"C++ kernels for {instruction_set} and later processors"
            logger.warning("The package has no %s, so it will be slower on them, because %s", lacking, error)
            break
        files[f"utilities/kernels/cpu/{library.name}"] = library
    return files


def _adapter_files(checkpoint_folder: Path, settings: Settings, spec: DecoderSpec | None) -> dict[str, Path]:
    """Check that each LoRA adapter can be served with this model, and return its config, weights and template."""
    folders = adapters_in([checkpoint_folder]) | {name: Path(path) for name, path in settings.adapters.items()}
    files = {}
    for name, folder in folders.items():
        try:
            if "/" in name or name.startswith("."):
                raise LoadError("its name should be fit for a folder")
            adapter = PeftAdapter(folder)
            servable_deltas(adapter, spec)
        except LoadError as error:
            raise refusal(name, error) from None
        adapter_files = [folder / ADAPTER_CONFIG, adapter.file, *small_files(folder, patterns=TEMPLATE_FILES)]
        if not is_trusted(folder, settings):
            require_inside(folder, adapter_files)
        for file in adapter_files:
            files[f"{FOLDER}/{name}/{file.name}"] = file
    return files


def _flash_attn_wheels(settings: Settings, named_wheels: Sequence[Path]) -> list[Path]:
    """Return the wheels in the configured folders and the named ones. Which of them fits is decided on the endpoint."""
    wheels = [wheel for folder in wheel_folders(settings) for wheel in folder.glob("flash_attn*.whl")]
    wheels += named_wheels
    for wheel in wheels:
        complaint = f"{wheel} should be a flash-attn wheel, under the name that it was released with"
        if not wheel.is_file():
            raise LoadError(f"{complaint}. There is no such file")
        try:
            parse_wheel_name(wheel)
        except ValueError as reason:
            raise LoadError(f"{complaint}. It {reason}") from None
    return wheels
