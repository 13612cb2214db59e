"""Rebuild a GGUF model's tokenizer. The file has the vocabulary, and only a name for how text is split into words."""

from __future__ import annotations

import re
from collections.abc import Mapping
from enum import IntEnum
from typing import Any, NamedTuple

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers

from utilities.errors import LoadError

Metadata = Mapping[str, Any]

SPACE = "▁"  # SentencePiece's
SPECIAL_TOKENS = {"bos_token": "bos", "eos_token": "eos", "unk_token": "unknown", "pad_token": "padding"}
# GGUF has room for one EOS token where a model may have several, so llama.cpp knows these by their text.
END_TOKENS = """<|endoftext|> <|end_of_text|> <|im_end|> <|eom_id|> <|eot_id|> <|end|> <eos> <end_of_turn> <turn|>
    <|tool_response>""".split()
# Gemma 4's markers are special tokens, but the converter gives them another type, so that llama.cpp prints them.
MARKERS = ("<|channel>", "<channel|>", "<|tool_call>", "<tool_call|>", "<tool_response|>", '<|"|>')
TAG = re.compile(r"<[^<>]+>|\[\w+]")
# Settings that change which tokens a model reads or writes, and that we lack.
UNREAD_KEYS = ("normalizer.lowercase", "normalizer.strip_accents")


class TokenType(IntEnum):
    NORMAL = 1
    UNKNOWN = 2
    CONTROL = 3
    USER_DEFINED = 4
    UNUSED = 5
    BYTE = 6


class Splitting(NamedTuple):
    """How a byte-level tokenizer prepares text for its merges."""

    patterns: tuple[str, ...]  # each cuts up what the one before has left
    composes: bool = False  # it first normalizes the text to NFC, unless the file says
    keeps_whole_words: bool = False  # a word that is in the vocabulary is one token, whatever the merges would make
    adds_bos: bool = False  # unless the file says


_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_GPT_2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_QWEN_35 = rf"{_CONTRACTION}|{_LEAD}[\p{{L}}\p{{M}}]+|\p{{N}}| ?[^\s\p{{L}}\p{{M}}\p{{N}}]+[\r\n]*|{_SPACES}"
_EAST_ASIAN = r"[\u0800-\u9fa5\uac00-\ud7ff]+"  # as DeepSeek has it, with the scripts of India too
# DeepSeek LLM's words are of letters that have a case, but for some rare ones.
_RARE = r"\u0560-\u0588\u10c7-\u10ff\u1c80-\u1c8a\u2d00-\u2d2d\ua790-\uab6d"
_RARE += r"\x{10570}-\x{105bc}\x{10d50}-\x{10d85}\x{16e40}-\x{1dfff}"
_CASED_WORD = rf"\s?[\p{{Lu}}\p{{Ll}}\p{{Lt}}\u0295&&[^{_RARE}]]+"
_PUNCTUATION = r"\s?[!-/:-~\uff01-\uff0f\uff1a-\uff5e\u2018-\u201f\u3000-\u3002]+"


def _like_gpt_4(digits: str) -> tuple[str]:
    return (rf"{_CONTRACTION}|{_LEAD}\p{{L}}+|{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*|{_SPACES}",)


def _like_gpt_4o(digits: str, ending: str) -> tuple[str]:
    words = f"{_LEAD}{_UPPER}*{_LOWER}+{ending}|{_LEAD}{_UPPER}+{_LOWER}*{ending}"
    return (rf"{words}|{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACES}",)


