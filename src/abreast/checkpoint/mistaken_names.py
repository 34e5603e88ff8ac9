"""What people give in place of a model's name: a link, a server's address, or one file of a model."""

import os
import re
import shlex
from pathlib import Path
from typing import NamedTuple
from urllib.parse import unquote, urlsplit

from abreast.checkpoint.gguf import ollama
from abreast.checkpoint.gguf.files import is_gguf
from abreast.options.names import SHORT_NAMES

_HUB_HOSTS = ("huggingface.co", "hf.co", "hf-mirror.com")
_SITES = r"(www\.)?(ollama\.com|modelscope\.cn|hf-mirror\.com)/|www\.huggingface\.co/|(huggingface|hf)\.co(/[^/:]+){2}/"
"""Links that are often pasted without https://. hf.co/owner/repo is a name that works."""
_ADDRESS = r"(localhost|\d{1,3}(\.\d{1,3}){3}|\[[\da-f:]+\])(:\d+)?(/v1/?)?$|[\w.-]+:\d+/v1/?$"
_SETTINGS = {"config.json": "a model", "adapter_config.json": "an adapter"}
_MODEL_FILES = (".safetensors", ".bin", ".json", ".model", ".jinja", ".txt", ".md")


class Mistake(NamedTuple):
    given: str
    """The name, without any password or query."""
    what: str
    """Follows "is", and ends with what to do."""
    words: tuple[str, ...] = ()
    """What works in its place on a command line: a model, and any flags."""
    is_server: bool = False

    def __str__(self) -> str:
        return f"{self.given} is {self.what}"


def recognise(name: str) -> Mistake | None:
    """None for a name that may well be a model's."""
    path = Path(os.path.expanduser(name))
    if name.lower() in SHORT_NAMES:
        return None
    if os.path.exists(path):
        return _file(name, path.absolute()) if path.suffix in _MODEL_FILES and path.is_file() else None
    if re.match(_ADDRESS, name, re.IGNORECASE):
        return _link(f"http://{name}")
    if re.match(_SITES, name, re.IGNORECASE) and not ollama.tags(name):  # Ollama's names may begin with a host
        return _link(f"https://{name}")
    return _link(name) if re.match(r"[a-z][a-z\d+]*://", name, re.IGNORECASE) else None


def _file(name: str, path: Path) -> Mistake | None:
    if is_gguf(path):
        return None
    whose = "an adapter" if path.name.startswith("adapter_") else None
    whose = whose or next((it for file, it in _SETTINGS.items() if (path.parent / file).exists()), None)
    folder = str(path.parent)
    return Mistake(name, f"a file of {whose}. Give its folder, {folder}", (folder,)) if whose else None


def _link(url: str) -> Mistake:
    try:
        parts = urlsplit(url)
    except ValueError:
        return Mistake("The name", "a URL. Give a Hub id such as owner/name, a folder or a GGUF file")
    host, steps = (parts.hostname or "").removeprefix("www."), [unquote(it) for it in parts.path.split("/") if it]
    shown = f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path}"
    if parts.scheme == "file":
        return Mistake(shown, f"a URL. Give the path, {unquote(parts.path)}", (unquote(parts.path),))
    if parts.scheme == "hf":
        return _on_the_hub(shown, [parts.netloc, *steps[:1], *(["blob", "main", *steps[1:]] if steps[1:] else [])])
    if host in _HUB_HOSTS:
        return _on_the_hub(shown, steps)
    if parts.scheme == "ollama" or (host == "ollama.com" and steps and steps[0] not in ("v1", "api")):
        model = "/".join([parts.netloc, *steps] if parts.scheme == "ollama" else steps[:2]).removeprefix("library/")
        fix = f"Run `ollama pull {shlex.quote(model)}`, and then give its name"
        return Mistake(shown, f"a model in Ollama's library, which only Ollama downloads. {fix}", (model,))
    if steps and steps[-1].lower().endswith(".gguf") and parts.scheme in ("http", "https"):
        fix = f"Download it with `curl -L -o {shlex.quote(steps[-1])} {shlex.quote(shown)}`, and then give the file"
        return Mistake(shown, f"a link to a GGUF file. {fix}", (f"./{steps[-1]}",))
    if parts.scheme not in ("http", "https") or host in ("modelscope.cn", "github.com"):
        return Mistake(shown, "not on the Hugging Face Hub. Download the model from there, and give its folder")
    return Mistake(shown, "a URL, such as a running server has, and not a model", is_server=True)


def _on_the_hub(shown: str, steps: list[str]) -> Mistake:
    """``steps`` are as in owner/repo/blob/main/file.gguf."""
    if not steps or steps[0] in ("datasets", "spaces", "collections", "models", "docs", "blog", "papers"):
        return Mistake(shown, "a page on the Hub, but not a model's. Give a model's id, such as owner/name")
    length = 1 if steps[1:2] in (["tree"], ["blob"], ["resolve"]) else 2
    model, rest = "/".join(steps[:length]), steps[length:]
    revision = rest[1] if len(rest) > 1 and rest[0] in ("tree", "blob", "resolve", "commit") else "main"
    what = "a model's page on the Hub"
    if rest[2:] and rest[-1].lower().endswith(".gguf"):
        model, what = f"{model}:{'/'.join(rest[2:])}", "a link to a GGUF file on the Hub"
    flags = () if revision == "main" else ("--revision", revision)
    return Mistake(shown, f"{what}. Give its name, {model}", (model, *flags))
