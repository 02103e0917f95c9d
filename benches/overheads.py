"""What Python and a grammar cost, and what a batch gains. It needs the hanzo_engine package installed."""

import argparse
import json
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from typing import Any

from hanzo_engine import Runner

TOKENS = 96
BATCH = 16
PERSON = {
    "name": {"type": "string", "maxLength": 30},
    "bio": {"type": "string", "maxLength": 60},
    "age": {"type": "integer"},
}
RECORD = {"type": "object", "properties": PERSON, "required": list(PERSON), "additionalProperties": False}
PEOPLE = {"type": "json_schema", "value": {"type": "array", "items": RECORD, "minItems": 50}}


def rust_rate(model: str, isq: str) -> float:
    """The `bench` command, in which Python only starts the program."""
    flags = [f"--isq={isq}", "--prefill=0", f"--decode={TOKENS}", "--repetitions=1", "--json", "--quiet"]
    command = [sys.executable, "-m", "hanzo_engine", "bench", model, *flags]
    return float(
        json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)["results"][0][
            "tokens_per_second"
        ]
    )


def stream_rate(runner: Runner, grammar: dict[str, Any] | None = None) -> float:
    stream = runner.complete_stream("People", max_tokens=TOKENS + 1, ignore_eos=True, seed=0, grammar=grammar)
    next(stream)
    before, started = runner.stats().generated_tokens, time.perf_counter()
    for _ in stream:
        pass
    return (runner.stats().generated_tokens - before) / (time.perf_counter() - started)


def chat_rate(runner: Runner, batch: int) -> float:
    chats, started = [f"Tell me about the number {n}." for n in range(BATCH)], time.perf_counter()
    for first in range(0, BATCH, batch):
        runner.chat_batch(chats[first : first + batch], max_tokens=TOKENS // 2, ignore_eos=True, seed=0)
    return BATCH * (TOKENS // 2) / (time.perf_counter() - started)


def compare(label: str, rounds: int, base: Callable[[], float], other: Callable[[], float]) -> None:
    pairs = [(base(), other()) for _ in range(rounds)]
    ratios = [second / first for first, second in pairs]
    rates = " | ".join(f"{statistics.median(side):.1f}" for side in zip(*pairs, strict=True))
    print(f"| {label} | {rates} | {statistics.median(ratios):.2f} ({min(ratios):.2f}-{max(ratios):.2f}) |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct", help="any model")
    parser.add_argument("--isq", default="8", help="its quantization")
    parser.add_argument("--rounds", type=int, default=15, help="alternating runs of each side; a fifth for batches")
    args = parser.parse_args()

    runner = Runner(args.model, in_situ_quant=args.isq, speculative="off", progress=False)
    stream_rate(runner, PEOPLE)
    print("| From, to | Tokens/s before | After | Ratio |\n|---|---|---|---|")
    compare("Rust, Python", args.rounds, lambda: rust_rate(args.model, args.isq), lambda: stream_rate(runner))
    compare("Free text, a JSON schema", args.rounds, lambda: stream_rate(runner), lambda: stream_rate(runner, PEOPLE))
    compare(
        f"{BATCH} chats in turn, `chat_batch`",
        -(-args.rounds // 5),
        lambda: chat_rate(runner, 1),
        lambda: chat_rate(runner, BATCH),
    )


if __name__ == "__main__":
    main()