_SPLITTINGS = {
    "gpt-2 granite-docling mellum phi-2": Splitting((_GPT_2,)),
    "mpt olmo": Splitting((_GPT_2,), composes=True),
    "mellum2 refact smollm starcoder": Splitting((r"\p{N}", _GPT_2)),
    "command-r": Splitting((r"\p{N}", _GPT_2), composes=True),
    "falcon": Splitting((r"[\p{P}$+<=>^~|`]+", _GPT_2, "[0-9]{3}")),
    "deepseek-coder": Splitting((r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", _EAST_ASIAN, r"\p{N}")),
    "deepseek-llm": Splitting((r"[\r\n]", _CASED_WORD, _PUNCTUATION, r"\s+\z", _EAST_ASIAN, r"\p{N}+")),
    "chatglm-bpe dbrx smaug-bpe": Splitting(_like_gpt_4(r"\p{N}{1,3}")),
    "glm4": Splitting(_like_gpt_4(r"\p{N}{1,3}"), keeps_whole_words=True),
    "falcon3 lfm2 llama-bpe llama-v3 llama3": Splitting(
        _like_gpt_4(r"\p{N}{1,3}"), keeps_whole_words=True, adds_bos=True
    ),
    "deepseek-r1-qwen qwen2": Splitting(_like_gpt_4(r"\p{N}"), composes=True),
    "qwen35": Splitting((_QWEN_35,), composes=True),
    "gpt-4o minimax-m2": Splitting(_like_gpt_4o(r"\p{N}{1,3}", f"{_CONTRACTION}?")),
    "pixtral tekken": Splitting(_like_gpt_4o(r"\p{N}", ""), keeps_whole_words=True, adds_bos=True),
}
SPLITTINGS = {name: splitting for names, splitting in _SPLITTINGS.items() for name in names.split()}


def build_tokenizer(metadata: Metadata) -> Tokenizer:
    """Return the tokenizer, short of its BOS and EOS tokens, which `tokenizer_config` asks for."""
    tokens, types = metadata["tokenizer.ggml.tokens"], _token_types(metadata)
    vocabulary = {token: token_id for token_id, token in reversed(list(enumerate(tokens)))}  # the first of any twins
    kind = metadata["tokenizer.ggml.model"]
    if kind not in ("gpt2", "llama", "gemma4"):
        raise LoadError(f"has a tokenizer of the kind {kind!r}, which we lack. Use its safetensors checkpoint")
    if key := next((key for key in UNREAD_KEYS if metadata.get(f"tokenizer.ggml.{key}")), None):
        raise LoadError(f"sets tokenizer.ggml.{key}, which we do not read. Use its safetensors checkpoint")
    tokenizer = _byte_level(metadata, vocabulary) if kind == "gpt2" else _sentencepiece(metadata, vocabulary)

    is_phi_3 = kind == "llama" and metadata["general.architecture"] == "phi3"  # whose tags swallow the space after them
    added = [
        AddedToken(
            token,
            special=token_type != TokenType.USER_DEFINED or token in END_TOKENS or token in MARKERS,
            normalized=False,
            rstrip=is_phi_3 and token not in ("<unk>", "<s>", "<|endoftext|>"),
        )
        for token, token_type in zip(tokens, types, strict=True)
        if token_type in (TokenType.UNKNOWN, TokenType.CONTROL, TokenType.USER_DEFINED)
    ]
    tokenizer.add_tokens(added)
    return tokenizer


def tokenizer_config(metadata: Metadata) -> dict[str, Any]:
    """Return tokenizer_config.json, with the chat templates."""
    config = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "add_bos_token": _adds_bos(metadata),
        "add_eos_token": metadata.get("tokenizer.ggml.add_eos_token", False),
        "clean_up_tokenization_spaces": False,
    }
    for name, key in SPECIAL_TOKENS.items():
        if (token_id := metadata.get(f"tokenizer.ggml.{key}_token_id")) is not None:
            config[name] = metadata["tokenizer.ggml.tokens"][token_id]
    prefix = "tokenizer.chat_template"
    templates = {"default": metadata[prefix]} if prefix in metadata else {}
    templates |= {key.removeprefix(f"{prefix}."): metadata[key] for key in metadata if key.startswith(f"{prefix}.")}
    if templates.keys() == {"default"}:
        config["chat_template"] = templates["default"]
    elif templates:
        config["chat_template"] = [{"name": name, "template": template} for name, template in templates.items()]
    return config


def end_token_ids(metadata: Metadata) -> list[int]:
    """Return every token that ends a reply."""
    stated = {metadata.get(f"tokenizer.ggml.{key}_token_id") for key in ("eos", "eot", "eom")}
    tokens = metadata["tokenizer.ggml.tokens"]
    # In gpt-oss's format, <|end|> ends only one message of a reply.
    ends = set(END_TOKENS) - ({"<|end|>"} if "<|return|>" in tokens else set())
    return [
        token_id
        for token_id, (token, token_type) in enumerate(zip(tokens, _token_types(metadata), strict=True))
        if token_id in stated or (token in ends and token_type in (TokenType.CONTROL, TokenType.USER_DEFINED))
    ]


def _adds_bos(metadata: Metadata) -> bool:
    """Gemma 4's first files say that it has no BOS. It needs one, so llama.cpp overrules them too."""
    kind = metadata["tokenizer.ggml.model"]
    usual = kind != "gpt2" or _splitting(metadata).adds_bos
    return kind == "gemma4" or bool(metadata.get("tokenizer.ggml.add_bos_token", usual))


def _token_types(metadata: Metadata) -> list[int]:
    """Return each token's type, which some files of Gemma have wrong."""
    types: list[int] = metadata["tokenizer.ggml.token_type"]
    tokens, model = metadata["tokenizer.ggml.tokens"], metadata["tokenizer.ggml.model"]
    if model == "gemma4":  # in its first files, <eos> has the normal type
        return [TokenType.CONTROL if token == "<eos>" else kind for token, kind in zip(tokens, types, strict=True)]
    if not _is_gemma(metadata) or model != "llama" or TokenType.USER_DEFINED in types:
        return types
    # In Google's own files, only a score of 0 sets the added tags apart.
    pieces = zip(tokens, metadata["tokenizer.ggml.scores"], types, strict=True)
    return [
        TokenType.USER_DEFINED if kind == TokenType.NORMAL and score == 0 and TAG.fullmatch(piece) else kind
        for piece, score, kind in pieces
    ]


def _is_gemma(metadata: Metadata) -> bool:
    return str(metadata["general.architecture"]).startswith("gemma")


def _splitting(metadata: Metadata) -> Splitting:
    # MPT's files are older than the key, and all its models have one tokenizer.
    name = metadata.get("tokenizer.ggml.pre", "mpt" if metadata["general.architecture"] == "mpt" else None)
    if name not in SPLITTINGS:
        raise LoadError(
            f"has the pre-tokenizer {name!r}, and we know only {', '.join(sorted(SPLITTINGS))}. Use a newer GGUF file, "
            "or the model's safetensors checkpoint"
        )
    return SPLITTINGS[name]


def _byte_level(metadata: Metadata, vocabulary: dict[str, int]) -> Tokenizer:
    splitting = _splitting(metadata)
    merges = _stated_merges(metadata)
    tokenizer = Tokenizer(models.BPE(vocabulary, merges, ignore_merges=splitting.keeps_whole_words))
    if metadata.get("tokenizer.ggml.normalizer.nfc", splitting.composes):
        tokenizer.normalizer = normalizers.NFC()
    splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in splitting.patterns]
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([*splits, to_bytes])
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer


