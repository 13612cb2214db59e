"""A file of prompts: text with one per line, or JSON Lines."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from utilities.errors import LoadError
from utilities.text_files import JSON_SUFFIXES, parse_json_line, read_text

SETTING_KEYS = ("parameters", "adapters", "adapter_id")
PROMPT_KEYS = ("messages", "prompt", "inputs", "text_inputs", "text")


def read_prompts(file: Path) -> list[dict[str, Any]]:
    """Each has `prompt` or `messages`, and whatever other keys its line had."""
    lines = [(number, line) for number, line in enumerate(read_text(file).split("\n"), start=1) if line.strip()]
    if not lines:
        raise LoadError(f"{file} holds no prompts")
    suffix = file.suffix.lower()
    if suffix in JSON_SUFFIXES or (suffix != ".txt" and lines[0][1].lstrip().startswith("{")):
        return [_record(line, f"{file}, line {number}") for number, line in lines]
    return [{"prompt": line} for _, line in lines]


def _record(line: str, where: str) -> dict[str, Any]:
    record = parse_json_line(line, where)
    if isinstance(record, str):
        return {"prompt": record}
    key = next((key for key in PROMPT_KEYS if isinstance(record, dict) and record.get(key) is not None), None)
    if key is None or not isinstance(record[key], list if key == "messages" else str):
        raise LoadError(f"{where}: should be a string, or an object with a list of messages or a string as its prompt")
    if settings := [key for key in SETTING_KEYS if record.get(key)]:
        raise LoadError(f"{where}: {settings[0]} would have no effect. The flags apply to every prompt")
    record = {name: value for name, value in record.items() if name not in ("error", "base_error")}  # an earlier run's
    if key == "messages":
        return record
    return {name: value for name, value in record.items() if name != "messages"} | {"prompt": record[key]}
