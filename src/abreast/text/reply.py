"""The one incremental decoder. A plain reply is the joined stream."""

import codecs
from collections.abc import Callable, Collection, Sequence

from abreast.text.pieces import Pieces


class ReplyText:
    """Holds back partial characters, and text that may be the start of a stop string. ``chunks`` only grows."""

    def __init__(
        self,
        pieces: Pieces,
        stops: Sequence[str],
        keep_stop: bool,
        skipped: Collection[int],
        rewrite: Callable[[str, bool], str] | None = None,
    ) -> None:
        """``skipped`` tokens are left out. ``rewrite`` gets each chunk, and whether it is the last."""
        self.chunks: list[str] = []
        self._pieces = pieces
        self._stops = stops
        self._keep_stop = keep_stop
        self._skipped, self._rewrite = skipped, rewrite
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._held = ""

    def add(self, token: int, may_stop: bool = True) -> str | None:
        """Returns the stop string that this token completes, if any. The reply is then whole.

        A special token that is itself a stop string stops the reply, even though such tokens are skipped.
        """
        if token in self._skipped and not (may_stop and self._pieces.text(token) in self._stops):
            return None
        if not self._stops:
            self._release(self._decoder.decode(self._pieces[token]), "")
            return None
        fresh = len(self._held)
        text = self._held + self._decoder.decode(self._pieces[token])
        if may_stop:
            found = [(text.find(stop, max(0, fresh - len(stop) + 1)), stop) for stop in self._stops]
            ends = [(start + len(stop), start, stop) for start, stop in found if start >= 0]
            if ends:
                end, start, stop = min(ends)
                self._release(text[: end if self._keep_stop else start], "")
                self._decoder.reset()
                return stop
        cut = next((i for i in range(len(text)) if any(stop.startswith(text[i:]) for stop in self._stops)), len(text))
        self._release(text[:cut], text[cut:])
        return None

    def finish(self) -> None:
        self._release(self._held + self._decoder.decode(b"", final=True), "", last=True)

    def _release(self, chunk: str, held: str, last: bool = False) -> None:
        self._held = held
        if chunk := self._rewrite(chunk, last) if self._rewrite else chunk:
            self.chunks.append(chunk)
