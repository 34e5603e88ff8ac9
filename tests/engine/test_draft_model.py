"""A draft model changes how many steps a reply takes, and nothing else."""

import json
import random
import shutil

import pytest

from abreast import LLM, AbreastError, BeamSearchParams, SamplingParams
from abreast.cli.main import main
from abreast.engine import calls
from abreast.options.config import EngineConfig
from abreast.runner.draft import draft_executor
from abreast.runner.shared_plan import SharedPlan
from abreast.scheduler.draft import Draft
from abreast.scheduler.step_cost import StepCost
from abreast.text import guide

from support.cases import CASES
from support.checkpoints import edit_json, random_ids, write_checkpoint, write_config_only
from support.engines import assert_idle, bits

FEW = [97, 98, 99]
SCHEMA = {"type": "array", "items": {"properties": {"the name": {"enum": ["north", "south"]}}}, "minItems": 3}
SETTINGS = [
    {"temperature": 0, "logprobs": 2, "prompt_logprobs": 0},
    {"seed": 1, "temperature": 0.4, "logprobs": 0, "n": 3},
    {"seed": 2, "allowed_token_ids": FEW, "frequency_penalty": 0.3, "repetition_penalty": 1.2, "top_p": 0.9},
    {"seed": 3, "allowed_token_ids": FEW, "stop": ["cabb", "aaaaaa"], "min_tokens": 20, "bad_words": ["ccc"]},
    {"seed": 4, "logprobs": 1, "structured_outputs": {"json": SCHEMA}, "presence_penalty": 0.5},
    {"seed": 5, "n": 2, "structured_outputs": {"regex": "([a-c]{2,5} and then ){3}"}},
]
PROMPTS = [random_ids(length, length) for length in (1, 40, 150, 15, 31, 7)]
PARAMS = [SamplingParams(max_tokens=50, **each) for each in SETTINGS]
WINDOWED = {"use_sliding_window": True, "sliding_window": 20, "max_window_layers": 0}


@pytest.fixture(autouse=True)
def steady(monkeypatch):
    """Costs that follow no clock: a step takes 1, and one of a draft model 0.05. No guide counts as slow."""
    made, init = [], StepCost.__init__

    def fixed(cost):
        init(cost)
        cost.first, cost.row = (0.05, 0.0005) if len(made) % 2 else (1.0, 0.01)
        made.append(cost)

    monkeypatch.setattr(StepCost, "__init__", fixed)
    monkeypatch.setattr(StepCost, "record", lambda *_: None)
    monkeypatch.setattr(guide.Guide, "is_slow", False)


@pytest.fixture(scope="module", params=["dense", "windowed", "hybrid"])
def case(request, tiny, tmp_path_factory):
    """A model, and the results of plain decoding."""
    folder = tiny if request.param == "dense" else tmp_path_factory.mktemp(request.param)
    if request.param == "windowed":
        write_checkpoint(folder, "qwen2", **WINDOWED)
    elif request.param == "hybrid":
        CASES["qwen3_5_text"].write_published(folder)
    with LLM(folder, device="cpu", speculative_config=False) as llm:
        return folder, [bits(output) for output in llm.generate(PROMPTS, PARAMS)]


def with_draft(folder, draft=None, settings=None, **options):
    return LLM(folder, device="cpu", speculative_config={"model": draft or folder, **(settings or {})}, **options)


def assert_released(llm):
    assert_idle(llm)
    assert llm._engine.scheduler.proposer.model.state.usage == 0


def test_a_model_that_drafts_for_itself_is_never_wrong(case):
    """So the draft model has the right state, noise, penalties and masks."""
    folder, expected = case
    with with_draft(folder, settings={"prompt_lookup_min": 1000, "prompt_lookup_max": 1000}) as llm:
        assert [bits(llm.generate([it], own)[0]) for it, own in zip(PROMPTS, PARAMS, strict=True)] == expected
        scheduler = llm._engine.scheduler
        assert 200 < scheduler.accepted == scheduler.drafted
        assert_released(llm)


