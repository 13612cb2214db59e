"""The service that every model family subclasses, with the stages of a request for text."""

from __future__ import annotations

import json
import logging
import weakref
from collections.abc import Callable, Generator, Mapping
from contextlib import ExitStack, suppress
from functools import cached_property, partial
from queue import SimpleQueue
from typing import TYPE_CHECKING, Any, NamedTuple

from handlers.services.base import BaseService, ModelService
from handlers.services.contract import Family
from handlers.services.loading import load_text_model
from utilities.engine.engine import Engine
from utilities.engine.step_thread import StepThread
from utilities.engine.thread import EngineThread
from utilities.errors import RequestError
from utilities.formats.base import Answer, Body, Format, Query, Renderer, named_model
from utilities.formats.callers import identify_caller
from utilities.formats.outputs import OutputCollector, OutputGroups, Update
from utilities.formats.registry import detect_format
from utilities.formats.request import ModelInfo, ParsedRequest
from utilities.formats.responses import RESPONSES
from utilities.formatters.hooks import Formatters
from utilities.loading.unused_options import report_options_for_other_tasks, report_unused_options
from utilities.lora.registry import Adapters
from utilities.model.spec import DecoderSpec
from utilities.monitoring.metrics import Metrics
from utilities.monitoring.request_log import RequestRecord
from utilities.output_formatting import Encoder, Message, ResponseStream, UpdateEncoder
from utilities.serving.dialects import dialect_for
from utilities.serving.exchange import Exchange
from utilities.serving.request_building import build_requests
from utilities.serving.request_limits import Cost, check_body
from utilities.serving.stored_responses import Continuation
from utilities.settings import Task
from utilities.text.tokenizer import Vocabulary
from utilities.types import ADAPTER_HEADER, Cancel, Request

if TYPE_CHECKING:
    from utilities.fallback.model import TransformersModel
    from utilities.kernels.interface import Backend

logger = logging.getLogger(__name__)


class Parsed(NamedTuple):
    """A request for text, and what writes its reply."""

    request: ParsedRequest
    renderer: type[Renderer]
    formatters: Formatters


