"""Conversations to JSON and back."""

import json
from collections.abc import Iterable, Mapping
from typing import Any

from ._options import Conversation, as_messages, to_plain
from ._parts import with_media
from ._reply import Reply, read_json
from .errors import InvalidRequestError


def messages_to_json(messages: Conversation) -> str:
    """A conversation as a JSON list of OpenAI's messages. Images and sound that are in memory become `data:` URIs."""
    entries = as_messages(messages) if isinstance(messages, str) else list(messages)
    entries = [entry.to_dict() if isinstance(entry, Reply) else entry for entry in entries]
    try:
        return json.dumps(with_media(entries), default=to_plain, ensure_ascii=False, allow_nan=False)
    except (TypeError, ValueError, RecursionError) as error:
        raise InvalidRequestError(f"invalid `messages`: {error}", "messages") from None


def messages_from_json(text: str | bytes, tools: Iterable[Any] = ()) -> list[dict[str, Any] | Reply[Any]]:
    """The conversation that `messages_to_json` wrote, or that the command or the chat page saved.

    What was a `Reply` is one again, and its calls can be run if their functions are in `tools`. The paths and URLs of
    images and recordings are read when the conversation is sent, so load only conversations that you trust.
    """
    saved = read_json(text, "messages")
    entries = saved.get("messages") if isinstance(saved, Mapping) and saved.get("version") == 1 else saved
    if not isinstance(entries, list) or not all(isinstance(entry, dict) and "role" in entry for entry in entries):
        raise InvalidRequestError(
            "invalid `messages`: it must be a list of messages that each have a `role`", "messages"
        )
    tools = list(tools)
    return [Reply.from_dict(entry, tools) if "usage" in entry else entry for entry in entries]
