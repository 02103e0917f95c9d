"""Embedders, rerankers and vision models from Python."""

import asyncio
import io
import subprocess
import sys

import numpy as np
import pytest
from PIL import Image

from hanzo_engine import (
    AsyncRunner,
    ContextLengthError,
    EmbeddingRequest,
    InvalidRequestError,
    ModelLoadError,
    Runner,
    Which,
)
from support import EMBEDDER, MINILM, RERANKER, TESTS, VISION_MODEL, png

TEXTS = [case["text"] for case in MINILM["embeddings"]]


@pytest.fixture(scope="module")
def embedder():
    with Runner(Which.Embedding(EMBEDDER, dtype="f32")) as runner:
        yield runner


@pytest.fixture(scope="module")
def viewer():
    with Runner(Which.VisionPlain(VISION_MODEL, max_edge=512), in_situ_quant=8) as runner:
        yield runner


def test_embeddings_are_arrays_shaped_like_their_input(embedder):
    vectors = embedder.embed(iter(TEXTS), truncate_sequence=True)
    assert (vectors.shape, vectors.dtype, vectors.flags.writeable) == ((5, 384), np.float32, True)
    assert np.allclose(vectors, [case["values"] for case in MINILM["embeddings"]], atol=2e-5)
    ids = embedder.tokenize(TEXTS[0], True)
    for one in [TEXTS[0], ids, np.array(ids)]:
        assert np.array_equal(embedder.embed(one), vectors[0])
    assert np.array_equal(embedder.embed(np.array(TEXTS[:2])), vectors[:2])
    assert (embedder.embed([]).shape, embedder.embed([ids], dimensions=24).shape) == ((0, 384), (1, 24))
    assert embedder.send_embedding_request(EmbeddingRequest(TEXTS[0])) == vectors[:1].tolist()


def test_mistakes_are_named(embedder, runner):
    with pytest.raises(ContextLengthError, match="input 4 has"):
        embedder.embed(TEXTS)
    with pytest.raises(TypeError, match="did you mean `dimensions`"):
        embedder.embed("a", dimension=3)
    with pytest.raises(InvalidRequestError, match="cannot generate text"):
        embedder.chat("Hello")
    with pytest.raises(InvalidRequestError, match="reads only text"):
        runner.chat("Hello", images=png("red"))
    with pytest.raises(ModelLoadError, match=r"Which\.Embedding"):
        Runner(Which.Plain(EMBEDDER))


def test_a_reranker_cuts_long_documents():
    with Runner(RERANKER) as reranker:
        long = "tide " * 600
        assert len(reranker.rerank("sea", [long])) == 1
        with pytest.raises(ContextLengthError):
            reranker.rerank("sea", [long], truncate_sequence=False)
        cut, short = reranker.rerank("sea", [long, "tide tide"], max_tokens_per_doc=2)
        assert cut.score == short.score


def test_a_reranker_ranks_and_classifies_under_asyncio():
    async def work():
        async with AsyncRunner(RERANKER, dtype="f32") as reranker:
            ranking = reranker.rerank(MINILM["query"], MINILM["documents"], truncate_sequence=True)
            return await asyncio.gather(ranking, reranker.classify([(MINILM["query"], "A")]), reranker.kind())

    ranked, (classified,), kind = asyncio.run(work())
    assert [each.score for each in ranked] == pytest.approx(sorted(MINILM["scores"], reverse=True), abs=1e-4)
    assert all(each.document == MINILM["documents"][each.index] for each in ranked)
    assert (classified.score, kind) == (pytest.approx(MINILM["scores"][3], abs=1e-4), "classification")


def test_every_form_of_an_image_is_the_same_image(viewer, tmp_path):
    upright = Image.new("RGB", (60, 36), "red")
    upright.paste("blue", (0, 0, 20, 36))
    upright.save(path := tmp_path / "flag.png")
    file, exif = io.BytesIO(), Image.Exif()
    exif[0x0112] = 6
    upright.transpose(Image.Transpose.ROTATE_90).save(file, "PNG", exif=exif)
    question, options = "Name the colours.", {"temperature": 0, "max_tokens": 12}

    first, tiles = viewer.chat(question, images=[path], **options), viewer.stats().encoded_tiles
    assert "red" in first.lower()
    for image in [str(path), path.read_bytes(), upright, upright.convert("CMYK"), Image.open(file)]:
        assert viewer.chat(question, images=image, **options) == first
    for parts in [[upright, question], [{"type": "image", "image": path}, {"type": "text", "text": question}]]:
        assert viewer.chat([{"role": "user", "content": parts}], **options) == first
    assert viewer.stats().encoded_tiles == tiles
    with pytest.raises(InvalidRequestError, match="not int"):
        viewer.chat(question, images=[3])


def test_the_search_example_answers_from_the_right_note():
    ran = subprocess.run([sys.executable, TESTS.parent / "examples/search.py"], capture_output=True, text=True)
    note, answer = ran.stdout.split("\n", 1)
    assert "11:15" in note and "11:15" in answer, ran
