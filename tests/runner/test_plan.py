"""The memory plan: it starts within its limit and stays there, or refuses with a setting that then works."""

import ast
import json
import re
from types import SimpleNamespace

import pytest

from abreast import LLM, AbreastError, SamplingParams
from abreast.core.sizes import GIB, MIB
from abreast.core.step import PAGE
from abreast.options.config import EngineConfig
from abreast.runner.ceilings import Site
from abreast.runner.plan import Needs
from abreast.runner.planner import plan_memory
from abreast.system import host

from support.checkpoints import random_ids, write_config_only
from support.engines import assert_idle
from support.processes import python


def settings_in(message):
    """Each alternative that a message offers, as options."""
    offers = re.findall(r'set ((?:\w+=[\w."]*[\w"](?: and )?)+)', message)
    return [
        {name: ast.literal_eval(value) for name, value in re.findall(r'(\w+)=([\w."]+)', offer)} for offer in offers
    ]


@pytest.fixture
def long(tmp_path):
    return write_config_only(tmp_path, max_position_embeddings=1_000_000)


def start(folder, **options):
    with LLM(folder, load_format="dummy", device="cpu", **options) as llm:
        assert llm.generate("a", SamplingParams(max_tokens=1))[0].finished
        return llm._engine.plan


def test_the_plan_is_one_line_and_a_small_model_takes_little(tiny, capsys):
    plan = start(tiny)
    (line,) = [line for line in capsys.readouterr().err.splitlines() if "memory plan" in line]
    assert all(part in line for part in ("weights", "+ KV cache", "scratch", "context is 1024"))
    assert sum(plan.on_device([0]).values()) < 1.1 * GIB


@pytest.mark.parametrize("length", [None, 200_000])
@pytest.mark.parametrize("option", ["max_memory", "gpu_memory_utilization", "kv_cache_memory_bytes"])
def test_every_budget_starts_or_names_a_setting_that_does(long, capsys, option, length):
    outcomes = set()
    for size in (1000, MIB, 60 * MIB, 200 * MIB, 400 * MIB, 4 * GIB):
        value = {"max_memory": host.resident_bytes() + size, "gpu_memory_utilization": size / host.memory().total}
        options = {option: value.get(option, size), "max_model_len": length}
        try:
            context = start(long, **options).limits.context
        except AbreastError as error:
            outcomes.add("refused")
            assert re.search(r"needs \d.* but \d.* is free", str(error)) and settings_in(str(error))
            for offer in settings_in(str(error)):
                start(long, **options | offer)
            continue
        said = capsys.readouterr().err
        outcomes.add("whole" if context == (length or 1_000_000) else "shrunk")
        if context != (length or 1_000_000):
            (offer,) = settings_in(said.rpartition(f"max_model_len is {context}.")[2])
            assert start(long, **options | offer).limits.context == 1_000_000
    assert outcomes == {"refused", "whole"} | (set() if length else {"shrunk"})


def test_a_context_above_the_models_own_is_clamped(tiny, capsys):
    assert start(tiny, max_model_len=5000).limits.context == 1024
    assert "the model's own limit" in capsys.readouterr().err


def test_the_plan_does_not_follow_the_free_memory_while_there_is_enough(long, monkeypatch):
    def plan(free):
        monkeypatch.setattr(host, "memory", lambda: host.Memory(2 * GIB, free, "RAM"))
        return start(long, gpu_memory_utilization=0.3, max_model_len=50_000).limits

    assert plan(2 * GIB) == plan(GIB)


def test_a_containers_limit_shrinks_the_cache_or_gives_the_shortfall(long, monkeypatch):
    monkeypatch.setattr(host, "memory", lambda: host.Memory(300 * MIB, 100 * MIB, "the container's memory"))
    plan = start(long)
    assert sum(plan.on_device([0]).values()) + plan.cache[0] // 10 < 100 * MIB
    monkeypatch.setattr(host, "memory", lambda: host.Memory(300 * MIB, 10 * MIB, "the container's memory"))
    with pytest.raises(AbreastError, match=r"10 MiB is free.*container.*MiB more memory"):
        start(long)


