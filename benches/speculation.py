"""What speculation gains and costs, and that it changes no text. It needs the hanzo_engine package installed.

The first table compares whole runs. The second is the engine's own account of the same runs, step by step.
"""

import argparse
import statistics
import time
from pathlib import Path
from typing import NamedTuple

from hanzo_engine import Runner

SOURCE = (Path(__file__).parent.parent / "hanzo-engine/crates/sampler/src/candidates.rs").read_text()[:1300]
TASKS = {
    "Rewriting a file": f"Rewrite this file exactly, with `STRIDE` renamed to `STEP`:\n```rust\n{SOURCE}\n```",
    "Writing code": "Write a Python class for a binary search tree, with insert, search and delete.",
    "Writing a story": "Write a story about a lighthouse keeper who finds a message in a bottle.",
}


class Timers(NamedTuple):
    """The engine's own timers, and its counts of draft tokens."""

    seconds: float
    drafting_seconds: float
    cost_seconds: float
    saved_seconds: float
    drafter_steps: float
    proposed: float
    accepted: float

    @staticmethod
    def of(runner: Runner) -> "Timers":
        # A step publishes its times just after its last token is sent.
        time.sleep(0.05)
        stats = runner.stats()
        return Timers(
            stats.computing_seconds + stats.sampling_seconds + stats.scheduling_seconds,
            stats.drafting_seconds,
            stats.speculation_cost_seconds,
            stats.speculation_saved_seconds,
            stats.drafter_steps,
            stats.guessed_tokens,
            stats.accepted_guesses,
        )

    def since(self, before: "Timers") -> "Timers":
        return Timers(*(now - then for now, then in zip(self, before, strict=True)))

    def plain_seconds(self) -> float:
        """The time that the same tokens would have taken with no speculation."""
        return self.seconds - self.cost_seconds + self.saved_seconds

    def speedup(self) -> float:
        return self.plain_seconds() / self.seconds

    def account(self) -> str:
        cost, saved = (seconds / self.plain_seconds() for seconds in (self.cost_seconds, self.saved_seconds))
        return f"{self.speedup():.3f}x: cost {cost:.1%}, saved {saved:.1%}"


def timed(runner: Runner, message: str, args: argparse.Namespace) -> tuple[str, float]:
    """The answer, and its rate from its first token on."""
    stream = runner.chat_stream(message, max_tokens=args.tokens, temperature=args.temperature, seed=0)
    text = str(next(stream))
    before, started = runner.stats().generated_tokens, time.perf_counter()
    text += "".join(stream)
    return text, (runner.stats().generated_tokens - before) / (time.perf_counter() - started)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-1.7B-Instruct", help="it is loaded at eight bits")
    parser.add_argument("--draft", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="the draft model")
    parser.add_argument("--tokens", type=int, default=160, help="in each answer")
    parser.add_argument("--temperature", type=float, default=0, help="of each answer")
    parser.add_argument("--rounds", type=int, default=3, help="alternating runs")
    args = parser.parse_args()

    runners = [
        Runner(args.model, in_situ_quant=8, speculative="off"),
        Runner(args.model, in_situ_quant=8),
        Runner(args.model, in_situ_quant=8, draft_model=args.draft),
    ]
    print("| Task | Off, tokens/s | Prompt lookup | With the draft model too |\n|---|---|---|---|")
    accounts = ["\n| Task | Prompt lookup | With the draft model too |\n|---|---|---|"]
    for task, message in TASKS.items():
        before = [Timers.of(runner) for runner in runners]
        rounds = [[timed(runner, message, args) for runner in runners] for _ in range(args.rounds)]
        if len({text for runs in rounds for text, _ in runs}) != 1:
            raise SystemExit(f"{task}: the answers differ")
        cells = [f"{statistics.median(runs[0][1] for runs in rounds):.1f}"]
        for mode in (1, 2):
            ratios = [runs[mode][1] / runs[0][1] for runs in rounds]
            cells.append(f"{statistics.median(ratios):.2f}x ({min(ratios):.2f}-{max(ratios):.2f})")
        print(f"| {task} | {' | '.join(cells)} |", flush=True)
        cells = [Timers.of(runners[mode]).since(before[mode]).account() for mode in (1, 2)]
        accounts.append(f"| {task} | {' | '.join(cells)} |")
    print("\n".join(accounts))


if __name__ == "__main__":
    main()
