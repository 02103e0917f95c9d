"""Importance matrices and perplexities of the tiny Llama, from llama.cpp's programs, which must be on the PATH."""

import re
import subprocess
import tempfile
from pathlib import Path

import conversion
import models
import tiny
from common import EXPECTED, save, write_gguf

FOLDER = EXPECTED / "importance"
FIGURES = {
    "perplexity": r"Mean PPL\(Q\) +: +([\d.]+)",
    "standard_error": r"Mean PPL\(Q\) +: +[\d.]+ ± +([\d.]+)",
    "base_perplexity": r"Mean PPL\(base\) +: +([\d.]+)",
    "kl_divergence": r"Mean +KLD: +([\d.]+)",
    "same_top_token": r"Same top p: +([\d.]+)",
}


def write_model(path: Path, changes: dict[str, float]) -> Path:
    base, size = models.recorded("llama"), tiny.DECODER["vocab_size"]
    tokens = tiny.byte_tokens() + tiny.ADDED_TOKENS
    tokens += [f"[PAD{at}]" for at in range(len(tokens), size)]
    # llama.cpp wants a merge. This one's bytes are never in the text.
    vocabulary = {"model": "gpt2", "pre": "gpt-2", "tokens": tokens, "merges": ["Ā Ā"], "add_bos_token": False}
    metadata = base["gguf"]["metadata"] | {f"tokenizer.ggml.{key}": value for key, value in vocabulary.items()}
    write_gguf(path, metadata | changes, conversion.converted(base["tensors"]))
    return path


def run(program: str, model: Path, *flags: object) -> str:
    command = [
        program,
        "-m",
        model,
        "-f",
        "text.txt",
        "-c",
        128,
        "-t",
        1,
        "-ctk",
        "f32",
        "-ctv",
        "f32",
        "-fa",
        "off",
        *flags,
    ]
    done = subprocess.run([str(part) for part in command], cwd=FOLDER, check=True, capture_output=True, text=True)
    return done.stdout + done.stderr


def main(scratch: Path) -> None:
    base, other = (
        write_model(scratch / "base.gguf", {}),
        write_model(scratch / "other.gguf", {"llama.rope.freq_base": 100.0}),
    )
    for kind in ["gguf", "dat"]:
        run("llama-imatrix", base, "-o", FOLDER / f"imatrix.{kind}", "--output-format", kind)
    run("llama-perplexity", base, "--kl-divergence-base", scratch / "logits")
    report = run("llama-perplexity", other, "--kl-divergence-base", scratch / "logits", "--kl-divergence")
    figures = {key: float(re.findall(pattern, report)[0]) for key, pattern in FIGURES.items()}
    save("importance/perplexity", figures | {"same_top_token": figures["same_top_token"] / 100})


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(Path(folder))
