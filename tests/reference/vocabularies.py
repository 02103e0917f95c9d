"""Runs llama.cpp's public vocabulary tests, from its `models` folder, through `hanzo-engine tokenize`."""

import argparse
import json
import subprocess
from pathlib import Path

SEPARATOR = b"\n__ggml_vocab_test__\n"


def failures(program: Path, vocabulary: Path) -> int:
    texts = Path(f"{vocabulary}.inp").read_bytes().removesuffix(SEPARATOR).split(SEPARATOR)
    expected = [list(map(int, line.split())) for line in Path(f"{vocabulary}.out").read_text().splitlines()]
    wrong = 0
    for text, ids in zip(texts, expected, strict=True):
        run = subprocess.run([str(program), "tokenize", str(vocabulary)], input=text, capture_output=True)
        if run.returncode != 0:
            print(f"{vocabulary.name}: {run.stderr.decode().strip()}")
            return len(texts)
        if json.loads(run.stdout) != ids:
            print(f"{vocabulary.name}: wrong ids for {text!r}")
            wrong += 1
    print(f"{vocabulary.name}: {len(texts) - wrong} of {len(texts)} match")
    return wrong


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("program", type=Path, help="the hanzo-engine binary")
    parser.add_argument("vocabularies", type=Path, nargs="+", help="GGUF files, each with its .inp and .out beside it")
    args = parser.parse_args()
    raise SystemExit(sum(failures(args.program, vocabulary) for vocabulary in args.vocabularies) > 0)


if __name__ == "__main__":
    main()
