"""`ChatTurn`: a request for the assistant's next message. Chat completions, Responses and Messages all become one."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Annotated, Any, Literal, TypeAlias

from pydantic import BaseModel, Field

from utilities.errors import RequestError, validated
from utilities.formats.content import write_content
from utilities.formats.messages import MAX_MESSAGES, Message, with_turn_stops
from utilities.formats.parameters import Parameters
from utilities.formats.request import Framing, ModelInfo, ParsedRequest, Prompt
from utilities.media.sources import ImageSource
from utilities.text.chat.conversation import Conversation, PromptEnd
from utilities.text.grammar.compiler import Constraint
from utilities.text.reasoning import Reasoning, ReasoningFormat
from utilities.text.reply_grammar import compile_reply_grammar
from utilities.text.tools.calls import Function, ToolParser

MAX_TOOLS = 512
MAX_DOCUMENT_KEYS = 64

Effort: TypeAlias = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
# A template that reads `reasoning_effort`, as gpt-oss's does, knows three levels.
TEMPLATE_EFFORTS = {"none": "low", "minimal": "low", "xhigh": "high", "max": "high"}
# For any other model, a low effort is a limit on the thought's tokens.
EFFORT_BUDGETS = {"none": 0, "minimal": 256, "low": 1024, "medium": 4096}


class Documents(BaseModel):
    """The texts that a template for retrieval, such as Granite's, gives the model to answer from."""

    documents: list[Annotated[dict[str, Any], Field(max_length=MAX_DOCUMENT_KEYS)]] | None = Field(
        None, max_length=MAX_MESSAGES, fail_fast=True
    )


@dataclass(frozen=True)
class ToolChoice:
    """Whether the reply may or must call a function, and which ones."""

    mode: Literal["none", "auto", "required"] = "auto"
    names: Collection[str] | None = None  # None allows all of them
    parallel: bool = True


@dataclass(frozen=True)
class Thinking:
    """How much the client lets the model think."""

    effort: Effort | None = None
    budget: int | None = None  # in tokens
    keys: Sequence[str] = ()  # those of the request that asked for a thought, to report if the model has none

    @classmethod
    def from_openai(cls, effort: Effort | None, budget: int | None, effort_key: str) -> Thinking:
        asks_for_thought = {effort_key: effort not in (None, "none"), "thinking_token_budget": bool(budget)}
        return cls(effort, budget, [key for key, asks in asks_for_thought.items() if asks])


@dataclass(frozen=True, kw_only=True)
class ChatTurn:
    """A conversation, and what its next message may hold."""

    messages: Sequence[Message]
    messages_field: str = "messages"  # where they were in the body, for error messages
    functions: Sequence[Function] = ()
    tool_choice: ToolChoice = ToolChoice()
    thinking: Thinking = Thinking()
    constraint: Constraint | None = None
    variables: Mapping[str, Any] = field(default_factory=dict)  # for the chat template, with any `documents`
    end: PromptEnd = "new_turn"

    def write_prompt(self, model_info: ModelInfo) -> Prompt:
        images: list[ImageSource] = []
        messages = [message.for_template(images) for message in self.messages]
        if images:
            model_info.image_reader(self.messages_field)  # a model that takes none says so first
        functions = () if self.tool_choice.mode == "none" else self.functions
        tools = [function.for_template() for function in functions]
        variables = {**self._thinking_variables(), **self.variables}
        documents = validated(Documents, {"documents": variables.pop("documents", None)}).documents
        conversation = Conversation(messages, tools, documents, variables, self.end, self.messages_field)
        return Prompt.from_template(model_info.chat_prompts.write(conversation), model_info, images)

    def to_request(
        self, parameters: Parameters, model_info: ModelInfo, framing: Framing, ignored: Sequence[str]
    ) -> ParsedRequest:
        """Write the prompt, and compile the grammar of the reply."""
        tool_parser = self._tool_parser(model_info)
        prompt = self.write_prompt(model_info)
        if any(image.detail == "low" for image in prompt.images):
            ignored = [*ignored, "detail"]
        reasoning = self._reasoning(prompt.text, model_info)
        grammars = model_info.vocabulary.grammars
        grammar, tool_parser = compile_reply_grammar(grammars, tool_parser, self.constraint, reasoning)
        return ParsedRequest(
            prompts=[prompt],
            parameters=with_turn_stops(parameters, model_info.chat_template).with_sampling_by_default(),
            default_new_tokens=None,
            keep_stop_string=bool(parameters.include_stop_str_in_output),
            grammar=grammar,
            reasoning=reasoning and replace(reasoning, tool_parser=tool_parser),
            is_chat_turn=True,
            continues_message=self.end == "inside_message",
            tool_parser=tool_parser,
            framing=framing,
            prompt_field=self.messages_field,
            ignored=ignored if model_info.chat_prompts.reasoning_format else [*ignored, *self.thinking.keys],
        )

    def _tool_parser(self, model_info: ModelInfo) -> ToolParser | None:
        """Return the parser for the calls that the tool choice allows, or None if it allows none."""
        choice = self.tool_choice
        functions = {function.name: function for function in self.functions}
        if choice.mode == "none":
            return None
        if choice.names is not None:
            if unknown := [name for name in choice.names if name not in functions]:
                raise RequestError(f"tool_choice: should name a function that is in tools, got {unknown[0][:128]!r}")
            functions = {name: functions[name] for name in choice.names}
        if not functions:
            if choice.mode == "required":
                raise RequestError("tool_choice: requires a call, so tools should have a function")
            return None
        return ToolParser(
            model_info.chat_prompts.tool_format,
            functions,
            required=choice.mode == "required",
            parallel=choice.parallel,
            has_constraint=self.constraint is not None,
        )

    def _thinking_variables(self) -> dict[str, Any]:
        """Return the variables with which templates turn thinking on or off. Families differ in their names."""
        effort = self.thinking.effort
        if effort is None and self.thinking.budget is None:
            return {}
        thinks = effort != "none" and self.thinking.budget != 0
        level = {"reasoning_effort": TEMPLATE_EFFORTS.get(effort, effort)} if effort else {}
        return {"enable_thinking": thinks, "thinking": thinks, **level}

    def _reasoning(self, prompt: str, model_info: ModelInfo) -> Reasoning | None:
        """Return how the reply may think after this prompt, or None if it cannot."""
        thought_format = model_info.chat_prompts.reasoning_format
        if thought_format is None:
            return None
        is_open = self._ends_in_thought(prompt, thought_format)
        # A template turns thinking off by writing an empty thought. gpt-oss's turns all begin as a thought ends.
        is_closed = prompt.rstrip().endswith(thought_format.closing) and not thought_format.has_channels
        if not is_open and (is_closed or self.end == "inside_message"):
            return None
        effort, budget = self.thinking.effort, self.thinking.budget
        if budget is None and effort and (effort == "none" or not model_info.chat_prompts.template_reads_effort):
            budget = EFFORT_BUDGETS.get(effort)
        if self.constraint:  # then the answer is exactly what the client's grammar says
            thought_format = replace(thought_format, answer_tags=())
        return Reasoning(thought_format, is_open, budget)

    def _ends_in_thought(self, prompt: str, thought_format: ReasoningFormat) -> bool:
        if self.end != "inside_message":
            return prompt.rstrip().endswith(thought_format.opening.rstrip())
        _, opening, thought = write_content(self.messages[-1].content, []).rpartition(thought_format.opening)
        return bool(opening) and thought_format.closing not in thought
