import re

from support.manual.pages import PAGES, ROOT


def test_every_link_leads_somewhere():
    for page in PAGES:
        for name, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / name if name else page
            assert target.exists(), (page.name, name)
            if anchor:
                headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
                assert anchor in [re.sub(r"[^\w-]", "", it.lower().replace(" ", "-")) for it in headings], (
                    page,
                    anchor,
                )


def test_every_quoted_error_is_in_the_source():
    source = re.sub(r'"\n\s*f?"', "", "".join(path.read_text() for path in ROOT.glob("src/**/*.py")))
    quoted = re.findall(r"^\| `(.*?)` \|", (ROOT / "docs/errors.md").read_text(), re.MULTILINE)
    assert quoted and [text for text in quoted if text not in source] == []
