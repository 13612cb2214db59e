"""LMI's format as its vLLM handler speaks it, for `option.lmi_compat`. It samples by default, and renames some keys."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from utilities.formats.base import Format
from utilities.formats.lmi import LmiRenderer, parse_lmi
from utilities.formats.openai import render_finish_reason
from utilities.formats.outputs import Delta, SequenceOutput
from utilities.formats.request import ModelInfo, ParsedRequest
from utilities.types import Route, Token


def parse_lmi_vllm(body: Mapping[str, Any], model_info: ModelInfo, route: Route) -> ParsedRequest:
    parsed = parse_lmi(body, model_info, route)
    return replace(parsed, parameters=parsed.parameters.with_sampling_by_default(), quotes_prompt=False)


class LmiVllmRenderer(LmiRenderer):
    """Writes TGI's keys in LMI's framing, with OpenAI's finish reasons."""

    def render_delta(self, output: SequenceOutput, delta: Delta) -> list[Any]:
        (record,) = super().render_delta(output, delta)
        return [{"index": output.index, "token": None, "generated_text": None, "details": None, **record}]

    def _render_details(self, output: SequenceOutput) -> dict[str, Any]:
        return {"prefill": [], **super()._render_details(output)}

    def _render_summary(self, output: SequenceOutput) -> dict[str, Any]:
        summary = super()._render_summary(output)
        if "prefill" in summary:
            del summary["prefill"][0]  # it has no log-probability
        return summary | {"finish_reason": render_finish_reason(output), "seed": self.parameters.seed}

    def _render_prompt_details(self, output: SequenceOutput) -> dict[str, Any]:
        return {"input_length": output.prompt_length} if self.parsed.streams else {}

    def _render_token(self, token: Token) -> dict[str, Any]:
        return {"id": token.id, "text": token.text, "logprob": token.logprob}


LMI_VLLM = Format(parse_lmi_vllm, LmiVllmRenderer)
