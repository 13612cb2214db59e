"""Tell which kinds of model a request could be meant for, from its route and the shape of its body."""

from __future__ import annotations

from collections.abc import Mapping, Set
from typing import Any

from utilities.formats.base import Body
from utilities.formats.pooling.registry import asks_for_generation
from utilities.settings import Task
from utilities.types import Route

GENERATE: Set[Task] = {"text-generation"}
EMBED: Set[Task] = {"text-embedding"}
RERANK: Set[Task] = {"text-ranking"}
CLASSIFY: Set[Task] = {"text-classification"}
ROUTE_TASKS: dict[Route, list[Set[Task]]] = {
    "embeddings": [EMBED],
    "embed": [EMBED],
    "similarity": [EMBED],
    "rerank": [RERANK],
    "predict": [CLASSIFY, RERANK],
    "classify": [CLASSIFY, RERANK],
}


def possible_tasks(body: Body, route: Route, headers: Mapping[str, str]) -> list[Set[Task]]:
    """Return sets of tasks, the likeliest first. Nothing in the request tells the tasks of one set apart."""
    if route in ROUTE_TASKS:
        return ROUTE_TASKS[route]
    if asks_for_generation(body, route, headers, "text-classification"):
        return [GENERATE]
    values = {"inputs": body} if isinstance(body, str) else body
    keys = {key for key, value in values.items() if value is not None}
    if "messages" in keys:
        return [GENERATE, CLASSIFY | RERANK]  # a reward model scores a conversation
    if keys & {"documents", "texts"}:
        return [RERANK]
    if keys & {"encoding_format", "dimensions"}:
        return [EMBED]
    if "input" in keys:
        return [EMBED, CLASSIFY] if isinstance(values["input"], list) else [GENERATE | EMBED, CLASSIFY]
    return _tasks_for_inputs(values.get("inputs", values))


def _tasks_for_inputs(inputs: Any) -> list[Set[Task]]:
    """Judge LMI's, TEI's and the toolkit's `inputs` by the first text, pair or message in it."""
    first, depth = inputs, 0
    while isinstance(first, list) and first:
        first, depth = first[0], depth + 1
    keys = first.keys() if isinstance(first, dict) else set()
    if "role" in keys:
        return [GENERATE]
    if "source_sentence" in keys:
        return [EMBED]
    if "texts" in keys:
        return [RERANK]
    if keys & {"text_pair", "value"} or (isinstance(first, str) and depth == 2):
        return [RERANK | CLASSIFY]
    if "sentences" in keys:
        return [EMBED | RERANK]
    return [GENERATE | EMBED | CLASSIFY]
