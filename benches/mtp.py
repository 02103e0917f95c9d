"""What a step of an MTP head costs, and the acceptance rate at which it pays, from the engine's own timers.

The weights are random, at a real shape, so the head knows nothing. It samples with the model's noise, though, so the
temperature sets how often the two agree. That shows the speed at each acceptance rate, and not the rate of a real head.
It needs the hanzo_engine package and requirements.txt installed.
"""

import argparse
from pathlib import Path

import shapes
from hanzo_engine import Runner
from real_shapes.qwen3_5 import MODELS
from speculation import Timers

PROMPT = list(range(1000, 1032))
COLUMNS = ["Temperature", "Accepted", "Plain step, ms", "Head step, ms", "Verifying a token, ms", "Pays above"]
COLUMNS += ["Speed, by its own account", "Speed, over a run with it off"]


def generate(runner: Runner, temperature: float, tokens: int) -> tuple[str, Timers]:
    before = Timers.of(runner)
    reply = runner.complete(
        PROMPT, max_tokens=tokens, temperature=temperature, top_k=0, top_p=1, seed=0, ignore_eos=True
    )
    return str(reply), Timers.of(runner).since(before)


def cells(off: Timers, on: Timers, plain_seconds: float) -> list[str]:
    speeds = [f"{on.speedup():.3f}x", f"{off.seconds / on.seconds:.3f}x"]
    if not on.proposed or not on.drafter_steps:
        return ["none proposed", f"{1000 * plain_seconds:.1f}", "", "", "", *speeds]
    head_seconds = on.drafting_seconds / on.drafter_steps
    verify_seconds = (on.cost_seconds - on.drafting_seconds) / on.proposed
    times = [f"{1000 * seconds:.1f}" for seconds in (plain_seconds, head_seconds, verify_seconds)]
    break_even = (head_seconds + verify_seconds) / plain_seconds
    return [f"{on.accepted} of {on.proposed}", *times, f"{break_even:.0%}", *speeds]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("--work", type=Path, required=True, help="where the GGUF file is made")
    parser.add_argument("--tokens", type=int, default=256, help="in each answer")
    parser.add_argument("--temperatures", type=float, nargs="+", default=[2, 1, 0.5, 0.2], help="a row for each")
    args = parser.parse_args()

    path = shapes.write(args.work / "qwen3_5-Q4_K.gguf", MODELS["qwen3_5"], shapes.as_q4_k, {})
    plain, drafting = Runner(str(path), speculative="off"), Runner(str(path))
    # The first request warms the weights, and leaves most of the prompt in the prefix cache.
    for runner in (plain, drafting):
        generate(runner, 1, 4)

    print(f"| {' | '.join(COLUMNS)} |\n{'|---' * len(COLUMNS)}|")
    for temperature in args.temperatures:
        _, first_token = generate(plain, temperature, 1)
        expected, off = generate(plain, temperature, args.tokens)
        text, on = generate(drafting, temperature, args.tokens)
        if text != expected:
            raise SystemExit(f"the answers differ at a temperature of {temperature}")
        plain_seconds = (off.seconds - first_token.seconds) / (args.tokens - 1)
        print(f"| {temperature} | {' | '.join(cells(off, on, plain_seconds))} |", flush=True)


if __name__ == "__main__":
    main()
