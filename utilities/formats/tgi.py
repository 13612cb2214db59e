"""TGI: LMI's request, with replies, events and errors as TGI's clients parse them."""

from __future__ import annotations

import secrets
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from utilities.errors import RequestError
from utilities.formats.base import ModelInfo, SequenceOutput
from utilities.formats.lmi import LmiParameters, LmiRequest
from utilities.types import Route, Token

# The `text-generation` client sends every parameter, set or not. Nothing else sends all of these.
CLIENT_KEYS = frozenset(["best_of", "decoder_input_details", "do_sample", "truncate", "typical_p", "watermark"])
ERRORS = {400: (422, "validation"), 413: (413, "validation"), 429: (429, "overloaded"), 500: (424, "generation")}


def is_from_its_client(parameters: Any) -> bool:
    return isinstance(parameters, dict) and parameters.keys() >= CLIENT_KEYS


@dataclass(frozen=True, kw_only=True)
class TgiRequest(LmiRequest):
    STREAM_FRAMING = "sse"
    LISTED = True
    KEEPS_STOP_STRING = True

    default_new_tokens: int | None = 100

    @classmethod
    def _parse(cls, body: Mapping[str, Any], model_info: ModelInfo, route: Route) -> TgiRequest:
        parsed = super()._parse(body, model_info, route)
        if parsed.parameters.seed is not None or len(parsed.prompts) > 1:  # prompts with one seed would draw alike
            return parsed
        return replace(parsed, parameters=parsed.parameters.but(seed=secrets.randbits(63)))  # for the reply to report

    @classmethod
    def _parameters(cls, given: Mapping[str, Any], model_info: ModelInfo) -> LmiParameters:
        settings, values = model_info.settings, dict(given)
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

    def stream_records(self, index: int, output: SequenceOutput) -> list[Any]:
        (record,) = super().stream_records(index, output)
        return [{"index": len(output.tokens), "generated_text": None, "details": None, **record}]

    def _details(self, output: SequenceOutput) -> dict[str, Any]:
        return {"prefill": [], **super()._details(output)}

    def _summary(self, output: SequenceOutput) -> dict[str, Any]:
        return {**super()._summary(output), "seed": self.parameters.seed if self.parameters.samples else None}

    def _about_the_prompt(self, output: SequenceOutput) -> dict[str, Any]:
        return {} if self.framing == "json" else {"input_length": output.prompt_length}

    def _token(self, token: Token) -> dict[str, Any]:
        return {"id": token.id, "text": token.text, "logprob": token.logprob, "special": token.special}
