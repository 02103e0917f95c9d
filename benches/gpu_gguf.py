"""Writes GGUF files of random weights with NumPy alone, so that it works on a bare machine with no network."""

import math
import struct
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

Shapes = dict[str, tuple[int, ...]]

ALIGNMENT = 32
# Tensors are cut from this many random blocks, since drawing billions of numbers takes minutes. It is prime, so that
# rows do not repeat each other.
POOL_BLOCKS = 100_003
# The standard deviation of a matrix's weights.
DEVIATION = 0.02


@dataclass(frozen=True)
class BlockType:
    id: int
    weights: int
    size: int
    # The bytes of a block's scales, which give its random codes about `DEVIATION`, and their offset in the block.
    scales: bytes = b""
    scales_offset: int = 0


F32 = BlockType(0, 1, 4)
BF16 = BlockType(30, 1, 2)
TYPES = {
    "Q4_K": BlockType(12, 256, 144, struct.pack("<2e", 7e-5, 7.5 * 7e-5) + b"\xff" * 12),
    "Q6_K": BlockType(14, 256, 210, bytes([8] * 16) + struct.pack("<e", 1.4e-4), 192),
    "Q8_0": BlockType(8, 32, 34, struct.pack("<e", 2.7e-4)),
    "BF16": BF16,
}


@dataclass(frozen=True)
class Model:
    """A model's settings and tensors, as llama.cpp's converter writes them."""

    architecture: str
    # The file's keys, without the architecture's name before them.
    settings: dict[str, Any]
    shapes: Shapes


@dataclass(frozen=True)
class Tensor:
    name: str
    shape: tuple[int, ...]
    type: BlockType

    @property
    def weights(self) -> int:
        return math.prod(self.shape)

    @property
    def size(self) -> int:
        return self.weights // self.type.weights * self.type.size


def tensors(model: Model, type_name: str) -> list[Tensor]:
    """As in llama.cpp's files, vectors, routers and convolutions stay F32, and rows that are too short take Q8_0."""

    def type_of(name: str, shape: tuple[int, ...]) -> BlockType:
        if len(shape) == 1 or "gate_inp" in name or "conv1d" in name:
            return F32
        return TYPES["Q8_0" if shape[-1] % TYPES[type_name].weights else type_name]

    return [Tensor(name, shape, type_of(name, shape)) for name, shape in model.shapes.items()]


def vocabulary(count: int) -> dict[str, Any]:
    """The keys of a byte-level BPE: GPT-2's 256 bytes, then their merges, then a token that ends the text."""
    alphabet = [chr(code) for code in [*range(33, 127), *range(161, 173), *range(174, 324)]]
    tokens, merges = alphabet.copy(), []
    for index in range(count - len(alphabet) - 1):
        first, second = tokens[index // len(alphabet)], alphabet[index % len(alphabet)]
        tokens.append(first + second)
        merges.append(f"{first} {second}")
    normal, control = 1, 3
    keys = {
        "model": "gpt2",
        "pre": "qwen2",
        "tokens": [*tokens, "<|endoftext|>"],
        "token_type": [normal] * len(tokens) + [control],
        "merges": merges,
        "bos_token_id": len(tokens),
        "eos_token_id": len(tokens),
    }
    return {f"tokenizer.ggml.{key}": value for key, value in keys.items()}


def string(text: str) -> bytes:
    data = text.encode()
    return struct.pack("<Q", len(data)) + data


def typed_value(value: Any) -> bytes:
    """A value after the id of its type. llama.cpp wants an integer unsigned, but those in an array signed."""
    match value:
        case bool():
            return struct.pack("<I?", 7, value)
        case int():
            return struct.pack("<II", 4, value)
        case float():
            return struct.pack("<If", 6, value)
        case str():
            return struct.pack("<I", 8) + string(value)
        case [str(), *_]:
            return struct.pack("<IIQ", 9, 8, len(value)) + b"".join(map(string, value))
        case _:
            return struct.pack(f"<IIQ{len(value)}i", 9, 5, len(value), *value)


def file_header(model: Model, listed: list[Tensor]) -> bytes:
    keys = {"general.architecture": model.architecture} | vocabulary(model.shapes["token_embd.weight"][0])
    keys |= {f"{model.architecture}.{key}": value for key, value in model.settings.items()}
    parts = [struct.pack("<4sIQQ", b"GGUF", 3, len(listed), len(keys))]
    parts += [string(key) + typed_value(value) for key, value in keys.items()]
    offset = 0
    for tensor in listed:
        rank = len(tensor.shape)
        parts += [string(tensor.name), struct.pack(f"<I{rank}QIQ", rank, *tensor.shape[::-1], tensor.type.id, offset)]
        offset += tensor.size + -tensor.size % ALIGNMENT
    return b"".join(parts)


def random_blocks(kind: BlockType, count: int, random: np.random.Generator) -> bytes:
    if kind in (F32, BF16):
        values = np.float32(DEVIATION) * random.standard_normal(count, np.float32)
        return values.tobytes() if kind == F32 else (values.view(np.uint32) >> 16).astype(np.uint16).tobytes()
    blocks = random.integers(0, 256, (count, kind.size), np.uint8)
    blocks[:, kind.scales_offset : kind.scales_offset + len(kind.scales)] = list(kind.scales)
    return blocks.tobytes()


def write_from_pool(file: BinaryIO, pool: bytes, start: int, size: int) -> None:
    """Writes `size` bytes, going round the pool from `start`."""
    while size > 0:
        size -= file.write(memoryview(pool)[start : start + size])
        start = 0


def write(path: Path, model: Model, type_name: str) -> Path:
    listed = tensors(model, type_name)
    random = np.random.default_rng(0)
    kinds = dict.fromkeys(tensor.type for tensor in listed)
    pools = {kind: random_blocks(kind, POOL_BLOCKS, random) for kind in kinds}
    with path.open("wb") as file:
        file.write(file_header(model, listed))
        for tensor in listed:
            file.write(bytes(-file.tell() % ALIGNMENT))
            if tensor.name.endswith("norm.weight"):
                file.write(np.ones(tensor.shape, np.float32).tobytes())
            elif tensor.name.endswith("ssm_a"):
                # A recurrent state decays only if these are negative.
                file.write(np.full(tensor.shape, -1, np.float32).tobytes())
            else:
                start = int(random.integers(POOL_BLOCKS)) * tensor.type.size
                write_from_pool(file, pools[tensor.type], start, tensor.size)
        file.write(bytes(-file.tell() % ALIGNMENT))
    return path
