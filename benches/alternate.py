"""Times several ways to do one piece of work, in turn, so that a busy machine slows them all alike."""

import statistics
import time
from collections.abc import Callable, Mapping
from typing import TypeVar

Result = TypeVar("Result")


def alternate(
    ways: Mapping[str, Callable[[int], Result]], rounds: int
) -> tuple[dict[str, list[float]], dict[str, Result]]:
    """Each way is given the number of the round. Returns its seconds in each round, and its last result."""
    seconds: dict[str, list[float]] = {name: [] for name in ways}
    results = {}
    for number in range(rounds):
        for name, way in ways.items():
            started = time.perf_counter()
            results[name] = way(number)
            seconds[name].append(time.perf_counter() - started)
    return seconds, results


def spread(values: list[float], digits: int = 2) -> str:
    return f"{statistics.median(values):.{digits}f} ({min(values):.{digits}f}-{max(values):.{digits}f})"


def ratios(ours: list[float], theirs: list[float]) -> list[float]:
    return [our / their for our, their in zip(ours, theirs, strict=True)]


def lead(ours: list[float], theirs: list[float]) -> str:
    return spread([their / our for our, their in zip(ours, theirs, strict=True)])
