"""The runner whose calls block."""

import contextlib
import itertools
import json
from collections.abc import Callable, Generator, Iterable
from typing import Any, Literal, TypeVar, overload

import pydantic
from typing_extensions import Self, Unpack

from ._audio import Recording
from ._base import BaseRunner, Examples, batch_inputs, with_input_index
from ._jobs import (
    GeneratedImage,
    ImageOptions,
    Speech,
    SpeechOptions,
    Transcription,
    TranscriptionOptions,
    image_job,
    speech_job,
    transcription_job,
    update_progress,
)
from ._loading import LoadOptions, Source, StrPath
from ._native import Task, WakeQueue
from ._options import CompletionOptions, Conversation, Format, Job, LabelOptions, Prompt, ToolOptions
from ._pooling import (
    Classifiable,
    Classification,
    Embeddable,
    EmbeddingOptions,
    EmbeddingRequest,
    Ranking,
    Vectors,
    classification_job,
    rerank_job,
)
from ._progress import progress_bar
from ._reply import LabelScores, Reply, Score
from ._requests import ChatCompletionRequest, CompletionRequest
from ._responses import ChatCompletionChunkResponse, ChatCompletionResponse, CompletionResponse, Stats
from ._stream import Piece
from ._waiting import TICK_MILLISECONDS, items, poll
from ._weights import Perplexity
from .errors import EngineError, InvalidRequestError

Model = TypeVar("Model", bound=pydantic.BaseModel)


