"""Keep a control token that is spelled in a message, such as <|im_start|>, from being tokenized as one.

A chat template joins its own control tokens and the client's text into one string. So before it runs, `ESCAPE` is put
inside each spelling in the client's text. The tokenizer then no longer recognises it, and a normalizer takes the
escape out again before the text is split into ordinary tokens.
"""

from __future__ import annotations

import json
import re
import secrets
from collections.abc import Collection
from typing import Any

from tokenizers import AddedToken, Tokenizer, models, normalizers

from utilities.text.markers import TAG

# No client can know it, and digits come through whatever a template does to a string.
ESCAPE = f"{secrets.randbelow(10**24):024}"
MAX_TOKEN_LENGTH = 128
# These only mark parts of a turn. Prompts describe them, and templates look for them in past messages.
HARMLESS_TOKENS = frozenset("<think> </think> [THINK] [/THINK] <tool_call> </tool_call>".split())


def find_control_tokens(tokenizer: Tokenizer, template: str) -> frozenset[str]:
    """Return the special tokens, and the other added ones that the template writes, such as DeepSeek's for roles."""
    tags_in_template = set(TAG.findall(template))
    added = tokenizer.get_added_tokens_decoder().values()
    tokens = {token.content for token in added if token.special or token.content in tags_in_template}
    return frozenset(token for token in tokens if len(token) > 1) - HARMLESS_TOKENS


def find_tokens_that_text_can_become(tokenizer: Tokenizer) -> set[str]:
    """Return the control tokens that the tokenizer's model finds in ordinary text, as a Unigram model does."""
    model = tokenizer.model
    return {
        token.content
        for token_id, token in tokenizer.get_added_tokens_decoder().items()
        if _may_be_escaped(token)
        and token.content != getattr(model, "unk_token", None)
        and model.token_to_id(token.content) == token_id
        and [piece.id for piece in model.tokenize(token.content)] == [token_id]
    }


class Escaper:
    """Escapes some tokens wherever they are spelled."""

    def __init__(self, tokens: Collection[str]) -> None:
        self._tokens = tokens
        # A pattern that listed all of the tokens would be slow, since there may be thousands.
        irregular = [re.escape(token) for token in tokens if not TAG.fullmatch(token)]
        self._candidates = re.compile(f"(?=({'|'.join([*irregular, TAG.pattern])})).", re.DOTALL)

    def escape(self, value: Any) -> Any:
        """Return a copy of a JSON value in which every string is escaped."""
        if isinstance(value, str):
            return self._escape_text(value) if self._tokens else value
        if isinstance(value, dict):
            return {self.escape(key): self.escape(inner) for key, inner in value.items()}
        if isinstance(value, list):
            return [self.escape(inner) for inner in value]
        return value

    def _escape_text(self, text: str) -> str:
        """Escape a text, and its ends too if they would make a token between brackets that the template writes."""
        head = text[:MAX_TOKEN_LENGTH].partition(">")[0]
        _, bracket, tail = text[-MAX_TOKEN_LENGTH:].rpartition("<")
        before = ESCAPE if self._is_inside_of_token(head) else ""
        after = ESCAPE if bracket and self._is_inside_of_token(tail) else ""
        return before + self._candidates.sub(self._escape_first_character, text) + after

    def _is_inside_of_token(self, text: str) -> bool:
        # A plain word is left alone, because templates look such words up.
        return f"<{text}>" in self._tokens and not text.isidentifier()

    def _escape_first_character(self, match: re.Match[str]) -> str:
        return match[0] + ESCAPE if match[1] in self._tokens else match[0]


class EscapedTextTokenizer:
    """Tokenizes text that has escapes. The checkpoint's tokenizer stays as it is."""

    def __init__(self, original: Tokenizer) -> None:
        backend = Tokenizer(_model_for_text(original))
        backend.normalizer = normalizers.Sequence(
            [normalizers.Replace(ESCAPE, ""), *([] if original.normalizer is None else [original.normalizer])]
        )
        for stage in ("pre_tokenizer", "post_processor"):
            if getattr(original, stage) is not None:
                setattr(backend, stage, getattr(original, stage))
        added = original.get_added_tokens_decoder()
        backend.add_tokens([_found_before_normalizing(token) for token in added.values()])
        self.backend = backend
        # Added tokens are numbered again, without any gaps that the original has.
        self.original_ids = {backend.token_to_id(token.content): token_id for token_id, token in added.items()}


def _model_for_text(original: Tokenizer) -> models.Model:
    """Return the tokenizer's own model, or a copy in which no text matches the control tokens that it would find."""
    hidden = find_tokens_that_text_can_become(original)
    if not hidden:
        return original.model

    def rename(piece: str) -> str:
        return piece + ESCAPE if piece in hidden else piece

    config = json.loads(original.to_str())["model"]
    if config["type"] == "Unigram":
        config["vocab"] = [[rename(piece), score] for piece, score in config["vocab"]]
    else:
        config["vocab"] = {rename(piece): token_id for piece, token_id in config["vocab"].items()}
    if "merges" in config:
        config["merges"] = [pair for pair in config["merges"] if hidden.isdisjoint([*pair, "".join(pair)])]
    return Tokenizer.from_str(json.dumps({"model": config})).model


def _may_be_escaped(token: AddedToken) -> bool:
    return len(token.content) > 1 and bool(token.special or TAG.fullmatch(token.content))


def _found_before_normalizing(token: AddedToken) -> AddedToken:
    """Return a copy of an added token that is looked for while the escapes are still there, if it may have one."""
    flags = {name: getattr(token, name) for name in ("single_word", "lstrip", "rstrip", "special")}
    return AddedToken(token.content, normalized=token.normalized and not _may_be_escaped(token), **flags)
