"""Recording and attaching sound on the chat page."""

import re

from actions import exchange, picture, press
from playwright.sync_api import expect

from support import RECORDING, WHISPER, Server


def record(page, seconds):
    press(page, "Record")
    expect(page.get_by_role("button", name="Record", exact=True)).to_have_attribute("aria-pressed", "true")
    page.wait_for_timeout(1000 * seconds)
    press(page, "Record")


def test_a_model_that_hears_is_sent_recordings_and_they_are_kept(page, scripted):
    page.goto(scripted.page)
    record(page, 0.3)
    expect(page.locator("#attached audio")).to_have_count(1)
    page.locator("#sound-files").set_input_files(RECORDING)
    expect(page.locator("#attached audio")).to_have_count(2)
    page.set_viewport_size({"width": 360, "height": 740})
    assert page.evaluate("document.body.scrollWidth <= 360")
    picture(page, "recordings")
    *recordings, _ = exchange(page, scripted, "Listen", "Heard").messages[0]["content"]
    assert [part["audio_url"]["url"].split(";")[0] for part in recordings] == ["data:audio/webm", "data:audio/mpeg"]
    page.reload()
    expect(page.locator(".user audio")).to_have_count(2)


def test_for_a_model_that_does_not_hear_what_the_browser_records_is_transcribed(page):
    with Server.of_model("--ui") as server:
        server.send("/v1/models/load", {"model_id": WHISPER})
        page.goto(f"{server.url}/ui/")
        record(page, 5)
        expect(page.get_by_label("Message")).to_have_value(re.compile("park", re.IGNORECASE))
        page.locator("#sound-files").set_input_files({"name": "a.mp3", "mimeType": "audio/mpeg", "buffer": b"no" * 99})
        expect(page.get_by_role("alert")).to_contain_text("WAV, MP3")
        expect(page.get_by_label("Message")).to_have_value(re.compile("park", re.IGNORECASE))
