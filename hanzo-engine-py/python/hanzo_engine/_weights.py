"""Writing a model to a file, and measuring what its quantization costs."""

import os

import pydantic
from typing_extensions import Unpack

from . import _native
from ._loading import LoadOptions, Source, StrPath, native_source
from ._waiting import items


class Divergence(pydantic.BaseModel):
    """How a model's predictions differ from a base model's."""

    base_perplexity: float
    kl_divergence: float
    """The mean, in nats."""
    same_top_token: float
    """The share of places at which both have the same likeliest token."""


class Perplexity(pydantic.BaseModel):
    """How well a model predicts a text."""

    perplexity: float
    standard_error: float
    tokens: int
    """How many were predicted."""
    divergence: Divergence | None


def quantize(which: Source, output: StrPath, **options: Unpack[LoadOptions]) -> None:
    """Writes a model, quantized as `Runner` would load it, to a `.uqff` or `.gguf` file, whole or not at all."""
    (_written,) = items(_native.quantize(native_source(which, options), os.path.expanduser(output)))


def propose_topology(which: Source, max_bytes: int, **options: Unpack[LoadOptions]) -> str:
    """The TOML of a topology with as many bits as fit, if the weights may take `max_bytes`."""
    (text,) = items(_native.propose_topology(native_source(which, options), max(max_bytes, 0)))
    return text
