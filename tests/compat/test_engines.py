"""EngineArgs, LLMEngine and get_metrics, used as vLLM's examples use them."""

import argparse
import asyncio
import dataclasses
import gc
import weakref

import pytest
from abreast.engine.arg_utils import AsyncEngineArgs, EngineArgs
from abreast.utils.argparse_utils import FlexibleArgumentParser
from abreast.v1.metrics.reader import Counter, Gauge, Histogram

from abreast import LLM, AbreastError, AsyncLLMEngine, LLMEngine, SamplingParams
from abreast.options.config import EngineConfig

PARAMS = SamplingParams(max_tokens=6, seed=1, ignore_eos=True)


@pytest.fixture(scope="module")
def engine(tiny):
    with LLMEngine.from_engine_args(EngineArgs(tiny, device="cpu", max_model_len=64)) as made:
        yield made


def stepped(engine):
    outputs = []
    while engine.has_unfinished_requests():
        outputs += engine.step()
    return outputs


def test_engine_args_are_a_dataclass_of_the_keywords(capsys):
    args = dataclasses.replace(AsyncEngineArgs("m", max_model_len="1k", hf_token="secret"), seed=3)
    args.max_num_seqs = 2
    expected = EngineConfig("m", max_model_len=1000, hf_token="secret", seed=3, max_num_seqs=2)
    assert EngineConfig.from_options(dataclasses.asdict(args)) == expected
    assert args.tensor_parallel_size == 1 and "seed=3" in repr(args) and "secret" not in repr(args)
    assert capsys.readouterr().err == ""
    with pytest.raises(TypeError, match="Did you mean 'max_model_len'"):
        EngineArgs(max_model_length=5)


@pytest.mark.parametrize("kind", [FlexibleArgumentParser, argparse.ArgumentParser])
def test_a_script_gets_the_flags_beside_its_own(kind, monkeypatch):
    parser = EngineArgs.add_cli_args(kind(description="A script."))
    parser.set_defaults(model="m", runner="pooling")
    parser.add_argument("--backend", default="vllm")
    monkeypatch.setattr("sys.argv", ["script", "-tp", "2", "--max-model-len", "2K", "--disable-prefix-caching", "--x"])
    args, unknown = parser.parse_known_args()
    expected = EngineConfig(
        "m", task="pooling", tensor_parallel_size=2, max_model_len=2048, enable_prefix_caching=False
    )
    assert EngineConfig.from_options(vars(EngineArgs.from_cli_args(args))) == expected
    assert (unknown, vars(args).pop("backend")) == (["--x"], "vllm")
    assert EngineConfig.from_options(vars(args)) == expected
    assert "--backend" in parser.format_help()


def test_the_flexible_parser_takes_underscores_and_dotted_keys():
    args = EngineArgs.add_cli_args(FlexibleArgumentParser()).parse_args(["--max_num_seqs=3", "-sc.method", "ngram"])
    assert (args.max_num_seqs, args.speculative_config) == (3, {"method": "ngram"})


def test_steps_give_what_generate_gives(engine, llm):
    kinds = "cumulative", "delta", "final_only"
    for kind in kinds:
        engine.add_request(kind, "Hello", dataclasses.replace(PARAMS, output_kind=kind))
    outputs, (expected,) = stepped(engine), llm.generate("Hello", PARAMS)[0].outputs
    growing, deltas, whole = ([it.outputs[0] for it in outputs if it.request_id == kind] for kind in kinds)
    assert len(growing) > 1 and [growing[-1]] == whole == [expected]
    assert [token for it in deltas for token in it.token_ids] == expected.token_ids
    assert sorted(it.request_id for it in outputs if it.finished) == list(kinds)
    assert engine.step() == [] and engine.model_config.max_model_len == 64


def test_an_id_is_free_again_after_an_abort(engine):
    engine.add_request("a", "Hello", PARAMS)
    with pytest.raises(ValueError, match="'a' is in use"):
        engine.add_request("a", "Hello", PARAMS)
    engine.step()
    engine.abort_request(["a", "unknown"])
    assert engine.get_num_unfinished_requests() == 0
    engine.add_request("a", "Other", PARAMS)
    outputs = stepped(engine)
    assert {it.prompt for it in outputs} == {"Other"} and outputs[-1].outputs[0].finish_reason == "length"


def test_a_failed_request_raises_and_the_others_go_on(engine):
    engine.add_request("bad", "Hello", SamplingParams(allowed_token_ids=[5], logit_bias={5: float("-inf")}))
    engine.add_request("good", "Hello", PARAMS)
    with pytest.raises(AbreastError, match=r"'bad' failed\. Every token is banned") as raised:
        stepped(engine)
    assert "good" in [it.request_id for it in raised.value.outputs]
    assert len(stepped(engine)[-1].outputs[0].token_ids) == 6


def test_the_async_engine_starts_from_engine_args(tiny, llm):
    async def main():
        engine = AsyncLLMEngine.from_engine_args(AsyncEngineArgs(tiny, device="cpu"), stat_loggers=None)
        outputs = [it async for it in engine.generate("Hello", PARAMS, "a", trace_headers=None)]
        counted = next(it.value for it in engine.get_metrics() if it.name == "vllm:generation_tokens")
        engine.shutdown()
        with pytest.raises(AbreastError, match="closed"):
            await engine.check_health()
        return outputs[-1].outputs, counted

    assert asyncio.run(main()) == (llm.generate("Hello", PARAMS)[0].outputs, 6)


def test_metrics_count_what_ran_and_keep_no_engine_alive(tiny, llm):
    with pytest.raises(ValueError, match="disable_log_stats=False"):
        llm.get_metrics()
    counting = LLM(tiny, device="cpu", disable_log_stats=False)
    prompted = sum(len(it.prompt_token_ids) for it in counting.generate(["Hello", "Hi"], PARAMS))
    metrics = {(it.name, it.labels.get("finished_reason")): it for it in counting.get_metrics()}
    labels = {"model_name": str(tiny), "engine": "0"}
    assert metrics["vllm:prompt_tokens", None] == Counter("vllm:prompt_tokens", labels, prompted)
    assert metrics["vllm:request_success", "length"].value == 2
    assert metrics["vllm:num_requests_running", None] == Gauge("vllm:num_requests_running", labels, 0)
    lengths = metrics["vllm:request_generation_tokens", None]
    assert isinstance(lengths, Histogram) and (lengths.labels, lengths.count, lengths.sum) == (labels, 2, 12)
    assert [lengths.buckets[bound] for bound in ("5.0", "10.0", "+Inf")] == [0, 2, 2]
    gc.disable()
    try:
        engine = weakref.ref(counting._engine)
        del counting
        assert engine() is None
    finally:
        gc.enable()
