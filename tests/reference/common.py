"""What the scripts that make the tests' expected values share."""

import ctypes
import json
from pathlib import Path
from typing import Any

import gguf
import llama_cpp
import numpy as np
from numpy.typing import NDArray

EXPECTED = Path(__file__).resolve().parent.parent / "expected"
REAL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

IGNORE_LOG = llama_cpp.llama_log_callback(lambda _level, _text, _data: None)
llama_cpp.llama_log_set(IGNORE_LOG, ctypes.c_void_p())


def random_below(name: str, count: int, limit: int) -> NDArray[np.int64]:
    """What the Rust tests' `Random::new(name)` gives for `count` calls of `below(limit)`."""
    seed = np.zeros(1, np.uint64)
    for byte in name.encode():
        seed = split_mix(seed ^ np.uint64(byte))
    return (split_mix(seed + np.arange(1, count + 1, dtype=np.uint64)) % np.uint64(limit)).astype(np.int64)


def split_mix(value: NDArray[np.uint64]) -> NDArray[np.uint64]:
    value = value + np.uint64(0x9E3779B97F4A7C15)
    value = (value ^ (value >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    value = (value ^ (value >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return value ^ (value >> np.uint64(31))


def rounded(values: Any) -> list[float]:
    return [round(float(value), 5) for value in values]


def save(name: str, fields: dict[str, Any]) -> None:
    """Writes JSON with a line for each field, or for each item of a field that lists records."""

    def one_line(value: Any) -> str:
        return json.dumps(value, ensure_ascii=False, separators=(",", ":"))

    def show(value: Any) -> str:
        if isinstance(value, list) and value and isinstance(value[0], dict):
            return "[\n" + ",\n".join(f"    {one_line(item)}" for item in value) + "\n  ]"
        return one_line(value)

    lines = ",\n".join(f'  "{key}": {show(value)}' for key, value in fields.items())
    (EXPECTED / f"{name}.json").write_text(f"{{\n{lines}\n}}\n", encoding="utf-8")


def write_gguf(path: Path, metadata: dict[str, Any], tensors: dict[str, NDArray[Any]]) -> None:
    writer = gguf.GGUFWriter(path, metadata["general.architecture"])
    adders = {
        bool: writer.add_bool,
        int: writer.add_uint32,
        float: writer.add_float32,
        str: writer.add_string,
        list: writer.add_array,
    }
    for key, value in metadata.items():
        if key != "general.architecture":
            adders[type(value)](key, value)
    for name, values in tensors.items():
        writer.add_tensor(name, values)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
