"""Every family against transformers, by value, and to the same bits. A family cannot be added without a case."""

import numpy as np
import pytest

from abreast.models import FAMILIES

from support.cases import CASES, LEADING
from support.checkpoints import IDS, TOKENS, logprobs, oracle_logprobs


def written(case, folder):
    """What transformers gives: exactly, and with the cache rounded to float16."""
    case.write(folder)
    expected = [oracle_logprobs(folder, IDS, half)[:-1, :TOKENS] for half in (False, case.round_cache or True)]
    if case.publish:
        case.publish(folder)
    return expected


def test_every_family_has_a_case():
    assert LEADING.keys() == FAMILIES.keys()


@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_logprobs_match_transformers_with_the_same_bits(tmp_path, case):
    expected, with_halves = written(case, tmp_path)
    assert np.abs(logprobs(tmp_path, backend="torch") - expected).max() < 3e-4
    # A key that lies on the edge between two halves may round the other way, so single values are a little further off.
    in_floats, whole = logprobs(tmp_path, dtype="float32"), logprobs(tmp_path)
    error = np.abs(in_floats - with_halves)
    assert error.max() < 1e-2 and error.mean() < 3e-4
    # Fixed point adds little to what the cache's halves cost. Either can tip a router, so the worst 5% are left out.
    fixed, floating = (np.quantile(np.abs(it - expected), [0.5, 0.95]) for it in (whole, in_floats))
    assert (fixed < 1.5 * floating).all()
    small = {"max_num_batched_tokens": 23, "num_threads": 3, "max_num_seqs": 1, "max_model_len": 320}
    assert np.array_equal(logprobs(tmp_path, **small), whole)


@pytest.mark.slow
@pytest.mark.parametrize("case", LEADING.values(), ids=LEADING)
def test_ranks_give_the_bits_of_one_and_torch_follows(tmp_path, case):
    expected, _ = written(case, tmp_path)
    for options, size in (({}, 3), ({"quantization": "int8"}, 2)):
        assert np.array_equal(logprobs(tmp_path, tensor_parallel_size=size, **options), logprobs(tmp_path, **options))
    assert np.abs(logprobs(tmp_path, backend="torch", tensor_parallel_size=3) - expected).max() < 3e-4
