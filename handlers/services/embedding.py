"""The service for models that embed texts, rerank them or classify them."""

from __future__ import annotations

import copy
import json
import logging
import time
import weakref
from collections.abc import Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np

from handlers.services.base import ModelService
from handlers.services.trunk import choose_trunk
from utilities.checkpoint.reader import Checkpoint
from utilities.checkpoint.tasks import choose_task
from utilities.checkpoint.tokenizer import load_tokenizer
from utilities.distributed.tensor_parallel import resolve_degree
from utilities.embedding.model import EmbeddingModel
from utilities.embedding.scores import SCORE_FUNCTIONS, ScoreFunction, Scoring, to_scores
from utilities.embedding.tokenizing import TextOptions, Tokenized
from utilities.engine.pooling import count_waiting_texts
from utilities.engine.step_thread import StepThread
from utilities.engine.thread import EngineThread
from utilities.errors import CannotSplitError, RequestError, log_failure, validated
from utilities.formats.base import Body
from utilities.formats.pooling.base import Action, PoolingBody, Results, ScoringBody, Sides
from utilities.formats.pooling.classification import VllmMessages
from utilities.formats.pooling.embeddings import EmbeddingBody, unit
from utilities.formats.pooling.registry import asks_for_generation, detect_pooling_format
from utilities.formatters.hooks import Formatters
from utilities.input_processing import Records, read_body
from utilities.loading.model_source import checkpoint_folder
from utilities.loading.unused_options import report_options_for_other_tasks, report_unused_options
from utilities.monitoring.metrics import Metrics
from utilities.monitoring.request_log import RequestRecord
from utilities.output_formatting import refuse, whole_reply
from utilities.serving.exchange import Exchange
from utilities.serving.request_limits import check_limit, check_value_count
from utilities.system.preparation import check_interrupted
from utilities.system.timeline import START
from utilities.text.chat.prompts import ChatPrompts
from utilities.text.chat.templates import PLAIN, ChatTemplate, configured_template
from utilities.text.control_tokens import ESCAPE
from utilities.text.tokenizer import Vocabulary
from utilities.types import (
    ADAPTER_HEADER,
    Cancel,
    Chunk,
    Failed,
    Pooled,
    PoolingRequest,
    RawRequest,
    RequestGroup,
    Vectors,
)

logger = logging.getLogger(__name__)

TRUNCATED_HEADER = "X-Truncated-Inputs"
RENDERING_THREADS = 32  # so that a small reply waits for no large one
# For each task: what its model is called, and what to send it.
DESCRIPTIONS = {
    "text-embedding": ("an embedding model", '"input" to /v1/embeddings'),
    "text-ranking": ("a cross-encoder", '"query" and "documents" to /v1/rerank'),
    "text-classification": ("a classifier", '"inputs" to /predict'),
}


