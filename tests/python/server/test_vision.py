"""Images through the server and the terminal. Any URL here is that of the test's own server."""

import base64
import contextlib
import functools
import http.server
import json
import threading

import pytest

from support import VISION_MODEL, Server, assert_error, png, run

QUESTION = "What colour is this? Answer in one word."


@pytest.fixture(scope="module")
def server(vision_server):
    return vision_server


@contextlib.contextmanager
def serving(folder):
    """Yields the URL of a folder, and the list of paths that were asked for."""
    asked = []

    class Handler(http.server.SimpleHTTPRequestHandler):
        def handle(self):
            asked.append(self.client_address)
            super().handle()

    with http.server.HTTPServer(("127.0.0.1", 0), functools.partial(Handler, directory=folder)) as mock:
        threading.Thread(target=mock.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{mock.server_port}", asked
        mock.shutdown()


def content(url):
    return [{"type": "text", "text": QUESTION}, {"type": "image_url", "image_url": {"url": url}}]


def answer(response):
    assert response.status == 200, response.text
    return response.json["choices"][0]["message"]["content"].lower()


def test_the_sdk_sends_an_image_and_a_follow_up_is_not_encoded_again(server, client):
    for colour in ["green", "red"]:
        messages = [
            {"role": "user", "content": content(f"data:image/png;base64,{base64.b64encode(png(colour)).decode()}")}
        ]
        first = client.chat.completions.create(model="default", messages=messages, temperature=0, max_tokens=8)
        assert colour in first.choices[0].message.content.lower()
    tiles = server.metric("encoded_tiles_total")
    messages += [first.choices[0].message, {"role": "user", "content": "Are you sure?"}]
    second = client.chat.completions.create(model="default", messages=messages, max_tokens=1)
    assert second.usage.prompt_tokens_details.cached_tokens > first.usage.prompt_tokens - 16
    assert server.metric("encoded_tiles_total") == tiles > 0


def test_by_default_no_file_is_read_and_no_private_address_fetched(server, tmp_path):
    (path := tmp_path / "red.png").write_bytes(png("red"))
    with serving(tmp_path) as (url, asked):
        assert_error(server.chat(content(f"{url}/red.png")), 400, "private address")
    assert not asked
    for name in [str(path), path.as_uri()]:
        assert_error(server.chat(content(name)), 400, "--media-dir", "messages[0].content[1].image_url")
    assert_error(server.chat(content("data:image/png;base64,AAAA")), 400, "not a PNG")


def test_the_operator_can_allow_a_folder_and_private_addresses(tmp_path):
    (media := tmp_path / "media").mkdir()
    for path in [media / "a red.png", tmp_path / "outside.png"]:
        path.write_bytes(png("red"))
    (media / "link.png").symlink_to(tmp_path / "outside.png")
    flags = ["--port=0", "--isq=8", "--max-edge=512", "--allow-private-urls", "--media-dir", media]
    with Server("serve", VISION_MODEL, *flags) as server, serving(media) as (url, _):
        for name in [f"{url}/a%20red.png", (media / "a red.png").as_uri(), "a red.png"]:
            assert "red" in answer(server.chat(content(name)))
        for name in ["../outside.png", "link.png", "absent.png", (tmp_path / "outside.png").as_uri()]:
            assert_error(server.chat(content(name)), 400, "not a file under")


def test_the_terminal_attaches_an_image_and_saves_a_chat_that_the_server_takes(server, tmp_path):
    (path := tmp_path / "my picture.png").write_bytes(png("blue"))
    flags = ["run", VISION_MODEL, "--isq=8", "--max-edge=512", "--temperature=0", "--max-tokens=8"]
    ran = run(*flags, stdin=f"/image '{path}'\n{QUESTION}\n/save {tmp_path}/chat.json\n/image {tmp_path}/absent.png\n")
    assert "blue" in ran.stdout.lower()
    assert ran.returncode == 1 and "absent.png" in ran.stderr
    saved = json.loads((tmp_path / "chat.json").read_text())["messages"]
    assert "blue" in answer(server.chat(messages=saved[:1]))
