"""Downloads one GGUF model of a repository's many. Its header is read first, so that one that cannot run is not."""

import contextlib
import functools
import http.client
import urllib.request
from collections.abc import Mapping
from pathlib import Path

from abreast.checkpoint.gguf import files
from abreast.checkpoint.gguf.checkpoint import GgufCheckpoint
from abreast.checkpoint.gguf.header import Header, parse_header
from abreast.checkpoint.hub import SHORT_TIMEOUT, TIMEOUT, HubRepo
from abreast.core.errors import CheckpointError


class _NoPreview(Exception):
    """The download that follows will say why, if it fails too."""


def open_on_hub(repo: HubRepo, tag: str | None, fetch: bool, sizes: Mapping[str, int] | None = None) -> GgufCheckpoint:
    """``sizes`` are those of the repository's files, if they have been asked for."""
    snapshot, cached = repo.cached(), []
    if snapshot:
        held = {str(path.relative_to(snapshot)) for path in snapshot.rglob("*") if path.exists()}
        cached = [name for name in files.models_among(held) if held.issuperset(files.parts(name))]
        if len(found := files.matching(cached, tag or files.USUAL[0])) == 1:
            return GgufCheckpoint(snapshot / found[0], snapshot.name)
    if sizes is None:
        try:
            with repo.explained():
                sizes = repo.sizes(repo.revision, SHORT_TIMEOUT if cached and not tag else TIMEOUT)
        except CheckpointError:
            if tag or not snapshot or not cached:
                raise
            sizes = dict.fromkeys(cached, 0)
    first = files.choose(repo.name, sizes, tag)
    if snapshot and first in cached:
        return GgufCheckpoint(snapshot / first, snapshot.name)
    if absent := [name for name in files.parts(first) if name not in sizes]:
        raise CheckpointError(f"{repo.name} lacks {absent[0]}. Use another of its files.")
    download = functools.partial(_download, repo, first, sizes)
    with contextlib.suppress(_NoPreview):
        return GgufCheckpoint(Path(repo.name, first), remote=(functools.partial(_preview, repo, sizes), download))
    return download(fetch)


def _preview(repo: HubRepo, sizes: Mapping[str, int], path: Path) -> Header:
    """The connection is closed once the header has been read."""
    from huggingface_hub import hf_hub_url
    from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]

    name = str(path.relative_to(repo.name))
    request = urllib.request.Request(hf_hub_url(repo.name, name, revision=repo.revision))
    for key, value in build_hf_headers(token=repo.token).items():
        request.add_unredirected_header(key, value)  # the token is for the Hub, and not for the host that it points to
    try:
        if not sizes[name]:
            raise _NoPreview
        with urllib.request.urlopen(request, timeout=TIMEOUT) as reply:
            return parse_header(reply, path, sizes[name])
    except (OSError, http.client.HTTPException):
        raise _NoPreview from None


def _download(repo: HubRepo, first: str, sizes: Mapping[str, int], now: bool) -> GgufCheckpoint:
    names, snapshot = files.parts(first), repo.cached()
    size = sum(sizes[name] for name in names if not (snapshot and (snapshot / name).exists()))
    with repo.explained():
        repo.announce_download(f"{repo.name}/{first}", size, now)
        path, *_ = [repo.download(name, repo.revision) for name in names]
    snapshot = path.parents[first.count("/")]
    repo.note_layout(snapshot, sizes)
    return GgufCheckpoint(path, snapshot.name)
