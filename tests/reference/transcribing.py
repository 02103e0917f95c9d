"""What transformers' Whisper writes for the recordings in expected/speech, and what FFmpeg and soxr read from them.

The recordings are eSpeak NG's speech (`-s 160`, with `-v en-gb` or `-v es`), which FFmpeg has encoded.
"""

import io
import subprocess
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import soundfile
import soxr
from numpy.typing import NDArray
from safetensors.numpy import save_file
from transformers import WhisperConfig, WhisperFeatureExtractor, WhisperForConditionalGeneration, WhisperProcessor

from common import EXPECTED, random_below, rounded, save
from tiny import stored, write_folder

MODEL, RATE = "openai/whisper-tiny", 16_000
FILES = ["sentence.mp3", "sentence.flac", "sentence.ogg", "sentence.m4a", "spanish.mp3"]
# Opus as a voice message has it, as a browser streams it with no length, and in MP4 with six channels.
OPUS_FILES = ["voice.opus", "browser.webm", "surround.mp4"]
# `parts` are files, and seconds of silence.
CASES: list[dict[str, Any]] = [
    *({"parts": [name]} for name in FILES),
    {"parts": ["sentence.ogg", 1, "sentence.mp3"], "timestamps": True},
    {"parts": ["sentence.ogg"], "prompt": "hello there, this is all in lower case"},
    {"parts": ["spanish.mp3"], "translates": True},
    {"parts": ["spanish.mp3"], "language": "pt"},
    {"parts": ["sentence.ogg", 8, "sentence.mp3", 12, "sentence.ogg", 5, "sentence.flac"]},
]
MORE_TOKENS = [f"<|{name}|>" for name in ["en", "de", "translate", "transcribe", "startofprev", "nospeech"]]
TINY = {
    "model_type": "whisper",
    "vocab_size": 318,
    "num_mel_bins": 20,
    "d_model": 96,
    "encoder_layers": 2,
    "encoder_attention_heads": 3,
    "encoder_ffn_dim": 160,
    "decoder_layers": 2,
    "decoder_attention_heads": 2,
    "decoder_ffn_dim": 128,
    "max_source_positions": 50,
    "max_target_positions": 28,
    "decoder_start_token_id": 256,
    "bos_token_id": 258,
    "eos_token_id": 258,
    "pad_token_id": 258,
}
TINY_FILES: dict[str, Any] = {
    "preprocessor_config.json": {"feature_size": 20, "chunk_length": 1},
    "generation_config.json": {key: value for key, value in TINY.items() if key.endswith("_id")}
    | {
        "is_multilingual": True,
        "lang_to_id": {"<|en|>": 260, "<|de|>": 261},
        "task_to_id": {"translate": 262, "transcribe": 263},
        "prev_sot_token_id": 264,
        "no_timestamps_token_id": 266,
        "max_length": 28,
        # It writes only what can be printed.
        "suppress_tokens": [*range(33), *range(127, 318)],
        "begin_suppress_tokens": [258],
    },
}


def read(name: str) -> NDArray[np.float32]:
    # The library keeps the few hundredths of a second that an AAC encoder puts first.
    source = ["-ignore_editlist", "1"] * name.endswith("m4a") + ["-i", str(EXPECTED / "speech" / name)]
    # libopus is the reference decoder. At low rates FFmpeg's own differs from it by a few per cent.
    decoder = ["-c:a", "libopus"] if name in OPUS_FILES else []
    command = ["ffmpeg", "-v", "error", *decoder, *source, "-c:a", "pcm_f32be", "-f", "au", "-"]
    samples, rate = soundfile.read(io.BytesIO(subprocess.check_output(command)), dtype="float32", always_2d=True)
    return np.asarray(soxr.resample(samples.mean(1), rate, RATE))


