"""Find and apply a user's `@input_formatter` and `@output_formatter`, in the form that LMI's vLLM handler has."""

from __future__ import annotations

import inspect
import runpy
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel

from utilities.checkpoint.containment import is_trusted
from utilities.errors import LoadError, RequestError, log_failure
from utilities.formatters.arguments import with_attributes
from utilities.settings import Settings
from utilities.system.interpreter import OUR_PACKAGES

USER_CODE_FAILED = 424  # the status that DJL gives to a failure in the user's code
# LMI's rolling-batch formatters annotate their first parameter with one of these.
ROLLING_BATCH_TYPES = ("Input", "RequestOutput", "TextGenerationOutput", "Token")

Function = TypeVar("Function", bound=Callable[..., Any])


def input_formatter(function: Function) -> Function:
    """Mark a function that rewrites each request's body. The mark is the one that `djl_python`'s decorator sets."""
    vars(function)["is_input_formatter"] = True
    return function


def output_formatter(function: Function) -> Function:
    """Mark a function that rewrites each reply or streamed record. The mark is the one that `djl_python` sets."""
    vars(function)["is_output_formatter"] = True
    return function


@dataclass(frozen=True)
class Formatters:
    """The user's formatters. Either may be absent."""

    for_input: Callable[..., Any] | None = None
    for_output: Callable[[Any], Any] | None = None

    @classmethod
    def load(cls, settings: Settings) -> Formatters:
        """Find the formatters in the file that `option.formatters` names, or else in the model directory's model.py.

        As under DJL, any marked function among the file's global names counts, wherever it was defined. A model.py
        that merely lies in a checkpoint's folder is never run.
        """
        if settings.formatters:
            file = settings.path(settings.formatters)
            formatters = cls._from_namespace(_load_namespace(file))
            if formatters.for_input is None and formatters.for_output is None:
                raise LoadError(f"option.formatters: {file} has no @input_formatter and no @output_formatter")
            return formatters

        file = settings.path("model.py")
        if not (settings.model_dir and file.is_file()):
            return cls()
        return cls._from_namespace(_load_namespace(file))

    @classmethod
    def load_for_adapter(cls, file: Path, settings: Settings) -> Formatters:
        """Find the formatters in an adapter's own model.py, which is run only if it is trusted."""
        if not is_trusted(file.parent, settings):
            raise LoadError(
                f"{file} is code from outside the model directory. If you trust it, set option.trust_remote_code=true"
            )
        return cls._from_namespace(_load_namespace(file))

    def overridden_by(self, other: Formatters) -> Formatters:
        return Formatters(other.for_input or self.for_input, other.for_output or self.for_output)

    @classmethod
    def _from_namespace(cls, namespace: Mapping[str, Any]) -> Formatters:
        return cls(_find_formatter(namespace, "input_formatter"), _find_formatter(namespace, "output_formatter"))

    def format_input(self, body: Any, tokenizer: Any) -> Any:
        """Return the request's body as the input formatter rewrites it. Only JSON objects are passed to it."""
        if self.for_input is None or not isinstance(body, dict):
            return body
        keywords = {"tokenizer": tokenizer} if _accepts_tokenizer(self.for_input) else {}
        formatted = _call_formatter(self.for_input, body, **keywords)
        if not isinstance(formatted, dict):
            message = f"{_name(self.for_input)} should return a dict, got {type(formatted).__name__}"
            raise RequestError(message, USER_CODE_FAILED)
        return formatted

    def format_output(self, record: Any) -> Any:
        """Return a whole reply, or one record of a stream, as the output formatter rewrites it."""
        if self.for_output is None:
            return record
        formatted = _call_formatter(self.for_output, with_attributes(record))
        return formatted.model_dump(mode="json") if isinstance(formatted, BaseModel) else formatted


def _load_namespace(file: Path) -> Mapping[str, Any]:
    """Return a Python file's global names. The file is run only if this process has not imported it.

    DJL imports model.py before its first call, in every mode and whatever the entry point. The module's name differs
    between DJL's versions, so it is recognised by its file.
    """
    for module in reversed(list(sys.modules.values())):
        namespace = getattr(module, "__dict__", {})  # reading `__file__` itself can make a lazy module import things
        module_file = namespace.get("__file__")
        if isinstance(module_file, str) and _is_same_file(Path(module_file), file):
            return namespace

    sys.path.append(str(file.parent))  # so that it can import the files beside it, as under DJL
    try:
        return runpy.run_path(str(file), run_name="djl_llm_formatters")
    except Exception as error:
        reason = f"{type(error).__name__}: {error}{_import_hint(file, error)}"
        raise LoadError(f"The formatters in {file} cannot be loaded: {reason}") from error


def _is_same_file(first: Path, second: Path) -> bool:
    return first.name == second.name and first.resolve() == second.resolve()


def _import_hint(file: Path, error: Exception) -> str:
    """Return the remedy for a known cause of a failed import, or an empty string."""
    if "djl_python" in str(error):
        return ". Without DJL, import the decorators from handlers"
    if isinstance(error, ImportError) and error.name in OUR_PACKAGES:
        neighbor = file.with_name(f"{error.name}.py")
        if neighbor.is_file():
            return f". Rename {neighbor}, because djl-llm-handlers has a package of that name"
    return ""


def _find_formatter(namespace: Mapping[str, Any], decorator: str) -> Callable[..., Any] | None:
    """Return the one function that carries the decorator's mark, if there is one."""
    marked = [value for value in namespace.values() if getattr(value, f"is_{decorator}", None) is True]
    functions = list({id(function): function for function in marked}.values())  # one may have several names
    if not functions:
        return None
    if len(functions) > 1:
        raise LoadError(f"Only one function may be an @{decorator}, got {' and '.join(map(_name, functions))}")
    formatter: Callable[..., Any] = functions[0]
    _check_signature(formatter, decorator)
    return formatter


def _check_signature(formatter: Callable[..., Any], decorator: str) -> None:
    """Refuse a formatter that cannot be called with a dict."""
    parameters = list(inspect.signature(formatter).parameters.values())
    if not parameters:
        raise LoadError(f"The @{decorator} {_name(formatter)} has no parameter. It should take and return a dict")
    first, *others = parameters
    first_type = getattr(first.annotation, "__name__", first.annotation)  # an annotation may be a string
    needs_more_arguments = any(
        other.default is other.empty and other.kind is other.POSITIONAL_OR_KEYWORD and other.name != "tokenizer"
        for other in others
    )
    if needs_more_arguments or first_type in ROLLING_BATCH_TYPES:
        raise LoadError(
            f"The @{decorator} {_name(formatter)} has LMI's rolling-batch form. It should take and return a dict"
        )


def _accepts_tokenizer(formatter: Callable[..., Any]) -> bool:
    parameters = inspect.signature(formatter).parameters.values()
    return any(parameter.name == "tokenizer" or parameter.kind is parameter.VAR_KEYWORD for parameter in parameters)


def _call_formatter(formatter: Callable[..., Any], value: Any, **keywords: Any) -> Any:
    """Call a formatter, and turn whatever it raises into a failure of this one request."""
    try:
        return formatter(value, **keywords)
    except (Exception, SystemExit) as error:  # SystemExit would end a thread that serves other requests too
        failure = f"The formatter {_name(formatter)} failed"
        log_failure(failure, error)
        raise RequestError(f"{failure}: {type(error).__name__}: {error}", USER_CODE_FAILED) from error


def _name(formatter: Callable[..., Any]) -> str:
    return getattr(formatter, "__name__", type(formatter).__name__)
