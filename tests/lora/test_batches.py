"""A request's bits depend on its own adapter, and on no other."""

import asyncio
import random
import shutil
import signal
from pathlib import Path

import pytest

from abreast import LLM, AbreastError, AsyncLLM, BeamSearchParams, LoRARequest, SamplingParams
from abreast.engine import calls
from abreast.scheduler.sequence import Flow

from support.adapters import write_adapter
from support.cases import LEADING
from support.checkpoints import IDS
from support.engines import Replayer, assert_idle, bits
from support.pipelines import pipelined
from support.ranks import workers

PROMPTS = [IDS[:1], IDS[:40], [*IDS[:70], 1]]
PARAMS = SamplingParams(max_tokens=8, n=2, seed=1, logprobs=2, ignore_eos=True)
GREEDY = SamplingParams(max_tokens=8, temperature=0, logprobs=1, ignore_eos=True)
HELLO = [{"role": "user", "content": "Hello"}]


def mixed(adapters):
    """The prompts, and an adapter or None for each."""
    return [prompt for prompt in PROMPTS for _ in (None, *adapters)], [None, *adapters] * len(PROMPTS)


def one_by_one(llm, prompts, each):
    outputs = []
    for prompt, adapter in zip(prompts, each, strict=True):
        llm.reset_prefix_cache()
        outputs += llm.generate([prompt], PARAMS, lora_request=adapter)
    return outputs


@pytest.fixture(scope="module")
def alone(lora_llm, adapters):
    outputs = one_by_one(lora_llm, *mixed(adapters))
    assert len({str(bits(it)) for it in outputs}) == len(outputs)
    return outputs


def test_the_base_has_the_bits_of_a_plain_engine(llm, alone):
    assert list(map(bits, llm.generate(PROMPTS, PARAMS))) == [bits(it) for it in alone if it.lora_request is None]


@pytest.mark.parametrize("slots", [pytest.param(1, marks=pytest.mark.slow), 2, pytest.param(5, marks=pytest.mark.slow)])
def test_any_batch_slots_chunks_preemptions_and_drafts(tiny, adapters, alone, slots):
    (prompts, each), rng, most = mixed(adapters), random.Random(slots), set()
    options = {"max_loras": slots, "max_lora_rank": 33, "num_threads": 3, "max_num_batched_tokens": 23}
    with LLM(tiny, device="cpu", enable_lora=True, **options) as llm:
        engine, plan = llm._engine, llm._engine.scheduler.plan
        engine.scheduler.proposer = Replayer(alone, rng)

        def preempt_at_times():
            if engine.scheduler.running and rng.random() < 0.1:
                engine.scheduler._preempt(rng.choice(list(engine.scheduler.running)))
            if made := plan():
                most.add(len(set(made.step.adapters.tolist()) - {0}))
            return made

        engine.scheduler.plan = preempt_at_times
        assert list(map(bits, llm.generate(prompts, PARAMS, lora_request=each))) == list(map(bits, alone))
        requests, _ = calls.prepare(engine, prompts, PARAMS, lora_request=each)
        for request in rng.sample(requests, len(requests)):
            engine.submit(request, Flow(rng.randrange(2)))
        engine.wait(lambda: all(it.finished for it in requests))
        assert [bits(it.output()) for it in requests] == list(map(bits, alone))
        assert max(most) == min(slots, len(adapters)) and engine.scheduler.accepted > 0
        assert len(engine.adapters._cache) <= slots
        assert_idle(llm)


def test_with_steps_in_flight_a_slot_is_filled_only_between_them(lora_llm, adapters, alone):
    prompts, each = mixed(adapters)
    with pipelined(lora_llm, 3) as pipeline:
        lora_llm._engine.adapters.slots_lost()
        assert list(map(bits, lora_llm.generate(prompts, PARAMS, lora_request=each))) == list(map(bits, alone))
        assert pipeline.most == 3


def test_an_adapter_gets_its_turn_and_an_urgent_one_at_once(tiny, adapters):
    with LLM(tiny, device="cpu", enable_lora=True, max_loras=1) as llm:
        engine = llm._engine

        def submit(adapter, priority=0):
            (request,), _ = calls.prepare(engine, [IDS[:5]], GREEDY, lora_request=adapter)
            engine.submit(request, Flow(priority))
            engine.step()
            return request

        submit(adapters[0])
        waiting = submit(adapters[2])
        assert waiting.generated == 0
        for _ in range(4 * GREEDY.max_tokens):
            submit(adapters[0])
        assert waiting.finished and engine.scheduler.running
        assert submit(adapters[3], priority=-1).generated == 1


