"""Write a response, or the events that build it."""

from __future__ import annotations

import threading
import time
from itertools import count
from typing import Any, ClassVar

from utilities.errors import RequestError
from utilities.formats.base import new_id
from utilities.formats.blocks import Block, BlockRenderer, Record
from utilities.formats.openai import OpenAiRenderer
from utilities.formats.outputs import Delta, OutputGroups, PartKind, SequenceOutput
from utilities.formats.request import ModelInfo
from utilities.formats.responses.items import pack
from utilities.formats.responses.parsing import ENCRYPTED_THOUGHTS, ResponsesParameters, ResponsesRequest
from utilities.formats.responses.tools import HostedTool, InputReader

TEXT_EVENTS = {"thought": "reasoning_text", "text": "output_text", "call": "function_call_arguments"}
NOTHING_YET: Record = {"content": [], "summary": [], "arguments": "", "input": ""}  # in an item that has just begun


class PreviousResponseNotFoundError(RequestError):
    """`previous_response_id` names no stored response. Clients that see its code send the whole conversation again."""

    CODE = "previous_response_not_found"


class ResponsesRenderer(BlockRenderer):
    """Writes a response with one output item for each block, or the numbered events that build it."""

    ID_PREFIXES: ClassVar[dict[PartKind, str]] = {"thought": "rs_", "text": "msg_", "call": "fc_"}
    parsed: ResponsesRequest
    parameters: ResponsesParameters

    def __init__(self, parsed: ResponsesRequest, model_info: ModelInfo, request_id: str) -> None:
        super().__init__(parsed, model_info, request_id)
        self._id = new_id("resp_")  # not the request's id, which a client can choose
        self._created = int(time.time())
        self._event_numbers = count()
        self._input_reader = InputReader()  # of the latest call
        self._store = parsed.store  # None once the response will not be stored again
        self._storing = threading.RLock()

    @staticmethod
    def render_error(error: RequestError) -> tuple[int, Any]:
        status, body = OpenAiRenderer.render_error(error)
        if isinstance(error, PreviousResponseNotFoundError):
            body["error"] |= {"param": "previous_response_id", "code": error.CODE}
        return status, body

    def render_stream_error(self, error: RequestError) -> tuple[int, Any]:
        """OpenAI's client raises only for an event that has the key `error`, so the event has that as well."""
        status, body = self.render_error(error)
        return status, self._event("error", code=body["error"]["type"], message=str(error), param=None, **body)

    def render_delta(self, output: SequenceOutput, delta: Delta) -> list[Any]:
        if self.parameters.asks_for_compaction:  # its one item comes at the end
            return self._render_stream_start(output) if output.token_count == 1 else [self._event("keepalive")]
        return super().render_delta(output, delta)

    def render_stream_end(self, outputs: OutputGroups) -> list[Any]:
        response = self._render_whole(outputs[0][0])
        unsent = response["output"] if self.parameters.asks_for_compaction else []
        events = [
            self._event(f"response.output_item.{stage}", output_index=0, item=item)
            for item in unsent
            for stage in ("added", "done")
        ]
        return [*events, self._event(f"response.{response['status']}", response=response)]

    def close(self) -> None:
        """Store what there is of a stream that ended early, since its client may refer to the items it has seen."""
        with self._storing:
            if self.blocks:
                self.store_so_far("cancelled")
            self.stop_storing()

    def store_so_far(self, status: str) -> None:
        with self._storing:
            if self._store:
                items = self._render_items(is_cut_short=True)
                self._store(self._render_empty_response() | {"status": status, "output": items})

    def stop_storing(self) -> None:
        with self._storing:
            self._store = None

    def _announce(self, sent_id: str) -> None:
        if self.parsed.open_streams is not None:
            self.parsed.open_streams[sent_id] = self

    def _render_whole(self, output: SequenceOutput) -> Record:
        is_cut_short = self._is_cut_short(output)
        if self.parameters.asks_for_compaction:
            items = [{"type": "compaction", "id": new_id("cmp_"), "encrypted_content": pack(output.text)}]
        else:
            items = self._render_items(is_cut_short)
        response = self._render_empty_response() | {
            "status": "incomplete" if is_cut_short else "completed",
            "incomplete_details": {"reason": "max_output_tokens"} if is_cut_short else None,
            "output": items,
            "usage": {
                "input_tokens": output.prompt_length,
                "input_tokens_details": {"cached_tokens": output.cached_tokens, "cache_write_tokens": 0},
                "output_tokens": output.token_count,
                "output_tokens_details": {"reasoning_tokens": output.reasoning_token_count},
                "total_tokens": output.prompt_length + output.token_count,
            },
        }
        return self._end(response)

    def _end(self, response: Record) -> Record:
        """Store the response before it is sent, so that the next request finds it. It says whether it was stored."""
        with self._storing:
            is_stored = self._store is not None and self._store(response)
            self.stop_storing()
        return response | {"store": is_stored}

    def _render_empty_response(self) -> Record:
        """Return the response as it is before any output. It repeats the request's settings."""
        parameters = self.parameters
        return {
            "id": self._id,
            "object": "response",
            "created_at": self._created,
            "status": "in_progress",
            "error": None,
            "incomplete_details": None,
            "model": parameters.model or self.model_info.settings.model_name,
            "output": [],
            "usage": None,
            "instructions": parameters.instructions,
            "max_output_tokens": parameters.max_new_tokens,
            "metadata": parameters.metadata,
            "parallel_tool_calls": parameters.parallel_tool_calls,
            "previous_response_id": parameters.previous_response_id,
            "reasoning": {"effort": parameters.effort, "summary": parameters.reasoning.summary},
            "store": self.parsed.store is not None,
            "temperature": parameters.sampling(0).temperature,
            "text": {"format": parameters.text_format or {"type": "text"}},
            "tool_choice": parameters.tool_choice,
            "tools": [tool.model_dump() for tool in parameters.tools if not isinstance(tool, HostedTool)],
            "top_p": parameters.top_p,
        }

    def _render_items(self, is_cut_short: bool) -> list[Record]:
        return [self._render_item(block, is_cut_short and block is self.blocks[-1]) for block in self.blocks]

    def _render_item(self, block: Block, is_cut_short: bool) -> Record:
        item = {"id": block.id, "status": "incomplete" if is_cut_short else "completed"}
        text = block.part.text
        if block.part.kind == "text":
            return {"type": "message", **item, "role": "assistant", "content": [_render_part(block)]}
        if block.part.kind == "thought":
            summary = [_summary_part(text)] if self._has_summary(block) else []
            is_packed = self.parsed.store is None or ENCRYPTED_THOUGHTS in self.parameters.include
            packed = {"encrypted_content": pack(text)} if is_packed and self.parsed.may_pack else {}
            return {"type": "reasoning", **item, "summary": summary, "content": [_render_part(block)], **packed}
        callee = self.parsed.toolbox.callees[block.part.name or ""]
        item |= {"call_id": block.id.replace("fc_", "call_"), "name": callee.name}
        if callee.namespace:
            item["namespace"] = callee.namespace
        if callee.is_custom:
            return {"type": "custom_tool_call", **item, "input": InputReader().feed(text)}
        return {"type": "function_call", **item, "arguments": text}

    def _has_summary(self, block: Block) -> bool:
        return block.part.kind == "thought" and self.parsed.repeats_thought_as_summary

    def _is_custom_call(self, block: Block) -> bool:
        return block.part.name is not None and self.parsed.toolbox.callees[block.part.name].is_custom

    def _render_stream_start(self, output: SequenceOutput) -> list[Record]:
        self._announce(self._id)
        response = self._render_empty_response()
        return [self._event(kind, response=response) for kind in ("response.created", "response.in_progress")]

    def _render_block_start(self, block: Block) -> list[Record]:
        self._announce(block.id)
        self._input_reader = InputReader()
        item = self._render_item(block, is_cut_short=False) | {"status": "in_progress"}
        item.pop("encrypted_content", None)
        item |= {key: empty for key, empty in NOTHING_YET.items() if key in item}
        events = [self._event("response.output_item.added", output_index=block.index, item=item)]
        if block.part.kind != "call":
            events.append(self._item_event("content_part.added", block, part=_render_part(block) | {"text": ""}))
        if self._has_summary(block):
            events.append(self._summary_event("part.added", block, part=_summary_part("")))
        return events

    def _render_growth(self, block: Block) -> list[Record]:
        events = super()._render_growth(block)
        if events and self._has_summary(block):
            events.append(self._summary_event("text.delta", block, delta=events[0]["delta"]))
        return events

    def _render_block_delta(self, block: Block, text: str) -> Record:
        if self._is_custom_call(block):
            return self._item_event("custom_tool_call_input.delta", block, delta=self._input_reader.feed(text))
        return self._text_event("delta", block, delta=text)

    def _render_block_end(self, block: Block, is_cut_short: bool) -> list[Record]:
        item, text = self._render_item(block, is_cut_short), block.part.text
        if self._is_custom_call(block):
            events = [self._item_event("custom_tool_call_input.done", block, input=item["input"])]
        elif block.part.kind == "call":
            events = [self._text_event("done", block, name=item["name"], arguments=text)]
        else:
            events = [
                self._text_event("done", block, text=text),
                self._item_event("content_part.done", block, part=_render_part(block)),
            ]
        if self._has_summary(block):
            events.append(self._summary_event("text.done", block, text=text))
            events.append(self._summary_event("part.done", block, part=_summary_part(text)))
        return [*events, self._event("response.output_item.done", output_index=block.index, item=item)]

    def _text_event(self, stage: str, block: Block, **fields: Any) -> Record:
        logprobs: Record = {"logprobs": []} if block.part.kind == "text" else {}
        return self._item_event(f"{TEXT_EVENTS[block.part.kind]}.{stage}", block, **fields, **logprobs)

    def _item_event(self, kind: str, block: Block, **fields: Any) -> Record:
        part = {} if block.part.kind == "call" else {"content_index": 0}
        return self._event(f"response.{kind}", item_id=block.id, output_index=block.index, **part, **fields)

    def _summary_event(self, kind: str, block: Block, **fields: Any) -> Record:
        place = {"item_id": block.id, "output_index": block.index, "summary_index": 0}
        return self._event(f"response.reasoning_summary_{kind}", **place, **fields)

    def _event(self, kind: str, **fields: Any) -> Record:
        return {"type": kind, "sequence_number": next(self._event_numbers), **fields}


def render_failed_response(error: RequestError) -> Record:
    """Return the event that is the whole stream of a response which could not start."""
    _, body = ResponsesRenderer.render_error(error)
    response = {"id": new_id("resp_"), "object": "response", "status": "failed", "output": [], **body}
    return {"type": "response.failed", "sequence_number": 0, "response": response}


def _render_part(block: Block) -> Record:
    if block.part.kind == "thought":
        return {"type": "reasoning_text", "text": block.part.text}
    return {"type": "output_text", "text": block.part.text, "annotations": [], "logprobs": []}


def _summary_part(text: str) -> Record:
    return {"type": "summary_text", "text": text}
