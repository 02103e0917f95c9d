"""Chat completions through the openai package."""

import json

import jsonschema
import openai
import pydantic
import pytest

from support import CHAT, MODEL, STRICT_TEMPLATE, Server, user

FRANCE = user("What is the capital of France?")
WEATHER = {
    "type": "function",
    "function": {
        "name": "get_weather",
        "description": "Look up the weather in a city",
        "parameters": {
            "type": "object",
            "properties": {"city": {"type": "string", "maxLength": 20}, "unit": {"enum": ["C", "F"]}},
            "required": ["city", "unit"],
        },
    },
}
BELL = {"type": "function", "function": {"name": "ring_bell"}}


def ask(client, messages=FRANCE, **fields):
    return client.chat.completions.create(
        model="default", messages=messages, **{"max_tokens": 12, "temperature": 0} | fields
    )


def test_an_answer_whole_and_streamed(client):
    whole = ask(client, max_tokens=64)
    assert "Paris" in whole.choices[0].message.content
    assert (whole.model, whole.choices[0].finish_reason) == (MODEL, "stop")
    chunks = list(ask(client, max_tokens=64, stream=True))
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == whole.choices[0].message.content
    assert chunks[0].choices[0].delta.role == "assistant"
    assert len({chunk.id for chunk in chunks}) == 1


def test_usage_has_its_own_last_chunk(server):
    whole = [server.chat("Say something long about owls.").json for _ in range(2)][1]
    body = {"messages": user("Say something long about owls."), "max_tokens": 8, "temperature": 0}
    *earlier, finish, last = server.events(CHAT, body | {"stream_options": {"include_usage": True}})
    assert finish["choices"][0]["finish_reason"] == "length"
    assert (last["choices"], last["usage"]) == ([], whole["usage"])
    assert not any(chunk.get("usage") for chunk in [*earlier, finish])
    assert whole["usage"]["prompt_tokens_details"]["cached_tokens"] == 32


def test_n_and_seed(client):
    def texts(**fields):
        choices = ask(client, user("Invent a name."), n=3, **fields).choices
        assert [choice.index for choice in choices] == [0, 1, 2]
        return [choice.message.content for choice in choices]

    assert len(set(texts())) == 1
    seeded = texts(temperature=1.5, seed=-7)
    assert len(set(seeded)) == 3
    assert seeded == texts(temperature=1.5, seed=-7) != texts(temperature=1.5, seed=8)
    streamed = ["", "", ""]
    for chunk in ask(client, user("Invent a name."), n=3, temperature=1.5, seed=-7, stream=True):
        streamed[chunk.choices[0].index] += chunk.choices[0].delta.content or ""
    assert streamed == seeded


@pytest.mark.parametrize("filter", [{"top_k": 1}, {"top_p": 0}, {"min_p": 1}])
def test_a_tight_filter_is_greedy(server, filter):
    assert server.chat(temperature=2, **filter).json["choices"] == server.chat().json["choices"]


@pytest.mark.parametrize("penalty", ["frequency_penalty", "presence_penalty", "repetition_penalty"])
def test_penalties_change_a_repetitive_answer(server, penalty):
    def answer(**fields):
        return server.chat("Repeat: la la la la la la la la", max_tokens=24, ignore_eos=True, **fields).json["choices"]

    assert answer(**{penalty: 2}) != answer()


def test_stop_bias_and_token_ids(server, client):
    assert ask(client, stop=" France").choices[0].message.content == "The capital of"
    [owl] = server.send("/tokenize", {"content": " owl"}).json["tokens"]
    choice = ask(client, logit_bias={str(owl): 100}, max_tokens=3, extra_body={"return_token_ids": True}).choices[0]
    assert (choice.message.content, choice.token_ids) == (" owl owl owl", [owl] * 3)
    assert server.send("/detokenize", {"tokens": [owl]}).json == {"content": " owl"}


def test_max_completion_tokens_wins(client):
    response = ask(client, max_tokens=30, max_completion_tokens=7, extra_body={"ignore_eos": True})
    assert (response.usage.completion_tokens, response.choices[0].finish_reason) == (7, "length")


def test_logprobs_whole_and_streamed(client):
    entries = ask(client, logprobs=True, top_logprobs=20).choices[0].logprobs.content
    assert all(
        len(entry.top_logprobs) == 20 and entry.top_logprobs[0].logprob == entry.logprob < 0 for entry in entries
    )
    assert bytes(entries[0].bytes) == entries[0].token.encode() == b"The"
    chunks = (chunk.choices[0].logprobs for chunk in ask(client, logprobs=True, top_logprobs=20, stream=True))
    assert [entry for logprobs in chunks if logprobs for entry in logprobs.content] == entries


@pytest.mark.parametrize("role", ["system", "developer", "user", "assistant", "tool"])
def test_a_text_part_is_the_same_as_a_string(server, role):
    def prompt(content):
        return server.send("/apply-template", {"messages": [*user("a"), {"role": role, "content": content}]}).json[
            "prompt"
        ]

    assert "gate 14" in prompt("gate 14") == prompt([{"type": "text", "text": "gate 14"}])


