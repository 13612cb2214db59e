"""Turn a parsed request into the engine's requests: tokenize its prompts, and check that everything fits."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from itertools import islice

from utilities.errors import ContextOverflowError, RequestError
from utilities.formats.parameters import Parameters
from utilities.formats.request import ModelInfo, ParsedRequest, Prompt
from utilities.lora.registry import LoadedAdapter
from utilities.media.reader import ProcessedImage
from utilities.serving.request_limits import Cost
from utilities.system.preparation import check_interrupted
from utilities.text.tokenizer import Vocabulary
from utilities.types import PromptImage, Request, RequestGroup, Stopping


def build_requests(
    parsed: ParsedRequest,
    model_info: ModelInfo,
    context_length: int,
    decoder_start: tuple[int, ...],
    cost: Cost | None = None,
    arrival_time: float | None = None,
) -> list[Request]:
    """Return one request per sequence: those of the first prompt, then those of the second, and so on.

    `decoder_start` is empty except for an encoder-decoder model. There the prompt goes to the encoder, and the length
    limits count only the decoder's tokens. With no `cost` to count it, a request may be of any size.
    """
    parameters, vocabulary = parsed.parameters, model_info.vocabulary
    adapters = _find_adapters(parsed, model_info)
    _check_parameters(parsed, vocabulary, is_encoder_decoder=bool(decoder_start))
    eos_ids = frozenset() if parameters.ignore_eos_token else vocabulary.end_ids
    end_tokens = eos_ids.union(parameters.stop_token_ids)
    logprobs = parsed.logprobs
    if logprobs is None and parameters.needs_ranking:
        logprobs = 0  # sequences are ranked by their log-probabilities
    banned_sequences = _tokenize_bad_words(parameters.bad_words, vocabulary)

    tokenized: dict[str, tuple[int, ...]] = {}  # by each prompt's place in the body
    distinct: dict[tuple[int, ...], tuple[int, ...]] = {}  # equal prompts become one object, and share their set-up
    placed: dict[str, tuple[PromptImage, ...]] = {}
    unread_images = _read_images(parsed, model_info, cost)
    for index, prompt in enumerate(parsed.prompts):
        check_interrupted()
        field = parsed.prompt_field if len(parsed.prompts) == 1 else f"{parsed.prompt_field}[{index}]"
        images = _take_images(unread_images, len(prompt.images), context_length, field)
        tokens = _tokenize(prompt, images, parameters.truncate, vocabulary, context_length, field)
        placed[field] = model_info.image_reader(field).place(images, tokens, field) if images else ()
        tokenized[field] = distinct.setdefault(tokens, tokens)
        if decoder_start and len(tokens) > context_length:
            message = f"{field}: the prompt has {len(tokens)} tokens, and the limit is {context_length}"
            raise ContextOverflowError(message, context_length, len(tokens))
        if cost:
            cost.add_prompt(min(len(tokens), context_length))  # a longer one gets its own message below
    default_new_tokens = parsed.default_new_tokens
    if cost and default_new_tokens is None:
        default_new_tokens = cost.affordable_new_tokens

    requests: list[Request] = []
    group = RequestGroup(arrival_time)
    for index, (field, tokens) in enumerate(tokenized.items()):
        decoder_prompt = decoder_start or tokens
        min_new_tokens, max_new_tokens = new_token_range(
            parameters, default_new_tokens, len(decoder_prompt), context_length, field
        )
        if cost:
            cost.add_new_tokens(max_new_tokens)
        stopping = Stopping(
            max_new_tokens=max_new_tokens,
            min_new_tokens=min_new_tokens,
            end_tokens=end_tokens,
            stop_strings=tuple(parameters.stop_sequences),
            keep_stop_string=parsed.keep_stop_string,
            max_time=parameters.max_time,
        )
        beams = parameters.beams()  # one search, which the prompt's sequences share
        requests += [
            Request(
                prompt=decoder_prompt,
                source=tokens if decoder_start else (),
                stopping=stopping,
                sampling=parameters.sampling(sequence_number, banned_sequences),
                logprobs=logprobs,
                skip_special_tokens=parameters.skip_special_tokens,
                scores_prompt=parsed.scores_prompts,
                prompt_logprobs=parsed.prompt_logprobs or 0,
                grammar=parsed.grammar,
                reasoning=parsed.reasoning,
                beams=beams,
                adapter=adapters[index],
                caller=parsed.caller,
                group=group,
                number=index * parameters.sequences_per_prompt + sequence_number,
                images=placed[field],
            )
            for sequence_number in range(parameters.sequences_per_prompt)
        ]
    return requests


def _find_adapters(parsed: ParsedRequest, model_info: ModelInfo) -> list[LoadedAdapter | None]:
    """Return each prompt's LoRA adapter, or None for the base model."""
    names = parsed.adapters or [""] * len(parsed.prompts)
    loaded = {name: model_info.find_adapter(name) for name in set(names) if name}
    for name, adapter in loaded.items():
        if parsed.is_chat_turn and adapter.has_other_template:
            raise RequestError(
                f"{parsed.prompt_field}: the adapter {name!r} was saved with another chat template than this model's. "
                "Send a prompt that is formatted already, or set option.chat_template, or merge the adapter"
            )
    return [loaded.get(name) for name in names]