def test_the_prefix_cache_goes_by_an_adapters_contents(lora_llm, adapters, copied):
    def run(adapter):
        (output,) = lora_llm.generate([IDS[100:150]], GREEDY, lora_request=adapter)
        return output.num_cached_tokens, bits(output)

    other = run(adapters[1])[1]
    lora_llm.reset_prefix_cache()
    assert run(None)[0] == 0
    cached, first = run(adapters[0])
    assert cached == 0 and run(copied) == (48, first)
    shutil.copytree(adapters[1].path, copied.path, dirs_exist_ok=True)
    assert run(copied) == (0, other)


def test_files_that_go_while_an_adapter_is_in_use(tiny, adapters, copied):
    with LLM(tiny, device="cpu", enable_lora=True, max_loras=1) as llm:
        first = bits(llm.generate("a", GREEDY, lora_request=copied)[0])
        (late,), _ = calls.prepare(llm._engine, ["a"], GREEDY, lora_request=copied)
        shutil.rmtree(copied.path)
        assert bits(llm.generate("a", GREEDY, lora_request=copied)[0]) == first
        wanted = bits(llm.generate("b", GREEDY)[0])
        llm.generate("a", GREEDY, lora_request=adapters[2])
        llm._engine.submit(late)
        assert bits(llm.generate("b", GREEDY)[0]) == wanted and "max_cpu_loras" in late.error
        with pytest.raises(AbreastError, match="There is no folder"):
            llm.generate("a", GREEDY, lora_request=copied)
        assert_idle(llm)


def test_every_call_takes_an_adapter(tiny, llm, lora_llm, adapters):
    search, adapter = BeamSearchParams(3, 5, ignore_eos=True), adapters[0]

    def work(engine, **named):
        return (
            bits(engine.chat(HELLO, GREEDY, **named)[0]),
            engine.beam_search([IDS[:20]], search, **named)[0],
            engine.score(IDS[:20], [IDS[20:60], [*IDS[20:45], 1]], **named),
            "".join(engine.stream(HELLO, GREEDY, **named)),
        )

    async def asynchronous():
        async with AsyncLLM(tiny, device="cpu", enable_lora=True) as engine:
            *_, chat = [it async for it in engine.chat(HELLO, GREEDY, lora_request=adapter)]
            *_, plain = [it async for it in engine.generate(chat.prompt_token_ids, GREEDY, lora_request=adapter)]
            assert bits(chat) == bits(plain) and plain.lora_request == adapter
            return bits(chat), await engine.beam_search(IDS[:20], search, lora_request=adapter)

    with LLM(adapter.path, device="cpu") as always:
        wanted = work(always)
    assert all(base != own for base, own in zip(work(llm), wanted, strict=True))
    assert work(lora_llm, lora_request=adapter) == wanted and asyncio.run(asynchronous()) == wanted[:2]


@pytest.mark.slow
def test_ranks_give_the_bits_of_one_also_after_a_restart(tiny, adapters, alone, tmp_path):
    own = [LoRARequest("a", 1, shutil.copytree(it.path, tmp_path / it.name)) for it in adapters]
    prompts, each = mixed(own)
    with LLM(tiny, device="cpu", enable_lora=True, max_lora_rank=20, tensor_parallel_size=3) as llm:
        for _ in range(2):
            assert list(map(bits, llm.generate(prompts, PARAMS, lora_request=each))) == list(map(bits, alone))
            for adapter in own:
                Path(adapter.path, "adapter_model.safetensors").unlink(missing_ok=True)
            workers()[1].send_signal(signal.SIGKILL)
    with LLM(adapters[0].path, device="cpu", tensor_parallel_size=2) as llm:
        assert bits(llm.generate([PROMPTS[0]], PARAMS)[0]) == bits(alone[1])


@pytest.mark.slow
def test_snapshots_of_recurrent_state_belong_to_one_adapter(tmp_path):
    base = LEADING["qwen3_next"].write_published(tmp_path / "base")
    targets = ["in_proj_qkvz", "in_proj_ba", "out_proj", "k_proj"]
    prompts, each = mixed([write_adapter(base, tmp_path / str(seed), seed, target_modules=targets) for seed in (0, 1)])
    with LLM(base, device="cpu", enable_lora=True) as llm:
        wanted = list(map(bits, one_by_one(llm, prompts, each)))
    with LLM(base, device="cpu", enable_lora=True, tensor_parallel_size=2) as llm:
        for _ in range(2):
            together = llm.generate(prompts, PARAMS, lora_request=each)
            assert list(map(bits, together)) == wanted
        assert together[-1].num_cached_tokens == 64
