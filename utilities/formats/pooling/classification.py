"""The formats of classifying: vLLM's, TEI's, and that of transformers' pipeline, which the Hugging Face toolkit serves.

Only TEI's cuts a long text unasked. A guard that read only the start of a text would let the rest through.
"""

from __future__ import annotations

import time
from collections.abc import Sequence
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import Field

from utilities.errors import RequestError
from utilities.formats.messages import Conversation as Messages
from utilities.formats.openai import OpenAiRenderer
from utilities.formats.parameters import Integer
from utilities.formats.pooling.base import BATCH, Direction, Results, ScoringBody, Sides, TextOrPair, Texts
from utilities.text.chat.conversation import Conversation, PromptEnd

NUMBERS_PER_LABEL = 8  # a label with its score takes about this many times the memory of a number


class ClassificationBody(ScoringBody):
    ACTION = "classify"


class VllmBody(ClassificationBody):
    """vLLM answers with each text's best label, and all of its scores in the order of the labels."""

    RENDERER = OpenAiRenderer
    LIMIT_FIELD = "truncate_prompt_tokens"
    HOW_TO_TRUNCATE = "set truncate_prompt_tokens to -1"

    truncate: bool = False
    truncation_direction: Direction | None = Field(None, alias="truncation_side")
    truncate_prompt_tokens: Integer | None = Field(None, ge=-1)  # -1 is the model's length
    use_activation: bool = True
    add_special_tokens: bool = True

    @property
    def token_limit(self) -> int | None:
        return self.truncate_prompt_tokens

    @property
    def adds_special_tokens(self) -> bool:
        return self.add_special_tokens

    @property
    def score_function(self) -> str | None:
        return super().score_function if self.use_activation else "none"

    def count_numbers(self, width: int) -> int:
        return len(self.sequences) * width

    def render(self, results: Results) -> Any:
        labels = results.labels
        data = [
            {"index": index, "label": labels[scores.argmax()], "probs": scores.tolist(), "num_classes": len(labels)}
            for index, scores in enumerate(results.vectors)
        ]
        return {
            "id": f"classify-{results.request_id}",
            "object": "list",
            "created": int(time.time()),
            "model": self.model or results.model_name,
            "data": data,
            "usage": results.usage,
        }


class VllmTexts(VllmBody):
    FIELD = "input"

    input: Texts

    @property
    def sequences(self) -> Sequence[Sides]:
        return list(zip(self.input))


class VllmMessages(VllmBody):
    """One conversation, as for a reward model."""

    messages: Messages
    add_generation_prompt: bool = False
    continue_final_message: bool = False
    chat_template_kwargs: dict[str, Any] = Field(default_factory=dict)
    add_special_tokens: bool = False  # the template writes them

    @property
    def sequences(self) -> Sequence[Sides]:
        """One sequence, with no text until the model's template has written `conversation`."""
        return [()]

    def name_sequence(self, index: int) -> str:
        return "messages"

    @property
    def conversation(self) -> Conversation:
        if self.add_generation_prompt and self.continue_final_message:
            raise RequestError("continue_final_message: should be false if add_generation_prompt is true")
        end: PromptEnd = "inside_message" if self.continue_final_message else "after_message"
        if not all(isinstance(message.content, str) for message in self.messages):
            raise RequestError("messages: should have no image. A classifier takes only text")
        messages = [message.for_template(images=[]) for message in self.messages]
        return Conversation(
            messages, variables=self.chat_template_kwargs, end="new_turn" if self.add_generation_prompt else end
        )


class TeiPredict(ClassificationBody):
    """TEI answers with a list of every label for each input, or with that list alone if there was no batch."""

    FIELD = "inputs"

    inputs: Annotated[list[TextOrPair], BATCH]
    is_batch: bool  # set by `detect_pooling_format`

    @property
    def sequences(self) -> Sequence[Sides]:
        return self.inputs

    @property
    def label_limit(self) -> int | None:
        """How many labels the reply has for each input. None is all of them."""
        return None

    def count_numbers(self, width: int) -> int:
        return NUMBERS_PER_LABEL * len(self.inputs) * min(self.label_limit or width, width)

    def render(self, results: Results) -> Any:
        ranked = self._rank_labels(results)
        return ranked if self.is_batch else ranked[0]

    def _rank_labels(self, results: Results) -> list[list[dict[str, Any]]]:
        """Return each input's labels with their scores, best first."""
        best_first = np.argsort(-results.vectors, axis=1, kind="stable")[:, : self.label_limit]
        return [
            [{"label": results.labels[index], "score": float(scores[index])} for index in indices]
            for scores, indices in zip(results.vectors, best_first, strict=True)
        ]


class HubClassification(TeiPredict):
    """The pipeline's body from huggingface_hub's client, which expects a list of labels for each input, in a list."""

    LIMIT_FIELD = "max_length"
    HOW_TO_TRUNCATE = "set parameters.truncation to true"

    truncate: bool = Field(False, alias="truncation")
    max_length: Integer | None = Field(None, ge=1)
    top_k: Integer | None = Field(None, ge=1)
    function_to_apply: Literal["softmax", "sigmoid", "none"] | None = None

    @property
    def token_limit(self) -> int | None:
        return self.max_length

    @property
    def label_limit(self) -> int | None:
        return self.top_k

    @property
    def score_function(self) -> str | None:
        return self.function_to_apply or super().score_function

    def render(self, results: Results) -> Any:
        return self._rank_labels(results)


class PipelineClassification(HubClassification):
    """The pipeline answers as TEI does if it is given `top_k`, even as null. Otherwise an input has its best label."""

    is_object: bool  # whether `inputs` was one. Set by `detect_pooling_format`.
    return_all_scores: bool = False  # of transformers 4: every label in the model's order, in a list for each input

    @property
    def label_limit(self) -> int | None:
        return self.top_k if self.return_all_scores or "top_k" in self.model_fields_set else 1

    def render(self, results: Results) -> Any:
        if "top_k" in self.model_fields_set:
            return TeiPredict.render(self, results)
        if self.return_all_scores:
            return [
                [{"label": label, "score": score} for label, score in zip(results.labels, scores, strict=True)]
                for scores in results.vectors.tolist()
            ]
        best = [labels[0] for labels in self._rank_labels(results)]
        return best[0] if self.is_object else best
