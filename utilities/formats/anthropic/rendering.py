"""Write a message, or the events that build it."""

from __future__ import annotations

from base64 import b64encode
from hashlib import sha256
from typing import Any, ClassVar

from pydantic_core import from_json, to_json

from utilities.errors import RequestError
from utilities.formats.anthropic.parsing import MessagesParameters
from utilities.formats.blocks import Block, BlockRenderer, Record
from utilities.formats.outputs import OutputGroups, PartKind, SequenceOutput
from utilities.formats.overflow import in_anthropic_words

ERROR_TYPES = {
    400: "invalid_request_error",
    401: "authentication_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    503: "overloaded_error",
    504: "timeout_error",
}
STOP_REASONS = {"eos_token": "end_turn", "length": "max_tokens", "stop_sequence": "stop_sequence"}
# For each kind of block, the type of its deltas and the key of their text.
DELTAS = {
    "thought": ("thinking_delta", "thinking"),
    "text": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}


class MessagesRenderer(BlockRenderer):
    """Writes a message with its content blocks, or the events that build it."""

    ID_PREFIXES: ClassVar[dict[PartKind, str]] = {"thought": "", "text": "", "call": "toolu_"}
    parameters: MessagesParameters

    @staticmethod
    def render_error(error: RequestError) -> tuple[int, Any]:
        details = {"type": ERROR_TYPES.get(error.status, "api_error"), "message": in_anthropic_words(error)}
        return error.status, {"type": "error", "error": details}

    def render_stream_end(self, outputs: OutputGroups) -> list[Any]:
        output = outputs[0][0]
        return [
            {"type": "message_delta", "delta": self._render_stop(output), "usage": self._render_usage(output)},
            {"type": "message_stop"},
        ]

    def _render_whole(self, output: SequenceOutput) -> Record:
        content = [_render_block(block, block.part.text) for block in self.blocks]
        return self._render_empty_message(output) | {"content": content} | self._render_stop(output)

    def _render_empty_message(self, output: SequenceOutput) -> Record:
        return {
            "id": f"msg_{self.request_id}",
            "type": "message",
            "role": "assistant",
            "model": self.parameters.model or self.model_info.settings.model_name,
            "content": [],
            "stop_reason": None,
            "stop_sequence": None,
            "usage": self._render_usage(output),
        }

    def _render_stop(self, output: SequenceOutput) -> Record:
        reason = output.finish_reason or "eos_token"
        if output.stop_string in self.model_info.chat_template.stops:  # it stands in for an EOS token
            reason = "eos_token"
        if reason == "eos_token" and any(block.part.kind == "call" for block in self.blocks):
            return {"stop_reason": "tool_use", "stop_sequence": None}
        stop_sequence = output.stop_string if reason == "stop_sequence" else None
        return {"stop_reason": STOP_REASONS[reason], "stop_sequence": stop_sequence}

    def _render_usage(self, output: SequenceOutput) -> Record:
        """As at Anthropic, `input_tokens` leaves out those that came from the cache.

        The client's tool runner asks us to store its conversation as a thread. DJL would replace the body of the error
        that declines that. So the usage says that another model stood in, which makes the client send everything again.
        """
        usage: Record = {
            "input_tokens": output.prompt_length - output.cached_tokens,
            "cache_creation_input_tokens": 0,
            "cache_read_input_tokens": output.cached_tokens,
            "output_tokens": output.token_count,
        }
        if "thread" in self.parameters.unknown:
            usage["iterations"] = [{"type": "fallback_message", "model": self.model_info.settings.model_name, **usage}]
        return usage | {"output_tokens_details": {"thinking_tokens": output.reasoning_token_count}}

    def _render_stream_start(self, output: SequenceOutput) -> list[Record]:
        return [{"type": "message_start", "message": self._render_empty_message(output)}]

    def _render_block_start(self, block: Block) -> list[Record]:
        return [{"type": "content_block_start", "index": block.index, "content_block": _render_block(block, "")}]

    def _render_block_delta(self, block: Block, text: str) -> Record:
        kind, key = DELTAS[block.part.kind]
        return {"type": "content_block_delta", "index": block.index, "delta": {"type": kind, key: text}}

    def _render_block_end(self, block: Block, is_cut_short: bool) -> list[Record]:
        stop = {"type": "content_block_stop", "index": block.index}
        if block.part.kind != "thought":
            return [stop]
        delta = {"type": "signature_delta", "signature": _sign(block.part.text)}
        return [{"type": "content_block_delta", "index": block.index, "delta": delta}, stop]


def _sign(thought: str) -> str:
    """Return a thought's signature, without which some clients do not send it back. We never check one."""
    return b64encode(sha256(thought.encode()).digest()).decode()


def _render_block(block: Block, text: str) -> Record:
    if block.part.kind == "thought":
        return {"type": "thinking", "thinking": text, "signature": _sign(text) if text else ""}
    if block.part.kind == "text":
        return {"type": "text", "text": text}
    arguments = from_json(text or "{}", allow_partial=True)  # a call that was cut short has the ones that are whole
    arguments = from_json(to_json(arguments, inf_nan_mode="strings"))  # 1e999 is valid JSON, and infinity is not
    return {"type": "tool_use", "id": block.id, "name": block.part.name, "input": arguments}
