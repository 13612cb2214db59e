"""Options as people write them: in a serving.properties of any encoding, and in `OPTION_*` variables."""

from __future__ import annotations

import os
from pathlib import Path

import javaproperties

from utilities.errors import LoadError
from utilities.text_files import read_text


def read_options(file: Path) -> dict[str, str]:
    """Without the `option.` prefix. Empty if there is no such file."""
    try:
        entries = javaproperties.loads(read_text(file)) if file.is_file() else {}
    except javaproperties.InvalidUEscapeError as error:
        raise LoadError(f"{file}: {error}. A backslash must be doubled") from None
    return {key.removeprefix("option."): value.strip() for key, value in entries.items()}


def options_in_environment() -> dict[str, str]:
    named = ((name, value) for name, value in os.environ.items() if name.startswith("OPTION_") and value)
    return {name.removeprefix("OPTION_").lower(): value for name, value in named}
