"""Load a checkpoint's tokenizer so that it gives the same tokens under every version of transformers.

transformers' class for a family may rebuild the tokenizer by its own rules, which change between versions and are wrong
for a checkpoint that only borrows the class's name. So tokenizer.json is loaded as it is, and such a class supplies
only defaults, or converts an older format.
"""

from __future__ import annotations

import inspect
import json
import logging
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import transformers
from tokenizers import Tokenizer, normalizers, processors
from transformers import CONFIG_MAPPING, AutoConfig, PretrainedConfig, PreTrainedTokenizerFast
from transformers.utils import is_protobuf_available, is_sentencepiece_available

from utilities.checkpoint.config import IS_TRANSFORMERS_4, Config
from utilities.checkpoint.containment import view_of
from utilities.checkpoint.files import TEKKEN_FILE, read_json, read_optional_json, small_files
from utilities.checkpoint.reader import Checkpoint
from utilities.checkpoint.tekken import convert_tekken, has_only_tekken
from utilities.checkpoint.writer import write_json
from utilities.errors import LoadError, one_line

SPECIAL_TOKENS = ("bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token")
CONFIG_FILE = "tokenizer_config.json"
SPECIAL_TOKENS_FILE = "special_tokens_map.json"  # transformers takes each of its keys for one of the config's
# Their keys by which transformers would open another file. Published ones hold paths on their authors' machines.
FILE_KEYS = re.compile(r".*_files?|init_inputs|merges|vocab")
PROBE_TEXT = "The quick brown fox, aged 12, jumps over\nthe lazy dog's café."
REMEDY = "Add a tokenizer.json: tokenizer code that a checkpoint ships is not run"


def load_tokenizer(checkpoint: Checkpoint) -> Any:
    """Return the checkpoint's transformers tokenizer, which is backed by the tokenizers library and can pad."""
    folder = checkpoint.folder
    if not any(any(folder.glob(pattern)) for pattern in ("tokenizer*", "vocab.*", "*.model", TEKKEN_FILE)):
        raise LoadError(f"{folder} has no tokenizer. {REMEDY}")
    if needs_sentencepiece(folder) and not (is_sentencepiece_available() and is_protobuf_available()):
        raise LoadError(
            f"{folder} has a SentencePiece model and no tokenizer.json. To convert it, run: "
            "pip install sentencepiece protobuf"
        )
    converted = convert_tekken(folder) if has_only_tekken(folder) else {}
    config = json.loads(converted.pop(CONFIG_FILE)) if converted else read_optional_json(folder / CONFIG_FILE)
    try:
        with _hide_class_mismatch_warning(), _only_its_own_files(folder, config) as view:
            for name, content in converted.items():
                (view / name).write_bytes(content)
            tokenizer = _open_tokenizer(checkpoint, view, config)
    except LoadError:
        raise
    except Exception as error:  # tokenizers raises bare Exceptions
        raise LoadError(f"The tokenizer in {folder} cannot be loaded ({one_line(error)}). {REMEDY}") from error
    # With no vocabulary file, transformers 5 builds a tokenizer of special tokens alone.
    if not hasattr(tokenizer, "backend_tokenizer") or len(tokenizer) <= len(tokenizer.all_special_ids):
        raise LoadError(f"{folder} has no vocabulary that the tokenizers library reads. {REMEDY}")
    tokenizer.name_or_path = str(folder)
    _set_bos_and_eos(tokenizer, config.get("add_bos_token"), config.get("add_eos_token"))
    _set_default_chat_template(tokenizer, folder, config)
    if tokenizer.pad_token is None:
        tokenizer.pad_token = tokenizer.eos_token
    return tokenizer


def needs_sentencepiece(folder: Path) -> bool:
    """Whether the tokenizer has to be converted from a SentencePiece model."""
    return any(folder.glob("*.model")) and not (folder / "tokenizer.json").is_file()


@contextmanager
def _only_its_own_files(folder: Path, config: Config) -> Iterator[Path]:
    """Yield a view of the checkpoint's small files, in which the tokenizer's configs name no file."""
    configs = {CONFIG_FILE: config, SPECIAL_TOKENS_FILE: read_optional_json(folder / SPECIAL_TOKENS_FILE)}
    with view_of(folder, set(small_files(folder)) - {folder / name for name in (*configs, TEKKEN_FILE)}) as view:
        for name, stated in configs.items():
            write_json({key: value for key, value in stated.items() if not FILE_KEYS.fullmatch(key)}, view / name)
        yield view


