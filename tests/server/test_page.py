"""The chat page, in headless Chromium against a real server."""

import json
import re
import shutil
import time
from pathlib import Path

import pytest

from support.adapters import write_adapter
from support.browser import chatting, chromium
from support.checkpoints import EOS, edit_json
from support.engines import script
from support.markdown_cases import BLOCKS, EMPHASIS, INLINE, MARKDOWN, plain_replies
from support.server import assert_released, serving_several

pytestmark = pytest.mark.slow
STREAMING = {"stream": True, "stream_options": {"include_usage": True, "continuous_usage_stats": True}}
COMPLETIONS = "**/v1/chat/completions"
VERSION_1 = Path(__file__).parents[1] / "fixtures" / "chat_page_1"
RENDER = """async ([texts, step]) => {
    const { MarkdownView } = await import("./static/markdown.js");
    return texts.map((text) => {
        const view = new MarkdownView();
        for (let end = step; step && end < text.length; end += step) view.show(text.slice(0, end));
        view.show(text);
        return view.node.innerHTML.replace(/ (target|rel|tabindex|dir)="[^"]*"| class=""/g, "");
    });
}"""
VISIBLE_TEXT = """async (texts) => {
    const { MarkdownView } = await import("./static/markdown.js");
    const views = texts.map(() => new MarkdownView());
    views.forEach((view, index) => view.show(texts[index]));
    document.getElementById("messages").append(...views.map(({ node }) => node));
    return views.map(({ node }) => node.innerText);
}"""
LOWEST_CONTRAST = r"""() => {
    const luminance = (color) => {
        const linear = (value) => (value <= 0.04045 ? value / 12.92 : ((value + 0.055) / 1.055) ** 2.4);
        const [red, green, blue] = color.match(/[\d.]+/g).map((value) => linear(value / 255));
        return 0.2126 * red + 0.7152 * green + 0.0722 * blue;
    };
    const ground = (node) => {
        const color = getComputedStyle(node).backgroundColor;
        return color === "rgba(0, 0, 0, 0)" ? ground(node.parentElement) : color;
    };
    const hasText = (node) => [...node.childNodes].some((child) => child.data?.trim());
    return [...document.body.querySelectorAll("*")].filter(hasText).map((node) => {
        const pair = [getComputedStyle(node).color, ground(node)].map((color) => luminance(color) + 0.05);
        return [Math.max(...pair) / Math.min(...pair), node.outerHTML];
    }).sort((one, other) => one[0] - other[0])[0];
}"""


@pytest.fixture(scope="module")
def browser():
    with chromium() as running:
        yield running


@pytest.fixture
def context(browser):
    with browser.new_context(locale="en-US") as fresh:
        yield fresh


@pytest.fixture
def chat(context, server):
    with chatting(context, f"{server.url}/") as opened:
        yield opened


@pytest.fixture
def say(server, monkeypatch):
    """Scripts the model's next replies. Each step takes ``pause`` seconds more."""

    def scripted(*replies, pause=0):
        monkeypatch.undo()
        script(monkeypatch, server.llm, [token for reply in replies for token in (*reply.encode(), EOS)])
        backend = server.llm._engine.executor
        run = backend.run
        monkeypatch.setattr(backend, "run", lambda step: time.sleep(pause) or run(step))

    return scripted


def hold(chat):
    """The next request for a reply gets no answer. The list is then given its route."""
    held = []
    chat.page.route(COMPLETIONS, lambda route: held.append(route), times=1)
    return held


def until(chat, condition):
    deadline = time.monotonic() + 20
    while not condition():
        assert time.monotonic() < deadline
        chat.page.wait_for_timeout(10)


def put(chat, records):
    chat.page.evaluate("records => { Object.assign(localStorage, records); }", records)
    chat.page.reload()


def turns(*contents):
    return [{"role": ("user", "assistant")[index % 2], "content": text} for index, text in enumerate(contents)]


