"""Tell a tensor-parallel degree that the user asked for from one that DJL chose.

With no degree in serving.properties or the environment, DJL gives one worker every GPU, if it can see the checkpoint.
"""

from __future__ import annotations

import logging
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from handlers.hosts.djl.submission import Service
from utilities.errors import CannotSplitError
from utilities.settings import DEGREE_VARIABLE

logger = logging.getLogger(__name__)

DEGREE = "tensor_parallel_degree"
DEGREE_LINE = re.compile(rf"^\s*option\.{DEGREE}[\s=:]+(\S+)", re.MULTILINE)  # DJL's images lack javaproperties


def initialize_service(service: Service, properties: Mapping[str, Any]) -> None:
    """Initialize the service. If DJL chose a degree that the model does not allow, it is loaded on one GPU."""
    in_file = _degree_in_file(properties)
    in_variable = os.environ.get(DEGREE_VARIABLE)
    if in_file and in_variable and in_variable != in_file:
        logger.warning("%s has no effect: option.%s is also set, and serving.properties wins.", DEGREE_VARIABLE, DEGREE)
    try:
        service.initialize(properties)
    except CannotSplitError as error:
        was_requested = in_file or in_variable or os.environ.get(f"OPTION_{DEGREE.upper()}")
        if was_requested or "model_dir" not in properties:
            raise
        logger.warning(
            "DJL gave this worker every GPU, but it uses only one: %s. For a copy of the model on each GPU, set %s=1.",
            error,
            DEGREE_VARIABLE,
        )
        service.initialize({**properties, DEGREE: "1"})


def _degree_in_file(properties: Mapping[str, Any]) -> str | None:
    file = Path(properties.get("model_dir", ""), "serving.properties")
    if "model_dir" not in properties or not file.is_file():
        return None
    match = DEGREE_LINE.search(file.read_text("latin-1"))
    return match[1] if match else None
