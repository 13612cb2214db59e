"""Write a text, or a query and a document, into the chat template that a model was trained with.

The roles are those of sentence-transformers: `user` for a text, `query` and `document` for a pair, and `system` for a
prompt.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from utilities.checkpoint.files import read_optional_json
from utilities.checkpoint.reader import Checkpoint
from utilities.checkpoint.sentence_transformers import SentenceTransformersConfig
from utilities.errors import LoadError, RequestError
from utilities.text.control_tokens import Escaper, find_control_tokens

ROLES = {1: ("user",), 2: ("query", "document")}  # by the number of texts
PROBE_TEXTS = ("firstprobe", "secondprobe")


@dataclass(frozen=True)
class InputTemplate:
    """A checkpoint's chat template, with the form of message that it reads."""

    tokenizer: Any
    count: int  # of the texts that it writes at once
    variables: Mapping[str, Any]
    takes_parts: bool  # whether a message's content is a list of parts, and not a string
    has_processor: bool
    escaper: Escaper  # so that a control token that a text spells stays text

    def render(self, texts: Sequence[str], prompt: str) -> str:
        turns = [("system", self.escaper.escape(prompt))] if prompt else []
        turns += zip(ROLES[self.count], map(self.escaper.escape, texts), strict=True)
        messages = [
            {"role": role, "content": [{"type": "text", "text": text}] if self.takes_parts else text}
            for role, text in turns
        ]
        try:
            rendered: str = self.tokenizer.apply_chat_template(messages, tokenize=False, **self.variables)
        except Exception as error:  # a template can raise anything
            raise RequestError(f"The model's chat template refuses the text: {error}") from None
        return rendered

    def needs_special_tokens(self, rendered: str) -> bool:
        """Whether the tokenizer adds its own. It does in a multimodal processor, unless the template writes a BOS."""
        bos = self.tokenizer.bos_token
        return self.has_processor and not (bos and rendered.startswith(bos))

    def writes(self, texts: Sequence[str]) -> bool:
        """Whether all of these texts reach the model as text, and not as Python's spelling of a list of parts."""
        try:
            rendered = self.render(texts, prompt="")
        except RequestError:
            return False
        return all(text in rendered and f"'text': {text!r}" not in rendered for text in texts)


def find_template(
    checkpoint: Checkpoint, config: SentenceTransformersConfig, tokenizer: Any, configured: str | None, count: int
) -> InputTemplate | None:
    """Return the template that each `count` texts go through, or None if they are tokenized as they are.

    A checkpoint that does not say may just have kept the template of the chat model that it was trained from. That
    has no place for a query and a document, and is then not used. `configured` is the source in the option.
    """
    if not configured and config.uses_template is False:
        return None
    # Imported here, because it brings in transformers' models, which a server that generates text never needs.
    from transformers.models.auto.processing_auto import PROCESSOR_MAPPING_NAMES

    has_processor = checkpoint.stored_config.get("model_type") in PROCESSOR_MAPPING_NAMES or (
        "processor_class" in read_optional_json(checkpoint.folder / "tokenizer_config.json")
    )
    variables = {**config.template_variables, **({"chat_template": configured} if configured else {})}
    escaper = Escaper(find_control_tokens(tokenizer.backend_tokenizer, str(configured or tokenizer.chat_template)))
    for takes_parts in (False, True) if configured or config.takes_parts is None else (config.takes_parts,):
        template = InputTemplate(tokenizer, count, variables, takes_parts, has_processor, escaper)
        if template.writes(PROBE_TEXTS[:count]):
            return template
    if config.uses_template:
        roles = " and ".join(ROLES[count])
        raise LoadError(f"{checkpoint.folder} is set to use a chat template, but has none that writes {roles} messages")
    return None
