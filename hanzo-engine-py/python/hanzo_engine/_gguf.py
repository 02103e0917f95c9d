"""Looking into GGUF files without loading them."""

import json
import os
from typing import Any, TypedDict

from . import _native


class GGUFMetadata(TypedDict):
    """A description of a GGUF file. A size is None if the file does not state it."""

    format: str
    architecture: str
    supported: bool
    """Whether this engine has that architecture."""
    kind: str | None
    """If it is supported: text, vision, embedding or classification."""
    context_length: int | None
    num_layers: int | None
    hidden_size: int | None
    vocab_size: int | None
    has_chat_template: bool
    tool_call_format: str | None
    """Where the format of tool calls comes from and an example of it, or else why it cannot be derived."""
    reasoning_format: str | None
    """An example of how the chat template spells reasoning, if it does."""
    quantization_type: str | None
    """Such as Q4_K_M."""
    parameters: dict[str, int]
    """How many are stored in each type."""
    weight_bytes: int
    metadata: dict[str, Any]
    """Every key of the file's header, the vocabulary included."""


class GGUFReader:
    """Reads the header of a GGUF file, or of all the shards of one."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = os.path.expanduser(path)

    def read_metadata(self) -> GGUFMetadata:
        """Describes the file, even if its architecture or its types are not supported."""
        metadata: GGUFMetadata = json.loads(_native.describe_gguf(self.path))
        return metadata

    def __repr__(self) -> str:
        return f"GGUFReader({self.path!r})"


def is_gguf_file(path: str | os.PathLike[str]) -> bool:
    """Whether this is a readable file that starts as GGUF files do, whatever its name."""
    path = os.path.expanduser(path)
    if not os.path.isfile(path) or not os.access(path, os.R_OK):
        return False
    with open(path, "rb") as file:
        return file.read(4) == b"GGUF"
