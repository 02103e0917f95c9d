"""The request classes of `send_chat_completion_request` and `send_completion_request`, as mistral.rs names them."""

import enum
import json
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any

from ._options import Conversation, Format, Prompt, chat_fields, check_attributes
from ._sampling import SamplingFields
from ._tools import Toolbox
from .errors import InvalidRequestError

OPENAI_NAMES = {"n_choices": "n", "stop_seqs": "stop", "echo_prompt": "echo"}
"""The fields whose names differ in OpenAI's API."""


class ToolChoice(str, enum.Enum):
    """Whether the model must call a tool. A tool's name may be given instead."""

    NoTools = "none"
    Auto = "auto"
    Required = "required"


@dataclass(kw_only=True)
class Request(SamplingFields):
    def _fields(self) -> dict[str, Any]:
        """The body of the request in OpenAI's API."""
        check_attributes(self)
        fields = {OPENAI_NAMES.get(name, name): value for name, value in vars(self).items()}
        grammar_type = fields.pop("grammar_type")
        if (grammar_type is None) != (self.grammar is None):
            raise InvalidRequestError("give both `grammar` and `grammar_type`, or neither", "grammar")
        if self.grammar is not None:
            is_json = grammar_type in ("json_schema", "llguidance")
            fields["grammar"] = {
                "type": grammar_type,
                "value": parse_json_text(self.grammar, "grammar") if is_json else self.grammar,
            }
        return fields


@dataclass
class ChatCompletionRequest(Request):
    """A chat, for `send_chat_completion_request`. A runner answers to any `model`."""

    messages: Conversation
    model: str = "default"
    _: KW_ONLY
    stream: bool = False
    logprobs: bool = False
    top_logprobs: int | None = None
    response_format: Format = None
    tool_schemas: Sequence[str | Mapping[str, Any]] | None = None
    """Tools as OpenAI's API has them, or their JSON."""
    tool_choice: ToolChoice | str | None = None
    continue_final_message: bool = False
    enable_thinking: bool | None = None
    reasoning_effort: str | None = None
    toolbox: Toolbox | None = None
    web_search_options: Mapping[str, Any] | None = None

    def _fields(self) -> dict[str, Any]:
        fields = super()._fields()
        fields["tools"] = [parse_json_text(tool, "tool_schemas") for tool in fields.pop("tool_schemas") or []]
        return chat_fields(self.messages, self.response_format, fields)


@dataclass
class CompletionRequest(Request):
    """A raw prompt, for `send_completion_request`. A runner answers to any `model`."""

    prompt: Prompt
    model: str = "default"
    _: KW_ONLY
    echo_prompt: bool = False
    suffix: str | None = None
    """The text that follows the answer, for a model that can fill in the middle."""
    best_of: int | None = None
    logprobs: int | None = None
    """Returns logprobs, with this many alternatives."""


def parse_json_text(value: object, name: str) -> Any:
    """Parses the field `name` if it is a string. Any other value is already parsed."""
    try:
        return json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError) as error:
        raise InvalidRequestError(f"invalid `{name}`: it is not JSON: {error}", name) from None