def loudness(name: str) -> dict[str, Any]:
    """That of each quarter of a second."""
    samples, step = read(name), RATE // 4
    quarters = samples[: len(samples) // step * step].reshape(-1, step)
    return {"name": name, "len": len(samples), "loudness": rounded(np.sqrt((quarters**2).mean(1)))}


def whistle(hertz: float, length: int) -> NDArray[np.float32]:
    """A rising tone in noise, which fades below the spectrogram's floor."""
    time, noise = np.arange(length) / RATE, random_below("noise", length, 256) / 1280 - 0.1
    return np.asarray((0.5 * np.sin(2 * np.pi * hertz * time * (1 + time)) + noise) * np.exp(-9 * time), np.float32)


def spectrogram(bands: int, length: int) -> dict[str, Any]:
    features = WhisperFeatureExtractor(bands, chunk_length=1)(whistle(700, length), sampling_rate=RATE)
    return {"bands": bands, "len": length, "values": rounded(features.input_features[0].T.ravel()[::53])}


def transcript(model: Any, processor: Any, case: dict[str, Any]) -> dict[str, Any]:
    parts = [read(part) if isinstance(part, str) else np.zeros(part * RATE, np.float32) for part in case["parts"]]
    samples = np.concatenate(parts)
    is_long = len(samples) > 30 * RATE
    whole = {"truncation": False, "padding": "longest"} if is_long else {}
    features = processor(samples, sampling_rate=RATE, return_tensors="pt", **whole).input_features
    detected = processor.decode(model.detect_language(features[..., :3000])).strip("<|>")
    language, is_timed = case.get("language", detected), is_long or "timestamps" in case
    segments = model.generate(
        features,
        language=language,
        task="translate" if "translates" in case else "transcribe",
        prompt_ids=processor.get_prompt_ids(case["prompt"], return_tensors="pt") if "prompt" in case else None,
        return_timestamps=is_timed,
        return_segments=True,
    )["segments"][0]
    texts = [processor.decode(segment["tokens"], skip_special_tokens=True) for segment in segments]
    # The model may round its last time up, past the end.
    times = [[round(min(float(each[key]), len(samples) / RATE), 2) for key in ["start", "end"]] for each in segments]
    timed = {"segments": [[*span, text.strip()] for span, text in zip(times, texts, strict=True)]} if is_timed else {}
    return case | {"spoken": language, "text": "".join(texts).strip()} | timed


def tiny() -> dict[str, Any]:
    more = [*MORE_TOKENS, "<|notimestamps|>"]
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        tensors = write_folder(folder, WhisperForConditionalGeneration(WhisperConfig(**TINY)), TINY, TINY_FILES, more)
        for tensor in tensors:
            if "conv" in tensor["name"] and len(tensor["shape"]) == 3:
                tensor["shrink"] = 8
            elif tensor["name"] == "model.decoder.embed_positions.weight":
                tensor["shrink"] = 0.03125
            elif tensor["name"].endswith("encoder_attn.q_proj.weight"):
                tensor["shrink"] = 0.25
        save_file({tensor["name"]: stored(tensor) for tensor in tensors}, folder / "model.safetensors")
        model, extractor = (
            each.from_pretrained(folder) for each in [WhisperForConditionalGeneration, WhisperFeatureExtractor]
        )
        cases = []
        for hertz in [300, 2500]:
            features = extractor(whistle(hertz, 12_000), sampling_rate=RATE, return_tensors="pt").input_features
            tokens = model.generate(features, task="transcribe")[0]
            cases.append({"hertz": hertz, "text": bytes(tokens.tolist()).decode()})
    if cases[0]["text"] == cases[1]["text"] or min(len(set(case["text"])) for case in cases) < 6:
        raise SystemExit(f"the tiny model does not show enough: {cases}")
    return {"config": TINY, "files": TINY_FILES, "more_tokens": more, "tensors": tensors, "cases": cases}


def main() -> None:
    save("speech/whisper", tiny())
    model, processor = WhisperForConditionalGeneration.from_pretrained(MODEL), WhisperProcessor.from_pretrained(MODEL)
    fields = {
        "files": [loudness(name) for name in [*FILES, "adpcm.wav", *OPUS_FILES]],
        "spectrograms": [spectrogram(80, 16_000), spectrogram(128, 7_001)],
        "transcripts": [transcript(model, processor, case) for case in CASES],
    }
    save("speech/recordings", fields)


if __name__ == "__main__":
    main()
