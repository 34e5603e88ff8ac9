"""The outputs of a request while it runs, in the form that its ``output_kind`` asks for."""

import math

from abreast.api.outputs import CompletionOutput, RequestOutput
from abreast.engine.cursor import Cursor, Delta
from abreast.engine.request import Request


class OutputReader:
    def __init__(self, request: Request, compact: bool) -> None:
        self.request, self.kind, self._compact = request, request.params.output_kind, compact
        self._cursors = [Cursor(request, choice) for choice in request.choices]
        self._so_far = [CompletionOutput(index, "", [], None, None) for index in range(len(request.choices))]

    @property
    def done(self) -> bool:
        """The last output has been read."""
        return all(cursor.done for cursor in self._cursors)

    def read(self) -> RequestOutput | None:
        """None if there is nothing new to give."""
        request, kind, so_far = self.request, self.kind, self._so_far
        grown = {index: delta for index, cursor in enumerate(self._cursors) if (delta := cursor.read())}
        if self.done and kind != "delta":
            return request.output(self._compact)
        if not grown or kind == "final_only":
            return None
        for index, delta in grown.items():
            so_far[index] = _joined(request, so_far[index], delta, keep=kind == "cumulative")
        outputs = [so_far[index] for index in grown] if kind == "delta" else list(so_far)
        return request.around(outputs, self.done, compact=True)


def _joined(request: Request, old: CompletionOutput, delta: Delta, keep: bool) -> CompletionOutput:
    """Without ``keep``, only the cumulative logprob goes back to the start."""
    total = logprobs = None
    if delta.records is not None:
        total = math.fsum([old.cumulative_logprob or 0, *delta.records["logprob"].tolist()])
        logprobs = [*(old.logprobs or () if keep else ()), *request.table(delta.records, False)]
    stop = request.choices[old.index].stop_reason if delta.finish_reason else None
    text, tokens = (old.text + delta.text, old.token_ids + delta.tokens) if keep else (delta.text, delta.tokens)
    output = CompletionOutput(old.index, text, tokens, total, logprobs, delta.finish_reason, stop)
    output.message = request.message(request.choices[old.index]) if delta.finish_reason else None
    return output
