"""``abreast pull``, ``abreast list`` and ``abreast rm``"""

import argparse
import json
import sys
from typing import Any

from abreast.cli import flags
from abreast.core.errors import AbreastError, ConfigError, printable
from abreast.core.notices import notice
from abreast.core.sizes import format_size
from abreast.options.command import add_command
from abreast.options.config import EngineConfig
from abreast.system import cache_contents, disk_cache

_PULL_OPTIONS = (
    *("revision", "download_dir", "hf_token", "load_format", "tokenizer", "tokenizer_revision"),
    *("skip_tokenizer_init", "hf_overrides", "task"),
)
"""Those that decide which files a start fetches, and whether it takes them."""


def add_commands(commands: Any) -> None:
    pull = add_command(commands, "pull", "Download the files that a start needs, unless the model cannot run.", _pull)
    pull.add_argument("models", nargs="+", metavar="MODEL", help="a Hub id, a short name, or owner/repo:Q4_K_M")
    flags.add_options(pull, EngineConfig, _PULL_OPTIONS, "engine.")

    listing = add_command(commands, "list", "Show the downloaded models and their packed weights, with sizes.", _list)
    listing.add_argument("--json", action="store_true", help="print a JSON list, with sizes in bytes")

    summary = (
        "Delete models' downloads and packed weights. The Hugging Face cache is shared, so other tools lose those "
        "downloads too. Your own folders and Ollama's files are never deleted."
    )
    remove = add_command(commands, "rm", summary, _remove)
    remove.add_argument("models", nargs="+", metavar="MODEL", help="a name that `abreast list` shows, or a short name")
    for parser in (listing, remove):
        parser.add_argument("--download-dir", metavar="DIR", help="the downloads' folder, if not the Hub's own cache")


def _pull(args: argparse.Namespace) -> int:
    """One model's failure does not stop the others."""
    from abreast.cli import misplaced
    from abreast.runner.model import open_model

    status = 0
    for name in dict.fromkeys(args.models):
        config = EngineConfig.from_options({**flags.given(args, "engine."), "model": name})
        if config.load_format == "dummy":
            raise ConfigError("With --load-format dummy there are no weights to download. Leave it out.")
        try:
            misplaced.check_model(args.command, name)
            checkpoint = open_model(config).checkpoint
        except AbreastError as error:
            print(f"abreast: error: {error}", file=sys.stderr)
            status = 1
        else:
            state = "is downloaded" if checkpoint.revision else "needs no download"
            print(f"{name} {state}: {checkpoint.path}", flush=True)
    return status


def _list(args: argparse.Namespace) -> int:
    from abreast.checkpoint.inventory import hub_cache, stored_models

    models = stored_models(args.download_dir)
    if args.json:
        entries = [
            {"name": it.name, "source": it.source, "size": it.size, "packed": it.packed_size, "note": it.note}
            for it in models
        ]
        print(json.dumps(entries, indent=2))
        return 0
    if not models:
        notice(f"there is no model in {hub_cache(args.download_dir)}. `abreast pull MODEL` downloads one.")
        return 0
    rows = [("NAME", "DOWNLOAD", "PACKED", "FROM")]
    for it in models:
        size, packed = (format_size(size) if size else "-" for size in (it.size, it.packed_size))
        rows.append((printable(it.name), size, packed, f"{it.source} ({it.note})" if it.note else it.source))
    width = max(len(row[0]) for row in rows)
    for name, size, packed, source in rows:
        print(f"{name:{width}}  {size:>10}  {packed:>10}  {source}")
    return 0


def _remove(args: argparse.Namespace) -> int:
    """Nothing is deleted unless every name is right."""
    from abreast.checkpoint import removal
    from abreast.checkpoint.inventory import stored_models

    models = stored_models(args.download_dir)
    chosen = {model.name: model for model in (removal.choose(name, models) for name in args.models)}
    for model in chosen.values():
        removal.check_deletable(model)
    for model in chosen.values():
        models.remove(model)
        if model.repo:
            size = format_size(removal.delete_download(model, models))
            print(f"Deleted {model.name}: freed {size} in {model.repo.parent}, which other Hugging Face tools share.")
        if model.packed:
            size = format_size(cache_contents.delete(model.packed))
            print(f"Deleted the packed weights of {model.name}: freed {size} in {disk_cache.root()}.")
        if not model.repo and not model.note:
            print(removal.why_kept(model))
    return 0
