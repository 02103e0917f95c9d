"""The parts of messages, in the forms that the engine reads."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

from ._audio import Audio, audio_part
from ._images import PillowImage, image_part
from .errors import InvalidRequestError


def with_media(messages: Sequence[Any], images: Any = None, audio: Any = None) -> list[Any]:
    """The messages with plain parts, and with `images` and then `audio` before the text of the last."""
    messages = list(messages)
    if parts := [*map(image_part, listed(images)), *map(audio_part, listed(audio))]:
        if not messages or not isinstance(messages[-1], Mapping):
            name = "images" if listed(images) else "audio"
            raise InvalidRequestError(f"`{name}` go with the last message, which must be a string or a dict", name)
        content = messages[-1].get("content") or []
        messages[-1] = {**messages[-1], "content": [*parts, *([content] if isinstance(content, str) else content)]}
    return [
        {**message, "content": [plain_part(part) for part in message["content"]]}
        if isinstance(message, Mapping) and isinstance(message.get("content"), list | tuple)
        else message
        for message in messages
    ]


def listed(media: Any) -> Sequence[Any]:
    return media if isinstance(media, list | tuple) else [] if media is None else [media]


def plain_part(part: Any) -> Any:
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
