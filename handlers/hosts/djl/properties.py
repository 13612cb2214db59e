"""Undo DJL's misreading of a serving.properties that was saved as UTF-8.

DJL Serving reads the file twice, once as Latin-1 and once as UTF-8, and skips a byte order mark in neither reading.
"""

from __future__ import annotations

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from utilities.errors import LoadError

BYTE_ORDER_MARK = "\ufeff"
NON_ASCII = re.compile(r"[^\x00-\x7f]+")
# Nothing is lost if the mark hides a comment, a blank line, or the engine, which DJL can infer.
HARMLESS_FIRST_LINES = ("#", "!", "\n", "engine")


def repair_encoding(properties: Mapping[str, Any]) -> dict[str, Any]:
    """Return DJL's properties with their non-ASCII characters as the file has them.

    DJL takes a byte order mark for part of the first key, and so misses that option. Such a file is refused.
    """
    model_dir = properties.get("model_dir")
    file = Path(model_dir or "", "serving.properties")
    if not (model_dir and file.is_file()):
        return dict(properties)

    text = file.read_text("utf-8", errors="replace")
    if text.startswith(BYTE_ORDER_MARK) and not text[1:].startswith(HARMLESS_FIRST_LINES):
        raise LoadError(f"{file} starts with a byte order mark, which hides its first key from DJL. Save it without")
    originals = {run.encode().decode("latin-1"): run for run in NON_ASCII.findall(text)}

    def repair(misread: str) -> str:
        return NON_ASCII.sub(lambda match: originals.get(match[0], match[0]), misread)

    return {
        key: repair(value) if isinstance(value, str) else value
        for key, value in properties.items()
        if not repair(key).startswith(BYTE_ORDER_MARK)
    }