def test_a_conversation_with_regenerate_and_new_chat(chat, say):
    say("<think>Hm.</think>**你好**", "Two", "Again", "Fresh")
    chat.send("Hi")
    assert chat.bodies == [{"model": "tiny", "messages": turns("Hi"), **STREAMING}]
    assert chat.answer.locator("strong").inner_text() == chat.page.get_by_role("status").text_content() == "你好"
    assert chat.reply.locator("details").inner_text() == "Thinking"
    chat.reply.locator("summary").click()
    assert chat.reply.locator("details .markdown").inner_text() == "Hm."

    chat.send("More")
    assert chat.transcript() == ["Hi", "你好", "More", "Two"]
    chat.press("Regenerate")
    chat.wait()
    assert chat.transcript() == ["Hi", "你好", "More", "Again"]
    assert chat.bodies[1]["messages"] == chat.bodies[2]["messages"] == turns("Hi", "**你好**", "More")

    chat.press("New chat")
    chat.send("Anew")
    assert chat.transcript() == ["Anew", "Fresh"] and chat.bodies[3]["messages"] == turns("Anew")


def test_the_figures_of_a_reply(chat, say):
    say("abcdefghi", pause=0.06)
    start = time.perf_counter()
    chat.send("Hi")
    took, stats = time.perf_counter() - start, chat.reply.locator(".stats").inner_text()
    rate, wait = map(float, re.fullmatch(r"10 tokens · (\S+) tokens/s · first token (\S+) s", stats).groups())
    assert 9 / took < rate < 2 / 0.06 and 0.06 <= wait < took - 0.25


def test_stop_keeps_what_was_streamed_and_frees_the_server(chat, say, server):
    whole = "```py\n" + "x" * 900
    say(whole, pause=0.02)
    chat.start("Hi")
    chat.answer.locator("pre", has_text="xxx").wait_for()
    chat.start("Too soon")
    chat.press("Stop")
    chat.wait()
    before = server.metric("generation_tokens_total")
    assert_released(server)
    assert server.metric("generation_tokens_total") - before < 400
    kept = chat.answer.locator("code").text_content()
    assert 3 <= len(kept) < 400 and chat.reply.locator(".note").inner_text() == "Stopped."
    assert chat.input.input_value() == "Too soon" and len(chat.bodies) == 1

    chat.input.press("Enter")
    chat.answer.locator("p, pre").wait_for()
    assert chat.bodies[1]["messages"] == turns("Hi", f"```py\n{kept}", "Too soon")
    chat.press("New chat")
    assert_released(server)
    assert chat.transcript() == [] and chat.page.is_visible("#send") and chat.page.inner_text("#error") == ""
    chat.page.go_back()
    until(chat, lambda: len(chat.transcript()) == 4)
    assert chat.transcript()[3] and chat.reply.locator(".note").inner_text() == "Stopped."


def test_only_touched_controls_reach_the_request(chat, say):
    say("abcdef")
    chat.press("Settings")
    chat.page.get_by_label("System prompt").fill("Be brief.")
    chat.page.get_by_role("slider", name="Temperature").press("Home")
    for name, value in {"Top-p": 0.5, "Top-k": 7, "Max tokens": 3, "Repetition penalty": 1.25, "Seed": 0}.items():
        chat.page.get_by_role("spinbutton", name=name).fill(str(value))
    chat.send("Hi")
    fields = {"temperature": 0, "top_p": 0.5, "top_k": 7, "max_tokens": 3, "repetition_penalty": 1.25, "seed": 0}
    plain = {"model": "tiny", "messages": [{"role": "system", "content": "Be brief."}, *turns("Hi")], **STREAMING}
    assert chat.bodies == [plain | fields]
    assert chat.answer.inner_text() == "abc" and "cut off" in chat.reply.locator(".note").inner_text()

    chat.page.fill("#top_p", "2")
    chat.send("Refused")
    assert chat.input.input_value() == "Refused" and chat.page.evaluate("document.activeElement.id") == "top_p"
    chat.press("Reset")
    chat.press("Regenerate")
    chat.wait()
    assert chat.bodies[1:] == [plain] and chat.reply.locator(".note").text_content() == ""


def test_enter_sends_unless_it_is_shifted_or_confirms_a_candidate(chat, say):
    say("好")
    chat.send("  ")
    chat.input.fill("a")
    chat.input.press("Shift+Enter")
    keyboard = chat.page.context.new_cdp_session(chat.page)
    enter = {"type": "rawKeyDown", "key": "Enter"}
    keyboard.send("Input.imeSetComposition", {"text": "nihao", "selectionStart": 5, "selectionEnd": 5})
    keyboard.send("Input.dispatchKeyEvent", enter | {"windowsVirtualKeyCode": 13})
    keyboard.send("Input.insertText", {"text": "你好"})
    keyboard.send("Input.dispatchKeyEvent", enter | {"windowsVirtualKeyCode": 229})  # Safari's order
    assert chat.input.input_value() == "a\n你好" and chat.transcript() == []
    chat.input.press("Enter")
    chat.wait()
    assert [body["messages"] for body in chat.bodies] == [turns("a\n你好")] and chat.input.input_value() == ""


