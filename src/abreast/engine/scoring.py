"""Scores several continuations of one context. Each is a fork of the first, from the token at which they part."""

import math
from array import array
from collections.abc import Sequence as List
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from abreast.api.outputs import ScoreOutput
from abreast.api.sampling_params import SamplingParams
from abreast.core.errors import RequestError, brief
from abreast.engine.admission import is_token_list
from abreast.engine.engine import Engine
from abreast.engine.request import Choice, Request
from abreast.engine.results import Footprint, must_be_compact
from abreast.scheduler.sequence import Sequence, common_length

_ONLY_SCORE = SamplingParams(max_tokens=0, prompt_logprobs=0)


@dataclass(eq=False)
class ScoreRequest(Request):
    starts: list[int] = field(kw_only=True)
    """Of each string, the first token whose score is wanted."""

    @property
    def footprint(self) -> Footprint:
        each = (Footprint.of(len(it.sequence.tokens), _ONLY_SCORE, len(it.sequence.tokens)) for it in self.choices)
        return Footprint(*map(sum, zip(*each, strict=True)))

    def scores(self) -> list[ScoreOutput]:
        outputs = []
        for choice, start in zip(self.choices, self.starts, strict=True):
            own = choice.sequence
            records = np.concatenate((self.first.scores[start : own.score_from], own.scores[own.score_from :]))
            logprobs, greedy = records["logprob"].tolist(), bool((records["rank"] == 1).all())
            outputs.append(ScoreOutput(math.fsum(logprobs), logprobs, own.tokens.tolist(), greedy))
        return outputs


def score_request(engine: Engine, context: Any, continuations: Any, include_context: bool) -> ScoreRequest:
    """Text is tokenized as a whole string, and a token that straddles the joint belongs to the continuation."""
    admission, as_text = engine.admission, isinstance(context, str)
    if not as_text and not is_token_list(context):
        raise RequestError(f"A context must be a string or a list of token ids, not {brief(context)}.")
    fits = (lambda it: isinstance(it, str)) if as_text else is_token_list
    if not isinstance(continuations, list | tuple) or not continuations or not all(map(fits, continuations)):
        raise RequestError(
            f"continuations must be a list of {'strings' if as_text else 'token lists'}, as the context is one, and "
            f"not {brief(continuations)}."
        )
    strings: list[array[int]] = [
        admission.prompt_ids(context + ending if as_text else [*context, *ending], _ONLY_SCORE)[1]
        for ending in continuations
    ]
    lead = [] if include_context else admission.encode(context, _ONLY_SCORE) if as_text else context
    starts = [max(1, common_length(lead, ids)) for ids in strings]
    choices = [Choice(Sequence(ids, None, 0), None) for ids in strings]
    for index, (choice, start) in enumerate(zip(choices, starts, strict=True)):  # the first scores what they share
        choice.sequence.skip_scores(max(start, common_length(strings[0], strings[index])) if index else start)
    return ScoreRequest(admission.next_id(), None, _ONLY_SCORE, 0, (), None, choices, starts=starts)


def prepare(engine: Engine, contexts: List[Any], continuations: List[Any], whole: bool) -> list[ScoreRequest]:
    """Checks all before any runs."""
    engine.check_open()
    requests = []
    for index, (context, endings) in enumerate(zip(contexts, continuations, strict=True)):
        try:
            requests.append(score_request(engine, context, endings, whole))
        except RequestError as error:
            raise (error.within(f"Context {index}") if len(contexts) > 1 else error) from None
    must_be_compact((it.footprint for it in requests), engine.plan.results, engine.config.max_memory is not None)
    return requests
