"""Every bad request gets a 4xx in OpenAI's shape that names the field."""

import json
import random

import pytest

from support import CHAT, COMPLETIONS, assert_error, user

KNOT = {"$defs": {"a": {"$ref": "#/$defs/a"}}, "$ref": "#/$defs/a"}
TOOL = {
    "type": "function",
    "function": {"name": "f", "parameters": {"type": "object", "properties": {"a": {"type": "string"}}}},
}


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"temperature": 2.5}, "temperature"),
        ({"temperature": "hot"}, "temperature"),
        ({"top_p": 1.5}, "top_p"),
        ({"top_k": -2}, "top_k"),
        ({"min_p": -1}, "min_p"),
        ({"frequency_penalty": 3}, "frequency_penalty"),
        ({"presence_penalty": -3}, "presence_penalty"),
        ({"repetition_penalty": 0}, "repetition_penalty"),
        ({"n": 0}, "n"),
        ({"n": 129}, "n"),
        ({"max_tokens": 0}, "max_tokens"),
        ({"max_tokens": -1}, "max_tokens"),
        ({"max_completion_tokens": 1.5}, "max_completion_tokens"),
        ({"seed": 2**70}, "seed"),
        ({"stop": [1]}, "stop"),
        ({"stop": ["a"] * 257}, "stop"),
        ({"logit_bias": {"49152": 1}}, "logit_bias"),
        ({"logit_bias": {"owl": 1}}, "logit_bias"),
        ({"logit_bias": {"1": 101}}, "logit_bias"),
        ({"logprobs": True, "top_logprobs": 21}, "top_logprobs"),
        ({"top_logprobs": 2}, "top_logprobs"),
        ({"messages": []}, "messages"),
        ({"messages": "hello"}, "messages"),
        ({"messages": [{"role": "wizard", "content": "a"}]}, "messages[0].role"),
        ({"messages": [{"content": "a"}]}, "messages[0].role"),
        ({"messages": [{"role": "user"}]}, "messages[0].content"),
        ({"messages": user(7)}, "messages[0].content"),
        ({"repeat_penalty": 1.1}, "repeat_penalty"),
        ({"min_tokens": 9}, "min_tokens"),
        ({"messages": user([{"type": "video_url"}])}, "messages[0].content[0].type"),
        ({"messages": user([{"type": "input_audio"}])}, "messages[0].content[0].input_audio"),
        ({"messages": user([{"type": "image_url"}])}, "messages[0].content[0].image_url"),
        ({"messages": user("owl " * 9000)}, "messages"),
        ({"tools": [{"type": "custom"}]}, "tools[0].type"),
        ({"tools": [TOOL, TOOL]}, "tools"),
        ({"tools": [TOOL], "tool_choice": "always"}, "tool_choice"),
        ({"tools": [TOOL], "tool_choice": {"type": "function", "function": {"name": "g"}}}, "tool_choice"),
        ({"grammar": {"type": "regex", "value": "("}}, "grammar"),
        ({"grammar": {"type": "ebnf", "value": "a"}}, "grammar.type"),
        ({"grammar": {"type": "regex", "value": "a"}, "response_format": {"type": "json_object"}}, "grammar"),
        ({"response_format": {"type": "json_schema", "json_schema": {"schema": KNOT}}}, "response_format"),
        ({"reasoning_effort": "heroic"}, "reasoning_effort"),
        ({"functions": [{"name": "f"}]}, "functions"),
        ({"modalities": ["audio"]}, "modalities"),
    ],
)
def test_a_bad_chat_field(server, fields, param, stream):
    assert_error(server.chat(stream=stream, **fields), 400, param=param)


