"""`ParsedRequest`, which every format's parser returns, and the helpers that the parsers share."""

from __future__ import annotations

import json
import threading
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, TypeAlias

from utilities.errors import RequestError
from utilities.formats.callers import combine_callers
from utilities.formats.parameters import Parameters
from utilities.lora.registry import Adapters, LoadedAdapter
from utilities.media.reader import ImageReader, NoImages, ProcessedImage
from utilities.media.sources import ImageSource
from utilities.settings import Settings
from utilities.text.chat.conversation import IMAGE, IMAGE_PATTERN
from utilities.text.chat.prompts import ChatPrompts
from utilities.text.chat.templates import ChatTemplate
from utilities.text.control_tokens import ESCAPE
from utilities.text.grammar.compiler import Grammar
from utilities.text.reasoning import Reasoning
from utilities.text.tokenizer import Vocabulary
from utilities.text.tools.calls import ToolParser

MAX_PROMPTS = 1024
CONTAINER_NAMES: dict[type, str] = {dict: "an object", list: "a nested list"}

# "json" is one whole reply, and the others are streams. In "named_sse", each event is named after its record's `type`.
Framing: TypeAlias = Literal["json", "jsonlines", "sse", "named_sse"]


@dataclass(frozen=True)
class ModelInfo:
    """What parsers and renderers may know about the model that is being served."""

    settings: Settings
    vocabulary: Vocabulary
    chat_prompts: ChatPrompts
    adapters: Adapters
    sampling_defaults: Mapping[str, Any]  # the checkpoint's, for a request that samples
    context_length: int
    images: ImageReader | NoImages

    @property
    def chat_template(self) -> ChatTemplate:
        return self.chat_prompts.template

    def image_reader(self, field: str) -> ImageReader:
        """Return what reads the images in this field of a request, or raise the reason why the model takes none."""
        if isinstance(self.images, NoImages):
            raise RequestError(f"{field}: should have no image. {self.images.reason}")
        return self.images

    def find_adapter(self, name: str) -> LoadedAdapter:
        """Return the LoRA adapter that a request names. It waits for one that is still loading."""
        return self.adapters.find(name, timeout=min(self.settings.request_timeout, threading.TIMEOUT_MAX))


@dataclass(frozen=True)
class Prompt:
    text: str
    has_special_tokens: bool = False  # they are written out in the text, so the tokenizer must not add them
    token_ids: tuple[int, ...] | None = None  # set if the client sent token ids instead of text
    escaped_text: str | None = None  # what to tokenize instead of `text`, if a message spells a control token
    images: tuple[ImageSource, ...] = ()  # in order. Each is a placeholder in `text`, and a mark in `escaped_text`

    @classmethod
    def from_template(cls, escaped_text: str, model_info: ModelInfo, images: Sequence[ImageSource]) -> Prompt:
        """Return the prompt for a text that `ChatPrompts` wrote, of a conversation that has these images."""
        text = escaped_text.replace(ESCAPE, "")
        if not images:
            has_special_tokens = model_info.chat_template.has_special_tokens
            return cls(text, has_special_tokens, escaped_text=escaped_text if text != escaped_text else None)
        assert isinstance(model_info.images, ImageReader)
        in_order = tuple(images[int(mark.removeprefix(IMAGE))] for mark in IMAGE_PATTERN.findall(text))
        # Unlike a tokenizer's apply_chat_template, a processor's adds the BOS token where the template has none.
        return cls(IMAGE_PATTERN.sub(model_info.images.placeholder, text), escaped_text=escaped_text, images=in_order)

    def text_to_tokenize(self, images: Sequence[ProcessedImage]) -> str:
        """Return the text with its escapes, and with all the tokens of its images, which have been read."""
        expansions = (image.layout.text for image in images)
        return IMAGE_PATTERN.sub(lambda _: next(expansions), self.escaped_text) if self.escaped_text else self.text


@dataclass(frozen=True, kw_only=True)
class ParsedRequest:
    """What a client asked for, in terms that do not depend on the wire format."""

    # What to generate.
    prompts: Sequence[Prompt]
    parameters: Parameters
    default_new_tokens: int | None  # applies if the parameters set no limit; None means all that fit
    keep_stop_string: bool
    logprobs: int | None = None  # how many alternatives to report for each token; None for no log-probabilities
    prompt_logprobs: int | None = None  # the same for the prompts' tokens
    grammar: Grammar | None = None
    reasoning: Reasoning | None = None
    adapters: Sequence[str] = ()  # `Format.parse` leaves none, or a name for each prompt, where "" is the base model
    caller: bytes = b""  # who asks, from `identify_caller`

    # How to read the generated text.
    is_chat_turn: bool = False  # whether the prompts came from a chat template
    continues_message: bool = False  # whether such a prompt ends in the middle of its last message
    tool_parser: ToolParser | None = None

    # How the client wants its reply.
    framing: Framing = "json"
    echo_prompt: bool = False
    quotes_prompt: bool = False  # whether the reply also has each prompt in a field of its own
    reply_as_list: bool = False  # for the formats whose reply can be either an object or a list of them

    # What to tell the client about its request.
    prompt_field: str  # where the prompts were in the body, for error messages
    ignored: Sequence[str] = ()  # the keys that had no effect

    @property
    def streams(self) -> bool:
        return self.framing != "json"

    @property
    def scores_prompts(self) -> bool:
        return self.prompt_logprobs is not None

    @property
    def engine_sequences_per_prompt(self) -> int:
        """How many sequences the engine runs for each prompt. Beams count, even those that are not returned."""
        return max(self.parameters.sequences_per_prompt, self.parameters.num_beams)

    @property
    def sequence_count(self) -> int:
        return len(self.prompts) * self.engine_sequences_per_prompt

    @property
    def is_fully_constrained(self) -> bool:
        """Whether a grammar governs the whole reply, and leaves no room for free text."""
        if self.tool_parser is not None:
            return not self.tool_parser.allows_free_text
        return self.grammar is not None

    def without_streaming(self) -> ParsedRequest:
        """Return a copy that is answered whole. If the client asked for a stream, it is told that it has none."""
        ignored = [*self.ignored, "stream"] if self.streams else self.ignored
        return replace(self, framing="json", ignored=ignored)

    def with_caller(self, caller: bytes) -> ParsedRequest:
        """Return a copy with more known of who sent it. That can only narrow whom it shares cached pages with."""
        return replace(self, caller=combine_callers(self.caller, caller))


def parse_prompts(value: Any, field: str) -> list[Prompt]:
    """Parse a field that holds one prompt as a string, or several as a list of strings."""
    texts = value if isinstance(value, list) else [value]
    check_prompt_count(texts, field)
    for text in texts:
        if not isinstance(text, str):
            found = CONTAINER_NAMES.get(type(text)) or json.dumps(text)
            raise RequestError(f"{field}: should be a string or a list of strings, got {found}")
        if not text:
            raise RequestError(f"{field}: a prompt should have at least 1 character")
    return [Prompt(text) for text in texts]


def check_prompt_count(prompts: Sequence[Any], field: str) -> None:
    if not 1 <= len(prompts) <= MAX_PROMPTS:
        raise RequestError(f"{field}: should hold 1 to {MAX_PROMPTS} prompts, got {len(prompts)}")
