"""The rates that a model cannot exceed on this processor."""

import math
from dataclasses import dataclass
from pathlib import Path

import gguf

from engines import Work, output_of


@dataclass
class Limits:
    """In a second: bytes read from memory, and multiply-adds of bytes and of floats."""

    bytes: float
    integers: float
    floats: float

    @classmethod
    def measure(cls, engine: Path, threads: int) -> "Limits":
        return cls(**output_of(engine.parent / "examples/limits", threads))

    def __str__(self) -> str:
        multiplies = f"{self.integers / 1e9:.0f} G multiply-adds of bytes, {self.floats / 1e9:.0f} G of floats"
        return f"{self.bytes / 1e9:.1f} GB, {multiplies}"

    def rates(self, work: Work) -> list[float]:
        """In the order of a run's. The model's head is its embedding table, and its cache is F16."""
        tensors = gguf.GGUFReader(work.model).tensors

        def multiplying(prefix: str) -> float:
            chosen = (tensor for tensor in tensors if tensor.name.startswith(prefix))
            rates = {True: self.integers, False: self.floats}
            return math.fsum(each.n_elements / rates[each.tensor_type.name.startswith("Q")] for each in chosen)

        queries, keys = (sum(int(each.shape[1]) for each in tensors if f".attn_{x}." in each.name) for x in "qk")
        attending, depth = 2 * queries / self.floats, work.depth + work.decode / 2

        def decode(streams: int) -> float:
            read = sum(int(tensor.n_bytes) for tensor in tensors) + streams * depth * 2 * keys * 2
            return streams / max(read / self.bytes, streams * (multiplying("") + depth * attending))

        return [1 / (multiplying("blk.") + work.prefill / 2 * attending), *map(decode, work.streams)]
