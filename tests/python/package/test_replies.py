"""What replies and streams carry, logits processors, labels, JSON and downloads."""

import asyncio
import json
import subprocess
import sys

import numpy as np
import pytest

import hanzo_engine
from hanzo_engine import AsyncRunner, Reply, Runner, messages_from_json, messages_to_json
from support import EMBEDDER, MODEL, STRICT_TEMPLATE, TESTS, png, tool_call, user

FRANCE = "What is the capital of France?"
GREEDY = {"temperature": 0, "max_tokens": 5}


def tide(port: str) -> str:
    """Gives the next high tide."""
    return f"noon in {port}"


def saying(runner, text):
    """A logits processor that makes the model say this, and then end."""
    script = iter(runner.tokenize(text + "<|im_end|>"))

    def force(_, logits):
        logits[next(script)] = 1e9

    return force


def test_a_system_prompt_is_a_first_message(runner):
    messages = [{"role": "system", "content": "Be brief."}, *user(FRANCE)]
    assert runner.apply_chat_template(FRANCE, system="Be brief.") == runner.apply_chat_template(messages)


def test_logprobs_are_those_that_scoring_gives(runner):
    reply = runner.chat(FRANCE, logprobs=2, **GREEDY)
    prompt = runner.apply_chat_template(FRANCE)
    completion = runner.complete(prompt, logprobs=True, **GREEDY)
    expected = runner.score(reply, prefix=prompt).logprobs
    assert [token.logprob for token in reply.logprobs] == [token.logprob for token in completion.logprobs] == expected
    assert all(len(token.top_logprobs) == 2 and token.top_logprobs[0].token == token.token for token in reply.logprobs)
    assert runner.chat(FRANCE, logprobs=False, **GREEDY).logprobs is runner.complete("a", **GREEDY).logprobs is None


def test_a_logits_processor_sees_the_tokens_and_changes_or_replaces_the_logits(runner):
    seen = []

    def only_seven(tokens, logits):
        seen.append(tokens.tolist())
        return np.where(np.arange(len(logits)) == runner.tokenize("7")[0], 0, -np.inf)

    assert runner.complete("one,", logits_processor=only_seven, max_tokens=3) == "777"
    assert seen[-1] == runner.tokenize("one,77")
    assert runner.chat("a", logits_processor=saying(runner, "Ahoy")) == "Ahoy"
    assert runner.complete_batch(["a", "b"], logits_processor=only_seven, max_tokens=2) == ["77", "77"]

    for processor, words in [
        (lambda *_: 1 / 0, "ZeroDivisionError"),
        (lambda *_: [0.0], "must return 49152"),
        (7, "a function"),
    ]:
        with pytest.raises(hanzo_engine.EngineError, match=words):
            runner.complete("a", logits_processor=processor)
    assert runner.complete("one, two,", max_tokens=1, temperature=0) == " three"


def test_python_exits_while_a_logits_processor_is_running():
    program = f"""
import threading, hanzo_engine
began = threading.Event()
runner = hanzo_engine.Runner({MODEL!r})
stream = runner.complete_stream("a", logits_processor=lambda *_: (began.set(), threading.Event().wait()))
began.wait()
"""
    assert subprocess.run([sys.executable, "-c", program], timeout=600).returncode == 0


def test_a_stream_ends_with_its_calls_its_usage_and_the_reply_that_chat_gives(runner):
    said = "Looking." + tool_call("tide", port="Oslo")
    whole = runner.chat("When?", tools=[tide], logits_processor=saying(runner, said), logprobs=True)
    *pieces, last = runner.chat_stream("When?", tools=[tide], logits_processor=saying(runner, said), logprobs=True)
    assert "".join([*pieces, last]) == last.reply == whole == "Looking."
    assert all(piece.usage is piece.finish_reason is piece.reply is None for piece in pieces)
    assert (last.finish_reason, last.usage.completion_tokens) == ("tool_calls", whole.usage.completion_tokens)
    assert [call.run() for call in last.tool_calls] == ["noon in Oslo"] and last.reply.logprobs == whole.logprobs

    *_, last = runner.complete_stream("one, two,", max_tokens=2, temperature=0)
    assert (last, last.reply, last.finish_reason) == (",", " three,", "length")


def test_an_async_stream_carries_reasoning_up_to_its_budget():
    async def main():
        async with AsyncRunner(MODEL, chat_template=STRICT_TEMPLATE) as runner:
            options = {"enable_thinking": True, "thinking_budget_tokens": 5, "ignore_eos": True, "temperature": 0}
            pieces = [piece async for piece in runner.chat_stream("Count: one, two,", max_tokens=16, **options)]
            assert "".join(piece.reasoning for piece in pieces) == pieces[-1].reply.reasoning
            assert pieces[0].reasoning and "".join(pieces)
            assert (await runner.score_labels("a", ["b"])).probabilities == {"b": 1}

    asyncio.run(main())


def test_labels_have_the_logprobs_that_scoring_gives(runner):
    scores = runner.score_labels(FRANCE, ["Rome", "Paris", "New York"], system="Answer with one word.")
    prompt = runner.apply_chat_template(FRANCE, system="Answer with one word.")
    assert scores.label == "Paris"
    for each in scores.labels:
        assert each.logprob == pytest.approx(runner.score(each.label, prefix=prompt).total, abs=1e-5)
    with pytest.raises(hanzo_engine.InvalidRequestError, match="not one string"):
        runner.score_labels(FRANCE, "Paris")


def test_replies_and_histories_go_to_json_and_back(runner):
    reply = runner.chat("When?", tools=[tide], logits_processor=saying(runner, tool_call("tide", port="Å")), logprobs=1)
    again = Reply.from_json(reply.to_json(), [tide])
    assert again.to_dict() == reply.to_dict() and again.tool_calls[0].run() == "noon in Å"

    history = [*user("When?"), reply, reply.tool_calls[0].result("noon")]
    loaded = messages_from_json(messages_to_json(history).encode("utf-16"))
    assert loaded[1].usage == reply.usage
    assert runner.apply_chat_template(loaded, tools=[tide]) == runner.apply_chat_template(history, tools=[tide])
    (part, _) = json.loads(messages_to_json(user([png("red"), "What?"])))[0]["content"]
    assert part["image_url"]["url"].startswith("data:")
    assert len(messages_from_json((TESTS / "samples/chat-v1.json").read_text())) == 3
    for text in ["{", "[1]", '[{"role": "assistant", "usage": 1}]', "[" * 100_000]:
        with pytest.raises(hanzo_engine.InvalidRequestError):
            messages_from_json(text)


def test_a_download_reports_its_progress_and_then_loads_offline(tmp_path):
    with pytest.raises(hanzo_engine.ModelNotFoundError, match="downloads are turned off"):
        Runner(EMBEDDER, hf_cache_path=tmp_path, offline=True)
    reports = []
    hanzo_engine.download(EMBEDDER, hf_cache_path=tmp_path, on_progress=lambda *report: reports.append(report))
    assert reports[-1][1] == reports[-1][2] > 0
    with Runner(EMBEDDER, hf_cache_path=tmp_path, offline=True) as runner:
        assert runner.embed("a").shape == (384,)
