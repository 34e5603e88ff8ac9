"""The turns of one chat, kept within the model's context."""

from bisect import bisect_left
from itertools import chain

from abreast.api.sampling_params import SamplingParams
from abreast.core.errors import RequestError
from abreast.core.notices import notice
from abreast.engine import calls
from abreast.engine.engine import Engine
from abreast.engine.request import Request
from abreast.text.chat.request import Chat
from abreast.text.messages import alternating


class Conversation:
    """Each turn sends the whole conversation again. The prefix cache makes the old part free."""

    def __init__(self, engine: Engine, params: SamplingParams, system: str | None) -> None:
        self.system = system
        self._engine = engine
        self._params = engine.admission.check_params(params)
        self.history: list[tuple[str, str]] = []

    def ask(self, question: str) -> Request:
        """The request for the next reply. The oldest turns are dropped to make room, unless the question is refused."""
        context = self._engine.plan.limits.context
        room = max(self._params.min_tokens, min(context // 4, self._params.max_tokens or context))
        self._request(question, 0)  # raises if the question cannot fit even alone

        def too_long(turns: int) -> bool:
            try:
                return self._request(question, turns).prompt_length + room > context
            except RequestError:
                return True

        kept = len(self.history)
        if kept and too_long(kept):  # usually all turns fit, and there is nothing to search
            kept = bisect_left(range(1, kept), True, key=too_long)
        if dropped := len(self.history) - kept:
            del self.history[:dropped]
            oldest = "the oldest turn was" if dropped == 1 else f"the oldest {dropped} turns were"
            notice(f"the context of {context} tokens is full, so {oldest} dropped.")
        return self._request(question, kept)

    def _request(self, question: str, turns: int) -> Request:
        messages = [{"role": "system", "content": self.system}] if self.system else []
        messages += alternating([*chain(*self.history[len(self.history) - turns :]), question])
        return calls.prepare(self._engine, [Chat(messages)], self._params)[0][0]
