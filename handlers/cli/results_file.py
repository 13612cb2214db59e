"""The file that `djl-llm generate --output` writes, from which a run that was killed goes on.

It has one line for each row of the input, in order, so its whole lines say how far the run has come. A record of the
input, the flags and the model lies beside it, so that only the same job can add to it.
"""

from __future__ import annotations

import fcntl
import json
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

from utilities.errors import LoadError

RECORD_SUFFIX = ".resume"
START_AGAIN = "Pass --force to start again, or write somewhere else"


class ResultsFile:
    """The open output. Nothing in it changes until `begin`, so a command that fails to load its model costs nothing."""

    def __init__(self, path: Path, file: BinaryIO, job: Mapping[str, Any]) -> None:
        self.kept_results = 0
        self.kept_failures = 0
        self._kept_bytes = 0
        self._path = path
        self._record = path.with_name(path.name + RECORD_SUFFIX)
        self._file = file
        self._job = job

    def resume(self, identities: Sequence[Mapping[str, Any]], has_failed: Callable[[dict[str, Any]], bool]) -> None:
        """Keep the results of an earlier run of this job. Each must have the fields in its row's identity."""
        if self._file.seek(0, os.SEEK_END) == 0:
            return
        self._check_same_job()
        with self._path.open("rb") as lines:
            for index, line in enumerate(lines):
                if not line.endswith(b"\n") and index < len(identities):  # the run was killed as it wrote this
                    return
                result = _read_result(line, identities[index]) if index < len(identities) else None
                if result is None:
                    raise LoadError(
                        f"{self._path} was changed: its line {index + 1} is not the result of row {index + 1} of the "
                        f"input. Remove the lines from there on to resume. {START_AGAIN}"
                    )
                self.kept_results += 1
                self.kept_failures += has_failed(result)
                self._kept_bytes += len(line)

    def begin(self) -> None:
        """Drop whatever was not kept, and record the job. In that order, a kill never leaves it another's results."""
        self._file.truncate(self._kept_bytes)
        os.fsync(self._file.fileno())
        if not self.kept_results:
            with self._record.open("w") as record:
                print(json.dumps(self._job, indent=1), file=record, flush=True)
                os.fsync(record.fileno())

    def append(self, line: str) -> None:
        self._file.write(f"{line}\n".encode())
        self._file.flush()

    def _check_same_job(self) -> None:
        try:
            recorded = dict(json.loads(self._record.read_bytes()))
        except (OSError, ValueError, TypeError):
            raise LoadError(
                f"{self._path} already exists, and cannot be resumed without a readable {self._record.name} beside "
                f"it. {START_AGAIN}"
            ) from None
        changes = [
            _describe_change(key, recorded.get(key), self._job.get(key))
            for key in recorded | dict(self._job)
            if recorded.get(key) != self._job.get(key)
        ]
        if changes:
            raise LoadError(f"{self._path} holds the results of another job: {'; '.join(changes)}. {START_AGAIN}")


@contextmanager
def open_results(path: Path, job: Mapping[str, Any]) -> Iterator[ResultsFile]:
    """Open the output, and keep other runs from writing to it."""
    if path.exists() and not path.is_file():
        raise LoadError(f"--output: {path} should be a plain file")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        file = path.open("ab")
    except OSError as error:
        raise LoadError(f"{path} cannot be written: {error.strerror}") from None
    try:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise LoadError(f"Another run is writing {path}") from None
        except OSError:  # some network file systems have no locks
            pass
        yield ResultsFile(path, file, job)
    finally:
        with suppress(OSError):  # a write that failed has been reported, and closing tries it again
            file.close()


def _read_result(line: bytes, identity: Mapping[str, Any]) -> dict[str, Any] | None:
    """Return a line's result, or None if it is not that of the row with this identity."""
    try:
        result = json.loads(line)
        found = {key: result[key] for key in identity}
    except (ValueError, KeyError, TypeError):
        return None
    is_same = json.dumps(found) == json.dumps(identity, default=str)  # as text, since NaN does not equal itself
    return result if is_same and isinstance(result, dict) else None


def _describe_change(key: str, recorded: Any, given: Any) -> str:
    if isinstance(recorded, dict) or isinstance(given, dict):  # a digest, which would mean nothing to the reader
        return f"{key} has changed"
    before, now = ("not given" if value is None else f"{value!r:.80}" for value in (recorded, given))
    return f"{key} was {before} and is now {now}"
