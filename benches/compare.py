"""Times hanzo-engine beside its peers: the same file, the same threads, alternating runs."""

import argparse
from collections.abc import Callable, Iterator
from dataclasses import astuple
from functools import partial
from pathlib import Path
from statistics import median

import llama_cpp

import chart
import engines
import make_gguf
from alternate import ratios, spread
from engines import Run, Work
from limits import Limits
from tables import header, row

OURS, SERVER, LLAMA_CPP, LIMIT = "hanzo-engine", "Its server", "llama.cpp", "limit"
TYPES = ["Q2_K", "Q3_K_M", "Q4_0", "Q4_1", "Q4_K_M", "Q5_0", "Q5_1", "Q5_K_M", "Q6_K", "Q8_0", "F16", "BF16"]

Engines = dict[str, Callable[[Work], Run]]
Runs = dict[str, list[Run]]


def headline(folder: Path, threads: int) -> Iterator[tuple[str, Work]]:
    def work(size: str, kind: str) -> partial[Work]:
        return partial(Work, make_gguf.smollm(size, kind, folder), threads)

    yield "1.7B Q4_K_M", work("1.7B", "Q4_K_M")(512, 32, (1, 16))
    yield "1.7B Q8_0", work("1.7B", "Q8_0")(512, 32)
    yield "360M BF16", work("360M", "BF16")(512, 64)
    yield "135M Q8_0", work("135M", "Q8_0")(4096, 64, after_prompt=True)


def breadth(folder: Path, threads: int) -> Iterator[tuple[str, Work]]:
    for kind in TYPES:
        yield kind, Work(make_gguf.random_llama(kind, folder), threads, 128, 12, (1, 2, 4, 8))


def labels(work: Work) -> list[str]:
    decode = f"decode after {work.depth:,}" if work.depth else "decode"
    return [f"prefill {work.prefill:,}", *(decode + (f", {n} streams" if n > 1 else "") for n in work.streams)]


def rates_of(runs: Runs, index: int) -> dict[str, list[float]]:
    return {name: [run.rates[index] for run in own] for name, own in runs.items() if index < len(own[0].rates)}


def alternating(chosen: Engines, work: Work, rounds: int) -> Runs:
    runs: Runs = {name: [] for name in chosen}
    for _ in range(rounds):
        for name, engine in chosen.items():
            runs[name].append(engine(work))
    return runs


def print_rates(runs: Runs, work: Work, baseline: str) -> None:
    header("Tokens a second", *(cell for label in labels(work) for cell in (label.capitalize(), f"Over {baseline}")))
    rates = [rates_of(runs, index) for index in range(len(labels(work)))]
    for name in runs:
        cells = ((f"{median(each[name]):.1f}", spread(ratios(each[name], each[baseline]))) for each in rates)
        row(name, *(cell for pair in cells for cell in pair))


def print_headline(args: argparse.Namespace, peers: Engines) -> None:
    works = dict(headline(args.work, args.threads))
    measured: list[Limits] = []

    def limit(work: Work) -> Run:
        """Measured in each round, since a shared machine's limits drift."""
        measured.append(Limits.measure(args.engine, args.threads))
        return Run(measured[-1].rates(work))

    ours: Engines = {OURS: partial(engines.library, args.engine), SERVER: partial(engines.server, args.engine)}
    header("Work", "Ours", "Share of the limit", SERVER, *peers)
    bars, results = {}, {}
    for name, work in works.items():
        results[name] = alternating({LIMIT: limit} | ours | peers, work, args.rounds)
        for index, label in enumerate(labels(work)):
            rates = rates_of(results[name], index)
            others = (
                f"{median(rates[peer]):.1f}: {spread(ratios(rates[OURS], rates[peer]))}" if peer in rates else ""
                for peer in peers
            )
            share = f"{median(ratios(rates[OURS], rates.pop(LIMIT))):.0%}"
            row(f"{name}, {label}", spread(rates[OURS], 1), share, f"{median(rates[SERVER]):.1f}", *others)
            bars[f"{name}, {label}"] = {
                engine: median(ratios(own, rates[LLAMA_CPP])) for engine, own in rates.items() if engine != SERVER
            }

    print(f"\nThe limits, in a second: {Limits(*map(median, zip(*map(astuple, measured), strict=True)))}.")
    header("Model", "Launch to first token, s", LLAMA_CPP, "Peak memory, MB", LLAMA_CPP)
    for name, runs in results.items():
        launches = (spread([run.launch_seconds or 0 for run in runs[engine]]) for engine in (OURS, LLAMA_CPP))
        peaks = (f"{max(run.peak_memory or 0 for run in runs[engine]) / 1e6:,.0f}" for engine in (OURS, LLAMA_CPP))
        row(name, *launches, *peaks)
    if args.chart:
        chart.draw(bars, f"Speed, as a multiple of {LLAMA_CPP}'s", args.chart)


def print_breadth(args: argparse.Namespace, peers: Engines) -> None:
    works = dict(breadth(args.work, args.threads))
    chosen: Engines = {OURS: partial(engines.library, args.engine), LLAMA_CPP: peers[LLAMA_CPP]}
    header("Type", *(label.capitalize() for label in labels(works[TYPES[0]])))
    for name, work in works.items():
        runs = alternating(chosen, work, args.rounds)
        rates = (rates_of(runs, index) for index in range(len(labels(work))))
        row(name, *(f"{median(ratios(each[OURS], each[LLAMA_CPP])):.2f}" for each in rates))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("--engine", type=Path, required=True, help="the hanzo-engine binary")
    parser.add_argument("--work", type=Path, required=True, help="where the GGUF files are kept")
    parser.add_argument("--breadth", action="store_true", help="every type and small batches, beside llama.cpp alone")
    parser.add_argument("--threads", type=int, default=2, help="for every engine")
    parser.add_argument("--rounds", type=int, default=3, help="runs of each engine")
    parser.add_argument(
        "--llama-bench",
        metavar="COMMAND",
        action="append",
        help="ik_llama.cpp's or another's. Repeat it with other flags, and the best counts in each row",
    )
    parser.add_argument("--chart", type=Path, help="an SVG file to draw the results in")
    args = parser.parse_args()
    if args.breadth and (args.llama_bench or args.chart):
        parser.error("--breadth has no other peer, and no chart")

    peers: Engines = {LLAMA_CPP: partial(engines.python_peer, "llama_peer.py")}
    if commands := args.llama_bench:
        peers["ik_llama.cpp" if engines.is_ik(commands[0]) else "llama-bench"] = partial(engines.best_of, commands)
    peers["mistral.rs"] = partial(engines.python_peer, "mistralrs_peer.py")
    print(f"llama-cpp-python {llama_cpp.__version__}: {llama_cpp.llama_print_system_info().decode()}")
    (print_breadth if args.breadth else print_headline)(args, peers)


if __name__ == "__main__":
    main()
