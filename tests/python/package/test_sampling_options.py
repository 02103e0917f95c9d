"""Python's typed sampling options are those of Rust's `SamplingParams`, as the OpenAPI file shows them."""

import dataclasses

from hanzo_engine import ChatCompletionRequest, CompletionRequest, SamplingOptions

GENERATION_REQUESTS = ["ChatRequest", "TextRequest", "ResponsesRequest", "MessagesRequest"]


def rust_options(server):
    """The fields that all four routes have, less those that each declares for itself."""
    schemas = server.send("/openapi.json").json["components"]["schemas"]
    shared = set.intersection(*(set(schemas[name]["properties"]) for name in GENERATION_REQUESTS))
    return shared - {"model", "response_format", "stream"}


def test_the_keywords_are_the_options_of_rust(server):
    assert set(SamplingOptions.__annotations__) == rust_options(server)


def test_the_request_classes_have_the_options_of_rust(server):
    for request in [ChatCompletionRequest, CompletionRequest]:
        fields = {field.name for field in dataclasses.fields(request)}
        # mistral.rs's requests call `stop` `stop_seqs`, and have no `ignore_eos`.
        assert rust_options(server) - fields == {"stop", "ignore_eos"}
