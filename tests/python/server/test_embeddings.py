"""Embedding, reranking and classifying, from a server that has a chat model too, and from the command."""

import base64
import json

import numpy as np
import openai
import pytest

from support import EMBEDDER, MINILM, MODEL, RERANKER, Server, assert_error, assert_fits_specification, run

EMBEDDINGS = "/v1/embeddings"
HARBOUR = MINILM["embeddings"][0]


@pytest.fixture(scope="module")
def server():
    with Server("serve", "-m", EMBEDDER, "--port=0", "--dtype=f32") as server:
        for model in [MODEL, RERANKER]:
            assert server.send("/v1/models/load", {"model_id": model}).status == 200
        yield server


def test_the_sdk_gets_vectors_from_the_default_model(client):
    response = client.embeddings.create(model="default", input=[HARBOUR["text"], "Document to embed"])
    assert [(item.index, len(item.embedding)) for item in response.data] == [(0, 384), (1, 384)]
    assert np.dot(response.data[0].embedding, HARBOUR["values"]) > 0.9999
    assert (response.model, response.usage.prompt_tokens) == (EMBEDDER, 10)


def test_default_is_the_first_model_that_suits_the_route(server):
    kinds = [model["kind"] for model in server.send("/v1/models").json["data"]]
    assert kinds == ["embedding", "text", "classification"]
    assert server.chat().json["model"] == MODEL
    assert_error(server.chat(model=EMBEDDER), 400, "cannot generate text", "model")
    assert_error(server.send(EMBEDDINGS, {"model": MODEL, "input": "a"}), 400, "cannot embed", "model")


def test_base64_holds_the_same_floats(server):
    def embedding(**fields):
        return server.send(EMBEDDINGS, {"input": "a", "dimensions": 96} | fields).json["data"][0]["embedding"]

    data = base64.b64decode(embedding(encoding_format="base64"))
    assert len(data) == 384
    assert np.array_equal(np.frombuffer(data, "<f4"), np.array(embedding(), np.float32))
    assert np.linalg.norm(embedding()) == pytest.approx(1, abs=1e-5)


def test_input_can_be_text_or_ids_alone_or_in_a_list(server, client):
    ids = server.send("/tokenize", {"content": "quiet harbour", "add_special": True}).json["tokens"]
    forms = ["quiet harbour", ["quiet harbour"], ids, [ids]]
    first, *others = (server.send(EMBEDDINGS, {"input": form, "model_token_ids": True}).json["data"] for form in forms)
    assert all(other == first for other in others)
    with pytest.raises(openai.BadRequestError, match="check_embedding_ctx_length"):
        client.embeddings.create(model="default", input=[[15339, 1917]])


def test_a_long_input_is_refused_or_reported_as_cut(server):
    refusal = server.send(EMBEDDINGS, {"input": "a " * 255})
    assert_error(refusal, 400, "257 tokens", "input")
    assert refusal.json["error"]["code"] == "context_length_exceeded"
    usage = server.send(EMBEDDINGS, {"input": "a " * 255, "truncate_sequence": True}).json["usage"]
    assert (usage["prompt_tokens"], usage["truncated_inputs"]) == (256, 1)


@pytest.mark.parametrize(
    ("path", "body", "param"),
    [
        (EMBEDDINGS, {}, "input"),
        (EMBEDDINGS, {"input": []}, "input"),
        (EMBEDDINGS, {"input": ["a", 1]}, "input"),
        (EMBEDDINGS, {"input": [-1]}, "input"),
        (EMBEDDINGS, {"input": ["a"] * 4097}, "input"),
        (EMBEDDINGS, {"input": "a", "dimensions": 385}, "dimensions"),
        (EMBEDDINGS, {"input": "a", "encoding_format": "hex"}, "encoding_format"),
        (EMBEDDINGS, {"input": "a", "prompt_name": "walrus"}, "prompt_name"),
        ("/v1/rerank", {"documents": ["a"]}, "query"),
        ("/v1/rerank", {"query": "a", "documents": ["a " * 600], "truncate_sequence": False}, "documents"),
        ("/v1/rerank", {"query": "a", "documents": ["a"], "top_n": 0}, "top_n"),
        ("/v1/classify", {"input": [["a", "b", "c"]]}, "input"),
    ],
)
def test_a_bad_field_is_named(server, path, body, param):
    assert_error(server.send(path, body), 400, param=param)


def test_documents_are_ranked_and_pairs_classified_with_the_references_scores(server):
    query, (moon, soap), scores = MINILM["query"], MINILM["documents"][:2], MINILM["scores"]
    body = {"query": query, "documents": [soap, {"text": moon}, "quiet harbour"], "top_n": 2, "return_documents": True}
    results = server.send("/v1/rerank", body).json["results"]
    expected = sorted([(scores[1], 0, soap), (scores[0], 1, moon)], reverse=True)
    for result, (score, index, text) in zip(results, expected, strict=True):
        assert result == {"index": index, "relevance_score": pytest.approx(score, abs=0.02), "document": {"text": text}}
    (item,) = server.send("/v1/classify", {"input": [[query, moon]]}).json["data"]
    assert item["scores"] == [{"label": item["label"], "score": pytest.approx(scores[0], abs=0.02)}]


def test_the_commands_print_a_line_for_each_text():
    def lines(*arguments, stdin=""):
        return [json.loads(line) for line in run(*arguments, stdin=stdin).stdout.splitlines()]

    first, _ = lines("embed", EMBEDDER, stdin="\ufeffquiet harbour\r\nanother\r\n")
    assert np.dot(first, HARBOUR["values"]) > 0.9999
    (best,) = lines(
        "rerank", RERANKER, "--query", MINILM["query"], "--top-n=1", "-tquiet harbour", "-t", MINILM["documents"][0]
    )
    assert (best["index"], best["score"]) == (1, pytest.approx(MINILM["scores"][0], abs=0.02))
    assert lines("classify", RERANKER, "-t", "a")[0][0]["label"] == "LABEL_0"
    assert "cannot chat; use `embed`" in run("run", EMBEDDER).stderr


def test_responses_fit_the_generated_specification(server):
    specification = server.send("/openapi.json").json
    for path, operations in specification["paths"].items():
        # The examples of the routes that load things name ones that are not here, and test_media.py has the media.
        if "post" in operations and not any(part in path for part in ["/models/", "_adapter", "/audio/", "/images/"]):
            example = operations["post"]["requestBody"]["content"]["application/json"]["example"]
            assert_fits_specification(server, path, server.send(path, example).json)
