"""LMI's `@input_formatter` and `@output_formatter`, in their dict-in, dict-out form."""

from __future__ import annotations

import inspect
import runpy
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

from utilities.errors import LoadError, RequestError, log_failure
from utilities.settings import Settings

ROLLING_BATCH_TYPES = ("Input", "RequestOutput", "TextGenerationOutput", "Token")
Function = TypeVar("Function", bound=Callable[..., Any])


def input_formatter(function: Function) -> Function:
    """Marks the function as djl_python's decorator does, and needs no DJL."""
    vars(function)["is_input_formatter"] = True
    return function


def output_formatter(function: Function) -> Function:
    """Marks the function as djl_python's decorator does, and needs no DJL."""
    vars(function)["is_output_formatter"] = True
    return function


@dataclass(frozen=True)
class Hooks:
    for_input: Callable[..., Any] | None = None
    for_output: Callable[[Any], Any] | None = None

    @classmethod
    def load(cls, settings: Settings) -> Hooks:
        """From the option's file, or else from the model.py that DJL runs. Never from the checkpoint's folder."""
        file = settings.path(settings.formatters or "model.py")
        if not (
            settings.formatters or (settings.model_dir and file.is_file() and b"put_formatter" in file.read_bytes())
        ):
            return cls()
        sys.path.append(str(file.parent))  # for the files beside it, as under DJL
        try:
            members = list(runpy.run_path(str(file), run_name="djl_llm_formatters").values())
        except Exception as error:
            hint = ". Without DJL, import the decorators from handlers" if "djl_python" in str(error) else ""
            raise LoadError(
                f"The formatters in {file} cannot be loaded: {type(error).__name__}: {error}{hint}"
            ) from error
        found = cls(_marked(members, "input_formatter"), _marked(members, "output_formatter"))
        if settings.formatters and found == cls():
            raise LoadError(f"option.formatters: {file} has no @input_formatter and no @output_formatter")
        return found

    def format_input(self, body: Any, tokenizer: Any) -> Any:
        if self.for_input is None or not isinstance(body, dict):
            return body
        accepted = inspect.signature(self.for_input).parameters
        takes_it = "tokenizer" in accepted or any(each.kind is each.VAR_KEYWORD for each in accepted.values())
        formatted = _call(self.for_input, body, **{"tokenizer": tokenizer} if takes_it else {})
        if not isinstance(formatted, dict):
            raise RequestError(f"{self.for_input.__name__} should return a dict, got {type(formatted).__name__}", 424)
        return formatted

    def format_output(self, record: Any) -> Any:
        return record if self.for_output is None else _call(self.for_output, record)


def _marked(members: list[Any], mark: str) -> Callable[..., Any] | None:
    found = list({id(each): each for each in members if getattr(each, f"is_{mark}", None) is True}.values())
    if len(found) > 1:
        raise LoadError(f"Only one function may be an @{mark}, got {' and '.join(each.__name__ for each in found)}")
    for function in found:
        first, *others = inspect.signature(function).parameters.values()
        needs_more = any(
            each.default is each.empty and each.kind is each.POSITIONAL_OR_KEYWORD and each.name != "tokenizer"
            for each in others
        )
        if needs_more or getattr(first.annotation, "__name__", first.annotation) in ROLLING_BATCH_TYPES:
            raise LoadError(
                f"The @{mark} {function.__name__} has LMI's rolling-batch form. It should take and return a dict"
            )
    return found[0] if found else None


def _call(function: Callable[..., Any], value: Any, **keywords: Any) -> Any:
    try:
        return function(value, **keywords)
    except (Exception, SystemExit) as error:  # the second would end the engine's thread
        log_failure(f"The formatter {function.__name__} failed", error)
        raise RequestError(f"The formatter {function.__name__} failed: {type(error).__name__}: {error}", 424) from error
