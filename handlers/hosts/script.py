"""`load_model`: our engine as the model of a user's own JumpStart script."""

from __future__ import annotations

import logging
import weakref
from collections.abc import Mapping
from typing import Any

from handlers.services.families import generation_service_for
from handlers.services.generation import TextGenerationService

logger = logging.getLogger(__name__)

# These shape a service's replies, and a script writes its own.
REPLY_OPTIONS = ("formatters", "jumpstart_reply", "lmi_compat", "output_formatter", "reply_shape", "tgi_compat")

_loaded_models: list[weakref.ref[TextGenerationService]] = []


def load_model(properties: Mapping[str, Any]) -> TextGenerationService:
    """Load the model that the options name, for `utilities.generate_text`. It has a `tokenizer`."""
    service = generation_service_for(properties)
    service.initialize(properties)
    for option in REPLY_OPTIONS:
        if option in properties:
            logger.warning("option.%s has no effect on a script, which writes its own replies.", option)
    _loaded_models.append(weakref.ref(service))
    return service


def last_loaded_model() -> TextGenerationService | None:
    """Return the newest model from `load_model` that is still in use. A script may keep it under any name."""
    for reference in reversed(_loaded_models):
        if model := reference():
            return model
    return None
