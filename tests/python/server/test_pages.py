"""The chat page and the API docs in Chromium. Set SCREENSHOTS to a folder to keep pictures of them."""

import json
import os
import random
import re

import pytest
from markdown_it import MarkdownIt
from PIL import Image
from playwright.sync_api import expect, sync_playwright
from scripted_server import ScriptedServer

from support import MODEL, RECORDING, TESTS, WHISPER, Server, eventually, png, program, run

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


COMMONMARK = [
    "Setext\n===\n\n# Closed #\n\n***both*** and **bold *in* it**, snake_case_name, 2*3*4",
    "1) one\n\n   more\n2) two\n\n7. seven\n- a\n  > quoted\nlazily\n+ b",
    "    indented code\n\n~~~ js\n``` <b>\n~~~\n\n`` a ` b `` and \\*not\\*",
    "[by reference][r], <https://example.com/a_(b)> and [titled](https://example.com 'T')\n\n[r]: https://example.com/r",
    "hard  \nbreak\\\nsoft\nbreak &copy; &#35; &nonsense; AT&T ~~gone~~",
    "a | b | c\n:- | :-: | -:\n`x\\|y` | *z*\n\n---",
    "<div onclick='x'>\n\ntext <b>typed</b> <!-- c -->",
]


@pytest.mark.parametrize("text", COMMONMARK)
def test_markdown_is_what_another_commonmark_parser_makes_of_it(server, text):
    def normal(html):
        return re.sub(r"\s*(<[^>]+>)\s*", r"\1", html).replace("&quot;", '"').replace(": ", ":").replace("s>", "del>")

    theirs = MarkdownIt("commonmark", {"html": False}).enable(["table", "strikethrough"]).render(text)
    assert normal(server.send("/ui/markdown", text.encode()).text) == normal(theirs)


def test_markdown_makes_no_link_that_runs_and_no_table_without_end(server):
    unsafe = "[a](JavaScript:x) [b](/v1/models) <data:text/html,x> [![c](https://example.com/c.png)](vbscript:x)"
    assert re.findall('href="(.*?)"', server.send("/ui/markdown", unsafe.encode()).text) == [
        "https://example.com/c.png"
    ]
    padded = "|a" * 2000 + "\n" + "|-" * 2000 + "\n" + "x\n" * 2000
    assert len(server.send("/ui/markdown", padded.encode()).text) < 2 * len(padded)


def test_without_the_server_an_answer_is_shown_as_it_is(page, scripted):
    page.goto(scripted.page)
    page.route("**/ui/markdown", lambda route: route.abort())
    exchange(page, scripted, "One", "**<b>1</b>**")


def test_pathological_markdown_is_still_shown(page, server):
    page.goto(f"{server.url}/ui/")
    answer_with(
        page,
        content="\n\n".join(mark * 5000 for mark in ["> ", "- a ", "**a ", "[", "`", "_a ", "|\n", "1. "]) + "\nend",
    )
    say(page, "a")
    expect(page.locator(".content")).to_contain_text("end")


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


def test_two_tabs_keep_each_others_messages(page, scripted):
    page.goto(scripted.page)
    exchange(page, scripted, "One", "1")
    other = second_tab(page)
    expect_chat(other, "One", "1")
    first = ask(page, scripted, "Two")
    second = ask(other, scripted, "Three")
    second.finish("3")
    first.finish("2")
    for tab in [page, other]:
        expect_chat(tab, "One", "1", "Two", "2", "Three", "3")
        expect(tab.get_by_role("button", name="Stop")).to_be_hidden()
    page.reload()
    expect_chat(page, "One", "1", "Two", "2", "Three", "3")
    assert ask(other, scripted, "Four").texts == ["One", "1", "Two", "2", "Three", "3", "Four"]


def test_two_tabs_keep_each_others_settings_and_drafts(page, scripted):
    page.goto(scripted.page)
    exchange(page, scripted, "One", "1")
    other = second_tab(page)
    press(other, "Settings")
    other.locator("[name=seed]").fill("7")
    configure(page, system="Be brief.", key="secret")
    press(other, "Done")
    page.get_by_label("Message").fill("Begun here")
    expect(other.get_by_label("Message")).to_have_value("Begun here")
    other.get_by_label("Message").fill("Begun here, ended there")
    assert stored(other, "settings") == [{"id": "seed", "value": "7"}, {"id": "system", "value": "Be brief."}]
    page.reload()
    expect(page.get_by_label("Message")).to_have_value("Begun here, ended there")
    press(page, "Settings")
    expect(page.locator("[name=seed]")).to_have_value("7")
    expect(page.locator("[name=system]")).to_have_value("Be brief.")


