"""Decide whether our decoder runs a checkpoint, or transformers does, or neither may."""

from __future__ import annotations

import logging
from dataclasses import replace

from handlers.services.contract import Family
from utilities.checkpoint.reader import Checkpoint
from utilities.distributed.launcher import rank_to_join
from utilities.distributed.tensor_parallel import resolve_degree
from utilities.errors import CannotSplitError, LoadError, UnsupportedError, one_line
from utilities.loading.backend_selection import check_backend_allows_fallback, keeps_fp8, runs_on_gpu
from utilities.model.heads.language_model import LanguageModelHead
from utilities.model.recipes import apply_recipe
from utilities.model.spec import DecoderSpec
from utilities.model.weights import match_checkpoint
from utilities.settings import Settings

logger = logging.getLogger(__name__)


def choose_decoder(family: Family, checkpoint: Checkpoint, settings: Settings) -> DecoderSpec | UnsupportedError:
    """Return the spec for our decoder, or the reason that transformers must run the model instead."""
    try:
        spec = _checked_spec(family, checkpoint, settings)
        if settings.places_layers:
            raise UnsupportedError("option.device_map, max_memory and offload_folder work only with transformers")
        if spec.mtp and not _uses_mtp_head(spec, settings):
            spec = replace(spec, mtp=None)
        return apply_recipe(spec, settings.quantize)
    except UnsupportedError as reason:
        _check_fallback(family, checkpoint, settings, reason)
        return reason


def _uses_mtp_head(spec: DecoderSpec, settings: Settings) -> bool:
    """Whether the checkpoint's head for multi-token prediction is to be the draft model."""
    speculates = not runs_on_gpu(settings) if settings.draft_tokens is None else settings.draft_tokens > 0
    if not speculates or settings.speculative_draft_model or settings.load_format == "dummy":
        return False
    if resolve_degree(settings) > 1:
        logger.warning("The head for multi-token prediction is left out, since it does not run on several ranks.")
        return False
    if all(cache.window for cache in spec.kv_caches):  # its input is kept in the pages of a layer with none
        logger.warning("The head for multi-token prediction is left out, since every layer has a sliding window.")
        return False
    return True


def _check_fallback(family: Family, checkpoint: Checkpoint, settings: Settings, reason: UnsupportedError) -> None:
    """Refuse to fall back to transformers if it would run the model wrongly, or could not honour an option."""
    if checkpoint.is_gguf:
        raise LoadError(f"A GGUF model runs only on our decoder, but {reason}") from None
    runs_its_own_code = settings.trust_remote_code and "auto_map" in checkpoint.config
    if not (runs_its_own_code or family.transformers_is_faithful(checkpoint)):
        raise LoadError(f"{reason}, and transformers cannot be trusted with this checkpoint") from None
    check_backend_allows_fallback(settings, reason)
    # Under DJL, the degree is also how a worker gets the GPUs that device_map spreads the layers over.
    if resolve_degree(settings) > 1 and (not settings.places_layers or rank_to_join(settings)):
        raise CannotSplitError(
            f"tensor_parallel_degree needs our decoder, but {reason}. Set option.device_map=auto instead"
        ) from None


def _checked_spec(family: Family, checkpoint: Checkpoint, settings: Settings) -> DecoderSpec:
    """Return the family's spec for the checkpoint. Whatever a bad config raises becomes a `LoadError`."""
    model_type = checkpoint.config.get("model_type")
    if family.model_types and model_type not in family.model_types:
        expected = " or ".join(family.model_types)
        raise LoadError(f"{type(family).__name__} loads model_type {expected}, but config.json has {model_type!r}")
    try:
        spec = family.decoder_spec(checkpoint)
        if spec.is_bidirectional:
            raise UnsupportedError("its tokens see later ones, and our decoder generates only in one direction")
        if not isinstance(spec.effective_head, LanguageModelHead):
            raise LoadError(f"{type(spec.head).__name__} does not score the vocabulary, so it cannot generate text")
        return match_checkpoint(spec, checkpoint, keeps_fp8(settings))
    except LoadError:
        raise
    except Exception as error:  # a missing key, a wrong type, or transformers' own validation
        raise LoadError(
            f"config.json is not a valid {model_type} config: {type(error).__name__} {one_line(error)}"
        ) from error
