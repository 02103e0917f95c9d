"""`/v1/messages`, through Anthropic's SDK."""

import base64

import anthropic
import pytest
from anthropic.types import Message

from support import png, tool_call, user

ROUTE = "/v1/messages"
QUESTION = {"model": "default", "messages": user("What is the capital of France?"), "max_tokens": 40}
BELL = {"name": "ring", "input_schema": {"type": "object", "properties": {"times": {"enum": [3]}}}}


def ask(server, streamed, extra_body=None, **request):
    """The message, which must fit the SDK's type."""
    request = QUESTION | request | {"extra_body": {"temperature": 0} | (extra_body or {})}
    if not streamed:
        return Message.model_validate(server.anthropic.messages.create(**request).to_dict())
    with server.anthropic.messages.stream(**request) as stream:
        kinds = [event.type for event in stream]
        message = stream.get_final_message()
    assert (kinds[0], *kinds[-2:]) == ("message_start", "message_delta", "message_stop")
    assert kinds.count("content_block_start") == kinds.count("content_block_stop") == len(message.content)
    return Message.model_validate(message.to_dict())


def text(words, **fields):
    return {"type": "text", "text": words} | fields


def outcome(message):
    return message.content[0].text, message.usage.input_tokens + message.usage.cache_read_input_tokens


def as_chat(server, messages):
    response = server.chat(messages=messages, max_tokens=40).json
    return response["choices"][0]["message"]["content"], response["usage"]["prompt_tokens"]


streamed_or_not = pytest.mark.parametrize("streamed", [False, True])


@streamed_or_not
def test_it_says_what_a_chat_says_and_why_it_stopped(server, streamed):
    system = [text("Be brief.", cache_control={"type": "ephemeral"}), text("Be kind.")]
    message = ask(server, streamed, system=system)
    assert outcome(message) == as_chat(
        server, [{"role": "system", "content": "Be brief.\nBe kind."}, *QUESTION["messages"]]
    )
    assert (message.stop_reason, message.stop_sequence) == ("end_turn", None)
    count = server.anthropic.messages.count_tokens(model="default", messages=QUESTION["messages"], system=system)
    assert count.input_tokens == outcome(message)[1]
    assert ask(server, streamed, max_tokens=2).stop_reason == "max_tokens"
    stopped = ask(server, streamed, stop_sequences=["Rome", "Paris"], max_tokens=64_000)
    assert (stopped.stop_reason, stopped.stop_sequence) == ("stop_sequence", "Paris")
    assert stopped.content[0].text == "The capital of France is "


@streamed_or_not
def test_a_tool_round_trip(server, streamed):
    first = ask(server, streamed, server.scripted("Now." + tool_call("ring", times=3)), tools=[BELL])
    words, use = first.content
    assert (first.stop_reason, words.text, use.name, use.input) == ("tool_use", "Now.", "ring", {"times": 3})
    result = {"type": "tool_result", "tool_use_id": use.id, "content": [text("It rang.")]}
    turns = [
        {"role": "assistant", "content": [block.to_dict() for block in first.content]},
        *user([result, text("And?")]),
    ]

    made = {"id": use.id, "function": {"name": "ring", "arguments": '{"times":3}'}}
    chat = [{"role": "assistant", "content": "Now.", "tool_calls": [made]}]
    chat += [{"role": "tool", "tool_call_id": use.id, "content": "It rang."}, *user("And?")]
    second = ask(server, streamed, messages=QUESTION["messages"] + turns)
    assert outcome(second) == as_chat(server, QUESTION["messages"] + chat)
    for choice in [{"type": "tool", "name": "ring"}, {"type": "any", "disable_parallel_tool_use": True}]:
        assert [block.name for block in ask(server, streamed, tools=[BELL], tool_choice=choice).content] == ["ring"]


