"""What every service shares, whether it generates text or embeds it. Hosts need no more than this."""

from __future__ import annotations

import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

from utilities.errors import RequestError
from utilities.formats.base import Body
from utilities.formats.models import list_models
from utilities.formats.registry import ROUTE_RENDERERS, route_from_headers
from utilities.formatters.hooks import Formatters
from utilities.input_processing import Records
from utilities.monitoring.metrics import Metrics
from utilities.monitoring.request_log import RequestRecord
from utilities.output_formatting import refuse, whole_reply
from utilities.serving import djl_messages
from utilities.serving.batch_transform import RecordBatch, RunningRecord
from utilities.serving.request_limits import Limits
from utilities.settings import Settings
from utilities.system.api_key import check_api_key
from utilities.system.preparation import Deadline, Slots, preparing
from utilities.types import Cancel, RawRequest, Send

if TYPE_CHECKING:
    from djl_python import Input, Output

START_TIME = int(time.time())
LARGE_BODY_BYTES = 256 << 10
_LARGE_BODIES = Slots(4, "have a large body read")  # each takes memory, and a share of the GIL


class BaseService(ABC):
    """Loads one checkpoint and answers requests, from any number of threads."""

    # `initialize` sets these.
    initialized = False
    settings: Settings
    formatters: Formatters
    metrics: Metrics
    failure: Future[RequestError]  # done once the model can never run another step
    close: Callable[[], object]  # stops the threads and any other ranks; garbage collection and exit call it too

    @abstractmethod
    def initialize(self, properties: Mapping[str, Any]) -> None:
        """Load the model and start its threads. `properties` are the keys of serving.properties, without `option.`."""

    def inference(self, inputs: Input) -> Output:
        """Answer one request, or a dynamic batch of them, as DJL's plain mode expects."""
        if not self.initialized:
            raise RuntimeError("Call initialize(properties) before inference(inputs)")
        return djl_messages.run_blocking(inputs, self.submit)

    def submit(self, raw_request: RawRequest, send: Send) -> Cancel:
        """Start answering a request, and return the function that cancels it. This is the entry for every server.

        It never raises. `send` gets the response's chunks, errors included, usually on the delivery thread.
        """
        raw_request = replace(raw_request, route=route_from_headers(raw_request))
        record = RequestRecord(self.metrics, raw_request.headers)
        is_large = len(raw_request.body or b"") > LARGE_BODY_BYTES
        try:
            check_api_key(raw_request.headers)
            if raw_request.route == "models":
                send(whole_reply(self.list_models(), record))
                return cancel_nothing
            slot = _LARGE_BODIES.holding() if is_large else nullcontext()
            with self._preparing(record, raw_request.client_left), slot:
                return self._submit(raw_request, send, record)
        except Exception as error:
            send(refuse(error, ROUTE_RENDERERS[raw_request.route], record))
            return cancel_nothing

    def warm_up(self) -> None:  # noqa: B027
        """Build what a later request would otherwise stall the others for. A server calls it before it starts."""

    @cached_property
    def limits(self) -> Limits:
        return Limits.of(self.settings.max_request_tokens, self.context_length)

    @contextmanager
    def _preparing(self, record: RequestRecord, client_left: threading.Event) -> Iterator[None]:
        """Count the block as a request's preparation, and keep it to the request's deadline."""
        deadline = Deadline(record.arrival_time, self.settings.request_timeout, client_left)
        with self.metrics.preparing.track_inprogress(), self.metrics.preparation.time(), preparing(deadline):
            yield

    def _submit_each(self, records: Records, submit_body: Callable[..., Cancel], send: Send, max_open: int) -> Cancel:
        """Run each record of a batch transform as a request of its own, and send their replies as JSON Lines."""

        def submit_record(body: Body, send: Send, client_left: threading.Event) -> RunningRecord:
            record = RequestRecord(self.metrics, {})
            with self._preparing(record, client_left):
                cancel = submit_body(body, send, record=record)
            return RunningRecord(cancel, record.share_of_limits)

        return RecordBatch(records, submit_record, send, max_open).start()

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

    @abstractmethod
    def fail_all(self, error: RequestError) -> None:
        """Fail every open request with this error after the current step, and refuse all later ones."""

    @abstractmethod
    def _submit(self, raw_request: RawRequest, send: Send, record: RequestRecord) -> Cancel:
        """Do as `submit` does, for a request that has passed the API key. It may raise instead of sending anything."""


def cancel_nothing() -> None:
    """Cancel a request that was answered or refused at once."""
