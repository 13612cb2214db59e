"""Warn of the options that have no effect: they are not implemented, overridden, or for another kind of model."""

from __future__ import annotations

import logging
import os
from collections.abc import Mapping
from typing import Any, get_args

from utilities.settings import (
    GENERATION_CONFIG_VALUES,
    INHERITED_OPTIONS,
    OTHER_LOAD_FORMATS,
    QUANTIZE_VALUES,
    SERVER_OPTIONS,
    Settings,
    Task,
    find_task,
    is_known_option,
)

logger = logging.getLogger(__name__)

# LMI options that we do not implement, with their no-op values. Any other value logs a warning.
NEUTRAL_VALUES = {
    "draft_model_tp_size": "1",
    "enable_auto_tool_choice": "true",
    "enable_reasoning": "true",
    "pipeline_parallel_degree": "1",
}
# A model that generates text uses every option but these.
NOT_FOR_GENERATION = frozenset(("normalize", "pooling", "sigmoid"))
# Any other model uses only these, and those for its vectors or for its scores.
POOLING_OPTIONS = frozenset(
    """
    checkpoint dtype formatters max_model_len max_rolling_batch_prefill_tokens max_rolling_batch_size model_id quantize
    reranking revision served_model_name task tensor_parallel_degree trust_remote_code use_passive_workers
    """.split()
).union(SERVER_OPTIONS, INHERITED_OPTIONS)
VECTOR_OPTIONS = frozenset(("normalize", "pooling"))
SCORE_OPTIONS = frozenset(("chat_template", "sigmoid"))
WHAT_IT_DOES: dict[Task, str] = {
    "text-generation": "generates text",
    "text-embedding": "embeds",
    "text-ranking": "reranks",
    "text-classification": "classifies",
}


def report_unused_options(properties: Mapping[str, Any]) -> None:
    """Warn about each option that asks for something that we do not implement."""
    for key, value in properties.items():
        asks_for_something = value is not None and str(value).lower() != NEUTRAL_VALUES.get(key)
        if asks_for_something and not is_known_option(key):
            # The value stays out of the log: it may be a secret.
            logger.warning("option.%s is not supported and has no effect. docs/options.md lists the options.", key)
        if key == "models" and value:  # a router takes it out
            logger.warning("option.models has no effect here, where only one model can be called.")
        if key == "quantize" and str(value).strip().lower() not in ("", "none", *QUANTIZE_VALUES):
            logger.warning("option.quantize has no effect as %s. %s", value, _advice_for_quantize(str(value)))
        if key == "task" and value and find_task(value) is None:
            logger.warning("option.task has no effect unless it is one of %s.", ", ".join(get_args(Task)))
        if key == "generation_config" and str(value).strip().lower() not in ("", *GENERATION_CONFIG_VALUES):
            logger.warning("option.generation_config has no effect unless it is auto or vllm.")
        if key == "load_format" and str(value).strip().lower() in OTHER_LOAD_FORMATS:
            logger.info("option.load_format=%s is read as auto: safetensors if there are any, or else .bin.", value)


def _advice_for_quantize(value: str) -> str:
    """Say what to use in place of a method that is not ours."""
    nearest = "int8" if "8" in value or "smooth" in value.lower() else "int4"
    return (
        f"To quantize while loading, set it to {nearest}. A checkpoint that is quantized already, as with AWQ, GPTQ, "
        "FP8 or GGUF, needs no option."
    )


def report_options_for_other_tasks(settings: Settings, task: Task) -> None:
    """Warn about the options that are set, but that a model with this task does not use."""
    changed = settings.model_dump(exclude_defaults=True).keys() & settings.model_fields_set
    if task == "text-generation":
        unused = changed & NOT_FOR_GENERATION
    else:
        unused = changed - POOLING_OPTIONS - (VECTOR_OPTIONS if task == "text-embedding" else SCORE_OPTIONS)
    if unused:
        names = ", ".join(sorted(unused))
        logger.warning("These options have no effect on a model that %s: %s", WHAT_IT_DOES[task], names)


def report_overridden_variables(properties: Mapping[str, Any]) -> None:
    """Warn about each `OPTION_*` variable that DJL ignored because serving.properties sets the same key."""
    for key, value in properties.items():
        variable = f"OPTION_{key.upper()}"
        requested = os.environ.get(variable)
        # DJL replaces an s3:// model_id with the folder that it downloaded.
        if requested and requested != str(value) and not requested.startswith("s3://"):
            logger.warning("%s has no effect: option.%s is also set, and serving.properties wins.", variable, key)
