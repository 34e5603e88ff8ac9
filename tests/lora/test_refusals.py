"""What cannot work is refused by name, before anything runs."""

import json
import re
import shutil
from pathlib import Path

import pytest
import torch

from abreast import LLM, AbreastError, LoRARequest
from abreast.checkpoint.find import find_checkpoint
from abreast.options.config import EngineConfig

from support.adapters import write_adapter
from support.checkpoints import edit_json, edit_tensors, write_config_only
from support.engines import assert_idle

Q = "base_model.model.model.layers.0.self_attn.q_proj"


def refusal(llm, adapter):
    with pytest.raises(AbreastError) as caught:
        llm.generate("a", lora_request=adapter)
    assert_idle(llm)
    return str(caught.value)


@pytest.mark.parametrize(
    ("settings", "said"),
    [
        ({"use_dora": True}, "use_dora (DoRA)"),
        ({"modules_to_save": ["norm"]}, "modules_to_save"),
        ({"lora_bias": True}, "lora_bias"),
        ({"target_modules": ["embed_tokens", "q_proj"]}, "adapts model.embed_tokens, which is not supported"),
        ({"init_lora_weights": "pissa", "target_modules": ["q_proj"]}, "init_lora_weights='pissa'"),
        ({"r": 21}, "has rank 21, above max_lora_rank=20"),
    ],
)
def test_what_peft_can_write(tiny, lora_llm, tmp_path, settings, said):
    assert said in refusal(lora_llm, write_adapter(tiny, tmp_path, **settings))


@pytest.mark.parametrize(
    ("changes", "said"),
    [
        ({"peft_type": "IA3"}, "peft_type 'IA3'"),
        ({"task_type": "SEQ_CLS"}, "SEQ_CLS"),
        ({"target_parameters": ["experts.down_proj"]}, "target_parameters"),
        ({"r": 4}, "[[8, 160], [96, 8]] for model.layers.0.mlp.down_proj in place of [[4, 160], [96, 4]]"),
        ({"r": 0}, "r must be a whole number"),
        ({"lora_alpha": "16"}, "lora_alpha must be a number"),
        ({"lora_alpha": float("nan")}, "lora_alpha must be a number"),
        ({"rank_pattern": {"(": 2}}, "not a regular expression"),
        ({"alpha_pattern": ["q_proj"]}, "alpha_pattern must be a dict"),
    ],
)
def test_a_config_that_does_not_fit(lora_llm, copied, changes, said):
    edit_json(Path(copied.path, "adapter_config.json"), **changes)
    assert said in refusal(lora_llm, copied)


@pytest.mark.parametrize(
    ("change", "said"),
    [
        (lambda it: it.clear(), "holds no LoRA weights"),
        (lambda it: it.pop(f"{Q}.lora_B.weight"), "only one of A and B for model.layers.0.self_attn.q_proj"),
        (lambda it: it[f"{Q}.lora_A.weight"].fill_(torch.inf), "NaN or infinity"),
        (lambda it: it.update({f"{Q}.lora_A.weight": torch.zeros(8, 96, dtype=torch.int8)}), "as i8"),
        (lambda it: it.update({f"{Q}.lora_A.weight": torch.zeros(8, 97)}), "trained on this model"),
        (lambda it: it.update({f"{Q}.base_layer.bias": torch.zeros(96)}), "trained biases"),
        (lambda it: it.update({f"{Q}.lora_A.weight".replace(".0.", ".7."): torch.zeros(8, 96)}), "does not have"),
        (lambda it: it.update({"base_model.model.lm_head.weight": torch.zeros(321, 96)}), "added tokens"),
        (lambda it: it.update({"base_model.model.lm_head.weight": torch.zeros(320, 96)}), "replacing a whole layer"),
    ],
)
def test_tensors_that_do_not_fit(lora_llm, copied, change, said):
    edit_tensors(Path(copied.path), change)
    assert said in refusal(lora_llm, copied)