class Runner(BaseRunner):
    """A loaded model: a Hub id, a folder, a GGUF or UQFF file or a `Which`. See `LoadOptions` for the keywords.

    Calls release the GIL, and those of several threads are batched together. Ctrl-C cancels a call.
    """

    def __init__(self, which: Source, **options: Unpack[LoadOptions]) -> None:
        super().__init__(which, **options)
        with contextlib.closing(self._loading) as loading:
            for _ in items(loading.native.task, loading.show_progress):
                pass
            self._loaded = loading.take_model()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @overload
    def chat(
        self, messages: Conversation, *, response_format: type[Model], **options: Unpack[ToolOptions]
    ) -> Reply[Model]: ...
    @overload
    def chat(
        self, messages: Conversation, *, response_format: Format = None, **options: Unpack[ToolOptions]
    ) -> Reply[Any]: ...
    def chat(
        self, messages: Conversation, *, response_format: Format = None, **options: Unpack[ToolOptions]
    ) -> Reply[Any]:
        """Answers a message or a list of them. With a `response_format`, the reply's `parsed` is the value."""
        reply: Reply[Any] = self._run(self._chat_job(messages, response_format, options))
        return reply

    def complete(
        self, prompt: Prompt, *, response_format: Format = None, **options: Unpack[CompletionOptions]
    ) -> Reply[Any]:
        """Continues a text or token ids, with no chat template."""
        reply: Reply[Any] = self._run(self._completion_job(prompt, response_format, options))
        return reply

    def chat_stream(
        self, messages: Conversation, *, response_format: Format = None, **options: Unpack[ToolOptions]
    ) -> Generator[Piece, None, None]:
        """Yields the answer as it comes, in pieces that are strings of its text. Leaving the loop cancels the rest."""
        return self._stream(self._chat_stream_job(messages, response_format, options))

    def complete_stream(
        self, prompt: Prompt, *, response_format: Format = None, **options: Unpack[CompletionOptions]
    ) -> Generator[Piece, None, None]:
        """Yields the continuation as it comes. Leaving the loop cancels the rest."""
        return self._stream(self._completion_stream_job(prompt, response_format, options))

    @overload
    def chat_batch(
        self,
        conversations: Iterable[Conversation],
        *,
        response_format: Format = None,
        return_exceptions: Literal[False] = False,
        **options: Unpack[ToolOptions],
    ) -> list[Reply[Any]]: ...
    @overload
    def chat_batch(
        self,
        conversations: Iterable[Conversation],
        *,
        response_format: Format = None,
        return_exceptions: bool,
        **options: Unpack[ToolOptions],
    ) -> list[Reply[Any] | EngineError]: ...
    def chat_batch(
        self,
        conversations: Iterable[Conversation],
        *,
        response_format: Format = None,
        return_exceptions: bool = False,
        **options: Unpack[ToolOptions],
    ) -> list[Any]:
        """Answers chats together, in order. With `return_exceptions`, a bad one gives its error instead of raising."""
        return self._batch(
            conversations, lambda chat: self._chat_job(chat, response_format, options), return_exceptions
        )

    @overload
    def complete_batch(
        self,
        prompts: Iterable[Prompt],
        *,
        response_format: Format = None,
        return_exceptions: Literal[False] = False,
        **options: Unpack[CompletionOptions],
    ) -> list[Reply[Any]]: ...
    @overload
    def complete_batch(
        self,
        prompts: Iterable[Prompt],
        *,
        response_format: Format = None,
        return_exceptions: bool,
        **options: Unpack[CompletionOptions],
    ) -> list[Reply[Any] | EngineError]: ...
    def complete_batch(
        self,
        prompts: Iterable[Prompt],
        *,
        response_format: Format = None,
        return_exceptions: bool = False,
        **options: Unpack[CompletionOptions],
    ) -> list[Any]:
        """Continues prompts together, in order. `return_exceptions` is as for `chat_batch`."""
        return self._batch(
            prompts, lambda prompt: self._completion_job(prompt, response_format, options), return_exceptions
        )

    def score(self, text: str, *, prefix: str = "") -> Score:
        """The logprob of each token of `text`, after `prefix`. With no prefix or start token, the first has none."""
        score: Score = self._run(self._score_job(text, prefix))
        return score

    def score_labels(
        self, messages: Conversation, labels: Iterable[str], **options: Unpack[LabelOptions]
    ) -> LabelScores:
        """The probability that the answer starts with each of up to 128 labels. The messages should ask for one."""
        scores: LabelScores = self._run(self._labels_job(messages, labels, options))
        return scores

    def load_adapter(self, name: str, source: StrPath) -> None:
        """Loads a LoRA or a fine-tune, for the requests that have its name in their `adapters`."""
        self._call(self._adapter_task(name, source))

    def train_gate(self, examples: Examples, *, save_to: StrPath | None = None) -> None:
        """Trains an AnyMoE gate on pairs of a prompt and an expert's name, or on a file of them, and uses it."""
        self._call(self._gate_task(examples, save_to))

    def route(self, prompt: str) -> str:
        """The expert that the gate would send a prompt to."""
        return str(self._call(self._track(self._model.route(prompt))))

    def perplexity(
        self, text: str, *, base: BaseRunner | None = None, chunk_tokens: int = 512, max_chunks: int | None = None
    ) -> Perplexity:
        """Scores the second half of each chunk of a text, and with a `base` model measures the divergence from it."""
        return Perplexity.model_validate(self._call(self._perplexity_task(text, base, chunk_tokens, max_chunks)))

    def embed(self, inputs: Embeddable, **options: Unpack[EmbeddingOptions]) -> Vectors:
        """The vector of a text or of token ids, or for a list of either an array with a row for each."""
        vectors: Vectors = self._run(self._embedding_job(inputs, options))
        return vectors

    def rerank(
        self,
        query: str,
        documents: Iterable[str],
        *,
        top_n: int | None = None,
        truncate_sequence: bool = True,
        max_tokens_per_doc: int | None = None,
    ) -> list[Ranking]:
        """Scores documents against a query with a cross-encoder, and returns the best first.

        A document is cut to `max_tokens_per_doc`, and to what the model can read unless `truncate_sequence` is False.
        """
        rankings: list[Ranking] = self._run(rerank_job(query, documents, top_n, truncate_sequence, max_tokens_per_doc))
        return rankings

    @overload
    def classify(self, inputs: str, *, truncate_sequence: bool = False) -> Classification: ...  # type: ignore[overload-overlap]
    @overload
    def classify(self, inputs: Classifiable, *, truncate_sequence: bool = False) -> list[Classification]: ...
    def classify(self, inputs: str | Classifiable, *, truncate_sequence: bool = False) -> Any:
        """Scores a text against a classifier's labels, or each of a list of texts or of pairs of texts."""
        return self._run(classification_job(inputs, truncate_sequence))

    def send_embedding_request(self, request: EmbeddingRequest, model_id: str | None = None) -> list[list[float]]:
        """A vector for each input, as plain lists."""
        vectors: list[list[float]] = self._run(self._request_job(request, model_id))
        return vectors

    def transcribe(self, audio: Recording, **options: Unpack[TranscriptionOptions]) -> Transcription:
        """Transcribes a recording: a path, a URL, the contents of a file, or `Audio`."""
        transcription: Transcription = self._run(transcription_job(audio, options))
        return transcription

    def generate_audio(self, text: str, **options: Unpack[SpeechOptions]) -> Speech:
        """Speaks a text. For Dia, `[S1]` and `[S2]` start each speaker's turn."""
        speech: Speech = self._run_with_progress(speech_job(text, options))
        return speech

    def generate_image(self, prompt: str, **options: Unpack[ImageOptions]) -> list[GeneratedImage]:
        """Makes `n` images, by default one."""
        images: list[GeneratedImage] = self._run_with_progress(image_job(prompt, options))
        return images

    def kind(self) -> str:
        """What the model is for: text, vision, audio, embedding, classification, transcription, speech or diffusion."""
        return self._model.kind()

    def send_chat_completion_request(
        self, request: ChatCompletionRequest, model_id: str | None = None
    ) -> ChatCompletionResponse | Generator[ChatCompletionChunkResponse, None, None]:
        """The whole response, or if the request has `stream` then its chunks."""
        job = self._request_job(request, model_id)
        return self._stream(job) if request.stream else self._run(job)

    def send_completion_request(self, request: CompletionRequest, model_id: str | None = None) -> CompletionResponse:
        """The whole response to a raw prompt."""
        response: CompletionResponse = self._run(self._request_job(request, model_id))
        return response

    def apply_chat_template(self, messages: Conversation, **options: Unpack[ToolOptions]) -> str:
        """The prompt that `chat` would give the model."""
        return self._render(messages, options)

    def tokenize(self, text: str, add_special_tokens: bool = False) -> list[int]:
        """The ids of a text, in which control tokens are parsed. Special tokens are those such as a start token."""
        return self._model.tokenize(text, add_special_tokens)

    def detokenize(self, tokens: Iterable[int], skip_special_tokens: bool = False) -> str:
        """The text of token ids."""
        return self._detokenize(tokens, skip_special_tokens)

    tokenize_text = tokenize
    detokenize_text = detokenize

    def max_sequence_length(self) -> int:
        """The most tokens that a prompt and its answer can have together."""
        return self._model.context_length()

    def stats(self) -> Stats:
        """The model's queue, KV cache and token counts."""
        return self._stats()

    def _call(self, task: Task) -> Any:
        (result,) = items(task)
        return json.loads(result)

    def _run(self, job: Job) -> Any:
        _accepted, response = items(self._start(job))
        return job.parse(response)

    def _run_with_progress(self, job: Job) -> Any:
        with contextlib.closing(items(self._start(job))) as steps, progress_bar(self._progress, unit="step") as bar:
            for item in steps:
                update_progress(bar, item)
        return job.parse(item)

    def _stream(self, job: Job) -> Generator[Any, None, None]:
        def pieces() -> Generator[Any, None, None]:
            with contextlib.closing(items(self._start(job))) as documents:
                yield next(documents)
                for document in documents:
                    if (piece := job.parse(document)) is not None:
                        yield piece

        # Run up to the request's acceptance, so that a bad one raises here.
        stream = pieces()
        next(stream)
        return stream

    def _batch(self, inputs: Iterable[Any], make_job: Callable[[Any], Job], return_exceptions: bool) -> list[Any]:
        """Runs a job for each input on this one thread, with up to `_batch_window` in flight.

        Each task is polled with its input's index as the token.
        """
        inputs = batch_inputs(inputs)
        results: list[Any] = [None] * len(inputs)
        running: dict[int, tuple[Job, Task]] = {}
        unstarted = iter(range(len(inputs)))
        queue = WakeQueue()

        def advance(index: int) -> bool:
            """Starts or polls one input, and returns whether it has its result."""
            try:
                if index not in running:
                    job = make_job(inputs[index])
                    running[index] = (job, self._start(job))
                job, task = running[index]
                item, _ = poll(task, queue, index)
                if item == "":  # The request was accepted, and its response may be ready too.
                    item, _ = poll(task, queue, index)
                if item is None:
                    return False
                results[index] = job.parse(item)
            except InvalidRequestError as error:
                results[index] = with_input_index(error, index)
                if not return_exceptions:
                    raise
            return True

        with progress_bar(self._progress, total=len(inputs), unit="input") as bar:
            try:
                while True:
                    ready = list(itertools.islice(unstarted, self._batch_window - len(running)))
                    if not ready:
                        if not running:
                            break
                        ready = list(set(queue.wait(TICK_MILLISECONDS)).intersection(running))
                    for index in ready:
                        if advance(index):
                            running.pop(index, None)
                            bar.update()
            finally:
                for _, task in running.values():
                    task.close()
        return results
