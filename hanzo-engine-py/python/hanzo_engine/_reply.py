"""What `chat`, `complete`, `score` and `score_labels` return."""

import json
import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

import pydantic
import pydantic_core

from ._responses import (
    ChatCompletionResponse,
    Citation,
    CompletionResponse,
    Record,
    ResponseMessage,
    TokenLogprob,
    ToolRun,
    Usage,
)
from .errors import InvalidRequestError, OutputError

Parsed = TypeVar("Parsed", covariant=True)


def arguments_adapter(function: Any) -> pydantic.TypeAdapter[Any]:
    """Describes a function's arguments. Validating them with it calls the function."""
    return pydantic.TypeAdapter(function)


@dataclass(frozen=True)
class ToolCall:
    """The model's request to run a tool. Nothing runs until you call `run`."""

    id: str
    name: str
    arguments_json: str
    _function: Callable[..., Any] | None = field(default=None, repr=False, compare=False)

    @property
    def arguments(self) -> Any:
        """The arguments as a dict."""
        try:
            return json.loads(self.arguments_json)
        except (ValueError, RecursionError) as error:
            raise OutputError(f"the arguments for `{self.name}` are not JSON: {error}", self.arguments_json) from None

    def run(self) -> Any:
        """Calls the function that was given as this tool, with its arguments checked against their types."""
        if self._function is None:
            raise OutputError(f"`{self.name}` is not one of the functions that were given", self.arguments_json)
        try:
            return arguments_adapter(self._function).validate_json(self.arguments_json)
        except pydantic.ValidationError as error:
            raise OutputError(f"the arguments do not fit `{self.name}`: {error}", self.arguments_json) from error

    def result(self, value: object) -> dict[str, str]:
        """The message that answers this call. What is not a string is written as JSON."""
        content = value if isinstance(value, str) else pydantic_core.to_json(value, serialize_unknown=True).decode()
        return {"role": "tool", "tool_call_id": self.id, "content": content}


class Reply(str, Generic[Parsed]):
    """An answer. It is a string, so it can be printed and compared, and it can go back into a chat as a message."""

    finish_reason: str
    """One of stop, length and tool_calls."""
    usage: Usage
    reasoning: str | None
    tool_calls: list[ToolCall]
    tool_runs: list[ToolRun]
    """The calls that the engine made itself."""
    citations: list[Citation]
    logprobs: list[TokenLogprob] | None
    """An entry for each token, if they were asked for."""
    message: dict[str, Any]
    """The answer as a message of OpenAI's API."""
    _format: type[pydantic.BaseModel] | None

    @property
    def parsed(self) -> Parsed:
        """The answer as an instance of the Pydantic response format, or else as plain JSON."""
        try:
            value: Any = self._format.model_validate_json(str(self)) if self._format else json.loads(self)
        except (ValueError, RecursionError) as error:
            advice = "; raise `max_tokens`" if self.finish_reason == "length" else ""
            raise OutputError(f"the answer does not fit its format{advice}: {error}", str(self)) from error
        parsed: Parsed = value
        return parsed

    def to_dict(self) -> dict[str, Any]:
        """The message, with the finish reason, the usage and any logprobs."""
        fields = self.message | {"finish_reason": self.finish_reason, "usage": self.usage.to_dict()}
        if self.logprobs is not None:
            fields["logprobs"] = [token.to_dict() for token in self.logprobs]
        return fields

    def to_json(self) -> str:
        """`to_dict` as JSON. `json.dumps` would write only the text, since a reply is a string."""
        return json.dumps(self.to_dict(), ensure_ascii=False)

    @staticmethod
    def from_dict(fields: Mapping[str, Any], tools: Iterable[Any] = ()) -> "Reply[Any]":
        """The reply that gave this `to_dict`. Its calls can be run if their functions are in `tools`."""
        try:
            ending = Ending.model_validate(fields)
            message = ResponseMessage.model_validate({"content": None, **fields})
        except pydantic.ValidationError as error:
            raise InvalidRequestError(f"it is not a reply: {error}", "reply") from None
        return new_reply(message, ending, None, tools)

    @staticmethod
    def from_json(text: str | bytes, tools: Iterable[Any] = ()) -> "Reply[Any]":
        """The reply that gave this `to_json`."""
        return Reply.from_dict(read_json(text, "reply"), tools)

    def __repr__(self) -> str:
        return f"Reply({str(self)!r}, tool_calls={self.tool_calls})" if self.tool_calls else super().__repr__()

    def _repr_markdown_(self) -> str | None:
        return str(self) or None


