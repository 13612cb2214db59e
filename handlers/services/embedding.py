"""The service for models that embed texts or rerank them."""

from __future__ import annotations

import json
import logging
import time
import weakref
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from handlers.services.base import BaseService
from utilities.checkpoint.reader import Checkpoint
from utilities.checkpoint.sentence_transformers import detect_task
from utilities.checkpoint.tokenizer import load_tokenizer
from utilities.distributed.tensor_parallel import resolve_degree
from utilities.embedding.batcher import Batcher, Job, Vectors
from utilities.embedding.model import EmbeddingModel
from utilities.embedding.tokenizing import Tokenized
from utilities.errors import CannotSplitError, RequestError, validated
from utilities.fallback.dtype import loaded_bytes
from utilities.formats.base import Body
from utilities.formats.embeddings import (
    EmbeddingRequest,
    OpenAiEmbeddings,
    Results,
    asks_for_generation,
    detect_embedding_format,
)
from utilities.formatters.hooks import Formatters
from utilities.input_processing import Records, read_body
from utilities.loading.backend_selection import select_device
from utilities.loading.model_source import checkpoint_folder
from utilities.loading.runners import check_weights_fit
from utilities.monitoring.metrics import Metrics
from utilities.monitoring.request_log import RequestRecord
from utilities.output_formatting import refuse, whole_reply
from utilities.serving.exchange import Exchange
from utilities.serving.request_limits import check_limit, check_value_count
from utilities.settings import Settings, report_unused_options
from utilities.system.preparation import check_interrupted
from utilities.system.timeline import START
from utilities.types import ADAPTER_HEADER, Cancel, Chunk, RawRequest

logger = logging.getLogger(__name__)

TRUNCATED_HEADER = "X-Truncated-Inputs"
BATCH_TOKENS = {"cpu": 1024, "cuda": 16384}
# The options that apply here. Any other that is set is reported.
OPTIONS = frozenset(
    """
    checkpoint device_id dtype formatters log_prompts max_model_len max_queued_requests max_request_tokens
    max_rolling_batch_prefill_tokens max_rolling_batch_size metrics_interval model_dir model_id num_threads
    request_timeout reranking revision served_model_name shutdown_timeout task tensor_parallel_degree trust_remote_code
    use_passive_workers verify_checksums
    """.split()
)
VECTOR_OPTIONS = frozenset({"normalize", "pooling"})
SCORE_OPTIONS = frozenset({"sigmoid"})


