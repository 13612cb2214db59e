"""Decide whether our trunk runs a checkpoint that embeds or scores texts, or transformers does."""

from __future__ import annotations

from dataclasses import replace

from handlers.services.discovery import find_family
from utilities.checkpoint.reader import Checkpoint
from utilities.errors import UnsupportedError, one_line
from utilities.loading.backend_selection import check_backend_allows_fallback, keeps_fp8
from utilities.model.heads.hidden_states import HiddenStates
from utilities.model.recipes import apply_recipe
from utilities.model.spec import DecoderSpec, unsupported
from utilities.model.weights import StoredWeights, match_checkpoint
from utilities.settings import Settings


def choose_trunk(checkpoint: Checkpoint, settings: Settings) -> DecoderSpec | UnsupportedError:
    """Return the spec of a trunk that ends in hidden states, or the reason that transformers must run the model.

    Such a model may be built on a family's in many ways. So whatever does not fit is left to transformers, which has
    its own checks.
    """
    try:
        spec = _trunk_spec(checkpoint, settings)
        if checkpoint.tensor_names:  # the doctor has no weights
            StoredWeights(checkpoint, spec).check()
    except Exception as error:  # also a missing key, a wrong type, or transformers' own validation
        reason = UnsupportedError(one_line(error))
        check_backend_allows_fallback(settings, reason)
        return reason
    return apply_recipe(spec, settings.quantize)


def _trunk_spec(checkpoint: Checkpoint, settings: Settings) -> DecoderSpec:
    if settings.trust_remote_code and "auto_map" in checkpoint.config:
        raise UnsupportedError("it has code of its own")
    spec = find_family(settings, with_encoders=True)().decoder_spec(checkpoint)
    if checkpoint.config.get("is_causal") is False and not spec.is_bidirectional:
        if any(cache.window for cache in spec.kv_caches):  # families differ on how far ahead it then reaches
            raise unsupported("is_causal", False, "beside a sliding window")
        spec = spec.in_both_directions()
    head = spec.head if isinstance(spec.head, HiddenStates) else HiddenStates()
    return match_checkpoint(replace(spec, head=head, tied_head=False, mtp=None), checkpoint, keeps_fp8(settings))