def test_a_path_near_an_adapter_leads_to_it(lora_llm, copied, tmp_path):
    (run := tmp_path / "run").mkdir()
    for step in (500, 1000):
        last = shutil.copytree(copied.path, run / f"checkpoint-{step}")
    assert f"Did you mean {last}?" in refusal(lora_llm, LoRARequest("a", 1, run))
    for path, said in [(run, f"Did you mean {last}"), (last / "adapter_model.safetensors", f"its folder, {last}")]:
        with pytest.raises(AbreastError, match=said):
            LLM(path)
    (converted := last / "adapter-F16.gguf").write_bytes(b"GGUF")
    assert "is in GGUF, which is not read" in refusal(lora_llm, LoRARequest("a", 1, converted))
    (last / "adapter_model.safetensors").rename(last / "adapter_model.bin")
    assert find_checkpoint(str(last), None, EngineConfig(str(last)), "config.json").path == last


def test_files_that_are_cut_missing_or_misplaced(lora_llm, copied):
    config, weights = (Path(copied.path, name) for name in ("adapter_config.json", "adapter_model.safetensors"))
    assert "is a file" in refusal(lora_llm, LoRARequest("a", 1, weights))
    assert f"Did you mean {copied.path}?" in refusal(lora_llm, LoRARequest("a", 1, config.parent.parent))
    weights.write_bytes(weights.read_bytes()[:-9])
    assert "cut short" in refusal(lora_llm, copied)
    weights.unlink()
    assert "holds no adapter_model.safetensors" in refusal(lora_llm, copied)
    config.write_text("{")
    assert "not valid JSON" in refusal(lora_llm, copied)


def test_requests_that_do_not_fit(llm, lora_llm, adapters):
    assert "enable_lora=True" in refusal(llm, adapters[0])
    assert "must be a LoRARequest" in refusal(lora_llm, adapters[0].path)
    assert "1 prompts but 2 lora_request" in refusal(lora_llm, adapters[:2])
    with pytest.raises(AbreastError, match="lora_path must be"):
        LoRARequest("a", 1)


def test_a_base_that_is_missing_or_wrong(copied, tmp_path):
    other = write_config_only(tmp_path / "other", intermediate_size=128)
    for base, said in (tmp_path / "gone", "give that as the model"), (None, "names no base"), (other, "in place of"):
        edit_json(Path(copied.path, "adapter_config.json"), base_model_name_or_path=base and str(base))
        with pytest.raises(AbreastError, match=said):
            LLM(copied.path, device="cpu", load_format="dummy")


def test_another_base_and_an_unknown_setting_get_notices(lora_llm, copied, capsys):
    edit_json(Path(copied.path, "adapter_config.json"), base_model_name_or_path="some/other-7b", novel=True)
    lora_llm.generate("a", lora_request=copied)
    assert re.search("novel.*\n.*names some/other-7b as its base", capsys.readouterr().err)


def test_the_forms_of_lora_modules():
    as_json = json.dumps({"name": "b", "path": "c", "base_model_name": "d"})
    config = EngineConfig("m", lora_modules=["a=x=y", as_json])
    assert config.enable_lora and config.lora_modules == (("a", "x=y", None), ("b", "c", "d"))
    assert EngineConfig("m", lora_modules={"a": Path("b")}).lora_modules == (("a", "b", None),)
    for wrong in ["a"], ["=b"], ['{"name": "a"}'], ["{"], ["a=b", "a=c"]:
        with pytest.raises(AbreastError, match="lora_modules"):
            EngineConfig("m", lora_modules=wrong)
    with pytest.raises(AbreastError, match="max_cpu_loras"):
        EngineConfig("m", max_loras=3, max_cpu_loras=2)


def test_adapters_are_in_the_memory_plan(tiny, capsys):
    with LLM(tiny, device="cpu", enable_lora=True, max_loras=3, max_cpu_loras=5, max_lora_rank=64) as llm:
        plan, layers = llm._engine.plan, 2 * (2 * 192 + 2 * 128 + 3 * 256) + 416
        assert 3 * 2 * 64 * layers < plan.adapters[0] < 3 * 4 * 64 * layers
        assert 6 * 4 * 64 * layers <= plan.cached_adapters < 7 * 4 * 64 * layers
    assert " + adapters " in capsys.readouterr().err
    with pytest.raises(AbreastError, match=r"adapters [\d.]+ GiB.*lower max_loras"):
        LLM(tiny, device="cpu", enable_lora=True, max_loras=1000, max_lora_rank=1000, max_memory="4GiB")
