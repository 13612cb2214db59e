"""OpenAI's chat completions: `messages`, with tools and response formats."""

from __future__ import annotations

import reprlib
import uuid
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from pydantic import Field

from utilities.errors import RequestError
from utilities.formats.base import ModelInfo, Prompt, SequenceOutput
from utilities.formats.messages import Conversation, reply_in, with_turn_stops
from utilities.formats.openai import FINISH_REASONS, OpenAiParameters, OpenAiRequest
from utilities.formats.parameters import Integer
from utilities.formats.structured_output import grammar_of, rule_of
from utilities.text.tool_calls import (
    TAGGED,
    Tool,
    ToolCall,
    ToolFormat,
    ToolParser,
    detect_tool_format,
    in_plain_messages,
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


@dataclass(frozen=True, kw_only=True)
class ChatRequest(OpenAiRequest):
    ID_PREFIX = "chatcmpl-"
    REPLY_OBJECT = "chat.completion"
    CHUNK_OBJECT = "chat.completion.chunk"

    default_new_tokens: int | None = None
    tool_parser: ToolParser | None
    streamed: dict[int, tuple[str, list[ToolCall]]] = field(default_factory=dict)  # what each choice has sent so far

    @classmethod
    def _parse(cls, body: Mapping[str, Any], model_info: ModelInfo, route: Route) -> ChatRequest:
        chat, vocabulary = model_info.chat, model_info.vocabulary
        parameters = with_turn_stops(ChatParameters.parse(body), chat)
        native = detect_tool_format(chat.template(with_tools=bool(parameters.tools)))
        tool_parser = _tool_parser(parameters, native or TAGGED)
        messages = [message.for_template() for message in parameters.messages]
        tools = [tool.for_template() for tool in parameters.tools] if tool_parser else []
        if native is None:
            messages, tools = in_plain_messages(messages, tools), []
        if tool_parser:
            markers = (tool_parser.tool_format.opening, tool_parser.tool_format.closing)
            fields = "tools or response_format" if tool_parser.reply_rule else "tools"
            grammar = vocabulary.grammars.compile(tool_parser.lark(vocabulary.grammars), fields, markers)
        return cls(
            **cls._common_fields(parameters, model_info),
            prompts=[
                Prompt(
                    chat.render(messages, "messages", tools, parameters.chat_template_kwargs), chat.has_special_tokens
                )
            ],
            prompt_field="messages",
            logprobs=parameters.top_logprobs if parameters.logprobs or parameters.top_logprobs else None,
            grammar=grammar if tool_parser else grammar_of(parameters.response_format, "response_format", vocabulary),
            tool_parser=tool_parser,
        )

    @property
    def is_wholly_structured(self) -> bool:
        return self.tool_parser is None or self.tool_parser.required or self.tool_parser.reply_rule is not None

    def _choice(self, output: SequenceOutput) -> dict[str, Any]:
        content, calls = self._read(output)
        message: dict[str, Any] = {"role": "assistant", "content": content}
        if calls:
            message |= {"content": content or None, "tool_calls": [_new_call(call) for call in calls]}
        return {"message": message, "logprobs": self._logprobs(output.tokens), "finish_reason": _reason(output, calls)}

    def _streamed_choices(self, index: int, output: SequenceOutput) -> list[dict[str, Any]]:
        content, calls = self._read(output)
        # The role comes alone: OpenAI's client counts the log-probabilities of a choice's first chunk twice.
        choices = [] if index in self.streamed else [_chunk({"role": "assistant", "content": ""})]
        delta: dict[str, Any] = {}
        sent_content, sent_calls = self.streamed.get(index, ("", []))
        self.streamed[index] = content, calls
        if content != sent_content:
            delta["content"] = content[len(sent_content) :]
        if calls != sent_calls:
            delta["tool_calls"] = [
                {"index": number, "function": {"arguments": call.arguments[len(sent.arguments) :]}}
                for number, (sent, call) in enumerate(zip(sent_calls, calls, strict=False))
                if call != sent
            ] + [{"index": number, **_new_call(call)} for number, call in enumerate(calls) if number >= len(sent_calls)]
        logprobs = self._logprobs(output.tokens[-1:])
        choices += [_chunk(delta, logprobs)] if delta or logprobs else []
        return [*choices, _chunk({}, finish_reason=_reason(output, calls))] if output.finish_reason else choices

    def _read(self, output: SequenceOutput) -> tuple[str, list[ToolCall]]:
        if self.tool_parser is None:
            return reply_in(output), []
        return self.tool_parser.read(reply_in(output), output.finish_reason)

    def _logprobs(self, tokens: Sequence[Token]) -> dict[str, Any] | None:
        def entry(token: Token) -> dict[str, Any]:
            exact = self.model_info.vocabulary.token_bytes(token.id)
            return {"token": exact.decode(errors="replace"), "logprob": token.logprob, "bytes": list(exact)}

        if self.logprobs is None:
            return None
        return {"content": [{**entry(token), "top_logprobs": list(map(entry, token.top_logprobs))} for token in tokens]}


def _tool_parser(parameters: ChatParameters, tool_format: ToolFormat) -> ToolParser | None:
    choice, functions = parameters.tool_choice, [tool.function for tool in parameters.tools]
    if choice == "none" or (choice == "auto" and not functions):
        return None
    named = isinstance(choice, dict) and isinstance(choice.get("function"), dict)
    if named:
        functions = [function for function in functions if function.name == choice["function"].get("name")]
    if not (functions and (named or choice in ("auto", "required"))):
        raise RequestError(
            f"tool_choice: should be none, auto, required or a function, with that in tools, got {reprlib.repr(choice)}"
        )
    return ToolParser(
        tool_format,
        functions,
        required=choice != "auto",
        several=parameters.parallel_tool_calls and not named,
        reply_rule=rule_of(parameters.response_format, "response_format"),
    )


def _chunk(delta: dict[str, Any], logprobs: Any = None, finish_reason: str | None = None) -> dict[str, Any]:
    return {"delta": delta, "logprobs": logprobs, "finish_reason": finish_reason}


def _new_call(call: ToolCall) -> dict[str, Any]:
    return {"id": f"call_{uuid.uuid4().hex[:24]}", "type": "function", "function": call._asdict()}


def _reason(output: SequenceOutput, calls: Sequence[ToolCall]) -> str | None:
    return "tool_calls" if calls and output.finish_reason == "eos_token" else FINISH_REASONS[output.finish_reason]