def test_text_stays_text(chat, say):
    html = "<img src=x onerror=window.hit=1><script>window.hit=1</script><b>&amp;</b>"
    links = '[j](javascript:window.hit=1) [d](data:text/html,x) ![i](http://a.test/i.png) [q](http://a.test/"id="x)'
    say(f"<think>{html}</think>{html}\n\n{links}\n```<i>\n{html}\n```")
    chat.send(html)
    for place in (".user", "details p", ".assistant > .markdown > p", "pre"):
        assert chat.page.locator(place).first.text_content() == html
    assert chat.page.locator("main").locator("img, script, b, i, #x").count() == 0
    targets = chat.answer.locator("a").evaluate_all("links => links.map(link => link.getAttribute('href'))")
    assert targets == ["http://a.test/i.png", 'http://a.test/"id="x']
    assert chat.page.evaluate("window.hit") is None


def test_markdown_is_the_same_whole_and_streamed(chat):
    cases = MARKDOWN | {text: f"<p>{html}</p>" for text, html in EMPHASIS.items()}
    for step in (0, 1):
        assert dict(zip(cases, chat.page.evaluate(RENDER, [list(cases), step]), strict=True)) == cases
    text = "\n\n".join([*BLOCKS, *MARKDOWN])
    assert len({chat.page.evaluate(RENDER, [[text], step])[0] for step in (0, 1, 7)}) == 1


def test_plain_prose_maths_and_code_lose_no_character(chat):
    texts = [*INLINE, *BLOCKS, *plain_replies(seed=0, count=500)]
    shown = chat.page.evaluate(VISIBLE_TEXT, texts)
    assert [pair for pair in zip(texts, shown, strict=True) if pair[0] != pair[1]] == []


def test_odd_markdown_takes_linear_time(chat):
    """At this length a quadratic scan takes tens of seconds."""
    units = ["[", "[a](", "*a ", "a_ ", "`", "> ", "- ", " ", "#", " #", "<http:", "http://.", "~", "\\", "\n", "|"]
    units += ["(", "\\(", "$a ", " \\*a", "$$\n", "    a\n"]
    texts = [f"{lead}{unit * (200_000 // len(unit))}`x" for unit in units for lead in ("", "# a")]
    texts += ["*a " * 10_000 + "a* " * 10_000, "|a" * 3000 + "\n" + "|-" * 3000 + "\n|" * 3000]
    timed = """async (text) => {
        const view = new (await import("./static/markdown.js")).MarkdownView(), start = performance.now();
        view.show(text);
        return performance.now() - start;
    }"""
    for text in texts:
        assert chat.page.evaluate(timed, text) < 3000, text[:20]


def test_copy_works_with_and_without_the_clipboard_api(chat, say):
    say("```py\nif a:\n\tb('<中>')\n```", "```\nplain http\n```")
    for expected in ("if a:\n\tb('<中>')", "plain http"):
        chat.send("Hi")
        chat.answer.get_by_role("button", name="Copy").click()
        chat.answer.get_by_role("button", name="Copied").wait_for()
        chat.input.press("ControlOrMeta+V")
        assert chat.input.input_value() == expected
        chat.page.evaluate("delete Navigator.prototype.clipboard")


def test_errors_lose_nothing(chat, say):
    say("One")
    chat.send("Hi")
    chat.send("x" * 2000)
    assert "1024 tokens. Shorten it, or the system prompt." in chat.page.inner_text("#error")
    assert chat.input.input_value() == "x" * 2000

    chat.page.route("**/v1/models", lambda route: route.abort())  # or the warnings would soon clear
    held = hold(chat)
    chat.start("First")
    chat.input.fill("Second")
    until(chat, lambda: held)
    held[0].abort()
    chat.wait()
    assert "cannot be reached" in chat.page.inner_text("#error") and chat.input.input_value() == "First\nSecond"

    chat.page.route(COMPLETIONS, lambda route: route.fulfill(status=502, body="<h1>Bad gateway</h1>"), times=1)
    chat.press("Regenerate")
    chat.wait()
    assert "502" in chat.page.inner_text("#error") and chat.transcript() == ["Hi", "One"]

    half, failure = {"choices": [{"delta": {"content": "Half"}}]}, {"error": {"message": "<b>No</b>", "code": None}}
    for events, note in [([half, failure], "<b>No</b>"), ([half], "The connection was lost before the reply ended.")]:
        body = "".join(f"data: {json.dumps(event)}\n\n" for event in events)
        chat.page.route(COMPLETIONS, lambda route, _, body=body: route.fulfill(body=body), times=1)
        chat.send("Go")
        assert chat.transcript()[-2:] == ["Go", "Half"] and chat.reply.locator(".note").inner_text() == note


