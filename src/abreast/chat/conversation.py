"""The turns of one chat, kept within the model's context."""

from abreast.api.sampling_params import SamplingParams
from abreast.core.errors import RequestError
from abreast.core.notices import notice
from abreast.engine import calls
from abreast.engine.engine import Engine
from abreast.engine.request import Request


class Conversation:
    """Each turn sends the whole conversation again. The prefix cache makes the old part free."""

    def __init__(self, engine: Engine, params: SamplingParams, system: str | None) -> None:
        self.system = system
        self._engine = engine
        self._params = engine.admission.check_params(params)
        self._turns: list[tuple[str, str]] = []

    def clear(self) -> None:
        self._turns.clear()

    def remember(self, question: str, reply: str) -> None:
        self._turns.append((question, reply))

    def ask(self, question: str) -> Request:
        """The request for the next reply. A question that is refused costs no old turn."""
        context = self._engine.plan.limits.context
        room = max(self._params.min_tokens, min(context // 4, self._params.max_tokens or context))
        request, kept = self._request(question, 0), 0
        # Usually all fit, which the first try finds. Otherwise bisect for the most that do.
        low, high = 1, len(self._turns)
        count = high
        while low <= high:
            try:
                longer = self._request(question, count)
            except RequestError:
                longer = None
            if longer is not None and longer.prompt_length + room <= context:
                request, kept, low = longer, count, count + 1
            else:
                high = count - 1
            count = (low + high) // 2
        if dropped := len(self._turns) - kept:
            del self._turns[:dropped]
            oldest = "the oldest turn was" if dropped == 1 else f"the oldest {dropped} turns were"
            notice(f"the context of {context} tokens is full, so {oldest} dropped.")
        return request

    def _request(self, question: str, turns: int) -> Request:
        messages = [{"role": "system", "content": self.system}] if self.system else []
        for asked, replied in self._turns[len(self._turns) - turns :]:
            messages += [{"role": "user", "content": asked}, {"role": "assistant", "content": replied}]
        messages.append({"role": "user", "content": question})
        to_prompt = calls.from_messages(self._engine, add_generation_prompt=True)
        return calls.prepare(self._engine, [messages], self._params, to_prompt)[0][0]
