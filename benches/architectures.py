"""Times Zen 6 Nano's ternary types and a mixture of experts beside llama.cpp, on random weights at real shapes."""

import argparse
from functools import partial
from pathlib import Path

import engines
import shapes
from compare import LLAMA_CPP, Engines, alternating, print_rates
from engines import Work


def compare(engine: Path, files: dict[str, Path], work: Work, rounds: int) -> None:
    """llama.cpp runs the work's own file, and we run each of `files`."""
    chosen: Engines = {LLAMA_CPP: partial(engines.python_peer, "llama_peer.py")}
    chosen |= {name: partial(engines.rates, engine, path, []) for name, path in files.items()}
    print_rates(alternating(chosen, work, rounds), work, LLAMA_CPP)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("--engine", type=Path, required=True, help="the hanzo-engine binary")
    parser.add_argument("--work", type=Path, required=True, help="where the GGUF files are kept")
    parser.add_argument("--threads", type=int, default=2, help="for every engine")
    parser.add_argument("--rounds", type=int, default=3, help="runs of each engine")
    args = parser.parse_args()

    files = {"Q2_0, unfolded": shapes.nano("Q2_0", False, args.work)}
    files |= {kind: shapes.nano(kind, True, args.work) for kind in ["Q2_0", "PQ2_0", "PTQ1_0"]}
    compare(args.engine, files, Work(files["Q2_0, unfolded"], args.threads, 128, 48), args.rounds)
    peak = engines.library(args.engine, Work(files["PTQ1_0"], args.threads, 2016, 32, after_prompt=True)).peak_memory
    print(f"\nPTQ1_0 with 2,048 tokens in its context: {(peak or 0) / 1e6:,.0f} MB at its peak.")

    mixture = shapes.mixture(args.work)
    compare(args.engine, {"Mixture, Q4_K": mixture}, Work(mixture, args.threads, 512, 64), args.rounds)


if __name__ == "__main__":
    main()