def test_a_stop_before_the_first_token_keeps_the_old_reply_and_the_draft(chat, say):
    say("Old")
    chat.send("Hi")
    chat.input.fill("Draft")
    for delay in (0, 600):  # a slow double click is known only by its count
        held = hold(chat)
        chat.press("Regenerate")
        until(chat, held.__len__)
        chat.page.dblclick("#stop", delay=delay)
        assert chat.transcript() == ["Hi", "Old"] and chat.input.input_value() == "Draft"
    assert len(chat.bodies) == 3
    chat.page.reload()
    assert chat.transcript() == ["Hi", "Old"] and chat.page.locator(".versions:visible").count() == 0


def test_edit_and_regenerate_keep_every_version(chat, say):
    say("One", "Two", "Again", "New")
    chat.send("A")
    chat.send("B")
    chat.press("Regenerate")
    chat.wait()
    chat.page.get_by_role("button", name="Edit").first.press("Enter")
    chat.page.keyboard.type("2")
    chat.page.reload()
    editor = chat.page.get_by_role("textbox", name="Edited message")
    chat.page.route(COMPLETIONS, lambda route: route.fulfill(status=500), times=1)
    for wanted in (["A", "One", "B", "Again"], ["A2", "New"]):  # a failure leaves the editor open
        assert editor.input_value() == "A2"
        editor.press("Enter")
        chat.wait()
        assert chat.transcript() == wanted
    assert chat.bodies[-1]["messages"] == turns("A2") and editor.count() == 0

    chat.press("Previous version")
    assert chat.transcript() == ["A", "One", "B", "Again"]
    chat.reply.get_by_role("button", name="Previous version").click()
    chat.page.reload()
    assert chat.transcript() == ["A", "One", "B", "Two"]
    assert chat.page.locator(".versions:visible span").all_inner_texts() == ["1 / 2", "1 / 2"]


def test_a_full_context_drops_the_oldest_turns_from_the_request_alone(chat, say, server):
    say("Ok")
    chat.press("Settings")
    chat.page.fill("#system", "Be brief.")
    questions = [letter * 300 for letter in "abcd"]
    for question in questions:
        chat.send(question)
    everything = [text for question in questions for text in (question, "Ok")]
    system, sent = {"role": "system", "content": "Be brief."}, chat.bodies[-1]["messages"]
    assert chat.transcript() == everything and sent == [system, *turns(*everything[4:7])]
    one_more = [system, *turns(*everything[2:7])]
    assert (
        server.json("/tokenize", messages=sent)["count"] <= 768 < server.json("/tokenize", messages=one_more)["count"]
    )
    notes = chat.page.locator(".dropped").all_text_contents()
    assert notes[:2] == ["", ""] and "oldest turn was dropped" in notes[2] and "oldest 2 turns were" in notes[3]


def test_it_says_when_the_server_is_silent_or_gone_and_when_it_is_back(chat, say):
    say("Late")
    page = chat.page
    page.clock.install()
    held = hold(chat)
    chat.start("Hi")
    until(chat, lambda: held)
    assert page.inner_text("#silence") == ""
    page.clock.fast_forward(8000)
    assert "sent nothing" in page.inner_text("#silence")
    held[0].continue_()
    chat.wait()
    assert chat.transcript() == ["Hi", "Late"] and page.inner_text("#silence") == ""

    page.route("**/v1/models", lambda route: route.abort())
    page.reload()
    page.get_by_text("cannot be reached").wait_for()
    assert chat.transcript() == ["Hi", "Late"]
    page.unroute("**/v1/models")
    page.clock.fast_forward(2000)
    page.wait_for_selector("#error:empty", state="attached")
    assert page.input_value("#model") == "tiny"


