"""Call functions before and after DJL sends an `Output`. Its `send` is the only place where DJL shows us its socket."""

from __future__ import annotations

import socket
from collections.abc import Callable, Sequence
from functools import cache
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from djl_python import Output

Callback = Callable[[socket.socket], object]


def with_callbacks(output: Output, *, before: Sequence[Callback] = (), after: Sequence[Callback] = ()) -> Output:
    """Return a copy of `output` that calls these, and any that it had. The copy shares its properties and content."""
    copy = object.__new__(_subclass(output.__class__))
    vars(copy).update(vars(output))
    copy.djl_llm_before += tuple(before)
    copy.djl_llm_after += tuple(after)
    return copy


@cache
def _subclass(output_class: type[Output]) -> type[Output]:
    """Subclass `Output`, or a user's subclass of it."""

    class OutputWithCallbacks(output_class):  # type: ignore[misc]
        djl_llm_before: tuple[Callback, ...] = ()  # named so as not to clash with a user's own attributes
        djl_llm_after: tuple[Callback, ...] = ()

        def send(self, connection: socket.socket) -> None:
            for callback in self.djl_llm_before:
                callback(connection)
            super().send(connection)
            for callback in self.djl_llm_after:
                callback(connection)

    return output_class if hasattr(output_class, "djl_llm_before") else OutputWithCallbacks
