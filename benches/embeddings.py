"""Times all-MiniLM-L6-v2 on sentences of mixed length, beside sentence-transformers and ONNX Runtime."""

import argparse
import random
from collections.abc import Callable
from typing import Any

import numpy as np
import onnxruntime
import torch
from huggingface_hub import hf_hub_download
from sentence_transformers import SentenceTransformer

from alternate import alternate, lead, spread
from hanzo_engine import Runner

MODEL, ONNX_MODEL = "sentence-transformers/all-MiniLM-L6-v2", "Xenova/all-MiniLM-L6-v2"
BATCH = 32
WORDS = "the of a quiet harbour boats came in at dusk, carrying mackerel and 40 unremarkable crates from Reykjavik."


def sentences(count: int) -> list[str]:
    """From 3 to 150 words, most of them short."""
    draw = random.Random(1)
    lengths = [min(150, 3 + int(draw.lognormvariate(2.5, 0.8))) for _ in range(count)]
    return [" ".join(draw.choices(WORDS.split(), k=length)) for length in lengths]


def onnx_embedder(tokenizer: Any, threads: int) -> Callable[[list[str]], Any]:
    """Batches are sorted by length, as sentence-transformers sorts them, so that little is padding."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    session = onnxruntime.InferenceSession(hf_hub_download(ONNX_MODEL, "onnx/model.onnx"), options)

    def embed(texts: list[str]) -> Any:
        order, vectors = np.argsort([len(text) for text in texts]), np.empty((len(texts), 384), np.float32)
        for start in range(0, len(texts), BATCH):
            rows = order[start : start + BATCH]
            inputs = dict(tokenizer([texts[row] for row in rows], padding=True, return_tensors="np"))
            sums = (session.run(None, inputs)[0] * inputs["attention_mask"][..., None].astype(np.float32)).sum(1)
            vectors[rows] = sums / np.linalg.norm(sums, axis=1, keepdims=True)
        return vectors

    return embed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("--sentences", type=int, default=2000, help="in each round")
    parser.add_argument("--threads", type=int, default=2, help="for every engine")
    parser.add_argument("--rounds", type=int, default=5, help="runs of each engine")
    args = parser.parse_args()
    torch.set_num_threads(args.threads)
    texts, peer = sentences(args.sentences), SentenceTransformer(MODEL, device="cpu")
    whole, eight = (
        Runner(MODEL, dtype="f32", threads=args.threads),
        Runner(MODEL, in_situ_quant=8, threads=args.threads),
    )
    onnx = onnx_embedder(peer.tokenizer, args.threads)
    ways: dict[str, Callable[[int], Any]] = {
        "Ours, F32": lambda _: whole.embed(texts),
        "Ours, 8 bits": lambda _: eight.embed(texts),
        "sentence-transformers": lambda _: peer.encode(texts, batch_size=BATCH),
        "ONNX Runtime": lambda _: onnx(texts),
    }
    seconds, vectors = alternate(ways, args.rounds)
    print(f"{whole.stats().computed_tokens // args.rounds} tokens\n")
    print("| Engine | Sentences/s | Our F32's lead | Least cosine to sentence-transformers |\n|---|---|---|---|")
    for name, own in seconds.items():
        cosine = (vectors[name] * vectors["sentence-transformers"]).sum(1).min()
        rates = [len(texts) / each for each in own]
        print(f"| {name} | {spread(rates, 0)} | {lead(seconds['Ours, F32'], own)} | {cosine:.6f} |")


if __name__ == "__main__":
    main()
