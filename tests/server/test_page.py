"""The chat page, in headless Chromium against a real server."""

import json
import re
import time

import pytest

from support.browser import chatting, chromium
from support.checkpoints import EOS, edit_json
from support.engines import script
from support.server import assert_released, serving

STREAMING = {"stream": True, "stream_options": {"include_usage": True, "continuous_usage_stats": True}}
COMPLETIONS = "**/v1/chat/completions"
RENDER = """async ([text, step]) => {
    const view = new (await import("./static/markdown.js")).MarkdownView();
    for (let end = step; end < text.length; end += step) view.show(text.slice(0, end));
    view.show(text);
    return view.node.innerHTML.replace(/ (target|rel|tabindex|dir)="[^"]*"| class=""/g, "");
}"""


def code(language, text):
    bar = f'<div class="row"><span>{language}</span><button class="quiet copy">Copy</button></div>'
    return f'<div class="code">{bar}<pre><code>{text}</code></pre></div>'


MARKDOWN = {
    "# One\n### Three ##\n#tag\n\n---": "<h1>One</h1><h3>Three</h3><p>#tag</p><hr>",
    "*a* **b** ***c*** ~~d~~": "<p><em>a</em> <strong>b</strong> <em><strong>c</strong></em> <del>d</del></p>",
    "**a (*b*)**\n**注意：**这里": "<p><strong>a (<em>b</em>)</strong><br><strong>注意：</strong>这里</p>",
    r"snake_case_name, 2 * 3 * 4, \*a\*, **open": "<p>snake_case_name, 2 * 3 * 4, *a*, **open</p>",
    "`*a*` `` ` `` `open": "<p><code>*a*</code> <code>`</code> `open</p>",
    "[a](http://a.test/b_(c)) [m](mailto:m@a.test) [r](/health) x[0]": (
        '<p><a href="http://a.test/b_(c)">a</a> <a href="mailto:m@a.test">m</a> <span>r</span> x[0]</p>'
    ),
    "见https://a.test/b_c_d。": '<p>见<a href="https://a.test/b_c_d">https://a.test/b_c_d</a>。</p>',
    "a\n\nb\n\n3. c\n  - d\n    - e\n\n4. f\n\ng": (
        '<p>a</p><p>b</p><ol start="3"><li><p>c</p><ul><li><p>d</p><ul><li><p>e</p></li></ul></li></ul></li>'
        "<li><p>f</p></li></ol><p>g</p>"
    ),
    "> a\r\n> > b\r\n\r\nc": "<blockquote><p>a</p><blockquote><p>b</p></blockquote></blockquote><p>c</p>",
    "t\n| a | b |\n|---|--:|\n| `x\\|y` | 2 |": (
        '<p>t</p><div class="table"><table><thead><tr><th>a</th><th class="right">b</th></tr></thead>'
        '<tbody><tr><td><code>x|y</code></td><td class="right">2</td></tr></tbody></table></div>'
    ),
    "````md\n```\n# a\n```\n````\nb": code("md", "```\n# a\n```") + "<p>b</p>",
    "- a\n  ```\n  if b:\n\n      c\n  ```": "<ul><li><p>a</p>" + code("", "if b:\n\n    c") + "</li></ul>",
    "```py\n\t**open**\n``": code("py", "\t**open**"),
}


@pytest.fixture(scope="module")
def browser():
    with chromium() as running:
        yield running


@pytest.fixture(scope="module")
def context(browser):
    with browser.new_context(locale="en-US") as shared:
        yield shared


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
    for text, html in MARKDOWN.items():
        assert [chat.page.evaluate(RENDER, [text, step]) for step in (len(text), 1)] == [html, html], text
    text = "\n\n".join(MARKDOWN)
    assert len({chat.page.evaluate(RENDER, [text, step]) for step in (len(text), 1, 7)}) == 1


def test_odd_markdown_takes_linear_time(chat):
    """At this length a quadratic scan takes tens of seconds."""
    units = ["[", "[a](", "*a ", "a_ ", "`", "> ", "- ", " ", "#", " #", "<http:", "http://.", "~", "\\", "\n", "|"]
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
    assert re.search("1,?024", chat.page.inner_text("#error")) and chat.input.input_value() == "x" * 2000

    held = []
    chat.page.route(COMPLETIONS, lambda route: held.append(route), times=1)
    chat.start("First")
    chat.input.fill("Second")
    while not held:
        chat.page.wait_for_timeout(10)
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


def test_it_asks_for_the_key_under_a_prefix(context, folder, monkeypatch):
    edit_json(folder / "generation_config.json", do_sample=True, temperature=0.6)
    with (
        serving(folder, api_key=["secret"], root_path="/llm") as server,
        chatting(context, f"{server.url}/llm/") as chat,
    ):
        script(monkeypatch, server.llm, [*b"Open", EOS])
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
        assert chat.input.input_value() == "Hi" and page.get_attribute("#temperature", "placeholder") == "0.6"

        page.reload()
        chat.send("Hi")
        assert chat.transcript() == ["Hi", "Open"] and "temperature" not in chat.bodies[-1]
        assert page.evaluate("[Object.values(sessionStorage), localStorage.length]") == [["secret"], 0]


def test_a_dark_chinese_phone(browser, server, say):
    say(f"{'w' * 80}\n```\n{'x' * 80}\n```\n{'|wide' * 12}\n{'|-' * 12}\n\n" + "行\n" * 30)
    phone = {"viewport": {"width": 360, "height": 640}, "locale": "zh-CN", "color_scheme": "dark"}
    with browser.new_context(**phone) as context, chatting(context, f"{server.url}/") as chat:
        page = chat.page
        chat.input.fill("y" * 80)
        chat.press("发送")
        chat.wait()
        page.locator(".stats", has_text="token/秒").wait_for()
        scrolled = "view => new Promise(done => requestAnimationFrame(() => setTimeout(() => done(view.scrollTop))))"
        assert page.locator("#scroller").evaluate(scrolled) > 400
        chat.press("设置")
        widths = page.locator("html, #scroller, #settings").evaluate_all("all => all.map(it => it.scrollWidth)")
        assert max(widths) == 360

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
