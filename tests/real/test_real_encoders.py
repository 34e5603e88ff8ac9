"""Three MiniLM models against transformers, pooled as their model cards pool them."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from abreast import LLM

from support.encoders import embedded, oracle_logits, oracle_states, scored, unit

pytestmark = pytest.mark.hub
TEXTS = [
    "The ferry left the harbour at 6:45, a quarter of an hour late.",
    "渡轮晚了十五分钟才离港。🙂 Ça ne dérangeait personne.",
    "An old man explained how the lighthouse had been built, stone by stone, over eleven summers. " * 30,
]


@pytest.mark.parametrize(
    ("name", "limit", "finish"),
    [
        ("all-MiniLM-L6-v2", 256, unit),
        pytest.param("paraphrase-multilingual-MiniLM-L12-v2", 128, np.asarray, marks=pytest.mark.slow),
    ],
)
def test_embeddings(name, limit, finish):
    with LLM(f"sentence-transformers/{name}", device="cpu") as llm:
        together = embedded(llm, TEXTS, truncate_prompt_tokens=-1)
        assert_array_equal(together[:1], embedded(llm, TEXTS[0]))
        states = oracle_states(llm._engine.model.folder, TEXTS, limit)
    assert_allclose(together, finish(np.array([it.mean(0) for it in states])), atol=1e-3, rtol=0)


def test_scores():
    pairs = [("When did the ferry leave?", it) for it in TEXTS]
    with LLM("cross-encoder/ms-marco-MiniLM-L6-v2", device="cpu") as llm:
        expected = oracle_logits(llm._engine.model.folder, pairs, 512)
        assert_allclose(scored(llm, pairs, truncate_prompt_tokens=-1), expected, atol=1e-3, rtol=0)