def test_the_bits_are_those_of_plain_decoding_with_wrong_drafts_and_preemption(case, tiny, monkeypatch):
    folder, expected = case
    with with_draft(folder, max_model_len=256) as llm:
        footprint, state = llm._engine.executor.footprint, llm._engine.model.program.state_bytes
    size = 17 * sum(footprint.pages) + 16 * state
    with with_draft(folder, max_model_len=256, kv_cache_memory_bytes=size, max_num_batched_tokens=40) as llm:
        scheduler, rng, wrong = llm._engine.scheduler, random.Random(0), []
        model = scheduler.proposer.model
        known = [prompt + it[0] for prompt, (_, choices) in zip(PROMPTS, expected, strict=True) for it in choices]

        def spoiled(drafts, step=model.step):
            rows, guesses = step(drafts)
            for draft, guess in guesses.items():
                tokens = [*draft.sequence.tokens, *draft.tokens]
                right = {it[len(tokens)] for it in known if len(it) > len(tokens) and it[: len(tokens)] == tokens}
                wrong.extend([guess] if guess and right and guess.token not in right else [])
                guesses[draft] = guess._replace(token=rng.choice(FEW)) if guess and rng.random() < 0.2 else guess
            return rows, guesses

        monkeypatch.setattr(model, "step", spoiled)
        assert [bits(output) for output in llm.generate(PROMPTS, PARAMS)] == expected
        assert 40 < scheduler.accepted < scheduler.drafted and (scheduler.preemptions or folder != tiny)
        assert not wrong, "the draft model's state was not rolled back"
        assert_released(llm)


def test_a_draft_model_of_another_kind_with_less_padding_and_context(case, tmp_path):
    folder, expected = case
    draft = write_config_only(tmp_path / "draft", vocab_size=260)
    with with_draft(folder, draft, {"load_format": "dummy", "max_model_len": 48}) as llm:
        assert [bits(output) for output in llm.generate(PROMPTS, PARAMS)] == expected
        llm.generate([[300, 5, 310]], PARAMS[0])
        llm.beam_search([PROMPTS[1]], BeamSearchParams(2, 5))
        assert llm._engine.scheduler.proposer.steps and llm._engine.plan.draft.limits.context == 48
        assert_released(llm)


def test_a_draft_model_goes_on_after_drafted_ids_that_it_cannot_embed(tiny, tmp_path):
    """An n-gram match copies ids from the prompt, and those may lie in the padding of the model's embedding."""
    smaller = write_config_only(tmp_path / "draft", vocab_size=260)
    with with_draft(tiny, smaller, {"load_format": "dummy"}) as llm:
        (request,), _ = calls.prepare(llm._engine, [[5, 300, 5]], SamplingParams(temperature=0))
        model, draft = llm._engine.scheduler.proposer.model, Draft(request.first, 4)
        assert draft.add(300, 0.9) and model.behind(request.first) == 3
        rows, guesses = model.step([draft])
        assert rows == 4 and 0 <= guesses[draft].token < 260


def test_the_draft_model_runs_without_the_requests_adapter(tiny, tmp_path):
    from support.adapters import write_adapter

    with with_draft(tiny, lora_path=write_adapter(tiny, tmp_path, 0).path) as llm:
        scheduler, drafted = llm._engine.scheduler, list(map(bits, llm.generate(PROMPTS, PARAMS)))
        scheduler.proposer = None
        assert list(map(bits, llm.generate(PROMPTS, PARAMS))) == drafted and 0 < scheduler.accepted < scheduler.drafted


def test_on_the_torch_backend(tiny):
    with with_draft(tiny, backend="torch", dtype="float32") as llm:
        scheduler = llm._engine.scheduler
        params = SamplingParams(temperature=0, max_tokens=40, ignore_eos=True)
        drafted = llm.generate(PROMPTS[1:2], params)[0].outputs[0].token_ids
        scheduler.proposer = None
        assert llm.generate(PROMPTS[1:2], params)[0].outputs[0].token_ids == drafted and scheduler.accepted > 20


def test_a_useless_draft_model_is_only_probed_and_is_taken_up_once_it_is_right(tiny, monkeypatch):
    params = SamplingParams(max_tokens=400, seed=0, ignore_eos=True)
    with with_draft(tiny) as llm:
        scheduler = llm._engine.scheduler
        proposer, useless = scheduler.proposer, True
        proposer._draft_cost.first = 0.25

        def step(drafts, step=proposer.model.step):
            rows, guesses = step(drafts)
            return rows, {it: guess._replace(token=7) if useless else guess for it, guess in guesses.items()}

        monkeypatch.setattr(proposer.model, "step", step)
        llm.generate("a", params)
        assert 0.25 * proposer.steps + 0.01 * scheduler.drafted < 0.04 * 400
        useless = False
        llm.generate("b", params)
        assert scheduler.accepted > 200


