"""The service that every model family subclasses."""

from __future__ import annotations

import json
import logging
import time
import weakref
from abc import ABC, abstractmethod
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

from utilities import djl_messages
from utilities.api_key import check_api_key
from utilities.checkpoint.reader import Checkpoint
from utilities.distributed.launcher import rank_to_join
from utilities.distributed.tensor_parallel import degree_of, load_across_ranks
from utilities.engine.engine import Engine
from utilities.engine.loading import Loaded, load_decoder, load_with_transformers, open_weights
from utilities.engine.thread import EngineThread
from utilities.errors import LoadError, UnsupportedError, as_request_error, one_line
from utilities.formats.base import ModelInfo, ParsedRequest
from utilities.hooks import Hooks
from utilities.input_processing import ROUTE_FORMATS, choose_format, read_body
from utilities.kernels.batch import PAGE_TOKENS
from utilities.lora.registry import Adapters
from utilities.model.loading import weight_type
from utilities.model.spec import DecoderSpec, unsupported
from utilities.model.weights import match_stored_names
from utilities.model_source import checkpoint_folder
from utilities.monitoring.metrics import Metrics
from utilities.monitoring.request_log import RequestRecord
from utilities.output_formatting import ResponseStream, error_chunk
from utilities.quantization import find_weight_format
from utilities.quantization.formats import WeightFormat
from utilities.request_building import build_requests
from utilities.settings import Settings, report_unused_options
from utilities.text.chat_templates import PLAIN, Chat, ChatFormat
from utilities.text.tokenizer import Vocabulary, load_tokenizer
from utilities.types import ADAPTER_HEADER, Cancel, RawRequest, Send

if TYPE_CHECKING:
    from djl_python import Input, Output

logger = logging.getLogger(__name__)


