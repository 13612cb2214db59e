"""TGI's format: LMI's request, with the defaults, replies, events and errors that TGI's clients expect."""

from __future__ import annotations

import secrets
from collections.abc import Mapping
from typing import Any

from utilities.errors import RequestError
from utilities.formats.base import Format
from utilities.formats.lmi import LmiBody, LmiParameters, LmiRenderer, build_lmi_request
from utilities.formats.outputs import Delta, SequenceOutput
from utilities.formats.overflow import in_tgi_words
from utilities.formats.request import ModelInfo, ParsedRequest, parse_prompts
from utilities.settings import Settings
from utilities.types import Route, Token

DEFAULT_NEW_TOKENS = 100
# The `text-generation` client sends every parameter, set or not. Nothing else sends all of these.
CLIENT_KEYS = frozenset(["best_of", "decoder_input_details", "do_sample", "truncate", "typical_p", "watermark"])
# From our status to TGI's status and error type.
ERRORS = {400: (422, "validation"), 413: (413, "validation"), 429: (429, "overloaded"), 500: (424, "generation")}


def is_from_tgi_client(parameters: Any) -> bool:
    return isinstance(parameters, dict) and parameters.keys() >= CLIENT_KEYS


def parse_tgi(body: Mapping[str, Any], model_info: ModelInfo, route: Route) -> ParsedRequest:
    lmi_body = LmiBody.parse(body)
    parameters = _parse_parameters(lmi_body.parameters, model_info.settings)
    prompts = parse_prompts(lmi_body.inputs, "inputs")
    # The reply reports its seed, so we choose one. Several prompts get none, or they would all draw the same numbers.
    if parameters.seed is None and len(prompts) == 1:
        parameters = parameters.updated(seed=secrets.randbits(63))
    return build_lmi_request(
        lmi_body,
        parameters,
        prompts,
        model_info,
        route,
        default_new_tokens=DEFAULT_NEW_TOKENS,
        default_stream_framing="sse",
        default_reply_shape="list",
        keeps_stop_string_by_default=True,
    )


def _parse_parameters(given: Mapping[str, Any], settings: Settings) -> LmiParameters:
    """Parse `parameters`, dropping two defaults of TGI's clients that must not decide between greedy and sampling."""
    values = dict(given)
    # TGI's client sends its default, do_sample=false, even beside a temperature.
    if is_from_tgi_client(given) and not given["do_sample"]:
        del values["do_sample"]
    defaults = {"return_full_text": settings.return_full_text, "details": settings.tgi_compat}
    parameters = LmiParameters.parse(values, prefix="parameters.", **defaults)
    # A temperature of 1 is neutral, so the other parameters decide.
    if parameters.temperature == 1:
        return parameters.updated(do_sample=parameters.updated(temperature=None).is_sampling)
    return parameters


class TgiRenderer(LmiRenderer):
    """Writes LMI's replies with TGI's names, and with the keys that TGI's clients require."""

    @staticmethod
    def render_error(error: RequestError) -> tuple[int, Any]:
        status, error_type = ERRORS.get(error.status, (error.status, "incomplete_generation"))
        return status, {"error": in_tgi_words(error), "error_type": error_type}

    def render_delta(self, output: SequenceOutput, delta: Delta) -> list[Any]:
        (record,) = super().render_delta(output, delta)
        return [{"index": output.token_count, "generated_text": None, "details": None, **record}]

    def _render_details(self, output: SequenceOutput) -> dict[str, Any]:
        return {"prefill": [], **super()._render_details(output)}

    def _render_summary(self, output: SequenceOutput) -> dict[str, Any]:
        seed = self.parameters.seed if self.parameters.is_sampling else None
        return {**super()._render_summary(output), "seed": seed}

    def _render_prompt_details(self, output: SequenceOutput) -> dict[str, Any]:
        return {"input_length": output.prompt_length} if self.parsed.streams else {}

    def _render_token(self, token: Token) -> dict[str, Any]:
        return {"id": token.id, "text": token.text, "logprob": token.logprob, "special": token.special}


TGI = Format(parse_tgi, TgiRenderer)
