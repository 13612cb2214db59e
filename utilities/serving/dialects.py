"""The two ways in which a service speaks its formats and calls formatters: ours, and that of `option.lmi_compat`.

Everything that the option changes is in `LmiDialect`, which follows LMI's vLLM handler.
"""

from __future__ import annotations

import logging
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from utilities.formats.base import Body, Format, Parser, Renderer
from utilities.formats.chat import CHAT
from utilities.formats.completions import COMPLETIONS, CompletionRenderer
from utilities.formats.jumpstart import DIALOGS
from utilities.formats.lmi import LMI
from utilities.formats.lmi_vllm import LMI_VLLM, LmiVllmRenderer
from utilities.formats.openai import END_OF_STREAM
from utilities.formats.outputs import Update
from utilities.formats.request import ModelInfo, ParsedRequest
from utilities.formats.tgi import TGI
from utilities.formatters.hooks import Formatters
from utilities.output_formatting import ChunkEncoder, frame
from utilities.settings import Settings
from utilities.types import Route

logger = logging.getLogger(__name__)


def dialect_for(settings: Settings) -> Dialect:
    return LmiDialect() if settings.lmi_compat else Dialect()


class Dialect:
    """The default dialect, in which formats are unchanged, and adapters have no formatters."""

    def load_adapter_formatters(self, file: Path, settings: Settings) -> Formatters:
        """Return the formatters of an adapter that has a model.py."""
        logger.warning("%s is not run. Set option.lmi_compat=true to use an adapter's own formatters.", file)
        return Formatters()

    def take_adapter(self, body: Body, in_header: str | None) -> tuple[Body, str | None]:
        """Return the body for the input formatter, and the adapter that is known before that runs."""
        return body, in_header

    def formatters_for(self, adapters: Sequence[str], formatters: Formatters, model_info: ModelInfo) -> Formatters:
        """Return the formatters for a request whose prompts use these adapters. `formatters` are the model's."""
        return formatters

    def adapt_format(self, wire_format: Format) -> Format:
        return wire_format

    def encoder(self, renderer: Renderer, formatters: Formatters) -> ChunkEncoder:
        """Return what writes the response."""
        return ChunkEncoder(renderer, formatters.format_output)


class LmiDialect(Dialect):
    """Speaks the formats and calls the formatters as LMI's vLLM handler does."""

    def load_adapter_formatters(self, file: Path, settings: Settings) -> Formatters:
        return Formatters.load_for_adapter(file, settings)

    def take_adapter(self, body: Body, in_header: str | None) -> tuple[Body, str | None]:
        """LMI reads the body's adapter first, so formatters that were written for LMI do not pass it on."""
        if in_header or isinstance(body, str) or not isinstance(body.get("adapters"), str):
            return body, in_header
        return {key: value for key, value in body.items() if key != "adapters"}, body["adapters"]

    def formatters_for(self, adapters: Sequence[str], formatters: Formatters, model_info: ModelInfo) -> Formatters:
        """If all the prompts use one adapter, its own formatters come first."""
        if len(set(adapters)) != 1 or not adapters[0]:  # "" stands for the base model
            return formatters
        return formatters.overridden_by(model_info.find_adapter(adapters[0]).formatters)

    def adapt_format(self, wire_format: Format) -> Format:
        if wire_format in (CHAT, COMPLETIONS):
            return wire_format.wrapped(_stream_as_json_lines)
        if wire_format in (LMI, TGI, DIALOGS):
            return (LMI_VLLM if wire_format is LMI else wire_format).wrapped(_stream_only_if_asked)
        return wire_format

    def encoder(self, renderer: Renderer, formatters: Formatters) -> ChunkEncoder:
        """LMI gives an output formatter vLLM's own replies, even for `inputs`."""
        if formatters.for_output is None:
            return super().encoder(renderer, formatters)
        if isinstance(renderer, LmiVllmRenderer):
            renderer = CompletionRenderer(renderer.parsed, renderer.model_info, renderer.request_id)
        encoder_class = SseFormatterEncoder if renderer.parsed.framing in ("jsonlines", "sse") else ChunkEncoder
        return encoder_class(renderer, formatters.format_output)


def _stream_as_json_lines(parse: Parser, body: Any, model_info: ModelInfo, route: Route) -> ParsedRequest:
    parsed = parse(body, model_info, route)
    keeps_framing = not parsed.streams or model_info.settings.output_formatter == "sse"
    return parsed if keeps_framing else replace(parsed, framing="jsonlines")


def _stream_only_if_asked(parse: Parser, body: Mapping[str, Any], model_info: ModelInfo, route: Route) -> ParsedRequest:
    """Keep `option.output_formatter` from making a stream of a body that does not say."""
    return parse({**body, "stream": False} if body.get("stream") is None else body, model_info, route)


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
