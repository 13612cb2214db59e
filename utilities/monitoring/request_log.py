"""Follow one request from its arrival to its line in the log."""

from __future__ import annotations

import logging
import re
import threading
import time
import uuid
from collections.abc import Mapping
from dataclasses import replace

from utilities.monitoring.metrics import Metrics
from utilities.types import Chunk, Generated, Request, Send

logger = logging.getLogger(__name__)

ID_HEADER = "X-Request-Id"
GIVEN_ID_HEADERS = ("x-request-id", "requestid")  # the second is DJL's
HARMLESS_ID = re.compile(r"[\w.-]{1,128}", re.ASCII)
CLIENT_LEFT = 499  # as nginx has it


class RequestRecord:
    """It never sees an error's message, which may quote the prompt."""

    def __init__(self, metrics: Metrics, headers: Mapping[str, str]) -> None:
        given = (headers.get(name, "") for name in GIVEN_ID_HEADERS)
        self.id = next(filter(HARMLESS_ID.fullmatch, given), None) or uuid.uuid4().hex
        self._metrics = metrics
        self._arrival = time.monotonic()
        self._first_token: float | None = None
        self._latest: dict[Request, float] = {}
        self._prompt = self._cached = self._generated = 0
        self._ended = threading.Lock()  # never released: a cancellation may race with the last token

    def labelling(self, send: Send) -> Send:
        def send_with_id(chunk: Chunk) -> None:
            send(replace(chunk, headers={**chunk.headers, ID_HEADER: self.id}) if chunk.headers else chunk)

        return send_with_id

    def note(self, event: Generated) -> None:
        now, metrics, request = time.monotonic(), self._metrics, event.request
        if self._first_token is None:
            self._first_token = now - self._arrival
            metrics.time_to_first_token.observe(self._first_token)
        if request in self._latest:
            metrics.inter_token_latency.observe(now - self._latest[request])
        else:
            prompt = len(request.source or request.prompt)
            self._prompt += prompt
            self._cached += event.cached_tokens
            metrics.prompt_tokens.inc(prompt)
            metrics.cached_tokens.inc(event.cached_tokens)
        self._latest[request] = now
        self._generated += 1
        metrics.generated_tokens.inc()

    def end(self, status: int = CLIENT_LEFT) -> None:
        """Only the first call counts. A stream that fails has its true status here, whatever went out first."""
        if not self._ended.acquire(blocking=False):
            return
        self._metrics.requests.inc()
        if status != 200:
            self._metrics.errors.labels(status).inc()
        logger.info(
            "request id=%s status=%d prompt_tokens=%d cached_tokens=%d generated_tokens=%d first_token_ms=%s "
            "total_ms=%.0f",
            self.id,
            status,
            self._prompt,
            self._cached,
            self._generated,
            "-" if self._first_token is None else round(self._first_token * 1e3),
            (time.monotonic() - self._arrival) * 1e3,
        )