class EmbeddingService(BaseService):
    """Loads a sentence-transformers model or a cross-encoder, and answers requests for its vectors or scores."""

    # `initialize` sets these.
    tokenizer: Any  # transformers' own. Nothing done to it changes how we tokenize.
    model: EmbeddingModel
    _batcher: Batcher

    def initialize(self, properties: Mapping[str, Any]) -> None:
        started = time.monotonic()
        settings = self.settings = Settings.from_properties(properties)
        if resolve_degree(settings) > 1:
            raise CannotSplitError("tensor_parallel_degree: an embedding model runs on one device")
        report_unused_options(properties)
        self.formatters = Formatters.load(settings)
        checkpoint = Checkpoint(checkpoint_folder(settings))
        START.begin("tokenizer")
        self.tokenizer = load_tokenizer(checkpoint)
        size = loaded_bytes(checkpoint, settings.dtype)
        check_weights_fit(size, select_device(settings), f"They take at least {size / 1e9:.1f} GB")
        is_cross_encoder = "text-ranking" in (settings.task, detect_task(checkpoint.folder))  # LMI calls both embedding
        changed = settings.model_dump(exclude_defaults=True).keys() & settings.model_fields_set
        if unused := sorted(changed - OPTIONS - (SCORE_OPTIONS if is_cross_encoder else VECTOR_OPTIONS)):
            action = "reranks" if is_cross_encoder else "embeds"
            logger.warning("These options have no effect on a model that %s: %s", action, ", ".join(unused))
        START.begin("transformers' model")
        self.model = EmbeddingModel(checkpoint, self.tokenizer, settings, is_cross_encoder)

        batcher = self._batcher = Batcher(
            self.model,
            batch_tokens=settings.max_rolling_batch_prefill_tokens or BATCH_TOKENS[self.model.device.type],
            max_jobs=settings.max_rolling_batch_size + settings.max_queued_requests,
            timeout=settings.request_timeout,
        )
        self.close = weakref.finalize(self, batcher.stop)
        self.failure = batcher.failure
        self.metrics = Metrics()
        self.metrics.watch_queue(lambda: batcher.waiting_texts, lambda: batcher.running_texts)
        self.initialized = True
        logger.info(
            "%s loaded %s in %.1f s: %s, %s, %d tokens per text",
            type(self).__name__,
            settings.model,
            time.monotonic() - started,
            self.model.description,
            "a cross-encoder" if is_cross_encoder else f"{self.model.dimensions} dimensions",
            self.model.max_length,
        )

    @property
    def context_length(self) -> int:
        return self.model.max_length

    @property
    def _max_open_records(self) -> int:
        return self.settings.max_rolling_batch_size

    def fail_all(self, error: RequestError) -> None:
        self._batcher.fail_all(error)

    def _decode_stage(self, raw_request: RawRequest) -> Body | Records:
        if ADAPTER_HEADER in raw_request.headers:
            raise RequestError("adapters: an embedding model has none")
        return read_body(raw_request, allows_list=True)

    def _parse_stage(self, body: Body, exchange: Exchange) -> EmbeddingRequest:
        body = self.formatters.format_input(body, self.tokenizer)
        headers = {} if exchange.is_in_batch else exchange.headers  # a record has only its own shape to go by
        if asks_for_generation(body, exchange.route, headers):
            raise self._wrong_kind_of_model("generate text")
        request_class, values = detect_embedding_format(body, exchange.route)
        exchange.renderer = request_class.RENDERER
        self._batcher.check_room()
        check_value_count(values)
        return validated(request_class, values)

    def _prepare_stage(self, parsed: EmbeddingRequest, exchange: Exchange) -> list[Tokenized]:
        texts = self._tokenize(parsed)
        exchange.record.share_of_limits = self._share_of_limits(parsed, texts)
        if self.settings.log_prompts:
            logger.info("prompts id=%s %s", exchange.record.id, json.dumps(parsed.texts))
        return texts

    def _run_stage(self, parsed: EmbeddingRequest, prepared: list[Tokenized], exchange: Exchange) -> Cancel:
        send, record = exchange.send, exchange.record
        job = Job(prepared, lambda result: send(self._render(parsed, prepared, record, result)), record.arrival_time)
        self._batcher.submit(job)
        return partial(self._cancel, job, record)

    def _tokenize(self, request: EmbeddingRequest) -> list[Tokenized]:
        """Check a request against the model, and tokenize its texts."""
        model = self.model
        if (request.queries is not None) != model.is_cross_encoder:
            raise self._wrong_kind_of_model("embed texts" if model.is_cross_encoder else "rerank")
        if request.dimensions and request.dimensions > model.dimensions and not model.is_cross_encoder:
            raise RequestError(
                f"dimensions: should be at most the model's {model.dimensions}, got {request.dimensions}"
            )
        prompt = self._choose_prompt(request)
        check_limit(self._count_numbers(request), self.limits.vector_numbers, "numbers in a reply that is not base64")
        check_limit(request.repeated_characters, self.limits.repeated_characters, "characters for its reply to repeat")
        texts = []
        token_count = 0
        direction = request.truncation_direction
        cuts_left = direction.lower() == "left" if direction else model.inputs.cuts_left
        for index, text in enumerate(model.inputs.tokenize(request.texts, request.queries, prompt, cuts_left)):
            check_interrupted()
            texts.append(text)
            token_count += len(text.token_ids)
            check_limit(token_count, self.limits.tokens, "tokens")
            if not text.token_ids:
                raise RequestError(f"{request.FIELD}[{index}]: should have at least 1 token")
            if text.is_truncated and not request.truncate:
                raise RequestError(f"{request.FIELD}[{index}]: has more tokens than the limit of {model.max_length}")
        return texts

    def _choose_prompt(self, request: EmbeddingRequest) -> str:
        prompts = self.model.config.prompts
        if request.prompt_name is None:
            return "" if request.HAS_LMI_DEFAULTS else prompts.get(self.model.config.default_prompt_name or "", "")
        if request.prompt_name not in prompts:
            known = ", ".join(prompts) or "it has none"
            raise RequestError(f"prompt_name: should be one of the model's ({known}), got {request.prompt_name!r}")
        return prompts[request.prompt_name]

    def _count_numbers(self, request: EmbeddingRequest) -> int:
        """Return how many numbers the reply would write out."""
        if self.model.is_cross_encoder or (
            isinstance(request, OpenAiEmbeddings) and request.encoding_format == "base64"
        ):
            return 0
        return len(request.texts) * (request.dimensions or self.model.dimensions)

    def _share_of_limits(self, request: EmbeddingRequest, texts: Sequence[Tokenized]) -> float:
        tokens = sum(len(text.token_ids) for text in texts)
        return max(tokens / self.limits.tokens, self._count_numbers(request) / self.limits.vector_numbers)

    def _wrong_kind_of_model(self, action: str) -> RequestError:
        if self.model.is_cross_encoder:
            kind, remedy = "a cross-encoder", '"query" and "documents" to /v1/rerank'
        else:
            kind, remedy = "an embedding model", '"input" to /v1/embeddings'
        return RequestError(
            f"{self.settings.model_name} is {kind}, so it cannot {action}. Send {remedy} or /invocations"
        )

    def _render(
        self,
        request: EmbeddingRequest,
        texts: Sequence[Tokenized],
        record: RequestRecord,
        result: Vectors | RequestError,
    ) -> Chunk:
        if isinstance(result, RequestError):
            return refuse(result, request.RENDERER, record)
        try:
            if not np.isfinite(result).all():
                raise RequestError("The model's result is not finite. If it overflowed, set option.dtype=fp32", 500)
            tokens = sum(len(text.token_ids) for text in texts)
            record.count_prompt(tokens)
            finish = self._to_scores if self.model.is_cross_encoder else self._shape_vectors
            body = request.render(Results(finish(result, request), tokens, self.settings.model_name, record.id))
            chunk = whole_reply(self.formatters.format_output(body), record, request.ignored_keys)
        except Exception as error:
            return refuse(error, request.RENDERER, record)
        truncated = sum(text.is_truncated for text in texts)
        return Chunk(chunk.data, headers={**chunk.headers, TRUNCATED_HEADER: str(truncated)}) if truncated else chunk

    def _to_scores(self, logits: Vectors, request: EmbeddingRequest) -> Vectors:
        asked = None if request.raw_scores is None else not request.raw_scores
        return self.model.scores(logits, sigmoid=_decide(asked, self.settings.sigmoid, request))

    def _shape_vectors(self, vectors: Vectors, request: EmbeddingRequest) -> Vectors:
        """Keep the first dimensions, and normalize. As at OpenAI, a unit vector that a request shortens stays one."""
        dimensions = request.dimensions or (None if request.HAS_LMI_DEFAULTS else self.model.config.dimensions)
        normalize = _decide(request.normalize, self.settings.normalize, request)
        if normalize is None and self.model.normalizes:
            return _unit(vectors[:, :dimensions]) if request.dimensions else _unit(vectors)[:, :dimensions]
        return _unit(vectors[:, :dimensions]) if normalize else vectors[:, :dimensions]

    def _cancel(self, job: Job, record: RequestRecord) -> None:
        self._batcher.cancel(job)
        record.finish_as_cancelled()


def _decide(asked: bool | None, configured: bool | None, request: EmbeddingRequest) -> bool | None:
    """Return whether to normalize, or to apply a sigmoid: as the request, the option or the format says, in that order.

    None leaves it to the checkpoint.
    """
    if asked is not None:
        return asked
    if configured is not None:
        return configured
    return True if request.HAS_LMI_DEFAULTS else None


def _unit(vectors: Vectors) -> Vectors:
    unit_vectors: Vectors = vectors / np.linalg.norm(vectors, axis=1, keepdims=True).clip(min=1e-12)
    return unit_vectors