@pytest.mark.parametrize(
    ("path", "body", "param"),
    [
        (CHAT, {}, "messages"),
        (COMPLETIONS, {}, "prompt"),
        (COMPLETIONS, {"prompt": []}, "prompt"),
        (COMPLETIONS, {"prompt": [49152]}, "prompt"),
        (COMPLETIONS, {"prompt": [-1]}, "prompt"),
        (COMPLETIONS, {"prompt": ["a", "owl " * 9000], "stream": True}, "prompt"),
        (COMPLETIONS, {"prompt": ["a"] * 65, "n": 2}, "prompt"),
        (COMPLETIONS, {"prompt": "a", "logprobs": 21}, "logprobs"),
        (COMPLETIONS, {"prompt": "a", "n": 3, "best_of": 2}, "best_of"),
        (COMPLETIONS, {"prompt": "a", "suffix": "b"}, "suffix"),
        ("/tokenize", {"content": 1}, "content"),
        ("/tokenize", {"content": "a" * (9 << 20)}, "content"),
        ("/tokenize", {"content": "a", "parse_special": False}, "parse_special"),
        ("/tokenize", {"content": "a", "add_special_tokens": True}, "add_special_tokens"),
        ("/detokenize", {"tokens": [49152]}, "tokens"),
        ("/v1/models/load", {"model_id": "a", "isq": "Q9"}, "isq"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_bad_field_elsewhere(server, path, body, param):
    assert_error(server.send(path, body), 400, param=param)


@pytest.mark.parametrize(
    ("body", "words"),
    [
        (b"", "JSON object"),
        (b"[]", "JSON object"),
        (b'{"messages": [', "not valid JSON"),
        (b'{"messages": []} x', "not valid JSON"),
        (b'{"messages": "\xff"}', "not UTF-8"),
        (b'{"temperature": 1e999}', "temperature"),
        (b'{"x": ' + b"[" * 1_000_000, "nested more than 64"),
        (b'{"x": [' + b"0," * 600_000, "values"),
        (b'{"x": [' + b"{}," * 200_000, "objects and arrays"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_bad_body(server, body, words):
    assert_error(server.send(CHAT, body), 400, words)


def test_a_body_with_a_byte_order_mark_is_fine(server):
    assert server.send("/tokenize", b'\xef\xbb\xbf{"content": "a"}').status == 200


def test_half_of_a_surrogate_pair_is_a_replacement_character(server):
    assert "a\ufffd<" in server.send("/apply-template", {"messages": user("a\ud83d")}).json["prompt"]


def test_an_oversized_body_is_refused_before_it_is_sent(server):
    assert_error(server.send(CHAT, b"", {"Content-Length": str((64 << 20) + 1)}), 413, "64 MiB")


def test_an_oversized_body_that_is_sent_anyway_gets_its_answer(server):
    assert_error(server.send(CHAT, bytes(70 << 20)), 413, "64 MiB")


def test_unknown_routes_and_methods(server):
    assert_error(server.send("/v2/chat"), 404, "/docs")
    assert_error(server.send(CHAT), 405)


def test_mangled_requests_never_give_a_500(server):
    call = {"id": "a", "function": {"name": "f", "arguments": "{}"}}
    original = {
        "messages": [
            *user([{"type": "text", "text": "a"}]),
            {"role": "assistant", "tool_calls": [call]},
            {"role": "tool", "content": "b"},
        ],
        "tools": [TOOL],
        "tool_choice": "required",
        "response_format": {
            "type": "json_schema",
            "json_schema": {"schema": {"type": "array", "items": {"enum": [1]}, "minItems": 1}},
        },
        "chat_template_kwargs": {"a": 1},
        "stop": ["x"],
        "logit_bias": {"1": 1},
    }
    junk = [None, True, -1, 2**63, 1e300, "", "\0", "tool", "<|im_end|>", [], [[]], {}, {"$ref": "#"}, {"type": []}]
    rng, statuses = random.Random(0), set()
    for _ in range(300):
        body = holder = json.loads(json.dumps(original))
        key = rng.choice(list(body))
        while isinstance(holder[key], dict | list) and rng.random() < 0.85:
            holder = holder[key]
            key = rng.choice(list(holder) if isinstance(holder, dict) else range(len(holder)))
        holder[key] = rng.choice(junk)
        response = server.send(CHAT, body | {"max_tokens": 1})
        assert response.status in (200, 400), (body, response.text)
        statuses.add(response.status)
    assert statuses == {200, 400}