def _check_parameters(parsed: ParsedRequest, vocabulary: Vocabulary, is_encoder_decoder: bool) -> None:
    """Refuse the parameters that this model cannot honour, alone or together."""
    parameters = parsed.parameters
    _check_token_ids("logit_bias", parameters.logit_bias, vocabulary)
    _check_token_ids("stop_token_ids", parameters.stop_token_ids, vocabulary)
    uses_beams = parameters.num_beams > 1
    if parsed.grammar and (uses_beams or parameters.ignore_eos_token):
        raise RequestError(f"{parsed.grammar.field}: cannot be combined with num_beams or ignore_eos_token")
    if uses_beams and parsed.reasoning and parsed.reasoning.budget is not None:
        raise RequestError("num_beams: a beam search cannot limit the length of a thought")
    if parsed.scores_prompts and (uses_beams or is_encoder_decoder):
        raise RequestError(
            "The prompt's log-probabilities are not available with num_beams, or from an encoder-decoder model"
        )


def _read_images(parsed: ParsedRequest, model_info: ModelInfo, cost: Cost | None) -> Iterator[ProcessedImage]:
    """Yield the images of all the prompts, which share the limits."""
    sources = [source for prompt in parsed.prompts for source in prompt.images]
    for image in model_info.image_reader(parsed.prompt_field).read(sources, parsed.caller, parsed.prompt_field):
        if cost:
            cost.add_image(image.share_of_limit)
        yield image


def _take_images(unread: Iterator[ProcessedImage], count: int, context_length: int, field: str) -> list[ProcessedImage]:
    """Return one prompt's images. Decoding stops as soon as they alone are too long."""
    images, tokens = [], 0
    for image in islice(unread, count):
        images.append(image)
        tokens += image.layout.token_count
        if tokens > context_length:
            message = f"{field}: the prompt has {tokens} tokens in {len(images)} of its {count} images"
            raise ContextOverflowError(f"{message}, and the limit is {context_length}", context_length, tokens)
    return images


def _tokenize(
    prompt: Prompt,
    images: Sequence[ProcessedImage],
    truncate: int | None,
    vocabulary: Vocabulary,
    context_length: int,
    field: str,
) -> tuple[int, ...]:
    """Return a prompt's token ids. `truncate` keeps that many from the end, and the BOS token as one of them."""
    tokens = prompt.token_ids
    if tokens is None:
        whole_text = prompt.text_to_tokenize(images)
        text = vocabulary.trim_huge_text(whole_text, min(truncate or context_length, context_length), field)
        is_truncated_to_fit = truncate is not None and truncate <= context_length
        if len(text) < len(whole_text) and not is_truncated_to_fit:
            at_least = 2 * context_length
            message = f"{field}: the prompt has over {at_least} tokens, in {len(prompt.text)} characters"
            raise ContextOverflowError(f"{message}, and the limit is {context_length}", context_length, at_least)
        tokens = vocabulary.encode(text, add_special_tokens=not prompt.has_special_tokens)
    if not tokens:
        raise RequestError(f"{field}: the prompt should have at least 1 token")
    if truncate and len(tokens) > truncate:
        keeps_bos = truncate > 1 and tokens[0] == vocabulary.bos_id
        tokens = tokens[:1] + tokens[-(truncate - 1) :] if keeps_bos else tokens[-truncate:]
    _check_token_ids(field, [max(tokens)], vocabulary)
    return tokens


def _tokenize_bad_words(words: Iterable[str], vocabulary: Vocabulary) -> tuple[tuple[int, ...], ...]:
    """Return each word's tokens, both without and with a space before it, as vLLM bans them."""
    texts = [space + word.lstrip() for word in words for space in ("", " ")]
    sequences = {vocabulary.encode(text, add_special_tokens=False) for text in texts if text}
    return tuple(sorted(tokens for tokens in sequences if tokens and max(tokens) < vocabulary.size))


def _check_token_ids(field: str, token_ids: Iterable[int], vocabulary: Vocabulary) -> None:
    for token_id in token_ids:
        if not 0 <= token_id < vocabulary.size:
            raise RequestError(f"{field}: token id {token_id} is outside the model's 0 to {vocabulary.size - 1}")


def new_token_range(
    parameters: Parameters, default_new_tokens: int | None, prompt_length: int, context_length: int, field: str
) -> tuple[int, int]:
    """Return the minimum and the maximum number of new tokens, or refuse limits that cannot be met.

    As in transformers, `max_length` and `min_length` count the prompt, and `max_new_tokens` overrides `max_length`.
    """
    room = context_length - prompt_length
    context_limit = f"the limit is {context_length} for the prompt and the new tokens together"
    if room < 1:
        message = f"{field}: the prompt has {prompt_length} tokens, and {context_limit}"
        raise ContextOverflowError(message, context_length, prompt_length)

    minimum = max(parameters.min_new_tokens, parameters.min_length - prompt_length)
    if parameters.max_new_tokens:
        maximum = parameters.max_new_tokens
        reason = f"max_new_tokens is {parameters.max_new_tokens}"
    elif parameters.max_length:
        maximum = parameters.max_length - prompt_length
        reason = f"max_length is {parameters.max_length}"
    else:
        default = default_new_tokens or room
        maximum = min(max(default, minimum), room)
        reason = context_limit

    if maximum < 1:
        raise RequestError(f"{reason}, which counts the prompt, and {field} already has {prompt_length} tokens")
    if maximum > room:
        message = f"{reason} and {field} has {prompt_length} tokens, but {context_limit}"
        raise ContextOverflowError(message, context_length, prompt_length, maximum)
    if minimum > maximum:
        raise RequestError(f"min_new_tokens or min_length asks for {minimum} new tokens, but {reason}")
    return minimum, maximum
