"""The requests and results of pooling models, which embed, rerank and classify."""

import base64
import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import TYPE_CHECKING, Any, TypeAlias, TypedDict

from ._options import Job, check_keywords
from ._responses import Record

if TYPE_CHECKING:
    import numpy
    from numpy.typing import NDArray

Vectors: TypeAlias = "NDArray[numpy.float32]"
Embeddable = str | Iterable[str] | Iterable[int] | Iterable[Sequence[int]]
Classifiable = Iterable[str] | Iterable[tuple[str, str]]


class EmbeddingOptions(TypedDict, total=False):
    """The keywords of `embed`."""

    prompt_name: str | None
    """Puts one of the model's prompts before each text. "query" and "document" work with every model."""
    dimensions: int | None
    """Keeps only this many values of each vector, and scales those to a length of one."""
    normalize: bool | None
    """Scales vectors to a length of one. By default the model's files decide."""
    truncate_sequence: bool | None
    """Cuts the end off an input that is too long, instead of raising."""


@dataclass
class EmbeddingRequest:
    """Texts or token ids, for `send_embedding_request`."""

    input: Embeddable
    _: KW_ONLY
    truncate_sequence: bool = False


class Ranking(Record, frozen=True):
    """How well one document answers a query."""

    index: int
    score: float
    """Higher is better. It is from 0 to 1, unless the model's config asks for raw scores."""
    document: str


class Classification(Record, frozen=True):
    """What a classifier makes of one input."""

    label: str
    """The likeliest label."""
    scores: dict[str, float]
    """Every label's score, the likeliest first."""

    @property
    def score(self) -> float:
        """The score of `label`."""
        return self.scores[self.label]


def embedding_job(inputs: Embeddable, options: Mapping[str, Any], model_dimensions: int | None) -> Job:
    check_keywords(options, EmbeddingOptions)
    listed: Any = inputs if isinstance(inputs, str) else list(inputs)
    is_single = isinstance(listed, str) or (len(listed) > 0 and not isinstance(listed[0], Iterable))

    def parse(response: str) -> Vectors:
        import numpy  # Slow to import, and only this needs it.

        data = bytearray().join(base64.b64decode(item["embedding"]) for item in json.loads(response)["data"])
        vectors = numpy.frombuffer(data, dtype="<f4")
        if is_single:
            return vectors
        return vectors.reshape(len(listed), options.get("dimensions") or model_dimensions or 0)

    return Job("embed", {**options, "input": listed, "encoding_format": "base64", "model_token_ids": True}, parse)


def rerank_job(
    query: str, documents: Iterable[str], top_n: int | None, truncate_sequence: bool, max_tokens_per_doc: int | None
) -> Job:
    if isinstance(documents, str):
        raise TypeError("`documents` is a list of texts, not one string")
    fields = {
        "query": query,
        "documents": list(documents),
        "top_n": top_n,
        "truncate_sequence": truncate_sequence,
        "max_tokens_per_doc": max_tokens_per_doc,
        "return_documents": True,
    }

    def parse(response: str) -> list[Ranking]:
        return [
            Ranking(index=item["index"], score=item["relevance_score"], document=item["document"]["text"])
            for item in json.loads(response)["results"]
        ]

    return Job("rerank", fields, parse)


def classification_job(inputs: str | Classifiable, truncate_sequence: bool) -> Job:
    def parse(response: str) -> Classification | list[Classification]:
        results = [
            Classification(label=item["label"], scores={entry["label"]: entry["score"] for entry in item["scores"]})
            for item in json.loads(response)["data"]
        ]
        return results[0] if isinstance(inputs, str) else results

    listed = inputs if isinstance(inputs, str) else list(inputs)
    return Job("classify", {"input": listed, "truncate_sequence": truncate_sequence}, parse)