def _open_tokenizer(checkpoint: Checkpoint, folder: Path, config: Config) -> Any:
    options = _special_tokens_for_transformers_4(config) if IS_TRANSFORMERS_4 else {}
    if (folder / "tokenizer.json").is_file():
        # transformers 4 writes this option, or its default, over the file's.
        pre_tokenizer = read_json(folder / "tokenizer.json").get("pre_tokenizer") or {}
        options["add_prefix_space"] = pre_tokenizer.get("add_prefix_space", False)
        tokenizer = PreTrainedTokenizerFast.from_pretrained(folder, **options)
        _apply_class_defaults(tokenizer, _family_class(checkpoint, config), config)
        return tokenizer
    if (folder / "tokenizer.model").is_file():
        return _convert_sentencepiece(checkpoint, folder, config, options)
    # Pass the family's default config, because transformers would validate the real one against its own model class.
    model_type = checkpoint.config.get("model_type")
    model_config = AutoConfig.for_model(model_type) if model_type in CONFIG_MAPPING else PretrainedConfig()
    return transformers.AutoTokenizer.from_pretrained(folder, config=model_config, trust_remote_code=False, **options)


def _special_tokens_for_transformers_4(config: Config) -> Config:
    """Return the options that replace transformers 5's list `extra_special_tokens` and its keys like `image_token`."""
    extra = config.get("extra_special_tokens") or {}
    named = {
        key: token
        for key, token in config.items()
        if key.endswith("_token") and key not in SPECIAL_TOKENS and isinstance(token, str)
    }
    if isinstance(extra, list):
        return {"extra_special_tokens": named, "additional_special_tokens": extra}
    return {"extra_special_tokens": named | extra}


def _family_class(checkpoint: Checkpoint, config: Config) -> Any:
    """Return the tokenizer class that the checkpoint names, or else its family's, or None if there is only generic."""
    stated = config.get("tokenizer_class") or checkpoint.config.get("tokenizer_class")
    # transformers lists some multimodal models, such as Qwen3-VL, only under the type of the whole.
    text_type, whole_type = checkpoint.config.get("model_type"), checkpoint.stored_config.get("model_type")
    if name := stated or _class_name_for(text_type) or _class_name_for(whole_type):
        stem = name.removesuffix("Fast")
        found = getattr(transformers, f"{stem}Fast" if IS_TRANSFORMERS_4 else stem, None)
        if found and issubclass(found, PreTrainedTokenizerFast) and found is not PreTrainedTokenizerFast:
            return found
    is_plain_sentencepiece = (checkpoint.folder / "tokenizer.model").is_file() and "auto_map" not in config
    return transformers.LlamaTokenizerFast if is_plain_sentencepiece else None


def _class_name_for(model_type: str | None) -> str | None:
    # Imported here, because under transformers 4 it takes seconds, for the modelling code.
    from transformers.models.auto.tokenization_auto import TOKENIZER_MAPPING_NAMES

    names = TOKENIZER_MAPPING_NAMES.get(model_type)
    name: str | None = names[-1] if isinstance(names, tuple) else names  # transformers 4 has a slow and a fast class
    return name


def _apply_class_defaults(tokenizer: Any, family_class: Any, config: Config) -> None:
    """Fill in what the checkpoint leaves to its tokenizer class. GPT-2's files, for one, name no EOS token."""
    if family_class is None:
        return
    for name, parameter in inspect.signature(family_class.__init__).parameters.items():
        is_unstated = name in SPECIAL_TOKENS and name not in config and getattr(tokenizer, name) is None
        if is_unstated and tokenizer.backend_tokenizer.token_to_id(str(parameter.default)) is not None:
            setattr(tokenizer, name, parameter.default)
    for name in ("model_input_names", "padding_side"):
        if name not in config:
            setattr(tokenizer, name, getattr(family_class, name))


