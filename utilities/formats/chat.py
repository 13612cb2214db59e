"""OpenAI's chat completions: `messages`, with tools and response formats."""

from __future__ import annotations

import reprlib
import uuid
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from pydantic import Field

from utilities.errors import RequestError
from utilities.formats.base import Answer, Prompt, Served
from utilities.formats.messages import Conversation, reply_in, with_turn_stops
from utilities.formats.openai import FINISH_REASONS, OpenAiOrder, OpenAiParameters
from utilities.formats.parameters import Integer
from utilities.formats.structured_output import grammar_of, rule_of
from utilities.text.tool_calls import TAGGED, Call, Calling, Dialect, Tool, dialect_of, in_plain_messages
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
class ChatOrder(OpenAiOrder):
    ID_PREFIX = "chatcmpl-"
    REPLY_OBJECT = "chat.completion"
    CHUNK_OBJECT = "chat.completion.chunk"

    default_new_tokens: int | None = None
    calling: Calling | None
    streamed: dict[int, tuple[str, list[Call]]] = field(default_factory=dict)  # what each choice has sent so far

    @classmethod
    def _parse(cls, body: Mapping[str, Any], served: Served, route: Route) -> ChatOrder:
        chat, vocabulary = served.chat, served.vocabulary
        parameters = with_turn_stops(ChatParameters.parse(body), chat)
        native = dialect_of(chat.template(with_tools=bool(parameters.tools)))
        calling = _calling(parameters, native or TAGGED)
        messages = [message.for_template() for message in parameters.messages]
        tools = [tool.for_template() for tool in parameters.tools] if calling else []
        if native is None:
            messages, tools = in_plain_messages(messages, tools), []
        if calling:
            markers = (calling.dialect.opening, calling.dialect.closing)
            fields = "tools or response_format" if calling.reply_rule else "tools"
            grammar = vocabulary.grammars.compile(calling.lark(vocabulary.grammars), fields, markers)
        return cls(
            **cls._common_fields(parameters, served),
            prompts=[
                Prompt(
                    chat.render(messages, "messages", tools, parameters.chat_template_kwargs), chat.has_special_tokens
                )
            ],
            prompt_field="messages",
            logprobs=parameters.top_logprobs if parameters.logprobs or parameters.top_logprobs else None,
            grammar=grammar if calling else grammar_of(parameters.response_format, "response_format", vocabulary),
            calling=calling,
        )

    @property
    def is_wholly_structured(self) -> bool:
        return self.calling is None or self.calling.required or self.calling.reply_rule is not None

    def _choice(self, answer: Answer) -> dict[str, Any]:
        content, calls = self._read(answer)
        message: dict[str, Any] = {"role": "assistant", "content": content}
        if calls:
            message |= {"content": content or None, "tool_calls": [_new_call(call) for call in calls]}
        return {"message": message, "logprobs": self._logprobs(answer.tokens), "finish_reason": _reason(answer, calls)}

    def _streamed_choices(self, index: int, answer: Answer) -> list[dict[str, Any]]:
        content, calls = self._read(answer)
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
        logprobs = self._logprobs(answer.tokens[-1:])
        choices += [_chunk(delta, logprobs)] if delta or logprobs else []
        return [*choices, _chunk({}, finish_reason=_reason(answer, calls))] if answer.finish_reason else choices

    def _read(self, answer: Answer) -> tuple[str, list[Call]]:
        if self.calling is None:
            return reply_in(answer), []
        return self.calling.read(reply_in(answer), answer.finish_reason)

    def _logprobs(self, tokens: Sequence[Token]) -> dict[str, Any] | None:
        def entry(token: Token) -> dict[str, Any]:
            exact = self.served.vocabulary.token_bytes(token.id)
            return {"token": exact.decode(errors="replace"), "logprob": token.logprob, "bytes": list(exact)}

        if self.logprobs is None:
            return None
        return {"content": [{**entry(token), "top_logprobs": list(map(entry, token.likeliest))} for token in tokens]}


def _calling(parameters: ChatParameters, dialect: Dialect) -> Calling | None:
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
    return Calling(
        dialect,
        functions,
        required=choice != "auto",
        several=parameters.parallel_tool_calls and not named,
        reply_rule=rule_of(parameters.response_format, "response_format"),
    )


def _chunk(delta: dict[str, Any], logprobs: Any = None, finish_reason: str | None = None) -> dict[str, Any]:
    return {"delta": delta, "logprobs": logprobs, "finish_reason": finish_reason}


def _new_call(call: Call) -> dict[str, Any]:
    return {"id": f"call_{uuid.uuid4().hex[:24]}", "type": "function", "function": call._asdict()}


def _reason(answer: Answer, calls: Sequence[Call]) -> str | None:
    return "tool_calls" if calls and answer.finish_reason == "eos_token" else FINISH_REASONS[answer.finish_reason]
