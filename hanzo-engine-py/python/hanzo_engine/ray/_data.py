"""Ray Data stages. Each worker loads the model once, and computes a batch of rows together."""

from collections.abc import Mapping
from typing import Any

import pyarrow
import ray.data
from typing_extensions import TypedDict, Unpack

from .._loading import LoadOptions, Source
from .._options import ChatOptions, SamplingOptions, check_keywords
from .._reading import EmbeddingOptions
from .._runner import Runner
from ..errors import EngineError, InvalidRequestError

DEFAULT_THREADS = 4


class StageOptions(TypedDict, total=False):
    """The keywords of every stage."""

    load: LoadOptions
    """Each worker reserves its `threads`, which are 4 by default."""
    workers: int
    """By default there are as many as the cluster has room for."""
    num_gpus: float
    batch_size: int
    """The default is 64."""


class Worker:
    def __init__(self, model: Source, load: LoadOptions, method: str, column: str, options: Mapping[str, Any]) -> None:
        self.runner, self.method, self.column, self.options = Runner(model, **load), method, column, options

    def __call__(self, batch: pyarrow.Table) -> pyarrow.Table:
        if self.column not in batch.column_names:
            raise InvalidRequestError(f"invalid `column`: the dataset has only {batch.column_names}", "column")
        inputs = batch[self.column].to_pylist()
        present = [value for value in inputs if value is not None]
        found = iter(self.embed(present) if self.method == "embed" else self.generate(present))
        results = [InvalidRequestError("the input is null") if value is None else next(found) for value in inputs]
        good = [None if isinstance(result, EngineError) else result for result in results]

        # The types are stated, since a batch may have nothing but nulls to tell them by.
        if self.method == "embed":
            added = {"embedding": pyarrow.array(good, pyarrow.list_(pyarrow.float32()))}
        else:
            reasons = [None if reply is None else reply.finish_reason for reply in good]
            added = {"reply": strings(good), "finish_reason": strings(reasons)}
        added["error"] = strings([result if isinstance(result, EngineError) else None for result in results])
        for name, values in added.items():
            if name in batch.column_names:
                raise InvalidRequestError(f"the dataset has a column `{name}` already; rename it")
            batch = batch.append_column(name, values)
        return batch

    def generate(self, inputs: list[Any]) -> list[Any]:
        run = self.runner.chat_batch if self.method == "chat" else self.runner.complete_batch
        return run(inputs, return_exceptions=True, **self.options)

    def embed(self, inputs: list[Any]) -> list[Any]:
        """A bad input fails all that are with it, so it is found by halving."""
        try:
            return list(self.runner.embed(inputs, **self.options))
        except InvalidRequestError as error:
            if error.param != "input":
                raise
            half = len(inputs) // 2
            return self.embed(inputs[:half]) + self.embed(inputs[half:]) if half else [error]


def strings(values: list[Any]) -> pyarrow.Array:
    return pyarrow.array([None if value is None else str(value) for value in values], pyarrow.string())


def stage(
    dataset: ray.data.Dataset, model: Source, method: str, column: str, options: Mapping[str, Any], own: StageOptions
) -> ray.data.Dataset:
    check_keywords(own, StageOptions)
    check_keywords(load := own.get("load", {}), LoadOptions)
    threads = load.get("threads") or DEFAULT_THREADS
    return dataset.map_batches(
        Worker,
        fn_constructor_args=(model, {**load, "threads": threads, "progress": False}, method, column, options),
        batch_format="pyarrow",
        batch_size=own.get("batch_size", 64),
        compute=ray.data.ActorPoolStrategy(size=own.get("workers")),
        num_cpus=threads,
        num_gpus=own.get("num_gpus", 0),
    )


def chat(
    dataset: ray.data.Dataset,
    model: Source,
    *,
    column: str = "messages",
    options: ChatOptions | None = None,
    **own: Unpack[StageOptions],
) -> ray.data.Dataset:
    """Answers a column of texts or of lists of messages. It adds `reply`, `finish_reason` and `error`."""
    check_keywords(options or {}, ChatOptions)
    return stage(dataset, model, "chat", column, options or {}, own)


def complete(
    dataset: ray.data.Dataset,
    model: Source,
    *,
    column: str = "prompt",
    options: SamplingOptions | None = None,
    **own: Unpack[StageOptions],
) -> ray.data.Dataset:
    """Continues a column of texts. It adds the columns that `chat` does."""
    check_keywords(options or {}, SamplingOptions)
    return stage(dataset, model, "complete", column, options or {}, own)


def embed(
    dataset: ray.data.Dataset,
    model: Source,
    *,
    column: str = "text",
    options: EmbeddingOptions | None = None,
    **own: Unpack[StageOptions],
) -> ray.data.Dataset:
    """Embeds a column of texts. It adds `embedding` and `error`."""
    check_keywords(options or {}, EmbeddingOptions)
    return stage(dataset, model, "embed", column, options or {}, own)
