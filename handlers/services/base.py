"""What every service shares, whether it generates text or embeds it. Hosts need no more than this.

Every request goes one way: decode, route, parse, prepare, run, render. A kind of model supplies the stages from
parsing on. It renders on whichever thread the model's results arrive.
"""

from __future__ import annotations

import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

from prometheus_client import CollectorRegistry

from utilities.engine.step_thread import StepThread
from utilities.errors import RequestError
from utilities.formats.base import Answer, Body, Format
from utilities.formats.models import list_models
from utilities.formats.registry import find_request_type, route_from_headers
from utilities.formats.responses.clients import refuse_websocket
from utilities.formatters.hooks import Formatters
from utilities.input_processing import Records, read_body
from utilities.monitoring.metrics import Metrics, merge_metrics
from utilities.monitoring.request_log import RequestRecord
from utilities.serving import djl_messages
from utilities.serving.batch_transform import RecordBatch, RunningRecord
from utilities.serving.exchange import Exchange
from utilities.serving.request_limits import Limits
from utilities.serving.response_store import ResponseStore
from utilities.serving.sessions import SESSION_REQUESTS, Sessions
from utilities.serving.stored_responses import RESPONSE_QUERIES, answer_query
from utilities.settings import Settings, Task
from utilities.system.api_key import check_api_key
from utilities.system.preparation import Deadline, Slots, preparing
from utilities.types import Cancel, RawRequest, Route, Send

if TYPE_CHECKING:
    from djl_python import Input, Output

START_TIME = int(time.time())
LARGE_BODY_BYTES = 256 << 10
_LARGE_BODIES = Slots(4, "have a large body read")  # each takes memory, and a share of the GIL


class BaseService(ABC):
    """Loads a model, or several, and answers requests from any number of threads."""

    # `initialize` sets these.
    initialized = False
    settings: Settings
    responses: ResponseStore  # only the service that a host submits to uses these two, for all of its models
    sessions: Sessions
    metrics: Metrics
    failure: Future[RequestError]  # done once the model can never run another step
    close: Callable[[], object]  # stops the threads and any other ranks; garbage collection and exit call it too

    @abstractmethod
    def initialize(self, properties: Mapping[str, Any]) -> None:
        """Load the model and start its threads. `properties` are the keys of serving.properties, without `option.`."""

    def _configure(self, properties: Mapping[str, Any]) -> Settings:
        """Validate the options, and set up what depends on nothing else. Every `initialize` begins with this."""
        settings = self.settings = Settings.from_properties(properties)
        self.responses = ResponseStore(int(settings.stored_responses_mb * 2**20), settings.stored_responses_expiration)
        self.sessions = Sessions(settings.enable_stateful_sessions, settings.sessions_expiration)
        return settings

    def inference(self, inputs: Input) -> Output:
        """Answer one request, or a dynamic batch of them, as DJL's plain mode expects."""
        if not self.initialized:
            raise RuntimeError("Call initialize(properties) before inference(inputs)")
        return djl_messages.run_blocking(inputs, self.submit)

    def submit(self, raw_request: RawRequest, send: Send) -> Cancel:
        """Start answering a request, and return the function that cancels it. This is the entry for every server.

        It never raises. `send` gets the response's chunks, errors included, usually on the delivery thread.
        """
        headers, route = raw_request.headers, route_from_headers(raw_request)
        record = RequestRecord(self.metrics, headers)
        exchange = Exchange(send, record, self.responses, route, headers, raw_request.client_left)
        is_large = len(raw_request.body or b"") > LARGE_BODY_BYTES
        try:
            check_api_key(headers)
            refuse_websocket(headers)
            self.sessions.check(headers)
            self.responses.drop_expired()
            if route == "models":
                return exchange.answer(self.list_models())
            with self._preparing(exchange), _LARGE_BODIES.holding() if is_large else nullcontext():
                return self._answer_body(self._decode_stage(raw_request), exchange)
        except Exception as error:
            return exchange.refuse(error)

    def submit_body(
        self,
        body: Body | Records,
        send: Send,
        adapt_format: Callable[[Format], Format] | None = None,
        headers: Mapping[str, str] | None = None,
    ) -> Cancel:
        """Do as `submit` does, for a host that has decoded the body itself. `headers` give only its id and trace."""
        exchange = Exchange(send, RequestRecord(self.metrics, headers or {}), self.responses, adapt_format=adapt_format)
        with self._preparing(exchange):
            return self._answer_body(body, exchange)

    def _decode_stage(self, raw_request: RawRequest) -> Body | Records:
        return read_body(raw_request)

    def _answer_body(self, body: Body | Records, exchange: Exchange) -> Cancel:
        """Route, parse, prepare and run a decoded body."""
        if isinstance(body, Records):
            return self._answer_records(body, exchange)
        try:
            request_type = "" if exchange.is_in_batch else find_request_type(body)
            if request_type in SESSION_REQUESTS:
                return exchange.answer(*self.sessions.answer(request_type, exchange.headers))
            if request_type in RESPONSE_QUERIES:
                return exchange.answer(answer_query(body, exchange))
            service = self._route_stage(body, exchange)
            parsed = service._parse_stage(body, exchange)
            if isinstance(parsed, Answer):
                return exchange.answer(parsed.reply)
            return service._run_stage(parsed, service._prepare_stage(parsed, exchange), exchange)
        except Exception as error:
            return exchange.refuse(error)

    def _answer_records(self, records: Records, batch: Exchange) -> Cancel:
        """Run each record of a batch transform as a request of its own, and send their replies as JSON Lines."""

        def submit_record(body: Body, send: Send, client_left: threading.Event, route: Route) -> RunningRecord:
            record = batch.record.for_one_record()
            exchange = replace(batch, send=send, record=record, route=route, client_left=client_left, is_in_batch=True)
            with self._preparing(exchange):
                cancel = self._answer_body(body, exchange)
            return RunningRecord(cancel, record.share_of_limits)

        max_open = max(service._max_open_records for service in self.services)
        return RecordBatch(records, submit_record, batch.send, max_open).start()

    @abstractmethod
    def _route_stage(self, body: Body, exchange: Exchange) -> ModelService:
        """Return the service whose model answers a request."""

    @contextmanager
    def _preparing(self, exchange: Exchange) -> Iterator[None]:
        """Count the block as a request's preparation, and keep it to the request's deadline."""
        deadline = Deadline(exchange.record.arrival_time, self.settings.request_timeout, exchange.client_left)
        with exchange.record.preparing(), preparing(deadline):
            yield

    @property
    @abstractmethod
    def services(self) -> Sequence[ModelService]:
        """The service of each model, with the main one first."""

    @cached_property
    def registry(self) -> CollectorRegistry:
        """The metrics of all the models."""
        return merge_metrics([service.metrics for service in self.services])

    @abstractmethod
    def list_models(self) -> dict[str, Any]:
        """Return the body of /v1/models."""

    def warm_up(self) -> None:  # noqa: B027
        """Build what a later request would otherwise stall the others for. A server calls it before it starts."""

    @abstractmethod
    def fail_all(self, error: RequestError) -> None:
        """Fail every open request with this error after the current step, and refuse all later ones."""


