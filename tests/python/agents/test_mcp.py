"""MCP both ways, against the `mcp` package."""

import asyncio
import json
import re
import socket
import subprocess
import sys
from pathlib import Path

import httpx2
import mcp
import numpy as np
import pytest
from mcp.client.streamable_http import streamable_http_client

from hanzo_engine import ModelLoadError, Runner, Toolbox
from support import EMBEDDER, MODEL, Server, eventually, user

HARBOUR = str(Path(__file__).with_name("harbour.py"))
STDIO = {"command": sys.executable, "args": [HARBOUR], "env": {"GIVEN": "${ABSENT:-yes}"}}
TIDE = "High tide in Brest is at 16:40."


def call(runner, name, timeout=60):
    toolbox = Toolbox(max_rounds=1, timeout=timeout)
    [run] = runner.chat("Go.", tool_choice=name, toolbox=toolbox, temperature=0, max_tokens=60).tool_runs
    return run


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] != "Z"
    except (FileNotFoundError, ProcessLookupError):
        return False


def test_a_server_on_stdio_may_fail_die_and_stall(monkeypatch):
    monkeypatch.setenv("SECRET", "kept")
    with Runner(MODEL, mcp_client_config={"mcpServers": {"sea": STDIO}}) as runner:
        assert "Gives the time of high tide" in runner.apply_chat_template("Go.")
        assert call(runner, "sea_tide").output == TIDE
        first, *variables = call(runner, "sea_process").output.split()
        assert variables == ["yes", "None"]
        for name, timeout, words in [("fail", 60, "is closed"), ("die", 60, "`sea` is not answering")]:
            run = call(runner, f"sea_{name}", timeout)
            assert run.is_error and words in run.output
        second = call(runner, "sea_process").output.split()[0]
        assert is_running(second) and not is_running(first)
        assert call(runner, "sea_stall", 0.2).output == "Error: it gave no answer within 0.2 s"
        assert call(runner, "sea_cancellations").output == "cancelled: ['stall']"
    eventually(lambda: not is_running(second))


def test_a_server_on_http_in_mistral_rs_format(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    source = {"type": "Http", "url": f"http://127.0.0.1:{port}/mcp", "timeout_secs": 20}
    servers = [{"name": "Harbour", "tool_prefix": "sea", "source": source}, {"enabled": False, "source": {}}]
    (config := tmp_path / "mcp.json").write_text(json.dumps({"servers": servers, "auto_register_tools": True}))
    with (log := tmp_path / "log").open("w") as file:
        process = subprocess.Popen([sys.executable, HARBOUR, str(port)], stderr=file)
    try:
        eventually(lambda: "running on" in log.read_text())
        with Runner(MODEL, mcp_client_config=config) as runner:
            assert call(runner, "sea_tide").output == TIDE
            process.kill()
            process.wait()
            assert call(runner, "sea_tide").is_error
    finally:
        process.kill()
        process.wait()


def test_a_server_that_cannot_start_says_why():
    broken = {"command": sys.executable, "args": ["-c", "exit('no such harbour')"]}
    with pytest.raises(ModelLoadError, match=r"MCP server `sea`.*no such harbour"):
        Runner(MODEL, mcp_client_config={"mcpServers": {"sea": broken}})


def test_every_api_shows_the_calls_and_a_killed_engine_leaves_no_server(tmp_path):
    (config := tmp_path / "mcp.json").write_text(json.dumps({"mcpServers": {"sea": STDIO}}))
    with Server.of_model("--mcp-client-config", config, "--max-tool-rounds=1") as server:
        request = {"model": "default", "extra_body": {"temperature": 0, "max_tokens": 60}}
        choice = {"type": "function", "name": "sea_tide"}
        with server.client.responses.stream(input="Go.", tool_choice=choice, **request) as stream:
            *_, last = stream
        item = last.response.output[0]
        assert (item.type, item.server_label, item.output) == ("mcp_call", "sea", TIDE)
        choice = {"type": "tool", "name": "sea_process"}
        with server.anthropic.beta.messages.stream(
            messages=user("Go."), tool_choice=choice, max_tokens=60, **request
        ) as stream:
            use, result, *_ = stream.get_final_message().content
        assert (use.type, result.type, result.tool_use_id) == ("mcp_tool_use", "mcp_tool_result", use.id)
        pid = result.content[0].text.split()[0]
        assert is_running(pid)
    eventually(lambda: not is_running(pid))


@pytest.fixture(scope="module")
def offering(tmp_path_factory):
    config = tmp_path_factory.mktemp("mcp") / "engine.toml"
    config.write_text(f'[model]\nmodel_id = "{MODEL}"\n[server]\nport = 0\nmcp_port = 0\napi_key = "secret"\n')
    with Server("from-config", "-f", config, key="secret") as server:
        server.mcp_url = re.search(r"MCP is at (\S+)", server.log.read_text())[1]
        yield server


def test_the_models_are_offered_as_tools(offering):
    async def use():
        http = httpx2.AsyncClient(headers={"authorization": "Bearer secret"}, timeout=300, trust_env=False)
        async with http, mcp.Client(streamable_http_client(offering.mcp_url, http_client=http)) as client:
            assert [tool.name for tool in (await client.list_tools()).tools] == ["chat"]
            result = await client.call_tool("chat", {"prompt": "Hello", "max_tokens": 8, "temperature": 0})
            assert result.content[0].text == offering.chat("Hello").json["choices"][0]["message"]["content"]
            result = await client.call_tool("chat", {"prompt": "Hello", "temperature": 9})
            assert result.is_error and "temperature" in result.content[0].text

            assert offering.send("/v1/models/load", {"model_id": EMBEDDER}).status == 200
            assert [tool.name for tool in (await client.list_tools()).tools] == ["chat", "embed"]
            vectors = (await client.call_tool("embed", {"input": ["tide"]})).structured_content["embeddings"]
            assert np.allclose(
                vectors, [offering.client.embeddings.create(model=EMBEDDER, input="tide").data[0].embedding]
            )

    asyncio.run(use())


def test_the_mcp_port_has_the_same_rules(offering):
    def status(**headers):
        ping = {"jsonrpc": "2.0", "id": 1, "method": "tools/list"}
        headers["accept"] = "application/json, text/event-stream"
        return httpx2.post(offering.mcp_url, json=ping, headers=headers, trust_env=False).status_code

    key = {"x-api-key": "secret"}
    assert (status(**key), status()) == (200, 401)
    assert status(**key, origin="https://a.example") == status(**key, host="a.example") == 403