class Ending(Record, frozen=True):
    """What a reply has besides its message."""

    finish_reason: str
    usage: Usage
    logprobs: list[TokenLogprob] | None = None


def read_json(text: str | bytes, name: str) -> Any:
    """Parses the JSON of a stored `name`, which may start with a byte order mark."""
    try:
        return json.loads(text.removeprefix("\ufeff") if isinstance(text, str) else text)
    except (ValueError, RecursionError) as error:
        raise InvalidRequestError(f"invalid `{name}`: it is not JSON: {error}", name) from None


def make_reply(
    response: ChatCompletionResponse | CompletionResponse, response_format: object, tools: Iterable[Any]
) -> Reply[Any]:
    """The first choice of a response."""
    if isinstance(response, ChatCompletionResponse):
        answer = response.choices[0]
        message = answer.message
        logprobs = None if answer.logprobs is None else answer.logprobs.content
    else:
        completion = response.choices[0]
        message = ResponseMessage(role="assistant", content=completion.text)
        logprobs = None if completion.logprobs is None else completion.logprobs.as_tokens()
    ending = Ending(finish_reason=response.choices[0].finish_reason, usage=response.usage, logprobs=logprobs)
    return new_reply(message, ending, response_format, tools)


def new_reply(message: ResponseMessage, ending: Ending, response_format: object, tools: Iterable[Any]) -> Reply[Any]:
    """Each tool call is bound to the function of that name in `tools`."""
    functions = {tool.__name__: tool for tool in tools if callable(tool)}
    reply: Reply[Any] = Reply(message.content or "")
    reply.finish_reason = ending.finish_reason
    reply.usage = ending.usage
    reply.logprobs = ending.logprobs
    reply.reasoning = message.reasoning_content
    reply.message = message.to_dict()
    reply.tool_calls = [
        ToolCall(call.id, call.function.name, call.function.arguments, functions.get(call.function.name))
        for call in message.tool_calls or []
    ]
    reply.tool_runs = message.tool_runs or []
    reply.citations = [annotation.url_citation for annotation in message.annotations or []]
    reply._format = response_format if isinstance(response_format, type) else None
    return reply


class Score(Record, frozen=True):
    """How likely a text is to the model. The lists have an entry for each token that was scored."""

    tokens: list[str]
    token_ids: list[int]
    logprobs: list[float]

    @property
    def total(self) -> float:
        """The natural logarithm of the text's probability."""
        return math.fsum(self.logprobs)

    @property
    def perplexity(self) -> float:
        """The exponential of the mean negative logprob."""
        return math.exp(-self.total / len(self.logprobs))


class LabelScore(Record, frozen=True):
    label: str
    probability: float
    """Its share among the labels, so that these add up to one."""
    logprob: float
    """The sum of its tokens' logprobs. If these are all very low, the model would rather say something else."""


class LabelScores(Record, frozen=True):
    """How likely an answer is to start with each of some labels."""

    label: str
    """The likeliest."""
    labels: list[LabelScore]
    """All of them, the likeliest first."""
    usage: Usage

    @property
    def probabilities(self) -> dict[str, float]:
        """The probability of each label."""
        return {each.label: each.probability for each in self.labels}