class ModelService(BaseService):
    """The service of one checkpoint."""

    steps: StepThread | None = None  # set before `initialize`, for a model that takes turns with others
    # `initialize` sets these.
    task: Task
    formatters: Formatters
    promised_bytes = 0  # the memory that it has not taken yet, but counts on

    @property
    def services(self) -> Sequence[ModelService]:
        return [self]

    def _route_stage(self, body: Body, exchange: Exchange) -> ModelService:
        return self

    @abstractmethod
    def _parse_stage(self, body: Body, exchange: Exchange) -> Any:
        """Apply the input formatter, find the body's format and validate it. An `Answer` skips the other stages."""

    @abstractmethod
    def _prepare_stage(self, parsed: Any, exchange: Exchange) -> Any:
        """Tokenize what `_parse_stage` returned, and check it against the model and the limits."""

    @abstractmethod
    def _run_stage(self, parsed: Any, prepared: Any, exchange: Exchange) -> Cancel:
        """Queue what `_prepare_stage` returned for the model, whose results are then rendered and sent."""

    @cached_property
    def limits(self) -> Limits:
        return Limits.of(self.settings.max_request_tokens, self.context_length)

    def list_models(self) -> dict[str, Any]:
        return list_models(self.settings.model_names, self.context_length, self.adapter_details, START_TIME)

    @property
    def adapter_details(self) -> Mapping[str, Mapping[str, Any]]:
        """Each adapter's name, and what the list of models adds about it."""
        return {}

    @property
    @abstractmethod
    def context_length(self) -> int:
        """The most tokens in one sequence."""

    @property
    @abstractmethod
    def _max_open_records(self) -> int:
        """How many records of a batch transform may run at once."""
