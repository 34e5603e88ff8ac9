"""Two replicas behind one LLM give what one engine gives, whichever of them lives."""

import threading

import pytest

from abreast import LLM, AbreastError, BeamSearchParams, SamplingParams
from abreast.engine import replicas
from abreast.runner.ranks import group
from abreast.system import host

from support.adapters import write_adapter
from support.checkpoints import random_ids
from support.engines import bits
from support.ranks import PARAMS, PROMPTS, eventually, sabotage, workers
from support.replicas import killed, states

LONG = SamplingParams(max_tokens=60, ignore_eos=True, seed=4, allowed_token_ids=list(range(97, 123)))
OPTIONS = {"device": "cpu", "seed": 5, "max_num_seqs": 4, "max_num_batched_tokens": 64, "speculative_config": False}


@pytest.fixture(scope="module")
def pair(tiny):
    with pytest.MonkeyPatch.context() as patch, LLM(tiny, data_parallel_size=2, **OPTIONS) as made:
        patch.setattr(group, "MOST_RESTARTS", 100)
        yield made


@pytest.fixture(scope="module")
def expected(llm):
    return [bits(output) for output in llm.generate(PROMPTS * 2, PARAMS * 2)]


def generate(llm):
    return [bits(output) for output in llm.generate(PROMPTS * 2, PARAMS * 2)]


def served(monkeypatch, llm):
    """By replica, the requests that it advances from now on."""
    seen = [set() for _ in llm._engine.replicas]
    for own, replica in zip(seen, llm._engine.replicas, strict=True):

        def advance(run, own=own, advance=replica._advance):
            own.update({run.sequence.owner} - {None})
            advance(run)

        monkeypatch.setattr(replica, "_advance", advance)
    return seen


def test_calls_give_the_bits_of_one_engine_and_use_both_replicas(tiny, pair, monkeypatch):
    def calls(llm):
        unseeded = llm.generate(PROMPTS, SamplingParams(n=2, logprobs=0), priority=[1, 0, 1, 0])
        beams = llm.beam_search(PROMPTS, BeamSearchParams(3, 5))
        return list(map(bits, unseeded)), beams, llm.score(["one", "other"], [[" a", " bc"], [" d"]])

    seen = served(monkeypatch, pair)
    with LLM(tiny, **OPTIONS) as single:
        assert calls(pair) == calls(single)
    assert sum(map(len, seen)) == 10 and min(map(len, seen)) >= 3


def test_a_prompt_finds_its_prefix_again_until_the_cache_is_reset(pair):
    prompts = [random_ids(100, seed) for seed in (11, 12)]
    pair.generate(prompts)
    assert [pair.generate(prompt)[0].num_cached_tokens for prompt in prompts] == [96, 96]
    pair.reset_prefix_cache()
    assert [output.num_cached_tokens for output in pair.generate(prompts)] == [0, 0]


def test_they_map_one_file_of_weights_and_share_out_the_cores(pair):
    both = [workers(replica=index)[0] for index in range(2)]
    files = [{it.path for it in each.memory_maps() if it.path.endswith("weights.bin")} for each in both]
    assert files[0] == files[1] and len(files[0]) == 1
    plan = pair._engine.plan
    assert plan.on_device([0, 1])["weights"] == plan.weights[0]
    assert set(both[0].cpu_affinity()).isdisjoint(both[1].cpu_affinity()) or host.default_threads() == 1


def test_a_dead_replicas_requests_and_streams_go_on_in_the_other_and_it_comes_back(pair, llm, expected, monkeypatch):
    pair.reset_prefix_cache()
    moved = pair._engine.moved
    with killed(pair, 0, after_steps=12):
        stream = pair.stream("a", LONG)
        head = next(stream)
        assert generate(pair) == expected
        assert head + "".join(stream) == "".join(llm.stream("a", LONG))
    assert pair._engine.moved > moved and states(pair) == ["up", "up"]
    seen = served(monkeypatch, pair)
    assert generate(pair) == expected and all(seen)


def test_a_closed_stream_stops_its_replica_though_nobody_waits(pair, monkeypatch):
    seen, closed = served(monkeypatch, pair), threading.Event()
    for replica in pair._engine.replicas:
        monkeypatch.setattr(replica, "step", lambda step=replica.step: (any(seen) and closed.wait(), step()))
    stream = pair.stream("a", SamplingParams(**vars(LONG) | {"max_tokens": 1000}))
    next(stream)
    stream.close()
    closed.set()
    (request,) = set.union(*seen)
    assert eventually(lambda: request.choices[0].finish_reason) == "abort" and request.generated < 5


def test_a_replica_with_room_takes_what_waits_at_a_slow_one(pair, llm, monkeypatch):
    seen, slow = served(monkeypatch, pair), pair._engine.replicas[0]
    monkeypatch.setattr(replicas, "_PATIENCE_SECONDS", 0)
    monkeypatch.setattr(replicas, "_BALANCE_SECONDS", 0.01)

    def step_once_some_have_left(step=slow.step):
        step() if not seen[0] or len(seen[1]) > 12 else slow._read_inbox() or threading.Event().wait(0.01)

    monkeypatch.setattr(slow, "step", step_once_some_have_left)
    prompts, params = [random_ids(8, seed) for seed in range(24)], SamplingParams(seed=1, logprobs=0, ignore_eos=True)
    assert list(map(bits, pair.generate(prompts, params))) == list(map(bits, llm.generate(prompts, params)))
    assert len(seen[1]) > 12 and seen[0].isdisjoint(seen[1])


@pytest.mark.slow
def test_requests_wait_while_every_replica_restarts(pair, expected):
    for index in range(2):
        workers(replica=index)[0].kill()
    assert generate(pair) == expected
    eventually(lambda: states(pair) == ["up", "up"])


@pytest.mark.slow
def test_adapters_move_with_their_requests_and_need_no_file_then(tiny, tmp_path):
    adapters = [write_adapter(tiny, tmp_path / str(seed), seed) for seed in range(2)]
    options, each = OPTIONS | {"enable_lora": True, "max_loras": 1}, [*adapters, None, adapters[0]]
    with LLM(tiny, **options) as single:
        wanted = list(map(bits, single.generate(PROMPTS, PARAMS, lora_request=each)))
    with LLM(tiny, data_parallel_size=2, **options) as llm:
        assert list(map(bits, llm.generate(PROMPTS, PARAMS, lora_request=each))) == wanted
        for file in tmp_path.glob("*/*.safetensors"):
            file.unlink()
        with killed(llm, 1, after_steps=5):
            assert list(map(bits, llm.generate(PROMPTS, PARAMS, lora_request=each))) == wanted
        assert list(map(bits, llm.generate(PROMPTS, PARAMS, lora_request=each))) == wanted


@pytest.mark.slow
def test_a_request_moves_after_one_exception_and_ends_with_the_second(tiny, monkeypatch):
    sabotage(monkeypatch, 0, "raises_in_a_step")
    with LLM(tiny, data_parallel_size=2, **OPTIONS) as llm:
        with pytest.raises(AbreastError, match="A step failed with KeyError") as caught:
            llm.generate("a", LONG)
        assert 0 < len(caught.value.outputs[0].outputs[0].token_ids) < 60 and llm._engine.moved == 1
        assert llm.generate("a", SamplingParams(max_tokens=1))[0].finished
