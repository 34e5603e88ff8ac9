"""Timings on disk: one entry of the cache for each type of GPU and its libraries, whatever the models."""

import hashlib

from abreast.backends.cuda.tuning.timing import Timing
from abreast.backends.source_digest import source_digest
from abreast.core.notices import notice
from abreast.system import disk_cache

_SOURCES = (
    "backends/cuda/kernels/*.py",
    "backends/cuda/tuning/*.py",
    "backends/cuda/abi.py",
    "backends/torch/ops/*.py",
    "backends/torch/weights.py",
    "backends/torch/quantized.py",
)
_TYPES = (str, str, str, float | None, int, bool, str)


class TimingCache:
    """``setting`` names the GPU and the versions. A case's name holds its stage, size and number type."""

    def __init__(self, setting: str) -> None:
        self._entry, self._setting = disk_cache.Entry("tuning", setting, source_digest(_SOURCES)), setting
        self._new: dict[str, list[Timing]] = {}
        with self._entry.lock():
            self._known = self._read()

    def _read(self) -> dict[str, list[Timing]]:
        """A case that is damaged is left out, and so timed again."""
        notes = self._entry.notes()
        cases = notes.items() if isinstance(notes, dict) else ()
        return {name: [Timing(*row) for row in rows] for name, rows in cases if _is_sound(rows)}

    def get(self, case: str) -> list[Timing]:
        return self._known.get(_key(case), [])

    def put(self, case: str, timings: list[Timing]) -> None:
        if timings != self.get(case):
            self._new[_key(case)] = timings

    def save(self) -> None:
        """Keeps what other processes have saved meanwhile."""
        if not self._new:
            return
        try:
            with self._entry.lock():
                cases = self._read() | self._new
                with self._entry.building(f"kernel timings for {self._setting}") as (_, notes):
                    notes.update(cases)
        except OSError as error:
            notice(
                f"the kernels' timings cannot be kept in {disk_cache.root()} ({error.strerror}), so each start takes "
                "them again.",
                "Set ABREAST_CACHE_DIR to a writable folder.",
            )


def _key(case: str) -> str:
    return hashlib.sha256(case.encode()).hexdigest()[:24]


def _is_sound(rows: object) -> bool:
    def is_timing(row: object) -> bool:
        return isinstance(row, list) and len(row) == len(_TYPES) and all(map(isinstance, row, _TYPES))

    return isinstance(rows, list) and all(map(is_timing, rows))