def test_null_is_the_same_as_absent(server):
    fields = server.send("/openapi.json").json["components"]["schemas"]["ChatRequest"]["properties"]
    given = {"messages": FRANCE, "max_tokens": 8, "seed": 1}
    assert len(fields) > 25
    assert server.send(CHAT, dict.fromkeys(fields) | given).json["choices"] == server.send(CHAT, given).json["choices"]
    call = {"id": "a", "type": "function", "function": {"name": "ring_bell", "arguments": "{broken"}}
    turns = [
        {"role": "assistant", "tool_calls": [call]} | content for content in [{}, {"content": None}, {"content": ""}]
    ]
    result = {"role": "tool", "tool_call_id": "a", "content": "rung"}
    answers = [server.chat(messages=[*FRANCE, turn, result], tools=[BELL]).json["choices"] for turn in turns]
    assert answers[0] == answers[1] == answers[2]


def test_the_stream_helper_rebuilds_three_calls(server, client):
    calls = [f'<tool_call>{{"name": "ring_bell", "arguments": {{"times": {n}}}}}</tool_call>' for n in range(3)]
    request = {
        "model": "default",
        "messages": FRANCE,
        "tools": [BELL],
        "extra_body": server.scripted("Now. " + "\n".join(calls)),
    }
    with client.chat.completions.stream(**request) as stream:
        deltas = [event.chunk.choices[0].delta for event in stream if event.type == "chunk"]
        streamed = stream.get_final_completion()
    indices = [call.index for delta in deltas for call in delta.tool_calls or []]
    assert indices == sorted(indices) and set(indices) == {0, 1, 2} and len(indices) > 6
    for choice in [streamed.choices[0], client.chat.completions.create(**request).choices[0]]:
        assert (choice.finish_reason, choice.message.content) == ("tool_calls", "Now.")
        assert [json.loads(call.function.arguments) for call in choice.message.tool_calls] == [
            {"times": n} for n in range(3)
        ]
        assert len({call.id for call in choice.message.tool_calls} - {""}) == 3


def test_tool_choice_is_enforced_and_the_result_goes_back(client):
    messages, tools = user("What is the weather in Tokyo?"), [BELL, WEATHER]
    named = {"type": "function", "function": {"name": "get_weather"}}
    message = ask(client, messages, tools=tools, tool_choice=named, max_tokens=100).choices[0].message
    [call] = message.tool_calls
    jsonschema.validate(json.loads(call.function.arguments), WEATHER["function"]["parameters"])
    required = ask(client, tools=tools, tool_choice="required", parallel_tool_calls=False, max_tokens=100).choices[0]
    assert (required.finish_reason, len(required.message.tool_calls)) == ("tool_calls", 1)
    result = {"role": "tool", "tool_call_id": call.id, "content": "It is 31 degrees."}
    answer = ask(client, [*messages, message, result], tools=tools, tool_choice="none").choices[0].message
    assert answer.content and not answer.tool_calls


class Stop(pydantic.BaseModel):
    town: str = pydantic.Field(max_length=12)
    minutes: int = pydantic.Field(ge=0, le=500)


class Route(pydantic.BaseModel):
    stops: list[Stop] = pydantic.Field(min_length=2, max_length=3)


def test_structured_output(client):
    request = {"model": "default", "messages": user("Plan a train route as JSON."), "temperature": 0, "max_tokens": 400}
    assert len(client.chat.completions.parse(response_format=Route, **request).choices[0].message.parsed.stops) >= 2
    answer = ask(client, user('Repeat: {"a": 1}'), response_format={"type": "json_object"}, max_tokens=200)
    assert isinstance(json.loads(answer.choices[0].message.content), dict)
    for kind, value in [
        ("regex", "(17|18)"),
        ("lark", 'start: "17" | "18"'),
        ("json_schema", {"enum": [17, 18]}),
        ("llguidance", {"grammars": [{"json_schema": {"enum": [17, 18]}}]}),
    ]:
        assert ask(client, extra_body={"grammar": {"type": kind, "value": value}}).choices[0].message.content in (
            "17",
            "18",
        )


def test_reasoning_and_template_options():
    with Server.of_model("--chat-template", STRICT_TEMPLATE, "--context-length=64") as server:

        def prompt(**fields):
            return server.send("/apply-template", {"messages": user("a")} | fields).json["prompt"]

        assert prompt(reasoning_effort="low", chat_template_kwargs={"mood": "!"}) == "a low!<think>"
        assert prompt(reasoning_effort="none") == prompt(enable_thinking=False) == "a "
        roles = ["system", "developer", "user", "system", "user"]
        assert prompt(messages=[{"role": role, "content": str(n)} for n, role in enumerate(roles)]).split() == list(
            "01234"
        )

        message = server.chat("Once upon a time", enable_thinking=True, ignore_eos=True).json["choices"][0]["message"]
        assert message["reasoning_content"] and message["content"] == ""
        deltas = [
            chunk.choices[0].delta
            for chunk in ask(
                server.client, stream=True, max_tokens=40, extra_body=server.scripted("\n<think>hmm</think>Nine")
            )
        ]
        assert "".join(getattr(delta, "reasoning_content", "") for delta in deltas) == "hmm"
        assert "".join(delta.content or "" for delta in deltas) == "Nine"

        with pytest.raises(openai.BadRequestError) as refusal:
            ask(server.client, user("owl " * 100), stream=True)
        assert (refusal.value.code, refusal.value.param) == ("context_length_exceeded", "messages")
        assert server.chat("owl " * 100, truncate_sequence=True).json["usage"]["prompt_tokens"] == 56
