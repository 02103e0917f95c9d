"""Times SmolVLM from a photo-sized image to its first token, beside llama.cpp and transformers on the CPU.

Every engine starts from the same PNG file. llama.cpp is the server in the xllamacpp package, and its files are made by
the converter in its source.
"""

import argparse
import base64
import io
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
from huggingface_hub import snapshot_download
from PIL import Image

from alternate import alternate, lead, spread
from server import Server

MODEL, QUESTION = "HuggingFaceTB/SmolVLM-256M-Instruct", "Describe this image."
# Our option for each type of weights.
WEIGHTS = {"f32": "--dtype=f32", "bf16": "--dtype=bf16", "q8_0": "--isq=8"}
# The types in which each peer is timed.
PEERS = {"llama.cpp": ["bf16", "q8_0"], "transformers": ["f32", "bf16"]}

# Answers about the picture of a round, and returns the number of tokens in the prompt.
Engine = Callable[[int], int]


@cache
def picture(number: int) -> bytes:
    """No two tiles are alike, in one round or across them, so nothing comes from a cache."""
    blotches = np.random.default_rng(number).integers(0, 256, (24, 32, 3), np.uint8)
    file = io.BytesIO()
    Image.fromarray(blotches).resize((1024, 768)).save(file, "PNG")
    return file.getvalue()


def chat_request(number: int) -> dict[str, Any]:
    url = f"data:image/png;base64,{base64.b64encode(picture(number)).decode()}"
    parts = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": QUESTION}]
    return {"messages": [{"role": "user", "content": parts}], "max_tokens": 1, "temperature": 0}


def ours(server: Server) -> Engine:
    def answer(number: int) -> int:
        return int(json.load(server.send("/v1/chat/completions", chat_request(number)))["usage"]["prompt_tokens"])

    return answer


def load_llama_cpp(weights: str, threads: int, source: Path, work: Path) -> Engine:
    import xllamacpp

    folder = snapshot_download(MODEL, allow_patterns=["*.json", "*.safetensors", "*.txt"])
    model, projector = work / f"{weights}.gguf", work / f"mmproj-{weights}.gguf"
    convert = [sys.executable, str(source / "convert_hf_to_gguf.py"), folder, f"--outtype={weights}"]
    for options in [[f"--outfile={model}"], [f"--outfile={projector}", "--mmproj"]]:
        conversion = subprocess.run(convert + options, capture_output=True, text=True)
        if conversion.returncode != 0:
            raise SystemExit(f"llama.cpp's converter failed:\n{conversion.stderr}")

    params = xllamacpp.CommonParams()
    params.model.path, params.mmproj.path = str(model), str(projector)
    params.cpuparams.n_threads = params.cpuparams_batch.n_threads = threads
    params.n_ctx, params.n_parallel, params.verbosity = 4096, 1, 0
    server = xllamacpp.Server(params)
    return lambda number: int(server.handle_chat_completions(chat_request(number))["usage"]["prompt_tokens"])


def load_transformers(weights: str, threads: int) -> Engine:
    import torch
    from transformers import AutoModelForImageTextToText, AutoProcessor

    torch.set_num_threads(threads)
    dtype = torch.float32 if weights == "f32" else torch.bfloat16
    model = AutoModelForImageTextToText.from_pretrained(MODEL, dtype=dtype)
    processor = AutoProcessor.from_pretrained(MODEL)

    def answer(number: int) -> int:
        image = Image.open(io.BytesIO(picture(number)))
        parts = [{"type": "image", "image": image}, {"type": "text", "text": QUESTION}]
        options = {"add_generation_prompt": True, "tokenize": True, "return_dict": True, "return_tensors": "pt"}
        inputs = processor.apply_chat_template([{"role": "user", "content": parts}], **options).to(dtype)
        model.generate(**inputs, max_new_tokens=1, do_sample=False)
        return len(inputs["input_ids"][0])

    return answer


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("--engine", type=Path, default=Path("hanzo-engine"), help="the command")
    parser.add_argument("--peers", nargs="+", default=list(PEERS), choices=list(PEERS), help="the other engines")
    parser.add_argument("--weights", nargs="+", default=list(WEIGHTS), choices=list(WEIGHTS), help="the types to time")
    parser.add_argument("--llama-cpp", type=Path, default=os.environ.get("LLAMA_CPP"), help="llama.cpp's source")
    parser.add_argument("--threads", type=int, default=2, help="for every engine")
    parser.add_argument("--rounds", type=int, default=3, help="runs of each")
    args = parser.parse_args()
    if "llama.cpp" in args.peers and args.llama_cpp is None:
        parser.error("llama.cpp's files are made by its converter, so give --llama-cpp")
    for number in range(args.rounds):
        picture(number)

    print(
        "| Weights | Peer | Ours, s | Peer, s | Our lead | Our tokens | Peer's tokens |\n|---|---|---|---|---|---|---|"
    )
    for weights in args.weights:
        peers = [peer for peer in args.peers if weights in PEERS[peer]]
        if not peers:
            continue
        with (
            tempfile.TemporaryDirectory() as work,
            Server(args.engine, Path(MODEL), WEIGHTS[weights], f"--threads={args.threads}") as server,
        ):
            ways = {"ours": ours(server)}
            if "llama.cpp" in peers:
                ways["llama.cpp"] = load_llama_cpp(weights, args.threads, args.llama_cpp, Path(work))
            if "transformers" in peers:
                ways["transformers"] = load_transformers(weights, args.threads)
            seconds, tokens = alternate(ways, args.rounds)
        for peer in peers:
            own, other = seconds["ours"], seconds[peer]
            cells = [weights, peer, spread(own), spread(other), lead(own, other), tokens["ours"], tokens[peer]]
            print(f"| {' | '.join(map(str, cells))} |")


if __name__ == "__main__":
    main()
