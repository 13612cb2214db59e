"""Run a stage's cases in worker processes, within a deadline. A worker that crashes or hangs costs only its own case.

It imports only the standard library, so nothing that goes wrong with a GPU or a package can stop it.
"""

from __future__ import annotations

import math
import os
import re
import signal
import subprocess
import sys
import time
from collections import deque
from contextlib import suppress
from multiprocessing.connection import Pipe, wait
from pathlib import Path
from typing import NamedTuple

from benchmarks.gpu.results import CRASHED, HUNG, UNFINISHED, Line, Results, Run, select

LOG = "log.txt"
START = "start"  # stands for a case in the lines about a worker that has none yet
MOMENT = 0.25  # in seconds: for a worker to log its stack, or to exit


class Part(NamedTuple):
    """A stage, or a part of one."""

    stage: str
    name: str
    cases: str  # the function that lists them, as module:name
    share: float  # of the time, against the other parts' shares
    patience: float = math.inf  # the seconds without a sign of life after which a case counts as hung
    slow_cases: tuple[str, ...] = ()  # how the names begin of those that may take all of the part's time
    is_parallel: bool = False  # only a part that times nothing can be
    is_isolated: bool = False  # whether each case gets a new process, and so all of the memory
    is_open_ended: bool = False  # whether it has more cases than it expects to finish
    is_peer: bool = False  # whether it runs another project's code, whose faults are not ours


class Worker:
    """A process that runs one case at a time. `worker.py` is its other end."""

    def __init__(self, part: Part, run: Run, seconds: float) -> None:
        self._part = part
        self.connection, theirs = Pipe()
        with theirs, (run.out / LOG).open("a") as log:
            self._process = subprocess.Popen(
                [sys.executable, "-u", "-m", "benchmarks.gpu.worker", part.cases, str(theirs.fileno())],
                env=os.environ | ({"OMP_NUM_THREADS": "1"} if part.is_parallel else {}),
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                pass_fds=[theirs.fileno()],
                start_new_session=True,  # so that its compilers and other children can be killed with it
            )
        self.case, self.started, self.last_heard = START, time.monotonic(), time.monotonic()
        self._send((run, seconds))

    @property
    def is_hung(self) -> bool:
        """Whether it has long been silent. A first load may compile for minutes, so each new kernel is a sign of life.

        That does not hold beside other workers, since the kernel may be theirs.
        """
        if self.case == START or self.case.startswith(self._part.slow_cases):
            return False
        since_compiling = math.inf if self._part.is_parallel else _seconds_since_compiling()
        return min(time.monotonic() - self.last_heard, since_compiling) > self._part.patience

    def begin(self, case: str) -> None:
        self.case, self.started = case, time.monotonic()
        self._send(case)

    def log_stack(self) -> None:
        self._process.send_signal(signal.SIGUSR1)

    def exit_status(self) -> int | None:
        """Wait for it, but not for long, since a process can be stuck in the GPU's driver."""
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(4 * MOMENT)
        return self._process.returncode

    def kill(self) -> None:
        self.connection.close()
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self._process.pid, signal.SIGKILL)

    def _send(self, message: object) -> None:
        with suppress(OSError):  # it has died, which the next read shows
            self.connection.send(message)


def _seconds_since_compiling() -> float:
    """Return the age of the last change to Triton's cache, which gets a folder for each kernel."""
    try:
        return time.time() - Path(os.environ["TRITON_CACHE_DIR"]).stat().st_mtime
    except (KeyError, OSError):
        return math.inf


class Supervisor:
    """Hands one part's cases to its workers in order, and records how each one ends. None that has ended runs again."""

    def __init__(self, part: Part, run: Run, results: Results, seconds: float, only: str = "") -> None:
        self._part, self._run, self._results, self._only = part, run, results, only
        self._deadline = time.monotonic() + seconds
        self._waiting: deque[str] | None = None  # until the first worker has listed them
        self._workers: list[Worker] = []

    def run(self, workers: int) -> None:
        try:
            for _ in range(workers):
                self._start_worker()
            while self._workers and time.monotonic() < self._deadline:
                ready = wait([worker.connection for worker in self._workers], MOMENT)
                for worker in list(self._workers):
                    if worker.connection in ready:
                        self._read(worker)
                    elif worker.is_hung:
                        worker.log_stack()
                        time.sleep(MOMENT)
                        reason = f"it reported nothing for {self._part.patience:.0f} s"
                        self._end_case(worker, {"status": HUNG, "reason": reason})
                        self._replace(worker)
        finally:
            self._abandon()

    def _start_worker(self) -> None:
        seconds = self._deadline - time.monotonic()
        if seconds > 0 and (self._waiting is None or self._waiting):
            self._workers.append(Worker(self._part, self._run._replace(earlier=self._results.lines), seconds))

    def _read(self, worker: Worker) -> None:
        try:
            kind, content = worker.connection.recv()
        except (EOFError, OSError):
            kind, content = "last", {"status": CRASHED, "reason": f"its exit status was {worker.exit_status()}"}
        worker.last_heard = time.monotonic()
        if kind == "line":
            self._add(worker.case, content)
            return
        if kind != "cases":
            self._end_case(worker, content)
        elif self._waiting is None:
            ended = {line["case"] for line in select(self._results.lines, "seconds", part=self._part.name)}
            self._waiting = deque(case for case in content if re.search(self._only, case) and case not in ended)
        is_spent = kind == "last" or (kind == "end" and self._part.is_isolated)
        if self._waiting and not is_spent:
            worker.begin(self._waiting.popleft())
        else:
            self._replace(worker)

    def _replace(self, worker: Worker) -> None:
        self._workers.remove(worker)
        worker.kill()
        if worker.case != START:  # after one that could not even start, the next would do no better
            self._start_worker()

    def _abandon(self) -> None:
        """Stop the workers that are left, and record what they did not finish."""
        if busy := [worker for worker in self._workers if worker.case != START]:
            for worker in busy:
                worker.log_stack()
            time.sleep(MOMENT)
        for worker in self._workers:
            worker.kill()
        for worker in busy:
            self._end_case(worker, {"status": UNFINISHED})
        for case in [START] if self._waiting is None else self._waiting:
            self._add(case, {"status": UNFINISHED})

    def _end_case(self, worker: Worker, line: Line) -> None:
        self._add(worker.case, line | {"seconds": round(time.monotonic() - worker.started, 1)})

    def _add(self, case: str, line: Line) -> None:
        self._results.add({"stage": self._part.stage, "part": self._part.name, "case": case} | line)
