"""The code blocks of a page, and the examples in them."""

import re
import shlex
from dataclasses import dataclass
from pathlib import Path

from markdown_it import MarkdownIt

ROOT = Path(__file__).parents[3]
PAGES = sorted([*ROOT.glob("README*.md"), *ROOT.glob("docs/**/*.md")])
SHELLS = ("sh", "bash", "shell", "console")
OUTPUTS = ("", "text")
_HERE_DOCUMENT = re.compile(r"^cat > ([\w-]+\.\w+) <<'(\w+)'\n(.*?)^\2$", re.MULTILINE | re.DOTALL)
_LANGUAGES = {".jsonl": "json", ".yaml": "yaml", ".toml": "toml", ".csv": "csv"}
_OPERATORS = ("|", "||", "&&", ";", "&")


@dataclass(frozen=True)
class Block:
    line: int
    language: str
    text: str
    excuse: str | None
    """The reason in a comment `<!-- not run: REASON -->` just before it."""

    @property
    def files(self):
        """A block whose first line is `# first.py` is that file. A shell's block makes files with `cat > NAME`."""
        if self.language in SHELLS:
            return {name: text for name, _, text in _HERE_DOCUMENT.findall(self.text)}
        return dict.fromkeys(re.findall(r"\A# ([\w-]+\.\w+)\n", self.text), self.text)


@dataclass(frozen=True)
class Example:
    """One command, or one block of Python."""

    line: int
    text: str
    is_python: bool = False
    excuse: str | None = None
    output: str | None = None
    """What a console block shows after the command."""

    def __str__(self):
        return f"line {self.line}, `{self.text.strip().splitlines()[0]}`"


class Page:
    def __init__(self, text):
        self.blocks, self.mentions, excuse = [], [], None
        for token in MarkdownIt("commonmark").enable("table").parse(text):
            if token.type in ("fence", "code_block"):
                self.blocks.append(Block(token.map[0] + 1, token.info.partition(" ")[0], token.content, excuse))
            comment = re.fullmatch(r"<!-- not run: (.+?) -->\s*", token.content, re.DOTALL)
            excuse = comment[1] if comment and token.type == "html_block" else None
            spans = (it.content for it in token.children or () if it.type == "code_inline")
            self.mentions += [it for it in spans if it.startswith("abreast ")]
        commands = [it for block in self.blocks if block.language in SHELLS + OUTPUTS for it in _commands(block)]
        started = {word for it in commands for word in it.text.split()}
        scripts = [it for it in self.blocks if it.language in ("python", "py") and not started & it.files.keys()]
        self.examples = commands + [Example(it.line, it.text, True, it.excuse) for it in scripts]
        self.examples.sort(key=lambda it: it.line)

    def write_files(self, example, folder):
        """The named blocks. And the first data file that a command names is the nearest block in that format."""
        files = {name: text for block in self.blocks for name, text in block.files.items()}
        named = re.search(r"(?<![\w/.-])[\w-]+(\.jsonl|\.yaml|\.toml|\.csv)\b", example.text)
        if named and (blocks := [it for it in self.blocks if it.language == _LANGUAGES[named[1]]]):
            files.setdefault(named[0], min(blocks, key=lambda it: abs(it.line - example.line)).text)
        for name, text in files.items():
            (folder / name).write_text(text, encoding="utf-8")


def _commands(block):
    script = _HERE_DOCUMENT.sub(lambda it: "\n" * it[0].count("\n"), block.text)
    lines = list(enumerate(script.splitlines(), block.line + 1))
    if block.language in OUTPUTS:  # so that no command hides in one
        lines = [(number, text.removeprefix("$ ")) for number, text in lines if re.match(r"\$ |abreast ", text)]
    prompt = "$ " if block.language == "console" else ""
    while lines:
        number, text = lines.pop(0)
        assert text.startswith(prompt), f"line {number}: a console block begins with `$ `"
        while lines and not _is_whole(text):
            text += "\n" + lines.pop(0)[1]
        output = ""
        while prompt and lines and not lines[0][1].startswith(prompt):
            output += lines.pop(0)[1] + "\n"
        if text := _without_comment(text.removeprefix(prompt).replace("\\\n", " ")):
            yield Example(number, text, excuse=block.excuse, output=output if prompt else None)


def _without_comment(text):
    return re.sub(r"""('[^']*'|"(?:\\.|[^"\\])*")|(?:^|\s)#.*""", lambda it: it[1] or "", text).strip()


def _is_whole(text):
    try:
        shlex.split(_without_comment(text))
    except ValueError:  # an open quote, or a backslash at the end
        return False
    return True


def programs(command):
    """The words of each program in a line of shell, without the variables before it and its redirections."""
    lexer = shlex.shlex(command, posix=True, punctuation_chars=True)
    lexer.whitespace_split, lexer.commenters = True, ""
    found = [[]]
    for word in lexer:
        if word in _OPERATORS:
            found.append([])
        elif word in ("<", ">", ">>"):
            next(lexer)
        elif found[-1] or not re.match(r"\w+=", word):
            found[-1].append(word)
    return [words for words in found if words]
