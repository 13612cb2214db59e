"""The service that every model family subclasses."""

from __future__ import annotations

import json
import logging
import time
import weakref
from abc import abstractmethod
from collections.abc import Callable, Generator, Mapping
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from queue import SimpleQueue
from typing import TYPE_CHECKING, Any, ClassVar

from handlers.services.base import BaseService, cancel_nothing
from handlers.services.drafting import load_draft
from utilities.checkpoint.checksums import verify_files
from utilities.checkpoint.files import ADAPTER_FILES, small_files, weight_files
from utilities.checkpoint.reader import Checkpoint
from utilities.checkpoint.tokenizer import load_tokenizer
from utilities.distributed.launcher import rank_to_join
from utilities.distributed.tensor_parallel import load_across_ranks, resolve_degree
from utilities.engine.draft_model import DraftModel
from utilities.engine.engine import Engine
from utilities.engine.thread import EngineThread
from utilities.errors import CannotSplitError, LoadError, RequestError, UnsupportedError, one_line
from utilities.formats.base import Body, Format, Query, named_model
from utilities.formats.callers import identify_caller
from utilities.formats.outputs import OutputCollector, OutputGroups, Update
from utilities.formats.registry import ROUTE_RENDERERS, detect_format
from utilities.formats.request import ModelInfo, ParsedRequest
from utilities.formats.sampling_defaults import read_sampling_defaults
from utilities.formatters.hooks import Formatters
from utilities.input_processing import Records, read_body
from utilities.kernels.batch import PAGE_TOKENS
from utilities.loading.model_source import checkpoint_folder
from utilities.loading.runners import LoadedModel, load_decoder, load_with_transformers, open_weights
from utilities.lora.own_template import has_other_template
from utilities.lora.registry import Adapters, LoadedAdapter
from utilities.model.loading import weight_type
from utilities.model.recipes import apply_recipe
from utilities.model.spec import DecoderSpec
from utilities.model.weights import match_checkpoint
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
from utilities.text.chat.prompts import ChatPrompts
from utilities.text.chat.templates import PLAIN, ChatFormat, ChatTemplate, configured_template
from utilities.text.tokenizer import Vocabulary
from utilities.types import ADAPTER_HEADER, Cancel, RawRequest, Route, Send

if TYPE_CHECKING:
    from utilities.fallback.model import TransformersModel
    from utilities.kernels.interface import Backend

logger = logging.getLogger(__name__)

Parse = Callable[[Format, Body], ParsedRequest]


