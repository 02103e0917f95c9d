"""Times the first token after a restart, with 4,096 tokens of the prompt computed or restored from a folder."""

import argparse
import os
import random
import tempfile
import time
from pathlib import Path

import make_gguf
from alternate import ratios, spread
from hanzo_engine import CompletionRequest, Runner
from tables import header, row

PROMPT = random.Random(0).choices(range(100, 40_000), k=4096 + 1)


def first_token(model: Path, folder: str | None) -> tuple[float, object]:
    """The seconds that a new runner takes, and its token's logprobs."""
    with Runner(model, prefix_cache_dir=folder, threads=2) as runner:
        while runner.stats().bytes_to_repack:
            time.sleep(0.05)
        started = time.perf_counter()
        response = runner.send_completion_request(CompletionRequest(PROMPT, max_tokens=1, temperature=0, logprobs=5))
        return time.perf_counter() - started, response.choices[0].logprobs


def drop_from_memory(folder: str) -> None:
    os.sync()
    for path in Path(folder).iterdir():
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--work", type=Path, required=True, help="where the GGUF files are kept")
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    header("Model", "Computed, s", "And saved, s", "Restored, s", "Ratio", "From the disk, s", "Ratio", "MB")
    for size, kind in [("135M", "Q8_0"), ("1.7B", "Q4_K_M")]:
        model, rounds = make_gguf.smollm(size, kind, args.work), []
        for _ in range(args.rounds):
            with tempfile.TemporaryDirectory(dir=args.work) as folder:
                runs = [first_token(model, own) for own in [None, folder, folder]]
                drop_from_memory(folder)
                seconds, results = zip(*runs, first_token(model, folder), strict=True)
                megabytes = sum(path.stat().st_size for path in Path(folder).iterdir()) / 1e6
            assert all(result == results[0] for result in results), "the results differ"
            rounds.append(seconds)
        plain, saving, warm, cold = (list(column) for column in zip(*rounds, strict=True))
        columns = [plain, saving, warm, ratios(plain, warm), cold, ratios(plain, cold)]
        row(f"{size} {kind}", *map(spread, columns), f"{megabytes:,.0f}")


if __name__ == "__main__":
    main()
