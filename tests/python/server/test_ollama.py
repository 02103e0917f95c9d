"""Ollama's API through its own Python client, and the models that are loaded on demand."""

import json
import os
from pathlib import Path

import numpy as np
import ollama
import pytest

import hanzo_engine
from support import EMBEDDER, MODEL, Server, assert_error, eventually, png, run, tool_call, user

FRANCE = user("What is the capital of France?")
GREEDY = {"temperature": 0, "num_predict": 7}
TEXTS = ["The tide is high.", "A second text."]
PROXIED = {"X-Forwarded-For": "192.0.2.1"}


def client_of(server):
    return ollama.Client(server.url, headers={"Authorization": f"Bearer {server.key}"} if server.key else None)


@pytest.fixture(scope="module")
def cache(tmp_path_factory):
    """A Hub cache that has only a chat model and an embedder, whatever else this machine has downloaded."""
    folder = tmp_path_factory.mktemp("hub")
    home = os.environ.get("HF_HOME") or Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "huggingface"
    for model in [MODEL, EMBEDDER]:
        hanzo_engine.download(model)
        name = "models--" + model.replace("/", "--")
        (folder / name).symlink_to(Path(os.environ.get("HF_HUB_CACHE") or Path(home) / "hub") / name)
    return folder


@pytest.fixture(scope="module")
def on_demand(cache):
    with Server("serve", "--port=0", "--offline", "--max-loaded-models=1", HF_HUB_CACHE=str(cache)) as server:
        yield server


def in_memory(server):
    return [model.model for model in client_of(server).ps().models]


def test_a_chat_is_the_same_whole_streamed_and_through_openais_route(server):
    client = client_of(server)
    whole = client.chat(MODEL, FRANCE, options=GREEDY | {"num_ctx": 2048, "repeat_last_n": 64}, logprobs=True)
    theirs = server.chat(messages=FRANCE, max_tokens=7).json
    assert whole.message.content == theirs["choices"][0]["message"]["content"] == "The capital of France is Paris."
    assert (whole.done_reason, whole.eval_count, whole.prompt_eval_count) == (
        "length",
        7,
        theirs["usage"]["prompt_tokens"],
    )
    assert whole.total_duration >= whole.eval_duration > 0
    assert "".join(token.token for token in whole.logprobs) == whole.message.content

    *pieces, last = client.chat("any name", FRANCE, options=GREEDY, stream=True)
    assert "".join(piece.message.content for piece in pieces) == whole.message.content
    assert last.done and last.model == "any name" and not any(piece.done for piece in pieces)
    assert (
        client.chat(MODEL, FRANCE, options={"temperature": 0, "stop": [" is"]}).message.content
        == "The capital of France"
    )
    begun = [*FRANCE, {"role": "assistant", "content": "The capital of France is"}]
    assert client.chat(MODEL, begun, options=GREEDY | {"num_predict": 1}).message.content == " Paris"


def test_a_prompt_is_templated_raw_or_continued_from_its_context(server):
    client = client_of(server)
    first = client.generate(MODEL, FRANCE[0]["content"], system="Be brief.", options={"temperature": 0})
    assert "Paris" in first.response and len(first.context) == first.prompt_eval_count + first.eval_count
    second = client.generate(MODEL, "And of Italy?", context=first.context, options=GREEDY)
    assert second.context[: len(first.context)] == first.context
    pieces = client.generate(MODEL, "one, two, three,", raw=True, stream=True, options=GREEDY | {"num_predict": 4})
    assert "".join(piece.response for piece in pieces) == " four, five,"


def test_formats_are_enforced(server):
    schema = {
        "type": "object",
        "properties": {"city": {"enum": ["Oslo"]}},
        "required": ["city"],
        "additionalProperties": False,
    }
    assert json.loads(client_of(server).chat(MODEL, FRANCE, format=schema).message.content) == {"city": "Oslo"}
    assert client_of(server).generate(MODEL, "a", format="json", options=GREEDY).response.lstrip().startswith("{")


