"""Open the draft model that `option.speculative_draft_model` names, and check that it can guess for the real one."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from handlers.services.discovery import find_family, generates_text
from handlers.services.fallback import choose_decoder
from utilities.checkpoint.reader import Checkpoint
from utilities.checkpoint.tokenizer import load_tokenizer
from utilities.distributed.tensor_parallel import settings_for_leader
from utilities.engine.draft_model import DraftModel
from utilities.errors import LoadError, UnsupportedError
from utilities.loading.decoder import load_draft_model
from utilities.loading.model_source import checkpoint_folder
from utilities.model.spec import DecoderSpec
from utilities.settings import Settings

MIN_SHARED_VOCABULARY = 0.9  # a family's models often differ in their special tokens


def load_draft(settings: Settings, tokenizer: Any) -> DraftModel | None:
    """Load the draft model, if there is one and this process is the one that samples."""
    on_leader = settings_for_leader(settings) if settings.uses_draft_model else None
    if on_leader is None:
        return None
    checkpoint, spec = open_draft(on_leader, tokenizer)
    with _naming_the_option():
        return load_draft_model(on_leader.for_draft_model(), checkpoint, spec)


def open_draft(settings: Settings, tokenizer: Any, *, with_weights: bool = True) -> tuple[Checkpoint, DecoderSpec]:
    """Return the draft model's checkpoint and spec. `settings` and `tokenizer` are the real model's."""
    own = settings.for_draft_model()
    with_weights = with_weights and own.load_format != "dummy"
    with _naming_the_option():
        checkpoint = Checkpoint(checkpoint_folder(own, with_weights=with_weights), with_weights=with_weights)
        _require_same_tokens(tokenizer.get_vocab(), load_tokenizer(checkpoint).get_vocab())
        if str(checkpoint.stored_config.get("model_type")).endswith("_assistant"):
            raise LoadError("an assistant, such as Gemma 4's, reads the model's own KV cache, which is not supported")
        # So that no option is blamed if our decoder cannot run it, and it gets no draft model of its own.
        alone = Settings(model_id=str(checkpoint.folder), speculative_tokens=0)
        if not generates_text(alone):
            raise LoadError("it embeds, reranks or classifies texts, and does not generate them")
        spec = choose_decoder(find_family(alone)(), checkpoint, alone)
        if isinstance(spec, UnsupportedError):
            raise LoadError(f"it must run on our decoder, but {spec}")
        return checkpoint, spec


def _require_same_tokens(real: dict[str, int], draft: dict[str, int]) -> None:
    share = len(real.items() & draft.items()) / len(real)
    if share < MIN_SHARED_VOCABULARY:
        raise LoadError(
            f"its tokenizer has only {share:.0%} of the model's tokens under the same ids. Use a smaller model of the "
            "same family"
        )


@contextmanager
def _naming_the_option() -> Iterator[None]:
    try:
        yield
    except LoadError as error:
        raise LoadError(f"option.speculative_draft_model: {error}") from error
