"""Measures a GPU's memory bandwidth and its tensor-core rate, with PyTorch."""

import statistics
import time
from collections.abc import Callable

import torch

ROUNDS, CALLS_IN_A_ROUND = 5, 10


def seconds(work: Callable[[], torch.Tensor]) -> float:
    """The median time of a call, after a round that warms up."""
    rounds = []
    for _ in range(1 + ROUNDS):
        started = time.perf_counter()
        for _ in range(CALLS_IN_A_ROUND):
            result = work()
        # Reading a value waits for the device, whatever its kind.
        result.flatten()[0].item()
        rounds.append((time.perf_counter() - started) / CALLS_IN_A_ROUND)
    return statistics.median(rounds[1:])


def measure(device: str, side: int) -> tuple[float, float] | None:
    """GB/s read and written in a copy, and TFLOP/s in an F16 matmul of two squares of this side.

    Returns `None` if PyTorch cannot use the device.
    """
    module = torch.get_device_module(torch.device(device).type)
    if not module.is_available():
        return None
    source, target = (torch.randn(4 * side * side, device=device) for _ in range(2))
    # Most processors only emulate F16.
    dtype = torch.float32 if device == "cpu" else torch.float16
    left, right = (torch.randn(side, side, device=device, dtype=dtype) for _ in range(2))
    bandwidth = 2 * source.nbytes / seconds(lambda: target.copy_(source))
    rate = 2 * side**3 / seconds(lambda: left @ right)
    return bandwidth / 1e9, rate / 1e12
