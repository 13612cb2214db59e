"""A collector on loopback for the spans that OpenTelemetry's own exporter sends."""

import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler
from socketserver import ThreadingTCPServer

from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from tests.support import hosts

PARENT_ID = "00f067aa0ba902b7"


def traceparent(number, flags="01"):
    return f"00-{number:032x}-{PARENT_ID}-{flags}"


def attributes_of(message):
    return {attribute.key: _value_of(attribute.value) for attribute in message.attributes}


def _value_of(value):
    kind = value.WhichOneof("value")
    return list(map(_value_of, value.array_value.values)) if kind == "array_value" else getattr(value, kind)


class Collector(ThreadingTCPServer):
    daemon_threads = True

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Export)
        self.bodies, self.spans, self.resource = [], [], {}
        endpoint = f"http://127.0.0.1:{self.server_address[1]}"
        self.variables = {"OTEL_EXPORTER_OTLP_ENDPOINT": endpoint, "OTEL_BSP_SCHEDULE_DELAY": "20"}

    def of_trace(self, number):
        return [span for span in self.spans if int.from_bytes(span.trace_id, "big") == number]

    def wait_for(self, trace_number, count=1):
        hosts.wait_until(lambda: len(self.of_trace(trace_number)) >= count, seconds=30)
        return self.of_trace(trace_number)


class _Export(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        self.server.bodies.append(body)
        for group in ExportTraceServiceRequest.FromString(body).resource_spans:
            self.server.resource = attributes_of(group.resource)
            self.server.spans += [span for scope in group.scope_spans for span in scope.spans]
        self.send_response(200)
        self.end_headers()

    def log_message(self, *_):
        pass


@contextmanager
def collecting():
    with Collector() as collector:
        threading.Thread(target=collector.serve_forever, args=[0.05], daemon=True).start()
        try:
            yield collector
        finally:
            collector.shutdown()
