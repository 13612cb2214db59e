"""Report the metrics as DJL takes them: any line of our output that has its marker goes to its metric log."""

from __future__ import annotations

import logging
import threading
import time
from collections.abc import Iterator

from prometheus_client import CollectorRegistry

from utilities.monitoring.metrics import NAMESPACE

logger = logging.getLogger(__name__)

MARKER = "[METRICS]"


def start_reporting(registry: CollectorRegistry, interval: float) -> None:
    """While nothing changes, nothing is written."""
    logger.setLevel(logging.INFO)
    for handler in logging.getLogger().handlers:
        handler.setFormatter(_WithoutStrayMarkers(handler.formatter or logging.Formatter()))

    def report() -> None:
        lines = MetricLines(registry)
        last: list[str] = []
        while True:
            time.sleep(interval)
            current = list(lines)
            for line in current if current != last or any(each.endswith("|c") for each in current) else ():
                logger.info("%s%s", MARKER, line)
            last = current

    threading.Thread(target=report, name="metrics", daemon=True).start()


class MetricLines:
    """Each pass gives the gauges, and since the last pass the counters' increases and the latencies' means."""

    def __init__(self, registry: CollectorRegistry) -> None:
        self._registry = registry
        self._totals: dict[tuple[str, ...], float] = {}

    def __iter__(self) -> Iterator[str]:
        for family in self._registry.collect():
            name = family.name.removeprefix(f"{NAMESPACE}_").removesuffix("_seconds").title().replace("_", "")
            increases = {}
            for sample in family.samples:
                key = (sample.name, *sample.labels.values())
                increases[sample.name] = increase = sample.value - self._totals.get(key, 0)
                self._totals[key] = sample.value
                if family.type == "gauge":
                    yield f"{name}.Count:{sample.value:.0f}|#Model:model|g"
                elif sample.name.endswith("_total") and increase:
                    labels = "".join(f",{label.title()}:{value}" for label, value in sample.labels.items())
                    yield f"{name}.Count:{increase:.0f}|#Model:model{labels}|c"
            if count := increases.get(f"{family.name}_count"):
                yield f"{name}.Milliseconds:{increases[f'{family.name}_sum'] / count * 1e3:.2f}|#Model:model|g"


class _WithoutStrayMarkers(logging.Formatter):
    """A line can quote a client. With the marker in it, DJL would fail to parse it and stop reading our output."""

    def __init__(self, inner: logging.Formatter) -> None:
        super().__init__()
        self._inner = inner

    def format(self, record: logging.LogRecord) -> str:
        text = self._inner.format(record)
        return text if record.name == logger.name else text.replace(MARKER, MARKER.lower())
