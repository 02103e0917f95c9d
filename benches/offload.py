"""Times a mixture of experts that is larger than the memory, beside llama.cpp. It needs Linux with no swap.

This process takes all the machine's memory but `--memory`, so nothing else should be running.
"""

import argparse
import mmap
import os
import re
from collections.abc import Callable
from functools import partial
from pathlib import Path

import engines
import shapes
from compare import LLAMA_CPP, OURS, Engines, alternating, print_rates
from engines import Run, Work


def memory_info(name: str) -> int:
    return int(re.findall(rf"{name}:\s*(\d+)", Path("/proc/meminfo").read_text())[0]) * 1024


def take_memory_beyond(limit: int) -> mmap.mmap:
    # If the system does run out, it should end this benchmark and nothing else.
    Path("/proc/self/oom_score_adj").write_text("1000")
    size = max(memory_info("MemAvailable") - limit, mmap.PAGESIZE)
    return mmap.mmap(-1, size, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | mmap.MAP_POPULATE)


def from_disk(engine: Callable[[Work], Run], work: Work) -> Run:
    """Runs with none of the file in the page cache."""
    with work.model.open("rb") as file:
        os.fsync(file.fileno())
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    return engine(work)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("--engine", type=Path, required=True, help="the hanzo-engine binary")
    parser.add_argument("--work", type=Path, required=True, help="where the GGUF files are kept")
    parser.add_argument("--memory", type=float, default=2, help="the GB that are left for each engine")
    parser.add_argument("--threads", type=int, default=2, help="for every engine")
    parser.add_argument("--rounds", type=int, default=3, help="runs of each engine")
    args = parser.parse_args()
    if memory_info("SwapTotal"):
        parser.error("the system would swap out the memory that this takes; turn swap off")

    work = Work(shapes.mixture(args.work), args.threads, 128, 64)
    # By default llama.cpp repacks Q4_K into memory of its own, which would not fit.
    peer = partial(engines.python_peer, "llama_peer.py", flags=["--no-repack"])
    ours = partial(engines.rates, args.engine, work.model, [])
    chosen: Engines = {LLAMA_CPP: partial(from_disk, peer), OURS: partial(from_disk, ours)}
    with take_memory_beyond(int(args.memory * 1e9)):
        size, free = work.model.stat().st_size, memory_info("MemAvailable")
        print(f"The file has {size / 1e9:.1f} GB, and {free / 1e9:.1f} GB are free.")
        print_rates(alternating(chosen, work, args.rounds), work, LLAMA_CPP)


if __name__ == "__main__":
    main()
