"""Import the validators of transformers' config classes without its modelling code.

Llama's config class, among others, imports them. They import the table of activations, to check names against it,
and with that come sympy, accelerate and much of torch.distributed, which take a second.
"""

from __future__ import annotations

import sys
from collections.abc import Iterator, Mapping
from contextlib import suppress
from importlib import import_module
from types import ModuleType
from typing import Any

VALIDATORS = "transformers.utils.type_validators"
ACTIVATIONS = "transformers.activations"


def import_validators() -> None:
    """Import them with a table that imports the real one if it is ever read, so they still check all that they did."""
    if ACTIVATIONS in sys.modules or VALIDATORS in sys.modules:
        return
    placeholder = sys.modules[ACTIVATIONS] = ModuleType(ACTIVATIONS)
    vars(placeholder).update(ACT2FN=_LazyActivations())
    try:
        with suppress(ImportError):  # transformers 4 has none. If a later one needs more, its classes import them.
            import_module(VALIDATORS)
    finally:
        del sys.modules[ACTIVATIONS]


class _LazyActivations(Mapping[str, Any]):
    def __getitem__(self, name: str) -> Any:
        return import_module(ACTIVATIONS).ACT2FN[name]

    def __contains__(self, name: object) -> bool:
        return name in import_module(ACTIVATIONS).ACT2FN

    def __iter__(self) -> Iterator[str]:
        yield from import_module(ACTIVATIONS).ACT2FN

    def __len__(self) -> int:
        return len(import_module(ACTIVATIONS).ACT2FN)