def test_a_long_prompt_is_not_computed_again_for_a_short_reply(tiny):
    with with_draft(tiny) as llm:
        proposer = llm._engine.scheduler.proposer
        proposer._draft_cost.row = 0.02
        llm.generate([random_ids(900)], SamplingParams(max_tokens=10, temperature=0, ignore_eos=True))
        assert proposer.steps == 0
        llm.generate([random_ids(900)], SamplingParams(max_tokens=100, temperature=0, ignore_eos=True))
        assert llm._engine.scheduler.accepted > 60


def test_a_draft_model_that_overflows_does_not_fail_the_request(tiny, tmp_path):
    draft = write_checkpoint(tmp_path, adjust=lambda model: model.model.norm.weight.fill_(3e38))
    with with_draft(tiny, draft) as drafting:
        assert drafting.generate(PROMPTS[1:2], PARAMS[0])[0].outputs[0].finish_reason in ("length", "stop")
        assert drafting._engine.scheduler.proposer.steps == 1


def test_it_is_in_the_plan_of_a_start_of_the_doctor_and_of_several_models(tiny, capsys):
    with with_draft(tiny, settings={"quantization": "int8"}) as llm:
        executor, size = llm._engine.executor, llm._engine.plan.draft.size
        assert size > executor.draft.footprint.weights and executor.draft.workers is executor.workers
        assert "+ draft model " in capsys.readouterr().err
    assert not executor.workers._workers

    setting = {"model": str(tiny)}
    assert main(["doctor", str(tiny), "--device", "cpu", "--speculative-config", json.dumps(setting)]) == 0
    assert "+ draft model " in capsys.readouterr().out
    with pytest.raises(AbreastError, match="leave out the model in speculative_config"):
        with_draft(tiny, max_memory="1MiB")

    plan = SharedPlan([EngineConfig(tiny, device="cpu", speculative_config=it) for it in (setting, None)], lambda _: 0)
    for _ in range(2):  # it is unloaded with its model, and loaded again
        executor = plan.loaded_executor(plan.members[0])
        assert executor.draft.limits == plan.members[0].plan.draft.limits and plan.members[1].plan.draft is None
        executor.close()
        assert not executor.workers._pools


def test_another_vocabulary_is_refused(tiny, tmp_path):
    with pytest.raises(AbreastError, match=r"The draft model .*: Its vocabulary has 200 tokens, and that of .* 260"):
        with_draft(tiny, write_config_only(tmp_path / "small", vocab_size=200), {"load_format": "dummy"})
    swapped = shutil.copytree(tiny, tmp_path / "swapped")
    core = json.loads((swapped / "tokenizer.json").read_text())["model"]
    edit_json(swapped / "tokenizer.json", model=core | {"vocab": core["vocab"] | {"a": 98, "b": 97}})
    with pytest.raises(AbreastError, match="token 97 is 'b', and not 'a'"):
        with_draft(tiny, swapped)


@pytest.mark.parametrize(
    ("setting", "options", "message"),
    [
        ({"method": "eagle3", "model": "x"}, {}, "method='eagle3' in speculative_config has no effect"),
        ({"method": "deepseek_mtp"}, {}, "method='deepseek_mtp'"),
        ({"method": "draft_modle"}, {}, "neither ngram nor draft_model"),
        ({"method": "draft_model"}, {}, "has no model"),
        ({"model": "/none/EAGLE-LLaMA3"}, {}, "no head drafts"),
        ({"model": "x"}, {"tensor_parallel_size": 2}, "no effect with tensor_parallel_size"),
        ({"model": "x"}, {"data_parallel_size": 2}, "no effect with data_parallel_size"),
        ({"model": "x"}, {"device": "cuda"}, "no effect on a GPU"),
    ],
)
def test_drafts_that_cannot_be_had_get_a_notice_as_they_always_did(llm, caplog, setting, options, message):
    config = EngineConfig.from_options({"model": "m", "speculative_config": setting, "device": "cpu", **options})
    assert config.spread_by or draft_executor(config, llm._engine.model, dry_run=True) is None
    assert message in caplog.text and "drafts come from n-grams" in caplog.text


def test_a_bad_option_of_the_draft_model_is_refused(tiny):
    with pytest.raises(AbreastError, match="The draft model x: quantization must be"):
        LLM(tiny, device="cpu", speculative_config={"model": "x", "quantization": "int3"})


def test_vllms_older_spellings():
    def setting(**options):
        return EngineConfig.from_options({"model": "m", **options}).speculative_config

    assert setting(speculative_model="d", num_speculative_tokens=3) == {"model": "d", "num_speculative_tokens": 3}
    assert setting(speculative_model="[ngram]", ngram_prompt_lookup_max=4) == {"prompt_lookup_max": 4}
    assert setting(speculative_model="d", speculative_config=False) is False
