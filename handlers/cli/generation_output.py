"""Write the results of `djl-llm generate` as they come, to stdout or to its file, under a progress bar."""

from __future__ import annotations

import errno
import sys
import time
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import Future, wait
from contextlib import closing, contextmanager, suppress
from typing import NamedTuple

from rich.progress import MofNCompleteColumn, Progress

from handlers.cli.common import console
from handlers.cli.results_file import ResultsFile
from utilities.errors import LoadError, RequestError

SERVER_FAULTS = (500, 503)
FAILURE_SECONDS = 0.5  # a model that is lost fails its requests a moment before it says so


class Outcome(NamedTuple):
    """What came of one row of the input."""

    line: str  # as JSON
    status: int
    tokens: int
    show: Callable[[], None] | None = None  # prints it for a person, in place of the line


def write_outcomes(
    outcomes: Generator[Outcome, None, None], total: int, file: ResultsFile | None, model_lost: Future[RequestError]
) -> int:
    """Write the results that follow those which `file` kept, and return how many of all `total` rows failed."""
    started = time.perf_counter()
    written, failures, tokens = (file.kept_results, file.kept_failures, 0) if file else (0, 0, 0)
    progress = Progress(
        *Progress.get_default_columns(),
        MofNCompleteColumn(),
        console=console,
        transient=True,
        redirect_stdout=sys.stdout.isatty(),  # so that what goes to the terminal appears above the bar
        disable=not console.is_terminal,
    )
    if file:
        with writing_output("No result was added", is_stdout=False):
            file.begin()
    with progress, closing(outcomes):
        task = progress.add_task("Generating", total=total, completed=written)
        for outcome in outcomes:
            what_is_kept = f"It has the results of the first {written} of {total} prompts"
            # Every later row would fail too, and a resumed run would take those for done.
            if file and outcome.status in SERVER_FAULTS and wait([model_lost], FAILURE_SECONDS).done:
                raise LoadError(f"{model_lost.result()}. The output is unfinished. {what_is_kept}")
            with writing_output(what_is_kept, is_stdout=not file):
                _write(outcome, file)
            written, failures, tokens = written + 1, failures + (outcome.status != 200), tokens + outcome.tokens
            progress.advance(task)
    print_summary(tokens, started, f". {failures} of {total} prompts failed" if failures else "")
    return failures


def print_summary(tokens: int, started: float, ending: str = "") -> None:
    """Print the speed since `started`, which is a time of `time.perf_counter`."""
    seconds = time.perf_counter() - started
    console.print(f"{tokens} tokens in {seconds:.2f} s: {tokens / seconds:.1f} tokens/s{ending}", style="dim")


@contextmanager
def writing_output(what_is_kept: str, is_stdout: bool = True) -> Iterator[None]:
    """Turn a failure to write, as on a full disk, into a `LoadError`."""
    try:
        yield
    except OSError as error:
        if error.errno == errno.EPIPE:  # the reader has had enough, which is no fault
            raise
        if is_stdout:
            with suppress(OSError):
                sys.stdout.close()  # or Python would try the same write again as it exits
        raise LoadError(f"The output cannot be written: {error.strerror}. {what_is_kept}") from None


def _write(outcome: Outcome, file: ResultsFile | None) -> None:
    if file:
        file.append(outcome.line)
    elif outcome.show:
        outcome.show()
    else:
        print(outcome.line, flush=True)
