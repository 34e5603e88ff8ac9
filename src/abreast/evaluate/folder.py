"""The work folder. docs/evaluation-results.md gives its format, which later versions must go on reading."""

import contextlib
import datetime
import json
import os
import re
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import filelock

from abreast.core.errors import ConfigError, brief
from abreast.core.notices import notice
from abreast.evaluate.grading import Record, key_of
from abreast.evaluate.tasks import Job, JobKey, Task, digest
from abreast.system.interrupts import interrupts_deferred
from abreast.system.writes import close_quietly, writing

FORMAT = 1
MANIFEST = "run.json"
LATEST = "latest"
_FIX = "Run the command that made it, or leave out --reuse to start again."
RESUME = "run the command again with --reuse; what was finished is kept"
_SYNC_SECONDS = 5.0


def find_run(work_dir: Path, reuse: str | None) -> Path | None:
    if reuse is None:
        return None
    if reuse == LATEST:
        runs = [path.parent for path in (*sorted(work_dir.glob(f"*/{MANIFEST}")), work_dir / MANIFEST) if path.exists()]
        if not runs:
            notice(f"{work_dir} holds no run of Abreast's to resume, so a new one starts.")
        return runs[-1] if runs else None
    for path in (work_dir / reuse, Path(reuse)):
        if (path / MANIFEST).exists():
            return path
    raise ConfigError(f"There is no {(work_dir / reuse / MANIFEST).absolute()}. Name a run's folder after --reuse.")


def new_run(work_dir: Path) -> Path:
    """Runs are named by the time, so that they sort by it. If that name is taken, the next free second is used."""
    try:
        work_dir.mkdir(parents=True, exist_ok=True)
        second = int(time.time())
        while True:
            with contextlib.suppress(FileExistsError):
                (path := work_dir / time.strftime("%Y%m%d_%H%M%S", time.localtime(second))).mkdir()
                return path
            second += 1
    except OSError as error:
        raise ConfigError(f"{work_dir.absolute()} cannot hold results ({error.strerror}). Change --work-dir.") from None


def write_atomically(path: Path, pieces: Iterator[bytes] | Sequence[bytes]) -> None:
    """Whenever the process dies, the file is either the old one or the new one."""
    scratch = path.with_name(f".{path.name}.part")
    with writing(path, RESUME):
        try:
            with scratch.open("wb") as file:
                file.writelines(pieces)
                file.flush()
                os.fsync(file.fileno())
            scratch.replace(path)
        finally:
            scratch.unlink(missing_ok=True)


def _file_name(name: str) -> str:
    """The digest keeps apart names that differ only in case or in what was replaced."""
    return re.sub(r"[^\w.-]+", "_", name)[-48:].strip("._") + "-" + digest(name)[:6]


def _as_bytes(value: Any, **style: Any) -> bytes:
    return json.dumps(value, ensure_ascii=False, **style).encode(errors="backslashreplace") + b"\n"


def _started(manifest: Path) -> str:
    """A manifest of the first release has no date, but was written when its run last started."""
    when = datetime.datetime.fromtimestamp(manifest.stat().st_mtime if manifest.exists() else time.time())
    return when.astimezone().isoformat(timespec="seconds")


def _settings(task: Task) -> dict[str, Any]:
    own = task.definition
    shots = len(own.examples) + len(task.data.subjects[0].shots)
    replies = {"samples": own.samples, "chat": task.chat, "sampling": task.sampling} if task.replies else {}
    return {"scorer": own.scoring, "shots": shots, "system": task.system, **replies}


class WorkFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.about: dict[str, Any] = {}
        """When the run started, and how it was last asked for."""
        self._files: dict[tuple[str, str], Path] = {}

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            try:
                stack.enter_context(filelock.FileLock(self.path / ".lock", timeout=0))
            except filelock.Timeout:
                raise ConfigError(f"Another run is writing to {self.path}. Wait, or leave out --reuse.") from None
            except NotImplementedError:  # a file system without locks
                pass
            except OSError:
                with writing(self.path / ".lock", RESUME):
                    raise
            yield

    def claim(
        self, tasks: Sequence[Task], identities: Mapping[str, Mapping[str, Any]], about: Mapping[str, Any]
    ) -> dict[Task, set[Any]]:
        """Returns each task's finished items. Raises, and changes nothing, if the folder holds another run's work."""
        stored = self._manifest()
        wanted = json.loads(json.dumps(identities, default=repr))
        by_key = {(task.spec.name, task.data.asked): task for task in tasks}
        for entry in stored["tasks"]:
            name, key = entry["model"], (entry["model"], entry["dataset"])
            self._files[key] = self.path / entry["items"]
            if key not in by_key:
                raise ConfigError(f"{self.path} holds {name} on {key[1]}, which this command does not ask for. {_FIX}")
            theirs = stored["models"][name]
            if differ := [each for each in theirs if theirs[each] != wanted[name].get(each)]:
                changes = (f"{it} was {brief(theirs[it])}, and is {brief(wanted[name].get(it))}" for it in differ)
                raise ConfigError(f"{self.path} holds results of another {name}: {'; '.join(changes)}. {_FIX}")
        for key in by_key:
            self._files.setdefault(key, self.path / "items" / _file_name(key[0]) / f"{_file_name(key[1])}.jsonl")
        done = {task: self._done(task) for task in tasks}
        listed: list[dict[str, Any]] = [
            {"model": model, "dataset": dataset, "items": self._files[model, dataset].relative_to(self.path).as_posix()}
            for model, dataset in by_key
        ]
        for entry, task in zip(listed, by_key.values(), strict=True):
            entry |= _settings(task)
        self.about = {"started": stored.get("started") or _started(self.path / MANIFEST), **about}
        manifest = {"format": FORMAT, **self.about, "models": wanted, "tasks": listed}
        write_atomically(self.path / MANIFEST, [_as_bytes(manifest, indent=2, default=repr)])
        return done

    def _manifest(self) -> dict[str, Any]:
        path = self.path / MANIFEST
        if not path.exists():
            return {"tasks": []}
        try:
            stored: dict[str, Any] = json.loads(path.read_bytes())
            if stored["format"] > FORMAT:
                raise ConfigError(f"{path} has format {stored['format']}, and this Abreast reads {FORMAT}. Upgrade it.")
            for entry in stored["tasks"]:
                dict(stored["models"][entry["model"]]), hash(entry["dataset"])
                (self.path / entry["items"]).resolve().relative_to(self.path.resolve() / "items")
        except ConfigError:
            raise
        except (ValueError, KeyError, TypeError, RecursionError):
            raise ConfigError(f"{path} is damaged. Restore it, or leave out --reuse to start again.") from None
        return stored

    def _done(self, task: Task) -> set[Any]:
        jobs, done = {job.key: job for job in task.jobs}, set()
        for key, (record, _) in self._index(
            task, lambda it: (it["digest"], "error" in it and "reply" not in it)
        ).items():
            item = f"item {key[1]} of {task.data.asked} {key[0]}".rstrip()
            if key not in jobs:
                raise ConfigError(f"{self.path} holds {item}, which this --limit, --samples or data leaves out. {_FIX}")
            if record[0] != task.digest(jobs[key]):
                raise ConfigError(
                    f"{self.path} holds {item} for {task.spec.name} with another prompt, answer or setting (a "
                    f"length, the seed, sampling or stop words). {_FIX}"
                )
            if not record[1]:
                done.add(key)
        return done

    def _file(self, task: Task) -> Path:
        return self._files[task.spec.name, task.data.asked]

    def _index(self, task: Task, keep: Callable[[Record], Any]) -> dict[JobKey, tuple[Any, int]]:
        """For each item, ``keep(record)`` and the file offset of its last record. A truncated line is skipped."""
        found: dict[JobKey, tuple[Any, int]] = {}
        with contextlib.suppress(FileNotFoundError), self._file(task).open("rb") as file:
            offset = 0
            for line in file:
                with contextlib.suppress(ValueError, KeyError, TypeError, RecursionError):
                    record = json.loads(line)
                    if record["digest"] and record.keys() & {"scores", "losses", "reply", "error"}:
                        found[key_of(record)] = keep(record), offset
                offset += len(line)
        return found

    def records(self, task: Task) -> list[Record]:
        """In the order of the jobs, without the prompts."""
        found = self._index(task, lambda record: {key: value for key, value in record.items() if key != "prompt"})
        return [found[job.key][0] for job in task.jobs]

    def stored(self, task: Task) -> Iterator[tuple[Job, Record]]:
        """The whole records that are there so far, read one at a time."""
        if found := self._index(task, lambda record: None):
            with self._file(task).open("rb") as file:
                for job in (job for job in task.jobs if job.key in found):
                    file.seek(found[job.key][1])
                    yield job, json.loads(file.readline())

    @contextlib.contextmanager
    def appending(self, task: Task) -> Iterator[Callable[[Record], None]]:
        """Records go in as they finish, and are put in order once all are there."""
        path = self._file(task)
        with writing(path, RESUME):
            path.parent.mkdir(parents=True, exist_ok=True)
            file = path.open("ab")
        synced = time.monotonic()

        def write(data: bytes) -> None:
            nonlocal synced
            with writing(path, RESUME):
                with interrupts_deferred():
                    file.write(data)
                    file.flush()
                if time.monotonic() - synced > _SYNC_SECONDS:
                    os.fsync(file.fileno())
                    synced = time.monotonic()

        try:
            write(b"\n" if file.tell() else b"")  # the last line may have been cut short
            yield lambda record: write(_as_bytes(record))
        finally:
            close_quietly(file)
        found = self._index(task, lambda record: None)

        def in_order() -> Iterator[bytes]:
            with path.open("rb") as file:
                for job in task.jobs:
                    file.seek(found[job.key][1])
                    yield file.readline()

        write_atomically(path, in_order())
