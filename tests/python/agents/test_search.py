"""Web search, against a stand-in that answers as SearXNG's and Brave's documentation says, and has the pages too."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, urlsplit

import pytest
from anthropic.types import Message
from openai.types.responses import Response

from hanzo_engine import Runner, Toolbox
from support import MODEL, Server, assert_error, user

QUESTION = "When is high tide in Brest?"
PAGE = (
    "<title>Tides</title><script>var tide = 'Brest';</script><nav>Brest menu</nav>"
    + "<p>Gulls follow the boats home in the evening, as they always have.</p>" * 2000
    + "<p>High tide in <b>Brest</b> is at 16:40 by the café &amp; quay.</p>"
)


class Web(BaseHTTPRequestHandler):
    def do_GET(self):
        url, here = urlsplit(self.path), self.server.url
        self.server.requests.append((url.path, parse_qs(url.query)))
        pages = [{"url": f"{here}/tides", "title": "Tides"}, {"url": f"{here}/gone", "title": "Port"}]
        if url.path == "/search":
            self.reply(json.dumps({"results": [page | {"content": "Brest is a port."} for page in pages]}))
        elif url.path == "/brave" and self.headers["X-Subscription-Token"] == "key":
            results = [page | {"description": "<strong>Brest</strong> is a port."} for page in pages]
            self.reply(json.dumps({"type": "search", "web": {"type": "search", "results": results}}))
        elif url.path == "/tides":
            self.reply(PAGE, "text/html; charset=iso-8859-1")
        else:
            self.send_error(403)

    def reply(self, text, kind="application/json"):
        self.send_response(200)
        self.send_header("Content-Type", kind)
        self.end_headers()
        self.wfile.write(text.encode("latin-1"))

    def log_message(self, *_):
        pass


@pytest.fixture(scope="module")
def web():
    with ThreadingHTTPServer(("127.0.0.1", 0), Web) as web:
        web.url, web.requests = f"http://127.0.0.1:{web.server_port}", []
        threading.Thread(target=web.serve_forever).start()
        yield web
        web.shutdown()


@pytest.fixture(scope="module")
def searching(web):
    with Server.of_model(
        "--isq=8", f"--search=searxng:{web.url}", "--allow-private-urls", "--max-tool-rounds=1"
    ) as server:
        yield server


def test_a_chat_reads_the_pages_and_cites_them(searching, web):
    fields = {"web_search_options": {"search_context_size": "low"}, "max_tokens": 30} | searching.scripted(
        "At 16:40 [1]."
    )
    response = searching.chat(QUESTION, **fields).json
    message = response["choices"][0]["message"]
    assert ("/search", {"q": [QUESTION], "format": ["json"]}) in web.requests
    quotes = message["tool_runs"][0]["output"]
    assert "High tide in Brest is at 16:40 by the café & quay." in quotes and "Brest is a port." in quotes
    assert "var tide" not in quotes and "menu" not in quotes and response["usage"]["prompt_tokens"] < 1300
    citation = {"url": f"{web.url}/tides", "title": "Tides", "start_index": 9, "end_index": 12}
    assert message["annotations"] == [{"type": "url_citation", "url_citation": citation}]
    events = searching.events("/v1/chat/completions", {"messages": user(QUESTION)} | fields)
    assert events[-2]["choices"][0]["delta"]["annotations"] == message["annotations"]
    assert "tool_runs" not in searching.chat(QUESTION).json["choices"][0]["message"]


def test_responses_and_messages_show_the_search(searching, web):
    request = {"model": "default", "extra_body": {"temperature": 0, "max_tokens": 60}}
    tool = {"type": "web_search", "search_context_size": "low"}
    with searching.client.responses.stream(
        input=QUESTION, tools=[tool], tool_choice={"type": "web_search_preview"}, **request
    ) as stream:
        *_, last = stream
    search, answer = Response.model_validate(last.response.to_dict(warnings=False)).output
    assert (
        search.action.query
        and search.action.sources[0].url == answer.content[0].annotations[0].url == f"{web.url}/tides"
    )

    request |= {"max_tokens": 60, "tools": [{"type": "web_search_20250305", "name": "web_search"}]}
    with searching.anthropic.messages.stream(
        messages=user(QUESTION), tool_choice={"type": "tool", "name": "web_search"}, **request
    ) as stream:
        message = Message.model_validate(stream.get_final_message().to_dict())
    use, result, answer = message.content
    assert (use.type, result.content[0].title, answer.citations[0].url) == (
        "server_tool_use",
        "Tides",
        f"{web.url}/tides",
    )
    turns = [*user(QUESTION), {"role": "assistant", "content": message.to_dict()["content"]}, *user("And?")]
    assert searching.anthropic.messages.count_tokens(model="default", messages=turns).input_tokens > 200


@pytest.mark.parametrize(("key", "words"), [("key", "Brest is a port."), ("wrong", "Error: Brave failed")])
def test_brave_and_no_private_page_by_default(web, monkeypatch, key, words):
    monkeypatch.setenv("BRAVE_API_KEY", key)
    web.requests.clear()
    with Runner(MODEL, search=f"brave:{web.url}/brave") as runner:
        [run] = runner.chat(QUESTION, web_search_options={}, max_tokens=1).tool_runs
    assert words in run.output and web.requests == [("/brave", {"q": [QUESTION]})]


def test_a_function_as_the_provider(runner):
    toolbox = Toolbox(search=lambda query: [{"url": "https://sea.example/", "text": f"{query} At 16:40."}])
    reply = runner.chat(QUESTION, toolbox=toolbox, web_search_options={}, max_tokens=4, temperature=0)
    assert f"{QUESTION} At 16:40." in reply.tool_runs[0].output
    assert [citation.url for citation in reply.citations] == ["https://sea.example/"]


def test_it_is_off_without_a_provider(server):
    assert_error(server.chat(web_search_options={}), 400, "no search provider", "web_search_options")
