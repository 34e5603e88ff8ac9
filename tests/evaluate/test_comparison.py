"""Intervals, paired differences, and variants of one model."""

import json

import numpy as np
import pytest

from abreast import LLM
from abreast.evaluate import divergence, intervals, metrics
from abreast.evaluate.model_specs import Overrides, find_model_specs
from abreast.evaluate.variants import with_variants

from support.checkpoints import BOS, own_logprobs
from support.datasets import write
from support.endpoints import stand_in

SCIPY_T = [
    (2, (-13.6062047362, 11.8062047362, 0.533475416713)),
    (3, (-4.8682754235, 5.0682754235, 0.938877254337)),
    (6, (-1.94705455709, 1.48038789042, 0.740599597699)),
    (41, (-0.405919076106, 0.508358100496, 0.822005602077)),
    (2001, (0.0369679862043, 0.161033013296, 0.00177396632095)),
]
SCIPY_BINOMIAL = [
    (0, (0.0, 0.161125158053, 1.90734863281e-06)),
    (5, (0.111861701408, 0.468700877619, 0.041389465332)),
    (10, (0.299298008198, 0.700701991802, 1.0)),
    (20, (0.838874841947, 1.0, 1.90734863281e-06)),
]


def compared(done):
    assert done.status == 0, done.err
    return json.loads((done.folder / "comparison.json").read_text())


def test_intervals_are_scipys():
    """The figures are those of ttest_1samp and binomtest in SciPy."""
    for size, expected in SCIPY_T:
        interval, p = intervals.student([[(7 * it) % 5 - 1.9 for it in range(size)]])
        assert (*interval, p) == pytest.approx(expected, rel=1e-9)
    for right, expected in SCIPY_BINOMIAL:
        assert (
            *intervals.wilson([[1] * right + [0] * (20 - right)]),
            intervals.sign_test(right, 20 - right),
        ) == pytest.approx(expected, rel=1e-9)


def test_pass_at_k_is_the_chance_of_a_right_one_among_k():
    assert [metrics.pass_at(2, 4, right) for right in range(5)] == pytest.approx([0, 1 / 2, 5 / 6, 1, 1])


@pytest.mark.parametrize(("verdict", "expected"), [("incorrect", 0), ("correct", 100)])
def test_a_sample_that_the_judge_leaves_unmarked_does_not_pass(evaluate, sums, verdict, expected):
    replies = iter(["Hello", "Mumble", "Some", "Some"])  # the first is to the trial request
    with (
        stand_in(lambda _: next(replies)) as model,
        stand_in(lambda call: "Who knows" if "Mumble" in call.text else f"[[{verdict}]]") as judge,
    ):
        sampled = "--limit", 1, "--samples", 3, "--generation-kwargs", "temperature=1"
        done = evaluate("--models", model.url, "--datasets", sums, "--judge", judge.url, *sampled)
    assert {(it["metric"], it["value"], it["unparsed"]) for it in done.scores} == {
        ("accuracy", expected, 1),
        ("pass@3", expected, 1),
    }


def test_differences_are_paired_and_the_flips_are_listed(evaluate, sums):
    knows = {"old": range(100, 120), "new": range(102, 135), "close": range(100, 124), "twin": range(100, 120)}

    def reply(call):
        return call.text if call.text[:-1] in map(str, knows[call.body["model"]]) else "No idea"

    with stand_in(
        reply, lambda call: (400,) if (call.body["model"], call.text) == ("twin", "100?") else None
    ) as server:
        command = "--datasets", sums, "--reuse", "--models", *(f"{server.url}#{name}" for name in knows)
        assert "no item differs" in evaluate(*command).out  # and not one lost: a failed request is left out of the pair
        server.fault = lambda _: None
        done = evaluate(*command)
    new, close, twin, *others = compared(done)["differences"]
    expected = intervals.student([[-100] * 2 + [100] * 15 + [0] * 23])[0]
    assert (new["value"], new["low"], new["high"], new["verdict"]) == (32.5, *map(pytest.approx, expected), "better")
    assert [[it["index"] for it in new[key]] for key in ("lost", "gained")] == [[0, 1], [*range(20, 35)]]
    assert close["low"] > 0 and (close["p"], close["verdict"]) == (0.125, "no clear difference")
    assert [twin[key] for key in ("value", "low", "high", "gained", "lost", "verdict")] == [
        0,
        0,
        0,
        [],
        [],
        "no item differs",
    ]
    assert len(others) == 3 and "+32.50" in done.out


