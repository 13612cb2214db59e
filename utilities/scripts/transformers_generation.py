"""Run a script's prompts through the `generate` method of its own transformers model."""

from __future__ import annotations

import sys
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from transformers import StoppingCriteria, StoppingCriteriaList

from utilities.errors import RequestError
from utilities.formats.jumpstart import DEFAULT_NEW_TOKENS
from utilities.formats.parameters import Parameters
from utilities.formats.request import parse_prompts
from utilities.serving.request_building import new_token_range
from utilities.stopping_criteria import StopMatcher, StopStrings

# The parameters that `generate` takes as they are.
SHARED_PARAMETERS = frozenset(
    """
    do_sample early_stopping length_penalty max_time min_p no_repeat_ngram_size num_beams num_return_sequences
    repetition_penalty temperature top_k top_p typical_p
    """.split()
)
# Those that are applied here. Any other is refused.
OUR_PARAMETERS = frozenset(
    """
    include_stop_str_in_output max_length max_new_tokens min_length min_new_tokens return_full_text skip_special_tokens
    stop_sequences
    """.split()
)
SAMPLING_PARAMETERS = ("min_p", "temperature", "top_k", "top_p", "typical_p")
CONTEXT_TOKENS = 4  # a token is decoded after some others, since its leading space can depend on them


class StopOnStrings(StoppingCriteria):  # type: ignore[misc]
    """Stops each row of a batch when its generated text has one of the strings. A prompt's own text does not count."""

    def __init__(self, stops: Sequence[str], tokenizer: Any) -> None:
        self.stops = tuple(stops)
        self._tokenizer = tokenizer
        self._max_stop_tokens = max(len(stop.encode()) for stop in stops) + 1  # a token has at least one byte
        self._prompt_length = 0
        self._last_length = -1

    def __call__(self, input_ids: torch.Tensor, scores: Any, **_: Any) -> torch.Tensor:
        length = input_ids.shape[1]
        if length != self._last_length + 1:  # `generate` does not say where the prompt ends, or that it starts anew
            self._prompt_length = length - 1
        self._last_length = length
        start = max(self._prompt_length, length - self._max_stop_tokens)
        texts = (
            _decode_after(self._tokenizer, row[:start].tolist(), row[start:].tolist(), skip_special_tokens=False)
            for row in input_ids
        )
        return torch.tensor([any(stop in text for stop in self.stops) for text in texts], device=input_ids.device)


def split_criteria(criteria: Any) -> tuple[list[str], list[Any]]:
    """Return the stop strings in a value of `stopping_criteria`, and the criteria that are a script's own."""
    stops: list[str] = []
    others = []
    for criterion in [criteria] if isinstance(criteria, str) else criteria or ():
        if isinstance(criterion, StopOnStrings):
            stops += criterion.stops
        elif not isinstance(criterion, str):
            others.append(criterion)
        elif criterion:
            stops.append(criterion)
    return stops, others


def generate_with_transformers(
    model: Any, tokenizer: Any, prompts: Sequence[str], model_kwargs: Mapping[str, Any]
) -> list[str]:
    """Return each prompt's texts in turn. A key that is none of our parameters goes to `generate` as it is."""
    parse_prompts(prompts, "text_inputs")
    stops, other_criteria = split_criteria(model_kwargs.get("stopping_criteria"))
    parameters = Parameters.parse({**model_kwargs, "stopping_criteria": stops})
    arguments = _generate_arguments(parameters)
    arguments.setdefault("pad_token_id", _pad_id(tokenizer))
    count = parameters.num_return_sequences
    # Each prompt gets `count` rows below, so the model's generation config must not choose another number.
    arguments["num_return_sequences"] = count
    prompt_ids = tokenizer(list(prompts))["input_ids"]

    texts: dict[int, list[str]] = {}
    for (minimum, maximum), indices in _group_by_new_tokens(model, prompt_ids, parameters).items():
        criteria = [StopOnStrings(parameters.stop_sequences, tokenizer)] if parameters.stop_sequences else []
        limits = {"max_new_tokens": maximum, "stopping_criteria": StoppingCriteriaList(criteria + other_criteria)}
        if minimum:
            limits["min_new_tokens"] = minimum
        rows = _generate_batch(model, [prompt_ids[index] for index in indices], arguments | limits)
        for position, index in enumerate(indices):
            echo = prompts[index] if parameters.return_full_text else ""
            context = [] if model.config.is_encoder_decoder else prompt_ids[index]
            own_rows = rows[position * count : (position + 1) * count]
            texts[index] = [echo + _reply_text(tokenizer, context, row, parameters) for row in own_rows]
    return [text for index in range(len(prompts)) for text in texts[index]]


