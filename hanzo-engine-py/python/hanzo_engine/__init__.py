"""Runs open language models inside your own process.

>>> from hanzo_engine import Runner
>>> runner = Runner("HuggingFaceTB/SmolLM2-1.7B-Instruct")
>>> print(runner.chat("Why is the sea salty?"))
"""

from ._async_runner import AsyncRunner
from ._audio import Audio
from ._cuda import use_pip_toolkit as _use_pip_toolkit
from ._gguf import GGUFMetadata, GGUFReader, is_gguf_file
from ._history import messages_from_json, messages_to_json
from ._jobs import (
    GeneratedImage,
    ImageOptions,
    Segment,
    SegmentDecoding,
    Speech,
    SpeechOptions,
    Transcription,
    TranscriptionOptions,
    Word,
)
from ._loading import LoadOptions, ModelDType, Which, download
from ._logits import LogitsProcessor
from ._native import HAS_CUDA as _HAS_CUDA
from ._native import VERSION as __version__
from ._options import ChatOptions, CompletionOptions, Conversation, LabelOptions
from ._pooling import Classification, EmbeddingOptions, EmbeddingRequest, Ranking
from ._reply import LabelScore, LabelScores, Reply, Score, ToolCall
from ._requests import ChatCompletionRequest, CompletionRequest, ToolChoice
from ._responses import (
    ChatCompletionChunkResponse,
    ChatCompletionResponse,
    Citation,
    CompletionResponse,
    Stats,
    TokenLogprob,
    ToolRun,
    Usage,
)
from ._runner import Runner
from ._sampling import SamplingOptions
from ._stream import Piece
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

if _HAS_CUDA:
    _use_pip_toolkit()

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
    "CompletionOptions",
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
    "LabelOptions",
    "LabelScore",
    "LabelScores",
    "LoadOptions",
    "LogitsProcessor",
    "ModelDType",
    "ModelLoadError",
    "ModelNotFoundError",
    "OutOfMemoryError",
    "OutputError",
    "Perplexity",
    "Piece",
    "Ranking",
    "Reply",
    "Runner",
    "SamplingOptions",
    "Score",
    "Segment",
    "SegmentDecoding",
    "Speech",
    "SpeechOptions",
    "Stats",
    "TokenLogprob",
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
    "download",
    "is_gguf_file",
    "messages_from_json",
    "messages_to_json",
    "propose_topology",
    "quantize",
]
