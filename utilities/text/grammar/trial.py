"""Try compiling each grammar in another process first, where it can be stopped.

llguidance can take minutes and gigabytes over a short schema, and a thread cannot be interrupted in it. A compiled
grammar cannot leave its process, so one that passes is compiled again in ours, at a cost now known to be small.
"""

from __future__ import annotations

import hashlib
import json
import selectors
import signal
import subprocess
import weakref
from collections.abc import Mapping
from contextlib import suppress

from utilities.errors import RequestError
from utilities.system.interpreter import python_command
from utilities.system.preparation import POLL_SECONDS, Slots, check_interrupted
from utilities.text.grammar import worker as worker_module
from utilities.text.grammar.worker import MAX_CPU_SECONDS, MAX_MEMORY_BYTES

MAX_PROCESSES = 2
MAX_VERDICTS = 4096
ATTEMPTS = 2
KILLED = (-signal.SIGKILL, -signal.SIGTERM, -signal.SIGINT, -signal.SIGHUP)  # a worker's own limits end it otherwise
TOO_COSTLY = f"compiling it takes more than the limit of {MAX_CPU_SECONDS} s or {MAX_MEMORY_BYTES >> 20} MiB"


class GrammarTrials:
    """A few worker processes, started when they are needed, and their latest verdicts."""

    def __init__(self, vocab_size: int, special_tokens: Mapping[int, str]) -> None:
        self._vocabulary = [vocab_size, list(special_tokens.items())]
        self._slots = Slots(MAX_PROCESSES, "have a grammar compiled")
        self._idle_workers: list[subprocess.Popen[bytes]] = []
        self._verdicts: dict[bytes, str] = {}  # by the grammar's hash. Agents send the same tools with every request.
        weakref.finalize(self, _stop_all, self._idle_workers)

    def find_problem(self, source: str) -> str:
        """Return why a grammar cannot be used, or "" if it can."""
        key = hashlib.sha256(source.encode(errors="replace")).digest()
        if (problem := self._verdicts.get(key)) is not None:
            return problem
        with self._slots.holding():
            if (problem := self._verdicts.get(key)) is None:  # another request may have tried it meanwhile
                problem = self._try(source)
            if len(self._verdicts) >= MAX_VERDICTS:
                self._verdicts.clear()
            self._verdicts[key] = problem
        return problem

    def _try(self, source: str) -> str:
        """Return a worker's verdict. One that is killed from outside has given none, so another is asked."""
        for _ in range(ATTEMPTS):
            worker = self._take_worker()
            try:
                verdict = _ask(worker, source)
            except BaseException:
                _stop_all([worker])
                raise
            if verdict is not None:
                self._idle_workers.append(worker)
                return verdict
            worker.communicate()
            if worker.returncode not in KILLED:
                return TOO_COSTLY
        raise RequestError("The process that compiles grammars was killed. Send the request again", 503)

    def _take_worker(self) -> subprocess.Popen[bytes]:
        with suppress(IndexError):
            while (worker := self._idle_workers.pop()).poll() is not None:
                _stop_all([worker])
            return worker
        command = python_command(f"from {worker_module.__name__} import main; main()")
        pipe = subprocess.PIPE
        worker = subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=subprocess.DEVNULL, start_new_session=True)
        try:
            if _ask(worker, self._vocabulary) is None:
                raise RuntimeError("The process that compiles grammars did not start")
        except BaseException:
            _stop_all([worker])
            raise
        return worker


def _ask(worker: subprocess.Popen[bytes], question: object) -> str | None:
    """Send a worker one line of JSON, and return its answer, or None if it dies first."""
    assert worker.stdin
    assert worker.stdout
    with suppress(BrokenPipeError):
        worker.stdin.write(json.dumps(question).encode() + b"\n")
        worker.stdin.flush()
    with selectors.PollSelector() as selector:
        selector.register(worker.stdout, selectors.EVENT_READ)
        while not selector.select(POLL_SECONDS):
            check_interrupted()
    line = worker.stdout.readline()
    return str(json.loads(line)) if line else None


def _stop_all(workers: list[subprocess.Popen[bytes]]) -> None:
    for worker in workers:
        worker.kill()
        worker.communicate()
