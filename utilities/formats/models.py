"""The list of served models, with the keys that OpenAI's and Anthropic's clients each require."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from datetime import datetime, timezone
from typing import Any

SERVER_NAME = "djl-llm"


def list_models(
    names: Sequence[str], context_length: int, adapters: Mapping[str, Mapping[str, Any]], created: int
) -> dict[str, Any]:
    """Return the body of /v1/models: the base model under each of its names, and each adapter as a model of its own."""
    common = {
        "object": "model",
        "type": "model",
        "created": created,
        "created_at": datetime.fromtimestamp(created, timezone.utc).isoformat(),
        "lifecycle": "active",
        "owned_by": SERVER_NAME,
        "max_model_len": context_length,
    }
    models = [{"id": name, "display_name": name, **common} for name in names]
    models += [{"id": name, "display_name": name, **common, "parent": names[0], **adapters[name]} for name in adapters]
    return _as_list(models)


def join_lists(lists: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    return _as_list([model for each in lists for model in each["data"]])


def _as_list(models: list[dict[str, Any]]) -> dict[str, Any]:
    ends = {"first_id": models[0]["id"], "last_id": models[-1]["id"]}
    return {"object": "list", "data": models, "has_more": False, **ends}
