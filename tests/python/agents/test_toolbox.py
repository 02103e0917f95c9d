"""Python functions that the engine runs, and the disk prefix cache."""

import asyncio
import threading
from typing import Literal

import pytest

from hanzo_engine import AsyncRunner, InvalidRequestError, Runner, Toolbox
from support import MODEL, Server, assert_error, eventually, user

OPTIONS = {"tool_choice": "tide", "temperature": 0, "max_tokens": 60}


def tide(port: Literal["Brest"]) -> dict:
    """Gives the time of high tide."""
    return {"port": port, "time": "16:40"}


def outputs(runner, function, **settings):
    reply = runner.chat("When is high tide?", toolbox=Toolbox([function], max_rounds=1, **settings), **OPTIONS)
    assert reply and not reply.tool_calls
    return [(run.output, run.is_error) for run in reply.tool_runs]


def test_a_function_is_run_and_leaves_no_thread(runner):
    assert outputs(runner, tide) == [('{"port":"Brest","time":"16:40"}', False)]
    toolbox = Toolbox([tide], max_rounds=1)
    assert "Gives the time of high tide" in runner.apply_chat_template("When?", toolbox=toolbox)
    [reply] = runner.chat_batch(["When?"], toolbox=toolbox, **OPTIONS)
    with pytest.raises(InvalidRequestError, match="temperature"):
        runner.chat("When?", toolbox=toolbox, temperature=9)
    assert reply.tool_runs and "".join(runner.chat_stream("When?", toolbox=toolbox, max_tokens=4))
    eventually(lambda: all(thread.name != "hanzo-engine-tool" for thread in threading.enumerate()))


def test_errors_lateness_and_vetoes_go_to_the_model(runner):
    def tide():
        raise SystemExit("the harbour is closed")

    assert outputs(runner, tide) == [("Error: SystemExit: the harbour is closed", True)]
    seen = []
    [(output, is_error)] = outputs(runner, tide, approve=seen.append)
    assert [call.name for call in seen] == ["tide"] and is_error and "did not allow" in output
    released = threading.Event()

    def tide():
        released.wait()

    assert outputs(runner, tide, timeout=0.1) == [("Error: it gave no answer within 0.1 s", True)]
    released.set()
    with pytest.raises(InvalidRequestError, match="Toolbox"):
        runner.chat("When?", toolbox=[tide])


def test_async_functions_run_on_the_callers_loop(runner):
    async def tide() -> str:
        return threading.current_thread().name

    async def ask():
        async with AsyncRunner(MODEL) as runner:
            toolbox = Toolbox([tide], approve=lambda _: asyncio.sleep(0, True), max_rounds=1)
            return await runner.chat("When?", toolbox=toolbox, **OPTIONS)

    assert asyncio.run(ask()).tool_runs[0].output == "MainThread"
    assert outputs(runner, tide) == [("hanzo-engine-tool", False)]


def test_a_system_prompt_survives_a_killed_server(tmp_path):
    system = [{"role": "system", "content": "The tide turns at noon. " * 80}]
    with Server.of_model("--prefix-cache-dir", tmp_path) as server:
        first = server.chat(messages=system + user("When?")).json
        loading = {"model_id": MODEL, "name": "other", "prefix_cache_dir": str(tmp_path)}
        assert_error(server.send("/v1/models/load", loading), 400, "only the operator", "prefix_cache_dir")
    with Runner(MODEL, prefix_cache_dir=tmp_path) as runner:
        reply = runner.chat(system + user("When?"), temperature=0, max_tokens=8)
    assert reply == first["choices"][0]["message"]["content"]
    assert reply.usage.prompt_tokens_details.cached_tokens >= reply.usage.prompt_tokens - 16 > 400
