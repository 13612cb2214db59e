"""Write a file or a folder whole or not at all."""

from __future__ import annotations

import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from safetensors import SafetensorError

from utilities.errors import LoadError


@contextmanager
def written_whole(target: Path, *, overwrite: bool, inputs: Iterable[Path] = ()) -> Iterator[Path]:
    """Yields a path to create. It takes `target`'s place only if the block ends well."""
    target = target.expanduser().resolve()
    for path in (*inputs, Path.cwd()):
        if path.resolve().is_relative_to(target):
            raise LoadError(f"{target} holds {path}, which is in use. Write somewhere else")

    def refuse_to_overwrite() -> None:
        is_vacant = not target.exists() or (target.is_dir() and not any(target.iterdir()))
        if not (overwrite or is_vacant):
            raise LoadError(f"{target} already exists. Pass --force to replace it")

    refuse_to_overwrite()
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=f".{target.name}.partial-", dir=target.parent) as scratch:
            draft, old = Path(scratch, "new"), Path(scratch, "old")
            yield draft
            refuse_to_overwrite()  # it may have appeared since
            try:
                if target.exists():
                    target.rename(old)
                draft.rename(target)
            finally:
                if old.exists() and not target.exists():
                    old.rename(target)
    except (OSError, SafetensorError) as error:
        raise LoadError(f"{target} was not written: {error}") from error
