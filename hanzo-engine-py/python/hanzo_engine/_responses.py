"""Responses, in the shapes of OpenAI's API."""

from typing import Any

import pydantic


class Record(pydantic.BaseModel, frozen=True, defer_build=True):
    """An immutable result. Its validator is built on first use, which keeps the package's import quick."""

    def to_dict(self) -> dict[str, Any]:
        """The fields that are not None, as plain dicts and lists."""
        return self.model_dump(exclude_none=True)


class PromptTokensDetails(Record, frozen=True):
    cached_tokens: int


class Usage(Record, frozen=True):
    """What a request cost, in tokens."""

    prompt_tokens: int
    completion_tokens: int
    total_tokens: int
    prompt_tokens_details: PromptTokensDetails


class Stats(Record, frozen=True):
    """What a model is doing, as of its latest step."""

    running: int
    waiting: int
    cache_used_bytes: int
    cache_allocated_bytes: int
    cache_limit_bytes: int
    bytes_to_repack: int
    """Weights that are yet to be repacked into memory. At zero the model has its full speed."""
    computed_tokens: int
    generated_tokens: int
    guessed_tokens: int
    """Draft tokens that speculative decoding proposed and verified."""
    accepted_guesses: int
    """Draft tokens that were accepted."""
    preemptions: int
    encoded_tiles: int
    """Image tiles put through the vision encoder."""
    recorded_steps: int
    """CUDA graphs that have been captured."""
    computing_seconds: float
    sampling_seconds: float
    scheduling_seconds: float
    drafter_steps: int
    """Times that a draft head or a draft model was run for draft tokens."""
    drafting_seconds: float
    """Time spent proposing draft tokens. It is part of `computing_seconds`."""
    speculation_cost_seconds: float
    """All the time that speculative decoding has added: drafting, and making steps longer than plain ones."""
    speculation_saved_seconds: float
    """The time that the accepted draft tokens would have taken in plain steps."""
    parallel_jobs: int
    """Jobs that the CPU's threads could share."""
    parallel_seconds: float
    """The time of those jobs. More threads would shorten nothing else."""


class CalledFunction(Record, frozen=True):
    name: str
    arguments: str


class ToolCallResponse(Record, frozen=True):
    id: str
    type: str
    function: CalledFunction


class ToolRun(Record, frozen=True):
    """A call that the engine made for the model, and what the model was told."""

    id: str
    name: str
    arguments: str
    output: str
    is_error: bool


class Citation(Record, frozen=True):
    """A page that an answer draws on, and the characters of its mark, such as `[1]`."""

    url: str
    title: str
    start_index: int
    end_index: int


class Annotation(Record, frozen=True):
    type: str
    url_citation: Citation


class ResponseMessage(Record, frozen=True):
    role: str
    content: str | None
    reasoning_content: str | None = None
    tool_calls: list[ToolCallResponse] | None = None
    annotations: list[Annotation] | None = None
    tool_runs: list[ToolRun] | None = None


class TopLogprob(Record, frozen=True):
    token: str
    logprob: float
    bytes: list[int] | None = None
    """Only a chat's tokens have it."""


class TokenLogprob(TopLogprob, frozen=True):
    """A generated token, and the likeliest alternatives, before temperature, penalties and biases."""

    top_logprobs: list[TopLogprob]


class Logprobs(Record, frozen=True):
    content: list[TokenLogprob]


class Choice(Record, frozen=True):
    index: int
    message: ResponseMessage
    finish_reason: str
    logprobs: Logprobs | None


class Envelope(Record, frozen=True):
    """The fields that every response and chunk has."""

    id: str
    object: str
    created: int
    model: str


class ChatCompletionResponse(Envelope, frozen=True):
    """The whole response to a chat."""

    choices: list[Choice]
    usage: Usage

    def _repr_markdown_(self) -> str | None:
        return "\n\n---\n\n".join(choice.message.content or "" for choice in self.choices) or None


class FunctionDelta(Record, frozen=True):
    name: str | None = None
    arguments: str


class ToolCallDelta(Record, frozen=True):
    index: int
    id: str | None = None
    type: str | None = None
    function: FunctionDelta


class Delta(Record, frozen=True):
    role: str | None = None
    content: str | None = None
    reasoning_content: str | None = None
    tool_calls: list[ToolCallDelta] | None = None
    annotations: list[Annotation] | None = None
    tool_runs: list[ToolRun] | None = None


class ChunkChoice(Record, frozen=True):
    index: int
    delta: Delta
    finish_reason: str | None
    logprobs: Logprobs | None


class ChatCompletionChunkResponse(Envelope, frozen=True):
    """A piece of a streamed response to a chat."""

    choices: list[ChunkChoice]


class CompletionLogprobs(Record, frozen=True):
    tokens: list[str]
    token_logprobs: list[float | None]
    top_logprobs: list[dict[str, float] | None]
    text_offset: list[int]

    def as_tokens(self) -> list[TokenLogprob]:
        """The same in the form that a chat has."""
        tokens = []
        for token, logprob, top in zip(self.tokens, self.token_logprobs, self.top_logprobs, strict=True):
            alternatives = [TopLogprob(token=text, logprob=value) for text, value in (top or {}).items()]
            tokens.append(TokenLogprob(token=token, logprob=logprob or 0.0, top_logprobs=alternatives))
        return tokens


class CompletionChoice(Record, frozen=True):
    index: int
    text: str
    finish_reason: str
    logprobs: CompletionLogprobs | None


class CompletionResponse(Envelope, frozen=True):
    """The whole response to a raw prompt."""

    choices: list[CompletionChoice]
    usage: Usage

    def _repr_markdown_(self) -> str | None:
        return "\n\n---\n\n".join(choice.text for choice in self.choices) or None
