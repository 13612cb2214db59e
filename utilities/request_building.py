"""From an order to the engine's requests: tokenize, and check that everything fits."""

from __future__ import annotations

import threading

from utilities.errors import RequestError
from utilities.formats.base import ModelInfo, ParsedRequest, Prompt
from utilities.text.tokenizer import Vocabulary
from utilities.types import Request, Stopping


def build_requests(
    parsed: ParsedRequest, model_info: ModelInfo, context: int, decoder_start: tuple[int, ...]
) -> list[Request]:
    """The sequences of the first prompt, then those of the second, and so on.

    With a `decoder_start`, the prompt goes to an encoder, and the lengths count only what the decoder writes.
    """
    parameters, vocabulary = parsed.parameters, model_info.vocabulary
    patience = min(model_info.settings.request_timeout, threading.TIMEOUT_MAX)
    adapters = {name: model_info.adapters.find(name, patience) for name in set(parsed.adapters) if name}
    _check_token_ids("logit_bias", list(parameters.logit_bias), vocabulary)
    _check_token_ids("stop_token_ids", parameters.stop_token_ids, vocabulary)
    if parsed.grammar and (parameters.num_beams > 1 or parameters.ignore_eos_token):
        raise RequestError(f"{parsed.grammar.field}: cannot be combined with num_beams or ignore_eos_token")
    if parsed.scores_prompts and (parameters.num_beams > 1 or decoder_start):
        raise RequestError(
            "The prompt's log-probabilities cannot be had with num_beams, or from an encoder-decoder model"
        )
    model_ends = frozenset() if parameters.ignore_eos_token else vocabulary.end_ids
    requests = []
    for index, prompt in enumerate(parsed.prompts):
        field = parsed.prompt_field if len(parsed.prompts) == 1 else f"{parsed.prompt_field}[{index}]"
        tokens = _tokenize(prompt, parameters.truncate, vocabulary, context, field)
        if decoder_start and len(tokens) > context:
            raise RequestError(f"{field}: the prompt has {len(tokens)} tokens, and the limit is {context}")
        fewest, most = _new_token_range(parsed, len(decoder_start or tokens), context, field)
        stopping = Stopping(
            max_new_tokens=most,
            min_new_tokens=fewest,
            end_tokens=model_ends.union(parameters.stop_token_ids),
            stop_strings=tuple(parameters.stop_sequences),
            keep_stop_string=parsed.keep_stop_string,
            max_time=parameters.max_time,
        )
        beams = parameters.beams()
        requests += [
            Request(
                prompt=decoder_start or tokens,
                source=tokens if decoder_start else (),
                stopping=stopping,
                sampling=parameters.sampling(number),
                logprobs=0 if parsed.logprobs is None and parameters.ranks else parsed.logprobs,
                skip_special_tokens=parameters.skip_special_tokens,
                scores_prompt=parsed.scores_prompts,
                grammar=parsed.grammar,
                beams=beams,
                adapter=adapters.get(parsed.adapters[index]) if parsed.adapters else None,
            )
            for number in range(parameters.sequences_per_prompt)
        ]
    return requests


def _tokenize(
    prompt: Prompt, truncate: int | None, vocabulary: Vocabulary, context: int, field: str
) -> tuple[int, ...]:
    tokens = prompt.token_ids
    if tokens is None:
        text = vocabulary.ending(prompt.text, min(truncate or context, context))
        if len(text) < len(prompt.text) and (truncate is None or truncate > context):
            raise RequestError(
                f"{field}: the prompt has over {2 * context} tokens, in {len(prompt.text)} characters, and the "
                f"limit is {context}"
            )
        tokens = vocabulary.encode(text, add_special_tokens=not prompt.has_special_tokens)
    if not tokens:
        raise RequestError(f"{field}: the prompt should have at least 1 token")
    if truncate and len(tokens) > truncate:
        kept = int(truncate > 1 and tokens[0] == vocabulary.bos_id)
        tokens = tokens[:kept] + tokens[kept - truncate :]
    _check_token_ids(field, [max(tokens)], vocabulary)
    return tokens


def _check_token_ids(field: str, token_ids: list[int], vocabulary: Vocabulary) -> None:
    for token_id in token_ids:
        if not 0 <= token_id < vocabulary.size:
            raise RequestError(f"{field}: token id {token_id} is outside the model's 0 to {vocabulary.size - 1}")


def _new_token_range(parsed: ParsedRequest, prompt: int, context: int, field: str) -> tuple[int, int]:
    """`max_length` and `min_length` count the prompt. As in transformers, `max_new_tokens` beats `max_length`."""
    parameters, room = parsed.parameters, context - prompt
    limit = f"the limit is {context} for the prompt and the new tokens together"
    if room < 1:
        raise RequestError(f"{field}: the prompt has {prompt} tokens, and {limit}")
    fewest = max(parameters.min_new_tokens, parameters.min_length - prompt)
    if parameters.max_new_tokens:
        most, source = parameters.max_new_tokens, f"max_new_tokens is {parameters.max_new_tokens}"
    elif parameters.max_length:
        most, source = parameters.max_length - prompt, f"max_length is {parameters.max_length}"
    else:
        most, source = min(max(parsed.default_new_tokens or room, fewest), room), limit
    if most < 1:
        raise RequestError(f"{source}, which counts the prompt, and {field} already has {prompt} tokens")
    if most > room:
        raise RequestError(f"{source} and {field} has {prompt} tokens, but {limit}")
    if fewest > most:
        raise RequestError(f"min_new_tokens or min_length asks for {fewest} new tokens, but {source}")
    return fewest, most
