"""The keywords of `chat` and `complete`, and their conversion to the JSON of OpenAI's API."""

import dataclasses
import difflib
import json
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any, Literal, NamedTuple, TypedDict

import pydantic

from ._audio import Recording
from ._images import Image
from ._logits import LogitsProcessor
from ._parts import with_media
from ._reply import Reply
from ._sampling import SamplingOptions
from ._tools import Tool, Toolbox, describe_tool
from .errors import InvalidRequestError

DEFAULT_MAX_TOKENS = 2048

Conversation = str | Sequence[Mapping[str, Any] | Reply[Any] | pydantic.BaseModel]
"""One user message, or messages as OpenAI's API has them. An earlier reply can be one of them."""
Prompt = str | Sequence[int]
Format = type[pydantic.BaseModel] | Mapping[str, Any] | None


Route = Literal[
    "chat",
    "complete",
    "labels",
    "embed",
    "rerank",
    "classify",
    "transcribe",
    "translate",
    "generate_speech",
    "generate_images",
]


class Job(NamedTuple):
    """A request that has not started."""

    route: Route
    fields: Mapping[str, Any]
    """The request's JSON object."""
    parse: Callable[[str], Any]
    """Turns the response, or a chunk of it, into what the caller gets."""


class GenerationOptions(SamplingOptions, total=False):
    """The sampling options, and the other keywords that `chat` and `complete` share."""

    logprobs: bool | int | None
    """True gives the reply the logprob of each token. A number up to 20 also gives that many alternatives for each."""
    logits_processor: LogitsProcessor | None
    """Changes the logits before each token is sampled. The model's other requests wait while it runs."""


class CompletionOptions(GenerationOptions, total=False):
    """The keywords of `complete`."""

    suffix: str | None
    """The text that follows the answer, for a model that can fill in the middle."""


class PromptOptions(TypedDict, total=False):
    """The keywords that add to a chat's prompt."""

    system: str | None
    """A system prompt, to go before the messages."""
    images: Image | Sequence[Image] | None
    """Paths, URLs, the contents of files, or Pillow images, to go before the text of the last message."""
    audio: Recording | Sequence[Recording] | None
    """Paths, URLs, the contents of files, or `Audio`, to go after those."""
    continue_final_message: bool | None
    """Continues the last message, which must be the assistant's, instead of starting a new one."""
    chat_template_kwargs: Mapping[str, Any] | None


class LabelOptions(PromptOptions, total=False):
    """The keywords of `score_labels`."""

    adapters: Sequence[str] | None
    truncate_sequence: bool | None


class ChatOptions(GenerationOptions, PromptOptions, total=False):
    """The sampling options, and those of the chat template."""

    enable_thinking: bool | None
    reasoning_effort: Literal["none", "low", "medium", "high"] | None
    toolbox: Toolbox | None
    """Functions that the engine calls for the model, until it answers."""
    web_search_options: Mapping[str, Any] | None
    """As in OpenAI's API, so `{}` will do. It needs `search`, from the runner or the toolbox."""


class ToolOptions(ChatOptions, total=False):
    """The chat options, and the tools that the caller runs."""

    tools: Sequence[Tool] | None
    """Functions, described by their signatures and docstrings, or tools as OpenAI's API has them. You run these."""
    tool_choice: str | Tool | None
    """One of auto, none and required, or one of the tools or its name."""
    parallel_tool_calls: bool | None


def check_keywords(given: Iterable[str], known: type) -> None:
    """Raises `TypeError` for a keyword that the `TypedDict` `known` does not declare."""
    check_names(given, known.__annotations__, "keyword argument")


def check_attributes(request: Any) -> None:
    """A dataclass checks its arguments, but not the attributes that are set on it later."""
    check_names(vars(request), [field.name for field in dataclasses.fields(request)], "attribute")


def check_names(given: Iterable[str], known: Collection[str], kind: str) -> None:
    for name in given:
        if name not in known:
            closest = difflib.get_close_matches(name, known, 1)
            hint = f"; did you mean `{closest[0]}`?" if closest else ""
            raise TypeError(f"unexpected {kind} `{name}`{hint}")


