"""Times one-thread ranks beside one one-thread process on SmolLM2-1.7B, and reads each process's peak memory."""

import argparse
import json
import os
import subprocess
import tempfile
from dataclasses import replace
from functools import partial
from pathlib import Path

import make_gguf
from compare import Engines, alternating, print_rates
from engines import Run, Work

ALONE = "One process"


def bench(engine: Path, work: Work) -> list[str]:
    return [
        str(engine),
        "bench",
        str(work.model),
        "--device=cpu",
        "--json",
        "--quiet",
        "--repetitions=1",
        *work.flags(),
    ]


def reported(output: bytes) -> Run:
    report = json.loads(output)
    return Run([row["tokens_per_second"] for row in report["results"]], report["peak_memory_bytes"])


def launched(engine: Path, launcher: list[str], work: Work) -> Run:
    return reported(subprocess.check_output([*launcher, *bench(engine, work)]))


def ring(engine: Path, split: str, port: int, work: Work) -> Run:
    """The peak memory is the larger rank's."""
    with tempfile.TemporaryDirectory() as folder:
        ranks = []
        for rank in range(2):
            config = {"master_ip": "127.0.0.1", "master_port": port, "rank": rank, "world_size": 2}
            path = Path(folder) / f"{rank}.json"
            path.write_text(json.dumps(config | {"port": port + 1 + rank, "right_port": port + 2 - rank}))
            variables = os.environ | {"RING_CONFIG": str(path), "HANZO_ENGINE_SPLIT": split}
            ranks.append(subprocess.Popen(bench(engine, work), env=variables, stdout=subprocess.PIPE))
        run = reported(ranks[0].communicate()[0])
        return Run(run.rates, max(run.peak_memory or 0, os.wait4(ranks[1].pid, 0)[2].ru_maxrss * 1024))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("--engine", type=Path, required=True, help="the hanzo-engine binary")
    parser.add_argument("--work", type=Path, required=True, help="where the GGUF files are kept")
    parser.add_argument("--mpirun", help="the command that starts two ranks, if the binary has the mpi feature")
    parser.add_argument("--port", type=int, default=29_400, help="the first of three that are free")
    parser.add_argument("--rounds", type=int, default=9, help="runs of each way")
    args = parser.parse_args()

    ways: Engines = {ALONE: partial(launched, args.engine, [])}
    ways["Two threads"] = lambda work: launched(args.engine, [], replace(work, threads=2))
    ways |= {f"Ring, {split}": partial(ring, args.engine, split, args.port) for split in ["tensor", "layers"]}
    if args.mpirun:
        ways["MPI, tensor"] = partial(launched, args.engine, args.mpirun.split())
    work = Work(make_gguf.smollm("1.7B", "Q4_K_M", args.work), 1, 288, 48)
    runs = alternating(ways, work, args.rounds)
    print_rates(runs, work, ALONE)
    for name, own in runs.items():
        print(f"{name}: {max(run.peak_memory or 0 for run in own) / 1e6:,.0f} MB at its peak")


if __name__ == "__main__":
    main()
