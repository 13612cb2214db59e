"""The service that every model family subclasses."""

from __future__ import annotations

import logging
import time
import weakref
from abc import ABC, abstractmethod
from collections.abc import Mapping
from functools import partial
from typing import TYPE_CHECKING, Any, ClassVar

from handlers import djl_messages
from utilities.engine.loading import load_engine
from utilities.engine.thread import EngineThread
from utilities.errors import LoadError, as_request_error
from utilities.exchange import Call, Cancel, Send
from utilities.input_processing import build_requests, parse_call
from utilities.kernels.interface import PAGE_TOKENS, dtype_name
from utilities.model.checkpoint import Checkpoint
from utilities.model.files import locate
from utilities.model.spec import DecoderSpec
from utilities.model.vocabulary import Vocabulary
from utilities.model.weights import StoredWeights, Weights, with_stored_head
from utilities.output_formatting import Reply, error_chunk
from utilities.settings import Settings, report_unused_options

if TYPE_CHECKING:
    from djl_python import Input, Output

logger = logging.getLogger(__name__)


class TextGenerationService(ABC):
    """Loads one checkpoint and answers calls in any supported format, from any number of threads."""

    model_types: ClassVar[tuple[str, ...]]  # the values of config.json's `model_type` that the family loads
    end_tokens: ClassVar[tuple[str, ...]] = ()  # also end generation, where the tokenizer has them
    initialized = False

    @abstractmethod
    def decoder_spec(self, checkpoint: Checkpoint) -> DecoderSpec:
        """Translate the checkpoint's config, refusing by name whatever the decoder does not implement."""

    def initialize(self, properties: Mapping[str, Any]) -> None:
        """`properties` are the keys of serving.properties, without `option.`."""
        started = time.monotonic()
        self.settings = settings = Settings.from_properties(properties)
        report_unused_options(properties)
        checkpoint = self.checkpoint(settings)
        self.spec = spec = self.checked_spec(checkpoint)
        self.vocabulary = Vocabulary(checkpoint, spec.vocab_size, self.end_tokens)
        self.engine, self.backend = load_engine(settings, spec, self.weights(checkpoint, spec), self.vocabulary)
        self.engine_thread = EngineThread(self.engine, settings.max_queued_requests)
        weakref.finalize(self, self.engine_thread.stop)
        self.initialized = True
        logger.info(
            "%s loaded %s in %.1f s: %s, %s weights, %d tokens per request, %d in the KV cache",
            type(self).__name__,
            settings.model,
            time.monotonic() - started,
            self.backend.description,
            dtype_name(self.backend.dtype),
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
        return djl_messages.answer(inputs, self.submit)

    def submit(self, call: Call, send: Send) -> Cancel:
        """Start answering. `send` gets the reply's chunks, errors included, perhaps from another thread."""
        try:
            order = parse_call(call, self.settings)
            self.engine_thread.check_size(len(order.prompts) * order.parameters.num_return_sequences)
            requests = build_requests(order, self.vocabulary, self.engine.capacity.context)
            cancel = partial(self.engine_thread.cancel, requests)
            self.engine_thread.submit(requests, Reply(order, requests, send, cancel))
        except Exception as error:
            send(error_chunk(as_request_error(error)))
            return lambda: None
        return cancel

    def checkpoint(self, settings: Settings) -> Checkpoint:
        return Checkpoint(locate(settings.model, settings.revision))

    def weights(self, checkpoint: Checkpoint, spec: DecoderSpec) -> Weights:
        return StoredWeights(checkpoint, spec)

    def checked_spec(self, checkpoint: Checkpoint) -> DecoderSpec:
        model_type = checkpoint.config.get("model_type")
        if model_type not in self.model_types:
            expected = " or ".join(self.model_types)
            raise LoadError(f"{type(self).__name__} loads model_type {expected}, but config.json has {model_type!r}")
        try:
            return with_stored_head(self.decoder_spec(checkpoint), checkpoint)
        except LoadError:
            raise
        except Exception as error:  # a missing key, a wrong type, or transformers' own validation
            reason = " ".join(str(error).split())
            raise LoadError(
                f"config.json is not a valid {model_type} config: {type(error).__name__} {reason}"
            ) from error
