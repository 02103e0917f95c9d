"""The runner's calls, on SmolLM2-135M-Instruct."""

import enum
import json
import logging
import math
import pickle
import struct
import time
from typing import Literal

import numpy
import pydantic
import pytest

import hanzo_engine
from hanzo_engine import ChatCompletionRequest, CompletionRequest, GGUFReader, Runner, ToolChoice, Which, is_gguf_file
from support import MODEL, TESTS, user

FRANCE = "What is the capital of France?"
EXPECTED = json.loads((TESTS / "expected/smollm2.json").read_text())["chats"][0]


def test_the_request_api_whole_and_streamed():
    runner = Runner(which=Which.Plain(model_id=MODEL), in_situ_quant="4", seed=1)
    response = runner.send_chat_completion_request(
        ChatCompletionRequest(model="default", messages=user("Hello!"), max_tokens=256)
    )
    chunks = runner.send_chat_completion_request(ChatCompletionRequest(user("Hello!"), max_tokens=256, stream=True))
    assert (
        "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == response.choices[0].message.content != ""
    )
    assert response.to_dict()["choices"][0]["message"]["content"] == response._repr_markdown_()
    assert repr(response).startswith("ChatCompletionResponse(id='chatcmpl-")


def test_the_request_api_takes_its_own_names(runner):
    request = CompletionRequest("one, two,", temperature=0, n_choices=2, stop_seqs=[" five"], echo_prompt=True)
    assert [choice.text for choice in runner.send_completion_request(request).choices] == ["one, two, three, four,"] * 2
    request = ChatCompletionRequest(
        FRANCE, grammar='{"enum": [7]}', grammar_type="json_schema", logprobs=True, top_logprobs=2
    )
    choice = runner.send_chat_completion_request(request).choices[0]
    assert (choice.message.content, len(choice.logprobs.content[0].top_logprobs)) == ("7", 2)
    tool = json.dumps({"type": "function", "function": {"name": "ring"}})
    request = ChatCompletionRequest(FRANCE, tool_schemas=[tool], tool_choice=ToolChoice.Required, max_tokens=30)
    assert runner.send_chat_completion_request(request).choices[0].message.tool_calls[0].function.name == "ring"
    assert (runner.list_models(), runner.max_sequence_length()) == ([MODEL], 8192)


def test_a_reply_is_a_string_that_knows_more(runner):
    reply = runner.chat(FRANCE, temperature=0, stop=".")
    assert reply == "The capital of France is Paris" == reply._repr_markdown_()
    assert (reply.finish_reason, reply.usage.prompt_tokens) == ("stop", EXPECTED["prompt_tokens"])
    assert pickle.loads(pickle.dumps(reply)).to_dict() == json.loads(json.dumps(reply.to_dict()))
    assert "".join(runner.chat_stream(user(FRANCE), temperature=0, stop=["."])) == reply
    assert f"assistant\n{reply}<|im_end|>" in runner.apply_chat_template([*user(FRANCE), reply, *user("And of Peru?")])


def test_an_answer_can_be_continued_lengthened_and_stopped_at_a_token(runner):
    begun = [*user(FRANCE), {"role": "assistant", "content": "The capital of France is"}]
    assert runner.chat(begun, continue_final_message=True, temperature=0, max_tokens=1) == " Paris"
    request = ChatCompletionRequest(begun, continue_final_message=True, temperature=0, max_tokens=1)
    assert runner.send_chat_completion_request(request).choices[0].message.content == " Paris"
    short, long = (runner.chat(FRANCE, temperature=0, stop=".", max_tokens=20, min_tokens=least) for least in (0, 20))
    assert short.usage.completion_tokens < long.usage.completion_tokens == 20
    assert runner.complete("one, two,", temperature=0, stop_token_ids=runner.tokenize(",")) == " three"


def test_a_lone_surrogate_is_read_as_a_replacement_character(runner):
    assert runner.apply_chat_template("a\ud800") == runner.apply_chat_template("a\ufffd")


def test_no_option_is_ignored(runner):
    """Whatever reads an option refuses a value of the wrong type, so an option that takes one is read by nothing."""
    nonsense = [[0.5]]
    calls = [
        (hanzo_engine.SamplingOptions, lambda options: runner.complete("a", **{"max_tokens": 1} | options)),
        (hanzo_engine.ChatOptions, lambda options: runner.chat("a", **{"max_tokens": 1} | options)),
        (hanzo_engine.LoadOptions, lambda options: Runner(MODEL, **options)),
    ]
    for keywords, call in calls:
        # `progress` is only tested for truth, and a runner's `seed` is read by its requests.
        unchecked = {"progress", "seed"} if keywords is hanzo_engine.LoadOptions else set()
        for name in {*keywords.__annotations__, "unheard_of"} - unchecked:
            with pytest.raises((TypeError, hanzo_engine.InvalidRequestError)):
                call({name: nonsense})
                pytest.fail(f"`{name}` was ignored")
    request = CompletionRequest("a")
    request.max_token = 1
    with pytest.raises(TypeError, match="did you mean `max_tokens`"):
        runner.send_completion_request(request)


