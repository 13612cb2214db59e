"""Follow one request from its arrival to its line in the log."""

from __future__ import annotations

import logging
import re
import threading
import time
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from utilities.errors import CLIENT_CLOSED_REQUEST
from utilities.monitoring.metrics import Metrics
from utilities.types import Generated, Request

logger = logging.getLogger(__name__)

ID_HEADER = "X-Request-Id"
CLIENT_ID_HEADERS = ("x-request-id", "requestid")  # the second is DJL's
SAFE_ID = re.compile(r"[\w.-]{1,128}", re.ASCII)  # it goes into a header and the log


class RequestRecord:
    """Counts one request's tokens and times in the metrics, and logs one line when it ends.

    It is never given an error's message, which may quote the prompt.
    """

    def __init__(self, metrics: Metrics, headers: Mapping[str, str]) -> None:
        self.id = _choose_request_id(headers)
        self.arrival_time = time.monotonic()
        self.share_of_limits = 0.0  # how near it comes to the most that a request may cost, once that is known
        self._metrics = metrics
        self._time_to_first_token: float | None = None
        self._last_token_times: dict[Request, float] = {}
        self._prompt_tokens = 0
        self._cached_tokens = 0
        self._generated_tokens = 0
        self._finished = threading.Lock()  # taken once and never released: a cancellation may race with the last token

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

    def count_token(self, event: Generated, step_time: float) -> None:
        """Count a token that the engine produced at `step_time`, and with a sequence's first token, its prompt."""
        metrics, request = self._metrics, event.request
        if self._time_to_first_token is None:
            self._time_to_first_token = step_time - self.arrival_time
            metrics.time_to_first_token.observe(self._time_to_first_token)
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
        self._metrics.requests.inc()
        if status != 200:
            self._metrics.errors.labels(status).inc()
        logger.info(
            "request id=%s status=%d prompt_tokens=%d cached_tokens=%d generated_tokens=%d first_token_ms=%s "
            "total_ms=%.0f",
            self.id,
            status,
            self._prompt_tokens,
            self._cached_tokens,
            self._generated_tokens,
            "-" if self._time_to_first_token is None else round(self._time_to_first_token * 1e3),
            (time.monotonic() - self.arrival_time) * 1e3,
        )


def _choose_request_id(headers: Mapping[str, str]) -> str:
    """Return the id that the client or DJL gave the request, if it is safe to repeat, or else a new one."""
    for name in CLIENT_ID_HEADERS:
        if SAFE_ID.fullmatch(headers.get(name, "")):
            return headers[name]
    return uuid.uuid4().hex
