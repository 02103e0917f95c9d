"""The requests and results of transcription, speech and image generation."""

import base64
import io
import json
import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, TypedDict

from ._audio import Audio, Recording, audio_url
from ._options import Job, check_keywords
from ._responses import Record
from .errors import InvalidRequestError

if TYPE_CHECKING:
    import numpy
    from numpy.typing import NDArray


DEFAULT_IMAGE_SIDE = 1024


class TranscriptionOptions(TypedDict, total=False):
    """The keywords of `transcribe`."""

    language: str | None
    """A code such as "en". By default it is detected. Parakeet cannot be told."""
    prompt: str | None
    """A text that might have come before, to guide the spelling and style of Whisper or Qwen3-ASR."""
    temperature: float | None
    seed: int | None
    """For sampling above temperature 0. By default it is the runner's, or else 0."""
    timestamps: bool | Literal["segment", "word"] | None
    """True or "segment" has Whisper time each phrase, as it always does beyond 30 seconds, and as Parakeet always does.
    "word" fills `words` too."""
    translate: bool | None
    """Has Whisper write in English, whatever is spoken."""


class SpeechOptions(TypedDict, total=False):
    """The keywords of `generate_audio`. What is not given comes from the model's generation config."""

    seed: int | None
    temperature: float | None
    top_k: int | None
    top_p: float | None
    guidance_scale: float | None
    """How strongly the text steers the sound, from 1 to 20."""
    max_seconds: float | None


class ImageOptions(TypedDict, total=False):
    """The keywords of `generate_image`."""

    width: int | None
    """A multiple of 16, up to 2,048. The default is 1,024."""
    height: int | None
    n: int | None
    """How many images, up to 10. Their seeds are consecutive."""
    seed: int | None
    steps: int | None
    """The default is 4 for FLUX schnell and 28 for dev."""
    guidance_scale: float | None
    """How closely FLUX dev keeps to the prompt. The default is 3.5."""


class SegmentDecoding(Record, frozen=True):
    """Whisper's measures of a segment. All but `tokens` are those of the window of up to 30 seconds that it is in."""

    window_start: float
    tokens: list[int]
    temperature: float
    avg_logprob: float
    """Under -1, the text is doubtful."""
    compression_ratio: float
    """Over 2.4, the text is repetitive."""
    no_speech_prob: float


class Segment(Record, frozen=True):
    """A part of a transcription, with its times in seconds."""

    start: float
    end: float
    text: str
    decoding: SegmentDecoding | None = None
    """Only Whisper gives it."""


class Word(Record, frozen=True):
    """A word with its punctuation, and its times in seconds."""

    start: float
    end: float
    text: str


class Transcription(Record, frozen=True):
    """What was said in a recording. `srt` and `vtt` are its segments as subtitles."""

    text: str
    language: str | None
    duration: float
    segments: list[Segment]
    words: list[Word]
    """It is empty without `timestamps="word"`."""
    srt: str
    vtt: str

    def __str__(self) -> str:
        return self.text


@dataclass(frozen=True, eq=False)
class Speech(Audio):
    """A spoken text."""

    samples: "NDArray[numpy.float32]"
    sample_rate: int
    finish_reason: Literal["stop", "length"]


@dataclass(frozen=True)
class GeneratedImage:
    """A PNG file, and the seed that makes it again."""

    png: bytes = field(repr=False)
    seed: int

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the PNG file."""
        Path(path).expanduser().write_bytes(self.png)

    def to_pillow(self) -> Any:
        """Decodes the file to a Pillow image. Pillow must be installed."""
        import PIL.Image

        return PIL.Image.open(io.BytesIO(self.png))

    def _repr_png_(self) -> bytes:
        return self.png


def transcription_job(audio: Recording, options: Mapping[str, Any]) -> Job:
    check_keywords(options, TranscriptionOptions)
    fields = dict(options)
    timestamps = fields.pop("timestamps", None)
    translate = fields.pop("translate", None)
    if timestamps not in (None, False, True, "segment", "word"):
        raise InvalidRequestError('invalid `timestamps`: it must be True, False, "segment" or "word"', "timestamps")
    if translate not in (None, False, True):
        raise InvalidRequestError("invalid `translate`: it must be True or False, and gives only English", "translate")
    fields["file"] = audio_url(audio)
    if timestamps:
        fields["response_format"] = "verbose_json"
        fields["timestamp_granularities"] = ["word" if timestamps == "word" else "segment"]
    return Job("translate" if translate else "transcribe", fields, Transcription.model_validate_json)


def speech_job(text: str, options: Mapping[str, Any]) -> Job:
    check_keywords(options, SpeechOptions)

    def parse(response: str) -> Speech:
        import numpy

        fields = json.loads(response)
        samples = numpy.frombuffer(bytearray(base64.b64decode(fields.pop("samples"))), "<f4")
        return Speech(samples, **fields)

    return Job("generate_speech", {**options, "input": text}, parse)


def image_job(prompt: str, options: Mapping[str, Any]) -> Job:
    check_keywords(options, ImageOptions)
    fields = dict(options)
    width = fields.pop("width", None)
    height = fields.pop("height", None)
    size = f"{DEFAULT_IMAGE_SIDE if width is None else width}x{DEFAULT_IMAGE_SIDE if height is None else height}"

    def parse(response: str) -> list[GeneratedImage]:
        images = json.loads(response)["images"]
        return [GeneratedImage(base64.b64decode(image["png"]), image["seed"]) for image in images]

    return Job("generate_images", {**fields, "prompt": prompt, "size": size}, parse)


def update_progress(bar: Any, item: str) -> None:
    """Moves the bar if a task's item is a step, `[done, total]`. Its other items are empty or an object."""
    if item.startswith("["):
        done, total = json.loads(item)
        bar.total = total
        bar.update(done - bar.n)
