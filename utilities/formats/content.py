"""A message's content: its text and its images, in the spelling of any chat format."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from itertools import groupby
from typing import Annotated, Any, TypeAlias

from pydantic import PlainValidator

from utilities.media.sources import ImageSource
from utilities.text.chat.conversation import image_mark

Part: TypeAlias = str | ImageSource
IMAGE_TYPES = ("image_url", "input_image", "image")  # in Chat, in Responses, and in Messages or transformers
# Where a part has its image, or the object that has it.
IMAGE_KEYS = ("image_url", "source", "image", "url", "data", "path", "base64")


def parse_content(value: Any) -> str | tuple[Part, ...]:
    """Accept a string, null or a list of parts. Without images, the result is a string."""
    if value is None or isinstance(value, str):
        return value or ""
    if isinstance(value, tuple | list):
        return join_contents(map(_parse_part, value))
    raise ValueError("should be a string or a list of parts")


def parse_text(value: Any) -> str:
    content = parse_content(value)
    if not isinstance(content, str):
        raise ValueError("should have only text parts")
    return content


Content: TypeAlias = Annotated[str | tuple[Part, ...], PlainValidator(parse_content)]
TextContent: TypeAlias = Annotated[str, PlainValidator(parse_text)]


def parse_image(part: Mapping[str, Any]) -> ImageSource:
    source = _find_image(part)
    if source.value is None:
        raise ValueError("should give each image as a URL or as base64, since this server stores no files")
    return source


def join_contents(contents: Iterable[Content | ImageSource], separator: str = "\n") -> Content:
    """Return the contents as one. The separator goes between two texts, and never beside an image."""
    parts = [part for content in contents for part in (content if isinstance(content, tuple) else [content])]
    joined: list[Part] = []
    for is_text, group in groupby(parts, key=lambda part: isinstance(part, str)):
        run = list(group)
        joined += [separator.join(map(str, run))] if is_text else run
    return tuple(joined) if any(isinstance(part, ImageSource) for part in joined) else "".join(map(str, joined))


def write_content(content: Content, images: list[ImageSource]) -> str:
    """Return the content as a text that has a mark for each image, and add those to the conversation's `images`."""
    if isinstance(content, str):
        return content
    text = ""
    for part in content:
        if isinstance(part, ImageSource):
            text += image_mark(len(images))
            images.append(part)
        else:
            text += part
    return text


def count_image_characters(body: Mapping[str, Any]) -> int:
    """Return how many of an unparsed body's characters are the images of its messages, which no template is given."""
    characters = 0
    unvisited = [body.get(key) for key in ("messages", "input", "inputs")]
    while unvisited:
        value = unvisited.pop()
        if isinstance(value, list):
            unvisited += value
        elif isinstance(value, dict) and "role" in value:
            unvisited.append(value.get("content"))
        elif isinstance(value, dict) and value.get("type") in IMAGE_TYPES:
            image = _find_image(value).value
            characters += len(image) if isinstance(image, str) else 0
        elif isinstance(value, dict):  # such as a tool's result
            unvisited += [value.get("content"), value.get("output")]
    return characters


def _parse_part(part: Any) -> Part:
    if isinstance(part, dict) and part.get("type") in IMAGE_TYPES:
        return parse_image(part)
    found = part.get("text", part.get("refusal")) if isinstance(part, dict) else part
    if not isinstance(found, str | ImageSource):
        raise ValueError("should have only text parts and images")
    return found


def _find_image(part: Mapping[str, Any]) -> ImageSource:
    value: Any = part
    detail = None
    while isinstance(value, Mapping):
        detail = value.get("detail", detail)
        value = next((value[key] for key in IMAGE_KEYS if value.get(key) is not None), None)
    return ImageSource(value, detail)
