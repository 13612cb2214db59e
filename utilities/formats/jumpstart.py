"""SageMaker JumpStart: `text_inputs` with the parameters beside it, or a bare prompt as the body."""

from __future__ import annotations

import reprlib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from utilities.errors import RequestError
from utilities.exchange import Route
from utilities.formats.order import Answers, Order, Served, prompts_in
from utilities.formats.parameters import Parameters


@dataclass(frozen=True, kw_only=True)
class JumpStartOrder(Order):
    bare_prompt: bool
    nested: bool

    @classmethod
    def _parse(cls, body: str | Mapping[str, Any], served: Served, route: Route) -> JumpStartOrder:
        bare_prompt = isinstance(body, str)
        fields = {"text_inputs": body} if isinstance(body, str) else dict(body)
        prompt_field = "the body" if bare_prompt else "text_inputs"
        prompts = prompts_in(fields.pop("text_inputs"), prompt_field)
        if fields.pop("stream", None):
            raise RequestError('stream: a text_inputs request cannot stream. Send {"inputs": ..., "stream": true}')
        parameters = Parameters.parse(fields, return_full_text=served.settings.return_full_text)
        if parameters.unknown:  # as JumpStart's own handlers do
            valid = ", ".join(sorted([*Parameters.model_fields, *Parameters.SYNONYMS]))
            raise RequestError(
                f"Unknown keys {reprlib.repr(list(parameters.unknown))}. Beside text_inputs, use: {valid}"
            )
        if parameters.do_sample is False:  # as they also do, since greedy sequences would all be the same
            parameters = parameters.but(num_beams=max(parameters.num_beams, parameters.sequences_per_prompt))
        return cls(
            prompts=prompts,
            prompt_field=prompt_field,
            parameters=parameters,
            keep_stop_string=parameters.include_stop_str_in_output is not False,
            ignored=parameters.without_effect,
            bare_prompt=bare_prompt,
            nested=served.settings.jumpstart_reply == "nested",
        )

    def whole_reply(self, answers: Answers) -> Any:
        wanted, with_prompt = self.parameters.num_return_sequences, self.parameters.return_full_text
        texts = [[answer.shown(with_prompt) for answer in group[:wanted]] for group in answers]
        if self.bare_prompt:
            reply = {"generated_text": texts[0][0]}
            return [reply] if self.nested else reply
        if self.nested:
            return [[{"generated_text": text} for text in group] for group in texts]
        return {"generated_texts": [text for group in texts for text in group]}