def test_a_reload_back_and_new_chat_lose_nothing(chat, say):
    say("<think>Hm.</think>One", "Two")
    page = chat.page
    chat.press("Settings")
    page.fill("#system", "Be brief.")
    page.fill("#temperature", "0.5")
    page.reload()
    chat.send("Hi")
    chat.input.fill("Draft")

    def state():
        fields = [page.input_value(name) for name in ("#input", "#system", "#temperature")]
        return chat.transcript(), page.locator("details .markdown").all_text_contents(), fields

    first = (["Hi", "One"], ["Hm."], ["Draft", "Be brief.", "0.5"])
    page.reload()
    assert state() == first
    page.goto(f"{chat.url}version")
    page.go_back()
    assert state() == first

    chat.press("New chat")
    assert state() == ([], [], ["", "Be brief.", "0.5"])
    chat.press("Settings")
    page.fill("#system", "Be long.")
    chat.input.fill("Only a draft")
    chat.press("New chat")
    assert chat.titles() == ["Only a draft", "Hi"]
    page.get_by_role("link", name="Hi", exact=True).press("Enter")
    until(chat, lambda: state() == first)


def test_a_reload_in_mid_reply_keeps_what_had_come(chat, say, server):
    say("x" * 900, pause=0.02)
    held = hold(chat)
    chat.start("Hi")
    until(chat, lambda: held)
    chat.page.reload()
    assert chat.transcript() == [] and chat.input.input_value() == "Hi"

    chat.input.press("Enter")
    seen = chat.answer.filter(has_text="xxxxx").text_content()
    chat.page.reload()
    assert chat.transcript()[0] == "Hi" and chat.transcript()[1].startswith(seen) and chat.input.input_value() == ""
    assert re.search("unfinished|connection was lost", chat.reply.locator(".note").inner_text())
    assert_released(server)


def test_two_tabs_erase_nothing_of_each_other(chat, context, say):
    say("One", "Two", "Three", "Four")
    with chatting(context, chat.url) as other:
        chat.send("A")
        other.send("B")
        until(chat, lambda: chat.titles() == other.titles() == ["B", "A"])
        other.page.get_by_role("link", name="A", exact=True).click()
        until(other, lambda: other.transcript() == ["A", "One"])

        held = hold(chat)  # both go on from the same reply
        chat.start("C")
        until(chat, lambda: held and other.input.input_value() == "C")
        other.send("D")
        held[0].continue_()
        chat.wait()
        until(other, lambda: other.page.locator(".versions:visible").count() == 1)
    chat.page.reload()
    assert chat.transcript() == ["A", "One", "C", "Four"] and chat.titles() == ["A", "B"]
    chat.press("Previous version")
    assert chat.transcript() == ["A", "One", "D", "Three"]

    key = f"abreast.conversation.{chat.page.url.split('#')[1]}"
    record = json.loads(chat.stored()[key])
    record["messages"].append({"id": "e", "parent": None, "role": "user", "content": "E"})
    # A tab gets no event for its own write, so this is a write of another tab that it has not heard of yet.
    chat.page.evaluate("records => { Object.assign(localStorage, records); }", {key: json.dumps(record)})
    chat.input.fill("Draft")
    chat.page.reload()
    saved = json.loads(chat.stored()[key])
    assert saved["draft"] == "Draft" and saved["messages"] == record["messages"]


