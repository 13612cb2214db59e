"""Read the prompts of `djl-llm generate` from a file, with each row's own settings, or else its batch lines."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from utilities.errors import LoadError
from utilities.formats.batch_lines import (
    LINES_TO_RECOGNISE,
    ROW_PROMPT_KEYS,
    BatchLine,
    is_batch_line,
    names_batch_keys,
)
from utilities.formats.parameters import Parameters
from utilities.system.data_files import JSON_SUFFIXES, PLAIN_TEXT_ADVICE, Row, read_rows
from utilities.system.json_values import find_broken_character

REFUSED_KEYS = ("parameters", "adapters", "adapter_id")
RESULT_KEYS = ("generated_text", "reasoning_content", "finish_reason", "prompt_tokens", "generated_tokens", "error")
OUR_KEYS = frozenset(prefix + key for prefix in ("", "base_") for key in RESULT_KEYS)


@dataclass(frozen=True)
class PromptRow:
    """One prompt, and the row that it came from."""

    columns: Mapping[str, Any]  # as the file has them
    prompt_key: str = "prompt"
    settings: Mapping[str, Any] = field(default_factory=dict)  # those of the columns that stand in for a flag
    error: str = ""  # why it cannot be run

    @property
    def flag_values(self) -> dict[str, Any]:
        return {_setting_name(key): value for key, value in self.settings.items()}

    @property
    def prompt(self) -> Any:
        """A string, or the list that is under `messages`."""
        return self.columns[self.prompt_key]

    @property
    def own_fields(self) -> dict[str, Any]:
        """The columns to write beside the result. One that has a result's name, as in an old output, gets a prefix."""
        fields = {}
        for key, value in self.columns.items():
            name = key
            while name in OUR_KEYS or (name != key and name in self.columns):
                name = f"input_{name}"
            fields[name] = value
        if not self.error and self.prompt_key != "messages":
            fields.setdefault("prompt", self.prompt)
        return fields


class BatchFile(NamedTuple):
    """A file of OpenAI's batch lines, each of which is a whole request."""

    lines: list[BatchLine]


def read_prompts(
    file: Path, column: str | None = None, open_flags: Collection[str] = ()
) -> list[PromptRow] | BatchFile:
    """Return each row of a file. A column that is named like one of `open_flags` sets that flag for its row.

    If no row can be run, the first error is raised, so that the model is not loaded for nothing.
    """
    prompt_keys = [column] if column else ROW_PROMPT_KEYS
    found = list(read_rows(file, prompt_keys, other_columns=True, detect_json=True))
    if not found:
        raise LoadError(f"{file} holds no prompts")
    first_rows = found[:LINES_TO_RECOGNISE]
    if not column and any(is_batch_line(row.value) or names_batch_keys(row.text) for row in first_rows):
        lines = list(map(_to_batch_line, found))
        if all(line.problem for line in lines):
            raise LoadError(f"{file}, {lines[0].location}: {lines[0].problem}")
        return BatchFile(lines)
    if file.suffix.lower() not in JSON_SUFFIXES and any(map(_is_batch_line_as_text, first_rows)):
        raise LoadError(
            f"{file} has batch lines, which would be read as plain prompts. Give it a name ending in .jsonl"
        )
    open_settings = set(map(_setting_name, open_flags))
    rows = [_to_prompt_row(row, prompt_keys, open_settings) for row in found]
    if all(row.error for row in rows):
        raise LoadError(f"{file}, {rows[0].error}")
    return rows


def describe_columns(rows: Sequence[PromptRow]) -> str:
    """Say what the columns beside the prompt do, since one that holds data may be named like a setting."""
    settings: set[str] = set()
    others: set[str] = set()
    for row in rows:
        if not row.error:
            settings |= row.settings.keys()
            others |= {key for key, value in row.columns.items() if _is_given(value)} - {row.prompt_key, *row.settings}
    roles = {"These columns set a flag for their row": settings, "These columns do not affect the replies": others}
    return " ".join(f"{role}: {', '.join(map(repr, sorted(keys))):.500}." for role, keys in roles.items() if keys)


def _is_batch_line_as_text(row: Row) -> bool:
    return isinstance(row.value, str) and row.value.startswith("{") and names_batch_keys(row.value)


def _to_batch_line(row: Row) -> BatchLine:
    if row.problem:
        return BatchLine.unreadable(row.location, row.text, row.problem.removesuffix(PLAIN_TEXT_ADVICE))
    line = BatchLine.of(row.location, row.value)
    if problem := find_broken_character(line.body):
        return BatchLine(line.location, line.custom_id, problem=problem)
    return line


def _to_prompt_row(row: Row, prompt_keys: Sequence[str], open_settings: Collection[str]) -> PromptRow:
    if isinstance(row.value, str):
        return PromptRow({"prompt": row.value})
    columns = row.value if isinstance(row.value, dict) else {}
    prompt_key = next((key for key in prompt_keys if columns.get(key) is not None), "")
    given = {key: value for key, value in columns.items() if key != prompt_key and _is_given(value)}
    settings = {key: value for key, value in given.items() if _setting_name(key) in open_settings}
    names = list(map(_setting_name, settings))
    problem = row.problem
    if not isinstance(columns.get(prompt_key), list if prompt_key == "messages" else str):
        problem = problem or f"should be a string, or have a prompt under one of {', '.join(prompt_keys)}"
    elif refused := [key for key in REFUSED_KEYS if columns.get(key)]:
        problem = f"{refused[0]} would have no effect. Use a flag, or a column such as max_new_tokens"
    elif len(set(names)) < len(names):
        problem = f"two of these are the same setting: {', '.join(settings)}"
    return PromptRow(columns, prompt_key, settings, error=problem and f"{row.location}: {problem}")


def _setting_name(key: str) -> str:
    """Return one name for a setting, however a header or a client spells it."""
    name = key.strip().lower().replace(" ", "_").replace("-", "_")
    return Parameters.SYNONYMS.get(name, name)


def _is_given(value: Any) -> bool:
    return value not in (None, "")
