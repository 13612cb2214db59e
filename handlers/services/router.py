"""Serve several models as one: load those of `option.models` beside the main one, and pick each request's."""

from __future__ import annotations

import reprlib
import weakref
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, InvalidStateError
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any

from handlers.services.base import BaseService, ModelService
from handlers.services.generation import TextGenerationService
from handlers.services.sharing import Member, load_together
from utilities.distributed.launcher import rank_to_join
from utilities.errors import RequestError, naming_model
from utilities.formats.base import Body, named_model
from utilities.formats.models import join_lists
from utilities.formats.tasks import possible_tasks
from utilities.input_processing import Records, read_body
from utilities.serving.exchange import Exchange
from utilities.settings import require_distinct_names
from utilities.types import ADAPTER_HEADER, COMPONENT_HEADER, RawRequest


class Router(BaseService):
    """Gives a request to the model that it names, or else to the only one of its kind, or else to the main one."""

    _services: Sequence[ModelService]

    def __init__(self, main: ModelService, service_for: Callable[[Mapping[str, Any]], ModelService]) -> None:
        """`main` is not initialized yet. `service_for` chooses the class of each other model."""
        self._main = main
        self._service_for = service_for

    def initialize(self, properties: Mapping[str, Any]) -> None:
        self._configure(properties)
        members = [Member(self._main, {key: value for key, value in properties.items() if key != "models"})]
        launched = rank_to_join(self.settings)
        if not (launched and launched.rank > 0):  # the other ranks hold only their shards of the main model
            for name, own in self.settings.other_models().items():
                with naming_model(name):
                    members.append(Member(self._service_for(own), own))
        with ExitStack() as cleanup:
            load_together(members, cleanup)
            self._services = [member.service for member in members]
            require_distinct_names(model["id"] for model in self.list_models()["data"])  # now with the adapters
            self.close = weakref.finalize(self, cleanup.pop_all().close)
        self.metrics = self._main.metrics  # they count the requests that fail before they have a model
        self.failure = Future()
        for service in self._services:
            service.failure.add_done_callback(partial(_pass_on, self.failure))
        self.initialized = True

    @property
    def services(self) -> Sequence[ModelService]:
        return self._services

    @property
    def _generators(self) -> list[TextGenerationService]:
        return [service for service in self.services if isinstance(service, TextGenerationService)]

    def find_model(self, name: object) -> ModelService | None:
        """Return the model that has this name, or an adapter of this name."""
        by_name = (service for service in self.services if name in service.settings.model_names)
        by_adapter = (service for service in self._generators if isinstance(name, str) and name in service.adapters)
        return next(by_name, None) or next(by_adapter, None)

    def _decode_stage(self, raw_request: RawRequest) -> Body | Records:
        pools = any(service.task != "text-generation" for service in self.services)
        return read_body(raw_request, allows_list=pools)

    def _route_stage(self, body: Body, exchange: Exchange) -> ModelService:
        headers = exchange.headers
        names = [headers.get(COMPONENT_HEADER), named_model(body), headers.get(ADAPTER_HEADER), *_named_adapters(body)]
        service = next(filter(None, map(self.find_model, names)), None) or self._find_by_kind(body, exchange)
        exchange.record.assign_to(service.metrics)
        return service

    def _find_by_kind(self, body: Body, exchange: Exchange) -> ModelService:
        for tasks in possible_tasks(body, exchange.route, exchange.client_hints):
            candidates = [service for service in self.services if service.task in tasks]
            if len(candidates) > 1 and self._main not in candidates:
                names = ", ".join(service.settings.model_name for service in candidates)
                name = named_model(body)
                raise RequestError(f"model: should be one of {names}, got {reprlib.repr(name)}", 404 if name else 400)
            if candidates:
                if candidates[0].task == "text-generation":
                    self._refuse_missing_adapter(named_model(body))
                return candidates[0]
        return self._main  # which says why it cannot answer

    def _refuse_missing_adapter(self, name: object) -> None:
        """Raise a 404 for an unknown name if any model has adapters, or had that one, as a lone model does."""
        try:
            for service in self._generators:
                service.adapters.for_model(name)
        except RequestError as error:
            names = ", ".join(model["id"] for model in self.list_models()["data"])
            message = f"model: there is no model {reprlib.repr(name)}. The models are {names}"
            raise RequestError(message, error.status) from None

    def warm_up(self) -> None:
        for service in self.services:
            service.warm_up()

    def list_models(self) -> dict[str, Any]:
        return join_lists([service.list_models() for service in self.services])

    def fail_all(self, error: RequestError) -> None:
        for service in self.services:
            service.fail_all(error)


def _named_adapters(body: Body) -> list[object]:
    """Return the first adapter in each place where a body can name some."""
    if not isinstance(body, dict):
        return []
    places = [body, body["parameters"]] if isinstance(body.get("parameters"), dict) else [body]
    values = [place.get(key) for place in places for key in ("adapters", "adapter_id")]
    return [next(filter(None, value), None) if isinstance(value, list) else value for value in values]


def _pass_on(failure: Future[RequestError], of_one_model: Future[RequestError]) -> None:
    with suppress(InvalidStateError):  # another model failed first
        failure.set_result(of_one_model.result())
