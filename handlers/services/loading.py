"""Load a checkpoint that generates text: its tokenizer, its weights, its draft model, its adapters and its engine."""

from __future__ import annotations

import logging
import time
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from handlers.services.contract import Family
from handlers.services.drafting import load_draft
from handlers.services.fallback import choose_decoder
from handlers.services.vision import VISION_FAMILIES
from utilities.checkpoint.checksums import verify_files
from utilities.checkpoint.files import ADAPTER_FILES, small_files, weight_files
from utilities.checkpoint.reader import Checkpoint
from utilities.checkpoint.tokenizer import load_tokenizer
from utilities.distributed.tensor_parallel import load_across_ranks, resolve_degree
from utilities.engine.engine import Engine
from utilities.errors import LoadError, UnsupportedError
from utilities.fallback.model import TransformersModel
from utilities.formats.request import ModelInfo
from utilities.formats.sampling_defaults import read_sampling_defaults
from utilities.formatters.hooks import Formatters
from utilities.kernels.batch import PAGE_TOKENS
from utilities.loading.decoder import load_decoder, open_weights
from utilities.loading.loaded_model import LoadedModel
from utilities.loading.model_source import checkpoint_folder
from utilities.loading.transformers_model import load_with_transformers
from utilities.loading.vision import open_images, with_images
from utilities.lora.own_template import has_other_template
from utilities.lora.registry import Adapters, LoadedAdapter
from utilities.lora.sources import AdapterSources
from utilities.media.reader import open_image_reader
from utilities.model.loading import weight_type
from utilities.model.spec import DecoderSpec
from utilities.serving.dialects import dialect_for
from utilities.settings import Settings
from utilities.system.timeline import START
from utilities.text.chat.prompts import ChatPrompts
from utilities.text.chat.templates import ChatTemplate, configured_template
from utilities.text.tokenizer import Vocabulary

logger = logging.getLogger(__name__)


class TextModel(NamedTuple):
    """A model that is ready to generate."""

    spec: DecoderSpec | None  # None if transformers runs it
    loaded: LoadedModel
    info: ModelInfo
    engine: Engine


def load_text_model(family: Family, settings: Settings, cleanup: ExitStack) -> TextModel:
    """Load the checkpoint that the settings name. `cleanup` gets what must be closed, even if the load fails."""
    started = time.monotonic()
    checkpoint = Checkpoint(checkpoint_folder(settings), with_weights=settings.load_format != "dummy")
    sources = AdapterSources(checkpoint.folder, settings)
    START.begin("tokenizer")
    tokenizer = load_tokenizer(checkpoint)  # before the weights, which take longer to fail
    chat_template = ChatTemplate(tokenizer, family.chat_format, configured_template(settings, tokenizer))

    draft_model = load_draft(settings, tokenizer)  # first, since the model's KV cache takes what is left
    spec, loaded = _load_weights(family, checkpoint, settings)
    cleanup.callback(loaded.close)
    capacity, images = loaded.capacity, None
    if spec and spec.images and not isinstance(loaded.backend, TransformersModel):
        vision = VISION_FAMILIES[checkpoint.stored_config["model_type"]]
        images = open_images(spec, vision, checkpoint, settings, loaded.backend)
        cleanup.callback(images.close)

    START.begin("tokenizer")
    vocabulary = Vocabulary(checkpoint, tokenizer, loaded.vocab_size, family.end_tokens)
    START.begin("adapters")
    load_adapter = partial(_load_adapter, loaded.load_adapter, sources, settings, tokenizer, chat_template)
    adapters = Adapters(load_adapter, settings.model_names)
    for name, folder in sources.at_start.items():
        error = adapters.begin(name, folder).exception()
        if error and settings.strict_adapters and name in settings.adapters:
            raise error  # any other refusal, as of an adapter that was only found in a folder, is just logged
    START.begin("chat template")
    sampling_defaults = read_sampling_defaults(checkpoint.folder, settings)
    image_reader = open_image_reader(checkpoint, vocabulary, settings, has_tower=images is not None)
    chat_prompts = ChatPrompts(
        chat_template, vocabulary, settings, image_reader.placeholder, image_reader.chat_template
    )
    info = ModelInfo(settings, vocabulary, chat_prompts, adapters, sampling_defaults, capacity.context, image_reader)

    draft_model = (draft_model or loaded.mtp_head) if capacity.draft_tokens else None
    engine = Engine(loaded.runner, vocabulary, capacity, settings.request_timeout, draft_model, images)
    logger.info(
        "%s loaded %s in %.1f s: %s, %s weights, %d tokens per request, %d in the KV cache",
        type(family).__name__,
        settings.model,
        time.monotonic() - started,
        loaded.backend.description,
        getattr(loaded.backend, "quantize", None) or weight_type(spec, loaded.backend.dtype),
        capacity.context,
        capacity.pages * PAGE_TOKENS,
    )
    return TextModel(spec, loaded, info, engine)


def _load_weights(family: Family, checkpoint: Checkpoint, settings: Settings) -> tuple[DecoderSpec | None, LoadedModel]:
    """Load the weights into our decoder, on one rank or several, or else into transformers' model."""
    START.begin("config")
    if settings.load_format == "dummy":
        logger.warning("The weights are random, so the text means nothing.")
    if settings.load_format == "safetensors" and weight_files(checkpoint.folder)[0].suffix != ".safetensors":
        raise LoadError(f"option.load_format asks for safetensors, and {checkpoint.folder} has none. Remove it")
    if checkpoint.config.get("is_causal") is False:
        raise LoadError("config.json sets is_causal to false, and a bidirectional model cannot generate text")
    choice = choose_decoder(family, checkpoint, settings)
    if isinstance(choice, DecoderSpec) and (vision := VISION_FAMILIES.get(checkpoint.stored_config["model_type"])):
        choice = with_images(choice, vision, checkpoint, settings)
    checkpoint.report_unserved_parts(serves_images=isinstance(choice, DecoderSpec) and choice.images is not None)
    if isinstance(choice, UnsupportedError):
        logger.warning("Using transformers, which is slower: %s. docs/models.md lists what is tuned.", choice)
        return None, load_with_transformers(settings, checkpoint)
    if resolve_degree(settings) > 1:
        return choice, load_across_ranks(settings, checkpoint, choice)
    loaded = load_decoder(settings, choice, open_weights(settings, checkpoint, choice))
    return choice if loaded.mtp_head else replace(choice, mtp=None), loaded


def _load_adapter(
    load_weights: Callable[[Path], LoadedAdapter],
    sources: AdapterSources,
    settings: Settings,
    tokenizer: Any,
    template: ChatTemplate,
    folder: Path,
) -> LoadedAdapter:
    folder = sources.locate(folder)
    if settings.verify_checksums:
        verify_files(small_files(folder, patterns=ADAPTER_FILES))
    # option.chat_template is the operator's choice for the adapters too.
    differs = not settings.chat_template and has_other_template(folder, tokenizer, template.source(with_tools=False))
    adapter = load_weights(folder)
    file = folder / "model.py"
    formatters = dialect_for(settings).load_adapter_formatters(file, settings) if file.is_file() else Formatters()
    return replace(adapter, formatters=formatters, has_other_template=differs)
