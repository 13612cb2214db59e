"""Get back to the options that the user wrote, from the properties that DJL makes of them."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from utilities.errors import LoadError

BATCH_SIZE = "max_rolling_batch_size"
DJL_BATCH_SIZE = "32"
BYTE_ORDER_MARK = "\ufeff"
NON_ASCII = re.compile(r"[^\x00-\x7f]+")
# Nothing is lost if the mark hides a comment, a blank line, or the engine, which DJL can infer.
HARMLESS_FIRST_LINES = ("#", "!", "\n", "engine")


def option_in_file(properties: Mapping[str, Any], name: str) -> str | None:
    """Return an option's value in the model directory's serving.properties. DJL's images lack javaproperties."""
    file = Path(properties.get("model_dir", ""), "serving.properties")
    if "model_dir" not in properties or not file.is_file():
        return None
    match = re.search(rf"^[ \t]*option\.{name}[ \t=:]+([^\s=:]\S*)", file.read_text("latin-1"), re.MULTILINE)
    return match[1] if match else None


def is_filled_in_by_djl(properties: Mapping[str, Any], name: str) -> bool:
    """Whether an option comes from neither the file nor a variable. DJL sets some if it can see the checkpoint."""
    is_set_by_user = option_in_file(properties, name) or os.environ.get(f"OPTION_{name.upper()}")
    return "model_dir" in properties and not is_set_by_user


def without_default_batch_size(properties: Mapping[str, Any]) -> dict[str, Any]:
    """Drop the batch size that DJL fills in, so that on a GPU ours can follow the memory.

    In rolling-batch mode it stays, because Java lets no more requests through.
    """
    is_default = str(properties.get(BATCH_SIZE)) == DJL_BATCH_SIZE and is_filled_in_by_djl(properties, BATCH_SIZE)
    can_drop = is_default and properties.get("rolling_batch", "disable") == "disable"
    return {key: value for key, value in properties.items() if not (can_drop and key == BATCH_SIZE)}


def repair_encoding(properties: Mapping[str, Any]) -> dict[str, Any]:
    """Return DJL's properties with their non-ASCII characters as the file has them.

    DJL Serving reads the file twice, once as Latin-1 and once as UTF-8. Both times it takes a byte order mark for part
    of the first key, and so misses that option. Such a file is refused.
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
