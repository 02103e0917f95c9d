"""The chat page loses nothing: across tabs, interruptions, full storage and versions of its storage."""

import json
import re

import pytest
from actions import (
    ask,
    attach_photos,
    configure,
    exchange,
    expect_chat,
    next_reply,
    picture,
    press,
    second_tab,
    stored,
)
from playwright.sync_api import expect

from support import TESTS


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
