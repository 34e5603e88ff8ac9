"""Which examples run. One that is neither excused nor known to be safe fails the test.

To excuse a block, add a row to NOT_RUN, or put `<!-- not run: REASON -->` before it on its page.
"""

import re

from support.manual.pages import programs

OWN_SERVER = re.compile(r"(?<=http://)(127\.0\.0\.1|localhost):8000\b")
"""What a page means by this is the server that the test has started."""

NOT_RUN = {
    r"\bpip install\b|\bvenv\b|^git clone\b|^make chat\b": "installs packages; `make check-install` covers that",
    r"^make (test|lint|bench|docs)|\bpytest\b": "runs the tests, or rewrites the checkout",
    r"gpu[-_]check": "needs a GPU",
    r"^python benchmarks/": "is a benchmark",
    r"^ray |executor[-_]backend\W+ray|--nnodes": "needs other hosts; `make two-hosts` covers that",
    r"--host[ =](?!127\.0\.0\.1)": "listens beyond loopback",
    r"^(sudo|docker|kubectl|systemctl|journalctl) ": "changes the system",
    r"://[\w.]*example\.com": "reaches another host",
    r"--models vllm_\w+": "needs OpenCompass, whose model file it names",
}

COSTLY = re.compile(r"^abreast (bench|doctor$)| -[tpd]p \d|--variants|--judge|gsm8k|--backend hf")
"""These start several ranks or generate much, so CI leaves them to `make test-all`."""

_MODULES = ("abreast", "abreast.distributed.launch", "abreast.entrypoints.openai.api_server")
_PROGRAMS = ("abreast", "curl", "echo", "printf")


def excuse(example):
    return example.excuse or next((why for pattern, why in NOT_RUN.items() if re.search(pattern, example.text)), None)


def hazard(example):
    """Why it is not safe to run, if it is not."""
    text = OWN_SERVER.sub("OURS", example.text)
    if found := re.search(r"\w+://(?!OURS)\S+|\b(?!127\.0\.0\.1\b)\d+(\.\d+){3}\b", text):
        return f"it names the address {found[0]}"
    if found := re.search(r"\b(HF_(HOME|HUB_CACHE|ENDPOINT)|ABREAST_CACHE_DIR|HOME|PATH|PYTHONPATH)\b", text):
        return f"it may set {found[0]}, which keeps the example apart from the real machine"
    if example.is_python:
        found = re.search(r"\b(subprocess|os\.system|ray)\b", text)
        return found and f"it may start any program, by {found[0]}"
    if found := re.search(r"\$\(|`|[\s=<>](/|\.\./)\S*", re.sub(r"'[^'/]*'|'[{\[][^']*'", "", text)):
        return f"it has {found[0].strip()}, which may reach outside its folder"
    return next((f"it starts {words[0]}" for words in programs(text) if not _is_known(words)), None)


def _is_known(words):
    if words[0] not in ("python", "python3") or len(words) < 2:
        return words[0] in _PROGRAMS
    return words[1].endswith(".py") or (words[1] == "-m" and words[2] in _MODULES)


def abreast_arguments(words):
    """What the `abreast` command would be given for these words, or None if they are another program's."""
    if words[0] in ("python", "python3") and words[1:2] == ["-m"]:
        command = dict(zip(_MODULES, ([], ["launch"], ["serve"]), strict=True)).get(words[2])
        return None if command is None else [*command, *words[3:]]
    return words[1:] if words[0].rpartition("/")[2] == "abreast" else None
