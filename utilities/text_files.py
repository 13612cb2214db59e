"""Read a text file as an editor on any system may have saved it."""

from __future__ import annotations

import io
import json
from pathlib import Path

from utilities.errors import LoadError


def read_text(file: Path) -> str:
    """With every kind of line ending as a line feed."""
    try:
        data = file.read_bytes()
        return io.StringIO(data.decode(json.detect_encoding(data)), newline=None).read()
    except OSError as error:
        raise LoadError(f"{file} cannot be read: {error.strerror}") from None
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise LoadError(f"{file}, line {line}: not valid {error.encoding.upper()}. Save the file as UTF-8") from None
