"""Keeps the requests and outputs of one call inside the memory plan."""

from collections.abc import Iterable
from typing import NamedTuple

from abreast.api.sampling_params import SamplingParams
from abreast.core.errors import RequestError
from abreast.core.sizes import format_size
from abreast.engine.logprobs import DICT_BYTES, ENTRY_BYTES

_CHOICE_BYTES = 2048
_PROMPT_TOKEN_BYTES = 48
_REPLY_TOKEN_BYTES = 112
_FEW = 100
_SEQUENCE_BYTES = 2048
"""A choice's state in the scheduler, and in the server's formatting."""
_EDIT_BYTES = 24
_BEAM_TOKEN_BYTES = 512


class Footprint(NamedTuple):
    """Bytes at the worst: of tokens and text, of logprob records, and of those records as dicts."""

    tokens: int
    records: int
    dicts: int

    @property
    def compact(self) -> int:
        """While the logprobs stay records."""
        return self.tokens + self.records

    @classmethod
    def of(cls, prompt: int, params: SamplingParams, context: int) -> "Footprint":
        reply = min(context - prompt, context if params.max_tokens is None else params.max_tokens)
        tokens = prompt * _PROMPT_TOKEN_BYTES + params.n * (_CHOICE_BYTES + 4 * prompt + reply * _REPLY_TOKEN_BYTES)
        asked = ((prompt, params.prompt_logprobs), (params.n * reply, params.logprobs))
        tables = [(rows, top) for rows, top in asked if top is not None]
        records = sum(2 * rows * (12 + 8 * top) for rows, top in tables)  # once more on their way from the step
        records += max((2 * top * ENTRY_BYTES for _, top in tables if top > _FEW), default=0)  # one row, being read
        return cls(tokens, records, sum(rows * (DICT_BYTES + (top + 1) * ENTRY_BYTES) for rows, top in tables))


def request_bytes(prompt: int, params: SamplingParams, context: int, strict: bool) -> int:
    """What a server holds for a request whose logprobs stay records. For ``strict``, see ``must_be_compact``."""
    footprint = Footprint.of(prompt, params, context)
    certain = params.n * (_CHOICE_BYTES + 4 * prompt)
    edits = len(params.logit_bias or ()) + (prompt if params.repetition_penalty != 1 else 0)
    state = params.n * (_SEQUENCE_BYTES + edits * _EDIT_BYTES)
    return (footprint.tokens if strict else certain) + footprint.records + state


def beam_bytes(prompt: int, reply: int, width: int, top: int) -> int:
    """What a search holds besides: its beams, and the paths of those and of the ones that have ended."""
    return width * (_SEQUENCE_BYTES + 4 * prompt + 2 * reply * (_BEAM_TOKEN_BYTES + 8 * top))


def must_be_compact(footprints: Iterable[Footprint], allowance: int, strict: bool) -> bool:
    """Whether logprobs have to stay tables. Raises if even those cannot fit.

    Replies seldom run to their limit, so only under ``max_memory`` (``strict``) do they count against a call.
    """
    tokens, records, dicts = (sum(column) for column in zip(Footprint(0, 0, 0), *footprints, strict=True))
    if records + (tokens if strict else 0) > allowance:
        raise RequestError(
            f"The results of this call could take {format_size(records + tokens)}, and the memory plan leaves "
            f"{format_size(allowance)} for them. Send fewer prompts in a call, lower max_tokens"
            f"{' or the number of logprobs' if records else ''}{', or raise max_memory' if strict else ''}."
        )
    return tokens + records + dicts > allowance
