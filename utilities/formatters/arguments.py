"""A reply in the form that LMI's output formatters expect of vLLM's response objects."""

from __future__ import annotations

import copy
import json
from typing import Any

# Fields that vLLM's objects have even when they are empty, and that we then leave out of the JSON.
EMPTY_FIELDS: dict[str, Any] = {
    **dict.fromkeys(("content", "prompt_logprobs", "reasoning", "reasoning_content", "refusal", "role")),
    **dict.fromkeys(("service_tier", "stop_reason", "usage")),
    "tool_calls": [],
}


class ReplyObject(dict[str, Any]):
    """A JSON object whose keys are also attributes, so that `reply["choices"]` and `reply.choices` both work."""

    def __getattr__(self, name: str) -> Any:
        if name in self:
            return self[name]
        if name in EMPTY_FIELDS:
            return copy.copy(EMPTY_FIELDS[name])
        raise AttributeError(f"The reply has no {name!r} here. It has {', '.join(self)}")

    def __setattr__(self, name: str, value: Any) -> None:
        self[name] = value

    def model_dump(self, *, exclude_none: bool = False, **_: Any) -> dict[str, Any]:
        """Return a copy made of plain dicts, as pydantic's method of this name does."""

        def to_dict(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
            return {key: value for key, value in pairs if not (exclude_none and value is None)}

        dumped: dict[str, Any] = json.loads(json.dumps(self), object_pairs_hook=to_dict)
        return dumped

    def model_dump_json(self, **options: Any) -> str:
        return json.dumps(self.model_dump(**options), ensure_ascii=False)


def with_attributes(value: Any) -> Any:
    """Return a copy of a JSON value in which every object is a `ReplyObject`."""
    if isinstance(value, dict):
        return ReplyObject({key: with_attributes(item) for key, item in value.items()})
    if isinstance(value, list):
        return [with_attributes(item) for item in value]
    return value
