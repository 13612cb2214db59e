"""Account for the time from this process's start until it is ready to serve."""

from __future__ import annotations

import logging
import sys
import time
from collections import defaultdict

import psutil

logger = logging.getLogger(__name__)


def process_age() -> float:
    """Return the seconds since this process started."""
    started: float = psutil.Process().create_time()
    if sys.platform == "linux":  # it counts from the boot, whose date it gives only to the second
        return time.clock_gettime(time.CLOCK_BOOTTIME) - (started - float(psutil.boot_time()))
    return time.time() - started


class Timeline:
    """Charges each moment to the stage that began last. A stage may come several times."""

    def __init__(self) -> None:
        self._seconds: dict[str, float] = defaultdict(float)
        self._stage = "imports"
        self._since = time.monotonic() - process_age()

    def begin(self, stage: str) -> None:
        now = time.monotonic()
        self._seconds[self._stage] += now - self._since
        self._stage, self._since = stage, now

    def report(self) -> None:
        """Log the total, and the part of each stage that took any time to speak of."""
        self.begin("serving")
        stages = [f"{stage} {seconds:.1f} s" for stage, seconds in self._seconds.items() if round(seconds, 1)]
        logger.info("Started in %.1f s: %s", sum(self._seconds.values()), ", ".join(stages))


START = Timeline()
