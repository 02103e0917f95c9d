"""Finds out what llama.cpp's own converter makes of a tiny checkpoint.

The converter is run on a checkpoint whose every weight is its own number, so its output shows where each weight went.
That is kept as `pieces`, as in conversion.py, with the file's keys.

`LLAMA_CPP` must name a checkout of llama.cpp, such as `vendor/llama.cpp` in the source package of llama-cpp-python.
Install that checkout's `gguf-py` too, since the converter needs the gguf package of its own day.
"""

import functools
import importlib.util
import logging
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from numpy.typing import NDArray
from safetensors.numpy import save_file

import tiny
from common import rounded


@functools.cache
def import_converter() -> Any:
    """Its package has the name of conversion.py here."""
    folder = Path(os.environ["LLAMA_CPP"]) / "conversion"
    spec = importlib.util.spec_from_file_location("conversion", folder / "__init__.py")
    assert spec is not None and spec.loader is not None
    sys.modules["conversion"] = package = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(package)
    # The tests have a vocabulary of their own.
    package.TextModel.prepare_metadata = package.ModelBase.prepare_metadata
    # It numbers a projector's layers only up to the tower's depth, and a tiny tower is too shallow for that.
    name_map = gguf.get_tensor_name_map
    gguf.get_tensor_name_map = lambda architecture, layers: name_map(architecture, max(layers, 8))
    logging.disable(logging.WARNING)
    return package


def convert(folder: Path, options: dict[str, bool], is_projector: bool, keeps_mtp: bool = False) -> gguf.GGUFReader:
    package = import_converter()
    kind = package.ModelType.MMPROJ if is_projector else package.ModelType.TEXT
    architecture = package.get_model_architecture(package.ModelBase.load_hparams(folder, False), kind)
    maker = package.get_model_class(architecture, mmproj=is_projector)
    maker.no_mtp = maker.supports_mtp_export and not keeps_mtp
    path = folder / f"{kind.name}.gguf"
    maker(folder, gguf.LlamaFileType.ALL_F32, path, eager=True, **options).write()
    return gguf.GGUFReader(path)


def views(places: NDArray[np.int64]) -> Iterator[tuple[int, list[int], list[int]]]:
    """Covers a list of places with strided views: for each, its start, sizes and strides."""
    while len(places):
        sizes: list[int] = []
        strides: list[int] = []
        covered = 1
        while len(places) >= 2 * covered and (stride := int(places[covered] - places[0])) > 0:
            blocks = places[: len(places) // covered * covered].reshape(-1, covered)
            follows = (blocks == blocks[0] + stride * np.arange(len(blocks))[:, None]).all(1)
            count = len(blocks) if follows.all() else int(follows.argmin())
            if count < 2:
                break
            sizes, strides, covered = [count, *sizes], [stride, *strides], covered * count
        yield int(places[0]), sizes, strides
        places = places[covered:]


def recipe_of(
    folder: Path, tensors: tiny.Tensors, options: dict[str, bool], has_projector: bool = False, keeps_mtp: bool = False
) -> dict[str, Any]:
    """Adds to each tensor what becomes of it, and returns what else the files hold. The folder's weights are lost."""
    # Numbers start far above any value that the converter makes up.
    starts = 1000 + np.cumsum([0] + [int(np.prod(tensor["shape"])) for tensor in tensors])
    numbered = {}
    for tensor, start, end in zip(tensors, starts, starts[1:], strict=False):
        numbers = np.arange(start, end, dtype=np.float64).reshape(tensor["shape"]) - max(tensor.get("offset", 0), 0)
        numbered[tensor["name"]] = np.log(numbers) if tensor["name"].endswith("A_log") else numbers
        if has_projector and ".experts." in tensor["name"] and numbers.ndim == 3:
            # The converter expects Qwen 3-VL's experts as they are published, and transformers saves them transposed.
            numbered[tensor["name"]] = np.ascontiguousarray(numbers.swapaxes(1, 2))
    save_file({name: values.astype(np.float32) for name, values in numbered.items()}, folder / "model.safetensors")

    recipe: dict[str, Any] = {"vectors": {}}
    order = {}
    for is_projector in [False, True][: 1 + has_projector]:
        reader = convert(folder, options, is_projector, keeps_mtp)
        fields = {key: field.contents() for key, field in reader.fields.items()}
        recipe["projector" if is_projector else "metadata"] = {
            key: value for key, value in fields.items() if key == "general.architecture" or not is_incidental(key)
        }
        for made in reader.tensors:
            values, shape = np.array(made.data).ravel(), [int(size) for size in reversed(made.shape)]
            if made.name.startswith("rope_") or 0 < values.max() < starts[0]:
                recipe["vectors"][made.name] = rounded(values)
                continue
            if made.name.endswith("ssm_a"):
                # The logarithm has cost the last digits, but these keep their order.
                first = starts[np.searchsorted(starts, -values.mean()) - 1]
                values = first + np.argsort(np.argsort(-values))
            numbers = values.astype(np.int64)
            sources = np.searchsorted(starts, numbers, side="right") - 1
            for position, run in enumerate(np.split(np.arange(len(numbers)), np.flatnonzero(np.diff(sources)) + 1)):
                tensor, start = tensors[sources[run[0]]], starts[sources[run[0]]]
                if is_projector and tensor["name"] in order and not tensor.get("in_projector"):
                    continue  # A row of the decoder's embedding, which the tests add.
                order.setdefault(tensor["name"], position)
                tensor |= {"in_projector": True} if is_projector else {}
                if shape == tensor["shape"] and np.array_equal(numbers, start + np.arange(len(numbers))):
                    tensor["gguf"] = made.name
                else:
                    pieces = [[made.name, shape, *view] for view in views(numbers[run] - start)]
                    tensor.setdefault("pieces", []).extend(pieces)
    # Pieces are appended in the order of their tensors.
    tensors.sort(key=lambda tensor: order.get(tensor["name"], 0))
    for key, value in recipe["metadata"].items():
        if isinstance(value, list):
            recipe["metadata"][key] = ["-inf" if each == -np.inf else each for each in value]
    return recipe


def is_incidental(key: str) -> bool:
    return key.startswith(("GGUF.", "general.", "tokenizer."))
