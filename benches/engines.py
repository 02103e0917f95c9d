"""Runs one piece of work on each engine, in a process of its own."""

import json
import shlex
import subprocess
import sys
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from server import Server, tokens_for


@dataclass(frozen=True)
class Work:
    """A prompt is timed, and then decoding with each number of streams."""

    model: Path
    threads: int
    prefill: int
    decode: int
    streams: tuple[int, ...] = (1,)
    after_prompt: bool = False

    @property
    def depth(self) -> int:
        return self.prefill if self.after_prompt else 0

    def flags(self) -> list[str]:
        numbers = [f"--{name}={getattr(self, name)}" for name in ["threads", "prefill", "decode", "depth"]]
        return [*numbers, f"--concurrency={','.join(map(str, self.streams))}"]


@dataclass
class Run:
    """The rates are tokens a second, in the order of the work. An engine that cannot batch stops after one stream."""

    rates: list[float]
    peak_memory: int | None = None
    launch_seconds: float | None = None


def output_of(*command: object) -> Any:
    finished = subprocess.run([str(part) for part in command], capture_output=True, text=True)
    if finished.returncode != 0:
        raise SystemExit(f"{command[0]} failed:\n{finished.stderr[-2000:]}")
    return json.loads(finished.stdout)


def one_token_command(engine: Path, model: Path, threads: int) -> list[str]:
    options = ["--device=cpu", f"--threads={threads}", "--quiet", "--max-tokens=1"]
    return [str(engine), "complete", "-m", str(model), *options, "-p", "Hello"]


def launch(engine: Path, model: Path, threads: int) -> float:
    """The seconds from starting a process that gives one token to its end."""
    started = time.perf_counter()
    subprocess.run(one_token_command(engine, model, threads), check=True, capture_output=True)
    return time.perf_counter() - started


def rates(engine: Path, model: Path, flags: list[str], work: Work) -> Run:
    options = ["--device=cpu", "--json", "--quiet", "--repetitions=1", *work.flags(), *flags]
    report = output_of(engine, "bench", model, *options)
    return Run([row["tokens_per_second"] for row in report["results"]], report["peak_memory_bytes"])


def library(engine: Path, work: Work) -> Run:
    seconds = launch(engine, work.model, work.threads)
    return replace(rates(engine, work.model, [], work), launch_seconds=seconds)


def server(engine: Path, work: Work) -> Run:
    """Timed by a client. Decoding starts from one token, or from the prompt, which is then in the prefix cache."""
    with Server(engine, work.model, f"--threads={work.threads}") as served:
        served.arrivals(tokens_for(1000, 8), 2)
        started, prompt = time.perf_counter(), tokens_for(0, work.prefill)
        rates = [work.prefill / (served.arrivals(prompt, 1)[0] - started)]
        for streams in work.streams:
            prompts = [prompt if work.after_prompt else tokens_for(stream, 1) for stream in range(streams)]
            with ThreadPoolExecutor(streams) as pool:
                times = list(pool.map(served.arrivals, prompts, [work.decode + 1] * streams))
            rates.append(streams * work.decode / (max(map(max, times)) - min(map(min, times))))
    return Run(rates)


def python_peer(script: str, work: Work, flags: Sequence[str] = ()) -> Run:
    return Run(**output_of(sys.executable, Path(__file__).with_name(script), work.model, *work.flags(), *flags))


def is_ik(command: str) -> bool:
    """ik_llama.cpp has a flag of its own for decoding after a prompt."""
    return "-gp " in subprocess.run([*shlex.split(command), "--help"], capture_output=True, text=True).stdout


def llama_bench(command: str, work: Work) -> Run:
    common = [*shlex.split(command), "-m", work.model, "-t", work.threads, "-r", 1, "-o", "json"]
    decode: list[object] = ["-n", work.decode]
    if work.depth:
        decode = ["-n", 0, "-gp", f"{work.depth},{work.decode}"] if is_ik(command) else [*decode, "-d", work.depth]
    rows = output_of(*common, "-p", work.prefill, "-n", 0) + output_of(*common, "-p", 0, *decode)
    return Run([row["avg_ts"] for row in rows])


def best_of(commands: list[str], work: Work) -> Run:
    runs = [llama_bench(command, work).rates for command in commands]
    return Run([max(rates) for rates in zip(*runs, strict=True)])