@streamed_or_not
def test_thinking_is_a_block_that_can_be_sent_back(strict_server, streamed):
    assert [block.type for block in ask(strict_server, streamed).content] == ["text"]
    thinking = {"type": "enabled", "budget_tokens": 1024}
    assert [block.type for block in ask(strict_server, streamed, thinking=thinking, max_tokens=4).content] == [
        "thinking"
    ]
    thought, answer = ask(strict_server, streamed, strict_server.scripted("\n<think>hmm</think>Nine")).content
    assert (thought.thinking, thought.signature, answer.text) == ("hmm", "", "Nine")
    turns = [*user("a"), {"role": "assistant", "content": [thought.to_dict(), answer.to_dict()]}, *user("b")]
    assert ask(strict_server, streamed, messages=turns).content


def test_a_last_message_of_the_assistant_is_continued(server):
    messages = [*QUESTION["messages"], {"role": "assistant", "content": "The capital of France is"}]
    assert ask(server, False, messages=messages, max_tokens=1).content[0].text == " Paris"
    chat = server.chat(messages=messages, max_tokens=1, continue_final_message=True)
    assert chat.json["choices"][0]["message"]["content"] == " Paris"


def test_instructions_anywhere_reach_a_strict_template(strict_server):
    roles = ["system", "developer", "user", "system", "user"]
    turns = [{"role": role, "content": f"Text {index}."} for index, role in enumerate(roles)]
    merged = [{"role": "system", "content": "Text 0.\nText 1."}, *turns[2:]]
    assert outcome(ask(strict_server, False, system="Text 0.", messages=turns[1:])) == as_chat(strict_server, merged)


def test_a_changing_billing_header_does_not_spoil_the_cache(server):
    for number in range(2):
        system = [text(f"x-anthropic-billing-header: cch={number};"), text("Gulls follow the boats. " * 520)]
        usage = ask(server, False, system=system, max_tokens=1).usage
    assert usage.cache_read_input_tokens > 3000 and usage.input_tokens <= 16


def test_an_image_and_a_schema(vision_server):
    source = {"type": "base64", "media_type": "image/png", "data": base64.b64encode(png("red")).decode()}
    messages = user([{"type": "image", "source": source}, text("What colour is this?")])
    assert "red" in ask(vision_server, False, messages=messages, max_tokens=8).content[0].text.lower()
    config = {"format": {"type": "json_schema", "schema": {"enum": [17]}}}
    assert ask(vision_server, False, output_config=config).content[0].text == "17"


def assert_error(response, status, kind, words):
    assert (response.status, response.json["type"], response.json["error"]["type"]) == (status, "error", kind)
    assert words in response.json["error"]["message"]


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"messages": []}, "at least one"),
        ({"messages": user([{"type": "document", "citations": {"enabled": True}}])}, "not cited"),
        ({"messages": user([{"type": "text"}])}, "`messages[0].content[0].text`: it is required"),
        ({"messages": user([{"type": "document", "source": {"type": "base64"}}])}, "plain text"),
        ({"messages": user([{"type": "image", "source": {"type": "url", "url": "a.png"}}])}, "media-dir"),
        ({"messages": user("owl " * 9000)}, "prompt is too long"),
        ({"tools": [{"type": "bash_20250124", "name": "bash"}]}, "`tools[0].type`"),
        ({"tools": [{"type": "web_search_20250305", "name": "web_search"}]}, "no search provider"),
        ({"mcp_servers": [{"type": "stdio", "command": "true"}]}, "only the operator"),
        ({"max_tokens": 0}, "at least 1"),
    ],
)
def test_a_bad_request_has_anthropics_shape(server, fields, words):
    assert_error(server.send(ROUTE, QUESTION | {"stream": True} | fields), 400, "invalid_request_error", words)


def test_so_do_the_servers_own_refusals(strict_server):
    assert_error(strict_server.send(ROUTE, b"{"), 400, "invalid_request_error", "JSON")
    assert_error(
        strict_server.send(ROUTE, QUESTION, {"origin": "https://a.example"}), 403, "permission_error", "Origin"
    )
    assert_error(strict_server.send(f"{ROUTE}/batches"), 404, "not_found_error", "no such route")
    with pytest.raises(anthropic.AuthenticationError) as refusal:
        strict_server.anthropic.with_options(api_key="wrong").messages.create(**QUESTION)
    assert refusal.value.type == "authentication_error"
