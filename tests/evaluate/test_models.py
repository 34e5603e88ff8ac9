"""OpenCompass's model files and flags."""

import sys

import pytest

from abreast import AbreastError
from abreast.evaluate.model_specs import Overrides, find_model_specs

from support.datasets import write

VLLM = """
from opencompass.models import VLLM
_meta_template = dict(round=[
    dict(role="HUMAN", begin='<|im_start|>user\\n', end='<|im_end|>\\n'),
    dict(role="BOT", begin="<|im_start|>assistant\\n", end='<|im_end|>\\n', generate=True),
], eos_token_id=259)
models = [dict(type=VLLM, abbr='mine', path=PATH, model_kwargs=dict(tensor_parallel_size=2, gpu_memory_utilization=0.7),
    meta_template=_meta_template, max_out_len=5, max_seq_len=1024, batch_size=1, generation_kwargs=dict(temperature=0),
    stop_words=['<|im_end|>'], run_cfg=dict(num_gpus=4, num_procs=1))]
"""


@pytest.fixture
def read(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def specs(text, keys=None, engine=None):
        return find_model_specs([str(write(tmp_path / "m.py", text))], None, Overrides(keys or {}, engine or {}))

    return specs


@pytest.mark.parametrize("kind", ["VLLM", "HuggingFaceCausalLM", "VLLMwithChatTemplate"])
def test_engine_options_reach_the_engine_whatever_the_type(read, kind):
    (spec,) = read(VLLM.replace("PATH", "'a/b'").replace("VLLM", kind), engine={"device": "cuda"})
    assert (spec.config.tensor_parallel_size, spec.config.gpu_memory_utilization) == (2, 0.7)
    assert (spec.name, spec.chat, spec.max_seq_len) == ("mine", "Chat" in kind, 1024)
    assert spec.sampling({}) == {"temperature": 0, "stop": ["<|im_end|>"]} and "opencompass" not in sys.modules


def test_num_gpus_counts_only_gpus_and_flags_win(read):
    text = "models = [dict(path='a/b', run_cfg=dict(num_gpus=4), model_kwargs=dict(seed=1, max_num_seqs=2))]"
    assert read(text, engine={"device": "cuda"})[0].config.tensor_parallel_size == 4
    config = read(text, {"model_kwargs": {"seed": 2, "max_num_seqs": 3}}, {"device": "cpu", "seed": 5})[0].config
    assert (config.tensor_parallel_size, config.seed, config.max_num_seqs) == (1, 5, 3)


def test_loops_imports_of_other_files_and_transformers_spellings(read, tmp_path):
    write(tmp_path / "base.py", "models = [dict(abbr='base', path='a/b')]")
    found = read(
        "import torch\nfrom mmengine.config import read_base\n"
        "with read_base():\n    from .base import models as base\n"
        "    from opencompass.configs.datasets.x import y\n"
        "base_model = base\nmodels = sum([v for k, v in locals().items() if k.endswith('_model')], [])\n"
        "for size, out in [('1b', 2 * 8)]:\n"
        "    models.append(dict(abbr=f'm-{size}', path='a/' + size, max_out_len=out,\n"
        "        pred_postprocessor=dict(type='extract_non_reasoning_content'),\n"
        "        model_kwargs=dict(torch_dtype=torch.float16, device_map='cpu', trust_remote_code=True)))\n"
    )
    assert [spec.name for spec in found] == ["base", "m-1b"]
    assert (found[1].config.dtype, found[1].config.device, found[1].default_max_tokens) == ("float16", "cpu", 16)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("x = 1\nopen('ran', 'w')\nmodels = []", r"m.py, line 2: .*open.* cannot be read.*never run"),
        ("import os\nmodels = [dict(path=os.system('touch ran'))]", r"line 2: .*os.system\('...'\)"),
        ("models = [dict(path='a')]\nfor it in models:\n    it['path'] = other()", "line 3: .*other"),
        ("models = [dict(path='a')]\nfirst = models[0]\nfirst['kwargs']['x'] = other()", "line 3: .*other"),
        ("models = [dict(path='a')]\nchange(models)", "line 2: .*change"),
        ("models = [dict(path='a')]\nif other():\n    models += [dict(path='b')]", "line 2: .*other"),
        ("size = other()\nmodels = [dict(path=f'a/{size}')]", "line 1: .*other"),
        ("size = other()\nmodels = [dict(path='a', max_out_len=size)]", "line 1: .*other"),
        (
            "with read_base():\n from .gone import *\nmodels = [v for k, v in locals().items() if '_model' in k]",
            "gone.py",
        ),
        ("models = [dict(type=Claude, path='a', key='k')]", "line 1: Claude is not defined"),
        ("from opencompass.models import Claude\nmodels = [dict(type=Claude, path='a', key='k')]", "API of its own"),
        ("x = 'ab'\nfor i in [0] + [1,2,3,4,5,6,7,8]:\n for j in 'abcdefgh':\n  x += x", "too large"),
        ("models = [dict(type='InternLM', path='a', model_config='b.py')]", "maker's own code"),
        ("models = [", "line 1: "),
        ("model = []", "defines no models"),
        ("models = [dict(abbr='x')]", "has no path"),
        ("models = [dict(path='a', max_outlen=1)]", "Did you mean 'max_out_len'"),
        ("models = [dict(path='a', model_kwargs=dict(gpu_memory_utilisation=1))]", "'gpu_memory_utilization'"),
        ("models = [dict(path='a', generation_kwargs=dict(top_p=7))]", "top_p must be"),
        ("models = [dict(path='a', generation_kwargs=dict(num_beams=4))]", "num_beams=4 is not supported"),
        ("models = [dict(path='a', peft_kwargs=dict(b=1))]", "as it was saved"),
        ("models = [dict(path='a', meta_template=dict(begin='x'))]", "needs round"),
        ("models = [dict(path='a'), dict(path='a')]", "Two models are called a"),
    ],
)
def test_a_file_that_cannot_work_is_refused_and_never_run(read, tmp_path, text, message):
    with pytest.raises(AbreastError, match=message):
        read(text)
    assert not (tmp_path / "ran").exists()