def test_a_chat_deleted_in_another_tab_stops_and_leaves_nothing(page, scripted):
    page.goto(scripted.page)
    reply = ask(page, scripted, "One")
    reply.say("Half")
    page.get_by_label("Message").fill("A draft")
    expect_chat(page, "One", "Half")
    press(second_tab(page), "Delete One")
    expect_chat(page)
    assert reply.is_abandoned()
    assert [stored(page, table) for table in ["chats", "drafts", "questions", "answers"]] == [[]] * 4


@pytest.mark.parametrize("interruption", ["stop", "reload", "another chat", "the server dies"])
def test_an_answer_stays_until_there_is_a_new_one(page, scripted, interruption):
    page.goto(scripted.page)
    exchange(page, scripted, "One", "First")
    press(page, "Try again")
    reply = next_reply(page, scripted)
    assert reply.texts == ["One"]
    with page.expect_response("**/chat/completions"):
        reply.say("")
    if interruption == "stop":
        press(page, "Stop")
    elif interruption == "reload":
        page.reload()
    elif interruption == "another chat":
        press(page, "New chat")
        press(page, "One")
    else:
        reply.die()
    expect(page.get_by_role("button", name="Stop")).to_be_visible(visible=interruption == "another chat")
    expect_chat(page, "One", "First")
    assert [answer["content"] for answer in stored(page, "answers")] == ["First"]


def test_an_earlier_answer_can_be_chosen_again(page, scripted):
    page.goto(scripted.page)
    exchange(page, scripted, "One", "First")
    press(page, "Try again")
    next_reply(page, scripted).say("Sec")
    expect_chat(page, "One", "Sec")
    press(page, "Stop")
    expect(page.locator("footer")).to_contain_text(re.compile("2 of 2.*stopped"))
    press(page, "Previous answer")
    assert len(stored(page, "answers")) == 2
    page.reload()
    expect_chat(page, "One", "First")
    assert ask(page, scripted, "Two").texts == ["One", "First", "Two"]


def test_answers_and_drafts_stay_with_their_chats(page, scripted, tmp_path):
    page.goto(scripted.page)
    first = ask(page, scripted, "One")
    first.say("Begun")
    page.get_by_label("Message").fill("For the first")
    attach_photos(page, tmp_path, 1)
    press(page, "New chat")
    expect(page.get_by_label("Message")).to_have_value("")
    expect(page.locator("#attached")).to_be_hidden()
    second = ask(page, scripted, "Two")
    first.finish(" and ended")
    second.finish("2")
    expect_chat(page, "Two", "2")
    press(page, "New chat")
    page.get_by_label("Message").fill("Never sent")
    press(page, "One")
    expect_chat(page, "One", "Begun and ended")

    page.reload()
    expect_chat(page, "One", "Begun and ended")
    expect(page.get_by_label("Message")).to_have_value("For the first")
    expect(page.locator("#attached img")).to_have_count(1)
    press(page, "Never sent")
    expect(page.get_by_label("Message")).to_have_value("Never sent")
    press(page, "Explain how tides work")
    expect_chat(page, "Explain how tides work", "")
    expect(page.get_by_label("Message")).to_have_value("Never sent")


@pytest.mark.parametrize("interruption", ["reload", "the server dies"])
def test_an_answer_that_is_cut_keeps_what_was_shown(page, scripted, interruption):
    page.goto(scripted.page)
    reply = ask(page, scripted, "One")
    reply.say("Half of")
    expect_chat(page, "One", "Half of")
    page.get_by_label("Message").fill("A draft")
    reply.say(" it")
    expect_chat(page, "One", "Half of it")
    if interruption == "the server dies":
        reply.die()
        expect(page.get_by_role("alert")).to_have_text("The connection was lost.")
    page.reload()
    expect_chat(page, "One", "Half of it")
    expect(page.locator("footer")).to_contain_text("unfinished")
    expect(page.get_by_label("Message")).to_have_value("A draft")


def test_a_question_is_stored_before_it_is_sent(page, scripted):
    page.goto(scripted.page)
    reply = ask(page, scripted, "One")
    assert [question["content"] for question in stored(page, "questions")] == ["One"]
    page.get_by_label("Message").fill("Two")
    reply.die()
    expect(page.get_by_role("alert")).to_have_text("The server cannot be reached.")
    expect_chat(page, "One", "")
    picture(page, "unanswered")

    page.reload()
    expect_chat(page, "One", "")
    expect(page.get_by_label("Message")).to_have_value("Two")
    assert exchange(page, scripted, "Two", "2").texts == ["Two"]
    page.get_by_role("button", name="Try again").first.click()
    next_reply(page, scripted).finish("1")
    expect_chat(page, "One", "1", "Two", "2")


def test_a_question_with_no_answer_goes_back_to_the_box(page, scripted):
    page.goto(scripted.page)
    ask(page, scripted, "One").die()
    expect(page.get_by_role("alert")).to_be_visible()
    expect(page.get_by_label("Message")).to_have_value("One")
    expect_chat(page)
    reply = ask(page, scripted, "One, again")
    page.get_by_label("Message").fill("Two")
    reply.die()
    press(page, "Edit")
    expect(page.get_by_label("Message")).to_have_value("One, again\n\nTwo")
    assert stored(page, "questions") == stored(page, "chats") == []


