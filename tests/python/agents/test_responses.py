"""`/v1/responses`, through OpenAI's SDK."""

import json
from typing import Literal

import openai
import pydantic
import pytest
from openai.types.responses import Response, ResponseStreamEvent

from support import assert_error, data_uri, png, tool_call, user

ROUTE = "/v1/responses"
QUESTION = {"model": "default", "input": "What is the capital of France?", "temperature": 0, "max_output_tokens": 40}
BELL = {"type": "function", "name": "ring", "parameters": {"type": "object", "properties": {"times": {"enum": [3]}}}}
EVENT = pydantic.TypeAdapter(ResponseStreamEvent)


def respond(server, streamed, **request):
    """The response, which must fit the SDK's types, as must each event."""
    request = QUESTION | request
    if not streamed:
        return Response.model_validate_json(server.client.responses.with_raw_response.create(**request).text)
    with server.client.responses.stream(**request) as stream:
        events = [EVENT.validate_python(event.to_dict(warnings=False)) for event in stream]
    assert [event.sequence_number for event in events] == list(range(len(events)))
    response = events[-1].response
    assert (events[0].type, events[-1].type) == ("response.created", f"response.{response.status}")
    assert (
        "".join(event.delta for event in events if event.type == "response.output_text.delta") == response.output_text
    )
    for stage in ["added", "done"]:
        items = [event.item for event in events if event.type == f"response.output_item.{stage}"]
        assert [item.id for item in items] == [item.id for item in response.output]
    return response


def as_chat(server, messages, **fields):
    response = server.chat(messages=messages, max_tokens=40, **fields).json
    return response["choices"][0]["message"]["content"], response["usage"]["prompt_tokens"]


def outcome(response):
    return response.output_text, response.usage.input_tokens


streamed_or_not = pytest.mark.parametrize("streamed", [False, True])


@streamed_or_not
def test_it_says_what_a_chat_says(server, streamed):
    response = respond(server, streamed, instructions="Be brief.", metadata={"a": "b"})
    assert outcome(response) == as_chat(server, [{"role": "system", "content": "Be brief."}, *user(QUESTION["input"])])
    assert "Paris" in response.output_text and (response.status, response.metadata) == ("completed", {"a": "b"})
    cut = respond(server, streamed, max_output_tokens=2)
    assert (cut.status, cut.incomplete_details.reason, cut.usage.output_tokens) == (
        "incomplete",
        "max_output_tokens",
        2,
    )
    assert cut.output[0].status == "incomplete"


@streamed_or_not
def test_a_tool_round_trip(server, streamed):
    first = respond(server, streamed, tools=[BELL], extra_body=server.scripted("Now." + tool_call("ring", times=3)))
    text, call = first.output
    assert (text.content[0].text, call.name, json.loads(call.arguments)) == ("Now.", "ring", {"times": 3})
    result = {"type": "function_call_output", "call_id": call.call_id, "output": "It rang."}

    made = {"id": call.call_id, "function": {"name": "ring", "arguments": call.arguments}}
    turns = [{"role": "assistant", "content": "Now.", "tool_calls": [made]}]
    turns += [{"role": "tool", "tool_call_id": call.call_id, "content": "It rang."}]
    expected = as_chat(server, user(QUESTION["input"]) + turns)
    for request in [
        {"previous_response_id": first.id, "input": [result]},
        {"input": [*user(QUESTION["input"]), text.to_dict(), call.to_dict(), result]},
        {
            "input": [
                *user(QUESTION["input"]),
                *({"type": "item_reference", "id": item.id} for item in first.output),
                result,
            ]
        },
    ]:
        assert outcome(respond(server, streamed, **request)) == expected
    forced = respond(server, streamed, tools=[BELL], tool_choice={"type": "function", "name": "ring"})
    assert [item.name for item in forced.output] == ["ring"]


@streamed_or_not
def test_the_tool_types_that_codex_sends(server, streamed):
    rooms = {"type": "function", "name": "list_rooms", "description": "Lists them", "parameters": {"type": "object"}}
    tools = [
        BELL,
        {"type": "custom", "name": "patch"},
        {"type": "namespace", "name": "hotel", "description": "A hotel", "tools": [rooms, BELL]},
        {"type": "web_search"},
    ]

    def forced(kind, name):
        choice = {"tool_choice": {"type": kind, "name": name}, "parallel_tool_calls": False}
        return respond(server, streamed, tools=tools, max_output_tokens=200, **choice)

    responses = [forced("function", "list_rooms"), forced("custom", "patch"), forced("function", "hotel.ring")]
    (listing,), (patch,), (ring,) = (response.output for response in responses)
    assert [(call.namespace, call.name) for call in [listing, ring]] == [("hotel", "list_rooms"), ("hotel", "ring")]
    assert (patch.type, patch.status) == ("custom_tool_call", "completed") and not patch.input.startswith('{"input"')
    for response in responses:
        results = [
            {"type": f"{call.type}_output", "call_id": call.call_id, "output": "Done."} for call in response.output
        ]
        assert respond(server, streamed, tools=tools, previous_response_id=response.id, input=results).output


def test_a_stream_whose_prompt_is_too_long_fails_as_codex_expects(client):
    *_, last = client.responses.create(**QUESTION | {"input": "owl " * 9000}, stream=True)
    assert (last.type, last.response.error.code) == ("response.failed", "context_length_exceeded")


