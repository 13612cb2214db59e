"""The two halves of a wire format: a function that parses its bodies, and a `Renderer` that writes its replies."""

from __future__ import annotations

import reprlib
import uuid
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple, TypeAlias

from utilities.errors import RequestError
from utilities.formats.callers import identify_caller
from utilities.formats.outputs import Delta, OutputGroups, SequenceOutput
from utilities.formats.request import ModelInfo, ParsedRequest
from utilities.types import Route

Body: TypeAlias = str | dict[str, Any]  # a bare prompt, or a JSON object
Parser: TypeAlias = Callable[[Any, ModelInfo, Route], ParsedRequest]


class Renderer(ABC):
    """Writes one request's reply as records, each of which is anything that `json.dumps` takes.

    An instance serves one request, so it may keep state between deltas. It never runs on the engine's thread. A record
    that is a string is a marker, such as [DONE], and is sent as it is.
    """

    def __init__(self, parsed: ParsedRequest, model_info: ModelInfo, request_id: str) -> None:
        self.parsed = parsed
        self.parameters = parsed.parameters
        self.model_info = model_info
        self.request_id = request_id

    @abstractmethod
    def render_reply(self, outputs: OutputGroups) -> Any:
        """Return the one record of a reply that is not streamed."""

    def render_delta(self, output: SequenceOutput, delta: Delta) -> list[Any]:
        """Return a stream's records for the newest delta of `output`. Only formats that can stream implement it."""
        raise NotImplementedError

    def render_stream_end(self, outputs: OutputGroups) -> list[Any]:
        """Return the records that follow a stream's last delta."""
        return []

    @staticmethod
    def render_error(error: RequestError) -> tuple[int, Any]:
        """Return the HTTP status and the body for an error.

        The default is the body that DJL writes in the modes where it does not let us write our own.
        """
        return error.status, {"code": error.status, "error": str(error)}

    def render_stream_error(self, error: RequestError) -> tuple[int, Any]:
        """Do as `render_error` does, for an error that ends a stream which has begun."""
        return self.render_error(error)

    def close(self) -> None:  # noqa: B027
        """Learn that the host takes no more of the reply, whether or not it was finished. Any thread may call it."""

    def requested_outputs(self, outputs: OutputGroups) -> list[SequenceOutput]:
        """Return the sequences that the client asked for, without the extra ones that `best_of` drew."""
        return [output for group in outputs for output in group[: self.parameters.num_return_sequences]]


@dataclass(frozen=True)
class Format:
    """A wire format. To be recognised, it also needs a rule in registry.py."""

    parser: Parser
    renderer: type[Renderer]

    def parse(self, body: Body, model_info: ModelInfo, route: Route, adapter: str | None = None) -> ParsedRequest:
        """Run the format's parser, and then apply the rules that hold in every format.

        `adapter` is one that was named outside the body, as in a header.
        """
        as_model = model_info.adapters.for_model(named_model(body))
        names_model = as_model or named_model(body) in model_info.settings.model_names
        parsed = self.parser(body, model_info, route).with_caller(identify_caller(body))
        places = [parsed.adapters, as_model, parsed.parameters.adapters, adapter]
        parsed = replace(
            parsed,
            parameters=parsed.parameters.with_sampling_defaults(model_info.sampling_defaults),
            adapters=_settle_adapters(places, len(parsed.prompts)),
            ignored=[key for key in parsed.ignored if not (names_model and key == "model")],
        )
        if parsed.is_fully_constrained and parsed.parameters.stop_sequences:
            return _without_stop_strings(parsed, model_info)
        return parsed

    def wrapped(self, wrapper: Callable[[Parser, Any, ModelInfo, Route], ParsedRequest]) -> Format:
        """Return a copy that parses with `wrapper`, which gets the present parser as its first argument."""
        return replace(self, parser=partial(wrapper, self.parser))


@dataclass(frozen=True)
class Query:
    """A kind of request that is answered at once, without running the model. `renderer` writes only its errors."""

    answer: Callable[[Any, ModelInfo], Any]
    renderer: type[Renderer]


class Answer(NamedTuple):
    """The reply to a `Query`."""

    reply: Any


def named_model(body: Body) -> Any:
    return body.get("model") if isinstance(body, dict) else None


def new_id(prefix: str) -> str:
    """Return an id for a part of a reply, such as a tool call."""
    return prefix + uuid.uuid4().hex[:24]


def _settle_adapters(places: Sequence[str | Sequence[str] | None], prompt_count: int) -> list[str]:
    """Return the name of each prompt's LoRA adapter, or no names if the request has none.

    A client can name one for all prompts, or one for each, in several places. Those must agree.
    """
    settled: list[str] = []
    for requested in filter(None, places):
        names = [requested] if isinstance(requested, str) else list(requested)
        if len(names) == 1:
            names *= prompt_count
        if len(names) != prompt_count:
            raise RequestError(
                f"adapters: should name 1, or 1 for each of the {prompt_count} prompts, got {len(names)}"
            )
        if settled and settled != names:
            raise RequestError(f"adapters: the request names both {reprlib.repr(settled)} and {reprlib.repr(names)}")
        settled = names
    return settled


def _without_stop_strings(parsed: ParsedRequest, model_info: ModelInfo) -> ParsedRequest:
    """Drop the stop strings, which could cut structured output short, and report it if the client sent any."""
    client_stops = set(parsed.parameters.stop_sequences) - set(model_info.chat_template.stops)
    ignored = [*parsed.ignored, "stop"] if client_stops else parsed.ignored
    return replace(parsed, parameters=parsed.parameters.updated(stop_sequences=[]), ignored=ignored)