def test_lines_that_the_models_do_not_depend_on_may_be_anything(read):
    (spec,) = read(
        "import os.path as osp\nfrom mmengine.config import read_base\n"
        "with read_base():\n    from opencompass.configs.datasets.x import x_datasets\n    from .gone import groups\n"
        "datasets = sum((v for k, v in locals().items() if k.endswith('_datasets')), [])\n"
        "def helper(text):\n    return text\n"
        "one_model = [dict(path='a/b', max_out_len=64 // 2 if any(it == 'b' for it in 'a/b') else 1,\n"
        "    concurrency=8,\n"
        "    engine_config=dict(cache_max_entry_count=0.5, tp=1), gen_config=dict(top_k=1, enable_thinking=False),\n"
        "    model_kwargs=dict(max_memory={i: '75GB' for i in range(8)}))]\n"
        "models = sum((v for k, v in locals().items() if k.endswith('_model')), [])\n"
        "for each in datasets:\n    each['eval_cfg']['judge'] = models[0]\n"
        "infer = dict(runner=helper(models), work_dir=osp.abspath('x'))\n"
    )
    assert (spec.name, spec.default_max_tokens, spec.template_options) == ("a/b", 32, {"enable_thinking": False})


def test_a_meta_template_may_begin_with_a_system_prompt(evaluate, tiny, sums, tmp_path):
    text = (
        "meta = dict(begin=dict(role='SYSTEM', prompt='Think.'), round=[dict(role='HUMAN'), dict(role='BOT')])\n"
        f"models = [dict(type='VLLMwithChatTemplate', path='{tiny}', meta_template=meta,\n"
        "    engine_config=dict(rope_scaling_factor=1.0)),\n"
        "    dict(type='OpenAI', path='m', openai_api_base='http://127.0.0.1:1/v1', meta_template=meta, seed=4)]\n"
    )
    command = "--models", write(tmp_path / "m.py", text), "--datasets", sums, "--limit", 1, "--dry-run"
    assert evaluate(*command).out.count("Think.") == 2
    assert "Think." not in evaluate(*command, "--system", "Be brief.").out


def test_a_bare_name_is_looked_up_in_turn(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write(tmp_path / "site/opencompass/__init__.py", "raise SystemExit")
    monkeypatch.syspath_prepend(tmp_path / "site")
    places = ["site/opencompass/configs", "configs", "own"]
    with pytest.raises(AbreastError) as refused:
        find_model_specs(["vllm_x"], tmp_path / "own", Overrides({}, {}))
    assert all(str(tmp_path / place) in str(refused.value) for place in places)
    for place in places:
        write(tmp_path / place / "models/qwen/vllm_x.py", f"models = [dict(abbr='{place}', path='a/b')]")
        assert find_model_specs(["vllm_x"], tmp_path / "own", Overrides({}, {}))[0].name == place


def test_the_file_runs_on_its_ranks(evaluate, tiny, data, tmp_path):
    write(tmp_path / "configs/models/vllm_mine.py", VLLM.replace("PATH", repr(str(tiny))))
    done = evaluate("--models", "vllm_mine", "--datasets", "ceval_ppl", "ceval_gen", "--data-dir", data, "--limit", 1)
    assert (done.status, done.loads) == (0, 1) and "2 ranks" in done.err
    assert [(row["model"], row["dataset"]) for row in done.scores[:2]] == [("mine", "ceval_ppl"), ("mine", "ceval_gen")]


def test_flags_load_the_model_once_and_sampling_is_seeded_per_item(evaluate, tiny, data):
    def replies(*more):
        done = evaluate(
            *(
                "--hf-path",
                tiny,
                "--hf-type",
                "base",
                "--tokenizer-path",
                tiny,
                "--accelerator",
                "vllm",
                "--data-dir",
                data,
            ),
            *("--model-kwargs", "device_map=auto", "gpu_memory_utilization=0.7", "--max-num-workers", 8),
            *("--generation-kwargs", "do_sample=True", "top_k=50", "--max-out-len", 8, "--max-seq-len", 300),
            *("--stop-words", "<eot>", "END", "--datasets", "ceval_gen", *more),
        )
        assert (done.status, done.loads) == (0, 1), done.err
        return {(record["subject"], record["index"]): record["reply"] for record in done.records}

    whole = replies("--batch-size", 1)
    assert len(set(whole.values())) == 8
    assert replies("--limit", 2, "--max-num-seqs", 1).items() < whole.items()
    assert replies("--seed", 1) != whole
