import random
from array import array

import numpy as np
import pytest

from abreast import SamplingParams
from abreast.scheduler.edits import Edits
from abreast.scheduler.sampling import Sampling

from support.sampling import expected_edits


@pytest.mark.parametrize("sampleable", [4, 40])
def test_kept_edits_have_the_bits_of_those_from_the_whole_history(sampleable):
    for rng in map(random.Random, range(60)):

        def some(count, rng=rng):
            return array("i", rng.choices(range(sampleable + 1), k=count))  # with one that cannot be sampled

        params = SamplingParams(
            repetition_penalty=rng.choice([1, 1.3]),
            frequency_penalty=rng.choice([0, 0.1, -0.7]),
            presence_penalty=rng.choice([0, 0.3]),
            logit_bias=rng.choice([None, {3: 0.1, 0: -5}]),
            min_tokens=rng.choice([0, 9]),
        )
        words = [some(rng.choice([1, 2, 2, 3])) for _ in range(rng.choice([0, 12]))]
        sampling, tokens = Sampling(params, 0, 0, {0, 2}, words, sampleable), some(10)
        edits = Edits(sampling)
        while len(tokens) < 40:
            draft = some(rng.choice([0, 0, 3]))
            for ahead in range(1 + len(draft)):
                most, rows = edits.size(len(tokens) + ahead, 10), edits.rows(tokens, draft[:ahead], 10)
                assert rows == expected_edits(sampling, tokens + draft[:ahead], 10) and len(rows) <= most
                assert not (sampling.is_plain and rows)
            tokens += draft[: rng.randint(0, 3)] + some(1)
            if rng.random() < 0.1:
                edits.release()


def test_the_history_and_the_allowed_tokens_are_read_once(monkeypatch):
    calls = []
    for name in ("unique", "packbits"):
        real = getattr(np, name)
        monkeypatch.setattr(np, name, lambda *args, real=real, **more: calls.append(real) or real(*args, **more))
    params = SamplingParams(repetition_penalty=2, frequency_penalty=1, allowed_token_ids=[1, 33], logit_bias={5: 1})
    sampling, tokens = Sampling(params, 0, 0, (), [array("i", [1, 2])], 64), array("i", range(20))
    choices = [Edits(sampling), Edits(sampling)]
    for token in range(30):
        tokens.append(token)
        for edits in choices:
            edits.rows(tokens, array("i", [7]), 20)
            assert edits.mask(tokens, 20).tolist() == [2, 2]
    assert len(calls) == len(choices) + 1
