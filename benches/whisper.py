"""Times Whisper on speech that eSpeak NG makes: beside faster-whisper at eight bits, and transformers in F32.

It needs espeak-ng and ffmpeg. Every engine decodes greedily.
"""

import argparse
import http.client
import io
import itertools
import json
import subprocess
import tempfile
import wave
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from transformers import WhisperForConditionalGeneration, WhisperProcessor

from alternate import alternate, lead, spread
from server import Server

MODELS, RATE = ["openai/whisper-base", "openai/whisper-small"], 16_000
BOUNDARY = "a-boundary-that-no-recording-holds"
SENTENCES = [
    "The weather is very nice today, and we are going to the park with the children.",
    "After that we will have dinner at a small restaurant near the station.",
    "My brother works in a hospital, and he usually comes home late in the evening.",
    "Last year we spent three weeks in the mountains, where it was cold and quiet.",
    "Please remember to close the windows before you leave the house.",
    "The next train to the city leaves in the morning, so there is no need to hurry.",
    "She has been learning to play the piano since she was a little girl.",
    "If you have any questions about the program, you can ask the teacher tomorrow.",
    "They opened a new library in the middle of the town, and it is always full of students.",
    "I would like a cup of coffee and a glass of water, if it is not too much trouble.",
    "We talked for a long time about the future of the company and its customers.",
    "Thank you very much for listening, and I hope to see you again next week.",
]


def speak(sentences: list[str]) -> bytes:
    """A WAV file at the model's own rate, so that both engines hear the same samples."""
    spoken = subprocess.check_output(["espeak-ng", "-v", "en-us", "-s", "165", "--stdout", " ".join(sentences)])
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "speech.wav"
        subprocess.run(["ffmpeg", "-v", "error", "-i", "-", "-ar", str(RATE), str(path)], input=spoken, check=True)
        return path.read_bytes()


def samples_of(recording: bytes) -> Any:
    with wave.open(io.BytesIO(recording)) as file:
        return np.frombuffer(file.readframes(file.getnframes()), "<i2").astype(np.float32) / 32768


def ours(server: Server, recording: bytes) -> Callable[[int], str]:
    head = f'--{BOUNDARY}\r\nContent-Disposition: form-data; name="file"; filename="speech.wav"\r\n\r\n'
    body = head.encode() + recording + f"\r\n--{BOUNDARY}--\r\n".encode()
    headers = {"Content-Type": f"multipart/form-data; boundary={BOUNDARY}"}

    def transcribe(_: int) -> str:
        connection = http.client.HTTPConnection("127.0.0.1", server.port)
        connection.request("POST", "/v1/audio/transcriptions", body, headers)
        response = connection.getresponse()
        if response.status != 200:
            raise SystemExit(f"the transcription failed: {response.read().decode()}")
        return str(json.load(response)["text"])

    return transcribe


def load_transformers(name: str, threads: int) -> Callable[[bytes, int], str]:
    """It is told the language, since detecting that would run its encoder twice. Ours is not."""
    torch.set_num_threads(threads)
    model = WhisperForConditionalGeneration.from_pretrained(name, dtype=torch.float32)
    processor = WhisperProcessor.from_pretrained(name)

    def transcribe(recording: bytes, _: int) -> str:
        samples = samples_of(recording)
        is_long = len(samples) > 30 * RATE
        whole = {"truncation": False, "padding": "longest"} if is_long else {}
        features = processor(samples, sampling_rate=RATE, return_tensors="pt", **whole).input_features
        with torch.inference_mode():
            tokens = model.generate(features, language="en", task="transcribe", return_timestamps=is_long)
        return str(processor.decode(tokens[0], skip_special_tokens=True)).strip()

    return transcribe


def load_faster_whisper(name: str, threads: int) -> Callable[[bytes, int], str]:
    """It too is told the language. Like ours, it writes timestamps only for a recording of several windows."""
    from ctranslate2.converters import TransformersConverter
    from faster_whisper import WhisperModel

    with tempfile.TemporaryDirectory() as folder:
        converter = TransformersConverter(name, copy_files=["tokenizer.json", "preprocessor_config.json"])
        converter.convert(folder, quantization="int8", force=True)
        model = WhisperModel(folder, device="cpu", compute_type="int8", cpu_threads=threads)

    def transcribe(recording: bytes, _: int) -> str:
        samples = samples_of(recording)
        segments, _info = model.transcribe(
            samples,
            language="en",
            beam_size=1,
            temperature=0,
            condition_on_previous_text=False,
            without_timestamps=len(samples) <= 30 * RATE,
        )
        return "".join(segment.text for segment in segments).strip()

    return transcribe


# How each peer is loaded, and our option for the same type of weights.
PEERS = {"faster-whisper": (load_faster_whisper, "--isq=8"), "transformers": (load_transformers, "--dtype=f32")}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("--engine", type=Path, default=Path("hanzo-engine"), help="the command")
    parser.add_argument("--models", nargs="+", default=MODELS, help="repositories or folders")
    parser.add_argument("--peers", nargs="+", default=list(PEERS), choices=list(PEERS), help="the other engines")
    parser.add_argument("--threads", type=int, default=2, help="for every engine")
    parser.add_argument("--rounds", type=int, default=5, help="runs of each engine, after one to warm up")
    args = parser.parse_args()
    recordings = [speak(SENTENCES[:2]), speak(SENTENCES)]
    print("| Model | Peer | Speech, s | Ours, s | Peer, s | Our lead | Same transcript |")
    print("|---|---|---|---|---|---|---|")
    differing = []
    for peer, name in itertools.product(args.peers, args.models):
        load, our_weights = PEERS[peer]
        theirs = load(name, args.threads)
        with Server(args.engine, Path(name), our_weights, f"--threads={args.threads}") as server:
            for recording in recordings:
                ways: dict[str, Callable[[int], str]]
                ways = {"ours": ours(server, recording), peer: partial(theirs, recording)}
                alternate(ways, 1)
                seconds, texts = alternate(ways, args.rounds)
                own, other = seconds.values()
                is_same = len(set(texts.values())) == 1
                length = f"{len(samples_of(recording)) / RATE:.0f}"
                cells = [name, peer, length, spread(own), spread(other), lead(own, other)]
                print(f"| {' | '.join(cells)} | {'yes' if is_same else 'no'} |")
                if not is_same:
                    differing += [f"{name}, {engine}: {text}" for engine, text in texts.items()]
    for line in differing:
        print(f"\n{line}")


if __name__ == "__main__":
    main()
