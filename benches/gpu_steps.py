"""Counts what each step of a model asks of the CUDA driver."""

from collections import Counter
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any

from gpu_stand_in import Call, StandIn
from server import Server, tokens_for

PROMPT_TOKENS = 128
DECODED_TOKENS = 40
# The steps at each end of an answer that are left out, because streams start and finish there.
UNSTEADY_STEPS = 4
# A forward pass begins by looking up its tokens' embeddings.
FIRST_KERNEL = "gather_rows"

SAMPLING = {"temperature": 0.7, "top_k": 40, "top_p": 0.9}
# The fields that each kind of decoding adds to a greedy request. The streams of one request start in the same step.
DECODINGS: dict[str, dict[str, Any]] = {
    "greedy": {},
    "top-k and top-p": SAMPLING,
    "8 streams": SAMPLING | {"n": 8},
    "penalties": {"frequency_penalty": 0.5, "repetition_penalty": 1.1},
    "logprobs": {"logprobs": 5},
    # The driver always answers with token 64, which is "a".
    "grammar": {"grammar": {"type": "regex", "value": "[a-z]{1000}"}},
}


@dataclass(frozen=True)
class Counts:
    # Launches by the host, outside any graph.
    launches: int
    graphs: int
    graph_kernels: int
    waits: int
    uploads: int
    bytes_up: int
    downloads: int
    bytes_down: int

    @classmethod
    def of(cls, calls: list[Call]) -> "Counts":
        times = Counter(call.kind for call in calls)
        return cls(
            launches=times["kernel"],
            graphs=times["graph"],
            graph_kernels=times["graph-kernel"],
            waits=times["wait"],
            uploads=times["upload"],
            bytes_up=sum(call.size for call in calls if call.kind == "upload"),
            downloads=times["download"],
            bytes_down=sum(call.size for call in calls if call.kind == "download"),
        )


@dataclass(frozen=True)
class Steps:
    prefill: Counts
    # The steady steps of each of `DECODINGS`.
    decoding: dict[str, list[Counts]]


def warm_calls(gpu: StandIn, server: Server, prompt_tokens: int, tokens: int, **fields: Any) -> list[Call]:
    """The calls of a request's second run. Its first grows the cache, and has its graphs captured."""
    for _ in range(2):
        start = gpu.log.stat().st_size
        server.complete(tokens_for(0, prompt_tokens), tokens, **{"temperature": 0} | fields).read()
    return gpu.calls(start)


def steady_steps(calls: list[Call]) -> list[Counts]:
    """Each step runs from the start of one forward pass to the start of the next."""
    starts = [index for index, call in enumerate(calls) if call.kernel.startswith(FIRST_KERNEL)]
    if len(starts) < DECODED_TOKENS:
        raise SystemExit(f"{DECODED_TOKENS} tokens launched {FIRST_KERNEL} only {len(starts)} times")
    return [Counts.of(calls[start:end]) for start, end in pairwise(starts[UNSTEADY_STEPS:-UNSTEADY_STEPS])]


def count_steps(engine: Path, model: Path, gpu: StandIn) -> Steps:
    flags = ["--n-gpu-layers=-1", "--prefix-cache-n=0", f"--prefill-chunk={PROMPT_TOKENS}"]
    with Server(engine, model, *flags, device="cuda:0", launcher=gpu.launcher()) as server:
        prefill = Counts.of(warm_calls(gpu, server, PROMPT_TOKENS, 1))
        decoding = {
            name: steady_steps(warm_calls(gpu, server, 1, DECODED_TOKENS, **fields))
            for name, fields in DECODINGS.items()
        }
    return Steps(prefill, decoding)
