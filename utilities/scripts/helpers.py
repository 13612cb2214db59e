"""The steps of a JumpStart script, from DJL's `Input` to its `Output`. docs/migration.md shows them together.

`model_kwargs` is a plain dict that a script may change. Its keys are the parameters of a `text_inputs` body, under
transformers' names.
"""

from __future__ import annotations

import contextvars
import functools
import json
import random
import secrets
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, Protocol, runtime_checkable

import torch
import transformers

from utilities.errors import RequestError, log_failure
from utilities.formats.callers import combine_callers, identify_caller, without_caller_keys
from utilities.formats.jumpstart import JUMPSTART, holds_dialogs, parse_jumpstart_parameters
from utilities.formats.lmi import LmiBody
from utilities.formats.outputs import OutputGroups
from utilities.formats.request import ModelInfo, ParsedRequest, parse_prompts
from utilities.formatters.hooks import USER_CODE_FAILED
from utilities.input_processing import Records, read_body
from utilities.output_formatting import JSON, error_chunk, report_ignored_keys
from utilities.scripts.transformers_generation import StopOnStrings, generate_with_transformers, split_criteria
from utilities.scripts.turns import letting_others_run, taking_turn
from utilities.serving import djl_messages
from utilities.settings import DTYPE_SPELLINGS
from utilities.system.api_key import check_api_key
from utilities.types import ADAPTER_HEADER, Chunk

if TYPE_CHECKING:
    from djl_python import Input, Output

# Arguments of transformers' `generate` that scripts often add, and that our engine has no need of.
NEEDLESS_ARGUMENTS = ("bos_token_id", "pad_token_id", "use_cache")

# The seed and the caller travel beside `model_kwargs`, because transformers' `generate` would refuse them.
_request_seed: contextvars.ContextVar[int | None] = contextvars.ContextVar("request_seed", default=None)
_request_caller: contextvars.ContextVar[bytes] = contextvars.ContextVar("request_caller", default=b"")


@runtime_checkable
class EngineModel(Protocol):
    """What `handlers.load_model` returns."""

    model_info: ModelInfo

    def wait_for_outputs(self, parsed: ParsedRequest) -> OutputGroups: ...


def process_input(
    inputs: Input, input_data_as_list: bool = False, use_parameters_key: bool = False
) -> tuple[Any, dict[str, Any]]:
    """Return a request's prompts and its validated `model_kwargs`, or raise a `ValueError` that says what is wrong.

    The body has `text_inputs` beside its parameters or, with `use_parameters_key`, `inputs` and `parameters`. It may
    also be a bare prompt. `input_data_as_list` puts a lone prompt in a list. A `seed`, and the keys that say who the
    caller is, are applied and not returned.
    """
    with _bad_request_as_value_error():
        raw_request = djl_messages.to_raw_request(inputs)
        check_api_key(raw_request.headers)  # for a subclass of ours whose `inference` goes around `submit`
        body = read_body(raw_request)
        if isinstance(body, Records):
            raise RequestError("The body should be one JSON object or a prompt, and not JSON Lines or CSV")
        prompts, values, prefix = _split_body(body, use_parameters_key)
        model_kwargs = parse_jumpstart_parameters(without_caller_keys(values), prefix).model_dump(exclude_unset=True)

    if "stop_sequences" in model_kwargs:
        model_kwargs["stopping_criteria"] = model_kwargs.pop("stop_sequences")
    if adapter := raw_request.headers.get(ADAPTER_HEADER):
        model_kwargs.setdefault("adapters", adapter)
    # A script may read several requests before it generates for any, so a later caller must not replace an earlier one.
    _request_caller.set(combine_callers(_request_caller.get(), identify_caller(body, raw_request.headers)))
    seed = model_kwargs.pop("seed", None)
    _request_seed.set(seed)
    if seed is not None:
        transformers.set_seed(seed % 2**32)
    return [prompts] if input_data_as_list and isinstance(prompts, str) else prompts, model_kwargs


def _split_body(body: str | Mapping[str, Any], use_parameters_key: bool) -> tuple[Any, Mapping[str, Any], str]:
    """Return a body's prompts, its parameters, and the prefix that says where in the body those are."""
    if isinstance(body, str):
        parse_prompts(body, "the body")
        return body, {}, ""
    field = "inputs" if use_parameters_key else "text_inputs"
    if body.get(field) is None:
        raise RequestError(f"{field}: is missing. It should hold the prompt")
    if not (use_parameters_key and holds_dialogs(body[field])):
        parse_prompts(body[field], field)
    if not use_parameters_key:
        values = {key: value for key, value in body.items() if key != field and (key, value) != ("stream", False)}
        return body[field], values, ""
    given = without_caller_keys(body)
    if others := sorted(key for key, value in given.items() if value and key not in ("inputs", "parameters")):
        raise RequestError(f"{others[0]}: the body should have only inputs and parameters")
    return body[field], LmiBody.parse(body).parameters, "parameters."


def add_stopping_criteria_to_model_kwargs(model_kwargs: Mapping[str, Any], tokenizer: Any) -> dict[str, Any]:
    """Return a copy in which the strings of `stopping_criteria` have become a criterion for transformers.

    It stops each row on its own, and the stop string stays in the row's text.
    """
    stops, other_criteria = split_criteria(model_kwargs.get("stopping_criteria"))
    if not stops:
        return dict(model_kwargs)
    criteria = transformers.StoppingCriteriaList([StopOnStrings(stops, tokenizer), *other_criteria])
    return {**model_kwargs, "stopping_criteria": criteria}


