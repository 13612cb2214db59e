"""Choose a request's formatters, and how they are called. With `option.lmi_compat`, both are as in LMI's handler."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from utilities.formats.base import Body, Format
from utilities.formats.completions import CompletionRenderer
from utilities.formats.lmi_vllm import LMI_VLLM
from utilities.formats.openai import END_OF_STREAM
from utilities.formats.outputs import Update
from utilities.formats.request import ModelInfo, ParsedRequest
from utilities.formatters.hooks import Formatters
from utilities.output_formatting import ChunkEncoder, frame


def take_adapter(body: Body) -> tuple[Body, str | None]:
    """Return the body without the one adapter that it names, and that name.

    LMI reads it before the input formatter runs, so formatters that were written for LMI do not pass it on.
    """
    if isinstance(body, str) or not isinstance(body.get("adapters"), str):
        return body, None
    return {key: value for key, value in body.items() if key != "adapters"}, body["adapters"]


def formatters_for(adapters: Sequence[str], model_formatters: Formatters, model_info: ModelInfo) -> Formatters:
    """Return the formatters for a request. If all its prompts use one adapter, that adapter's own come first."""
    if not model_info.settings.lmi_compat or len(set(adapters)) != 1:
        return model_formatters
    if not adapters[0]:  # "" stands for the base model
        return model_formatters
    return model_formatters.overridden_by(model_info.find_adapter(adapters[0]).formatters)


def choose_encoder(
    wire_format: Format, parsed: ParsedRequest, model_formatters: Formatters, model_info: ModelInfo, request_id: str
) -> ChunkEncoder:
    """Return what writes the response. LMI gives an output formatter vLLM's own replies, even for `inputs`."""
    formatters = formatters_for(parsed.adapters, model_formatters, model_info)
    formats_as_lmi = model_info.settings.lmi_compat and formatters.for_output is not None
    renderer = CompletionRenderer if formats_as_lmi and wire_format is LMI_VLLM else wire_format.renderer
    encoder = SseFormatterEncoder if formats_as_lmi and parsed.framing in ("jsonlines", "sse") else ChunkEncoder
    return encoder(renderer(parsed, model_info, request_id), formatters.format_output)


class SseFormatterEncoder(ChunkEncoder):
    """Gives the output formatter each record of a stream as a server-sent event, and sends whatever it returns."""

    def _frame_record(self, record: Any, may_be_large: bool) -> str:
        formatted = self._format_output(frame(record, "sse", may_be_large))
        if isinstance(formatted, str) and self._parsed.framing != "sse":
            return formatted + "\n"  # it keeps the blank line that ends an event
        return frame(formatted, self._parsed.framing, may_be_large)

    def _render(self, update: Update) -> list[Any]:
        records = super()._render(update)
        if update.final_outputs is not None and END_OF_STREAM not in records:
            records.append(END_OF_STREAM)
        return records
