"""Settings that the table of families does not reach: those that a config leaves out, and rare values."""

import json

import numpy as np
import pytest
import transformers

from abreast.checkpoint.model_config import ModelConfig
from abreast.models import build_program

from support.cases import CASES
from support.cases.dense import FULL, SLIDING
from support.checkpoints import IDS, TOKENS, logprobs, oracle_logprobs

TYPES = """
    cohere cohere2 deepseek_v2 deepseek_v3 gemma4_text gemma4_unified_text glm glm4 glm4_moe glm4_moe_lite gpt_oss
    granite granitemoehybrid lfm2 minicpm3 minimax_m2 ministral3 olmo2 olmo3 phi3 qwen2_moe qwen3_5_moe_text
    qwen3_5_text qwen3_next rwkv smollm3
""".split()  # noqa: SIM905
GIVEN = {"num_hidden_layers": 6, "hidden_size": 4096, "num_attention_heads": 32, "intermediate_size": 64}
GIVEN |= {"vocab_size": 300}


@pytest.mark.parametrize("model_type", TYPES)
def test_a_missing_key_has_the_default_of_transformers(model_type):
    known = transformers.AutoConfig.for_model(model_type).to_dict()
    given = GIVEN | {key: 16 for key in ("n_routed_experts", "num_experts", "num_local_experts") if known.get(key)}
    given |= {"num_experts_per_tok": 2} if model_type == "deepseek_v2" else {}  # which has no default
    given |= {"num_key_value_heads": 32} if "kv_lora_rank" in known else {}  # which must equal the query heads
    whole = json.loads(transformers.AutoConfig.for_model(model_type, **given).to_json_string())
    sparse = given | {"model_type": model_type}
    ours, theirs = (build_program(ModelConfig.flattened(it, "config.json", None)) for it in (sparse, whole))
    assert (ours.body, ours.context, ours.names) == (theirs.body, theirs.context, theirs.names)


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("smollm3", {"use_sliding_window": False, "layer_types": [SLIDING, FULL]}),
        ("deepseek_v3", {"n_routed_experts": 8, "num_experts_per_tok": 8, "n_group": 2, "topk_group": 1}),
    ],
    ids=["layer_types alone gives a window", "every token takes every expert, in spite of groups"],
)
def test_rare_settings_match_transformers(tmp_path, name, settings):
    folder = CASES[name]._replace(settings=CASES[name].settings | settings).write(tmp_path)
    expected = oracle_logprobs(folder, IDS)[:-1, :TOKENS]
    assert np.abs(logprobs(folder, backend="torch") - expected).max() < 3e-4
