"""TGI: LMI's request, with replies, events and errors as TGI's clients parse them."""

from __future__ import annotations

import secrets
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from utilities.errors import RequestError
from utilities.formats.base import Answer, Served
from utilities.formats.lmi import LmiOrder, LmiParameters
from utilities.types import Route, Token

# The `text-generation` client sends every parameter, set or not. Nothing else sends all of these.
CLIENT_KEYS = frozenset(["best_of", "decoder_input_details", "do_sample", "truncate", "typical_p", "watermark"])
ERRORS = {400: (422, "validation"), 413: (413, "validation"), 429: (429, "overloaded"), 500: (424, "generation")}


def is_from_its_client(parameters: Any) -> bool:
    return isinstance(parameters, dict) and parameters.keys() >= CLIENT_KEYS


@dataclass(frozen=True, kw_only=True)
class TgiOrder(LmiOrder):
    STREAM_FRAMING = "sse"
    LISTED = True
    KEEPS_STOP_STRING = True

    default_new_tokens: int | None = 100

    @classmethod
    def _parse(cls, body: Mapping[str, Any], served: Served, route: Route) -> TgiOrder:
        order = super()._parse(body, served, route)
        if order.parameters.seed is not None or len(order.prompts) > 1:  # prompts with one seed would draw alike
            return order
        return replace(order, parameters=order.parameters.but(seed=secrets.randbits(63)))  # for the reply to report

    @classmethod
    def _parameters(cls, given: Mapping[str, Any], served: Served) -> LmiParameters:
        settings, values = served.settings, dict(given)
        if is_from_its_client(given) and not given["do_sample"]:  # its default, which it sends beside a temperature too
            del values["do_sample"]
        if values.get("temperature") == 1 and values["temperature"] is not True:  # neutral, so no sign of sampling
            del values["temperature"]
        defaults = {"return_full_text": settings.return_full_text, "details": settings.tgi_compat}
        return LmiParameters.parse(values, prefix="parameters.", **defaults)

    @classmethod
    def refusal(cls, error: RequestError) -> tuple[int, Any]:
        status, kind = ERRORS.get(error.status, (error.status, "incomplete_generation"))
        return status, {"error": str(error), "error_type": kind}

    def stream_records(self, index: int, answer: Answer) -> list[Any]:
        (record,) = super().stream_records(index, answer)
        return [{"index": len(answer.tokens), "generated_text": None, "details": None, **record}]

    def _details(self, answer: Answer) -> dict[str, Any]:
        return {"prefill": [], **super()._details(answer)}

    def _summary(self, answer: Answer) -> dict[str, Any]:
        return {**super()._summary(answer), "seed": self.parameters.seed if self.parameters.samples else None}

    def _about_the_prompt(self, answer: Answer) -> dict[str, Any]:
        return {} if self.framing == "json" else {"input_length": answer.prompt_length}

    def _token(self, token: Token) -> dict[str, Any]:
        return {"id": token.id, "text": token.text, "logprob": token.logprob, "special": token.special}
