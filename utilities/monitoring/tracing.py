"""Send a span for each request, if the standard `OTEL_*` variables ask for that.

OpenTelemetry is an extra, so it is imported only once they do.
"""

from __future__ import annotations

import logging
import os
import time
from collections.abc import Mapping
from functools import cache
from importlib import import_module
from importlib.metadata import entry_points
from typing import TYPE_CHECKING, Any

from utilities.errors import CLIENT_CLOSED_REQUEST, one_line

if TYPE_CHECKING:
    from opentelemetry.sdk.trace.export import SpanExporter
    from opentelemetry.trace import Tracer, TracerProvider

logger = logging.getLogger(__name__)

SERVICE_NAME = "djl-llm"
ENDPOINT_VARIABLES = ("OTEL_EXPORTER_OTLP_ENDPOINT", "OTEL_EXPORTER_OTLP_TRACES_ENDPOINT")
PROTOCOL_VARIABLES = ("OTEL_EXPORTER_OTLP_TRACES_PROTOCOL", "OTEL_EXPORTER_OTLP_PROTOCOL")  # the first wins
OTLP_EXPORTERS = {"http/protobuf": "otlp_proto_http", "grpc": "otlp_proto_grpc"}
HOW_TO_INSTALL = 'In a clone, run: pip install ".[tracing]". For a package, use: djl-llm package --tracing'
CUSTOM_ATTRIBUTES_HEADER = "x-amzn-sagemaker-custom-attributes"


class Span:
    """One request's span. It joins the trace in the request's headers, or else the one that this thread is in."""

    def __init__(self, tracer: Tracer, headers: Mapping[str, str]) -> None:
        from opentelemetry import context, propagate

        self._tracer = tracer
        self._start_time = time.time_ns()
        self._parent = propagate.extract({**_custom_attributes(headers), **headers}, context.get_current())

    def end(self, name: str, attributes: Mapping[str, Any], status: int) -> None:
        """Hand the span to the exporter's thread. Attributes that are None are left out."""
        from opentelemetry.trace import SpanKind, StatusCode

        known = {key: value for key, value in attributes.items() if value is not None}
        span = self._tracer.start_span(name, self._parent, SpanKind.SERVER, known, start_time=self._start_time)
        if status not in (200, CLIENT_CLOSED_REQUEST):
            span.set_status(StatusCode.ERROR)
        span.end()


@cache
def load_tracer() -> Tracer | None:
    """Return the process's tracer, or None if tracing is off. One that cannot be set up is off, with a warning."""
    if not (exporters := _requested_exporters()):
        return None
    try:
        import_module("opentelemetry.propagate")  # it reads OTEL_PROPAGATORS, which must not fail a request
        return _provider(exporters).get_tracer(SERVICE_NAME)
    except ImportError:
        logger.warning("OTEL_* variables are set, but without OpenTelemetry no spans are sent. %s", HOW_TO_INSTALL)
    except Exception as error:
        logger.warning("OTEL_* variables are set, but no spans are sent: %s", one_line(error))
    return None


def _requested_exporters() -> list[str]:
    """Return the names in `OTEL_TRACES_EXPORTER`. If only an endpoint is set, that is OTLP."""
    if _variable("OTEL_SDK_DISABLED") == "true":
        return []
    names = _variable("OTEL_TRACES_EXPORTER") or ("otlp" if any(map(_variable, ENDPOINT_VARIABLES)) else "none")
    return [name.strip() for name in names.split(",") if name.strip() != "none"]


def _provider(exporters: list[str]) -> TracerProvider:
    """Return the provider that the program has set up, or else one of our own. The SDK reads the other variables."""
    from opentelemetry import trace
    from opentelemetry.sdk.resources import OTELResourceDetector, Resource
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import BatchSpanProcessor

    if not isinstance(trace.get_tracer_provider(), trace.ProxyTracerProvider):
        return trace.get_tracer_provider()
    resource = Resource.create({"service.name": SERVICE_NAME}).merge(OTELResourceDetector().detect())
    provider = TracerProvider(resource=resource)
    for name in exporters:
        provider.add_span_processor(BatchSpanProcessor(_exporter(name)))
    return provider


def _exporter(name: str) -> SpanExporter:
    """Return the installed exporter of this name. For OTLP, that depends on the protocol."""
    problem = f"OTEL_TRACES_EXPORTER names {name}, which is not installed"
    if name == "otlp":
        protocol = next(filter(None, map(_variable, PROTOCOL_VARIABLES)), "http/protobuf")
        if protocol not in OTLP_EXPORTERS:
            raise ValueError(f"OTLP's protocol should be {' or '.join(OTLP_EXPORTERS)}, got {protocol}")
        name = OTLP_EXPORTERS[protocol]
        problem = f"{protocol} needs its exporter. Run: pip install opentelemetry-exporter-{name.replace('_', '-')}"
    for entry_point in entry_points(group="opentelemetry_traces_exporter", name=name):
        exporter: SpanExporter = entry_point.load()()
        return exporter
    raise ValueError(problem)


def _variable(name: str) -> str:
    return os.environ.get(name, "").strip().lower()


def _custom_attributes(headers: Mapping[str, str]) -> dict[str, str]:
    """Read `name=value;...` from the one header that SageMaker passes on to a container, as DJL does."""
    pairs = (pair.partition("=") for pair in headers.get(CUSTOM_ATTRIBUTES_HEADER, "").split(";"))
    return {name.strip().lower(): value.strip() for name, _, value in pairs}