def test_there_is_room_for_photos(page, scripted, tmp_path):
    page.goto(scripted.page)
    attach_photos(page, tmp_path, 13)
    *images, _ = exchange(page, scripted, "Look", "Noise").messages[0]["content"]
    assert sum(len(image["image_url"]["url"]) for image in images) > 6 << 20, "localStorage holds 5 MiB"
    page.reload()
    expect(page.locator(".user img")).to_have_count(13)
    expect(page.get_by_role("alert")).to_be_hidden()


def test_what_full_storage_refused_is_saved_when_there_is_room(page, scripted):
    page.goto(scripted.page)
    exchange(page, scripted, "Old", "1")
    press(page, "New chat")
    fill = """() => {
        const { put } = IDBObjectStore.prototype;
        window.makeRoom = () => (IDBObjectStore.prototype.put = put);
        // Two records with one key abort a transaction after it has begun, as a full disk does.
        IDBObjectStore.prototype.put = function (record) {
            this.add(record);
            return this.add(record);
        };
    }"""
    page.evaluate(fill)
    exchange(page, scripted, "New", "2")
    expect(page.get_by_role("alert")).to_contain_text("storage is full")
    assert [question["content"] for question in stored(page, "questions")] == ["Old"]
    assert page.evaluate("!dispatchEvent(new Event('beforeunload', { cancelable: true }))"), "it asks before closing"
    page.evaluate("() => { makeRoom(); }")
    press(page, "Delete Old")
    expect(page.get_by_role("alert")).to_be_hidden()
    page.reload()
    expect_chat(page, "New", "2")
    expect(page.locator("#history .title")).to_have_text(["New"])


def open_with_version_1(page, scripted):
    """Returns the entries that it put in localStorage."""
    sample = json.loads((TESTS / "samples/page-storage-v1.json").read_text())
    entries = {key: json.dumps(value) for key, value in sample.items()} | {"hanzo-engine.chat.damaged": '{"vers'}
    page.goto(f"{scripted.page}icon.svg")
    page.evaluate("(entries) => { Object.assign(localStorage, entries); }", entries)
    page.goto(scripted.page)
    return entries


def expect_sample(page):
    press(page, "How many legs has a crab?")
    expect(page.locator(".assistant")).to_contain_text(re.compile("Count the claws.*Ten.*41.5 tokens/s"))
    expect(page.locator("html")).to_have_attribute("data-theme", "dark")


def test_storage_of_version_1_is_moved_whole(page, scripted):
    open_with_version_1(page, scripted)
    expect_sample(page)
    assert page.evaluate("Object.keys(localStorage)") == ["hanzo-engine.chat.damaged"]
    page.reload()
    expect(page.locator("#history .title")).to_have_text(["An image", "How many legs has a crab?"])
    expect_sample(page)
    assert exchange(page, scripted, "Sure?", "Yes").texts == [
        "Be brief.",
        "How many legs has a crab?",
        "**Ten**.",
        "Sure?",
    ]
    press(page, "An image")
    expect(page.locator(".user img")).to_have_js_property("naturalWidth", 1)


def test_without_a_database_version_1_is_left_in_place_and_the_page_works(page, scripted):
    page.add_init_script("IDBFactory.prototype.open = () => { throw new DOMException('', 'SecurityError'); }")
    entries = open_with_version_1(page, scripted)
    expect_sample(page)
    exchange(page, scripted, "Sure?", "Yes")
    expect(page.get_by_role("alert")).to_contain_text("only in this tab")
    assert page.evaluate("({ ...localStorage })") == entries


def test_storage_of_version_2_opens(page, scripted):
    create = """(tables) => new Promise((resolve) => {
        const request = indexedDB.open("hanzo-engine", 2);
        request.onupgradeneeded = () => {
            for (const [name, records] of Object.entries(tables)) {
                const table = request.result.createObjectStore(name, { keyPath: "id" });
                if (name !== "settings") table.createIndex("chat", "chat");
                records.forEach((record) => table.add(record));
            }
        };
        request.onsuccess = () => resolve(request.result.close());
    })"""
    page.goto(f"{scripted.page}icon.svg")
    page.evaluate(create, json.loads((TESTS / "samples/page-storage-v2.json").read_text()))
    page.goto(scripted.page)
    expect_sample(page)
    expect(page.locator("#history .title")).to_have_text(["Never sent", "How many legs has a crab?"])
    expect(page.get_by_label("Message")).to_have_value("And this one?")
    expect(page.locator("#attached img")).to_have_js_property("naturalWidth", 1)
    picture(page, "versions")
    press(page, "Next answer")
    expect_chat(page, "How many legs has a crab?", "Eight, and")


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