def test_completions_of_text_and_of_ids(runner):
    options = {"temperature": 0, "max_tokens": 4}
    tokens = runner.tokenize("one, two, three,")
    assert runner.detokenize(tokens) == "one, two, three,"
    assert list(runner.complete_stream("one, two, three,", **options)) == [" four", ",", " five", ","]
    assert runner.complete(tokens, **options) == runner.complete(numpy.array(tokens), **options) == " four, five,"


def test_a_batch_is_in_order_and_gives_the_lone_answers(runner):
    prompts = [f"Number {n} is" + " very" * (n % 5) for n in range(80)]
    assert runner.complete_batch(iter(prompts), seed=1, max_tokens=3) == [
        runner.complete(prompt, seed=1, max_tokens=3) for prompt in prompts
    ]
    assert runner.chat_batch([]) == []


def test_a_bad_input_in_a_batch_is_named_or_returned(runner):
    chats = [FRANCE, "owl " * 9000, user(FRANCE)]
    with pytest.raises(hanzo_engine.ContextLengthError, match="input 1: the prompt is too long"):
        runner.chat_batch(chats)
    first, error, last = runner.chat_batch(chats, return_exceptions=True, temperature=0, max_tokens=7)
    assert first == last and "Paris" in first and isinstance(error, hanzo_engine.ContextLengthError)


def test_a_batch_shows_a_bar_when_asked(capsys):
    Runner(MODEL, progress=True).complete_batch(["a", "b", "c"], max_tokens=1)
    assert "3/3" in capsys.readouterr().err


class Size(enum.Enum):
    SMALL = "small"
    LARGE = "large"


class Animal(pydantic.BaseModel):
    name: str = pydantic.Field(max_length=20)
    legs: int = pydantic.Field(ge=0, le=8)
    size: Size


def test_a_pydantic_model_is_the_response_format(runner):
    assert isinstance(runner.chat("Describe a horse as JSON.", response_format=Animal, seed=0).parsed.size, Size)
    cut = runner.chat("Describe a horse as JSON.", response_format=Animal, max_tokens=2)
    with pytest.raises(hanzo_engine.OutputError, match="raise `max_tokens`") as raised:
        _ = cut.parsed
    assert raised.value.text == cut


def test_a_function_is_a_tool(runner):
    def feed(animal: Animal, meals: Literal[1, 2] = 1) -> dict:
        """Feeds an animal."""
        return {"fed": isinstance(animal, Animal)}

    assert "Feeds an animal." in runner.apply_chat_template("a", tools=[feed])
    reply = runner.chat("Feed the horse.", tools=[feed], tool_choice=feed, temperature=0)
    [call] = reply.tool_calls
    assert (reply.finish_reason, call.name, call.run()) == ("tool_calls", "feed", {"fed": True})
    assert "animal" in call.arguments and "feed" in repr(reply)
    assert '{"fed":true}' in runner.apply_chat_template([*user("a"), reply, call.result(call.run())], tools=[feed])


def test_scores_are_those_of_transformers():
    with Runner(MODEL, dtype=hanzo_engine.ModelDType.F32) as runner:
        score = runner.score(EXPECTED["answer"], prefix=runner.apply_chat_template(EXPECTED["message"]))
        assert len(runner.score("one two three").logprobs) == 2
    expected = [top[0] for top in EXPECTED["logprobs"]][: len(score.logprobs)]
    assert "".join(score.tokens) == EXPECTED["answer"]
    assert score.logprobs == pytest.approx(expected, abs=1e-3)
    assert score.perplexity == pytest.approx(math.exp(-sum(expected) / len(expected)), abs=1e-3)


def test_load_options_are_applied_and_messages_are_logged(caplog):
    with caplog.at_level(logging.INFO, "hanzo_engine"):
        runner = Runner(MODEL, chat_template="vicuna", context_length=99, threads=1)
    assert "context 99, 1 threads" in caplog.text
    assert runner.apply_chat_template("a") == "USER: a\nASSISTANT:"


