"""Run the lines of an OpenAI batch file for `djl-llm generate`, as a server would. This imports torch."""

from __future__ import annotations

import json
from collections.abc import Generator, Mapping, Sequence
from functools import partial

from handlers.cli.generation_output import Outcome, write_outcomes
from handlers.cli.results_file import ResultsFile
from handlers.hosts.llm import UNLIMITED
from handlers.services.base import BaseService
from handlers.services.families import service_for
from utilities.formats.batch_lines import BatchLine, status_of
from utilities.input_processing import Records
from utilities.types import wait_for_chunks

TOKEN_COUNTS = ("completion_tokens", "output_tokens", "total_tokens")  # the first that a reply's usage has is counted


def run_batch_lines(properties: Mapping[str, str], lines: Sequence[BatchLine], file: ResultsFile | None) -> int:
    """Load the models, write the result of each line that `file` lacks, and return how many of all the lines failed."""
    service = service_for(properties)
    service.initialize({**UNLIMITED, **properties})
    remaining = lines[file.kept_results :] if file else lines
    return write_outcomes(_answer(service, remaining), len(lines), file, service.failure)


def _answer(service: BaseService, lines: Sequence[BatchLine]) -> Generator[Outcome, None, None]:
    if not lines:
        return
    submit = partial(service.submit_body, Records.of_batch_lines(lines))
    for chunk in wait_for_chunks(submit):
        result = json.loads(chunk.data)
        reply = result["response"] and result["response"]["body"]
        usage = reply.get("usage") if isinstance(reply, dict) else None
        tokens = next((usage[key] for key in TOKEN_COUNTS if key in usage), 0) if isinstance(usage, dict) else 0
        yield Outcome(json.dumps(result), status_of(result), tokens)  # in ASCII, which any stdout can take
