"""The service that every model family subclasses."""

from __future__ import annotations

import json
import logging
import weakref
from collections.abc import Callable, Generator, Mapping
from contextlib import ExitStack, suppress
from functools import cached_property, partial
from queue import SimpleQueue
from typing import TYPE_CHECKING, Any

from handlers.services.base import BaseService, cancel_nothing
from handlers.services.contract import Family
from handlers.services.loading import load_text_model
from utilities.engine.engine import Engine
from utilities.engine.thread import EngineThread
from utilities.errors import RequestError
from utilities.formats.base import Body, Format, Query, named_model
from utilities.formats.callers import identify_caller
from utilities.formats.outputs import OutputCollector, OutputGroups, Update
from utilities.formats.registry import ROUTE_RENDERERS, detect_format
from utilities.formats.request import ModelInfo, ParsedRequest
from utilities.formatters.hooks import Formatters
from utilities.input_processing import Records, read_body
from utilities.lora.registry import Adapters
from utilities.model.spec import DecoderSpec
from utilities.monitoring.metrics import Metrics
from utilities.monitoring.request_log import RequestRecord
from utilities.output_formatting import (
    Encoder,
    Message,
    ResponseStream,
    UpdateEncoder,
    refuse,
    whole_reply,
)
from utilities.serving.lmi_compat import choose_encoder, formatters_for, take_adapter
from utilities.serving.request_building import build_requests
from utilities.serving.request_limits import Cost, check_body
from utilities.settings import EMBEDDING_OPTIONS, Settings, report_unused_options
from utilities.text.tokenizer import Vocabulary
from utilities.types import ADAPTER_HEADER, Cancel, RawRequest, Route, Send

if TYPE_CHECKING:
    from utilities.fallback.model import TransformersModel
    from utilities.kernels.interface import Backend

logger = logging.getLogger(__name__)

Parse = Callable[[Format, Body], ParsedRequest]


