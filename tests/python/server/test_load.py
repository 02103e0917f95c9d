"""Concurrent clients, hang-ups, limits and shutdown."""

import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest

from support import CHAT, COMPLETIONS, MODEL, Server, assert_error, eventually, user

ENDLESS = {"prompt": "a", "max_tokens": 8000, "ignore_eos": True}


@pytest.fixture(scope="module")
def small_server():
    flags = ["--isq=8", "--max-seqs=2", "--max-requests=3", "--request-timeout=1", "--prefix-cache-n=0"]
    with Server.of_model(*flags, "--speculative=off", KEEP_ALIVE_INTERVAL="20") as server:
        yield server


def wait_until_idle(server):
    names = ["requests_in_flight", "requests_running", "requests_waiting", "cache_used_bytes"]
    eventually(lambda: not any(map(server.metric, names)), 20)


def test_64_clients_get_the_answers_that_they_get_alone(server):
    def answer(n):
        text = f"Tell me about the number {n}. " * (1 + n % 4)
        return server.chat(text, temperature=n % 2, seed=n, max_tokens=6 + n % 7, logprobs=True).json["choices"]

    alone = [answer(n) for n in range(64)]
    resident = []
    for _ in range(4):
        with ThreadPoolExecutor(64) as pool:
            batched = pool.map(answer, range(64))
            assert server.send("/health").status == 200
            assert list(batched) == alone
        resident.append(server.resident_mib())
    assert resident[-1] < resident[1] + 30, resident
    assert server.metric("time_to_first_token_seconds_count") >= 320 and server.metric("tokens_per_second_sum") > 0
    assert server.metric("step_seconds_total") > 0
    assert server.metric("parallel_jobs_total") > 0 and server.metric("parallel_seconds_total") > 0


@pytest.mark.parametrize("stream", [False, True])
def test_a_hang_up_ends_the_work_wherever_it_is(small_server, stream):
    before = small_server.metric("computed_tokens_total")
    with small_server.begin(COMPLETIONS, {"prompt": [7] * 8000, "stream": stream}):
        eventually(lambda: small_server.metric("computed_tokens_total") > before)
    wait_until_idle(small_server)
    assert small_server.metric("computed_tokens_total") < before + 2000

    alone = small_server.chat().json["choices"]
    before = small_server.metric("generated_tokens_total")
    with small_server.begin(COMPLETIONS, ENDLESS | {"stream": stream}):
        with small_server.begin(COMPLETIONS, ENDLESS | {"stream": stream}):
            eventually(lambda: small_server.metric("requests_running") == 2)
            with small_server.begin(CHAT, {"messages": user("queued"), "stream": stream}):
                eventually(lambda: small_server.metric("requests_waiting") == 1)
                full = small_server.chat()
                assert_error(full, 429, "queue is full")
                assert full.getheader("retry-after") == "1"
                for path in ["/tokenize", "/detokenize", "/apply-template", "/v1/messages/count_tokens"]:
                    assert small_server.send(path, {"content": "a", "tokens": [7], "messages": user("a")}).status == 429
            eventually(lambda: small_server.metric("requests_waiting") == 0, 20)
        eventually(lambda: small_server.metric("requests_running") == 1, 20)
        assert small_server.chat().json["choices"] == alone
    wait_until_idle(small_server)
    assert small_server.metric("generated_tokens_total") < before + 4000


def test_a_silent_stream_is_kept_alive(small_server):
    assert small_server.send(COMPLETIONS, {"prompt": [7] * 600, "max_tokens": 1, "stream": True}).text.startswith(":")


@pytest.mark.parametrize(("path", "event"), [("/v1/responses", "response.in_progress"), ("/v1/messages", "ping")])
def test_an_agents_stream_is_kept_alive_by_events(small_server, path, event):
    text = "owl " * 600
    body = {"input": text, "messages": user(text), "max_tokens": 1, "stream": True}
    assert small_server.send(path, body).text.count(f"event: {event}\n") > 1


def test_bodies_in_flight_share_a_bounded_memory(server):
    """Each body is 400 kB, and counts for the 78 MB that so many lists may take."""
    body = {"input": "a", "max_tokens": 8000, "ignore_eos": True, "metadata": {"a": [[]] * 100_000}}
    with ExitStack() as running:
        for count in range(1, 5):
            running.enter_context(server.begin("/v1/responses", body))
            eventually(lambda count=count: server.metric("requests_running") == count)
        assert_error(server.send("/v1/responses", body), 429, "queue is full")
        assert server.chat(max_tokens=1).status == 200
    eventually(lambda: server.metric("request_memory_bytes") == 0)


def test_a_slow_client_is_dropped(small_server):
    with small_server.connect() as slow_headers, small_server.connect() as slow_body:
        slow_headers.sendall(b"POST /tokenize HTTP/1.1\r\nHo")
        slow_body.sendall(b"POST /tokenize HTTP/1.1\r\nHost: localhost\r\nContent-Length: 9\r\n\r\n{")
        assert slow_body.recv(100).startswith(b"HTTP/1.1 408")
        assert slow_headers.recv(100) == b""


def test_sigterm_finishes_running_requests():
    with Server.of_model("--speculative=off") as server, server.connect(), ThreadPoolExecutor() as pool:
        running = pool.submit(server.chat, max_tokens=100, ignore_eos=True)
        eventually(lambda: server.metric("requests_running"))
        server.process.send_signal(signal.SIGTERM)
        assert running.result().json["usage"]["completion_tokens"] == 100
        assert server.process.wait(20) == 0


def test_models_are_loaded_and_unloading_drains_then_frees():
    with Server.of_model("--alias=first") as server, ThreadPoolExecutor() as pool:
        one = server.resident_mib()
        assert_error(server.send("/v1/models/load", {"model_id": MODEL, "name": "first"}), 409)
        assert_error(server.send("/v1/models/load", {"model_id": "/no/such/folder"}), 404, "no such file")
        assert server.send("/v1/models/load", {"model": MODEL, "speculative": "off"}).json["id"] == MODEL
        assert [model.id for model in server.client.models.list()] == ["first", MODEL]
        assert server.client.models.retrieve(MODEL).context_length == 8192
        assert server.chat(model="default").json["model"] == "first"
        assert_error(server.chat(model="third"), 404, "use one of first", "model")
        assert server.resident_mib() > one + 250

        running = pool.submit(server.chat, model=MODEL, max_tokens=100, ignore_eos=True)
        eventually(lambda: server.metric("requests_running"))
        assert server.send("/v1/models/unload", {"model": MODEL}).status == 200
        assert server.resident_mib() < one + 80
        assert running.result().json["usage"]["completion_tokens"] == 100

        server.send("/v1/models/unload", {"model": "first"})
        assert_error(server.send("/health"), 503)
        assert_error(server.chat(), 503, "no model")
