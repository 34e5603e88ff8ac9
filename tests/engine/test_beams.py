"""Beam search, against transformers' own."""

import pytest
import torch
import transformers

from abreast import LLM, AbreastError, BeamSearchParams, SamplingParams
from abreast.engine import calls

from support.checkpoints import EOS, ROWS, TOKENS, edit_tensors, random_ids, write_checkpoint
from support.engines import assert_idle, audit, bits

PROMPTS = [random_ids(length, length) for length in (1, 14, 40)]


@pytest.fixture(scope="module")
def brief(tmp_path_factory):
    """A model that often ends its reply, at a length that depends on what it has said."""
    folder = write_checkpoint(tmp_path_factory.mktemp("brief"), dtype=torch.float32)

    def likely_end(tensors):
        if "lm_head.weight" in tensors:
            tensors["lm_head.weight"][EOS] = tensors["lm_head.weight"][:8].sum(0)

    edit_tensors(folder, likely_end)
    return folder


@pytest.mark.parametrize(
    ("width", "penalty", "early"),
    [
        (4, 1.0, False),
        (2, -1.0, False),
        *(pytest.param(*it, marks=pytest.mark.slow) for it in [(3, 0.0, False), (5, 2.0, "never"), (4, 1.0, True)]),
    ],
)
def test_the_results_and_their_order_are_those_of_transformers(brief, width, penalty, early):
    model = transformers.AutoModelForCausalLM.from_pretrained(brief, attn_implementation="halves")
    with LLM(brief, device="cpu") as llm:
        results = llm.beam_search(PROMPTS, BeamSearchParams(width, 20, length_penalty=penalty, early_stopping=early))
        assert_idle(llm)
    options = {"num_beams": width, "num_return_sequences": width, "length_penalty": penalty, "early_stopping": early}
    options |= {"max_new_tokens": 20, "pad_token_id": -1, "suppress_tokens": list(range(TOKENS, ROWS))}
    for prompt, result in zip(PROMPTS, results, strict=True):
        ids = torch.tensor([prompt])
        theirs = model.generate(
            ids, attention_mask=ids * 0 + 1, return_dict_in_generate=True, output_scores=True, **options
        )
        assert [it.tokens for it in result.sequences] == [
            [token for token in row if token >= 0] for row in theirs.sequences.tolist()
        ]
        scores = [it.cum_logprob / len(it.logprobs) ** penalty for it in result.sequences]
        assert scores == pytest.approx(theirs.sequences_scores.tolist(), rel=1e-3)
    assert any(it.finish_reason == "stop" for result in results for it in result.sequences)


@pytest.mark.parametrize(
    "squeeze",
    [
        {"max_num_seqs": 3},
        {"max_num_seqs": 1, "enable_prefix_caching": False},
        {"max_num_batched_tokens": 3},
        {"kv_cache_memory_bytes": 32_000, "max_model_len": 80},
    ],
)
def test_the_same_bits_among_other_requests_however_tight(tiny, llm, squeeze):
    search, params = BeamSearchParams(4, 24, ignore_eos=True), SamplingParams(n=2, seed=1, max_tokens=30, logprobs=1)
    alone = [llm.beam_search([prompt], search)[0] for prompt in PROMPTS]
    with LLM(tiny, device="cpu", **squeeze) as tight:
        engine, step = tight._engine, tight._engine.step
        engine.step = lambda: (step(), audit(engine.scheduler))
        requests = calls.prepare(engine, PROMPTS, params)[0] + calls.prepare_beams(engine, PROMPTS, search)
        outputs = calls.run_all(engine, requests, False, False, priorities=[0, 1, 1, 0, 0, 1])
        assert [calls.beam_output(engine, output) for output in outputs[3:]] == alone
        assert list(map(bits, outputs[:3])) == list(map(bits, llm.generate(PROMPTS, params)))
        assert_idle(tight)


def test_beams_share_their_pages_and_compute_each_token_once(llm, monkeypatch):
    engine, run, sizes, held = llm._engine, llm._engine.executor.run, [], []

    def watched(step):
        sizes.append(len(step.tokens))
        held.append(len(engine.scheduler.state.groups[0].pool.holders))
        return run(step)

    monkeypatch.setattr(engine.executor, "run", watched)
    (result,) = llm.beam_search(["x" * 319], BeamSearchParams(4, 10, ignore_eos=True))
    assert sizes == [320] + [4] * 9 and max(held) == 20 + 4
    assert all(it.text.startswith("x" * 319) and len(it.tokens) == 330 for it in result.sequences)


def test_bad_settings(llm):
    for make in (lambda: BeamSearchParams(0, 5), lambda: BeamSearchParams(2, 5, early_stopping="yes")):
        with pytest.raises(AbreastError, match="must be"):
            make()
    with pytest.raises(AbreastError, match="must be a BeamSearchParams"):
        llm.beam_search(["a"], SamplingParams())