LAYER_PAGE = PAGE * 2 * 4 * 256 * 2
"""Keys and values of 4 heads of 256, in 16 bits."""


def made_up_plan(layers, on_gpu=False, context=32768, state=0, free=80 * GIB, page=LAYER_PAGE, **options):
    """For a model of 8 GiB on a machine of 80. ``layers`` gives the number of layers with each window."""
    memory, pages = host.Memory(80 * GIB, free, "memory"), [count * page for count in layers.values()]
    site = Site("elsewhere", memory, memory if on_gpu else None, 0, 8 * GIB, 8 * GIB, pages, state)
    program = SimpleNamespace(vocabulary=151_936, context=context, windows=tuple(layers), is_encoder=False, pools=False)
    return plan_memory(EngineConfig("m", **options), Needs("a test", program, [site], lambda limits: [GIB]))


@pytest.mark.parametrize("on_gpu", [False, True])
def test_gemma_3_4b_takes_at_most_a_quarter_of_the_kv_cache_that_it_would_without_freeing(on_gpu):
    gemma, without_freeing = {None: 5, 1024: 29}, 34 * LAYER_PAGE // PAGE
    with pytest.raises(AbreastError, match="of KV cache") as refusal:
        made_up_plan(gemma, on_gpu, max_model_len=32768, kv_cache_memory_bytes=MIB, max_num_batched_tokens=2048)
    least = made_up_plan(gemma, on_gpu, max_num_batched_tokens=2048, **settings_in(str(refusal.value))[0])
    assert least.limits.context == 32768 and least.limits.pages == (1 + 32768 // PAGE, 2 + (1024 + 2048) // PAGE)
    assert least.cache[0] <= 32768 * without_freeing / 4

    default = made_up_plan(gemma, on_gpu)
    assert 31 * GIB < default.cache[0] <= (default.limits.pages[0] - 1) * PAGE * without_freeing / 4


@pytest.mark.parametrize("given", [None, 2 * GIB])
@pytest.mark.parametrize(("window", "share"), [(1024, 1 / 10), (8192, 1 / 4), (40_000, 1)])
def test_a_windowed_group_gets_its_share_of_what_is_beyond_the_least(window, share, given):
    plan = made_up_plan({None: 2, window: 6}, kv_cache_memory_bytes=given)
    full, windowed = (count - 1 for count in plan.limits.pages)
    assert windowed - min(2048, (window + 512) // PAGE + 1) == int(share * (full - 2048)) > 0
    assert given is None or 0 <= given - (2 * full + 6 * windowed) * LAYER_PAGE < 8 * LAYER_PAGE


@pytest.mark.parametrize("layers", [{None: 2, 64: 6}, {64: 6}], ids=str)
@pytest.mark.parametrize("given", [None, 8 * GIB])
def test_a_windowed_group_gets_no_more_than_its_sequences_can_use(layers, given, capsys):
    pages = 20 * ((64 + 512) // PAGE + 1)
    assert made_up_plan(layers, max_num_seqs=20, kv_cache_memory_bytes=given).limits.pages[-1] == 1 + pages
    assert f"{pages * PAGE} tokens in layers with a window of 64" in capsys.readouterr().err


def test_requests_that_outgrow_a_full_cache_all_complete(llm, tiny):
    (page,) = llm._engine.executor.footprint.pages
    with LLM(tiny, device="cpu", kv_cache_memory_bytes=1024 // PAGE * page) as small:
        outputs = small.generate(
            [random_ids(9, seed) for seed in range(4)], SamplingParams(max_tokens=800, ignore_eos=True)
        )
        assert [len(output.outputs[0].token_ids) for output in outputs] == [800] * 4
        assert small._engine.scheduler.preemptions > 0
        assert_idle(small)


def test_results_that_could_not_fit_are_refused_up_front(tiny):
    with LLM(tiny, device="cpu", max_memory=host.resident_bytes() + 100 * MIB) as llm:
        with pytest.raises(AbreastError, match=r"results of this call.*fewer prompts"):
            llm.generate([random_ids(1000)] * 200, SamplingParams(prompt_logprobs=-1))
        assert_idle(llm)


BOUNDED = """
    import json, random, re, sys
    from abreast import LLM, AbreastError, SamplingParams

    folder, backend, prompts = sys.argv[1], sys.argv[2], int(sys.argv[3])
    options = dict(load_format="dummy", device="cpu", backend=backend, max_model_len=1024)
    if backend == "torch":
        import torch
    try:
        LLM(folder, max_memory="50MiB", **options)
    except AbreastError as error:
        limit = int(re.search(r'max_memory="(\\d+)MiB"', str(error))[1]) << 20
    llm = LLM(folder, max_memory=limit, **options)
    ids = [[random.randrange(152_000) for _ in range(1023)] for _ in range(prompts)]
    outputs = llm.generate(ids, SamplingParams(prompt_logprobs=5, max_tokens=1, top_p=0.9))
    rows = sum(len(entry) >= 5 for output in outputs for entry in output.prompt_logprobs[1:])
    peak = int(re.search(r"VmHWM:\\s+(\\d+)", open("/proc/self/status").read())[1]) << 10
    print(json.dumps([limit, peak, rows]))
"""


@pytest.mark.parametrize(
    ("backend", "prompts", "compiles"),
    [
        ("cpu", 16, False),
        pytest.param("cpu", 16, True, marks=pytest.mark.slow),
        pytest.param("torch", 2, True, marks=pytest.mark.slow),
    ],
)
def test_prompt_logprobs_over_a_large_vocabulary_stay_under_the_tightest_limit(tmp_path, backend, prompts, compiles):
    folder = write_config_only(tmp_path / "model", vocab_size=152_000, hidden_size=48)
    words = json.loads((folder / "tokenizer.json").read_text())["model"]
    words["vocab"] |= {"<s>": 256, "</s>": 257, "<eot>": 258, "<pad>": 259} | {f"w{i}": i for i in range(260, 152_000)}
    (folder / "tokenizer.json").write_text(
        json.dumps(json.loads((folder / "tokenizer.json").read_text()) | {"model": words})
    )
    cold = {"ABREAST_CACHE_DIR": tmp_path / "kernels"} if compiles else {}
    limit, peak, rows = json.loads(python(BOUNDED, folder, backend, prompts, env=cold).stdout)
    assert rows == prompts * 1022 and peak <= limit < 1023 * 152_000 * 4 + (backend == "torch") * 200 * MIB


PEAK = """
    import re, sys
    from abreast.cli.main import main
    assert main(sys.argv[1:]) == 0
    print(re.search(r"VmHWM:\\s+(\\d+)", open("/proc/self/status").read())[1])
"""


@pytest.mark.parametrize(
    "line",
    [
        {"prompt_token_ids": [7] * 1000, "prompt_logprobs": 300},
        pytest.param(
            {"prompt_token_ids": [7], "n": 256, "logit_bias": dict.fromkeys(range(40_000), 1)}, marks=pytest.mark.slow
        ),
    ],
    ids=["logprobs", "biases"],
)
def test_the_command_stays_under_max_memory(tmp_path, line):
    folder = write_config_only(tmp_path / "model", vocab_size=40_000, hidden_size=48)
    (tmp_path / "in").write_text(json.dumps(line))
    flags = "--load-format dummy --skip-tokenizer-init --device cpu --max-memory 220MiB --max-tokens 2"
    done = python(PEAK, "generate", folder, "-i", tmp_path / "in", "-o", tmp_path / "out", *flags.split())
    assert int(done.stdout) << 10 < 220 * MIB and json.loads((tmp_path / "out").read_text())["outputs"]


def test_the_plan_has_a_mask_for_every_sequence_and_penalties_for_every_cached_token():
    one, many = (made_up_plan({None: 2}, max_num_seqs=count, kv_cache_memory_bytes=GIB) for count in (1, 256))
    penalized = (many.limits.pages[0] - 1) * 16 - one.limits.context
    added = (many.on_host - many.results) - (one.on_host - one.results)  # results take all that is spare
    assert penalized > 0 and added >= 255 * 2 * 151_936 // 8 + 40 * penalized


SLOT = 20 * MIB


@pytest.mark.parametrize("layers", [{None: 6}, {None: 0}], ids=["a hybrid", "no attention"])
def test_recurrent_state_is_in_the_plan_and_in_the_setting(layers):
    plan = made_up_plan(layers, state=SLOT)
    assert plan.on_device([0])["state"] == plan.limits.states * SLOT > 256 * SLOT
    with pytest.raises(AbreastError, match="of KV cache and recurrent state") as refusal:
        made_up_plan(layers, state=SLOT, max_model_len=4096, kv_cache_memory_bytes=MIB)
    (setting,) = settings_in(str(refusal.value))[0].values()
    least = made_up_plan(layers, state=SLOT, max_model_len=4096, kv_cache_memory_bytes=setting)
    assert setting == 3 * SLOT + 4096 // PAGE * layers[None] * LAYER_PAGE and least.limits.states == 4
    given = made_up_plan(layers, state=SLOT, max_model_len=4096, kv_cache_memory_bytes=GIB).limits
    assert given.states - 1 == (GIB // 2 if layers[None] else GIB) // SLOT
    assert 0 <= GIB - (given.states - 1) * SLOT - (given.pages[0] - 1) * layers[None] * LAYER_PAGE < SLOT


def test_a_long_context_that_nobody_chose_leaves_room_to_batch():
    chosen = {"state": SLOT, "context": 2**20, "kv_cache_memory_bytes": 2 * GIB}
    limits = made_up_plan({None: 6}, **chosen).limits
    assert limits.states == 24 and limits.context > 60_000
    assert made_up_plan({None: 6}, max_model_len=84_000, **chosen).limits.states == 4


@pytest.fixture
def large_host(monkeypatch):
    monkeypatch.setattr(host, "memory", lambda: host.Memory(64 * GIB, 60 * GIB, "memory"))


@pytest.mark.parametrize(
    ("layers", "state"), [({None: 8}, 0), ({None: 5, 1024: 29}, 0), ({None: 6}, SLOT), ({None: 0}, SLOT)], ids=str
)
@pytest.mark.parametrize("options", [{}, {"gpu_memory_utilization": 0.5, "max_model_len": 2048}], ids=str)
def test_the_cache_fills_a_gpu_up_to_its_share(large_host, layers, state, options):
    plan = made_up_plan(layers, on_gpu=True, state=state, **options)
    allowed = int(options.get("gpu_memory_utilization", 0.9) * 80 * GIB)
    assert 0 <= allowed - sum(plan.on_device([0]).values()) < SLOT
    assert plan.limits.states > (512 if state else 0) and plan.limits.pages[0] * PAGE > 256 * 1024


def test_on_a_gpu_that_is_in_use_it_leaves_some_of_what_is_free(large_host):
    plan = made_up_plan({None: 8}, on_gpu=True, free=26 * GIB)
    assert sum(plan.on_device([0]).values()) == pytest.approx(25 * GIB, abs=MIB)


def test_without_a_prefix_cache_it_takes_only_what_sequences_can_use(large_host):
    plan = made_up_plan({None: 8}, on_gpu=True, max_model_len=1024, enable_prefix_caching=False)
    assert plan.limits.pages == (1 + 256 * 1024 // PAGE,)


def test_small_pages_overflow_neither_the_host_nor_a_steps_slots(large_host, monkeypatch):
    def beside_results(**options):
        plan = made_up_plan(**small, **options)
        return plan.on_host - plan.results

    small = {"layers": {None: 1}, "on_gpu": True, "page": 128, "context": 2048}
    assert 500 * MIB < beside_results() < GIB and beside_results(max_memory=300 * MIB) < 300 * MIB
    assert made_up_plan(**small, kv_cache_memory_bytes=40 * GIB).limits.pages[0] * PAGE < 2**31
    monkeypatch.setattr(host, "memory", lambda: host.Memory(2 * GIB, GIB, "memory"))
    assert beside_results() < 200 * MIB