class TextGenerationService(Family, ModelService):
    """Loads a checkpoint that generates text, and answers requests in any supported format."""

    task: Task = "text-generation"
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
        self._configure(properties)
        report_unused_options(properties)
        report_options_for_other_tasks(self.settings, self.task)
        self.formatters = Formatters.load(self.settings)

        cleanup = ExitStack()
        self.close = weakref.finalize(self, cleanup.close)
        self.spec, loaded, self.model_info, self.engine = load_text_model(self, self.settings, cleanup)
        self.backend, self.failure, self._decoder_start = loaded.backend, loaded.failure, loaded.decoder_start
        self.vocabulary, self.adapters = self.model_info.vocabulary, self.model_info.adapters

        self.metrics = Metrics(self.settings.model_name)
        self.metrics.watch_scheduler(self.engine.scheduler)
        self.promised_bytes = self._count_promised_bytes()
        steps = self.steps or StepThread()
        self.engine_thread = EngineThread(self.engine, self.settings.max_queued_requests, self.failure, steps)
        cleanup.callback(self.engine_thread.stop)
        self.initialized = True

    def _count_promised_bytes(self) -> int:
        """Count a vision tower, which loads at the first image, and a CPU's pages, which take RAM once written."""
        capacity = self.engine.capacity
        cache_bytes = capacity.pages * capacity.page_bytes if self.backend.device.type == "cpu" else 0
        return cache_bytes + (self.spec.images.reserved_bytes if self.spec and self.spec.images else 0)

    @cached_property
    def tokenizer(self) -> Any:
        """The checkpoint's transformers tokenizer. It is a copy, so nothing done to it changes how we tokenize."""
        return self.vocabulary.copy_tokenizer()

    @property
    def context_length(self) -> int:
        return self.model_info.context_length

    @property
    def _max_open_records(self) -> int:
        return self.engine.capacity.sequences

    @property
    def adapter_details(self) -> Mapping[str, Mapping[str, Any]]:
        updates = self.adapters.updates
        return {name: {"update": updates[name]} if name in updates else {} for name in self.adapters.names}

    def warm_up(self) -> None:
        with suppress(RequestError):  # then a request that needs the index is told why there is none
            self.vocabulary.grammars.index  # noqa: B018

    def fail_all(self, error: RequestError) -> None:
        self.engine_thread.fail_all(error)

    def _parse_stage(self, body: Body, exchange: Exchange) -> Parsed | Answer:
        dialect = dialect_for(self.settings)
        caller = identify_caller(body, exchange.headers)  # before an input formatter can drop the keys
        body, adapter = dialect.take_adapter(body, exchange.headers.get(ADAPTER_HEADER))
        formatters = dialect.formatters_for([adapter or ""], self.formatters, self.model_info)
        if formatters.for_input:  # otherwise the tokenizer need never be copied
            body = formatters.format_input(body, self.tokenizer)

        wire_format = detect_format(body, exchange.route, self.settings)
        exchange.renderer = wire_format.renderer
        self.engine_thread.check_room(1)  # parsing can be slow, so a full server refuses first
        check_body(body, self.limits)
        if isinstance(wire_format, Query):
            self.adapters.for_model(named_model(body))
            return Answer(wire_format.answer(body, self.model_info))
        if wire_format is not RESPONSES:
            return self._parse_as(wire_format, body, exchange, adapter, caller)

        assert isinstance(body, dict)
        continuation = Continuation(exchange)
        parsed = self._parse_as(
            RESPONSES, continuation.recall(body, formatters, self.limits), exchange, adapter, caller
        )
        return parsed._replace(request=continuation.finish(parsed.request, parsed.formatters))

    def _parse_as(
        self, wire_format: Format, body: Body, exchange: Exchange, adapter: str | None, caller: bytes
    ) -> Parsed:
        """Parse a body as the dialect and the host speak its format. Only then are all of its adapters known."""
        dialect = dialect_for(self.settings)
        wire_format = dialect.adapt_format(wire_format)
        if exchange.adapt_format:
            wire_format = exchange.adapt_format(wire_format)
        request = wire_format.parse(body, self.model_info, exchange.route, adapter).with_caller(caller)
        formatters = dialect.formatters_for(request.adapters, self.formatters, self.model_info)
        return Parsed(
            request.without_streaming() if exchange.is_in_batch else request, wire_format.renderer, formatters
        )

    def _prepare_stage(self, parsed: Parsed, exchange: Exchange) -> list[Request]:
        cost = Cost(parsed.request, self.limits)
        sequences = self._build_sequences(parsed.request, exchange.record, cost)
        exchange.record.share_of_limits = cost.share
        return sequences

    def _run_stage(self, parsed: Parsed, prepared: list[Request], exchange: Exchange) -> Cancel:
        renderer = parsed.renderer(parsed.request, self.model_info, exchange.record.id)
        encoder = dialect_for(self.settings).encoder(renderer, parsed.formatters)
        cancel_response = self._queue_sequences(parsed.request, prepared, encoder, exchange.send, exchange.record)

        def cancel() -> None:
            cancel_response()
            renderer.close()

        return cancel

    def stream_updates(self, parsed: ParsedRequest) -> Generator[Update, None, None]:
        """Yield a request's typed results: one per token if it streams, or else only the last.

        This is the entry for callers in this process. It applies no formatters and no limits on the request's cost, and
        raises `RequestError` if the request fails. Closing the iterator cancels the request.
        """
        queue: SimpleQueue[Update | RequestError] = SimpleQueue()
        record = RequestRecord(self.metrics, {})
        cancel = self._queue_sequences(
            parsed, self._build_sequences(parsed, record), UpdateEncoder(parsed.streams), queue.put, record
        )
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

    def _build_sequences(self, parsed: ParsedRequest, record: RequestRecord, cost: Cost | None = None) -> list[Request]:
        """Return a request's sequences for the engine, or raise the `RequestError` that refuses it."""
        record.describe(parsed)
        self.engine_thread.check_room(parsed.sequence_count)
        sequences = build_requests(
            parsed, self.model_info, self.engine.capacity.context, self._decoder_start, cost, record.arrival_time
        )
        if self.settings.log_prompts:
            logger.info("prompts id=%s %s", record.id, json.dumps([prompt.text for prompt in parsed.prompts]))
        return sequences

    def _queue_sequences(
        self,
        parsed: ParsedRequest,
        sequences: list[Request],
        encoder: Encoder[Message],
        send: Callable[[Message], None],
        record: RequestRecord,
    ) -> Cancel:
        """Queue the sequences for the engine, with the listener that renders their events."""
        cancel_sequences = partial(self.engine_thread.cancel, sequences)
        response = ResponseStream(OutputCollector(parsed, sequences), encoder, send, cancel_sequences, record)
        record.mark_queued(sequences)
        self.engine_thread.submit(sequences, response.on_event)
        return response.cancel


def text_service(service: BaseService) -> TextGenerationService | None:
    """Return the main model if it generates text, or else the only one that does."""
    generators = [each for each in service.services if isinstance(each, TextGenerationService)]
    return generators[0] if len(generators) == 1 or service.services[0] in generators else None
