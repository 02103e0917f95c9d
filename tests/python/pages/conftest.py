"""A page in Chromium, for the tests of the chat page and the API docs."""

import re

import pytest
from playwright.sync_api import expect, sync_playwright
from scripted_server import ScriptedServer

from support import TESTS, program

expect.set_options(timeout=60_000)


@pytest.fixture(scope="module")
def browser():
    """Its microphone hears a recording, over and over."""
    heard = TESTS / "expected/speech/microphone.wav"
    microphone = [
        "--use-fake-ui-for-media-stream",
        "--use-fake-device-for-media-stream",
        f"--use-file-for-fake-audio-capture={heard}",
    ]
    chromium = program("chromium", "chromium-browser", "google-chrome")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=["--disable-quic", *microphone])


@pytest.fixture
def page(browser):
    """A page that, with any other tabs, must raise no error and ask for nothing but the test's own server."""
    context, problems = browser.new_context(viewport={"width": 1100, "height": 800}), []
    context.route(
        re.compile(r"^(?!http://127\.0\.0\.1:)"), lambda route: (problems.append(route.request.url), route.abort())
    )
    context.on("weberror", lambda error: problems.append(error.error))
    context.on(
        "dialog", lambda dialog: dialog.accept() if dialog.type == "confirm" else problems.append(dialog.dismiss())
    )
    yield context.new_page()
    context.close()
    assert not problems


@pytest.fixture
def scripted(server):
    with ScriptedServer(server.url) as scripted:
        yield scripted
