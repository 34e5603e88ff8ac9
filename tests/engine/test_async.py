"""AsyncLLM gives what LLM gives."""

import asyncio
import contextlib
import threading

import pytest

from abreast import AbreastError, AsyncLLM, BeamSearchParams, SamplingParams

from support.engines import bits
from support.ranks import PARAMS, PROMPTS, eventually

LONG = SamplingParams(max_tokens=1000, ignore_eos=True)


def run(tiny, work):
    async def main():
        async with AsyncLLM(tiny, device="cpu") as engine:
            return await work(engine)

    return asyncio.run(main())


async def collect(outputs):
    return [output async for output in outputs]


def test_concurrent_requests_have_the_bits_of_the_offline_ones(tiny, llm):
    async def work(engine):
        streams = await asyncio.gather(*(collect(engine.generate(*pair)) for pair in zip(PROMPTS, PARAMS, strict=True)))
        return streams, await engine.beam_search("a", BeamSearchParams(3, 5))

    streams, beams = run(tiny, work)
    assert [bits(outputs[-1]) for outputs in streams] == list(map(bits, llm.generate(PROMPTS, PARAMS)))
    assert all([it.finished for it in outputs] == [False] * (len(outputs) - 1) + [True] for outputs in streams)
    assert all(outputs[-1].outputs[0].text.startswith(it.outputs[0].text) for outputs in streams for it in outputs)
    assert [beams] == llm.beam_search(["a"], BeamSearchParams(3, 5))


def test_deltas_add_up(tiny, llm):
    messages, options = (
        [{"role": "user", "content": "Hi"}],
        {"seed": 1, "max_tokens": 300, "logprobs": 1, "ignore_eos": True},
    )
    outputs = run(tiny, lambda engine: collect(engine.chat(messages, SamplingParams(output_kind="delta", **options))))
    parts, (whole,) = [it.outputs[0] for it in outputs], llm.chat(messages, SamplingParams(**options))[0].outputs
    assert len(parts) > 1 and "".join(it.text for it in parts) == whole.text
    assert [entry for it in parts for entry in it.logprobs] == whole.logprobs and parts[-1].finish_reason == "length"


def test_each_way_out_frees_the_pages(tiny):
    async def work(engine):
        async with contextlib.aclosing(engine.generate("a", LONG)) as closed:
            await anext(closed)
        named = engine.generate("b", LONG, "mine")
        await anext(named)
        with pytest.raises(AbreastError, match="in use"):
            await collect(engine.generate("c", LONG, "mine"))
        await engine.abort("mine")
        assert (await collect(named))[-1].outputs[0].finish_reason == "abort"
        with pytest.raises(asyncio.TimeoutError):
            await asyncio.wait_for(collect(engine.generate("d", SamplingParams(**vars(LONG) | {"n": 200}))), 0.1)
        eventually(lambda: not engine._engine.busy)
        assert engine._engine.scheduler.state.usage == 0

    run(tiny, work)


def test_closing_fails_what_is_open_and_ends_the_thread(tiny):
    async def work(engine):
        outputs = engine.generate("a", SamplingParams(**vars(LONG) | {"n": 100}))
        await anext(outputs)
        engine.close()
        for waiting in (collect(outputs), engine.check_health(), collect(engine.generate("b"))):
            with pytest.raises(AbreastError, match="closed"):
                await waiting

    run(tiny, work)
    assert "abreast-engine" not in {thread.name for thread in threading.enumerate()}
