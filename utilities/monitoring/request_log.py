"""Follow one request from its arrival to its line in the log and its span."""

from __future__ import annotations

import logging
import re
import threading
import time
import uuid
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from http import HTTPStatus
from typing import Any

from utilities.errors import CLIENT_CLOSED_REQUEST
from utilities.formats.pooling.base import PoolingBody
from utilities.formats.request import ParsedRequest
from utilities.monitoring.metrics import NAMESPACE, Metrics
from utilities.monitoring.span_attributes import FINISH_REASONS, generation_attributes, operation_name
from utilities.monitoring.tracing import Span
from utilities.types import Generated, Request

logger = logging.getLogger(__name__)

ID_HEADER = "X-Request-Id"
CLIENT_ID_HEADERS = ("x-request-id", "requestid")  # the second is DJL's
SAFE_ID = re.compile(r"[\w.-]{1,128}", re.ASCII)  # it goes into a header and the log


class RequestRecord:
    """Counts one request's tokens and times in the metrics, and when it ends, logs one line and sends its span.

    It is never given an error's message, which may quote the prompt.
    """

    def __init__(self, metrics: Metrics, headers: Mapping[str, str]) -> None:
        self.id = _choose_request_id(headers)
        self.arrival_time = time.monotonic()
        self.share_of_limits = 0.0  # how near it comes to the most that a request may cost, once that is known
        self._metrics = metrics
        self._headers = headers
        self._span = Span(metrics.tracer, headers) if metrics.tracer else None
        self._parsed: ParsedRequest | PoolingBody | None = None
        self._first_sequence: Request | None = None  # set once it is queued
        self._queued_at = 0.0
        self._queue_time: float | None = None
        self._time_to_first_token: float | None = None
        self._finish_reasons: dict[int, str] = {}  # by the sequence's number
        self._last_token_times: dict[Request, float] = {}
        self._prompt_tokens = 0
        self._cached_tokens = 0
        self._generated_tokens = 0
        self._finished = threading.Lock()  # taken once and never released: a cancellation may race with the last token

    def for_one_record(self) -> RequestRecord:
        """Start following one record of this batch transform. It is in the same trace, but has an id of its own."""
        headers = {name: value for name, value in self._headers.items() if name not in CLIENT_ID_HEADERS}
        return RequestRecord(self._metrics, headers)

    @contextmanager
    def preparing(self) -> Iterator[None]:
        """Count the block as the request's preparation."""
        started = time.monotonic()
        self._metrics.preparing.inc()
        try:
            yield
        finally:
            self._metrics.preparing.dec()
            self._metrics.preparation.observe(time.monotonic() - started)

    def assign_to(self, metrics: Metrics) -> None:
        """Count the request in the metrics of the model that was picked for it, which happens while it is prepared."""
        self._metrics.preparing.dec()
        metrics.preparing.inc()
        self._metrics = metrics

    def describe(self, parsed: ParsedRequest | PoolingBody) -> None:
        """Note what the request asks of the model, for its span."""
        self._parsed = parsed

    def mark_queued(self, sequences: Sequence[Request]) -> None:
        """Start the request's wait for the model. Call it just before these are submitted."""
        self._first_sequence, self._queued_at = sequences[0], time.monotonic()

    def count_token(self, event: Generated, step_time: float) -> None:
        """Count a token that the engine produced at `step_time`, and with a sequence's first token, its prompt."""
        metrics, request = self._metrics, event.request
        if self._time_to_first_token is None:
            self._time_to_first_token = step_time - self.arrival_time
            metrics.time_to_first_token.observe(self._time_to_first_token)
            self._count_queue_time()
        if request in self._last_token_times:
            metrics.inter_token_latency.observe(step_time - self._last_token_times[request])
        else:
            self._prompt_tokens += request.input_length
            self._cached_tokens += event.cached_tokens
            metrics.prompt_tokens.inc(request.input_length)
            metrics.cached_tokens.inc(event.cached_tokens)
        self._last_token_times[request] = step_time
        self._generated_tokens += 1
        metrics.generated_tokens.inc()
        if event.finish_reason:
            self._finish_reasons[request.number] = FINISH_REASONS[event.finish_reason]

    def count_prompt(self, tokens: int) -> None:
        """Count the tokens of a request that generates none."""
        self._prompt_tokens += tokens
        self._metrics.prompt_tokens.inc(tokens)

    def finish_as_cancelled(self) -> None:
        self.finish(CLIENT_CLOSED_REQUEST)

    def finish(self, status: int) -> None:
        """Log the request, unless that is already done. A stream that failed has its error's status, not its 200."""
        if not self._finished.acquire(blocking=False):
            return
        latency = time.monotonic() - self.arrival_time
        self._metrics.requests.inc()
        if status != 200:
            self._metrics.errors.labels(status).inc()
        # Requests that are refused at once would make an overloaded server look quick.
        if self._first_sequence and status != HTTPStatus.TOO_MANY_REQUESTS:
            self._count_queue_time()
            self._metrics.latency.observe(latency)
        logger.info(
            "request id=%s status=%d prompt_tokens=%d cached_tokens=%d generated_tokens=%d first_token_ms=%s "
            "total_ms=%.0f",
            self.id,
            status,
            self._prompt_tokens,
            self._cached_tokens,
            self._generated_tokens,
            "-" if self._time_to_first_token is None else round(self._time_to_first_token * 1e3),
            latency * 1e3,
        )
        if self._span:
            operation = "request" if self._parsed is None else operation_name(self._parsed)
            self._span.end(f"{operation} {self._metrics.model_name}", self._span_attributes(status), status)

    def _count_queue_time(self) -> None:
        """Count the wait for the request's first step, once. If it had none, it has waited until now."""
        if self._first_sequence and self._queue_time is None:
            self._queue_time = (self._first_sequence.group.start_time or time.monotonic()) - self._queued_at
            self._metrics.queue_time.observe(self._queue_time)

    def _span_attributes(self, status: int) -> dict[str, Any]:
        attributes: dict[str, Any] = {
            "gen_ai.provider.name": NAMESPACE,
            "gen_ai.operation.name": None if self._parsed is None else operation_name(self._parsed),
            "gen_ai.request.model": self._metrics.model_name,
            "error.type": None if status == 200 else str(status),
            "djl_llm.request.id": self.id,
            "djl_llm.request.queue_time": self._queue_time,
        }
        if self._first_sequence is None:
            return attributes
        attributes |= {
            "gen_ai.response.model": self._metrics.model_name,
            "gen_ai.usage.input_tokens": self._prompt_tokens,
        }
        if isinstance(self._parsed, ParsedRequest):
            reasons = [reason for _, reason in sorted(self._finish_reasons.items())]
            attributes |= generation_attributes(self._parsed, self._first_sequence) | {
                "gen_ai.usage.cache_read.input_tokens": self._cached_tokens,
                "gen_ai.usage.output_tokens": self._generated_tokens,
                "gen_ai.response.finish_reasons": reasons or None,
                "gen_ai.response.time_to_first_chunk": self._time_to_first_token if self._parsed.streams else None,
            }
        return attributes


def _choose_request_id(headers: Mapping[str, str]) -> str:
    """Return the id that the client or DJL gave the request, if it is safe to repeat, or else a new one."""
    for name in CLIENT_ID_HEADERS:
        if SAFE_ID.fullmatch(headers.get(name, "")):
            return headers[name]
    return uuid.uuid4().hex