def test_version_1_opens_and_is_exported_deleted_and_imported(chat):
    page, text = chat.page, (VERSION_1 / "conversations.json").read_text(encoding="utf-8")
    [record] = json.loads(text)["conversations"]
    key, settings = f"abreast.conversation.{record['id']}", (VERSION_1 / "settings.json").read_text()
    put(chat, {key: json.dumps(record), "abreast.settings": settings, "abreast.theme": "dark"})
    assert [page.input_value("#system"), page.input_value("#top_k")] == ["Be kind.", "7"]
    assert page.get_attribute("html", "data-theme") == "dark"
    page.get_by_role("link", name="Name a river.").click()
    until(chat, chat.transcript)
    assert chat.transcript() == ["Name a river.", "The Nile.", "In <b>code</b>, with ```", "pyCopyriver ="]
    assert [page.input_value(it) for it in ("#input", "#system", "#temperature")] == ["还有呢？", "Be brief.", "0.25"]

    chat.press("Export or delete")
    assert (
        json.loads(chat.downloaded("Export as JSON")) == json.loads(chat.downloaded("Export all")) == json.loads(text)
    )
    assert chat.downloaded("Export as Markdown").split("\n\n") == [
        *("# Name a river.", "## System prompt", "```text\nBe brief.\n```", "## You", "```text\nName a river.\n```"),
        *("## tiny", "Thinking:", "```text\nA long one.\n```", "The **Nile**."),
        *("## You", "````text\nIn <b>code</b>, with ```\n````", "## tiny", "```py\nriver =\n```"),
        *("## Draft", "```text\n还有呢？\n```\n"),
    ]

    chat.press("Delete")
    page.keyboard.press("Enter")  # the focus is on Cancel
    assert key in chat.stored()
    chat.press("Delete")
    page.get_by_role("dialog").get_by_role("button", name="Delete").click()
    until(chat, lambda: key not in chat.stored())
    assert chat.transcript() == chat.titles() == []

    refused = {
        text[:-9].encode(): "damaged",
        b"[]": "damaged",
        text.replace('"parent": "q2"', '"parent": "a3"').encode(): "damaged",
        text.replace('"version": 1', '"version": 2', 1).encode(): "newer version",
        text.encode("gbk"): "not in UTF-8",
    }
    for data, cause in refused.items():
        assert cause in chat.upload(data) and chat.titles() == []
    assert chat.upload(text.replace("\n", "\r\n").encode("utf-16")) == "Imported: 1."
    assert chat.upload(text.encode("utf-8-sig")) == "Imported: 0. Already here: 1."
    assert chat.upload(text.replace("river", "lake").encode()) == "Imported: 1."
    assert json.loads(chat.stored()[key]) == record and sorted(chat.titles()) == ["Name a lake.", "Name a river."]


def test_newer_and_damaged_records_are_never_overwritten(chat, say):
    say("One")
    records = {
        "abreast.conversation.a": '{"version": 2, "id": "a"}',
        "abreast.conversation.b": '{"version": 1, "id": "b", "mess',
        "abreast.conversation.c": "null",
        "abreast.settings": '{"version": 2}',
    }
    put(chat, records)
    listed = chat.page.locator("#conversations li")
    assert [listed.filter(has_text=it).count() for it in ("newer version", "Damaged")] == [2, 2]
    chat.page.goto(f"{chat.url}#a")
    chat.page.locator("#error", has_text="cannot be opened").wait_for()
    chat.press("Settings")
    chat.page.fill("#system", "Be brief.")
    chat.send("Hi")

    records[f"abreast.conversation.{chat.page.url.split('#')[1]}"] = '{"version": 2}'  # as a newer tab would write
    chat.page.evaluate("records => { Object.assign(localStorage, records); }", records)
    chat.send("More")
    listed.filter(has_text="Damaged").get_by_role("button").first.click()
    assert chat.downloaded("Export as it is") in (records["abreast.conversation.b"], "null")
    chat.page.reload()
    assert chat.transcript() == ["Hi", "One", "More", "One"] and records.items() < chat.stored().items()


def test_a_full_or_disabled_storage_is_said(chat, say):
    say("One")
    page = chat.page
    fill = """() => {
        localStorage["abreast.conversation.x"] = "x".repeat(10_000);
        for (let size = 2 ** 22; size >= 1; size /= 2) {
            try { localStorage[size] = "x".repeat(size); } catch {}
        }
    }"""
    page.evaluate(fill)
    page.reload()
    chat.send("Hi")
    assert "storage is full" in page.inner_text("#not-saved") and chat.titles() == ["Hi"]
    page.get_by_role("button", name="Export or delete").last.click()
    chat.press("Delete")
    page.get_by_role("dialog").get_by_role("button", name="Delete").click()
    page.wait_for_selector("#not-saved:empty", state="attached")
    page.reload()
    assert chat.transcript() == ["Hi", "One"]

    page.add_init_script("Object.defineProperty(window, 'localStorage', {get() { throw new DOMException(); }})")
    page.reload()
    assert "does not allow storage" in page.inner_text("#not-saved")
    chat.send("Here")
    chat.press("New chat")
    assert json.loads(chat.downloaded("Export all"))["conversations"][0]["messages"][1]["content"] == "One"
    asked = []
    page.on("dialog", lambda dialog: asked.append(dialog.type) or dialog.accept())
    page.reload()
    assert asked == ["beforeunload"]


