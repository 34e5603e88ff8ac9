"""The settings and results of a beam search. The names are vLLM's, and the ranking is transformers'."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass

from abreast.api.outputs import Logprob
from abreast.core.errors import RequestError
from abreast.options.foreign import foreign_keywords
from abreast.options.kinds import SWITCH, Kind, check_options, option, real, whole

MAX_BEAMS = 256
_POWER = real(-8, 8)
_EARLY = Kind("True, False or 'never'", lambda value: value if value == "never" else SWITCH.convert(value))


@foreign_keywords
@dataclass
class BeamSearchParams:
    beam_width: int = option(dataclasses.MISSING, whole(1, MAX_BEAMS), "How many beams are kept, and returned.")
    max_tokens: int = option(dataclasses.MISSING, whole(1), "The most tokens in a reply.")
    ignore_eos: bool = option(False, SWITCH, "Go on past the model's end-of-sequence tokens.")
    temperature: float = option(0.0, real(0), "Has no effect, as in vLLM: beams follow the model's own logprobs.")
    length_penalty: float = option(1.0, _POWER, "A reply's score is its summed logprob over its length to this power.")
    include_stop_str_in_output: bool = option(False, SWITCH, "Keep the stop token in the text.")
    early_stopping: bool | str = option(
        False, _EARLY, "Stop once enough beams have ended (True), or no better is likely (False) or possible ('never')."
    )

    def __post_init__(self) -> None:
        check_options(self, RequestError)


@dataclass
class BeamSearchSequence:
    tokens: list[int]
    """The prompt's tokens, followed by the reply's. ``text`` also holds both."""
    logprobs: Sequence[dict[int, Logprob]]
    """A dict for each token of the reply."""
    cum_logprob: float
    text: str | None
    finish_reason: str | None
    stop_reason: int | str | None


@dataclass
class BeamSearchOutput:
    sequences: list[BeamSearchSequence]
    """Best first."""