class TextGenerationService(BaseService):
    """Loads a checkpoint that generates text, and answers requests in any supported format."""

    # A family sets these.
    model_types: ClassVar[tuple[str, ...]] = ()  # the values of config.json's `model_type` that it loads, or any
    end_tokens: ClassVar[tuple[str, ...]] = ()  # also end generation, where the tokenizer has them
    chat_format: ClassVar[ChatFormat] = PLAIN  # for a checkpoint with no template of its own

    # `initialize` sets these.
    spec: DecoderSpec | None = None  # stays None if transformers runs the model
    backend: Backend | TransformersModel
    vocabulary: Vocabulary
    adapters: Adapters
    model_info: ModelInfo
    engine: Engine
    engine_thread: EngineThread
    _decoder_start: tuple[int, ...]

    @abstractmethod
    def decoder_spec(self, checkpoint: Checkpoint) -> DecoderSpec:
        """Translate the checkpoint's config, raising `unsupported` for whatever the decoder does not implement."""

    def initialize(self, properties: Mapping[str, Any]) -> None:
        started = time.monotonic()
        self.settings = Settings.from_properties(properties)
        report_unused_options(properties)
        if unused := sorted(EMBEDDING_OPTIONS & self.settings.model_fields_set):
            logger.warning("These options have no effect on a model that generates text: %s", ", ".join(unused))
        self.formatters = Formatters.load(self.settings)
        checkpoint = Checkpoint(checkpoint_folder(self.settings), with_weights=self.settings.load_format != "dummy")
        tokenizer = load_tokenizer(checkpoint)  # before the weights, which take longer to fail
        chat_template = ChatTemplate(tokenizer, self.chat_format, configured_template(self.settings, tokenizer))

        draft_model = load_draft(self.settings, tokenizer)  # first, since the model's KV cache takes what is left
        loaded = self._load(checkpoint)
        cleanup = ExitStack()
        cleanup.callback(loaded.close)
        self.close = weakref.finalize(self, cleanup.close)
        self.backend = loaded.backend
        self.failure = loaded.failure
        self._decoder_start = loaded.decoder_start

        self.vocabulary = Vocabulary(checkpoint, tokenizer, loaded.vocab_size, self.end_tokens)
        load_adapter = partial(_load_adapter, loaded.load_adapter, self.settings, tokenizer, chat_template)
        self.adapters = Adapters(load_adapter, self.settings.model_names)
        self._register_adapters(checkpoint)
        sampling_defaults = read_sampling_defaults(checkpoint.folder, self.settings)
        chat_prompts = ChatPrompts(chat_template, self.vocabulary.backend, self.settings)
        self.model_info = ModelInfo(
            self.settings, self.vocabulary, chat_prompts, self.adapters, sampling_defaults, loaded.capacity.context
        )

        self._start_engine(loaded, draft_model if loaded.capacity.draft_tokens else None)
        cleanup.callback(self.engine_thread.stop)
        self.initialized = True
        logger.info(
            "%s loaded %s in %.1f s: %s, %s weights, %d tokens per request, %d in the KV cache",
            type(self).__name__,
            self.settings.model,
            time.monotonic() - started,
            self.backend.description,
            weight_type(self.spec, self.backend.dtype),
            self.engine.capacity.context,
            self.engine.capacity.pages * PAGE_TOKENS,
        )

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

    # Answering requests.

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

    # Loading the model.

    def _register_adapters(self, checkpoint: Checkpoint) -> None:
        """Register the adapters found beside the checkpoint and in the model directory, and those in the options."""
        roots = [checkpoint.folder]
        if self.settings.model_dir:
            roots.append(Path(self.settings.model_dir))
        self.adapters.register_all_in(roots)
        for name, folder in self.settings.adapters.items():
            self.adapters.register(name, self.settings.path(folder))

    def _start_engine(self, loaded: LoadedModel, draft_model: DraftModel | None) -> None:
        self.engine = Engine(
            loaded.runner, self.vocabulary, loaded.capacity, self.settings.request_timeout, draft_model
        )
        self.metrics = Metrics()
        self.metrics.watch_scheduler(self.engine.scheduler)
        self.engine_thread = EngineThread(self.engine, self.settings.max_queued_requests, self.failure)

    def transformers_is_faithful(self, checkpoint: Checkpoint) -> bool:
        """Return whether transformers' class for the family implements this whole config."""
        return True

    def choose_decoder(self, checkpoint: Checkpoint, settings: Settings) -> DecoderSpec | UnsupportedError:
        """Return the spec for our decoder, or the reason that transformers must run the model instead."""
        try:
            spec = self._checked_spec(checkpoint)
            if settings.places_layers:
                raise UnsupportedError("option.device_map, max_memory and offload_folder work only with transformers")
            return apply_recipe(spec, settings.quantize)
        except UnsupportedError as reason:
            self._check_fallback(checkpoint, settings, reason)
            return reason

    def _check_fallback(self, checkpoint: Checkpoint, settings: Settings, reason: UnsupportedError) -> None:
        """Refuse to fall back to transformers if it would run the model wrongly, or could not honour an option."""
        if checkpoint.is_gguf:
            raise LoadError(f"A GGUF model runs only on our decoder, but {reason}") from None
        runs_its_own_code = settings.trust_remote_code and "auto_map" in checkpoint.config
        if not (runs_its_own_code or self.transformers_is_faithful(checkpoint)):
            raise LoadError(f"{reason}, and transformers cannot be trusted with this checkpoint") from None
        if settings.attention_backend not in ("auto", "torch"):
            raise LoadError(
                f"option.attention_backend={settings.attention_backend} is not available: {reason}"
            ) from None
        # Under DJL, the degree is also how a worker gets the GPUs that device_map spreads the layers over.
        if resolve_degree(settings) > 1 and (not settings.places_layers or rank_to_join(settings)):
            raise CannotSplitError(
                f"tensor_parallel_degree needs our decoder, but {reason}. Set option.device_map=auto instead"
            ) from None

    def _load(self, checkpoint: Checkpoint) -> LoadedModel:
        """Load the weights into our decoder, on one rank or several, or else into transformers' model."""
        if self.settings.load_format == "dummy":
            logger.warning("The weights are random, so the text means nothing.")
        if self.settings.load_format == "safetensors" and weight_files(checkpoint.folder)[0].suffix != ".safetensors":
            raise LoadError(f"option.load_format asks for safetensors, and {checkpoint.folder} has none. Remove it")
        if checkpoint.config.get("is_causal") is False:
            raise LoadError("config.json sets is_causal to false, and a bidirectional model cannot generate text")
        choice = self.choose_decoder(checkpoint, self.settings)
        checkpoint.report_unserved_parts()
        if isinstance(choice, UnsupportedError):
            logger.warning("Using transformers, which is slower: %s. docs/models.md lists what is tuned.", choice)
            return load_with_transformers(self.settings, checkpoint)
        self.spec = choice
        if resolve_degree(self.settings) > 1:
            return load_across_ranks(self.settings, checkpoint, choice)
        return load_decoder(self.settings, choice, open_weights(self.settings, checkpoint, choice))

    def _checked_spec(self, checkpoint: Checkpoint) -> DecoderSpec:
        """Return the family's spec for the checkpoint. Whatever a bad config raises becomes a `LoadError`."""
        model_type = checkpoint.config.get("model_type")
        if self.model_types and model_type not in self.model_types:
            expected = " or ".join(self.model_types)
            raise LoadError(f"{type(self).__name__} loads model_type {expected}, but config.json has {model_type!r}")
        try:
            return match_checkpoint(self.decoder_spec(checkpoint), checkpoint)
        except LoadError:
            raise
        except Exception as error:  # a missing key, a wrong type, or transformers' own validation
            raise LoadError(
                f"config.json is not a valid {model_type} config: {type(error).__name__} {one_line(error)}"
            ) from error


def _load_adapter(
    load_weights: Callable[[Path], LoadedAdapter],
    settings: Settings,
    tokenizer: Any,
    template: ChatTemplate,
    folder: Path,
) -> LoadedAdapter:
    if settings.verify_checksums:
        verify_files(small_files(folder, patterns=ADAPTER_FILES))
    # option.chat_template is the operator's choice for the adapters too.
    differs = not settings.chat_template and has_other_template(folder, tokenizer, template.source(with_tools=False))
    adapter = load_weights(folder)
    return replace(adapter, formatters=Formatters.load_for_adapter(folder, settings), has_other_template=differs)
