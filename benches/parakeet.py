"""Times Parakeet beside transformers, on speech that eSpeak NG makes. It needs espeak-ng and ffmpeg.

transformers runs in F32, and takes each recording whole. Ours cuts the longer one into windows.
"""

import argparse
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import transformers

from alternate import alternate, lead, spread
from server import Server
from whisper import RATE, SENTENCES, ours, samples_of, speak

MODELS = ["nvidia/parakeet-ctc-0.6b", "nvidia/parakeet-tdt-0.6b-v3"]
# Our options for each type of weights.
WEIGHTS = {"F32": "--dtype=f32", "Q8_0": "--isq=q8_0"}


def theirs(model: Any, processor: Any, recording: bytes) -> Callable[[int], str]:
    def transcribe(_: int) -> str:
        inputs = processor(samples_of(recording), sampling_rate=RATE)
        with torch.inference_mode():
            output = model.generate(**inputs, return_dict_in_generate=True)
        return str(processor.decode(output.sequences[0], skip_special_tokens=True)).strip()

    return transcribe


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("--engine", type=Path, default=Path("hanzo-engine"), help="the command")
    parser.add_argument("--models", nargs="+", default=MODELS, help="repositories or folders")
    parser.add_argument("--weights", nargs="+", default=list(WEIGHTS), choices=list(WEIGHTS), help="our types")
    parser.add_argument("--threads", type=int, default=2, help="for both engines")
    parser.add_argument("--rounds", type=int, default=3, help="runs of each engine, after one to warm up")
    args = parser.parse_args()
    torch.set_num_threads(args.threads)
    recordings = [speak(SENTENCES[:2]), speak(SENTENCES)]
    print("| Model | Our weights | Speech, s | Ours, s | transformers, s | Our lead | Same transcript |")
    print("|---|---|---|---|---|---|---|")
    differing = []
    for name in args.models:
        maker = getattr(transformers, transformers.AutoConfig.from_pretrained(name).architectures[0])
        model = maker.from_pretrained(name, dtype=torch.float32)
        processor = transformers.AutoProcessor.from_pretrained(name)
        for weights in args.weights:
            with Server(args.engine, Path(name), WEIGHTS[weights], f"--threads={args.threads}") as server:
                for recording in recordings:
                    ways = {"ours": ours(server, recording), "transformers": theirs(model, processor, recording)}
                    alternate(ways, 1)
                    seconds, texts = alternate(ways, args.rounds)
                    own, peer = seconds.values()
                    is_same = len(set(texts.values())) == 1
                    length = f"{len(samples_of(recording)) / RATE:.0f}"
                    cells = [name, weights, length, spread(own), spread(peer), lead(own, peer)]
                    print(f"| {' | '.join(cells)} | {'yes' if is_same else 'no'} |")
                    if not is_same:
                        differing += [f"{name} in {weights}, {engine}: {text}" for engine, text in texts.items()]
    for line in differing:
        print(f"\n{line}")


if __name__ == "__main__":
    main()
