"""Transcription, speech and image generation from Python."""

import asyncio

import numpy as np
import pytest

from hanzo_engine import AsyncRunner, Audio, InvalidRequestError, ModelLoadError, Runner, Which
from support import RECORDING, WHISPER


def test_a_path_bytes_and_samples_are_transcribed():
    with Runner(Which.Speech(WHISPER)) as runner:
        transcription = runner.transcribe(RECORDING, timestamps=True)
        assert (
            runner.kind() == "transcription" and "to the park" in str(transcription) and transcription.language == "en"
        )
        assert transcription.segments[0].text in transcription.srt and transcription.vtt.startswith("WEBVTT")
        assert runner.transcribe(RECORDING.read_bytes(), timestamps=True) == transcription
        words = runner.transcribe(RECORDING, timestamps="word").words
        assert [word.text for word in words] == transcription.text.split() and transcription.words == []
        assert words[0].start < words[0].end < words[-1].start < words[-1].end <= transcription.duration
        for option, value in [("timestamps", "letter"), ("translate", "de")]:
            with pytest.raises(InvalidRequestError, match=f"`{option}`"):
                runner.transcribe(RECORDING, **{option: value})
        quiet = runner.transcribe(Audio(np.zeros(66150, np.int16), 44100))
        assert (quiet.text, quiet.duration) == ("", 1.5)
        for audio, words in [(Audio(np.zeros((9, 2)), 8000), "one row"), ([0.0], "must be a path"), ("none", "none")]:
            with pytest.raises(InvalidRequestError, match=words):
                runner.transcribe(audio)
        with pytest.raises(InvalidRequestError, match="use it for transcriptions"):
            runner.chat("Hello")


def test_speech_repeats_with_a_seed_and_can_be_heard(tiny, tmp_path):
    with Runner(Which.Speech(tiny["dia"], dac_model_id=tiny["dac"])) as runner:
        first, again, other = (runner.generate_audio("Hello", seed=seed, max_seconds=0.1) for seed in (1, 1, 2))
    assert first.sample_rate == 8000 and first.samples.dtype == np.float32
    assert first.to_wav() == again.to_wav() != other.to_wav()
    first.save(tmp_path / "a.wav")
    with Runner(tiny["voxtral"]) as runner:
        options = {"max_tokens": 2, "temperature": 0}
        reply = runner.chat("What?", audio=tmp_path / "a.wav", **options)
        assert runner.chat([{"role": "user", "content": [first, "What?"]}], **options) == reply
        assert reply.usage.prompt_tokens > runner.chat("What?", **options).usage.prompt_tokens


def test_images_show_progress_and_can_be_cancelled(tiny, tmp_path, capsys):
    size = {"width": 48, "height": 32}
    with Runner(Which.DiffusionPlain(tiny["schnell"]), progress=True) as runner:
        first, second = runner.generate_image("a hat", n=2, seed=5, steps=3, **size)
    assert "6/6" in capsys.readouterr().err and second.seed == 6
    first.save(tmp_path / "a.png")
    assert first.to_pillow().size == (48, 32) and (tmp_path / "a.png").read_bytes() == first.png

    async def after_a_cancelled_job():
        async with AsyncRunner(tiny["schnell"]) as runner:
            with pytest.raises(asyncio.TimeoutError):
                await asyncio.wait_for(runner.generate_image("a hat", width=512, height=512, steps=200, n=10), 0.5)
            return await runner.generate_image("a hat", seed=6, steps=3, **size)

    assert asyncio.run(after_a_cancelled_job()) == [second]
    with pytest.raises(ModelLoadError, match=r"Which\.DiffusionPlain"):
        Runner(Which.Speech(tiny["schnell"]))
