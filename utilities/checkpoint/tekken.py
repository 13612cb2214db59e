"""Convert tekken.json, which is all the tokenizer that some of Mistral's checkpoints have, into the usual files.

mistral-common reads it, and writes its chat template. transformers has a converter too, but under version 4 that splits
text by another model's pattern.
"""

from __future__ import annotations

import json
from pathlib import Path

from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers

from utilities.checkpoint.files import CHAT_TEMPLATE_FILES, TEKKEN_FILE, read_json, read_optional_json, small_files
from utilities.errors import LoadError, one_line

DEFAULTS = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>", "pad_token": "<pad>", "add_bos_token": True}


def has_only_tekken(folder: Path) -> bool:
    return (folder / TEKKEN_FILE).is_file() and not small_files(folder, patterns=["tokenizer.json", "*.model"])


def convert_tekken(folder: Path) -> dict[str, bytes]:
    """Return tokenizer.json and tokenizer_config.json. What the checkpoint's own config or template says is kept."""
    file, stated = folder / TEKKEN_FILE, read_optional_json(folder / "tokenizer_config.json")
    # transformers suspects any Mistral of having the wrong pattern, and this one is the model's own.
    config = DEFAULTS | stated | {"tokenizer_class": "PreTrainedTokenizerFast", "fix_mistral_regex": False}
    try:
        tokenizer = _read_tokenizer(file)
        if not (config.get("chat_template") or small_files(folder, patterns=CHAT_TEMPLATE_FILES)):
            from mistral_common.integrations.chat_templates.chat_templates import convert_tokenizer_to_chat_template

            config["chat_template"] = convert_tokenizer_to_chat_template(file)
    except Exception as error:  # mistral-common may be missing or too old, and it checks a file with assertions
        raise LoadError(
            f"{file} cannot be converted ({type(error).__name__} {one_line(error)}). Add a tokenizer.json, or run: "
            "pip install -U mistral-common"
        ) from error
    return {"tokenizer.json": tokenizer.to_str().encode(), "tokenizer_config.json": json.dumps(config).encode()}


def _read_tokenizer(file: Path) -> Tokenizer:
    from mistral_common.tokens.tokenizers.tekken import Tekkenizer

    tekken = Tekkenizer.from_file(file)
    special = [tekken.id_to_piece(token) for token in range(tekken.num_special_tokens)]
    pieces = [tekken.id_to_byte_piece(token) for token in range(len(special), tekken.n_words)]
    return _byte_level_bpe(special, pieces, read_json(file)["config"]["pattern"])


def _byte_level_bpe(special: list[str], pieces: list[bytes], pattern: str) -> Tokenizer:
    """tiktoken joins whichever two neighbours make the earliest piece, so the pieces' order is that of the merges."""
    from transformers.convert_slow_tokenizer import bytes_to_unicode

    letters = bytes_to_unicode()
    words = [piece.decode("latin-1").translate(letters) for piece in pieces]
    ordinary = set(words)
    halves = ((word[:cut], word[cut:]) for word in words for cut in range(1, len(word)))
    merges = [(left, right) for left, right in halves if left in ordinary and right in ordinary]
    vocabulary = {word: token for token, word in enumerate([*special, *words])}

    tokenizer = Tokenizer(models.BPE(vocabulary, merges, ignore_merges=True))
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.Split(Regex(pattern), "isolated"), to_bytes])
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(special)
    return tokenizer
