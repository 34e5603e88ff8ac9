import shutil
from pathlib import Path

import pytest
import torch

from abreast import LLM, LoRARequest

STYLES = {
    "plain": {},
    "patterns": {
        "rank_pattern": {"q_proj": 3, r"^model\.layers\.1\.mlp\.(up|down)_proj": 20},
        "alpha_pattern": {"layers.0.self_attn.v_proj": 40, "proj": 1000},
        "use_rslora": True,
        "lora_alpha": 3,
    },
    "few": {"target_modules": ["k_proj", "v_proj"], "layers_to_transform": [1], "r": 1, "dtype": torch.bfloat16},
    "head": {"target_modules": ["o_proj", "lm_head"], "r": 16, "dtype": torch.float16},
}


@pytest.fixture(scope="session")
def adapters(tiny, tmp_path_factory):
    from support.adapters import write_adapter  # PEFT imports Triton, whose interpreter must be set up first

    root = tmp_path_factory.mktemp("adapters")
    return [write_adapter(tiny, root / name, seed, **style) for seed, (name, style) in enumerate(STYLES.items())]


@pytest.fixture(scope="session")
def lora_llm(tiny):
    with LLM(tiny, device="cpu", enable_lora=True, max_lora_rank=20) as loaded:
        yield loaded


@pytest.fixture
def copied(adapters, tmp_path):
    """A copy of the first adapter, to change."""
    return LoRARequest("copy", 9, Path(shutil.copytree(adapters[0].path, tmp_path / "adapter")))