@pytest.mark.parametrize(
    ("call", "kind", "words"),
    [
        (lambda _: Runner("/no/such/folder"), hanzo_engine.ModelNotFoundError, "no such file"),
        (lambda _: Runner(Which.GGUF(MODEL, "absent.gguf")), hanzo_engine.ModelLoadError, "absent.gguf"),
        (lambda _: Runner(MODEL, in_situ_quant="7"), hanzo_engine.InvalidRequestError, "`7` is not one of"),
        (lambda _: Runner(MODEL, threads=-1), hanzo_engine.InvalidRequestError, "`threads`"),
        (lambda _: Runner(MODEL, max_seqs=0), hanzo_engine.InvalidRequestError, "invalid `max_seqs`"),
        (lambda _: Runner(MODEL, imatrix="a"), hanzo_engine.InvalidRequestError, "give `in_situ_quant`"),
        (lambda _: Runner(MODEL, prefill_chunk=0), hanzo_engine.InvalidRequestError, "at least 1"),
        (lambda _: Runner(MODEL, token_source="hf_x"), hanzo_engine.InvalidRequestError, "literal:TOKEN"),
        (lambda _: Runner(MODEL, context_length=99, max_cache_bytes=1), MemoryError, "not enough memory"),
        (lambda runner: runner.chat("a", temprature=1), TypeError, "did you mean `temperature`"),
        (lambda runner: runner.chat("a", temperature=math.nan), ValueError, "`temperature`"),
        (lambda runner: runner.chat_stream("a", top_p=2), hanzo_engine.InvalidRequestError, "`top_p`"),
        (lambda runner: runner.chat([{"role": "user", "content": b"a"}]), hanzo_engine.InvalidRequestError, "bytes"),
        (lambda runner: runner.chat_batch("a"), TypeError, "not one string"),
        (lambda runner: runner.complete(["a", "b"]), hanzo_engine.InvalidRequestError, "complete_batch"),
        (lambda runner: runner.detokenize([-1]), hanzo_engine.InvalidRequestError, "`tokens`"),
        (lambda runner: runner.score("a"), hanzo_engine.InvalidRequestError, "no token to score"),
    ],
)
def test_errors_are_ordinary_and_name_the_cause(runner, call, kind, words):
    with pytest.raises(kind, match=words):
        call(runner)


def test_a_gguf_file_is_described_even_if_it_cannot_run(tmp_path):
    def text(value):
        return struct.pack("<Q", len(value)) + value.encode()

    numbers = {"general.file_type": 15, "walrus9.block_count": 3, "walrus9.context_length": 77}
    header = (
        b"GGUF" + struct.pack("<IQQ", 3, 1, 4) + text("general.architecture") + struct.pack("<I", 8) + text("walrus9")
    )
    header += b"".join(text(key) + struct.pack("<II", 4, value) for key, value in numbers.items())
    path = tmp_path / "model.bin"
    path.write_bytes(header + text("a") + struct.pack("<IQIQ", 1, 256, 12, 0) + bytes(200))
    assert is_gguf_file(path) and not any(map(is_gguf_file, [tmp_path, __file__, "absent.gguf"]))
    metadata = GGUFReader(path).read_metadata()
    assert set(metadata) == set(hanzo_engine.GGUFMetadata.__annotations__)
    assert [metadata[key] for key in ["architecture", "context_length", "num_layers", "quantization_type"]] == [
        "walrus9",
        77,
        3,
        "Q4_K_M",
    ]
    assert metadata["metadata"]["general.file_type"] == 15
    with pytest.raises(hanzo_engine.ModelLoadError, match="walrus9"):
        Runner(Which.GGUF(tmp_path, "model.bin"))
    with pytest.raises(hanzo_engine.ModelLoadError, match="not a GGUF file"):
        GGUFReader(__file__).read_metadata()


def test_the_phases_in_the_stats_add_up_to_no_more_time_than_has_passed():
    started = time.perf_counter()
    with Runner(MODEL, in_situ_quant=8, cache_type="q8") as own:
        assert own.complete("The capital of France is", max_tokens=8, temperature=0).startswith(" Paris")
        stats = own.stats()
    phases = [stats.computing_seconds, stats.sampling_seconds, stats.scheduling_seconds]
    assert min(phases) > 0 and sum(phases) < time.perf_counter() - started


def test_speculative_decoding_is_on_by_default_and_changes_no_text(runner):
    prompt, options = " The tide comes in and the tide goes out." * 5, {"seed": 1, "max_tokens": 60}
    plain, before = Runner(MODEL, in_situ_quant=8, speculative="off"), runner.stats().accepted_guesses
    drafted = Runner(MODEL, in_situ_quant=8, draft_model=MODEL, speculative_gamma=3)
    assert (
        runner.complete(prompt, **options) == plain.complete(prompt, **options) == drafted.complete(prompt, **options)
    )
    assert runner.stats().accepted_guesses > before and plain.stats().guessed_tokens == 0
