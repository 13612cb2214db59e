"""OpenAI's chat completions format: `messages`, with tools and response formats."""

from __future__ import annotations

import reprlib
import uuid
from collections.abc import Mapping, Sequence
from typing import Any

from pydantic import Field

from utilities.errors import RequestError
from utilities.formats.base import Format
from utilities.formats.messages import Conversation, with_turn_stops
from utilities.formats.openai import OpenAiParameters, OpenAiRenderer, render_finish_reason
from utilities.formats.outputs import Delta, OutputGroups, SequenceOutput
from utilities.formats.parameters import Integer
from utilities.formats.request import ModelInfo, ParsedRequest, Prompt
from utilities.text.chat_templates import PromptEnd
from utilities.text.grammar import Grammar
from utilities.text.tool_calls import (
    TAGGED,
    Tool,
    ToolCall,
    ToolCallDelta,
    ToolFormat,
    ToolParser,
    detect_tool_format,
    inline_tools,
)
from utilities.types import Route, Token


class ChatParameters(OpenAiParameters):
    messages: Conversation
    logprobs: bool = False
    top_logprobs: Integer = Field(0, ge=0, le=20)
    tools: list[Tool] = Field([], max_length=128)
    tool_choice: Any = "auto"
    parallel_tool_calls: bool = True
    chat_template_kwargs: dict[str, Any] = Field(default_factory=dict)
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False

    @property
    def prompt_end(self) -> PromptEnd:
        if not self.continue_final_message:
            return "after_message" if self.add_generation_prompt is False else "new_turn"
        if self.add_generation_prompt:
            raise RequestError("continue_final_message and add_generation_prompt: only one can be true")
        return "inside_message"


def parse_chat(body: Mapping[str, Any], model_info: ModelInfo, route: Route) -> ParsedRequest:
    chat_template, vocabulary = model_info.chat_template, model_info.vocabulary
    parameters = with_turn_stops(ChatParameters.parse(body), chat_template)
    native_tool_format = detect_tool_format(chat_template.source(with_tools=bool(parameters.tools)))
    tool_parser = _build_tool_parser(parameters, native_tool_format or TAGGED)
    parameters.refuse_unsupported()

    messages = [message.for_template() for message in parameters.messages]
    tools = [tool.for_template() for tool in parameters.tools] if tool_parser else []
    if native_tool_format is None:
        messages = inline_tools(messages, tools)
        tools = []
    text = chat_template.render(messages, "messages", tools, parameters.chat_template_kwargs, parameters.prompt_end)

    grammar: Grammar | None
    if tool_parser:
        grammar = tool_parser.compile_grammar(vocabulary.grammars)
    else:
        grammar = parameters.compile_grammar(vocabulary)
    wants_logprobs = parameters.logprobs or parameters.top_logprobs > 0
    return ParsedRequest(
        prompts=[Prompt(text, chat_template.has_special_tokens)],
        parameters=parameters.with_sampling_by_default(),
        default_new_tokens=None,
        keep_stop_string=bool(parameters.include_stop_str_in_output),
        logprobs=parameters.top_logprobs if wants_logprobs else None,
        prompt_logprobs=parameters.prompt_logprobs,
        grammar=grammar,
        is_chat_turn=True,
        continues_message=parameters.continue_final_message,
        tool_parser=tool_parser,
        framing=parameters.framing(model_info.settings),
        prompt_field="messages",
        ignored=parameters.ignored_keys,
    )


def _build_tool_parser(parameters: ChatParameters, tool_format: ToolFormat) -> ToolParser | None:
    """Return the parser for the calls that `tool_choice` allows, or None if it allows none."""
    choice = parameters.tool_choice
    functions = [tool.function for tool in parameters.tools]
    if choice == "none" or (choice == "auto" and not functions):
        return None
    names_a_function = isinstance(choice, dict) and isinstance(choice.get("function"), dict)
    if names_a_function:
        functions = [function for function in functions if function.name == choice["function"].get("name")]
    is_known_choice = names_a_function or choice in ("auto", "required")
    if not (is_known_choice and functions):
        raise RequestError(
            f"tool_choice: should be none, auto, required or a function, with that in tools, got {reprlib.repr(choice)}"
        )
    constraint = parameters.constraint()
    return ToolParser(
        tool_format,
        functions,
        required=choice != "auto",
        parallel=parameters.parallel_tool_calls and not names_a_function,
        reply_rule=constraint.rule if constraint else None,
    )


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
        message: dict[str, Any] = {"role": "assistant", "content": output.text}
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
        return {"content": content}

    def _render_token(self, token: Token) -> dict[str, Any]:
        token_bytes = self.model_info.vocabulary.token_bytes(token.id)
        return {"token": token_bytes.decode(errors="replace"), "logprob": token.logprob, "bytes": list(token_bytes)}


def render_tool_call(call: ToolCall) -> dict[str, Any]:
    """Return a call as OpenAI writes it, with a new id."""
    function = {"name": call.name, "arguments": call.arguments}
    return {"id": f"call_{uuid.uuid4().hex[:24]}", "type": "function", "function": function}


def _render_tool_call_delta(part: ToolCallDelta) -> dict[str, Any]:
    if part.name is None:
        return {"index": part.call_index, "function": {"arguments": part.arguments}}
    return {"index": part.call_index, **render_tool_call(ToolCall(part.name, part.arguments))}


def _streamed_choice(changes: dict[str, Any], logprobs: Any = None, finish_reason: str | None = None) -> dict[str, Any]:
    return {"delta": changes, "logprobs": logprobs, "finish_reason": finish_reason}


CHAT = Format(parse_chat, ChatRenderer)
