"""The chat page and the API docs in Chromium. Set SCREENSHOTS to a folder to keep pictures of them."""

import json
import os
import re

import pytest
from playwright.sync_api import expect, sync_playwright

from support import MODEL, TESTS, Server, eventually, png, program

RICH = """## Tides
They come from the **Moon's** pull, *mostly*; see [a table](https://example.com/t) or `tide_times()`.

1. High water
   - twice a day
2. Low water

```python
print("<b>high</b>")
```

| Port | Range |
|---|---|
| Fundy | 16 m |

> <img src=x onerror=alert(1)> <script>alert(2)</script> [run](javascript:alert(3)) ![pixel](https://example.com/p.png)
"""
expect.set_options(timeout=60_000)


@pytest.fixture(scope="module")
def browser():
    chromium = program("chromium", "chromium-browser", "google-chrome")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=["--disable-quic"])


@pytest.fixture
def page(browser):
    """A page that must raise no error and ask for nothing but the test's own server."""
    context, problems = browser.new_context(viewport={"width": 1100, "height": 800}), []
    context.route(
        re.compile(r"^(?!http://127\.0\.0\.1:)"), lambda route: (problems.append(route.request.url), route.abort())
    )
    page = context.new_page()
    page.on("pageerror", lambda error: problems.append(error))
    page.on("dialog", lambda dialog: dialog.accept() if dialog.type == "confirm" else problems.append(dialog.dismiss()))
    yield page
    context.close()
    assert not problems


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
    expect(page.get_by_role("button", name="Try again")).to_be_visible()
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


def test_markdown_is_rendered_and_html_stays_text(page, server):
    page.goto(f"{server.url}/ui/")
    answer_with(page, content=RICH, reasoning_content="The Moon, <b>surely</b>.")
    say(page, "Explain <i>tides</i>")
    content = page.locator(".content")
    for selector, text in [
        ("h2", "Tides"),
        ("strong", "Moon's"),
        ("em", "mostly"),
        ("ol ul li", "twice a day"),
        ("pre", 'print("<b>high</b>")'),
    ]:
        expect(content.locator(selector)).to_have_text(text)
    expect(content.locator("td")).to_have_text(["Fundy", "16 m"])
    expect(content).to_contain_text("<script>alert(2)</script>")
    expect(page.locator("#messages :is(img, script, b, i, a:not([href^='https://']))")).to_have_count(0)
    expect(page.get_by_text("The Moon, <b>surely</b>.")).to_be_hidden()
    page.get_by_text("Reasoning", exact=True).first.click()
    expect(page.get_by_text("The Moon, <b>surely</b>.")).to_be_visible()
    picture(page, "light")

    def background():
        return page.evaluate("getComputedStyle(document.body).backgroundColor")

    light = background()
    page.emulate_media(color_scheme="dark")
    assert background() != light
    picture(page, "dark")
    page.get_by_role("button", name="Switch between").click()
    assert background() == light

    page.set_viewport_size({"width": 360, "height": 740})
    assert page.evaluate("[document.body, scroller].every((node) => node.scrollWidth <= 360)")
    picture(page, "phone")
    expect(page.get_by_role("button", name="New chat")).to_be_hidden()
    page.get_by_role("button", name="Show chats").click()
    page.get_by_role("button", name="New chat").click()
    expect(page.locator(".message")).to_have_count(0)


def test_pathological_markdown_is_still_shown(page, server):
    page.goto(f"{server.url}/ui/")
    answer_with(
        page,
        content="\n\n".join(mark * 5000 for mark in ["> ", "- a ", "**a ", "[", "`", "_a ", "|\n", "1. "]) + "\nend",
    )
    say(page, "a")
    expect(page.locator(".content")).to_contain_text("end")


def test_storage_of_version_1_opens(page, server):
    page.goto(f"{server.url}/ui/")
    stored = json.loads((TESTS / "samples/page-storage-v1.json").read_text())
    page.evaluate(
        "(all) => Object.entries(all).forEach(([key, value]) => localStorage.setItem(key, JSON.stringify(value)))",
        stored,
    )
    page.reload()
    page.get_by_role("button", name="How many legs has a crab?", exact=True).click()
    expect(page.locator(".assistant")).to_contain_text(re.compile("Count the claws.*Ten.*41.5 tokens/s"))
    expect(page.locator("html")).to_have_attribute("data-theme", "dark")
    page.get_by_role("button", name="An image", exact=True).click()
    expect(page.locator(".user img")).to_have_js_property("naturalWidth", 1)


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
