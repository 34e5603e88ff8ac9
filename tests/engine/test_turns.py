"""Each way in gives its requests the right flow."""

import asyncio

import pytest

from abreast import LLM, AsyncLLM, SamplingParams
from abreast.core.errors import RequestError

ONE = SamplingParams(max_tokens=1)


def spy_on_flows(monkeypatch, engine):
    flows, submit = [], engine.submit
    monkeypatch.setattr(engine, "submit", lambda request, flow: (flows.append(flow), submit(request, flow)))
    return flows


def test_a_call_is_one_flow_for_each_priority(llm, monkeypatch):
    flows = spy_on_flows(monkeypatch, llm._engine)
    llm.generate(["a", "b", "c"], ONE, priority=[3, -1, 3])
    llm.generate(["a", "b"], ONE)
    list(llm.stream("a", ONE))
    assert [flows.index(flow) for flow in flows] == [0, 1, 1, 3, 3, 5]
    assert [(flow.priority, flow.streams) for flow in dict.fromkeys(flows)] == [
        (-1, False),
        (3, False),
        (0, False),
        (0, True),
    ]


def test_a_lower_priority_runs_first(tiny, monkeypatch):
    with LLM(tiny, device="cpu", max_num_seqs=1, scheduling_policy="priority") as llm:
        run, seen = llm._engine.executor.run, []
        monkeypatch.setattr(llm._engine.executor, "run", lambda step: (seen.extend(step.tokens), run(step))[1])
        llm.generate([[5], [6], [7]], ONE, priority=[1, 2, 0])
    assert seen == [7, 5, 6]


def test_async_requests_have_a_priority(tiny, monkeypatch):
    async def main():
        async with AsyncLLM(tiny, device="cpu") as llm:
            flows, final = (
                spy_on_flows(monkeypatch, llm._engine),
                SamplingParams(max_tokens=1, output_kind="final_only"),
            )
            for outputs in (
                llm.generate("a", ONE, priority=-2),
                llm.chat([{"role": "user", "content": "a"}], final, priority=4),
            ):
                assert [output async for output in outputs]
            with pytest.raises(RequestError, match="priority"):
                await anext(llm.generate("a", ONE, priority="high"))
        return [(flow.priority, flow.streams) for flow in flows]

    assert asyncio.run(main()) == [(-2, True), (4, False)]
