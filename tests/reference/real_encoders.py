"""Checks the real weights of MPNet and DistilBERT against sentence-transformers and transformers.

It downloads 700 MB, so CI does not run it.
"""

import argparse
import json
import subprocess
import sys
from pathlib import Path
from typing import Any

import numpy as np
import torch
from sentence_transformers import SentenceTransformer
from transformers import AutoModelForSequenceClassification, AutoTokenizer

MPNET = "sentence-transformers/all-mpnet-base-v2"
DISTILBERT = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
TOLERANCE = 1e-4
TEXTS = [
    "quiet harbour",
    "A",
    "The Boats came in at dusk,  one by one, low in the water.",
    "It was long, and not half as bad as I had feared.",
    "Ünïcödé, 東京 and emoji 🌊 are [fine] too.",
    # This is cut short, and is longer than MPNet's farthest bucket.
    " ".join(f"shelf {number}" for number in range(300)),
]


def run(engine: Path, command: str, model: str) -> list[Any]:
    arguments = [str(engine), command, model, "--dtype=f32", "--truncate", *(f"--text={text}" for text in TEXTS)]
    output = subprocess.run(arguments, check=True, stdout=subprocess.PIPE, text=True).stdout
    return [json.loads(line) for line in output.splitlines()]


def embedding_error(engine: Path) -> float:
    theirs = SentenceTransformer(MPNET).encode(TEXTS, batch_size=1)
    return float(np.abs(np.array(run(engine, "embed", MPNET)) - theirs).max())


def log_probability_error(engine: Path) -> float:
    model = AutoModelForSequenceClassification.from_pretrained(DISTILBERT)
    encode = AutoTokenizer.from_pretrained(DISTILBERT)
    errors = []
    for text, ours in zip(TEXTS, run(engine, "classify", DISTILBERT), strict=True):
        theirs = model(**encode(text, truncation=True, return_tensors="pt")).logits[0].log_softmax(0)
        errors += [abs(np.log(each["score"]) - float(theirs[model.config.label2id[each["label"]]])) for each in ours]
    return float(max(errors))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--engine", type=Path, required=True, help="the hanzo-engine binary")
    engine = parser.parse_args().engine
    torch.set_grad_enabled(False)
    errors = {f"{MPNET}: values": embedding_error(engine), f"{DISTILBERT}: logprobs": log_probability_error(engine)}
    for name, error in errors.items():
        print(f"{name} are within {error:.1e}")
    sys.exit(0 if all(error < TOLERANCE for error in errors.values()) else 1)


if __name__ == "__main__":
    main()
