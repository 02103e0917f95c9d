"""Ray Data stages. Each worker loads the model once, and computes a batch of rows together."""

from collections.abc import Mapping
from typing import Any

import pyarrow
import ray.data
from typing_extensions import TypedDict, Unpack

from .._loading import LoadOptions, Source
from .._options import ChatOptions, check_keywords
from .._pooling import EmbeddingOptions
from .._runner import Runner
from .._sampling import SamplingOptions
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
    """The actor of a stage. `method` is `chat`, `complete` or `embed`, and a row that fails gets an `error`."""

    def __init__(self, model: Source, load: LoadOptions, method: str, column: str, options: Mapping[str, Any]) -> None:
        self.runner = Runner(model, **load)
        self.method = method
        self.column = column
        self.options = options

    def __call__(self, batch: pyarrow.Table) -> pyarrow.Table:
        if self.column not in batch.column_names:
            raise InvalidRequestError(f"invalid `column`: the dataset has only {batch.column_names}", "column")
        inputs = batch[self.column].to_pylist()
        present = [value for value in inputs if value is not None]
        outputs = iter(self.embed(present) if self.method == "embed" else self.generate(present))
        results = [InvalidRequestError("the input is null") if value is None else next(outputs) for value in inputs]
        successes = [None if isinstance(result, EngineError) else result for result in results]

        # The types are stated, since a batch may have nothing but nulls to tell them by.
        if self.method == "embed":
            added = {"embedding": pyarrow.array(successes, pyarrow.list_(pyarrow.float32()))}
        else:
            reasons = [None if reply is None else reply.finish_reason for reply in successes]
            added = {"reply": string_array(successes), "finish_reason": string_array(reasons)}
        added["error"] = string_array([result if isinstance(result, EngineError) else None for result in results])
        for name, values in added.items():
            if name in batch.column_names:
                raise InvalidRequestError(f"the dataset has a column `{name}` already; rename it")
            batch = batch.append_column(name, values)
        return batch

    def generate(self, inputs: list[Any]) -> list[Any]:
        run = self.runner.chat_batch if self.method == "chat" else self.runner.complete_batch
        return run(inputs, return_exceptions=True, **self.options)

    def embed(self, inputs: list[Any]) -> list[Any]:
        """Gives each input its vector or its error. A bad input fails its whole request, so it is found by halving."""
        try:
            return list(self.runner.embed(inputs, **self.options))
        except InvalidRequestError as error:
            if error.param != "input":
                raise
            half = len(inputs) // 2
            return self.embed(inputs[:half]) + self.embed(inputs[half:]) if half else [error]


def string_array(values: list[Any]) -> pyarrow.Array:
    return pyarrow.array([None if value is None else str(value) for value in values], pyarrow.string())


def add_stage(
    dataset: ray.data.Dataset,
    model: Source,
    method: str,
    column: str,
    options: Mapping[str, Any],
    stage_options: StageOptions,
) -> ray.data.Dataset:
    check_keywords(stage_options, StageOptions)
    load = stage_options.get("load", {})
    check_keywords(load, LoadOptions)
    threads = load.get("threads") or DEFAULT_THREADS
    return dataset.map_batches(
        Worker,
        fn_constructor_args=(model, {**load, "threads": threads, "progress": False}, method, column, options),
        batch_format="pyarrow",
        batch_size=stage_options.get("batch_size", 64),
        compute=ray.data.ActorPoolStrategy(size=stage_options.get("workers")),
        num_cpus=threads,
        num_gpus=stage_options.get("num_gpus", 0),
    )


def chat(
    dataset: ray.data.Dataset,
    model: Source,
    *,
    column: str = "messages",
    options: ChatOptions | None = None,
    **stage_options: Unpack[StageOptions],
) -> ray.data.Dataset:
    """Answers a column of texts or of lists of messages. It adds `reply`, `finish_reason` and `error`."""
    check_keywords(options or {}, ChatOptions)
    return add_stage(dataset, model, "chat", column, options or {}, stage_options)


def complete(
    dataset: ray.data.Dataset,
    model: Source,
    *,
    column: str = "prompt",
    options: SamplingOptions | None = None,
    **stage_options: Unpack[StageOptions],
) -> ray.data.Dataset:
    """Continues a column of texts. It adds the columns that `chat` does."""
    check_keywords(options or {}, SamplingOptions)
    return add_stage(dataset, model, "complete", column, options or {}, stage_options)


def embed(
    dataset: ray.data.Dataset,
    model: Source,
    *,
    column: str = "text",
    options: EmbeddingOptions | None = None,
    **stage_options: Unpack[StageOptions],
) -> ray.data.Dataset:
    """Embeds a column of texts. It adds `embedding` and `error`."""
    check_keywords(options or {}, EmbeddingOptions)
    return add_stage(dataset, model, "embed", column, options or {}, stage_options)