class EmbeddingService(ModelService):
    """Loads an embedding model, a reranker or a classifier, and answers requests for its vectors or scores."""

    # `initialize` sets these.
    tokenizer: Any  # transformers' own. Nothing done to it changes how we tokenize.
    model: EmbeddingModel
    _chat_prompts: ChatPrompts | None  # of a classifier that has a chat template
    _engine_thread: EngineThread
    _renderers: ThreadPoolExecutor

    def initialize(self, properties: Mapping[str, Any]) -> None:
        started = time.monotonic()
        settings = self._configure(properties)
        if resolve_degree(settings) > 1:
            raise CannotSplitError("tensor_parallel_degree: an embedding model runs on one device")
        report_unused_options(properties)
        self.formatters = Formatters.load(settings)
        checkpoint = Checkpoint(checkpoint_folder(settings))
        START.begin("tokenizer")
        self.tokenizer = load_tokenizer(checkpoint)
        task = self.task = choose_task(checkpoint.folder, settings.task)
        report_options_for_other_tasks(settings, task)
        START.begin("config")
        self.model = EmbeddingModel(checkpoint, self.tokenizer, settings, task, choose_trunk(checkpoint, settings))
        self._chat_prompts = self._load_chat_prompts(checkpoint) if self._can("classify") else None

        self.failure = Future()
        self._renderers = ThreadPoolExecutor(RENDERING_THREADS, "rendering")
        steps = self.steps or StepThread()
        self._engine_thread = EngineThread(self.model.engine, settings.max_queued_requests, self.failure, steps)
        self.close = weakref.finalize(self, self._engine_thread.stop)
        scheduler = self.model.engine.scheduler
        self.metrics = Metrics(settings.model_name)
        self.metrics.watch_queue(partial(count_waiting_texts, scheduler), lambda: len(scheduler.running))
        self.initialized = True
        logger.info(
            "%s loaded %s in %.1f s: %s, %s, %d tokens per text",
            type(self).__name__,
            settings.model,
            time.monotonic() - started,
            self.model.description,
            f"{self.model.dimensions} {'labels' if self.model.scoring else 'dimensions'}",
            self.model.max_length,
        )

    def _load_chat_prompts(self, checkpoint: Checkpoint) -> ChatPrompts | None:
        configured = configured_template(self.settings, self.tokenizer)
        if not (configured or self.tokenizer.chat_template):
            return None
        tokenizer = copy.deepcopy(self.tokenizer)
        vocabulary = Vocabulary(checkpoint, tokenizer, len(tokenizer))
        return ChatPrompts(ChatTemplate(tokenizer, PLAIN, configured), vocabulary, self.settings)

    @property
    def context_length(self) -> int:
        return self.model.max_length

    @property
    def _max_open_records(self) -> int:
        return self.settings.max_rolling_batch_size

    def fail_all(self, error: RequestError) -> None:
        self._engine_thread.fail_all(error)

    def _decode_stage(self, raw_request: RawRequest) -> Body | Records:
        return read_body(raw_request, allows_list=True)

    def _parse_stage(self, body: Body, exchange: Exchange) -> PoolingBody:
        if ADAPTER_HEADER in exchange.headers:
            raise RequestError("adapters: a model that embeds, reranks or classifies has none")
        body = self.formatters.format_input(body, self.tokenizer)
        if asks_for_generation(body, exchange.route, exchange.client_hints, self.task):
            raise self._wrong_kind_of_model("generate text")
        request_class, values = detect_pooling_format(body, exchange.route, exchange.client_hints, self.task)
        exchange.renderer = request_class.RENDERER
        if not self._can(request_class.ACTION):
            raise self._wrong_kind_of_model(f"{request_class.ACTION} texts")
        self._engine_thread.check_room(1)
        size = check_value_count(values)
        if request_class is VllmMessages:  # a template reads all of a conversation
            check_limit(size.characters, self.limits.body_characters, "characters")
        return validated(request_class, values)

    def _prepare_stage(self, parsed: PoolingBody, exchange: Exchange) -> list[Tokenized]:
        exchange.record.describe(parsed)
        if isinstance(parsed, EmbeddingBody) and (parsed.dimensions or 0) > self.model.dimensions:
            raise RequestError(
                f"dimensions: should be at most the model's {self.model.dimensions}, got {parsed.dimensions}"
            )
        numbers = parsed.count_numbers(self.model.dimensions)
        check_limit(numbers, self.limits.vector_numbers, "numbers in a reply that is not base64")
        check_limit(parsed.repeated_characters, self.limits.repeated_characters, "characters for its reply to repeat")
        sequences = [(self._write_conversation(parsed),)] if isinstance(parsed, VllmMessages) else parsed.sequences
        texts = self._tokenize(parsed, sequences)
        tokens = sum(len(text.token_ids) for text in texts)
        exchange.record.share_of_limits = max(tokens / self.limits.tokens, numbers / self.limits.vector_numbers)
        if self.settings.log_prompts:
            prompts = [sides[-1].replace(ESCAPE, "") for sides in sequences]
            logger.info("prompts id=%s %s", exchange.record.id, json.dumps(prompts))
        return texts

    def _run_stage(self, parsed: PoolingBody, prepared: list[Tokenized], exchange: Exchange) -> Cancel:
        record = exchange.record

        def deliver(event: Pooled | Failed) -> None:
            result = event.error if isinstance(event, Failed) else event.vectors
            try:
                exchange.send(self._render(parsed, prepared, record, result))
            except Exception as error:
                log_failure("A reply could not be delivered", error)

        def listen(event: Pooled | Failed, _step_time: float) -> None:
            with suppress(RuntimeError):  # Python is exiting
                self._renderers.submit(deliver, event)

        request = PoolingRequest(texts=self.model.texts_of(prepared), group=RequestGroup(record.arrival_time))
        record.mark_queued([request])
        self._engine_thread.submit([request], listen)
        return partial(self._cancel, request, record)

    def _can(self, action: Action) -> bool:
        scoring = self.model.scoring
        if scoring is None:
            return action == "embed"
        return {"embed": False, "rerank": len(scoring.labels) == 1, "classify": not scoring.answer_ids}[action]

    def _wrong_kind_of_model(self, action: str) -> RequestError:
        kind, remedy = DESCRIPTIONS[self.task]
        return RequestError(
            f"{self.settings.model_name} is {kind}, so it cannot {action}. Send {remedy} or /invocations"
        )

    def _write_conversation(self, request: VllmMessages) -> str:
        if self._chat_prompts is None:
            raise RequestError('messages: the model has no chat template. Send "input", or set option.chat_template')
        return self._chat_prompts.write(request.conversation)

    def _tokenize(self, request: PoolingBody, sequences: Sequence[Sides]) -> list[Tokenized]:
        options = self._text_options(request, max(map(len, sequences)))
        may_truncate = request.truncate or request.token_limit is not None
        texts = []
        token_count = 0
        for index, text in enumerate(self.model.inputs.tokenize(sequences, options)):
            check_interrupted()
            texts.append(text)
            token_count += len(text.token_ids)
            check_limit(token_count, self.limits.tokens, "tokens")
            if not text.token_ids:
                raise RequestError(f"{request.name_sequence(index)}: should have at least 1 token")
            if text.is_truncated and not may_truncate:
                raise RequestError(
                    f"{request.name_sequence(index)}: has more tokens than the limit of {options.max_length}. "
                    f"To have it cut, {request.HOW_TO_TRUNCATE}"
                )
        return texts

    def _text_options(self, request: PoolingBody, most_sides: int) -> TextOptions:
        model, limit, direction = self.model, request.token_limit, request.truncation_direction
        max_length = model.max_length if limit is None or limit < 0 else min(limit, model.max_length)
        if max_length < (fewest := model.inputs.fewest_tokens(most_sides)):
            raise RequestError(f"{request.LIMIT_FIELD}: should be at least {fewest}, got {limit}")
        cuts_left = direction.lower() == "left" if direction else model.inputs.cuts_left
        return TextOptions(max_length, self._choose_prompt(request), cuts_left, request.adds_special_tokens)

    def _choose_prompt(self, request: PoolingBody) -> str:
        prompts = self.model.config.prompts
        if request.prompt is not None:
            return request.prompt
        if request.prompt_name is None:
            is_wanted = not request.HAS_LMI_DEFAULTS and request.ACTION != "classify"
            return prompts.get(self.model.config.default_prompt_name or "", "") if is_wanted else ""
        if request.prompt_name not in prompts:
            known = ", ".join(prompts) or "it has none"
            raise RequestError(f"prompt_name: should be one of the model's ({known}), got {request.prompt_name!r}")
        return prompts[request.prompt_name]

    def _render(
        self,
        request: PoolingBody,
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
            labels = self.model.scoring.labels if self.model.scoring else []
            results = Results(self._finish(result, request), labels, tokens, self.settings.model_name, record.id)
            body = request.render(results)
            chunk = whole_reply(self.formatters.format_output(body), record, request.ignored_keys)
        except Exception as error:
            return refuse(error, request.RENDERER, record)
        truncated = sum(text.is_truncated for text in texts)
        return Chunk(chunk.data, headers={**chunk.headers, TRUNCATED_HEADER: str(truncated)}) if truncated else chunk

    def _finish(self, outputs: Vectors, request: PoolingBody) -> Vectors:
        """Turn the model's outputs into the numbers that the request asks for."""
        if isinstance(request, EmbeddingBody):
            return self._shape_vectors(outputs, request)
        assert isinstance(request, ScoringBody)
        assert self.model.scoring
        return to_scores(outputs, self._choose_score_function(request, self.model.scoring))

    def _choose_score_function(self, request: ScoringBody, scoring: Scoring) -> ScoreFunction:
        if request.score_function:
            return SCORE_FUNCTIONS[request.score_function]
        if request.ACTION == "classify" and (self.settings.sigmoid is None or request.raw_scores is False):
            return scoring.to_classify
        sigmoid = _decide(True if request.raw_scores is False else None, self.settings.sigmoid, request)
        return scoring.to_rerank if sigmoid is None else SCORE_FUNCTIONS["sigmoid" if sigmoid else "none"]

    def _shape_vectors(self, vectors: Vectors, request: EmbeddingBody) -> Vectors:
        """Keep the first dimensions, and normalize. As at OpenAI, a unit vector that a request shortens stays one."""
        dimensions = request.dimensions or (None if request.HAS_LMI_DEFAULTS else self.model.config.dimensions)
        normalize = _decide(request.normalize, self.settings.normalize, request)
        if normalize is None and self.model.normalizes:
            return unit(vectors[:, :dimensions]) if request.dimensions else unit(vectors)[:, :dimensions]
        return unit(vectors[:, :dimensions]) if normalize else vectors[:, :dimensions]

    def _cancel(self, request: PoolingRequest, record: RequestRecord) -> None:
        self._engine_thread.cancel([request])
        record.finish_as_cancelled()


def _decide(asked: bool | None, configured: bool | None, request: PoolingBody) -> bool | None:
    """Return whether to normalize, or to apply a sigmoid: as the request, the option or the format says, in that order.

    None leaves it to the checkpoint.
    """
    if asked is not None:
        return asked
    if configured is not None:
        return configured
    return True if request.HAS_LMI_DEFAULTS else None