def as_messages(messages: Conversation) -> list[Any]:
    """A conversation as a new list, in which each reply is its message."""
    if isinstance(messages, str):
        return [{"role": "user", "content": messages}]
    return [message.message if isinstance(message, Reply) else message for message in messages]


def is_count(value: object) -> bool:
    return value is not None and not isinstance(value, bool)


def chat_fields(messages: Conversation, response_format: Format, options: Mapping[str, Any]) -> dict[str, Any]:
    """The body of a chat request. Its `toolbox` is still a Python object, which the runner takes out."""
    history = as_messages(messages)
    fields = {"max_tokens": DEFAULT_MAX_TOKENS, **options}
    if (system := fields.pop("system", None)) is not None:
        history.insert(0, {"role": "system", "content": system})
    if is_count(fields.get("logprobs")):
        fields |= {"logprobs": True, "top_logprobs": fields["logprobs"]}
    fields["messages"] = with_media(history, fields.pop("images", None), fields.pop("audio", None))
    fields["tools"] = [describe_tool(tool) for tool in fields.get("tools") or []]
    if not isinstance(fields.get("toolbox"), Toolbox | None):
        raise InvalidRequestError("`toolbox` must be a `Toolbox`, such as `Toolbox([function])`", "toolbox")
    choice = fields.get("tool_choice")
    if callable(choice) or (isinstance(choice, str) and choice not in ("auto", "none", "required")):
        fields["tool_choice"] = {"type": "function", "function": {"name": getattr(choice, "__name__", choice)}}
    return fields | {"response_format": describe_format(response_format)}


def completion_fields(
    prompt: Prompt, response_format: Format, options: Mapping[str, Any], context_length: int
) -> dict[str, Any]:
    """The body of a completion request. `max_tokens=None` is sent as `context_length`, since null would mean 16."""
    check_keywords(options, CompletionOptions)
    if not isinstance(prompt, str) and any(isinstance(item, str | Sequence) for item in prompt):
        raise InvalidRequestError("a prompt is a string or token ids; use `complete_batch` for several", "prompt")
    max_tokens = options.get("max_tokens", DEFAULT_MAX_TOKENS)
    logprobs = options.get("logprobs")
    return {
        **options,
        "logprobs": logprobs if is_count(logprobs) else 0 if logprobs else None,
        "prompt": prompt,
        "max_tokens": context_length if max_tokens is None else max_tokens,
        "response_format": describe_format(response_format),
    }


def describe_format(response_format: Format) -> Mapping[str, Any] | None:
    """OpenAI's `response_format` for a Pydantic model. A dict is already one."""
    if not isinstance(response_format, type):
        return response_format
    if not issubclass(response_format, pydantic.BaseModel):
        raise InvalidRequestError("`response_format` must be a Pydantic model or a dict", "response_format")
    return {"type": "json_schema", "json_schema": {"schema": forbid_extra_keys(response_format.model_json_schema())}}


def forbid_extra_keys(schema: dict[str, Any]) -> dict[str, Any]:
    """Forbids the keys that a Pydantic model would only throw away."""
    for part in [schema, *schema.get("$defs", {}).values()]:
        if "properties" in part:
            part.setdefault("additionalProperties", False)
    return schema


def to_plain(value: Any) -> Any:
    """Converts a value that `json` cannot write to one that it can."""
    if isinstance(value, pydantic.BaseModel):
        return value.model_dump(exclude_none=True)
    if hasattr(value, "tolist"):  # NumPy's arrays and numbers, and tensors.
        return value.tolist()
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, Sequence) and not isinstance(value, bytes):
        return list(value)
    raise TypeError(f"a {type(value).__name__} cannot be sent")


def to_json(fields: Mapping[str, Any]) -> str:
    """Writes a request's body, one field at a time so that an error can name its field."""
    parts = []
    for name, value in fields.items():
        try:
            parts.append(f'"{name}": {json.dumps(value, default=to_plain, allow_nan=False)}')
        except (TypeError, ValueError, RecursionError) as error:
            raise InvalidRequestError(f"invalid `{name}`: {error}", name) from None
    return "{" + ", ".join(parts) + "}"
