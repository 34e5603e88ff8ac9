"""The turns of one chat, kept within the model's context."""

from bisect import bisect_left
from itertools import chain

from abreast.chat.model import ChatModel, Messages, Reply
from abreast.core.errors import ContextOverflow, RequestError
from abreast.core.notices import notice
from abreast.text.messages import alternating


class Conversation:
    """Each turn sends the whole conversation again. The prefix cache makes the old part free."""

    def __init__(self, model: ChatModel, system: str | None) -> None:
        self._model, self.system = model, system
        self.history: list[tuple[str, str]] = []

    def ask(self, question: str) -> Reply:
        """The oldest turns are dropped to make room, unless the question is refused."""
        kept = self._turns_that_fit(question)
        while True:
            try:
                reply = self._model.reply(self._messages(question, kept))
                break
            except ContextOverflow:  # a server that cannot count tokens tells only by refusing
                if not kept:
                    raise
                kept -= max(1, kept // 4)
        if dropped := len(self.history) - kept:
            del self.history[:dropped]
            size = f" of {self._model.context} tokens" if self._model.context else ""
            oldest = "the oldest turn was" if dropped == 1 else f"the oldest {dropped} turns were"
            notice(f"the context{size} is full, so {oldest} dropped.")
        return reply

    def _turns_that_fit(self, question: str) -> int:
        """They leave a quarter of the context for the reply, or ``max_tokens`` if that is less."""
        model, context, kept = self._model, self._model.context, len(self.history)
        if context is None:
            return kept
        room = max(model.min_tokens, min(context // 4, model.max_tokens or context))

        def too_long(turns: int) -> bool:
            try:
                return (model.count(self._messages(question, turns)) or 0) + room > context
            except RequestError:
                return True

        # Usually all turns fit, and there is nothing to search.
        return bisect_left(range(1, kept), True, key=too_long) if kept and too_long(kept) else kept

    def _messages(self, question: str, turns: int) -> Messages:
        messages = [{"role": "system", "content": self.system}] if self.system else []
        return messages + alternating([*chain(*self.history[len(self.history) - turns :]), question])