def test_stored_responses(server, client):
    first = client.responses.create(**QUESTION, instructions="Be brief.")
    assert client.responses.retrieve(first.id) == first
    second = client.responses.create(**QUESTION | {"input": "And Italy?"}, previous_response_id=first.id)
    client.responses.delete(first.id)
    third = client.responses.create(**QUESTION | {"input": "Why?"}, previous_response_id=second.id, store=False)
    texts = [QUESTION["input"], first.output_text, "And Italy?", second.output_text, "Why?"]
    turns = [{"role": ["user", "assistant"][index % 2], "content": text} for index, text in enumerate(texts)]
    assert outcome(third) == as_chat(server, turns)
    for gone in [first, third]:
        with pytest.raises(openai.NotFoundError):
            client.responses.retrieve(gone.id)
        with pytest.raises(openai.BadRequestError) as refusal:
            client.responses.create(**QUESTION, previous_response_id=gone.id)
        assert refusal.value.code == "previous_response_not_found"


class Animal(pydantic.BaseModel):
    legs: Literal[2, 4, 6, 8]


def test_a_schema_binds_after_the_reasoning(strict_server):
    assert strict_server.client.responses.parse(**QUESTION, text_format=Animal).output_parsed.legs
    # The closing tag is three tokens. They are in the question, so one penalty leaves only their biases, and the other
    # makes the model say each once, in order.
    question = "How many legs has a cat? Hmm</think>"
    tag = strict_server.send("/tokenize", {"content": " Hmm</think>"}).json["tokens"]
    steering = {"logit_bias": {token: 100 - at / 2 for at, token in enumerate(tag)}}
    steering |= {"repetition_penalty": 1000, "presence_penalty": 2}
    schema = Animal.model_json_schema() | {"additionalProperties": False}
    named = {"name": "animal", "schema": schema}
    for streamed in [False, True]:
        request = {"reasoning": {"effort": "low"}, "text": {"format": {"type": "json_schema"} | named}}
        response = respond(strict_server, streamed, input=question, **request, extra_body=steering)
        assert (response.output[0].type, response.output[0].content[0].text) == ("reasoning", "Hmm")
        assert (
            Animal.model_validate_json(response.output_text) and response.usage.output_tokens_details.reasoning_tokens
        )
    request = {"reasoning_effort": "low", "response_format": {"type": "json_schema", "json_schema": named}}
    message = strict_server.chat(question, max_tokens=40, **request, **steering).json["choices"][0]["message"]
    assert (message["reasoning_content"], message["content"]) == ("Hmm", response.output_text)


def test_instructions_anywhere_reach_a_strict_template(strict_server):
    roles = ["system", "developer", "user", "system", "user"]
    turns = [{"role": role, "content": f"Text {index}."} for index, role in enumerate(roles)]
    prompt = strict_server.send("/apply-template", {"messages": turns}).json["prompt"]
    assert all(turn["content"] in prompt for turn in turns)
    assert outcome(respond(strict_server, False, input=turns)) == as_chat(strict_server, turns)


def test_an_image(vision_server):
    image = {"type": "input_image", "image_url": data_uri(png("red")), "detail": "auto"}
    content = [image, {"type": "input_text", "text": "What colour is this?"}]
    assert "red" in respond(vision_server, False, input=user(content), max_output_tokens=8).output_text.lower()


def test_a_long_conversation_computes_only_its_new_tokens(server):
    first = respond(server, False, input="The tide turns at noon. " * 1000 + "When?", max_output_tokens=8)
    before = server.metric("computed_tokens_total")
    usage = respond(server, False, previous_response_id=first.id, input="Why?", max_output_tokens=1).usage
    new = usage.input_tokens - first.usage.total_tokens
    assert first.usage.input_tokens > 6000 and new < 20
    # The prefix cache is shared in blocks of 16 tokens.
    assert (
        server.metric("computed_tokens_total") - before
        == usage.input_tokens - usage.input_tokens_details.cached_tokens
        <= new + 16
    )


@pytest.mark.parametrize(
    ("fields", "param", "words"),
    [
        ({"input": None}, "input", "required"),
        ({"input": 5}, "input", "string or a list"),
        ({"input": [{"role": "king", "content": "a"}]}, "input[0].role", "unknown variant"),
        ({"input": [{"type": "function_call_output", "output": "a"}]}, "input[0].call_id", "required"),
        ({"input": [{"type": "computer_call"}]}, "input[0].type", "not supported"),
        ({"input": [{"type": "item_reference", "id": "msg_a_0"}]}, "input[0].id", "no stored response"),
        ({"input": user([{"type": "input_file"}])}, "input[0].content[0].type", "input_file"),
        (
            {"input": user([{"type": "input_image", "image_url": "a.png"}])},
            "input[0].content[0].image_url",
            "media-dir",
        ),
        ({"input": "owl " * 9000, "stream": False}, "input", "prompt is too long"),
        ({"tools": [{"type": "file_search"}]}, "tools[0]", "hosted tool"),
        ({"tools": [{"type": "function"}]}, "tools[0].name", "required"),
        ({"tools": [{"type": "mcp", "server_label": "a", "command": "true"}]}, "tools[0]", "cannot name an MCP server"),
        ({"tool_choice": "any"}, "tool_choice", "auto"),
        ({"text": {"format": {"type": "json_schema"}}}, "text.format.schema", "required"),
        ({"text": {"format": {"type": "json_schema", "schema": {"type": "cat"}}}}, "text.format", "cat"),
        ({"reasoning": {"effort": "huge"}}, "reasoning.effort", "unknown variant"),
        ({"max_output_tokens": 0}, "max_output_tokens", "at least 1"),
        ({"background": True}, "background", "stream"),
        ({"top_logprobs": 2}, "top_logprobs", "chat/completions"),
    ],
)
def test_a_bad_request_names_its_field(server, fields, param, words):
    assert_error(server.send(ROUTE, QUESTION | {"stream": True} | fields), 400, words, param)
