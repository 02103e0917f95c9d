"""Choosing a model, and loading it."""

import enum
import json
import os
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, Literal, TypedDict

from . import _native
from ._options import check_keywords
from ._progress import progress_bar
from ._waiting import poll
from .errors import EngineError, InvalidRequestError

StrPath = str | os.PathLike[str]
HOME_RELATIVE = ("model_id", "prefix_cache_dir", "mcp_client_config", "ring_config")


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


class LoadOptions(TypedDict, total=False):
    """The keywords of `Runner` and `AsyncRunner`. None is the same as leaving one out."""

    in_situ_quant: str | int | None
    """Quantizes while loading: a mix for 2, 3, 4, 5, 6 or 8 bits, or one type such as "Q4K"."""
    topology: StrPath | None
    """A TOML or YAML file that sets the quantization and the device of layers and matrices."""
    imatrix: StrPath | None
    """An importance matrix from llama.cpp, to guide quantization."""
    calibration_file: StrPath | None
    """A text to measure importance on first, to guide quantization."""
    from_uqff: StrPath | Sequence[StrPath] | None
    """A UQFF file: its path, or its name in the model's folder or repository."""
    write_uqff: StrPath | None
    """Writes the model to this file, and loads it from there."""
    lora: StrPath | None
    """A LoRA for the requests that name no other: a PEFT folder, a GGUF file or a Hub id."""
    merge_lora: StrPath | Sequence[StrPath] | None
    """LoRAs to add to the weights, so that they cost no time."""
    adapters: Mapping[str, StrPath] | None
    """LoRAs or fine-tunes by name, for a gate or for the requests that name them."""
    xlora: StrPath | None
    gate: StrPath | None
    """A file from `train_gate`, which chooses among `adapters`."""
    dtype: ModelDType | str | None
    chat_template: StrPath | None
    """Jinja text, a file, or one of chatml, llama, mistral, vicuna, alpaca and zephyr."""
    tokenizer_json: StrPath | None
    revision: str | None
    token_source: str | None
    """One of cache, literal:TOKEN, env:NAME and path:FILE."""
    hf_cache_path: StrPath | None
    mmproj: StrPath | None
    """The file that has a GGUF model's image encoder, if it is not found beside the model."""
    max_edge: int | None
    """Scales images down until their longer side is about this many pixels."""
    device: str | None
    """One of auto, cpu, cuda:N, wgpu:N and metal. A GPU needs a build with its feature."""
    n_gpu_layers: int | None
    """How many layers go on the GPU, or -1 for all. By default as many as fit."""
    device_layers: Sequence[tuple[str, int]] | None
    """Layers for each device in turn, such as `[("cuda:0", 16), ("cuda:1", 16)]`. The CPU gets the rest."""
    max_gpu_bytes: int | None
    """The most that the weights and the cache take of each GPU."""
    ring_config: StrPath | None
    """The JSON file of a ring's rank 0. Its other ranks run `hanzo-engine serve`."""
    local_world_size: int | None
    """Divides the model among this many GPUs."""
    split: Literal["tensor", "layers"] | None
    """How either of those divides it."""
    cache_type: Literal["auto", "f8e4m3", "q8"] | None
    threads: int | None
    context_length: int | None
    max_seqs: int | None
    """How many answers are computed at once; others wait. The default is 32."""
    max_cache_bytes: int | None
    prefix_cache_n: int | None
    """The most finished requests whose prefixes are kept, and 0 keeps none. By default only bytes limit them."""
    prefix_cache_dir: StrPath | None
    """A folder that keeps long prompts' cache, so that it outlasts the process."""
    prefix_cache_dir_bytes: int | None
    """The most that it holds. The default is 8 GiB."""
    mcp_client_config: StrPath | Mapping[str, Any] | None
    """MCP servers, as a JSON file or its contents. The engine runs their tools for the model."""
    search: str | None
    """A provider for `web_search_options`: searxng:URL, or brave with its key in BRAVE_API_KEY."""
    speculative: Literal["auto", "ngram", "off"] | None
    """How the next tokens are guessed, which changes only the speed."""
    draft_model: StrPath | None
    """A much smaller model with the same vocabulary, to guess with."""
    speculative_gamma: int | None
    """The most tokens guessed in a step. The default is 16."""
    seed: int | None
    """The seed of each request that has none of its own."""
    progress: bool | None
    """Whether downloads, batches, speech and images show a bar. By default they do in a terminal or a notebook."""


Source = StrPath | Which.Plain | Which.VisionPlain | Which.Embedding | Which.Speech | Which.DiffusionPlain | Which.GGUF


def native_options(which: Source, options: LoadOptions) -> dict[str, Any]:
    check_keywords(options, LoadOptions)
    fields: dict[str, Any] = dict.fromkeys(LoadOptions.__annotations__) | {
        "which": type(which).__name__ if isinstance(which, Saved) else None,
        "files": [],
        "tok_model_id": None,
        "dac_model_id": None,
        "token_source": "cache",
    }
    given: dict[str, Any]
    if isinstance(which, Which.GGUF):
        names = which.quantized_filename
        files = [names] if isinstance(names, str) else list(names)
        given = {"model_id": which.quantized_model_id, "files": files, "tok_model_id": which.tok_model_id}
    else:
        given = vars(which) if isinstance(which, Saved) else {"model_id": os.fspath(which)}
    for name, value in [*given.items(), *options.items()]:
        if isinstance(value, Sequence | os.PathLike) and name in ("from_uqff", "merge_lora"):
            value = [os.path.expanduser(path) for path in ([value] if isinstance(value, str | os.PathLike) else value)]
        elif isinstance(value, Mapping) and name == "adapters":
            value = [(own, os.path.expanduser(path)) for own, path in value.items()]
        elif isinstance(value, Mapping) and name == "mcp_client_config":
            value = {"json": json.dumps(dict(value), default=os.fspath)}
        elif isinstance(value, os.PathLike) or (name in HOME_RELATIVE and isinstance(value, str)):
            value = os.path.expanduser(value)
        elif isinstance(value, int) and name == "in_situ_quant":
            value = str(value)
        elif isinstance(value, int) and value < 0 and name not in ("seed", "n_gpu_layers"):
            raise InvalidRequestError(f"invalid `{name}`: it must not be negative", name)
        if value is not None:
            fields[name] = value
    clusters = [name for name in ("ring_config", "local_world_size") if fields[name] is not None]
    if len(clusters) > 1:
        raise InvalidRequestError("invalid `ring_config`: it cannot be given with `local_world_size`", "ring_config")
    if fields["split"] and not clusters:
        raise InvalidRequestError("invalid `split`: it needs `ring_config` or `local_world_size`", "split")
    return fields


class Loading:
    """A load that is under way from the moment that it is made."""

    def __init__(self, fields: dict[str, Any]) -> None:
        self.native = _native.Load(fields)
        self._wants_bars: bool | None = fields["progress"]
        self._bar: Any = None
        self.failure: EngineError | None = None
        try:
            poll(self.native.task, _native.Doorbell(), 0)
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
