"""What sampling, scheduling and other serial work cost, by the engine's own clock, and how long a stream waits."""

import argparse
import json
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

import make_gguf
from server import Server, tokens_for

VOCAB, WIDTH, DRAWS = 250_000, 8, 500
TOP_P = 0.9
PROJECTED_CORES = 16


def write_fixed_model(folder: Path, logits: np.ndarray) -> None:
    """A Llama whose layer adds nothing to its embeddings, which are all ones, so that it always gives these logits."""
    shapes = make_gguf.shapes(1, VOCAB, WIDTH, WIDTH, WIDTH)
    tensors = {name: np.full(shape, "proj" not in name, np.float32) for name, shape in shapes.items()}
    tensors["lm_head.weight"] = np.outer(logits, np.ones(WIDTH) / WIDTH).astype(np.float32)
    save_file(tensors, folder / "model.safetensors")
    sizes = {"hidden_size": WIDTH, "intermediate_size": WIDTH, "num_attention_heads": 1, "num_hidden_layers": 1}
    (folder / "config.json").write_text(json.dumps({"model_type": "llama", "vocab_size": VOCAB} | sizes))
    words = {"type": "BPE", "vocab": {f"w{token}": token for token in range(VOCAB)}, "merges": []}
    decoder = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False}
    (folder / "tokenizer.json").write_text(json.dumps({"added_tokens": [], "decoder": decoder, "model": words}))


def sampling(engine: Path, exponent: float) -> str:
    """The probabilities fall as a power of their rank."""
    weights = np.arange(1, VOCAB + 1) ** -exponent
    nucleus = np.searchsorted(np.cumsum(weights), TOP_P * weights.sum()) + 1
    with tempfile.TemporaryDirectory() as folder:
        write_fixed_model(Path(folder), np.random.default_rng(0).permutation(np.log(weights)))
        with Server(engine, Path(folder)) as server:
            server.complete([1], DRAWS, temperature=1, top_p=TOP_P, top_k=0).read()
            each = server.step_seconds()["sampling"] / DRAWS
    return f"| Top-p over {VOCAB:,} tokens, of which it keeps {nucleus:,} | {1e3 * each:.2f} ms |"


def scheduling(engine: Path, size: str, work: Path) -> str:
    """This is wall time, so it includes waiting for a core after a token wakes the server and this client."""
    streams, model = 256, make_gguf.smollm(size, "Q8_0", work)
    with Server(engine, model, f"--max-seqs={streams}") as server:
        with ThreadPoolExecutor(streams) as pool:
            list(pool.map(server.arrivals, [tokens_for(stream, 1) for stream in range(streams)], [32] * streams))
        seconds = server.step_seconds()
    share = seconds["scheduling"] / sum(seconds.values())
    return f"| Scheduling {streams} streams of the {size} | {share:.2%} of a step |"


def serial_share(engine: Path, model: Path, title: str, prompt: int, tokens: int) -> str:
    """The part of one thread's time that more threads could not share, and what Amdahl's law makes of it."""

    def counters(server: Server) -> np.ndarray:
        parallel = [server.counter("parallel_seconds"), server.counter("parallel_jobs")]
        return np.array([sum(server.step_seconds().values()), *parallel])

    with Server(engine, model, "--threads=1") as server:
        server.complete(tokens_for(1, prompt), 64).read()
        before = counters(server)
        server.complete(tokens_for(0, prompt), tokens).read()
        seconds, parallel_seconds, jobs = counters(server) - before
    share = 1 - parallel_seconds / seconds
    limit = 1 / (share + (1 - share) / PROJECTED_CORES)
    barriers = f"{jobs / tokens:.0f}" if prompt == 1 else ""
    return f"| {title} | {share:.2%} | {barriers} | {limit:.1f} |"


def pause(engine: Path, model: Path) -> str:
    with Server(engine, model) as server, ThreadPoolExecutor() as pool:
        stream = pool.submit(server.arrivals, tokens_for(1, 1), 64)
        time.sleep(0.5)
        server.arrivals(tokens_for(0, 1024), 1)
        longest = max(later - earlier for earlier, later in pairwise(stream.result()))
    return f"| A stream's longest pause as a prompt of 1,024 tokens arrives, on the 1.7B | {longest:.2f} s |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--engine", type=Path, required=True, help="the hanzo-engine binary")
    parser.add_argument("--work", type=Path, required=True, help="where the GGUF files are kept")
    args = parser.parse_args()

    print("| Work | Cost |\n|---|---|")
    for exponent in [1.5, 1.3, 1.2]:
        print(sampling(args.engine, exponent), flush=True)
    for size in ["1.7B", "135M"]:
        print(scheduling(args.engine, size, args.work), flush=True)
    print(pause(args.engine, make_gguf.smollm("1.7B", "Q4_K_M", args.work)))

    print(f"\n| Work | Serial share | Barriers for a token | Most speedup on {PROJECTED_CORES} cores, projected |")
    print("|---|---|---|---|")
    for size, quantization in [("1.7B", "Q4_K_M"), ("135M", "Q8_0")]:
        model = make_gguf.smollm(size, quantization, args.work)
        print(serial_share(args.engine, model, f"{size} {quantization}, prefill 512", 512, 1), flush=True)
        print(serial_share(args.engine, model, f"{size} {quantization}, decode", 1, 128), flush=True)


if __name__ == "__main__":
    main()