def _convert_sentencepiece(checkpoint: Checkpoint, folder: Path, config: Config, options: Config) -> Any:
    """Convert tokenizer.model, with the defaults of transformers 4, for which such checkpoints were written."""
    family_class = _family_class(checkpoint, config)
    if family_class is None:
        raise ValueError(f"tokenizer_config.json names {config.get('tokenizer_class')}, which transformers lacks")
    tokenizer = family_class.from_pretrained(folder, **options)
    _set_bos_and_eos(tokenizer, add_bos=True, add_eos=None)
    if config.get("add_prefix_space") is False:  # the checkpoint departs from SentencePiece on purpose
        return tokenizer
    backend = tokenizer.backend_tokenizer
    if issubclass(family_class, transformers.LlamaTokenizerFast) and config.get("legacy") is not False:
        # As SentencePiece does, put a space before every text. transformers 5 skips one that starts with a space.
        backend.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
        backend.pre_tokenizer = None
    _check_conversion(backend, folder / "tokenizer.model")
    return tokenizer


def _check_conversion(converted: Tokenizer, file: Path) -> None:
    """Raise if the converted tokenizer differs from SentencePiece. A class assumes its family's training options."""
    import sentencepiece

    expected = sentencepiece.SentencePieceProcessor(model_file=str(file)).encode(PROBE_TEXT)
    if converted.encode(PROBE_TEXT, add_special_tokens=False).ids != expected:
        raise ValueError(f"transformers converts {file.name} into a tokenizer that gives other tokens")


def _set_bos_and_eos(tokenizer: Any, add_bos: bool | None, add_eos: bool | None) -> None:
    """Make the tokenizer add its BOS and EOS tokens or not. None, and a setting that already holds, change nothing."""
    backend = tokenizer.backend_tokenizer
    backend.no_padding()
    probe = backend.encode("a")
    text_positions = [index for index, sequence in enumerate(probe.sequence_ids) if sequence is not None]
    if not text_positions:
        return
    before, after = probe.ids[: text_positions[0]], probe.ids[text_positions[-1] + 1 :]
    prefix = _with_or_without(before, tokenizer.bos_token_id, add_bos)
    suffix = _with_or_without(after, tokenizer.eos_token_id, add_eos)
    if (prefix, suffix) == (before, after):
        return

    def template(text: str) -> list[str]:
        return [*(f"id{token_id}" for token_id in prefix), text, *(f"id{token_id}" for token_id in suffix)]

    # A token goes by an alias, since its own text could be read as the template's syntax.
    aliases = [
        {"id": f"id{token_id}", "ids": [token_id], "tokens": [backend.id_to_token(token_id)]}
        for token_id in {*prefix, *suffix}
    ]
    backend.post_processor = processors.TemplateProcessing(
        single=template("$A"), pair=template("$A") + template("$B:1"), special_tokens=aliases
    )


def _with_or_without(token_ids: list[int], token_id: int | None, wanted: bool | None) -> list[int]:
    if wanted is None or token_id is None or wanted == (token_id in token_ids):
        return token_ids
    return [token_id, *token_ids] if wanted else [other for other in token_ids if other != token_id]


def _set_default_chat_template(tokenizer: Any, folder: Path, config: Config) -> None:
    """Find the default template in the two places where transformers' tokenizers overlook it.

    They drop the one in tokenizer_config.json if there are additional templates, and a multimodal checkpoint may have
    one only in its processor's chat_template.json.
    """
    templates = tokenizer.chat_template
    if isinstance(templates, dict):
        if isinstance(config.get("chat_template"), str):
            templates.setdefault("default", config["chat_template"])
    elif not templates:
        tokenizer.chat_template = read_optional_json(folder / "chat_template.json").get("chat_template")


@contextmanager
def _hide_class_mismatch_warning() -> Iterator[None]:
    """Hide transformers 4's warning that the class in use is not the one that the checkpoint names."""

    def is_wanted(record: logging.LogRecord) -> bool:
        return "is not the same type as the class" not in record.getMessage()

    transformers_logger = logging.getLogger("transformers.tokenization_utils_base")
    transformers_logger.addFilter(is_wanted)
    try:
        yield
    finally:
        transformers_logger.removeFilter(is_wanted)
