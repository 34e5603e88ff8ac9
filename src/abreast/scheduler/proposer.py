"""Speculative decoding: a proposer guesses a sequence's next tokens, and one step checks the whole draft.

Each drafted position is sampled as if it were the only one, and counts only if the draft before it was right. So drafts
change the time that a reply takes, and never its bits.
"""

from array import array
from typing import Protocol

from abreast.options.config import EngineConfig
from abreast.options.speculation import speculation
from abreast.scheduler.draft_model import DraftModel
from abreast.scheduler.model_proposer import ModelProposer
from abreast.scheduler.ngram import NgramProposer
from abreast.scheduler.sequence import Sequence


class Proposer(Protocol):
    def propose(self, sequences: list[Sequence]) -> list["array[int]"]:
        """For each sequence of a step that only decodes, a draft that ends within its ``draft_limit``."""

    def committed(self, sequences: int, drafted: int) -> None:
        """That step is over. It had room for this many of the drafted tokens."""

    def release(self, sequence: Sequence) -> None:
        """It has ended, or has been preempted."""


def make_proposer(config: EngineConfig, by_default: bool, model: DraftModel | None = None) -> Proposer | None:
    asked = config.speculative_config
    if model:
        return ModelProposer(speculation(asked), model)
    wanted = by_default if asked is None else asked is not False
    return NgramProposer(speculation(asked)) if wanted else None
