"""The list of served models, with the keys that OpenAI's and Anthropic's clients each require."""

from __future__ import annotations

from collections.abc import Iterable
from datetime import datetime, timezone
from typing import Any

SERVER_NAME = "djl-llm"


def list_models(name: str, context_length: int, adapters: Iterable[str], created: int) -> dict[str, Any]:
    """Return the body of /v1/models: the base model, and each adapter as a model of its own."""
    common = {
        "object": "model",
        "type": "model",
        "created": created,
        "created_at": datetime.fromtimestamp(created, timezone.utc).isoformat(),
        "lifecycle": "active",
        "owned_by": SERVER_NAME,
        "max_model_len": context_length,
    }
    models = [{"id": name, "display_name": name, **common}]
    models += [{"id": adapter, "display_name": adapter, **common, "parent": name} for adapter in adapters]
    return {"object": "list", "data": models, "has_more": False, "first_id": name, "last_id": models[-1]["id"]}