def generate_text(
    model: Any, tokenizer: Any, input_data: str | Sequence[str], model_kwargs: Mapping[str, Any]
) -> list[str]:
    """Return the generated texts: the first prompt's `num_return_sequences`, then the second's, and so on.

    `model` is a transformers model, or comes from `handlers.load_model`. The latter tokenizes by itself, and other
    requests run while this one waits for it.
    """
    prompts = [input_data] if isinstance(input_data, str) else list(input_data)
    with _bad_request_as_value_error():
        if not isinstance(model, EngineModel):
            return generate_with_transformers(model, tokenizer, prompts, model_kwargs)
        body = {"seed": _take_seed(), **_engine_parameters(model_kwargs), "text_inputs": prompts}
        caller = _request_caller.get() or secrets.token_bytes()  # one that is unknown shares pages with nobody
        parsed = JUMPSTART.parse(body, model.model_info, "invocations").with_caller(caller)
        if parsed.ignored:
            report_ignored_keys(parsed.ignored)
        with letting_others_run():
            groups = model.wait_for_outputs(parsed)
    count = parsed.parameters.num_return_sequences
    return [output.raw_text(parsed.echo_prompt) for group in groups for output in group[:count]]


def _take_seed() -> int | None:
    """Return the request's seed, and derive another for its next call, which should not repeat this one's sample."""
    seed = _request_seed.get()
    if seed is not None:
        _request_seed.set(random.Random(seed).getrandbits(32))
    return seed


def _engine_parameters(model_kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """Translate what a script may have added for transformers' `generate`."""
    parameters = {key: value for key, value in model_kwargs.items() if key not in NEEDLESS_ARGUMENTS}
    parameters["stopping_criteria"], other_criteria = split_criteria(parameters.get("stopping_criteria"))
    if other_criteria:
        raise RequestError(f"stopping_criteria: our engine takes only strings, got {type(other_criteria[0]).__name__}")
    if (eos := parameters.pop("eos_token_id", None)) is not None:
        end_ids = [eos] if isinstance(eos, int) else list(eos)
        parameters |= {"stop_token_ids": end_ids + parameters.get("stop_token_ids", []), "ignore_eos_token": True}
    return parameters


def model_output_to_batch_output(model_output: Sequence[Any], model_kwargs: Mapping[str, Any]) -> list[list[Any]]:
    """Return JumpStart's reply: for each prompt, a list of its sequences, each as `{"generated_text": ...}`."""
    count = model_kwargs.get("num_return_sequences") or 1
    if len(model_output) % count:
        raise ValueError(f"{len(model_output)} outputs cannot be grouped by num_return_sequences, which is {count}")
    sequences = [{"generated_text": output} if isinstance(output, str) else output for output in model_output]
    return [sequences[start : start + count] for start in range(0, len(sequences), count)]


def format_djl_output(inference: Callable[..., Any]) -> Callable[..., Output]:
    """Decorate an `inference` that returns lists and dicts, so that it returns DJL's `Output`.

    An exception fails that request alone. In a dynamic batch, `inference` is called once for each request.
    """

    def answer(call: Callable[[Input], Any], inputs: Input) -> Any:
        try:
            # In a context of its own, so that the request's seed and caller end with it.
            reply = contextvars.copy_context().run(call, inputs)
            if isinstance(reply, type(djl_messages.new_output())):
                return reply
            chunk = Chunk(json.dumps(reply, ensure_ascii=False) + "\n", headers={"Content-Type": JSON})
        except RequestError as error:  # such as a full queue, whose status tells the client to try again
            chunk = error_chunk(error)
        except Exception as error:
            log_failure(f"{inference.__qualname__} failed", error)
            chunk = error_chunk(RequestError(f"{type(error).__name__}: {error}", USER_CODE_FAILED))
        return djl_messages.plain_output(chunk)

    @functools.wraps(inference)
    def answer_all(*arguments: Any, **keywords: Any) -> Output:
        if "inputs" in keywords:
            inputs = keywords.pop("inputs")
        else:
            inputs, arguments = arguments[-1], arguments[:-1]  # `self` comes first, if there is one
        call = functools.partial(inference, *arguments, **keywords)
        if not djl_messages.is_dynamic_batch(inputs):
            return answer(call, inputs)
        turn = threading.Lock()

        def answer_in_turn(request: Input) -> list[Chunk]:
            with taking_turn(turn):
                return list(djl_messages.output_to_chunks(answer(call, request)))

        requests = inputs.get_batches()
        with ThreadPoolExecutor(len(requests)) as pool:
            return djl_messages.dynamic_batch_output(pool.map(answer_in_turn, requests))

    return answer_all


def get_torch_dtype_from_str(name: str | None) -> torch.dtype | str | None:
    """Return the torch type for a value of `option.dtype`. None and "auto" stay, as `from_pretrained` takes them."""
    if not name:
        return None
    spelling = name.strip().lower().removeprefix("torch.")
    for torch_name, spellings in {**DTYPE_SPELLINGS, "int8": ("int8",)}.items():
        if spelling in spellings:
            return "auto" if torch_name == "auto" else getattr(torch, torch_name)
    raise ValueError(f"dtype: should be auto, fp32, fp16, bf16 or int8, got {name!r}")


@contextmanager
def _bad_request_as_value_error() -> Iterator[None]:
    """Raise a bad request as the `ValueError` that scripts expect. Other failures keep their status."""
    try:
        yield
    except RequestError as error:
        if error.status != 400:
            raise
        raise ValueError(str(error)) from None
