"""Whisper's word timestamps from transformers, and its no-speech test and temperature fallback from faster-whisper.

`refusal.ogg` is eSpeak NG (`-v en-gb -s 160`) saying "No, no, no, no, no, no. The bus is late."
"""

import tempfile
from typing import Any

import ctranslate2
import numpy as np
from faster_whisper import WhisperModel
from numpy.typing import NDArray
from transformers import pipeline

from common import random_below, save
from transcribing import MODEL, RATE, read

OCTAVES = 10
# `parts` are files, and seconds of silence.
TIMED = [
    ["sentence.ogg"],
    ["spanish.mp3"],
    ["sentence.ogg", 1, "sentence.mp3"],
    [3, "sentence.ogg", 26, "sentence.mp3"],
]
NOISES = [{"volume": 0.002, "seconds": 5}, {"volume": 0.03, "seconds": 5}, {"volume": 0.01, "seconds": 30}]


def pink_noise(volume: float, seconds: int) -> NDArray[np.float32]:
    """A sum of white noises, each of which changes half as often as the last. The tests make the same."""
    length = seconds * RATE
    octaves = [
        random_below(f"octave {octave}", length, 256)[np.arange(length) >> octave] / 127.5 - 1
        for octave in range(OCTAVES)
    ]
    return np.asarray(volume * np.mean(octaves, axis=0), np.float32)


def timed_words(recognizer: Any, parts: Any) -> dict[str, Any]:
    samples = np.concatenate([read(part) if isinstance(part, str) else np.zeros(part * RATE, "f4") for part in parts])
    chunks = recognizer(samples, return_timestamps="word", generate_kwargs={"num_beams": 1})["chunks"]
    return {"parts": parts, "words": [[*chunk["timestamp"], chunk["text"].strip()] for chunk in chunks]}


def text_of(model: Any, samples: NDArray[np.float32], **options: Any) -> str:
    ctranslate2.set_random_seed(0)
    segments, _ = model.transcribe(samples, beam_size=1, **options)
    return "".join(segment.text for segment in segments).strip()


def main() -> None:
    recognizer = pipeline("automatic-speech-recognition", MODEL, device="cpu")
    with tempfile.TemporaryDirectory() as folder:
        ctranslate2.converters.TransformersConverter(MODEL, copy_files=["tokenizer.json"]).convert(folder, force=True)
        model = WhisperModel(folder, device="cpu", compute_type="float32")
    refusal = read("refusal.ogg")
    fields = {
        "timed": [timed_words(recognizer, parts) for parts in TIMED],
        "noises": [noise | {"text": text_of(model, pink_noise(**noise))} for noise in NOISES],  # type: ignore[arg-type]
        "refusal": {
            "greedy_words": len(text_of(model, refusal, temperature=0).split()),
            "with_fallback": text_of(model, refusal),
        },
    }
    save("speech/decoding", fields)


if __name__ == "__main__":
    main()
