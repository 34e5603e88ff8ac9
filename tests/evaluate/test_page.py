"""The report page, in a browser."""

import pytest

from support.browser import chromium
from support.endpoints import stand_in

CONTRAST = """() => {
  const light = (colour) => colour.match(/[\\d.]+/g).slice(0, 3).map((it) => it / 255)
    .map((it) => (it <= 0.04045 ? it / 12.92 : ((it + 0.055) / 1.055) ** 2.4))
    .reduce((sum, it, at) => sum + it * [0.2126, 0.7152, 0.0722][at], 0.05);
  const behind = (it, own = getComputedStyle(it).backgroundColor) =>
    own === "rgba(0, 0, 0, 0)" ? behind(it.parentElement) : own;
  return Math.min(...[...document.body.querySelectorAll("*")].map((it) => {
    const ratio = light(getComputedStyle(it).color) / light(behind(it));
    return Math.max(ratio, 1 / ratio);
  }));
}"""


@pytest.mark.slow
def test_subjects_sort_link_to_their_wrong_answers_and_fit_a_phone(evaluate, data):
    def reply(call):
        model, number = call.body["model"], call.text.partition("?")[0][-1]
        knows = ("法学" in call.text) == (model == "a") and number.isdigit()
        return "?" if model == "c" else "ABCD"[int(number) if knows else 0]

    with stand_in(reply) as server:
        models = [f"{server.url}#{name}" for name in ("a", "b", "b2", "c")]
        done = evaluate("--models", *models, "--datasets", "ceval_gen", "--data-dir", data)
    with chromium() as browser, browser.new_page() as page:
        page.set_content((done.folder / "report.html").read_text())
        assert done.folder.name in page.inner_text("h1") and "8 of 8 replies hold no answer" in page.inner_text(
            ".warning"
        )

        def order():
            return [text.split("\n")[0] for text in page.locator("tbody th[scope=row]").all_inner_texts()]

        assert order() == ["law", "computer_network"]
        page.get_by_role("button", name=models[0]).click()
        assert order() == ["computer_network", "law"]
        link = page.get_by_role("link", name="3 wrong of 4").first
        link.click()
        shown = page.locator(link.get_attribute("href")).locator("article")
        assert shown.count() == 3 and shown.first.is_visible()
        page.evaluate("document.querySelectorAll('details').forEach((it) => (it.open = true))")
        for scheme, width in (("light", 360), ("dark", 1280)):
            page.emulate_media(color_scheme=scheme)
            page.set_viewport_size({"width": width, "height": 700})
            assert page.evaluate("document.documentElement.scrollWidth") <= width and page.evaluate(CONTRAST) >= 4.5
