"""Each model's metrics. docs/operations.md describes them."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import partial

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, Metric
from prometheus_client.core import CounterMetricFamily
from prometheus_client.registry import Collector

from utilities.engine.scheduler import Scheduler
from utilities.monitoring.tracing import load_tracer

NAMESPACE = "djl_llm"
MODEL_LABEL = "model_name"  # as in vLLM
LATENCY_BUCKETS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 60, 150, 600)  # seconds


class Metrics:
    """One model's Prometheus metrics, in a registry of their own, and the tracer of its requests if there is one."""

    def __init__(self, model_name: str) -> None:
        self.model_name = model_name
        self.tracer = load_tracer()
        self.registry = CollectorRegistry()
        counter = partial(Counter, namespace=NAMESPACE, registry=self.registry)
        histogram = partial(Histogram, namespace=NAMESPACE, registry=self.registry, buckets=LATENCY_BUCKETS)
        self.requests = counter("requests", "Requests that ended, however they did.")
        self.errors = counter("errors", "Requests that failed, or whose client left.", ["status"])
        self.prompt_tokens = counter("prompt_tokens", "Prompt tokens of the sequences that began to answer.")
        self.cached_tokens = counter("cached_tokens", "Those of them that the prefix cache supplied.")
        self.generated_tokens = counter("generated_tokens", "Tokens generated.")
        self.preparing = Gauge(
            "preparing_requests", "Requests that are being prepared.", namespace=NAMESPACE, registry=self.registry
        )
        self.preparation = histogram("preparation_seconds", "To parse, template, compile and tokenize a request.")
        self.queue_time = histogram("request_queue_time_seconds", "From being queued to the request's first step.")
        self.latency = histogram("e2e_request_latency_seconds", "From a request's arrival to its end.")
        self.time_to_first_token = histogram("time_to_first_token_seconds", "From a request's arrival.")
        self.inter_token_latency = histogram("inter_token_latency_seconds", "Between two tokens of a sequence.")

    def add_gauge(self, name: str, description: str, read: Callable[[], int]) -> None:
        Gauge(name, description, namespace=NAMESPACE, registry=self.registry).set_function(read)

    def watch_queue(self, waiting: Callable[[], int], running: Callable[[], int]) -> None:
        self.add_gauge("queued_sequences", "Sequences waiting for a place in the batch.", waiting)
        self.add_gauge("running_sequences", "Sequences in the batch.", running)

    def watch_scheduler(self, scheduler: Scheduler) -> None:
        pool, groups = scheduler.pool, scheduler.kv_cache.groups  # a page here spans all layers, and so every group
        self.watch_queue(lambda: len(scheduler.waiting), lambda: len(scheduler.running))
        self.add_gauge("kv_pages", "The size of the KV cache.", lambda: pool.size // groups)
        self.add_gauge("kv_pages_used", "Pages that requests hold.", lambda: pool.size // groups - pool.free // groups)
        self.add_gauge("kv_pages_kept", "Pages that only the prefix cache holds.", lambda: pool.kept // groups)
        self.registry.register(_DraftTokens(scheduler))


def merge_metrics(models: Sequence[Metrics]) -> CollectorRegistry:
    """Return a registry with the metrics of all these models."""
    registry = CollectorRegistry(auto_describe=True)  # so that a scrape can ask for metrics by name
    registry.register(_Merged(models))
    return registry


class _Merged(Collector):
    """The models' metrics, each with its model's name as a label."""

    def __init__(self, models: Sequence[Metrics]) -> None:
        self._models = models

    def collect(self) -> Iterator[Metric]:
        merged: dict[str, Metric] = {}
        for model in self._models:
            label = {MODEL_LABEL: model.model_name}
            for metric in model.registry.collect():
                family = merged.setdefault(metric.name, Metric(metric.name, metric.documentation, metric.type))
                family.samples += [sample._replace(labels=label | sample.labels) for sample in metric.samples]
        return iter(merged.values())


class _DraftTokens(Collector):
    """Two counters that the scheduler keeps itself."""

    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler

    def collect(self) -> Iterator[CounterMetricFamily]:
        proposed, accepted = self._scheduler.draft_tokens.proposed, self._scheduler.draft_tokens.accepted
        yield CounterMetricFamily(f"{NAMESPACE}_draft_tokens", "Tokens that speculation guessed.", proposed)
        yield CounterMetricFamily(f"{NAMESPACE}_accepted_draft_tokens", "Those of them that were right.", accepted)
