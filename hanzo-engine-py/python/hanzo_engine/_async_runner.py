"""The runner for asyncio."""

import asyncio
import contextlib
import functools
import json
from collections.abc import AsyncGenerator, Callable, Iterable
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
from ._native import Task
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
from ._waiting import async_items, next_item
from ._weights import Perplexity
from .errors import EngineError, InvalidRequestError

Model = TypeVar("Model", bound=pydantic.BaseModel)


class AsyncRunner(BaseRunner):
    """`Runner` for asyncio. Concurrent calls are batched together, and cancelling a task cancels its request.

    The model starts to load at once, in the background. The first call, `async with` or `ready` waits for it.
    """

    def __init__(self, which: Source, **options: Unpack[LoadOptions]) -> None:
        super().__init__(which, **options)
        self._load_lock = asyncio.Lock()

    async def ready(self) -> Self:
        """Waits until the model has loaded, and raises if it could not."""
        if self._loaded is None:
            async with self._load_lock:
                if self._loaded is None and self._loading.failure is None:
                    await self._load()
        if self._loading.failure is not None:
            raise self._loading.failure
        return self

    async def __aenter__(self) -> Self:
        try:
            return await self.ready()
        except BaseException:
            self.close()
            raise

    async def __aexit__(self, *_: object) -> None:
        await asyncio.to_thread(self.close)

    @overload
    async def chat(
        self, messages: Conversation, *, response_format: type[Model], **options: Unpack[ToolOptions]
    ) -> Reply[Model]: ...
    @overload
    async def chat(
        self, messages: Conversation, *, response_format: Format = None, **options: Unpack[ToolOptions]
    ) -> Reply[Any]: ...
    async def chat(
        self, messages: Conversation, *, response_format: Format = None, **options: Unpack[ToolOptions]
    ) -> Reply[Any]:
        """See `Runner.chat`."""
        reply: Reply[Any] = await self._run(lambda: self._chat_job(messages, response_format, options))
        return reply

    async def complete(
        self, prompt: Prompt, *, response_format: Format = None, **options: Unpack[CompletionOptions]
    ) -> Reply[Any]:
        """See `Runner.complete`."""
        reply: Reply[Any] = await self._run(lambda: self._completion_job(prompt, response_format, options))
        return reply

    def chat_stream(
        self, messages: Conversation, *, response_format: Format = None, **options: Unpack[ToolOptions]
    ) -> AsyncGenerator[Piece, None]:
        """See `Runner.chat_stream`."""
        return self._stream(lambda: self._chat_stream_job(messages, response_format, options))

    def complete_stream(
        self, prompt: Prompt, *, response_format: Format = None, **options: Unpack[CompletionOptions]
    ) -> AsyncGenerator[Piece, None]:
        """See `Runner.complete_stream`."""
        return self._stream(lambda: self._completion_stream_job(prompt, response_format, options))

    @overload
    async def chat_batch(
        self,
        conversations: Iterable[Conversation],
        *,
        response_format: Format = None,
        return_exceptions: Literal[False] = False,
        **options: Unpack[ToolOptions],
    ) -> list[Reply[Any]]: ...
    @overload
    async def chat_batch(
        self,
        conversations: Iterable[Conversation],
        *,
        response_format: Format = None,
        return_exceptions: bool,
        **options: Unpack[ToolOptions],
    ) -> list[Reply[Any] | EngineError]: ...
    async def chat_batch(
        self,
        conversations: Iterable[Conversation],
        *,
        response_format: Format = None,
        return_exceptions: bool = False,
        **options: Unpack[ToolOptions],
    ) -> list[Any]:
        """See `Runner.chat_batch`."""
        return await self._batch(
            conversations, lambda chat: self._chat_job(chat, response_format, options), return_exceptions
        )

    @overload
    async def complete_batch(
        self,
        prompts: Iterable[Prompt],
        *,
        response_format: Format = None,
        return_exceptions: Literal[False] = False,
        **options: Unpack[CompletionOptions],
    ) -> list[Reply[Any]]: ...
    @overload
    async def complete_batch(
        self,
        prompts: Iterable[Prompt],
        *,
        response_format: Format = None,
        return_exceptions: bool,
        **options: Unpack[CompletionOptions],
    ) -> list[Reply[Any] | EngineError]: ...
    async def complete_batch(
        self,
        prompts: Iterable[Prompt],
        *,
        response_format: Format = None,
        return_exceptions: bool = False,
        **options: Unpack[CompletionOptions],
    ) -> list[Any]:
        """See `Runner.complete_batch`."""
        return await self._batch(
            prompts, lambda prompt: self._completion_job(prompt, response_format, options), return_exceptions
        )

    async def score(self, text: str, *, prefix: str = "") -> Score:
        """See `Runner.score`."""
        score: Score = await self._run(lambda: self._score_job(text, prefix))
        return score

    async def score_labels(
        self, messages: Conversation, labels: Iterable[str], **options: Unpack[LabelOptions]
    ) -> LabelScores:
        """See `Runner.score_labels`."""
        scores: LabelScores = await self._run(lambda: self._labels_job(messages, labels, options))
        return scores

    async def load_adapter(self, name: str, source: StrPath) -> None:
        """See `Runner.load_adapter`."""
        await self._call(lambda: self._adapter_task(name, source))

    async def train_gate(self, examples: Examples, *, save_to: StrPath | None = None) -> None:
        """See `Runner.train_gate`."""
        await self._call(lambda: self._gate_task(examples, save_to))

    async def route(self, prompt: str) -> str:
        """See `Runner.route`."""
        return str(await self._call(lambda: self._track(self._model.route(prompt))))

    async def perplexity(
        self, text: str, *, base: BaseRunner | None = None, chunk_tokens: int = 512, max_chunks: int | None = None
    ) -> Perplexity:
        """See `Runner.perplexity`."""
        return Perplexity.model_validate(
            await self._call(lambda: self._perplexity_task(text, base, chunk_tokens, max_chunks))
        )

    async def embed(self, inputs: Embeddable, **options: Unpack[EmbeddingOptions]) -> Vectors:
        """See `Runner.embed`."""
        vectors: Vectors = await self._run(lambda: self._embedding_job(inputs, options))
        return vectors

    async def rerank(
        self,
        query: str,
        documents: Iterable[str],
        *,
        top_n: int | None = None,
        truncate_sequence: bool = True,
        max_tokens_per_doc: int | None = None,
    ) -> list[Ranking]:
        """See `Runner.rerank`."""
        rankings: list[Ranking] = await self._run(
            lambda: rerank_job(query, documents, top_n, truncate_sequence, max_tokens_per_doc)
        )
        return rankings

    @overload
    async def classify(self, inputs: str, *, truncate_sequence: bool = False) -> Classification: ...  # type: ignore[overload-overlap]
    @overload
    async def classify(self, inputs: Classifiable, *, truncate_sequence: bool = False) -> list[Classification]: ...
    async def classify(self, inputs: str | Classifiable, *, truncate_sequence: bool = False) -> Any:
        """See `Runner.classify`."""
        return await self._run(lambda: classification_job(inputs, truncate_sequence))

    async def send_embedding_request(self, request: EmbeddingRequest, model_id: str | None = None) -> list[list[float]]:
        """See `Runner.send_embedding_request`."""
        vectors: list[list[float]] = await self._run(lambda: self._request_job(request, model_id))
        return vectors

    async def transcribe(self, audio: Recording, **options: Unpack[TranscriptionOptions]) -> Transcription:
        """See `Runner.transcribe`."""
        transcription: Transcription = await self._run(lambda: transcription_job(audio, options))
        return transcription

    async def generate_audio(self, text: str, **options: Unpack[SpeechOptions]) -> Speech:
        """See `Runner.generate_audio`."""
        speech: Speech = await self._run_with_progress(speech_job(text, options))
        return speech

    async def generate_image(self, prompt: str, **options: Unpack[ImageOptions]) -> list[GeneratedImage]:
        """See `Runner.generate_image`."""
        images: list[GeneratedImage] = await self._run_with_progress(image_job(prompt, options))
        return images

    async def kind(self) -> str:
        """See `Runner.kind`."""
        return (await self.ready())._model.kind()

    async def send_chat_completion_request(
        self, request: ChatCompletionRequest, model_id: str | None = None
    ) -> ChatCompletionResponse | AsyncGenerator[ChatCompletionChunkResponse, None]:
        """See `Runner.send_chat_completion_request`."""
        if request.stream:
            return self._stream(lambda: self._request_job(request, model_id))
        response: ChatCompletionResponse = await self._run(lambda: self._request_job(request, model_id))
        return response

    async def send_completion_request(
        self, request: CompletionRequest, model_id: str | None = None
    ) -> CompletionResponse:
        """See `Runner.send_completion_request`."""
        response: CompletionResponse = await self._run(lambda: self._request_job(request, model_id))
        return response

    async def apply_chat_template(self, messages: Conversation, **options: Unpack[ToolOptions]) -> str:
        """See `Runner.apply_chat_template`."""
        return await asyncio.to_thread((await self.ready())._render, messages, options)

    async def tokenize(self, text: str, add_special_tokens: bool = False) -> list[int]:
        """See `Runner.tokenize`."""
        return await asyncio.to_thread((await self.ready())._model.tokenize, text, add_special_tokens)

    async def detokenize(self, tokens: Iterable[int], skip_special_tokens: bool = False) -> str:
        """See `Runner.detokenize`."""
        return (await self.ready())._detokenize(tokens, skip_special_tokens)

    tokenize_text = tokenize
    detokenize_text = detokenize

    async def max_sequence_length(self) -> int:
        """See `Runner.max_sequence_length`."""
        return (await self.ready())._model.context_length()

    async def stats(self) -> Stats:
        """See `Runner.stats`."""
        return (await self.ready())._stats()

    async def _load(self) -> None:
        """Waits for the model. If the task that waits here is cancelled, the load goes on for the next one."""
        try:
            await next_item(self._loading.native.task, self._loading.show_progress)
            self._loaded = self._loading.take_model()
        except EngineError as error:
            self._loading.failure = error
        self._loading.close()

    async def _call(self, make_task: Callable[[], Task]) -> Any:
        await self.ready()
        (result,) = [item async for item in async_items(make_task())]
        return json.loads(result)

    async def _run(self, make_job: Callable[[], Job]) -> Any:
        await self.ready()
        # The job is made only now, since making it may need the loaded model.
        job = make_job()
        _accepted, response = [item async for item in async_items(self._start(job, asyncio.get_running_loop()))]
        return job.parse(response)

    async def _run_with_progress(self, job: Job) -> Any:
        await self.ready()
        async with contextlib.aclosing(async_items(self._start(job))) as steps:
            with progress_bar(self._progress, unit="step") as bar:
                async for item in steps:
                    update_progress(bar, item)
        return job.parse(item)

    async def _stream(self, make_job: Callable[[], Job]) -> AsyncGenerator[Any, None]:
        await self.ready()
        job = make_job()
        async with contextlib.aclosing(async_items(self._start(job, asyncio.get_running_loop()))) as documents:
            async for document in documents:
                if document and (piece := job.parse(document)) is not None:
                    yield piece

    async def _batch(self, inputs: Iterable[Any], make_job: Callable[[Any], Job], return_exceptions: bool) -> list[Any]:
        """Runs a job for each input, on up to `_batch_window` workers that share one iterator."""
        inputs = batch_inputs(inputs)
        results: list[Any] = [None] * len(inputs)
        unstarted = enumerate(inputs)

        async def work(bar: Any) -> None:
            for index, item in unstarted:
                try:
                    results[index] = await self._run(functools.partial(make_job, item))
                except InvalidRequestError as error:
                    results[index] = with_input_index(error, index)
                    if not return_exceptions:
                        raise
                bar.update()

        await self.ready()
        with progress_bar(self._progress, total=len(results), unit="input") as bar:
            workers = [asyncio.create_task(work(bar)) for _ in range(min(len(results), self._batch_window))]
            try:
                await asyncio.gather(*workers)
            finally:
                for worker in workers:
                    worker.cancel()
        return results
