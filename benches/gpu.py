"""Checks every kernel of a GPU, then times a model of Qwen3-8B's shape with random weights on it.

It needs only a `hanzo-engine` binary, PyTorch and transformers: no network and no Rust.
"""

import argparse
import json
import os
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM, Qwen3Config

SHAPE = {
    "hidden_size": 4096,
    "intermediate_size": 12288,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "vocab_size": 151_936,
    "tie_word_embeddings": False,
}
PROMPTS, STREAMS, DECODED = [512, 2048], [1, 8, 64], 128
# The bits of a weight in the layers and in the head, as a GGUF file has them.
TYPES = {"BF16": ([], 16.0, 16.0), "Q8_0": (["--isq=Q8_0"], 8.5, 8.5), "Q4K": (["--isq=Q4K"], 4.5, 6.5625)}

Rates = dict[tuple[str, int], float]


def seconds(work: Callable[[], object], rounds: int) -> float:
    def once() -> float:
        torch.cuda.synchronize()
        started = time.perf_counter()
        work()
        torch.cuda.synchronize()
        return time.perf_counter() - started

    once()
    return statistics.median(once() for _ in range(rounds))


def limits() -> tuple[float, float]:
    """Bytes a second in a large copy, read and written, and operations a second in a large BF16 product."""
    source, target = (torch.randn(1 << 29, device="cuda") for _ in range(2))
    left, right = (torch.randn(8192, 8192, device="cuda", dtype=torch.bfloat16) for _ in range(2))
    return 2 * source.nbytes / seconds(lambda: target.copy_(source), 9), 2 * 8192**3 / seconds(lambda: left @ right, 9)


def make_model(folder: Path, layers: int) -> Any:
    with torch.device("cuda"):
        model = AutoModelForCausalLM.from_config(Qwen3Config(num_hidden_layers=layers, **SHAPE), dtype=torch.bfloat16)
    model.save_pretrained(folder)
    words = {f"w{token}": token for token in range(SHAPE["vocab_size"])}
    decoder = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False}
    tokenizer = {"added_tokens": [], "decoder": decoder, "model": {"type": "BPE", "vocab": words, "merges": []}}
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    return model.eval()


def time_transformers(model: Any) -> Rates:
    def generate(streams: int, prompt: int, tokens: int) -> float:
        ids = torch.randint(SHAPE["vocab_size"], (streams, prompt), device="cuda")
        options = {"max_new_tokens": tokens, "attention_mask": torch.ones_like(ids), "do_sample": False}
        return seconds(lambda: model.generate(ids, **options), 3)

    prefill = {("prefill", prompt): prompt / generate(1, prompt, 1) for prompt in PROMPTS}
    return prefill | {
        ("decode", count): 8 * count / (generate(count, 1, 9) - generate(count, 1, 1)) for count in STREAMS
    }


def time_ours(command: list[str]) -> Rates:
    lists = {"prefill": PROMPTS, "concurrency": STREAMS, "decode": [DECODED], "repetitions": [5]}
    flags = [f"--{name}={','.join(map(str, values))}" for name, values in lists.items()]
    rows = json.loads(subprocess.check_output([*command, *flags, "--json"]))["results"]
    size = {"prefill": "tokens", "decode": "concurrency"}
    return {(row["test"], row[size[row["test"]]]): row["tokens_per_second"] for row in rows}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("engine", help="a hanzo-engine binary that was built with a GPU feature")
    parser.add_argument("--device", default="cuda:0", help="the engine's name for the GPU that PyTorch uses")
    parser.add_argument("--types", nargs="+", choices=TYPES, default=["BF16", "Q4K"])
    parser.add_argument("--layers", type=int, default=36, help="fewer for a GPU with less than 24 GB")
    parser.add_argument("--no-check", action="store_true", help="do not check the kernels first")
    args = parser.parse_args()
    os.environ.setdefault("HANZO_ENGINE_MATRIX_UNITS", "1")
    if not args.no_check:
        subprocess.run([args.engine, "doctor", "--check", args.device], check=True)

    bandwidth, matrix_rate = limits()
    print(f"{torch.cuda.get_device_name()}: {bandwidth / 1e9:,.0f} GB/s, {matrix_rate / 1e12:.0f} TFLOP/s", flush=True)
    with tempfile.TemporaryDirectory() as folder:
        model = make_model(Path(folder), args.layers)
        body, head = (
            sum(weight.numel() for weight in part.parameters()) for part in (model.model.layers, model.lm_head)
        )
        theirs = time_transformers(model)
        del model
        torch.cuda.empty_cache()

        print("| Type | Work | Ours, tokens/s | transformers in BF16 | Share of the limit |\n|---|---|---|---|---|")
        for name in args.types:
            flags, body_bits, head_bits = TYPES[name]
            command = [args.engine, "bench", "-m", folder, "--device", args.device, "--n-gpu-layers=-1", *flags]
            for (test, size), rate in time_ours(command).items():
                steps, step_bytes = rate / size, (body * body_bits + head * head_bits) / 8
                share = 2 * body * rate / matrix_rate if test == "prefill" else steps * step_bytes / bandwidth
                work = f"prefill {size}" if test == "prefill" else f"decode, {size} at once"
                print(f"| {name} | {work} | {rate:,.0f} | {theirs[test, size]:,.0f} | {share:.0%} |", flush=True)


if __name__ == "__main__":
    main()
