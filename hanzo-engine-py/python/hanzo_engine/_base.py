"""What `Runner` and `AsyncRunner` share, which is everything but how they wait.

A public method builds a `Job` with one of the `_*_job` methods here, and `_start` turns that into a native task. The
task's first item is empty, and says that the request was accepted. The runner passes the others to the job's `parse`.
"""

import asyncio
import json
import os
import weakref
from collections.abc import Iterable, Mapping
from typing import Any

from typing_extensions import Unpack

from . import _native
from ._loading import Loading, LoadOptions, Source, StrPath, model_id_of
from ._logits import new_queue, start_processing
from ._options import (
    Conversation,
    Format,
    Job,
    LabelOptions,
    Prompt,
    ToolOptions,
    chat_fields,
    check_attributes,
    check_keywords,
    completion_fields,
    to_json,
)
from ._pooling import Embeddable, EmbeddingRequest, embedding_job
from ._reply import LabelScores, Reply, Score, make_reply
from ._requests import ChatCompletionRequest, CompletionRequest
from ._responses import ChatCompletionChunkResponse, ChatCompletionResponse, CompletionResponse, Stats
from ._stream import PieceMaker
from ._tools import ToolDispatcher, native_toolbox
from .errors import ClosedError, InvalidRequestError

STREAM = {"stream": True, "stream_options": {"include_usage": True}}
Examples = StrPath | Iterable[tuple[str, str | int]]