def test_a_model_that_is_named_twice_runs_twice_and_differs_in_nothing(evaluate, tiny, data):
    done = evaluate("--models", tiny, tiny, "--datasets", "hellaswag", "--data-dir", data, "--limit", 2)
    found = {(it["model"], it["baseline"], it["verdict"]) for it in compared(done)["differences"]}
    assert done.loads == 2 and found == {(f"{tiny} (2)", str(tiny), "no item differs")}


@pytest.mark.parametrize(("known", "interval"), [(("100?",), [-100, 100]), (("100?", "101?"), [None, None])])
def test_two_items_give_no_impossible_or_certain_interval(evaluate, sums, known, interval):
    with stand_in(lambda call: call.text if call.body["model"] == "b" and call.text in known else "No") as server:
        done = evaluate("--models", f"{server.url}#a", f"{server.url}#b", "--datasets", sums, "--limit", 2)
    (found,) = compared(done)["differences"]
    assert [found["low"], found["high"]] == interval and found["verdict"] == "no clear difference"


def test_variants_get_kl_and_a_model_against_itself_differs_in_nothing(evaluate, tiny, llm, data, tmp_path):
    text = write(tmp_path / "text.txt", "Some text, again and again. " * 6)
    command = "--models", tiny, "--datasets", "hellaswag", "--data-dir", data, "--text", text, "--reuse"
    evaluate(*command)
    done = evaluate(*command, "--variants", "max_num_seqs=3", "int4")
    assert done.loads == 3 and not (done.folder / "likeliest").exists()
    itself, quantized = compared(done)["divergences"]
    assert (itself["kl"], itself["same_top"]) == (0, 100)
    own = [it for it in compared(done)["differences"] if "max_num_seqs" in it["model"]]
    assert len(own) == 3 and all(
        it["verdict"] == "no item differs" and not it["gained"] and not it["lost"] for it in own
    )
    assert evaluate(*command, "--variants", "max_num_seqs=3", "int4").loads == 0
    ids = [BOS, *text.read_bytes()]
    with LLM(tiny, device="cpu", quantization="int4") as variant:
        p, q = own_logprobs(llm, ids), own_logprobs(variant, ids)
    unused = [1 - np.exp(each).sum(1) for each in (p, q)]  # the model has more outputs than tokens
    kl = (np.exp(p) * (p - q)).sum(1) + unused[0] * np.log(unused[0] / unused[1])
    assert quantized["kl"] == pytest.approx(kl.mean(), rel=1e-4)
    assert quantized["same_top"] == pytest.approx(100 * np.mean(p.argmax(1) == q.argmax(1)))


def test_a_variant_may_be_an_adapter_or_another_models_files(tiny, folder, tmp_path):
    write(tmp_path / "adapter/adapter_config.json", "{}")
    base = find_model_specs([str(tiny)], None, Overrides({"max_out_len": 7}, {"quantization": "int8"}))
    _, adapted, other = with_variants(base, [str(tmp_path / "adapter"), str(folder)], str)
    assert (adapted.config.model, adapted.config.lora_path) == (str(tiny), str(tmp_path / "adapter"))
    assert (other.config.model, other.config.quantization, other.max_tokens) == (str(folder), None, 7)
    assert adapted.base == other.base == str(tiny)


def test_variants_bring_their_own_text(evaluate, tiny, data):
    assert (
        "+ int8 on wikitext2_ppl"
        in evaluate("--models", tiny, "--variants", "int8", "--data-dir", data, "--dry-run").out
    )
    (data / "wikitext2/wiki.test.raw").unlink()
    assert "--text" in evaluate("--models", tiny, "--variants", "int8", "--data-dir", data).err


def test_kl_over_the_likeliest_tokens_is_a_lower_bound():
    logits = np.random.default_rng(0).normal(size=(2, 8, 200)) * [[[3]], [[0.3]]]
    p, q = (each - np.log(np.exp(each).sum(1, keepdims=True)) for each in (logits[0], logits.sum(0)))

    def kl(top):
        tables = np.zeros((2, 8), [("top_tokens", "i4", top), ("top_logprobs", "f4", top)])
        tables["top_tokens"] = np.argsort(-np.stack([p, q]))[..., :top]
        tables["top_logprobs"] = np.take_along_axis(np.stack([p, q]), tables["top_tokens"], -1)
        return divergence.compare(*tables)[0]

    assert 0 < kl(5) < kl(50) < kl(200) == pytest.approx((np.exp(p) * (p - q)).sum(1).mean(), rel=1e-4)