def test_the_key_and_the_model_picker_under_a_prefix(context, three, folder, tmp_path, monkeypatch):
    base = shutil.copytree(folder, tmp_path / "base")
    edit_json(base / "tokenizer_config.json", drop=["chat_template"])
    edit_json(folder / "generation_config.json", do_sample=True, temperature=0.6)
    adapter = write_adapter(folder, tmp_path / "adapter")
    models = {"tiny": folder, "embedder": three["embedder"], "base": base, "other": three["tiny"]}
    engine = {"enable_lora": True, "lora_modules": [f"tuned={adapter.path}"]}
    with (
        serving_several(models, engine, api_key=["secret"], root_path="/llm") as server,
        chatting(context, f"{server.url}/llm/") as chat,
    ):
        script(monkeypatch, server.llm, [*b"Open", EOS])
        script(monkeypatch, server.models.find("other").llm, [*b"Other", EOS])
        page, key = chat.page, chat.page.locator("#key")
        key.wait_for()
        key.press("Escape")
        chat.send("Hi")
        assert key.is_visible() and page.inner_text("#key-error") == ""
        key.fill("错的")
        key.press("Enter")
        page.get_by_text("That key is wrong.").wait_for()
        key.fill("secret")
        key.press("Enter")
        key.wait_for(state="hidden")
        chat.wait()
        assert chat.transcript() == ["Hi", "Open"] and chat.input.input_value() == ""
        assert page.get_attribute("#temperature", "placeholder") == "0.6" and "temperature" not in chat.bodies[-1]

        assert page.locator("#model option").all_text_contents() == ["tiny", "tuned", "other"]
        page.get_by_role("combobox", name="Model").select_option("other")
        page.reload()
        chat.send("More")
        assert chat.transcript() == ["Hi", "Open", "More", "Other"] and page.input_value("#model") == "other"
        assert page.locator(".author").all_text_contents() == ["tiny", ""]
        assert page.evaluate("({...sessionStorage})") == {"abreast.key": "secret"}
        assert "secret" not in json.dumps(chat.stored())


def test_all_text_has_a_contrast_of_four_and_a_half(chat, say):
    say("<think>Hm.</think>[a](http://a.test) `b`\n> c\n```py\nd\n```\n|e|\n|-|")
    chat.send("Hi")
    chat.page.evaluate("for (const node of document.querySelectorAll('.error, .warning, .dropped')) node.append('!')")
    for theme in ("light", "dark"):
        assert chat.page.get_attribute("html", "data-theme") == theme
        ratio, where = chat.page.evaluate(LOWEST_CONTRAST)
        assert ratio >= 4.5, where
        chat.press("Dark theme")


def test_a_dark_chinese_phone(browser, server, say):
    say(f"{'w' * 80}\n```\n{'x' * 80}\n```\n{'|wide' * 12}\n{'|-' * 12}\n\n" + "行\n" * 30)
    phone = {"viewport": {"width": 360, "height": 640}, "locale": "zh-CN", "color_scheme": "dark"}
    with (
        browser.new_context(**phone, is_mobile=True, has_touch=True) as context,
        chatting(context, f"{server.url}/") as chat,
    ):
        page = chat.page
        chat.start("y" * 80)
        page.keyboard.type("z")
        page.tap("#send")
        chat.wait()
        assert [body["messages"] for body in chat.bodies] == [turns("y" * 80 + "\nz")]
        page.locator(".stats", has_text="token/秒").wait_for()
        scrolled = "view => new Promise(done => requestAnimationFrame(() => setTimeout(() => done(view.scrollTop))))"
        assert page.locator("#scroller").evaluate(scrolled) > 400
        chat.press("设置")
        widths = page.locator("html, #scroller, #settings").evaluate_all("all => all.map(it => it.scrollWidth)")
        assert max(widths) == 360
        for width, height in [(640, 360), (568, 320)]:
            page.set_viewport_size({"width": width, "height": height})
            room = page.locator("#scroller").bounding_box()
            assert page.is_visible("#settings") and page.is_visible("#input")
            assert room["height"] > 0.6 * height and room["width"] > 0.5 * width

        def is_dark():
            return int(re.search(r"\d+", page.evaluate("getComputedStyle(document.body).backgroundColor"))[0]) < 128

        assert is_dark()
        chat.press("深色主题")
        page.reload()
        assert not is_dark()
        chat.press("深色主题")
        assert is_dark()
        page.emulate_media(color_scheme="light")
        page.wait_for_selector("#theme[aria-pressed=false]")
        assert not is_dark()