class BaseRunner:
    def __init__(self, which: Source, **options: Unpack[LoadOptions]) -> None:
        self._loading = Loading(which, options)
        self._name = model_id_of(which)
        self._seed = options.get("seed")
        self._progress = options.get("progress")
        # A batch keeps this many requests in flight: enough to fill every step, without queueing a whole data set.
        self._batch_window: int = 2 * (options.get("max_seqs") or 32)
        self._tasks: weakref.WeakSet[_native.Task] = weakref.WeakSet()
        self._loaded: _native.Model | None = None

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self._name!r})"

    def close(self) -> None:
        """Cancels what is running, and frees the model. Later calls raise `ClosedError`."""
        self._loading.close()
        if self._loaded is not None:
            self._loaded.close()
        while self._tasks:
            try:
                self._tasks.pop().close()
            except KeyError:  # Its thread dropped it meanwhile.
                break

    def list_models(self) -> list[str]:
        """The name of its one model."""
        return [self._name]

    def list_adapters(self) -> list[str]:
        """The names of its adapters, in the order in which they were loaded."""
        return self._model.adapters()

    def unload_adapter(self, name: str) -> None:
        """Forgets an adapter. The requests that use it finish first."""
        self._model.unload_adapter(name)

    @property
    def _model(self) -> _native.Model:
        if self._loaded is None:
            raise ClosedError("the model has not loaded")
        return self._loaded

    def _start(self, job: Job, loop: asyncio.AbstractEventLoop | None = None) -> _native.Task:
        """Starts a job. The async functions of its toolbox run on `loop`."""
        fields = dict(job.fields)
        if fields.get("seed") is None:
            fields["seed"] = self._seed
        toolbox = fields.pop("toolbox", None)
        native = None if toolbox is None else native_toolbox(toolbox)
        processor = fields.pop("logits_processor", None)
        logits = None if processor is None else new_queue(processor)
        task = self._track(self._model.start(job.route, self._name, to_json(fields), native, logits))
        if logits is not None:
            start_processing(processor, logits)
        if native is not None:
            ToolDispatcher(toolbox, native, loop).start()
        return task

    def _track(self, task: _native.Task) -> _native.Task:
        """Remembers a task, so that `close` cancels it."""
        self._tasks.add(task)
        return task

    def _adapter_task(self, name: str, source: StrPath) -> _native.Task:
        return self._track(self._model.load_adapter(name, os.path.expanduser(source)))

    def _gate_task(self, examples: Examples, save_to: StrPath | None) -> _native.Task:
        path = None if save_to is None else os.path.expanduser(save_to)
        if isinstance(examples, str | os.PathLike):
            return self._track(self._model.train_gate(os.path.expanduser(examples), path))
        return self._track(self._model.train_gate([(prompt, str(expert)) for prompt, expert in examples], path))

    def _perplexity_task(
        self, text: str, base: "BaseRunner | None", chunk_tokens: int, max_chunks: int | None
    ) -> _native.Task:
        # A negative count is passed as 0, for the engine to refuse.
        chunk_tokens = max(chunk_tokens, 0)
        max_chunks = None if max_chunks is None else max(max_chunks, 0)
        base_model = None if base is None else base._model
        return self._track(self._model.perplexity(text, base_model, chunk_tokens, max_chunks))

    def _chat_job(self, messages: Conversation, response_format: Format, options: Mapping[str, Any]) -> Job:
        check_keywords(options, ToolOptions)

        def parse(text: str) -> Reply[Any]:
            response = ChatCompletionResponse.model_validate_json(text)
            return make_reply(response, response_format, options.get("tools") or [])

        return Job("chat", chat_fields(messages, response_format, options), parse)

    def _completion_job(self, prompt: Prompt, response_format: Format, options: Mapping[str, Any]) -> Job:
        fields = completion_fields(prompt, response_format, options, self._model.context_length())

        def parse(text: str) -> Reply[Any]:
            return make_reply(CompletionResponse.model_validate_json(text), response_format, [])

        return Job("complete", fields, parse)

    def _chat_stream_job(self, messages: Conversation, response_format: Format, options: Mapping[str, Any]) -> Job:
        check_keywords(options, ToolOptions)
        fields = chat_fields(messages, response_format, options) | STREAM
        return Job("chat", fields, PieceMaker(response_format, options.get("tools") or []).parse)

    def _completion_stream_job(self, prompt: Prompt, response_format: Format, options: Mapping[str, Any]) -> Job:
        fields = completion_fields(prompt, response_format, options, self._model.context_length()) | STREAM
        return Job("complete", fields, PieceMaker(response_format, []).parse)

    def _labels_job(self, messages: Conversation, labels: Iterable[str], options: Mapping[str, Any]) -> Job:
        check_keywords(options, LabelOptions)
        if isinstance(labels, str):
            raise InvalidRequestError("`labels` must be a list of strings, not one string", "labels")
        fields = chat_fields(messages, None, options) | {"labels": list(labels)}
        return Job("labels", fields, LabelScores.model_validate_json)

    def _embedding_job(self, inputs: Embeddable, options: Mapping[str, Any]) -> Job:
        return embedding_job(inputs, options, self._model.embedding_dimensions())

    def _request_job(
        self, request: ChatCompletionRequest | CompletionRequest | EmbeddingRequest, model_id: str | None
    ) -> Job:
        if model_id not in (None, "default", self._name):
            raise InvalidRequestError(f"this runner has only the model `{self._name}`", "model_id")
        if isinstance(request, EmbeddingRequest):
            check_attributes(request)
            job = self._embedding_job(request.input, {"truncate_sequence": request.truncate_sequence})
            dimensions = self._model.embedding_dimensions()
            return job._replace(parse=lambda text: job.parse(text).reshape(-1, dimensions).tolist())
        fields = request._fields()
        if isinstance(request, ChatCompletionRequest):
            response_type = ChatCompletionChunkResponse if request.stream else ChatCompletionResponse
            return Job("chat", fields, response_type.model_validate_json)
        if request.max_tokens is None:
            fields["max_tokens"] = self._model.context_length()
        return Job("complete", fields, CompletionResponse.model_validate_json)

    def _score_job(self, text: str, prefix: str) -> Job:
        tokens = self._model.tokenize(prefix + text, True)
        prefix_tokens = self._model.tokenize(prefix, True)
        # Scoring starts where the two differ, so a token that spans the join belongs to the text. The very first
        # token has nothing to be predicted from.
        first = max(1, common_prefix_length(tokens, prefix_tokens))
        if first >= len(tokens):
            raise InvalidRequestError("there is no token to score; give a longer text, or a prefix", "text")

        def parse(response: str) -> Score:
            scores = json.loads(response)["choices"][0]["logprobs"]
            return Score(
                tokens=scores["tokens"][first:], token_ids=tokens[first:], logprobs=scores["token_logprobs"][first:]
            )

        return Job("complete", {"prompt": tokens, "echo": True, "logprobs": 0, "max_tokens": 0}, parse)

    def _render(self, messages: Conversation, options: Mapping[str, Any]) -> str:
        """The prompt that a chat makes."""
        fields = dict(self._chat_job(messages, None, options).fields)
        fields.pop("logits_processor", None)
        toolbox = fields.pop("toolbox", None)
        return self._model.apply_template(to_json(fields), None if toolbox is None else native_toolbox(toolbox))

    def _detokenize(self, tokens: Iterable[int], skip_special_tokens: bool) -> str:
        try:
            return self._model.detokenize(list(tokens), skip_special_tokens)
        except OverflowError:
            raise InvalidRequestError("invalid `tokens`: an id is negative or too large", "tokens") from None

    def _stats(self) -> Stats:
        return Stats.model_validate_json(self._model.stats())


def common_prefix_length(first: list[int], second: list[int]) -> int:
    for index, (a, b) in enumerate(zip(first, second, strict=False)):
        if a != b:
            return index
    return min(len(first), len(second))


def batch_inputs(items: Iterable[Any]) -> list[Any]:
    if isinstance(items, str):
        raise TypeError("a batch is a list of inputs, not one string")
    return list(items)


def with_input_index(error: Exception, index: int) -> Exception:
    """Says which input of a batch an error belongs to."""
    error.args = (f"input {index}: {error}",)
    return error
