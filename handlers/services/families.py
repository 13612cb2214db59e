"""Choose the service for a checkpoint: by what it is for and, if it generates text, by its family."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, cast

from handlers.services.base import BaseService, ModelService
from handlers.services.discovery import find_family, generates_text
from handlers.services.embedding import EmbeddingService
from handlers.services.generation import TextGenerationService
from handlers.services.router import Router
from utilities.errors import LoadError
from utilities.settings import Settings


def service_for(properties: Mapping[str, Any]) -> BaseService:
    """Return a new service for all the models that the properties name. It is not initialized yet."""
    return with_other_models(model_service_for(properties), properties)


def with_other_models(main: ModelService, properties: Mapping[str, Any]) -> BaseService:
    """Return a service that is not initialized yet, or a router with it as the main model if there are others."""
    return Router(main, model_service_for) if Settings.from_properties(properties).models else main


def model_service_for(properties: Mapping[str, Any]) -> TextGenerationService | EmbeddingService:
    """Return a new service for the main model alone."""
    settings = Settings.from_properties(properties)
    return cast(TextGenerationService, find_family(settings)()) if generates_text(settings) else EmbeddingService()


def generation_service_for(properties: Mapping[str, Any]) -> TextGenerationService:
    """Do as `model_service_for` does, for a caller that can only generate text."""
    service = model_service_for(properties)
    if isinstance(service, EmbeddingService):
        raise LoadError(
            f"{Settings.from_properties(properties).model_name} embeds, reranks or classifies texts, and does not "
            "generate them. Run djl-llm serve with it, or set option.task=text-generation if it can do both"
        )
    return service
