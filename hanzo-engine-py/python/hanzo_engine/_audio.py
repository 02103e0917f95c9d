"""Recordings, as the URLs and paths that the engine reads."""

import base64
import os
import struct
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from .errors import InvalidRequestError

if TYPE_CHECKING:
    from numpy.typing import ArrayLike

WAVE_FORMAT_IEEE_FLOAT = 3
MAX_SAMPLE_RATE = 768_000


@dataclass(frozen=True, eq=False)
class Audio:
    """One channel of samples, as floats from -1 to 1 or as 16-bit integers."""

    samples: "ArrayLike"
    sample_rate: int

    def to_wav(self) -> bytes:
        """As a WAV file of 32-bit floats."""
        import numpy

        samples = numpy.asarray(self.samples)
        rate = int(self.sample_rate)
        if samples.ndim != 1 or not (samples.dtype.kind == "f" or samples.dtype == numpy.int16):
            raise InvalidRequestError("invalid `samples`: they must be one row of floats or of int16", "samples")
        if not 0 < rate <= MAX_SAMPLE_RATE:
            raise InvalidRequestError(f"invalid `sample_rate`: it must be from 1 to {MAX_SAMPLE_RATE}", "sample_rate")
        data = (samples if samples.dtype.kind == "f" else samples / 32768).astype("<f4").tobytes()
        # The chunk's size, the format, channels, samples a second, bytes a second, bytes a sample and bits a sample.
        format_chunk = struct.pack("<4sIHHIIHH", b"fmt ", 16, WAVE_FORMAT_IEEE_FLOAT, 1, rate, 4 * rate, 4, 32)
        chunks = b"WAVE" + format_chunk + struct.pack("<4sI", b"data", len(data))
        return struct.pack("<4sI", b"RIFF", len(chunks) + len(data)) + chunks + data

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes a WAV file of 32-bit floats."""
        Path(path).expanduser().write_bytes(self.to_wav())


Recording = str | bytes | bytearray | memoryview | os.PathLike[str] | Audio
"""A path, a URL, a data URI, the contents of a file, or samples."""


def audio_url(audio: Any) -> str:
    if isinstance(audio, Audio):
        audio = audio.to_wav()
    if isinstance(audio, bytes | bytearray | memoryview):
        return "data:;base64," + base64.b64encode(audio).decode()
    if not isinstance(audio, str | os.PathLike):
        kinds = "a path, a URL, bytes or `Audio(samples, sample_rate)`"
        raise InvalidRequestError(f"a recording must be {kinds}, not {type(audio).__name__}", "audio")
    return str(os.path.expanduser(audio))


def audio_part(audio: Any) -> dict[str, Any]:
    return {"type": "audio_url", "audio_url": {"url": audio_url(audio)}}
