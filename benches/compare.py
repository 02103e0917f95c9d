"""Times hanzo-engine beside llama.cpp: the same file, the same threads, alternating runs."""

import argparse
import json
import statistics
import subprocess
import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import gguf
import llama_cpp

import make_gguf

OURS = "hanzo-engine"


@dataclass
class Run:
    prefill: float
    decode: float
    peak_memory: int | None


def output_of(*command: object) -> Any:
    return json.loads(subprocess.run([str(part) for part in command], check=True, stdout=subprocess.PIPE).stdout)


def workload(args: argparse.Namespace) -> list[str]:
    return [f"--{name}={getattr(args, name)}" for name in ["threads", "prefill", "decode", "depth"]]


def run_ours(args: argparse.Namespace, model: Path) -> Run:
    report = output_of(args.engine, "bench", model, "--json", "--quiet", "--repetitions=1", *workload(args))
    prefill, decode = (row["tokens_per_second"] for row in report["results"])
    return Run(prefill, decode, report["peak_memory_bytes"])


def run_llama_cpp(args: argparse.Namespace, model: Path) -> Run:
    return Run(**output_of(sys.executable, Path(__file__).with_name("llama_peer.py"), model, *workload(args)))


def run_llama_bench(program: Path, args: argparse.Namespace, model: Path) -> Run:
    rows = output_of(
        program, "-m", model, "-t", args.threads, "-p", args.prefill, "-n", args.decode, "-r", 1, "-o", "json"
    )
    return Run(rows[0]["avg_ts"], rows[1]["avg_ts"], None)


def memory_target(model: Path, tokens: int) -> float:
    """The file's size and 15%, the F16 cache in use, and 100 MB."""
    keys = sum(int(tensor.shape[1]) for tensor in gguf.GGUFReader(model).tensors if ".attn_k." in tensor.name)
    return model.stat().st_size * 1.15 + tokens * keys * 2 * 2 + 100e6


def report(label: str, runs: dict[str, list[Run]], target: float) -> None:
    for engine, own in runs.items():
        cells = [label, engine]
        for phase in ["prefill", "decode"]:
            rates, ours = ([getattr(run, phase) for run in each] for each in (own, runs[OURS]))
            cells.append(f"{statistics.median(rates):.1f} ({min(rates):.1f}-{max(rates):.1f})")
            cells.append("" if engine == OURS else f"{statistics.median(ours) / statistics.median(rates):.2f}x")
        peak = max(run.peak_memory or 0 for run in own)
        cells.append(
            (f"{peak / 1e6:.0f}" if peak else "") + (f" (target {target / 1e6:.0f})" if engine == OURS else "")
        )
        print("|", " | ".join(cells), "|", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("--engine", type=Path, required=True, help="the hanzo-engine binary")
    parser.add_argument("--work", type=Path, required=True, help="where the GGUF files are kept")
    parser.add_argument("--size", choices=["135M", "360M", "1.7B"], default="1.7B", help="of SmolLM2")
    parser.add_argument("--types", default="Q4_K_M,Q8_0", help="llama.cpp's file types, or BF16")
    parser.add_argument("--threads", type=int, default=2, help="for every engine")
    parser.add_argument("--prefill", type=int, default=512, help="prompt tokens")
    parser.add_argument("--decode", type=int, default=128, help="generated tokens")
    parser.add_argument("--depth", type=int, default=0, help="tokens in the context before decoding")
    parser.add_argument("--rounds", type=int, default=3, help="runs of each engine")
    parser.add_argument("--llama-bench", type=Path, help="a llama-bench program to time as well")
    args = parser.parse_args()
    if args.llama_bench and args.depth:
        parser.error("--depth cannot be used with --llama-bench, whose builds differ in how they take it")

    engines: dict[str, Callable[[argparse.Namespace, Path], Run]] = {OURS: run_ours, "llama.cpp": run_llama_cpp}
    if args.llama_bench:
        engines["llama-bench"] = partial(run_llama_bench, args.llama_bench)
    model = f"HuggingFaceTB/SmolLM2-{args.size}-Instruct"
    files = {kind: make_gguf.ensure(model, kind, args.work) for kind in args.types.split(",")}

    print(f"llama-cpp-python {llama_cpp.__version__}: {llama_cpp.llama_print_system_info().decode()}\n")
    print("| File | Engine | Prefill, tokens/s | Our lead | Decode, tokens/s | Our lead | Peak memory, MB |")
    print("|---|---|---|---|---|---|---|")
    for kind, path in files.items():
        runs: dict[str, list[Run]] = {engine: [] for engine in engines}
        for _ in range(args.rounds):
            for engine, run in engines.items():
                runs[engine].append(run(args, path))
        report(f"{args.size} {kind}", runs, memory_target(path, max(args.prefill, args.depth + args.decode)))


if __name__ == "__main__":
    main()
