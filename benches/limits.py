"""The rates that a model cannot exceed on this processor."""

import math
from dataclasses import dataclass
from pathlib import Path

import gguf

from engines import Work, output_of


@dataclass
class Limits:
    """In a second: bytes read from memory, and multiply-adds of bytes, of floats and of BF16."""

    bytes: float
    integers: float
    floats: float
    bf16: float

    @classmethod
    def measure(cls, engine: Path, threads: int) -> "Limits":
        return cls(**output_of(engine.parent / "examples/limits", threads))

    def __str__(self) -> str:
        floats = f"{self.floats / 1e9:.0f} G of floats, {self.bf16 / 1e9:.0f} G of BF16"
        return f"{self.bytes / 1e9:.1f} GB, {self.integers / 1e9:.0f} G multiply-adds of bytes, {floats}"

    def rates(self, work: Work) -> list[float]:
        """In the order of a run's. The model's head is its embedding table, and its cache is F16."""
        tensors = gguf.GGUFReader(work.model).tensors

        def multiplying(prefix: str) -> float:
            chosen = (tensor for tensor in tensors if tensor.name.startswith(prefix))
            rates = {"F32": self.floats, "F16": self.floats, "BF16": self.bf16}
            return math.fsum(each.n_elements / rates.get(each.tensor_type.name, self.integers) for each in chosen)

        queries, keys = (sum(int(each.shape[1]) for each in tensors if f".attn_{x}." in each.name) for x in "qk")
        attending, depth = 2 * queries / self.floats, work.depth + work.decode / 2

        def decode(streams: int) -> float:
            read = sum(int(tensor.n_bytes) for tensor in tensors) + streams * depth * 2 * keys * 2
            return streams / max(read / self.bytes, streams * (multiplying("") + depth * attending))

        return [1 / (multiplying("blk.") + work.prefill / 2 * attending), *map(decode, work.streams)]
