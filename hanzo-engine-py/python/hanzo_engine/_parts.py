"""Converts the images, recordings and texts in messages to the content parts of OpenAI's API."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

from ._audio import Audio, audio_part
from ._images import PillowImage, image_part
from .errors import InvalidRequestError


def with_media(messages: Sequence[Any], images: Any = None, audio: Any = None) -> list[Any]:
    """The messages with OpenAI's parts, and with `images` and then `audio` before the text of the last."""
    messages = list(messages)
    media_parts = [*map(image_part, as_list(images)), *map(audio_part, as_list(audio))]
    if media_parts:
        if not messages or not isinstance(messages[-1], Mapping):
            name = "images" if as_list(images) else "audio"
            raise InvalidRequestError(f"`{name}` go with the last message, which must be a string or a dict", name)
        content = messages[-1].get("content") or []
        own_parts = [content] if isinstance(content, str) else content
        messages[-1] = {**messages[-1], "content": [*media_parts, *own_parts]}
    return [convert_parts(message) for message in messages]


def as_list(media: Any) -> Sequence[Any]:
    if media is None:
        return []
    return media if isinstance(media, list | tuple) else [media]


def convert_parts(message: Any) -> Any:
    if isinstance(message, Mapping) and isinstance(message.get("content"), list | tuple):
        return {**message, "content": [convert_part(part) for part in message["content"]]}
    return message


def convert_part(part: Any) -> Any:
    """A part may be a bare string, image or `Audio`, or have the form that transformers gives them."""
    if isinstance(part, str):
        return {"type": "text", "text": part}
    if isinstance(part, Audio):
        return audio_part(part)
    if isinstance(part, bytes | bytearray | memoryview | os.PathLike | PillowImage):
        return image_part(part)
    if isinstance(part, Mapping) and (kind := part.get("type")) in ("image", "audio"):
        source = next((part[key] for key in (kind, "url", "path") if key in part), None)
        return image_part(source) if kind == "image" else audio_part(source)
    return part
