"""Chatting, editing and exporting on the chat page, and sending a request from the API docs."""

import json
import re

import pytest
from actions import (
    configure,
    exchange,
    expect_chat,
    next_reply,
    picture,
    press,
    say,
)
from playwright.sync_api import expect

from support import MODEL, Server, eventually, png, run


def test_a_chat_is_streamed_kept_and_deleted(page, server):
    page.goto(f"{server.url}/ui")
    expect(page.get_by_label("Model", exact=True)).to_have_value(MODEL)
    picture(page, "welcome")
    configure(page, temperature="0", max_tokens="7", system="Be brief.")
    with page.expect_request("**/chat/completions") as sent:
        say(page, "What is the capital of France?")
    body = sent.value.post_data_json
    assert (body["temperature"], body["max_tokens"], body["messages"][0]["content"]) == (0, 7, "Be brief.")
    expect(page.locator(".assistant footer")).to_contain_text(re.compile(r"7 tokens · [\d.]+ tokens/s · cut off"))
    expect(page.get_by_role("button", name="Send")).to_be_visible()

    page.reload()
    page.get_by_role("button", name="What is the capital of France?", exact=True).click()
    expect(page.locator(".content")).to_contain_text("Paris")
    page.get_by_role("button", name="Try again").click()
    expect(page.locator(".versions")).to_contain_text("2 of 2")
    expect(page.locator(".message")).to_have_count(2)
    page.get_by_role("button", name="Delete").click()
    expect(page.locator(".message, #history li")).to_have_count(0)


def test_stop_ends_the_work_and_keeps_the_text(page, server):
    page.goto(f"{server.url}/ui/")
    configure(page, temperature="0")
    say(page, "Write a very long story about a lighthouse.")
    expect(page.locator(".content")).not_to_be_empty()
    page.get_by_role("button", name="Stop").click()
    expect(page.locator(".assistant footer")).to_contain_text("stopped")
    expect(page.locator(".content")).not_to_be_empty()
    eventually(lambda: server.metric("requests_running") == 0, 5)


def test_a_refused_message_is_not_lost_and_a_key_and_a_model_can_be_chosen(page):
    with Server.of_model("--ui", "--api-key=k", key="k") as server:
        server.send("/v1/models/load", {"model_id": MODEL, "name": "second"})
        page.goto(f"{server.url}/ui/")
        say(page, "Hello")
        expect(page.get_by_role("alert")).to_contain_text("API key")
        expect(page.get_by_label("Message")).to_have_value("Hello")
        configure(page, key="k", max_tokens="2")
        page.get_by_label("Model", exact=True).select_option("second")
        page.get_by_role("button", name="Send").click()
        expect(page.locator(".assistant footer")).to_contain_text("2 tokens")
        eventually(lambda: "second: " in server.log.read_text())


def test_images_are_uploaded_pasted_removed_and_kept(page, server, vision_server):
    page.goto(f"{server.url}/ui/")
    expect(page.get_by_label("Model", exact=True)).to_have_value(MODEL)
    expect(page.get_by_role("button", name="Image")).to_be_hidden()

    page.goto(f"{vision_server.url}/ui/")
    configure(page, temperature="0", max_tokens="8")
    with page.expect_file_chooser() as chooser:
        page.get_by_role("button", name="Image").click()
    files = {"red.png": png("red"), "notes.png": b"not an image"}
    chooser.value.set_files([{"name": name, "mimeType": "image/png", "buffer": data} for name, data in files.items()])
    expect(page.get_by_role("alert")).to_contain_text("notes.png")
    paste = """(box, bytes) => {
        const clipboardData = new DataTransfer();
        const padded = [new Uint8Array(bytes), new Uint8Array(500000)];
        clipboardData.items.add(new File(padded, "a.png", { type: "image/png" }));
        box.dispatchEvent(new ClipboardEvent("paste", { clipboardData }));
    }"""
    page.get_by_label("Message").evaluate(paste, list(png("green", (3000, 2000))))
    expect(page.locator("#attached img")).to_have_count(2)
    picture(page, "attached")
    page.get_by_role("button", name="Remove this image").first.click()
    say(page, "What colour is this? Answer in one word.")
    expect(page.locator(".content")).to_contain_text(re.compile("green", re.IGNORECASE))
    expect(page.get_by_role("button", name="Send")).to_be_visible()

    page.reload()
    page.get_by_role("button", name=re.compile("^What colour")).click()
    expect(page.locator(".user img")).to_have_js_property("naturalWidth", 2048)
    picture(page, "image")


def test_the_docs_can_send_a_request(page, server):
    page.goto(f"{server.url}/docs")
    page.get_by_text("Turn text into token ids").click()
    page.get_by_role("button", name="Try it out").click()
    page.get_by_role("button", name="Execute").click()
    expect(page.locator(".live-responses-table")).to_contain_text('"tokens"')
    picture(page, "docs")


def test_an_earlier_message_is_edited_in_a_new_chat_and_back_returns_to_the_old(page, scripted):
    page.goto(scripted.page)
    for question, answer in [("One", "1"), ("Two", "2"), ("Three", "3")]:
        exchange(page, scripted, question, answer)
    original = page.url
    page.get_by_role("button", name="Edit").nth(1).click()
    expect(page.get_by_label("Message")).to_have_value("Two")
    expect(page.get_by_label("Message")).to_be_focused()
    assert exchange(page, scripted, "Deux", "II").texts == ["One", "1", "Deux"]
    edited = page.url

    page.go_back()
    expect_chat(page, "One", "1", "Two", "2", "Three", "3")
    assert page.url == original != edited
    expect(page).to_have_title("One")
    other = page.context.new_page()
    other.goto(edited)
    expect_chat(other, "One", "1", "Deux", "II")


def test_an_exported_chat_loads_in_the_terminal(page, scripted, tmp_path):
    page.goto(scripted.page)
    configure(page, system="Be brief.")
    exchange(page, scripted, "Où?", "Ici")
    with page.expect_download() as download:
        press(page, "Export")
    download.value.save_as(tmp_path / "exported.json")
    run("run", MODEL, stdin=f"/load {tmp_path / 'exported.json'}\n/save {tmp_path / 'saved.json'}")
    saved = json.loads((tmp_path / "saved.json").read_bytes())
    assert saved == json.loads((tmp_path / "exported.json").read_bytes())
    assert [message["content"] for message in saved["messages"]] == ["Be brief.", "Où?", "Ici"]


def test_a_phone_sized_page_works_by_keyboard_alone(page, scripted):
    def tab_to(name):
        target = page.get_by_role("button", name=name, exact=True)
        for _ in range(30):
            page.keyboard.press("Tab")
            if target.evaluate("(button) => button === document.activeElement"):
                return page.keyboard.press("Enter")
        pytest.fail(f"Tab never reaches {name}")

    page.set_viewport_size({"width": 320, "height": 600})
    page.goto(scripted.page)
    expect(page.get_by_label("Message")).to_be_editable()
    expect(page.get_by_label("Message")).to_be_focused()
    page.keyboard.type("One\n")
    next_reply(page, scripted).say("Half")
    expect_chat(page, "One", "Half")
    page.keyboard.press("Escape")
    expect(page.locator("footer")).to_contain_text("stopped")
    assert page.evaluate("document.body.scrollWidth <= 320")

    tab_to("Show chats")
    expect(page.get_by_role("button", name="New chat")).to_be_focused()
    page.keyboard.press("Enter")
    expect_chat(page)
    tab_to("Show chats")
    tab_to("One")
    expect_chat(page, "One", "Half")
    tab_to("Edit")
    expect(page.get_by_label("Message")).to_have_value("One")