class TextGenerationService(ABC):
    """Loads one checkpoint and answers calls in any supported format, from any number of threads."""

    model_types: ClassVar[tuple[str, ...]] = ()  # the values of config.json's `model_type` that it loads, or any
    end_tokens: ClassVar[tuple[str, ...]] = ()  # also end generation, where the tokenizer has them
    chat_format: ClassVar[ChatFormat] = PLAIN  # for a checkpoint with no template of its own
    initialized = False
    spec: DecoderSpec | None = None  # None on transformers' own model
    weight_format: WeightFormat | None = None  # None for floating point

    @abstractmethod
    def decoder_spec(self, checkpoint: Checkpoint) -> DecoderSpec:
        """Translate the checkpoint's config, raising `unsupported` for whatever the decoder does not implement."""

    def initialize(self, properties: Mapping[str, Any]) -> None:
        """`properties` are the keys of serving.properties, without `option.`."""
        started = time.monotonic()
        self.settings = settings = Settings.from_properties(properties)
        report_unused_options(properties)
        self.formatters = Hooks.load(settings)
        checkpoint = Checkpoint(checkpoint_folder(settings), with_weights=settings.load_format != "dummy")
        tokenizer = load_tokenizer(checkpoint)  # before the weights, which take longer to fail
        loaded = self._load(checkpoint)
        closing = ExitStack()
        closing.callback(loaded.close)
        self.close = weakref.finalize(self, closing.close)  # also called at exit
        self.backend, self._decoder_start, self.failure = loaded.backend, loaded.decoder_start, loaded.failure
        self.vocabulary = Vocabulary(checkpoint, tokenizer, loaded.vocab_size, self.end_tokens)
        self.adapters = Adapters(loaded.load_adapter)
        self.adapters.register_all_in([checkpoint.folder, *([Path(settings.model_dir)] if settings.model_dir else [])])
        for name, folder in settings.adapters.items():
            self.adapters.register(name, settings.path(folder))
        self.model_info = ModelInfo(settings, self.vocabulary, Chat(tokenizer, self.chat_format), self.adapters)
        self.engine = Engine(loaded.runner, self.vocabulary, loaded.capacity, settings.request_timeout)
        self.metrics = Metrics(self.engine.scheduler)
        self.engine_thread = EngineThread(self.engine, settings.max_queued_requests)
        closing.callback(self.engine_thread.stop)
        abandon = self.engine_thread.abandon  # not through self, which could then never be collected
        self.failure.add_done_callback(lambda failure: abandon(failure.result()))
        self.initialized = True
        logger.info(
            "%s loaded %s in %.1f s: %s, %s weights, %d tokens per request, %d in the KV cache",
            type(self).__name__,
            settings.model,
            time.monotonic() - started,
            self.backend.description,
            weight_type(self.backend.dtype, self.weight_format),
            self.engine.capacity.context,
            self.engine.capacity.pages * PAGE_TOKENS,
        )

    @property
    def tokenizer(self) -> Any:
        """The checkpoint's transformers tokenizer."""
        return self.vocabulary.tokenizer

    def inference(self, inputs: Input) -> Output:
        """Answer one request, or a dynamic batch of them, as DJL's plain mode expects."""
        if not self.initialized:
            raise RuntimeError("Call initialize(properties) before inference(inputs)")
        return djl_messages.run_blocking(inputs, self.submit)

    def submit(self, call: RawRequest, send: Send) -> Cancel:
        """Start answering. `send` gets the reply's chunks, errors included, perhaps from another thread."""
        format_class, record = ROUTE_FORMATS[call.route], RequestRecord(self.metrics, call.headers)
        send = record.labelling(send)
        try:
            check_api_key(call.headers)
            body = self.formatters.format_input(read_body(call), self.tokenizer)
            format_class = choose_format(body, call.route, self.settings)
            self.engine_thread.check_room(1)
            parsed = format_class.parse(body, self.model_info, call.route)
            return self.start(parsed.with_adapter(call.headers.get(ADAPTER_HEADER)), send, record)
        except Exception as error:
            refusal = error_chunk(as_request_error(error), format_class)
            record.end(refusal.status)
            send(refusal)
            return lambda: None

    def start(self, parsed: ParsedRequest, send: Send, record: RequestRecord | None = None) -> Cancel:
        """Like `submit`, but for a body that is already parsed. It raises what it refuses."""
        record = record or RequestRecord(self.metrics, {})
        self.engine_thread.check_room(len(parsed.prompts) * parsed.parameters.sequences_per_prompt)
        requests = build_requests(parsed, self.model_info, self.engine.capacity.context, self._decoder_start)
        if self.settings.log_prompts:
            logger.info("prompts id=%s %s", record.id, json.dumps([prompt.text for prompt in parsed.prompts]))
        cancel = partial(self.engine_thread.cancel, requests)
        reply = ResponseStream(
            replace(parsed, id=record.id), requests, send, cancel, self.formatters.format_output, record
        )
        self.engine_thread.submit(requests, reply)
        return reply.abandon

    def transformers_is_faithful(self, checkpoint: Checkpoint) -> bool:
        """Whether transformers' class for the family implements this whole config."""
        return True

    def choose_decoder(self, checkpoint: Checkpoint, settings: Settings) -> DecoderSpec | UnsupportedError:
        """The spec for our decoder, or the reason that transformers must run the model instead."""
        try:
            spec = self._checked_spec(checkpoint)
            if settings.places_layers:
                raise UnsupportedError("option.device_map, max_memory and offload_folder work only there")
            return spec
        except UnsupportedError as reason:
            brings_code = settings.trust_remote_code and "auto_map" in checkpoint.config
            if not (brings_code or self.transformers_is_faithful(checkpoint)):
                raise LoadError(f"{reason}, and transformers cannot be trusted with this checkpoint") from None
            if settings.attention_backend not in ("auto", "torch"):
                raise LoadError(
                    f"option.attention_backend={settings.attention_backend} cannot be had: {reason}"
                ) from None
            # Under DJL the degree is also how a worker gets the GPUs that device_map spreads the layers over.
            if degree_of(settings) > 1 and (not settings.places_layers or rank_to_join(settings)):
                raise LoadError(
                    f"tensor_parallel_degree needs our decoder, but {reason}. Set option.device_map=auto instead"
                ) from None
            return reason

    def _load(self, checkpoint: Checkpoint) -> Loaded:
        if self.settings.load_format == "dummy":
            logger.warning("The weights are random, so the text means nothing.")
        choice = self.choose_decoder(checkpoint, self.settings)
        if isinstance(choice, UnsupportedError):
            logger.warning("Using transformers, which is slower: %s. docs/models.md lists what is tuned.", choice)
            return load_with_transformers(self.settings, checkpoint)
        self.spec = choice
        self.weight_format = find_weight_format(self.settings.quantize)
        if degree_of(self.settings) > 1:
            return load_across_ranks(self.settings, checkpoint, choice)
        return load_decoder(self.settings, choice, open_weights(self.settings, checkpoint, choice))

    def _checked_spec(self, checkpoint: Checkpoint) -> DecoderSpec:
        model_type = checkpoint.config.get("model_type")
        if self.model_types and model_type not in self.model_types:
            expected = " or ".join(self.model_types)
            raise LoadError(f"{type(self).__name__} loads model_type {expected}, but config.json has {model_type!r}")
        try:
            spec = self.decoder_spec(checkpoint)
            if (quantization := checkpoint.config.get("quantization_config")) is not None:
                raise unsupported("quantization_config", quantization.get("quant_method"))
            return match_stored_names(spec, checkpoint)
        except LoadError:
            raise
        except Exception as error:  # a missing key, a wrong type, or transformers' own validation
            raise LoadError(
                f"config.json is not a valid {model_type} config: {type(error).__name__} {one_line(error)}"
            ) from error
