"""The system's Chromium, headless and able to reach 127.0.0.1 alone."""

import contextlib
import re
import shutil

import pytest

NAMES = ("chromium", "chromium-browser", "google-chrome")
FLAGS = (
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--disable-quic",
    "--disable-gpu",
    "--no-first-run",
    "--no-proxy-server",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
)


@contextlib.contextmanager
def chromium():
    playwright = pytest.importorskip("playwright.sync_api", reason="the chat page's tests need the playwright package")
    path = next(filter(None, map(shutil.which, NAMES)), None)
    if path is None:
        pytest.skip(f"the chat page's tests need one of {', '.join(NAMES)} on PATH (Debian: apt install chromium)")
    with playwright.sync_playwright() as driver, driver.chromium.launch(executable_path=path, args=FLAGS) as browser:
        yield browser


class Chat:
    """The chat page in a tab, with a record of its requests and of its faults."""

    def __init__(self, page, url):
        self.page, self.url, self.requests, self.faults = page, url, [], []
        page.set_default_timeout(20_000)
        page.on("request", lambda request: self.requests.append(request))
        page.on("pageerror", lambda error: self.faults.append(str(error)))
        page.on("console", lambda line: "Content Security Policy" in line.text and self.faults.append(line.text))
        self.input, self.reply = page.locator("#input"), page.locator(".assistant").last
        self.answer = self.reply.locator("> .markdown")
        page.goto(url)

    @property
    def bodies(self):
        return [request.post_data_json for request in self.requests if request.url.endswith("/chat/completions")]

    def press(self, name):
        self.page.get_by_role("button", name=name, exact=True).click()

    def start(self, text):
        self.input.fill(text)
        self.input.press("Enter")

    def wait(self):
        self.page.wait_for_selector("#send")

    def send(self, text):
        self.start(text)
        self.wait()

    def titles(self):
        return self.page.locator("#conversations a").all_text_contents()

    def stored(self):
        return self.page.evaluate("({...localStorage})")

    def downloaded(self, button):
        with self.page.expect_download() as download:
            self.press(button)
        return download.value.path().read_text(encoding="utf-8")

    def upload(self, data):
        """Imports a file, and returns what the page says of it."""
        result = self.page.locator("#import-result")
        result.evaluate("node => node.replaceChildren()")
        self.page.set_input_files("#import-file", {"name": "a.json", "mimeType": "application/json", "buffer": data})
        return result.filter(has_text=re.compile(".")).text_content()

    def transcript(self):
        return self.page.locator(".user, .assistant > .markdown").all_text_contents()


@contextlib.contextmanager
def chatting(context, url):
    """Fails if a script throws, the page breaks its content security policy, or a request goes outside ``url``."""
    with context.new_page() as page:
        chat = Chat(page, url)
        yield chat
        assert not chat.faults, chat.faults
        strays = [request.url for request in chat.requests if not request.url.startswith(url)]
        assert not strays, strays
