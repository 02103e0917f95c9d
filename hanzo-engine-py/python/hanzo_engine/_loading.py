"""Choosing a model, and loading it."""

import contextlib
import enum
import json
import operator
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any

from typing_extensions import Unpack

from . import _native
from ._engine_options import PATH_OPTIONS, EngineOptions
from ._options import check_keywords
from ._progress import progress_bar
from ._waiting import items, poll
from .errors import EngineError

StrPath = str | os.PathLike[str]


class ModelDType(str, enum.Enum):
    """The float type of weights that are not quantized. `F32` also keeps the cache in full precision."""

    Auto = "auto"
    BF16 = "bf16"
    F16 = "f16"
    F32 = "f32"


@dataclass(frozen=True)
class Saved:
    """A Hub id or a folder, as transformers saves a model."""

    model_id: StrPath
    _: KW_ONLY
    tokenizer_json: StrPath | None = None
    dtype: ModelDType | str | None = None
    hf_cache_path: StrPath | None = None
    topology: StrPath | None = None
    imatrix: StrPath | None = None
    calibration_file: StrPath | None = None
    from_uqff: StrPath | Sequence[StrPath] | None = None
    write_uqff: StrPath | None = None


class Which:
    """A model, for when its name alone is not enough, or it must be of one kind."""

    @dataclass(frozen=True)
    class Plain(Saved):
        """A model that continues text."""

    @dataclass(frozen=True)
    class VisionPlain(Saved):
        """A model that reads images as well as text."""

        _: KW_ONLY
        max_edge: int | None = None

    @dataclass(frozen=True)
    class Embedding(Saved):
        """A model that embeds, reranks or classifies."""

    @dataclass(frozen=True)
    class Speech(Saved):
        """A model that speaks, or one that only transcribes."""

        _: KW_ONLY
        dac_model_id: StrPath | None = None
        """The codec of a model that speaks, instead of the one that its files name."""

    @dataclass(frozen=True)
    class DiffusionPlain(Saved):
        """A pipeline that makes images, as diffusers saves one."""

    @dataclass(frozen=True)
    class GGUF:
        """A GGUF file, or the shards of one, in a Hub repository or a folder."""

        quantized_model_id: StrPath
        quantized_filename: str | Sequence[str]
        _: KW_ONLY
        tok_model_id: StrPath | None = None
        """Another model, whose tokenizer and chat template are used, or for FLUX all the other parts."""


class LoadOptions(EngineOptions, total=False):
    """The keywords of `Runner` and `AsyncRunner`. None is the same as leaving one out."""

    seed: int | None
    """The seed of each request that has none of its own."""
    progress: bool | None
    """Whether downloads, batches, speech and images show a bar. By default they do in a terminal or a notebook."""


Source = StrPath | Which.Plain | Which.VisionPlain | Which.Embedding | Which.Speech | Which.DiffusionPlain | Which.GGUF


def model_id_of(which: Source) -> str:
    """The Hub id or the path that `which` names."""
    if isinstance(which, Which.GGUF):
        return os.path.expanduser(which.quantized_model_id)
    return os.path.expanduser(which.model_id if isinstance(which, Saved) else which)


def native_source(which: Source, options: LoadOptions) -> str:
    """The JSON from which the native half makes a builder. A keyword wins over the same field of `which`."""
    check_keywords(options, LoadOptions)
    from_which: dict[str, object] = {}
    if isinstance(which, Which.GGUF):
        from_which = {"file": which.quantized_filename, "tok_model_id": which.tok_model_id}
    elif isinstance(which, Saved):
        from_which = vars(which)
    given = {
        name: _as_json(value, _holds_paths(name, value))
        for name, value in [*from_which.items(), *options.items()]
        if value is not None and name in EngineOptions.__annotations__
    }
    kind = type(which).__name__ if isinstance(which, Saved) else None
    # NumPy's integers are not `int`, but have an index.
    return json.dumps({"model_id": model_id_of(which), "which": kind, "options": given}, default=operator.index)


def _holds_paths(keyword: str, value: object) -> bool:
    """Whether the strings in a keyword's value are paths. Those inside an MCP config are passed on as they are."""
    return keyword in PATH_OPTIONS and not (keyword == "mcp_client_config" and isinstance(value, Mapping))


def _as_json(value: object, is_path: bool) -> object:
    """Turns paths into strings, and expands a leading `~` in those."""
    if isinstance(value, os.PathLike) or (is_path and isinstance(value, str)):
        return os.path.expanduser(value)
    if isinstance(value, Mapping):
        return {key: _as_json(item, is_path) for key, item in value.items()}
    if isinstance(value, Sequence) and not isinstance(value, str):
        return [_as_json(item, is_path) for item in value]
    return value


class Loading:
    """A load that is under way from the moment that it is made."""

    def __init__(self, which: Source, options: LoadOptions, only_download: bool = False) -> None:
        self.native = _native.Load(native_source(which, options), only_download)
        self._wants_bars = options.get("progress")
        self._bar: Any = None
        self.failure: EngineError | None = None
        try:
            poll(self.native.task, _native.WakeQueue(), 0)
        except EngineError as error:
            self.failure = error

    def take_model(self) -> _native.Model:
        if self.failure is not None:
            raise self.failure
        return self.native.take_model()

    def show_progress(self) -> None:
        if download := self.native.download():
            file, done, size = download
            if self._bar is None and done < size:
                self._bar = progress_bar(self._wants_bars, desc=file, total=size, unit="B", unit_scale=True)
            if self._bar is not None:
                self._bar.desc, self._bar.total = file, size
                self._bar.update(done - self._bar.n)

    def close(self) -> None:
        self.native.task.close()
        if self._bar is not None:
            self.show_progress()
            self._bar.close()


def download(
    which: Source, *, on_progress: Callable[[str, int, int], object] | None = None, **options: Unpack[LoadOptions]
) -> None:
    """Fetches and checks all the files that `Runner` would, so that it needs no network. An interrupted one resumes.

    `on_progress` is called a few times a second with a file's name, its bytes so far and its size.
    """
    reported = None

    def report() -> None:
        nonlocal reported
        loading.show_progress()
        latest = loading.native.download()
        if on_progress is not None and latest is not None and latest != reported:
            on_progress(*latest)
        reported = latest

    with contextlib.closing(Loading(which, options, only_download=True)) as loading:
        if loading.failure is not None:
            raise loading.failure
        for _ in items(loading.native.task, report):
            report()
