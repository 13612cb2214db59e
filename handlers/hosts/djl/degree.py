"""Tell a tensor-parallel degree that the user asked for from one that DJL chose.

With no degree in serving.properties or the environment, DJL gives one worker every GPU, if it can see the checkpoint.
"""

from __future__ import annotations

import logging
import os
from collections.abc import Mapping
from typing import Any

from handlers.hosts.djl.properties import is_filled_in_by_djl, option_in_file
from handlers.hosts.djl.submission import Service
from utilities.errors import CannotSplitError
from utilities.settings import DEGREE_VARIABLE

logger = logging.getLogger(__name__)

DEGREE = "tensor_parallel_degree"


def initialize_service(service: Service, properties: Mapping[str, Any]) -> None:
    """Initialize the service. If DJL chose a degree that the model does not allow, it is loaded on one GPU."""
    in_file = option_in_file(properties, DEGREE)
    in_variable = os.environ.get(DEGREE_VARIABLE)
    if in_file and in_variable and in_variable != in_file:
        logger.warning("%s has no effect: option.%s is also set, and serving.properties wins.", DEGREE_VARIABLE, DEGREE)
    try:
        service.initialize(properties)
    except CannotSplitError as error:
        if in_variable or not is_filled_in_by_djl(properties, DEGREE):
            raise
        logger.warning(
            "DJL gave this worker every GPU, but it uses only one: %s. For a copy of the model on each GPU, set %s=1.",
            error,
            DEGREE_VARIABLE,
        )
        service.initialize({**properties, DEGREE: "1"})
