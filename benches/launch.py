"""Times launch to first token beside llama.cpp, for each weight type, with the file in the page cache."""

import argparse
import subprocess
import time
from collections.abc import Iterator
from pathlib import Path

import engines
import make_gguf
from alternate import ratios, spread
from compare import LLAMA_CPP, TYPES, headline
from engines import Work
from tables import header, row


def files(work: Path, only: str | None) -> Iterator[tuple[str, Path]]:
    if only != "types":
        yield from ((name, each.model) for name, each in headline(work, 1))
    if only != "headline":
        yield from ((f"Two layers, {kind}", make_gguf.random_llama(kind, work)) for kind in TYPES)


def ours(engine: Path, model: Path, threads: int) -> tuple[float, float]:
    """The seconds from starting the process to its first output, and to its end."""
    started = time.perf_counter()
    with subprocess.Popen(engines.one_token_command(engine, model, threads), stdout=subprocess.PIPE) as process:
        assert process.stdout
        process.stdout.read(1)
        first_token = time.perf_counter() - started
        process.communicate()
    if process.returncode != 0:
        raise SystemExit(f"{engine} failed on {model}")
    return first_token, time.perf_counter() - started


def theirs(model: Path, threads: int) -> float:
    """The seconds from opening the file, in a process that has already started, with the smallest context."""
    return engines.python_peer("llama_peer.py", Work(model, threads, 2, 1)).launch_seconds or 0


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("--engine", type=Path, required=True, help="the hanzo-engine binary")
    parser.add_argument("--work", type=Path, required=True, help="where the GGUF files are kept")
    parser.add_argument("--threads", type=int, default=2, help="for every engine")
    parser.add_argument("--rounds", type=int, default=5, help="runs of each engine, after one that warms the cache")
    parser.add_argument("--only", choices=["headline", "types"], help="the real models, or two layers in every type")
    args = parser.parse_args()

    header("Model", "To first token, s", "To exit, s", f"{LLAMA_CPP} to first token, s", "Ratio")
    for name, model in files(args.work, args.only):
        rounds = [
            (*ours(args.engine, model, args.threads), theirs(model, args.threads)) for _ in range(args.rounds + 1)
        ]
        first_token, to_exit, peer = (list(each) for each in zip(*rounds[1:], strict=True))
        row(name, spread(first_token, 3), spread(to_exit, 3), spread(peer, 3), spread(ratios(first_token, peer)))


if __name__ == "__main__":
    main()
