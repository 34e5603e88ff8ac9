"""Beam search. Beams are ordinary sequences that share their pages, and wait for each other after every token."""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from abreast.api.beam_params import BeamSearchParams
from abreast.core.step import Array, record_type
from abreast.engine.request import Request
from abreast.scheduler.scheduler import Scheduler, TokenRun
from abreast.scheduler.sequence import Sequence


class Path(NamedTuple):
    """A reply, as its last token and the path before it."""

    before: "Path | None"
    record: Array
    """With the token's own logprob and rank."""
    total: np.float32
    """Summed in float32, as in transformers."""
    length: int
    tail: bytes
    """As much of its text as a stop string could need."""


@dataclass(eq=False)
class BeamRequest(Request):
    """Its choices stay empty until the search ends. They then take the best replies, as if those had been sampled."""

    search: BeamSearchParams = field(kw_only=True)
    root: Sequence = field(kw_only=True)

    def __post_init__(self) -> None:
        self._beams: dict[Sequence, Path | None] = {self.root: None}
        self._candidates: dict[Sequence, Array] = {}
        self._ended: list[tuple[np.float32, Path]] = []
        self._stops = [stop.encode(errors="replace") for stop in self.params.stop or ()]
        self.root.width = self.search.beam_width

    def withdraw(self, scheduler: Scheduler) -> None:
        """The beams that have offered their candidates will do so again."""
        super().withdraw(scheduler)
        self._candidates = {}

    @property
    def sequences(self) -> list[Sequence]:
        return list(self._beams)

    @property
    def first(self) -> Sequence:
        return self.root

    @property
    def width(self) -> int:
        return self.search.beam_width

    def take(self, run: TokenRun, scheduler: Scheduler) -> None:
        assert run.records is not None
        self._candidates[run.sequence] = run.records.copy()
        if len(self._candidates) < len(self._beams):
            return
        going = self._choose()
        if going and not self._settled(going[0][1]):
            self._branch(going, scheduler)
            return
        self._drop_beams(scheduler)
        for index, choice in enumerate(self.choices):
            for record in self._records(self._ended[min(index, len(self._ended) - 1)][1]):
                choice.sequence.tokens.append(int(record["token"][0]))
                self.advance(choice, choice.sequence.tokens[-1], None if self.params.logprobs is None else record)
            if not choice.finish_reason:
                choice.finish("stop")

    def end(self, reason: str, scheduler: Scheduler) -> None:
        self._drop_beams(scheduler)
        for choice in self.choices:
            choice.finish(reason)

    def _choose(self) -> list[tuple[Sequence, Path]]:
        """The beams that go on, best first. Of those that end, only one that ranks within the width counts."""
        beams, width = list(self._beams), self.search.beam_width
        totals = np.array([path.total if path else 0 for path in self._beams.values()], np.float32)
        totals = totals[:, None] + np.concatenate([self._candidates[beam]["top_logprobs"] for beam in beams])
        going: list[tuple[Sequence, Path]] = []
        at_limit = len(beams[0].tokens) + 1 - self.prompt_length == self.max_tokens
        for place, flat in enumerate(np.argsort(-totals, axis=None, kind="stable").tolist()):
            if place >= width and (len(going) == width or at_limit):
                break
            row, rank = divmod(flat, totals.shape[1])
            path, ends = self._extended(beams[row], rank, totals[row, rank])
            if not ends:
                going.append((beams[row], path))
            elif place < width:
                self._ended.append((self._score(path.total, path.length), path))
        self._ended = sorted(self._ended, key=lambda ended: -ended[0])[:width]
        self._candidates = {}
        return going

    def _extended(self, beam: Sequence, rank: int, total: np.float32) -> tuple[Path, bool]:
        before, candidates, top = self._beams[beam], self._candidates[beam][0], self.params.logprobs or 0
        token, logprob = int(candidates["top_tokens"][rank]), candidates["top_logprobs"][rank]
        record = np.array(
            [(token, logprob, rank + 1, candidates["top_tokens"][:top], candidates["top_logprobs"][:top])],
            record_type(top),
        )
        length, tail = (before.length, before.tail) if before else (0, b"")
        if self._stops and self.pieces:
            tail = tail[-max(map(len, self._stops)) :] + self.pieces[token]
        ends = token in self.eos or token in (self.params.stop_token_ids or ()) or length + 1 == self.max_tokens
        return Path(before, record, total, length + 1, tail), ends or any(stop in tail for stop in self._stops)

    def _score(self, total: np.float32, length: int) -> np.float32:
        return np.float32(float(total) / length**self.search.length_penalty)

    def _settled(self, best: Path) -> bool:
        """Whether no open beam is expected to beat the worst of a full set of ended ones."""
        search = self.search
        if len(self._ended) < search.beam_width:
            return False
        length = self.max_tokens if search.early_stopping == "never" and search.length_penalty > 0 else best.length
        return search.early_stopping is True or bool(self._score(best.total, length) <= self._ended[-1][0])

    def _branch(self, going: list[tuple[Sequence, Path]], scheduler: Scheduler) -> None:
        """A beam's best child takes its place. Beams without one go first, to make room for the forks."""
        parents = {parent for parent, _ in going}
        for beam in [beam for beam in self._beams if beam not in parents]:
            self._retire(beam, scheduler)
        self._beams, self.root.width = {}, 1
        for parent, path in going:
            token = int(path.record["token"][0])
            if parent in self._beams:
                child = parent.sibling(token)
                self._beams[child] = path
                scheduler.fork(parent, child, len(child.tokens) - 1)
            else:
                self._beams[parent] = path
                scheduler.extend(parent, token)

    def _drop_beams(self, scheduler: Scheduler) -> None:
        while self._beams:
            self._retire(self._beams.popitem()[0], scheduler)

    @staticmethod
    def _records(path: Path | None) -> list[Array]:
        records = []
        while path:
            records.append(path.record)
            path = path.before
        return records[::-1]
