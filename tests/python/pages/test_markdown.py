"""How the chat page shows an answer's Markdown."""

import re

import pytest
from actions import answer_with, exchange, picture, say
from markdown_it import MarkdownIt
from playwright.sync_api import expect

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
