"""Where attention's kernel is off, the plain op decodes in a CUDA graph, as long as contexts are short."""

import pytest

from abreast import SamplingParams
from abreast.backends.cuda.graphs import Graphs
from abreast.backends.cuda.self_test import SelfTest

from support.cases import CASES
from support.checkpoints import oracle_logprobs, random_ids, write_config_only
from support.gpus import Crossings, on_gpu


@pytest.mark.slow
@pytest.mark.parametrize("name", ["gpt_oss", "minicpm3"])
def test_a_graph_serves_any_step_without_the_host(tmp_path, gpu, monkeypatch, name):
    """gpt-oss has sinks and two groups of the KV cache. A replay is given the views of the step that was captured."""
    case, replay, buckets = CASES[name], Graphs.replay, []

    def watched(graphs, bucket):
        with Crossings() as crossings:
            replay(graphs, bucket)
        assert crossings.seen == []
        buckets.append(bucket)

    monkeypatch.setattr(Graphs, "replay", watched)
    monkeypatch.setattr(SelfTest, "choose", lambda *_: {"experts", "sampling"})
    prompts = [random_ids(2), random_ids(47), random_ids(15, 1)]
    with on_gpu(case.write(tmp_path), gpu) as llm:
        results = llm.generate(prompts, SamplingParams(max_tokens=4, logprobs=0, seed=1, ignore_eos=True))
    assert 4 in buckets
    for prompt, result in zip(prompts, results, strict=True):
        reply = result.outputs[0]
        rows = oracle_logprobs(tmp_path, prompt + reply.token_ids)[len(prompt) - 1 : -1]
        assert abs(rows[range(len(rows)), reply.token_ids].sum() - reply.cumulative_logprob) < 2e-4


@pytest.mark.parametrize(("context", "sizes"), [(2048, [1, 2]), (4097, [])])
def test_long_contexts_leave_fewer_graphs(tmp_path, gpu, monkeypatch, context, sizes):
    monkeypatch.setattr(SelfTest, "choose", lambda *_: {"sampling"})
    folder = write_config_only(tmp_path, max_position_embeddings=8192, num_hidden_layers=1)
    with on_gpu(folder, gpu, load_format="dummy", max_model_len=context) as llm:
        assert sorted(llm._engine.executor._graphs.replays) == sizes
