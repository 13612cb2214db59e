"""Read the sampling settings that a checkpoint's publisher recommends, in its generation_config.json."""

from __future__ import annotations

import logging
from pathlib import Path
from typing import Any

from utilities.checkpoint.files import read_json
from utilities.errors import RequestError
from utilities.formats.parameters import Parameters
from utilities.settings import Settings

logger = logging.getLogger(__name__)

FILE = "generation_config.json"
KEYS = ("temperature", "top_k", "top_p", "min_p", "typical_p", "repetition_penalty")


def read_sampling_defaults(folder: Path, settings: Settings) -> dict[str, Any]:
    """Return the values for the parameters that a sampling request leaves out. An invalid one is skipped."""
    if settings.generation_config != "auto" or not (folder / FILE).is_file():
        return {}
    config = read_json(folder / FILE)
    defaults: dict[str, Any] = {}
    for key in KEYS:
        try:
            defaults |= Parameters.parse({key: config.get(key)}).model_dump(exclude_unset=True)
        except RequestError as error:
            logger.warning("%s: %s. It has no effect.", FILE, error)
    if config.get("suppress_tokens"):
        logger.warning("%s: suppress_tokens has no effect. A request's logit_bias can do the same.", FILE)
    if defaults:
        logger.info("Sampling defaults from %s: %s. option.generation_config=vllm turns them off.", FILE, defaults)
    return defaults
