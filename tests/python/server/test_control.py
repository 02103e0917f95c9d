"""Thinking budgets, GBNF, labels and infill on the server and the command line, and the server's log."""

import json
import re

import pytest

from support import MODEL, assert_error, assert_fits_specification, eventually, run, user

QUESTION = "What is the capital of France? Answer with one word."
CITIES = ["Rome", "Paris", "New York"]


def test_reasoning_stops_at_the_budget_in_both_apis(strict_server):
    fields = {"enable_thinking": True, "thinking_budget_tokens": 3, "ignore_eos": True, "max_tokens": 12}
    message = strict_server.chat(**fields).json["choices"][0]["message"]
    unlimited = strict_server.chat(**fields | {"thinking_budget_tokens": -1, "max_tokens": 3}).json["choices"][0][
        "message"
    ]
    assert message["reasoning_content"] == unlimited["reasoning_content"] and message["content"]

    thinking = {"type": "enabled", "budget_tokens": 3}
    answer = strict_server.anthropic.messages.create(
        model=MODEL,
        messages=user("Hello"),
        max_tokens=12,
        thinking=thinking,
        extra_body={"temperature": 0, "ignore_eos": True},
    )
    assert [block.type for block in answer.content] == ["thinking", "text"]


def test_a_grammar_that_is_a_string_is_gbnf(server, tmp_path):
    grammar = 'root ::= "It is " ("Paris" | "Rome") "."'
    assert server.chat(QUESTION, grammar=grammar).json["choices"][0]["message"]["content"] == "It is Paris."
    assert server.chat(grammar="", response_format={"type": "text"}).status == 200
    assert_error(server.chat(grammar="root ::= ("), 400, "line 1", "grammar")
    (tmp_path / "city.gbnf").write_text("\ufeff" + grammar + "\r\n", encoding="utf-8")
    answered = run("run", MODEL, "--temperature=0", "--grammar-file", tmp_path / "city.gbnf", "-p", QUESTION)
    assert answered.stdout == "It is Paris.\n", answered.stderr


def test_labels_are_scored_by_the_server_and_the_command(server):
    scored = server.send("/v1/chat/labels", {"messages": user(QUESTION), "labels": CITIES}).json
    assert_fits_specification(server, "/v1/chat/labels", scored)
    assert scored["label"] == "Paris" and sum(each["probability"] for each in scored["labels"]) == pytest.approx(1)
    for fields, param in [({}, "labels"), ({"labels": "a"}, "labels"), ({"labels": []}, "labels")]:
        assert_error(server.send("/v1/chat/labels", {"messages": user("a")} | fields), 400, param=param)

    printed = run("classify", MODEL, "--isq=8", *(f"--label={city}" for city in CITIES), stdin=QUESTION).stdout
    expected = {each["label"]: each["probability"] for each in scored["labels"]}
    assert {each["label"]: each["score"] for each in json.loads(printed)} == pytest.approx(expected)


def test_a_model_with_no_tokens_for_it_does_not_fill_in_the_middle(server):
    assert_error(server.send("/infill", {"input_prefix": "a", "input_suffix": "b"}), 400, "fill-in", "input_suffix")
    assert_error(server.send("/infill", {"input_prefix": "a"}), 400, "required", "input_suffix")
    assert "fill-in-the-middle" in run("complete", MODEL, "-p", "a", "--suffix", "b").stderr


def test_the_log_has_a_line_for_a_request_and_none_of_its_text(server):
    before = len(server.log.read_text())
    answer = server.chat("Repeat the word xylophone.", ignore_eos=True).json
    (line,) = eventually(lambda: server.log.read_text()[before:].splitlines())
    counts = rf"{answer['usage']['prompt_tokens']} prompt tokens \(\d+ cached\)"
    assert re.search(rf"{MODEL}: {counts}, first token after [\d.]+\w+, 8 generated at [\d.]+ tokens/s$", line)

    with server.begin("/v1/completions", {"prompt": "xylophone", "max_tokens": 4000, "ignore_eos": True}):
        eventually(lambda: server.metric("requests_running"))
    eventually(lambda: "failed or was cancelled" in server.log.read_text()[before:])
    assert "xylophone" not in server.log.read_text()
