"""What a user does on the chat page, and what it then holds. Set SCREENSHOTS to a folder to keep pictures of it."""

import json
import os
import random

from PIL import Image
from playwright.sync_api import expect

from support import eventually


def picture(page, name):
    if folder := os.environ.get("SCREENSHOTS"):
        page.screenshot(path=f"{folder}/{name}.png")


def say(page, text):
    page.get_by_label("Message").fill(text)
    page.keyboard.press("Enter")


def configure(page, **values):
    page.get_by_role("button", name="Settings").click()
    for name, value in values.items():
        page.locator(f"[name={name}]").fill(value)
    picture(page, "settings")
    page.get_by_role("button", name="Done").click()


def answer_with(page, **delta):
    chunk = json.dumps({"choices": [{"delta": delta, "finish_reason": "stop"}]})
    page.route("**/v1/chat/completions", lambda route: route.fulfill(body=f"data: {chunk}\n\ndata: [DONE]\n\n"))


def next_reply(page, scripted):
    """Playwright lets requests through only while it is being called, so the wait is made of calls."""
    eventually(lambda: page.evaluate("true") and not scripted.unclaimed.empty(), 60)
    return scripted.unclaimed.get()


def ask(page, scripted, text):
    say(page, text)
    return next_reply(page, scripted)


def exchange(page, scripted, question, answer):
    reply = ask(page, scripted, question)
    reply.finish(answer)
    expect(page.locator(".content").last).to_have_text(answer)
    expect(page.get_by_role("button", name="Stop")).to_be_hidden()
    return reply


def press(page, name):
    page.get_by_role("button", name=name, exact=True).click()


def expect_chat(page, *texts):
    expect(page.locator(".user, .content")).to_have_text(list(texts))


def second_tab(page):
    other = page.context.new_page()
    other.goto(page.url)
    return other


def stored(page, table):
    """The records in the database itself, once all the writes that have begun have ended."""
    read = """(table) => new Promise((resolve) => {
        indexedDB.open("hanzo-engine").onsuccess = ({ target: { result: database } }) => {
            database.transaction(table).objectStore(table).getAll().onsuccess = ({ target }) => resolve(target.result);
            database.close();
        };
    })"""
    return page.evaluate(read, table)


def attach_photos(page, folder, count):
    """Noise of just under 400 kB, which the page keeps as it is."""
    Image.frombytes("RGB", (360, 360), random.Random(0).randbytes(360 * 360 * 3)).save(folder / "noise.png")
    expect(page.get_by_role("button", name="Image", exact=True)).to_be_visible()
    page.locator("#files").set_input_files([folder / "noise.png"] * count)
    expect(page.locator("#attached img")).to_have_count(count)
