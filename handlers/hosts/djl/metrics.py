"""Report our metrics to DJL, which copies any line of a worker's output that has its marker to its metric log."""

from __future__ import annotations

import logging
import re
import threading
import time
from collections.abc import Iterator, Mapping

from prometheus_client import CollectorRegistry, Metric

from utilities.monitoring.metrics import MODEL_LABEL, NAMESPACE

logger = logging.getLogger(__name__)

MARKER = "[METRICS]"
COUNTER_SUFFIX = "|c"
GAUGE_SUFFIX = "|g"
MAIN_MODEL = "model"  # what the lines call it
UNSAFE_CHARACTER = re.compile(r"[^\w./-]", re.ASCII)  # after a line that it cannot parse, DJL stops reading our output


def start_reporting(registry: CollectorRegistry, interval: float) -> None:
    """Log the metrics every `interval` seconds from a background thread. While nothing changes, nothing is logged."""
    logger.setLevel(logging.INFO)
    for handler in logging.getLogger().handlers:
        handler.setFormatter(_MarkerEscapingFormatter(handler.formatter or logging.Formatter()))

    def report_forever() -> None:
        converter = MetricConverter(registry)
        previous_lines: list[str] = []
        while True:
            time.sleep(interval)
            lines = converter.collect()
            # A counter's line is an increase, so it is news even when it repeats the last one.
            if lines != previous_lines or any(line.endswith(COUNTER_SUFFIX) for line in lines):
                for line in lines:
                    logger.info("%s%s", MARKER, line)
            previous_lines = lines

    threading.Thread(target=report_forever, name="metrics", daemon=True).start()


class MetricConverter:
    """Converts Prometheus metrics, which are running totals, to DJL's lines, which each cover one interval."""

    def __init__(self, registry: CollectorRegistry) -> None:
        self._registry = registry
        self._main_name = next(iter(registry.collect())).samples[0].labels[MODEL_LABEL]  # its samples come first
        self._previous_values: dict[tuple[str, ...], float] = {}

    def collect(self) -> list[str]:
        """Return lines for the gauges' values, and for the counters' increases and mean latencies since last time."""
        return [line for metric in self._registry.collect() for line in self._convert(metric)]

    def _convert(self, metric: Metric) -> Iterator[str]:
        snake_case_name = metric.name.removeprefix(f"{NAMESPACE}_").removesuffix("_seconds")
        name = snake_case_name.title().replace("_", "")
        increases = {}
        for sample in metric.samples:
            dimensions = self._dimensions(sample.labels)
            key = (sample.name, *sample.labels.values())
            increase = increases[sample.name] = sample.value - self._previous_values.get(key, 0)
            self._previous_values[key] = sample.value
            if metric.type == "gauge":
                yield f"{name}.Count:{sample.value:.0f}|#{dimensions}{GAUGE_SUFFIX}"
            elif sample.name.endswith("_total") and increase:
                yield f"{name}.Count:{increase:.0f}|#{dimensions}{COUNTER_SUFFIX}"
            elif sample.name.endswith("_sum") and (observations := increases[f"{metric.name}_count"]):
                # A model's count comes just before its sum.
                yield f"{name}.Milliseconds:{increase / observations * 1e3:.2f}|#{dimensions}{GAUGE_SUFFIX}"

    def _dimensions(self, labels: Mapping[str, str]) -> str:
        """Spell labels as DJL's dimensions. The model comes first, since DJL's own exporter keeps only that one."""
        name = labels[MODEL_LABEL]
        model = MAIN_MODEL if name == self._main_name else UNSAFE_CHARACTER.sub("_", name)
        others = [f"{label.title()}:{value}" for label, value in labels.items() if label != MODEL_LABEL]
        return ",".join([f"Model:{model}", *others])


class _MarkerEscapingFormatter(logging.Formatter):
    """Lower-cases the marker in every log line that is not a metric.

    A log line can quote a client. With the marker in it, DJL would fail to parse it and stop reading our output.
    """

    def __init__(self, inner: logging.Formatter) -> None:
        super().__init__()
        self._inner = inner

    def format(self, record: logging.LogRecord) -> str:
        text = self._inner.format(record)
        return text if record.name == logger.name else text.replace(MARKER, MARKER.lower())
