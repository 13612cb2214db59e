"""Write a DJL model directory: the shipped model.py, and the shipped serving.properties with some options changed."""

from __future__ import annotations

import shutil
from collections.abc import Mapping
from pathlib import Path

SOURCE_ROOT = Path(__file__).parents[2]
PACKAGED = Path(__file__).parent / "shipped"  # where setup.py puts the two files in a wheel

# The keys that DJL reads without the `option.` prefix.
PLAIN_KEYS = frozenset(
    """
    batch_size engine job_queue_size load_on_devices max_batch_delay max_idle_time maxWorkers minWorkers
    retry_threshold
    """.split()
)


def write_model_directory(folder: Path, options: Mapping[str, str]) -> None:
    shipped = PACKAGED if PACKAGED.is_dir() else SOURCE_ROOT
    options = dict(options)
    if options.get("rolling_batch", "disable") != "disable" or options.get("batch_size", "1") != "1":
        options.setdefault("async_mode", "false")  # asking for another mode is enough to leave the default one
    # In a properties file, the last line for a key wins.
    lines = [
        f"{'' if key in PLAIN_KEYS else 'option.'}{_escape(key)}={_escape(value)}\n" for key, value in options.items()
    ]
    folder.mkdir(parents=True)
    shutil.copy(shipped / "model.py", folder)
    (folder / "serving.properties").write_text((shipped / "serving.properties").read_text() + "".join(lines))


def _escape(text: str) -> str:
    """As Java's properties format wants: Latin-1, with UTF-16 escapes."""
    units = memoryview(text.encode("utf-16")[2:]).cast("H")
    return "".join(chr(unit) if 32 < unit < 127 and chr(unit) not in "\\=:" else f"\\u{unit:04x}" for unit in units)
