"""OpenAI's chat completions format: `messages`, with tools and response formats."""

from __future__ import annotations

import reprlib
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, Literal

from pydantic import BaseModel, Field

from utilities.errors import RequestError, validated
from utilities.formats.base import Format, new_id
from utilities.formats.chat_turn import MAX_TOOLS, ChatTurn, Effort, Thinking, ToolChoice
from utilities.formats.messages import Conversation
from utilities.formats.openai import OpenAiParameters, OpenAiRenderer, render_finish_reason
from utilities.formats.outputs import Delta, OutputGroups, SequenceOutput
from utilities.formats.parameters import Integer
from utilities.formats.request import ModelInfo, ParsedRequest
from utilities.text.chat.conversation import PromptEnd
from utilities.text.tools.calls import Function, ToolCall, ToolCallDelta
from utilities.types import MAX_TOP_LOGPROBS, Route, Token


class Tool(BaseModel):
    type: Literal["function"] = "function"
    function: Function


class AllowedTools(BaseModel):
    mode: Literal["auto", "required"] = "auto"
    tools: list[Tool] = Field(max_length=MAX_TOOLS)


class ChatParameters(OpenAiParameters):
    messages: Conversation
    logprobs: bool = False
    top_logprobs: Integer = Field(0, ge=0, le=MAX_TOP_LOGPROBS)
    tools: list[Tool] = Field([], max_length=MAX_TOOLS)
    tool_choice: Any = "auto"
    parallel_tool_calls: bool = True
    reasoning_effort: Effort | None = None
    thinking_token_budget: Integer | None = Field(None, ge=0)
    chat_template_kwargs: dict[str, Any] = Field(default_factory=dict)
    documents: Any = None  # checked with those that come as a variable
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False

    def to_turn(self) -> ChatTurn:
        return ChatTurn(
            messages=self.messages,
            functions=[tool.function for tool in self.tools],
            tool_choice=self._parse_tool_choice(),
            thinking=Thinking.from_openai(self.reasoning_effort, self.thinking_token_budget, "reasoning_effort"),
            constraint=self.constraint(),
            variables=self._variables(),
            end=self._prompt_end(),
        )

    def _variables(self) -> dict[str, Any]:
        if not self.documents:
            return self.chat_template_kwargs
        if self.chat_template_kwargs.get("documents"):
            raise RequestError("documents: should be at the top of the body or in chat_template_kwargs, not in both")
        return self.chat_template_kwargs | {"documents": self.documents}

    def _parse_tool_choice(self) -> ToolChoice:
        choice = self.tool_choice
        if choice in ("none", "auto", "required"):
            return ToolChoice(choice, parallel=self.parallel_tool_calls)
        if isinstance(choice, dict) and isinstance(choice.get("function"), dict):
            return ToolChoice("required", [str(choice["function"].get("name"))], parallel=False)
        if isinstance(choice, dict) and isinstance(choice.get("allowed_tools"), dict):
            allowed = validated(AllowedTools, choice["allowed_tools"], prefix="tool_choice.allowed_tools.")
            return ToolChoice(allowed.mode, [tool.function.name for tool in allowed.tools], self.parallel_tool_calls)
        raise RequestError(
            f"tool_choice: should be none, auto, required, a function or allowed_tools, got {reprlib.repr(choice)}"
        )

    def _prompt_end(self) -> PromptEnd:
        if not self.continue_final_message:
            return "after_message" if self.add_generation_prompt is False else "new_turn"
        if self.add_generation_prompt:
            raise RequestError("continue_final_message and add_generation_prompt: only one can be true")
        return "inside_message"


def parse_chat(body: Mapping[str, Any], model_info: ModelInfo, route: Route) -> ParsedRequest:
    parameters = ChatParameters.parse(body)
    parameters.refuse_unsupported()
    framing = parameters.framing(model_info.settings)
    parsed = parameters.to_turn().to_request(parameters, model_info, framing, parameters.ignored_keys)
    wants_logprobs = parameters.logprobs or parameters.top_logprobs > 0
    logprobs = parameters.top_logprobs if wants_logprobs else None
    return replace(parsed, logprobs=logprobs, prompt_logprobs=parameters.prompt_logprobs)


class ChatRenderer(OpenAiRenderer):
    """Writes each sequence as the assistant's message, or as a stream of changes to it."""

    ID_PREFIX = "chatcmpl-"
    REPLY_OBJECT = "chat.completion"
    CHUNK_OBJECT = "chat.completion.chunk"

    def render_reply(self, outputs: OutputGroups) -> Any:
        return super().render_reply(outputs) | self._render_prompt_logprobs(outputs[0][0])

    def render_logprobs(self, output: SequenceOutput) -> dict[str, Any] | None:
        return self._render_token_logprobs(output.tokens)

    def _render_choice(self, output: SequenceOutput) -> dict[str, Any]:
        message: dict[str, Any] = {"role": "assistant", "content": output.text, "refusal": None}
        if reasoning := output.reasoning:
            message["reasoning_content"] = reasoning
        if tool_calls := output.tool_calls:
            message["content"] = message["content"] or None
            message["tool_calls"] = [render_tool_call(call) for call in tool_calls]
        return {
            "message": message,
            "logprobs": self.render_logprobs(output),
            "finish_reason": render_finish_reason(output),
        }

    def _render_streamed_choices(self, output: SequenceOutput, delta: Delta) -> list[dict[str, Any]]:
        choices = []
        # The role comes in a chunk of its own, because OpenAI's client counts a first chunk's log-probabilities twice.
        if output.token_count == 1:
            choices.append(_streamed_choice({"role": "assistant", "content": ""}))
        changes: dict[str, Any] = {}
        if delta.reasoning:
            changes["reasoning_content"] = delta.reasoning
        if delta.text:
            changes["content"] = delta.text
        if delta.tool_calls:
            changes["tool_calls"] = [_render_tool_call_delta(part) for part in delta.tool_calls]
        logprobs = self._render_token_logprobs([delta.token])
        if changes or logprobs:
            choices.append(_streamed_choice(changes, logprobs))
        if delta.finish_reason:
            choices.append(_streamed_choice({}, finish_reason=render_finish_reason(output)))
        return choices

    def _render_token_logprobs(self, tokens: Sequence[Token]) -> dict[str, Any] | None:
        if self.parsed.logprobs is None:
            return None
        content = [
            {**self._render_token(token), "top_logprobs": [self._render_token(top) for top in token.top_logprobs]}
            for token in tokens
        ]
        return {"content": content, "refusal": None}

    def _render_token(self, token: Token) -> dict[str, Any]:
        token_bytes = self.model_info.vocabulary.token_bytes(token.id)
        return {"token": token_bytes.decode(errors="replace"), "logprob": token.logprob, "bytes": list(token_bytes)}


def render_tool_call(call: ToolCall) -> dict[str, Any]:
    """Return a call as OpenAI writes it, with a new id."""
    function = {"name": call.name, "arguments": call.arguments}
    return {"id": new_id("call_"), "type": "function", "function": function}


def _render_tool_call_delta(part: ToolCallDelta) -> dict[str, Any]:
    if part.name is None:
        return {"index": part.call_index, "function": {"arguments": part.arguments}}
    return {"index": part.call_index, **render_tool_call(ToolCall(part.name, part.arguments))}


def _streamed_choice(changes: dict[str, Any], logprobs: Any = None, finish_reason: str | None = None) -> dict[str, Any]:
    return {"delta": changes, "logprobs": logprobs, "finish_reason": finish_reason}


CHAT = Format(parse_chat, ChatRenderer)
