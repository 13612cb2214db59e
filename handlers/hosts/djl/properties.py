"""DJL Serving reads serving.properties twice, as Latin-1 and as UTF-8, and skips a byte order mark in neither."""

from __future__ import annotations

import codecs
import contextlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from utilities.errors import LoadError

MARKS = (codecs.BOM_UTF8.decode("latin-1"), codecs.BOM_UTF8.decode())
HARMLESS_FIRST_LINES = (b"#", b"!", b"\r", b"\n", b"engine")  # DJL infers the engine


def as_written(properties: Mapping[str, Any]) -> dict[str, Any]:
    """Mend the accents of a UTF-8 file, and refuse a file of which DJL has misread a key."""
    file = Path(properties.get("model_dir") or "", "serving.properties")
    saved = file.read_bytes() if properties.get("model_dir") and file.is_file() else b""
    if saved.startswith(codecs.BOM_UTF8) and not saved.removeprefix(codecs.BOM_UTF8).startswith(HARMLESS_FIRST_LINES):
        raise LoadError(f"{file} starts with a byte order mark, which hides its first key from DJL. Save it without")
    return {key: _mended(value, saved) for key, value in properties.items() if not key.startswith(MARKS)}


def _mended(value: Any, saved: bytes) -> Any:
    with contextlib.suppress(AttributeError, UnicodeError):
        if (raw := value.encode("latin-1")) in saved:
            return raw.decode()
    return value
