"""Find out whether an adapter was trained on prompts that the base model's chat template would not write."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from utilities.checkpoint.files import read_optional_json
from utilities.system.files import read_text

TEMPLATE_FILES = ("chat_template.jinja", "tokenizer_config.json")  # transformers takes the first that has one
TRIAL_CONVERSATION = [
    {"role": "user", "content": "First question"},
    {"role": "assistant", "content": "Answer"},
    {"role": "user", "content": "Second question"},
]
TRIAL_CONVERSATIONS = (TRIAL_CONVERSATION, [{"role": "system", "content": "Rules"}, *TRIAL_CONVERSATION])


def has_other_template(folder: Path, tokenizer: Any, served_template: str) -> bool:
    """Return whether an adapter was saved with a chat template that writes a conversation differently.

    Their sources would not tell, since trainers save copies with changes that never show in a prompt.
    """
    saved_template = _saved_template(folder)
    tokens = _saved_tokens(folder)
    return saved_template is not None and any(
        _render(tokenizer, saved_template, messages, tokens) != _render(tokenizer, served_template, messages, {})
        for messages in TRIAL_CONVERSATIONS
    )


def _saved_tokens(folder: Path) -> dict[str, str]:
    """Return the tokens that begin and end the adapter's turns. A trainer may have chosen others than the model's."""
    config = read_optional_json(folder / TEMPLATE_FILES[1])
    return {key: config[key] for key in ("bos_token", "eos_token") if isinstance(config.get(key), str)}


def _saved_template(folder: Path) -> str | None:
    file, config = (folder / name for name in TEMPLATE_FILES)
    saved = read_text(file) if file.is_file() else read_optional_json(config).get("chat_template")
    if isinstance(saved, list):
        saved = {each["name"]: each["template"] for each in saved}.get("default")
    return saved or None


def _render(tokenizer: Any, template: str, messages: list[dict[str, str]], tokens: dict[str, str]) -> str | None:
    try:
        return str(
            tokenizer.apply_chat_template(
                messages, chat_template=template, add_generation_prompt=True, tokenize=False, **tokens
            )
        )
    except Exception:  # a template can raise anything
        return None
