"""How far quantized weights and caches take SmolLM2 from F32, which llama.cpp computes.

The figure is the Kullback-Leibler divergence from F32, averaged over the tokens of some of Python's documentation.
Each engine's 20 likeliest tokens count one by one, and the rest as one.
"""

import argparse
import json
from pathlib import Path
from pydoc_data.topics import topics

import gguf
import numpy as np
from numpy.typing import NDArray

import make_gguf
from llama_peer import Peer
from server import Server

TOP = 20
# Each of our cache types, and llama.cpp's of about the same size if it has one.
CACHES = {"auto": "F16", "q8": "Q8_0", "f8e4m3": None, "q4": "Q4_0"}
Floats = NDArray[np.float64]


def logprobs(model: Path, tokens: list[int], cache: str = "F16") -> Floats:
    """By llama.cpp, for each token but the first."""
    logits = Peer(model, 2, gguf.GGMLQuantizationType[cache]).logits(tokens[:-1]).astype(np.float64)
    logits -= logits.max(1, keepdims=True)
    return np.asarray(logits - np.log(np.exp(logits).sum(1, keepdims=True)))


def divergence(reference: Floats, tops: list[dict[int, float]]) -> float:
    def at(row: Floats, top: dict[int, float]) -> float:
        listed = np.exp(np.array([row[list(top)], list(top.values())]))
        exact, rough = np.c_[listed, np.maximum(1 - listed.sum(1), 1e-7)]
        return float(np.sum(exact * np.log(exact / rough) - exact + rough))

    return float(np.mean([at(row, top) for row, top in zip(reference, tops, strict=True)]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("--engine", type=Path, required=True, help="the hanzo-engine binary")
    parser.add_argument("--work", type=Path, required=True, help="where the GGUF files are kept")
    parser.add_argument("--size", choices=["135M", "360M", "1.7B"], default="1.7B", help="of SmolLM2")
    parser.add_argument("--tokens", type=int, default=1024, help="at most 2,048")
    args = parser.parse_args()

    files = {kind: make_gguf.smollm(args.size, kind, args.work) for kind in ["F32", "BF16", "Q8_0", "Q4_K_M"]}
    with Server(args.engine, files["Q4_K_M"]) as server:
        text = " ".join((topics["objects"] + topics["execmodel"]).split())
        tokens = json.load(server.send("/tokenize", {"content": text}))["tokens"][: args.tokens]
    # The API names tokens by their text. Those that are not plain ASCII count with the rest.
    vocab = json.loads((make_gguf.download(args.size) / "tokenizer.json").read_text())["model"]["vocab"]
    ids = {piece.replace("Ġ", " ").replace("Ċ", "\n"): token for piece, token in vocab.items()}
    reference = logprobs(files["F32"], tokens)

    def ours(kind: str, cache: str = "auto") -> float:
        with Server(args.engine, files[kind], f"--paged-cache-type={cache}") as server:
            answer = json.load(server.complete(tokens, 1, echo=True, logprobs=TOP))
        tops = answer["choices"][0]["logprobs"]["top_logprobs"][1 : len(tokens)]
        return divergence(reference, [{ids[x]: top[x] for x in top if x.isascii() and x in ids} for top in tops])

    def theirs(kind: str, cache: str = "F16") -> float:
        rows = logprobs(files[kind], tokens, cache)
        return divergence(reference, [{at: row[at] for at in np.argpartition(-row, TOP)[:TOP]} for row in rows])

    print("| Weights | Cache | Ours | llama.cpp |\n|---|---|---|---|")
    for kind in ["Q4_K_M", "Q8_0", "BF16"]:
        print(f"| {kind} | F16 | {ours(kind):.5f} | {theirs(kind):.5f} |", flush=True)
    for cache, peer_cache in CACHES.items():
        name = "F16" if cache == "auto" else f"`{cache}`"
        peer = f"{theirs('F32', peer_cache):.5f}" if peer_cache else ""
        print(f"| F32 | {name} | {ours('F32', cache):.5f} | {peer} |", flush=True)


if __name__ == "__main__":
    main()