@pytest.mark.parametrize("stream", [False, True])
def test_a_tool_is_called_with_an_object_and_its_result_goes_back(stream):
    def tide(port: str) -> str:
        """Gives the next high tide."""

    # For this test's question, the template shows the model a call to copy. It reports a result by refusing it.
    call = tool_call("tide", port="Oslo")
    template = (
        "{% for m in messages if m.content == 'noon' %}{{ raise_exception(m.name ~ m.tool_call_id ~ m.content) }}"
        "{% endfor %}{% if messages[0].content == 'When?' %}" + (call + " ") * 6 + "{% else %}"
        "{{ tools | tojson if tools }}{% for m in messages %}<|im_start|>{{ m.role }} {{ m.content }}"
        "{% for c in m.tool_calls %}<tool_call>{{ c.function | tojson }}</tool_call>{% endfor %}<|im_end|>{% endfor %}"
        "{{ '<|im_start|>assistant ' if add_generation_prompt }}{% endif %}"
    )
    with Server.of_model("--chat-template", template) as server:
        client = client_of(server)
        response = client.chat(
            MODEL, user("When?"), tools=[tide], stream=stream, options={"temperature": 0, "num_predict": 40}
        )
        (message,) = [piece.message for piece in (response if stream else [response]) if piece.message.tool_calls]
        assert (message.tool_calls[0].function.name, message.tool_calls[0].function.arguments) == (
            "tide",
            {"port": "Oslo"},
        )
        with pytest.raises(ollama.ResponseError, match="tidecall_0noon"):
            client.chat(MODEL, [*user("When?"), message, {"role": "tool", "content": "noon"}], tools=[tide])


def test_thinking_comes_apart_from_the_answer(strict_server):
    client = client_of(strict_server)
    thought = client.chat(MODEL, user("Hello"), think=True, options=GREEDY).message
    assert thought.thinking and not thought.content
    assert client.generate(MODEL, "Hello", think="high", options=GREEDY).thinking
    assert client.chat(MODEL, FRANCE, think=False, options=GREEDY).message.thinking is None


def test_an_image_is_seen(vision_server):
    client = client_of(vision_server)
    message = {"role": "user", "content": "What colour is this? Answer in one word.", "images": [png("green")]}
    assert "green" in client.chat("default", [message], options=GREEDY).message.content.lower()
    assert "vision" in client.show("default").capabilities


@pytest.mark.parametrize(
    ("route", "fields", "words"),
    [
        ("chat", {"messages": [{"content": "a"}]}, "`messages[0].role`"),
        ("chat", {"messages": FRANCE, "format": "yaml"}, "`format`"),
        ("chat", {"messages": FRANCE, "format": {"type": "owl"}}, "`format`"),
        ("chat", {"messages": FRANCE, "keep_alive": "soon"}, "`keep_alive`"),
        ("chat", {"messages": FRANCE, "think": "hard"}, "`think`"),
        ("chat", {"messages": FRANCE, "options": {"top_p": "high"}}, "`options.top_p`"),
        ("chat", {"messages": FRANCE, "options": {"typical_p": 0.5}}, "`options.typical_p`"),
        ("generate", {"prompt": "a", "suffix": "b"}, "fill-in-the-middle"),
        ("generate", {"prompt": "a", "template": "{{ .Prompt }}"}, "`template`"),
        ("generate", {"prompt": "a", "raw": True, "system": "b"}, "`raw`"),
        ("generate", {"prompt": "a", "context": [10**6]}, "`context`"),
        ("embed", {"input": "a"}, "this is a text model"),
        ("show", {}, "`model`"),
    ],
)
def test_errors_have_ollamas_shape_and_name_the_field(server, route, fields, words):
    response = server.send(f"/api/{route}", fields)
    assert response.status == 400 and words in response.json["error"], response.text


def test_a_named_model_is_listed_and_stays(server):
    client = client_of(server)
    assert client.generate(MODEL, keep_alive=0).done
    assert [model.model for model in client.list().models] == in_memory(server) == [MODEL]
    assert client.pull(MODEL).status == "success"
    assert server.send("/api/version").json["version"] and server.send("/", method="HEAD").status == 200