def _generate_arguments(parameters: Parameters) -> dict[str, Any]:
    """Return the arguments for `generate` other than its limits. The model's own config has those that are left out."""
    given = parameters.model_dump(include=set(Parameters.model_fields), exclude_unset=True)
    for key in given.keys() - SHARED_PARAMETERS - OUR_PARAMETERS:
        if given[key] != Parameters.model_fields[key].default:
            raise RequestError(f"{key}: needs a model from handlers.load_model, and this one is transformers'")
    arguments = {key: given[key] for key in given.keys() & SHARED_PARAMETERS}
    if parameters.is_sampling:
        arguments["do_sample"] = True
        if "top_k" in arguments:
            arguments["top_k"] = max(arguments["top_k"], 0)
    elif parameters.do_sample is False or parameters.temperature is not None:
        arguments = {key: value for key, value in arguments.items() if key not in SAMPLING_PARAMETERS}
        arguments["do_sample"] = False
    return arguments | parameters.unknown


def _pad_id(tokenizer: Any) -> int:
    return next((token for token in (tokenizer.pad_token_id, tokenizer.eos_token_id) if token is not None), 0)


def _group_by_new_tokens(
    model: Any, prompt_ids: Sequence[Sequence[int]], parameters: Parameters
) -> dict[tuple[int, int], list[int]]:
    """Return the prompts' indices by their minimum and maximum of new tokens.

    Each group is one batch. In a single one, `max_length` would count a prompt's padding too.
    """
    config = model.config
    positions = getattr(config, "max_position_embeddings", None) or getattr(config, "max_seq_len", sys.maxsize)
    generation_config = parameters.unknown.get("generation_config") or model.generation_config
    default = generation_config.max_new_tokens or DEFAULT_NEW_TOKENS
    groups = defaultdict(list)
    for index, tokens in enumerate(prompt_ids):
        field = "text_inputs" if len(prompt_ids) == 1 else f"text_inputs[{index}]"
        length = 1 if config.is_encoder_decoder else len(tokens)
        groups[new_token_range(parameters, default, length, positions, field)].append(index)
    return groups


def _generate_batch(model: Any, prompt_ids: Sequence[Sequence[int]], arguments: Mapping[str, Any]) -> list[list[int]]:
    """Return the new tokens of each sequence, without the padding that follows one that ended early."""
    is_encoder_decoder, pad_id = model.config.is_encoder_decoder, arguments["pad_token_id"]
    width = max(map(len, prompt_ids))
    input_ids = torch.full((len(prompt_ids), width), pad_id)
    attention_mask = torch.zeros_like(input_ids)
    for row, tokens in enumerate(prompt_ids):
        columns = slice(len(tokens)) if is_encoder_decoder else slice(width - len(tokens), width)
        input_ids[row, columns] = torch.tensor(tokens)
        attention_mask[row, columns] = 1
    output_ids = model.generate(input_ids.to(model.device), attention_mask=attention_mask.to(model.device), **arguments)

    end_ids = arguments.get("eos_token_id", model.generation_config.eos_token_id)
    end_ids = [end_ids] if isinstance(end_ids, int) else end_ids or []
    rows = []
    for tokens in output_ids[:, 1 if is_encoder_decoder else width :].tolist():
        end = next((place for place, token in enumerate(tokens) if token in end_ids), len(tokens))
        rows.append(tokens[:end])
    return rows


def _reply_text(tokenizer: Any, prompt_ids: Sequence[int], new_ids: Sequence[int], parameters: Parameters) -> str:
    """Decode a sequence, and cut it at its stop string, which may end inside a token."""
    text = _decode_after(tokenizer, prompt_ids, new_ids, parameters.skip_special_tokens)
    keep = parameters.include_stop_str_in_output is not False
    stop_strings = StopStrings(StopMatcher(parameters.stop_sequences), keep)
    shown, _ = stop_strings.feed(text)
    return shown + stop_strings.flush()


def _decode_after(tokenizer: Any, earlier_ids: Sequence[int], new_ids: Sequence[int], skip_special_tokens: bool) -> str:
    """Return the text that `new_ids` add to that of the tokens before them."""
    options = {"skip_special_tokens": skip_special_tokens, "clean_up_tokenization_spaces": False}
    context = list(earlier_ids[-CONTEXT_TOKENS:])
    text: str = tokenizer.decode([*context, *new_ids], **options)
    return text[len(tokenizer.decode(context, **options)) :]
