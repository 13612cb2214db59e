"""Describe this checkout's public names, commands, options and metrics as data.

A parameter or a flag without a "default" is required.
"""

import inspect
import pkgutil
from enum import EnumMeta
from typing import get_args, get_type_hints

import typer
from prometheus_client.parser import text_string_to_metric_families

from handlers.cli import app
from utilities.settings import Settings

VARIADIC = {inspect.Parameter.VAR_POSITIONAL: "*", inspect.Parameter.VAR_KEYWORD: "**"}


def signature_of(name):
    """Describe the parameters of the callable at a dotted name. Anything else that is there gives None."""
    found = pkgutil.resolve_name(name)
    if not callable(found):
        return None
    described = {}
    for place, each in enumerate(inspect.signature(found).parameters.values()):
        if each.kind in VARIADIC:
            described[VARIADIC[each.kind]] = {"default": "empty"}
            continue
        described[each.name] = {} if each.default is each.empty else {"default": repr(each.default)}
        if each.kind != each.KEYWORD_ONLY:
            described[each.name]["place"] = place
        if each.kind != each.POSITIONAL_ONLY:
            described[each.name]["by_name"] = True
    return described


def commands():
    return {name: _parameters_of(command) for name, command in typer.main.get_command(app).commands.items()}


def _parameters_of(command):
    """Describe the arguments by their place, and the flags by each of their spellings."""
    arguments = [each for each in command.params if each.param_type_name == "argument"]
    flags = [each for each in command.params if each.param_type_name == "option"]
    named = {f"argument {place}": each for place, each in enumerate(arguments, start=1)}
    named |= {spelling: each for each in flags for spelling in each.opts + each.secondary_opts}
    annotations = get_type_hints(inspect.unwrap(command.callback))
    return {name: _describe(each, annotations[each.name]) for name, each in named.items()}


def _describe(parameter, annotation):
    facts = {} if parameter.required else {"default": getattr(parameter.default, "value", parameter.default)}
    traits = {
        "takes_no_value": getattr(parameter, "is_flag", False),
        "repeatable": parameter.multiple,
        "variable": parameter.envvar,
        "choices": dict.fromkeys(_words_in(annotation), True),  # as keys, since more may be added
    }
    return facts | {name: trait for name, trait in traits.items() if trait}


def option_defaults():
    """Give each option's default. One that depends on the machine is only named."""
    return {name: {} if each.default_factory else {"default": each.default} for name, each in _options()}


def option_words():
    """Give the words that an option takes, where it has a list of them."""
    return {name: words for name, each in _options() if (words := _words_in(each.annotation))}


def _options():
    return Settings.model_fields.items()


def _words_in(annotation):
    if isinstance(annotation, str):
        return [annotation]
    if isinstance(annotation, EnumMeta):
        return [each.value for each in annotation]
    return [word for each in get_args(annotation) for word in _words_in(each)]


def metrics_of(server):
    """Give the type and the labels of each series at /metrics."""
    server.post({})  # errors have no series until there is one
    return {
        sample.name: {"type": family.type, "labels": dict.fromkeys(sample.labels, True)}
        for family in text_string_to_metric_families(server.client.get("/metrics").text)
        for sample in family.samples
        if not sample.name.endswith("_created")  # prometheus-client's own
    }