def _sentencepiece(metadata: Metadata, vocabulary: dict[str, int]) -> Tokenizer:
    types = _token_types(metadata)
    if metadata["tokenizer.ggml.model"] == "gemma4":
        merges = _stated_merges(metadata)
    else:
        merges = _merges_by_score(vocabulary, metadata["tokenizer.ggml.scores"], types)
    unknown = next((piece for piece, token_id in vocabulary.items() if types[token_id] == TokenType.UNKNOWN), None)
    tokenizer = Tokenizer(models.BPE(vocabulary, merges, unk_token=unknown, fuse_unk=True, byte_fallback=True))

    normalizing = [normalizers.Replace(" ", SPACE)]
    decoding = [decoders.Replace(SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    if metadata.get("tokenizer.ggml.add_space_prefix", not _is_gemma(metadata)):
        normalizing.insert(0, normalizers.Prepend(SPACE))
        decoding.append(decoders.Strip(" ", 1, 0))
    tokenizer.normalizer = normalizers.Sequence(normalizing)
    tokenizer.decoder = decoders.Sequence(decoding)
    return tokenizer


def _stated_merges(metadata: Metadata) -> list[tuple[str, ...]]:
    return [tuple(merge.split(" ")) for merge in metadata["tokenizer.ggml.merges"]]


def _merges_by_score(vocabulary: dict[str, int], scores: list[float], types: list[int]) -> list[tuple[str, ...]]:
    """SentencePiece joins whichever two neighbours make the piece with the best score, so that orders the merges."""
    pieces = [piece for piece, token_id in vocabulary.items() if types[token_id] == TokenType.NORMAL]
    pieces.sort(key=lambda piece: (-scores[vocabulary[piece]], vocabulary[piece]))
    halves = ((piece[:cut], piece[cut:]) for piece in pieces for cut in range(len(piece) - 1, 0, -1))
    return [(left, right) for left, right in halves if left in vocabulary and right in vocabulary]
