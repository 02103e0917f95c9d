"""Times Whisper beside transformers, in F32, on speech that eSpeak NG makes. It needs espeak-ng and ffmpeg."""

import argparse
import http.client
import io
import json
import subprocess
import tempfile
import wave
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from transformers import WhisperForConditionalGeneration, WhisperProcessor

from alternate import alternate, lead, spread
from server import Server

MODELS, RATE = ["openai/whisper-tiny", "openai/whisper-base"], 16_000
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


def theirs(model: Any, processor: Any, recording: bytes) -> Callable[[int], str]:
    """It is told the language, since detecting that would run its encoder twice. Ours is not."""

    def transcribe(_: int) -> str:
        samples = samples_of(recording)
        is_long = len(samples) > 30 * RATE
        whole = {"truncation": False, "padding": "longest"} if is_long else {}
        features = processor(samples, sampling_rate=RATE, return_tensors="pt", **whole).input_features
        with torch.inference_mode():
            tokens = model.generate(features, language="en", task="transcribe", return_timestamps=is_long)
        return str(processor.decode(tokens[0], skip_special_tokens=True)).strip()

    return transcribe


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("--engine", type=Path, default=Path("hanzo-engine"), help="the command")
    parser.add_argument("--models", nargs="+", default=MODELS, help="repositories or folders")
    parser.add_argument("--threads", type=int, default=2, help="for both engines")
    parser.add_argument("--rounds", type=int, default=5, help="runs of each engine, after one to warm up")
    args = parser.parse_args()
    torch.set_num_threads(args.threads)
    recordings = [speak(SENTENCES[:2]), speak(SENTENCES)]
    print("| Model | Speech, s | Ours, s | transformers, s | Our lead | Same transcript |\n|---|---|---|---|---|---|")
    differing = []
    for name in args.models:
        model = WhisperForConditionalGeneration.from_pretrained(name, dtype=torch.float32)
        processor = WhisperProcessor.from_pretrained(name)
        with Server(args.engine, Path(name), "--dtype=f32", f"--threads={args.threads}") as server:
            for recording in recordings:
                ways = {"ours": ours(server, recording), "transformers": theirs(model, processor, recording)}
                alternate(ways, 1)
                seconds, texts = alternate(ways, args.rounds)
                (own, peer), is_same = seconds.values(), len(set(texts.values())) == 1
                cells = [name, f"{len(samples_of(recording)) / RATE:.0f}", spread(own), spread(peer), lead(own, peer)]
                print(f"| {' | '.join(cells)} | {'yes' if is_same else 'no'} |")
                differing += [] if is_same else [f"{name}, {engine}: {text}" for engine, text in texts.items()]
    for line in differing:
        print(f"\n{line}")


if __name__ == "__main__":
    main()
