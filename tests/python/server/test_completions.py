"""Raw completions through the openai package."""

import json
import math

from support import COMPLETIONS, TESTS, Server, user


def complete(client, prompt="one, two, three,", **fields):
    return client.completions.create(model="anything", prompt=prompt, **{"max_tokens": 4, "temperature": 0} | fields)


def test_every_form_of_prompt(server, client):
    texts = ["one, two, three,", "A, B, C,"]
    tokens = [server.send("/tokenize", {"content": text, "add_special": True}).json["tokens"] for text in texts]
    assert complete(client).choices[0].text == complete(client, tokens[0]).choices[0].text == " four, five,"
    expected = [" four, five,"] * 2 + [" D, E,"] * 2
    for prompts in [texts, tokens]:
        response = complete(client, prompts, n=2)
        assert [(choice.index, choice.text) for choice in response.choices] == list(enumerate(expected))
        assert (response.usage.prompt_tokens, response.usage.completion_tokens) == (12, 16)
    streamed = [""] * 4
    *chunks, last = complete(client, texts, n=2, stream=True, stream_options={"include_usage": True})
    for chunk in chunks:
        streamed[chunk.choices[0].index] += chunk.choices[0].text
    assert (streamed, last.usage.total_tokens) == (expected, 28)


def test_the_default_limit_is_openais(server):
    assert server.send(COMPLETIONS, {"prompt": "a", "ignore_eos": True}).json["usage"]["completion_tokens"] == 16


def test_echo_has_the_legacy_logprobs_of_prompt_and_text(client):
    choice = complete(client, "naïve one, two,", echo=True, logprobs=2).choices[0]
    logprobs = choice.logprobs
    assert choice.text.startswith("naïve one, two,") and "".join(logprobs.tokens) == choice.text
    assert all(
        choice.text[at:].startswith(token) for at, token in zip(logprobs.text_offset, logprobs.tokens, strict=True)
    )
    assert logprobs.token_logprobs[0] is None and logprobs.top_logprobs[0] is None
    for token, logprob, top in list(zip(logprobs.tokens, logprobs.token_logprobs, logprobs.top_logprobs, strict=True))[
        1:
    ]:
        assert top[token] == logprob and len(top) in (2, 3)
    chunks = [chunk.choices[0] for chunk in complete(client, "naïve one, two,", echo=True, logprobs=2, stream=True)]
    assert [offset for chunk in chunks for offset in chunk.logprobs.text_offset] == logprobs.text_offset
    assert "".join(chunk.text for chunk in chunks) == choice.text


def test_scoring_a_text_gives_the_logprobs_of_transformers():
    chat = json.loads((TESTS / "expected/smollm2.json").read_text())["chats"][0]
    with Server.of_model("--dtype=f32") as server:
        prompt = server.send("/apply-template", {"messages": user(chat["message"])}).json["prompt"]
        tokens = server.send("/tokenize", {"content": prompt}).json["tokens"] + [top[0] for top in chat["tokens"]]
        scores = complete(server.client, tokens, echo=True, logprobs=0, max_tokens=0).choices[0].logprobs.token_logprobs
    for ours, theirs in zip(scores[chat["prompt_tokens"] :], chat["logprobs"], strict=True):
        assert math.isclose(ours, theirs[0], abs_tol=1e-3)


def test_best_of_returns_the_likeliest(client):
    fields = {"prompt": "My cat", "temperature": 1.5, "seed": 1}
    every = complete(client, n=5, logprobs=0, **fields).choices
    best = max(every, key=lambda choice: sum(choice.logprobs.token_logprobs) / len(choice.logprobs.tokens))
    [choice] = complete(client, best_of=5, **fields).choices
    assert (choice.text, choice.logprobs) == (best.text, None)
