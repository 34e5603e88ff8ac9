"""What penalties and bans mean, worked out from the whole history."""

import math

import numpy as np

from abreast.core.step import EDIT


def expected_edits(sampling, tokens, prompt_length):
    params, reply = sampling.params, list(tokens[prompt_length:])
    bias = dict(params.logit_bias or {})
    bias |= dict.fromkeys(sampling.endings if len(reply) < params.min_tokens else (), -math.inf)
    for *lead, last in sampling.bad_words:
        if not lead or reply[-len(lead) :] == lead:
            bias[last] = -math.inf
    repeated = set(tokens if params.repetition_penalty != 1 else ())
    counted = set(reply if params.presence_penalty or params.frequency_penalty else ())
    rows = []
    for token in sorted(bias.keys() | repeated | counted):
        penalty = params.frequency_penalty * reply.count(token) + (params.presence_penalty if token in counted else 0)
        rows.append((token, bias.get(token, 0), params.repetition_penalty if token in repeated else 1, penalty))
    return np.array([row for row in rows if row[0] < sampling.sampleable], EDIT).tobytes()