def test_the_cache_is_served_one_model_at_a_time(on_demand):
    client = client_of(on_demand)
    assert on_demand.send("/health").status == 200
    listed = client.list().models
    assert (
        [model.model for model in listed] == [model.id for model in on_demand.client.models.list()] == [MODEL, EMBEDDER]
    )
    assert (listed[0].details.family, listed[0].details.parameter_size) == ("llama", "134.52M")
    shown = client.show(f"hf.co/{MODEL}:latest")
    assert shown.modelinfo["llama.context_length"] == 8192 and shown.capabilities == ["completion", "tools"]
    assert in_memory(on_demand) == []

    assert on_demand.chat(model=MODEL).status == 200
    assert in_memory(on_demand) == [MODEL]
    vectors = client.embed(EMBEDDER, TEXTS, keep_alive=-1).embeddings
    assert in_memory(on_demand) == [EMBEDDER] and client.ps().models[0].expires_at.year > 2100
    theirs = on_demand.client.embeddings.create(model=EMBEDDER, input=TEXTS).data
    assert np.allclose(vectors, [each.embedding for each in theirs], atol=1e-6)
    assert client.embeddings(EMBEDDER, TEXTS[0]).embedding == pytest.approx(vectors[0], abs=1e-6)

    assert client.chat(MODEL, keep_alive="1h").done_reason == "load"
    assert client.chat(MODEL, keep_alive=0).done_reason == "unload"
    assert in_memory(on_demand) == []
    client.chat(MODEL, FRANCE, options=GREEDY, keep_alive="50ms")
    eventually(lambda: in_memory(on_demand) == [])


def test_input_that_is_too_long_is_cut_only_on_request(strict_server, on_demand):
    long = "tide " * 600
    for server, route, fields in [
        (strict_server, "chat", {"messages": [*user(long), {"role": "assistant", "content": "Yes."}, *FRANCE]}),
        (strict_server, "generate", {"prompt": long, "raw": True}),
        (on_demand, "embed", {"model": EMBEDDER, "input": long}),
    ]:
        body = {"stream": False, "options": GREEDY, "keep_alive": 0} | fields
        refused = server.send(f"/api/{route}", body)
        assert refused.status == 400 and "tokens" in refused.json["error"], refused.text
        for name in ["truncate", "truncate_sequence"]:
            assert server.send(f"/api/{route}", body | {name: True}).status == 200


def test_a_request_names_no_path_and_starts_no_download(on_demand, cache):
    snapshot = next(cache.glob("*SmolLM2*/snapshots/*"))
    for name in [str(snapshot), "openai/whisper-tiny", "llama3.2"]:
        assert_error(on_demand.chat(model=name), 404, "not among the downloaded models")
    assert_error(on_demand.chat(), 400, "no default", "model")
    with pytest.raises(ollama.ResponseError, match="not a Hub id"):
        client_of(on_demand).pull(str(snapshot))
    with pytest.raises(ollama.ResponseError, match="downloads are turned off"):
        list(client_of(on_demand).pull("openai/whisper-tiny", stream=True))
    assert len(list(cache.iterdir())) == 2


def test_a_stranger_uses_what_is_loaded_but_loads_and_unloads_nothing(on_demand):
    def ask(**fields):
        body = {"model": MODEL, "messages": FRANCE, "stream": False, "options": GREEDY} | fields
        return on_demand.send("/api/chat", body, PROXIED)

    client_of(on_demand).chat(MODEL, keep_alive=0)
    assert ask().status == on_demand.send("/api/pull", {"model": MODEL}, PROXIED).status == 403
    assert (
        MODEL
        not in on_demand.send("/api/tags", headers=PROXIED).text + on_demand.send("/v1/models", headers=PROXIED).text
    )
    client_of(on_demand).chat(MODEL, keep_alive=-1)
    assert ask(keep_alive=0).status == 200 and ask(messages=[], keep_alive=0).status == 403
    assert client_of(on_demand).ps().models[0].expires_at.year > 2100

    refused = run("serve", "--port=0", "--host=0.0.0.0")
    assert refused.returncode == 1 and "needs --api-key" in refused.stderr


def test_a_pull_reports_its_progress_and_the_model_joins_one_that_stays(tmp_path, cache):
    folder = next(cache.glob("*SmolLM2*/snapshots/*"))
    with Server("serve", folder, "--name=kept", "--on-demand", "--port=0", HF_HUB_CACHE=str(tmp_path)) as server:
        client = client_of(server)
        updates = list(client.pull(f"hf.co/{EMBEDDER}", stream=True))
        assert (updates[0].status, updates[-1].status) == ("pulling manifest", "success")
        assert all(update.completed <= update.total for update in updates[1:-1] if update.total)
        assert len(client.embed(EMBEDDER, "a").embeddings[0]) == 384
        assert server.chat().json["model"] == "kept"
        assert in_memory(server) == ["kept", EMBEDDER]
