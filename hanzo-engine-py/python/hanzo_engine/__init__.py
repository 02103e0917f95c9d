"""Runs open language models inside your own process.

>>> from hanzo_engine import Runner
>>> runner = Runner("HuggingFaceTB/SmolLM2-360M-Instruct")
>>> print(runner.chat("Why is the sea salty?"))
"""

from ._async_runner import AsyncRunner
from ._audio import Audio
from ._gguf import GGUFMetadata, GGUFReader, is_gguf_file
from ._jobs import (
    GeneratedImage,
    ImageOptions,
    Segment,
    Speech,
    SpeechOptions,
    Transcription,
    TranscriptionOptions,
    Word,
)
from ._loading import LoadOptions, ModelDType, Which
from ._native import VERSION as __version__
from ._options import ChatOptions, Conversation
from ._pooling import Classification, EmbeddingOptions, EmbeddingRequest, Ranking
from ._reply import Reply, Score, ToolCall
from ._requests import ChatCompletionRequest, CompletionRequest, ToolChoice
from ._responses import (
    ChatCompletionChunkResponse,
    ChatCompletionResponse,
    Citation,
    CompletionResponse,
    Stats,
    ToolRun,
    Usage,
)
from ._runner import Runner
from ._sampling import SamplingOptions
from ._tools import Toolbox
from ._weights import Divergence, Perplexity, propose_topology, quantize
from .errors import (
    ClosedError,
    ContextLengthError,
    DownloadError,
    EngineError,
    InvalidRequestError,
    ModelLoadError,
    ModelNotFoundError,
    OutOfMemoryError,
    OutputError,
)

__all__ = [
    "AsyncRunner",
    "Audio",
    "ChatCompletionChunkResponse",
    "ChatCompletionRequest",
    "ChatCompletionResponse",
    "ChatOptions",
    "Citation",
    "Classification",
    "ClosedError",
    "CompletionRequest",
    "CompletionResponse",
    "ContextLengthError",
    "Conversation",
    "Divergence",
    "DownloadError",
    "EmbeddingOptions",
    "EmbeddingRequest",
    "EngineError",
    "GGUFMetadata",
    "GGUFReader",
    "GeneratedImage",
    "ImageOptions",
    "InvalidRequestError",
    "LoadOptions",
    "ModelDType",
    "ModelLoadError",
    "ModelNotFoundError",
    "OutOfMemoryError",
    "OutputError",
    "Perplexity",
    "Ranking",
    "Reply",
    "Runner",
    "SamplingOptions",
    "Score",
    "Segment",
    "Speech",
    "SpeechOptions",
    "Stats",
    "ToolCall",
    "ToolChoice",
    "ToolRun",
    "Toolbox",
    "Transcription",
    "TranscriptionOptions",
    "Usage",
    "Which",
    "Word",
    "__version__",
    "is_gguf_file",
    "propose_topology",
    "quantize",
]