class TextGenerationService(Family, BaseService):
    """Loads a checkpoint that generates text, and answers requests in any supported format."""

    # `initialize` sets these.
    spec: DecoderSpec | None = None  # stays None if transformers runs the model
    backend: Backend | TransformersModel
    vocabulary: Vocabulary
    adapters: Adapters
    model_info: ModelInfo
    engine: Engine
    engine_thread: EngineThread
    _decoder_start: tuple[int, ...]

    def initialize(self, properties: Mapping[str, Any]) -> None:
        self.settings = Settings.from_properties(properties)
        report_unused_options(properties)
        if unused := sorted(EMBEDDING_OPTIONS & self.settings.model_fields_set):
            logger.warning("These options have no effect on a model that generates text: %s", ", ".join(unused))
        self.formatters = Formatters.load(self.settings)

        cleanup = ExitStack()
        self.close = weakref.finalize(self, cleanup.close)
        self.spec, loaded, self.model_info, self.engine = load_text_model(self, self.settings, cleanup)
        self.backend, self.failure, self._decoder_start = loaded.backend, loaded.failure, loaded.decoder_start
        self.vocabulary, self.adapters = self.model_info.vocabulary, self.model_info.adapters

        self.metrics = Metrics()
        self.metrics.watch_scheduler(self.engine.scheduler)
        self.engine_thread = EngineThread(self.engine, self.settings.max_queued_requests, self.failure)
        cleanup.callback(self.engine_thread.stop)
        self.initialized = True

    @cached_property
    def tokenizer(self) -> Any:
        """The checkpoint's transformers tokenizer. It is a copy, so nothing done to it changes how we tokenize."""
        return self.vocabulary.copy_tokenizer()

    @property
    def context_length(self) -> int:
        return self.model_info.context_length

    @property
    def adapter_details(self) -> Mapping[str, Mapping[str, Any]]:
        updates = self.adapters.updates
        return {name: {"update": updates[name]} if name in updates else {} for name in self.adapters.names}

    def warm_up(self) -> None:
        with suppress(RequestError):  # then a request that needs the index is told why there is none
            self.vocabulary.grammars.index  # noqa: B018

    def fail_all(self, error: RequestError) -> None:
        self.engine_thread.fail_all(error)

    def _submit(self, raw_request: RawRequest, send: Send, record: RequestRecord) -> Cancel:
        route, headers = raw_request.route, raw_request.headers
        body = read_body(raw_request)

        def parse(wire_format: Format, body: Body) -> ParsedRequest:
            return wire_format.parse(body, self.model_info, route)

        if isinstance(body, Records):
            return self.submit_records(body, send, parse, headers)
        return self.submit_body(body, send, parse, route, record, headers)

    def submit_records(self, records: Records, send: Send, parse: Parse, headers: Mapping[str, str]) -> Cancel:
        """Do as `submit_body` does for each record of a batch transform, and send their replies as JSON Lines."""

        def parse_whole(wire_format: Format, body: Body) -> ParsedRequest:
            return parse(wire_format, body).without_streaming()

        submit = partial(self.submit_body, parse=parse_whole, headers=headers)
        return self._submit_each(records, submit, send, max_open=self.engine.capacity.sequences)

    def submit_body(
        self,
        body: Body,
        send: Send,
        parse: Parse,
        route: Route = "invocations",
        record: RequestRecord | None = None,
        headers: Mapping[str, str] | None = None,
    ) -> Cancel:
        """Do as `submit` does, for a body that is already decoded. With `parse`, a host applies its own defaults."""
        record = record or RequestRecord(self.metrics, {})
        renderer = ROUTE_RENDERERS[route]
        adapter = (headers or {}).get(ADAPTER_HEADER)
        try:
            caller = identify_caller(body, headers)  # before an input formatter can drop the keys
            if self.settings.lmi_compat and not adapter:
                body, adapter = take_adapter(body)
            formatters = formatters_for([adapter] if adapter else [], self.formatters, self.model_info)
            if formatters.for_input:  # otherwise the tokenizer need never be copied
                body = formatters.format_input(body, self.tokenizer)
            wire_format = detect_format(body, route, self.settings)
            renderer = wire_format.renderer
            self.engine_thread.check_room(1)  # parsing can be slow, so a full server refuses first
            check_body(body, self.limits)
            if isinstance(wire_format, Query):
                self.adapters.for_model(named_model(body))
                send(whole_reply(wire_format.answer(body, self.model_info), record))
                return cancel_nothing
            parsed = parse(wire_format, body).with_adapter(adapter).with_caller(caller)
            encoder = choose_encoder(wire_format, parsed, self.formatters, self.model_info, record.id)
            return self._start_request(parsed, encoder, send, record, Cost(parsed, self.limits))
        except Exception as error:
            send(refuse(error, renderer, record))
            return cancel_nothing

    def stream_updates(self, parsed: ParsedRequest) -> Generator[Update, None, None]:
        """Yield a request's typed results: one per token if it streams, or else only the last.

        This is the entry for callers in this process. It applies no formatters and no limits on the request's cost, and
        raises `RequestError` if the request fails. Closing the iterator cancels the request.
        """
        queue: SimpleQueue[Update | RequestError] = SimpleQueue()
        cancel = self._start_request(parsed, UpdateEncoder(parsed.streams), queue.put, RequestRecord(self.metrics, {}))
        try:
            while True:
                message = queue.get()
                if isinstance(message, RequestError):
                    raise message
                yield message
                if message.final_outputs is not None:
                    return
        finally:
            cancel()

    def wait_for_outputs(self, parsed: ParsedRequest) -> OutputGroups:
        """Run a request to its end as `stream_updates` does, and return its outputs, grouped by prompt."""
        *_, last = self.stream_updates(parsed)
        assert last.final_outputs is not None
        return last.final_outputs

    def _start_request(
        self,
        parsed: ParsedRequest,
        encoder: Encoder[Message],
        send: Callable[[Message], None],
        record: RequestRecord,
        cost: Cost | None = None,
    ) -> Cancel:
        """Tokenize a request and queue it for the engine, or raise the `RequestError` that refuses it."""
        self.engine_thread.check_room(parsed.sequence_count)
        context_length = self.engine.capacity.context
        requests = build_requests(
            parsed, self.model_info, context_length, self._decoder_start, cost, record.arrival_time
        )
        record.share_of_limits = cost.share if cost else 0.0
        if self.settings.log_prompts:
            logger.info("prompts id=%s %s", record.id, json.dumps([prompt.text for prompt in parsed.prompts]))
        cancel_sequences = partial(self.engine_thread.cancel, requests)
        response = ResponseStream(OutputCollector(parsed, requests), encoder, send, cancel_sequences, record)
        self.engine_thread.submit(requests, response.on_event)
        return response.cancel
