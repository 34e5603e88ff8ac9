"""Layers that are split by their inputs add up to what one rank computes."""

from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
import torch

from abreast.checkpoint import peft_weights
from abreast.checkpoint.peft_config import PeftConfig
from abreast.options.config import EngineConfig
from abreast.program.builder import Builder
from abreast.program.ops import AllReduce, Gather
from abreast.program.partial_sums import is_linear
from abreast.runner.model import open_model
from abreast.runner.ranks.shares import share_of

from support.adapters import write_adapter
from support.checkpoints import random_ids, write_checkpoint, write_config_only
from support.gguf_files import Type, quantize, random_model, write
from support.in_threads import logits_on_threads
from support.quantizers import quantized_twins

IDS = random_ids(20)


@pytest.fixture(scope="module")
def biased(tmp_path_factory):
    sizes = {"head_dim": 64, "intermediate_size": 448, "attention_bias": True, "mlp_bias": True}
    return write_checkpoint(tmp_path_factory.mktemp("biased"), dtype=torch.float32, **sizes)


def opened(path, **options):
    config = EngineConfig(str(path), backend="torch", **options)
    return config, open_model(config)


def exchanges(config, model):
    """In the layers, and so without the gather of the embedding: the all-reduces and the gathers."""
    counts = Counter(map(type, share_of(config, 1, model.program, model.source, None).body))
    return counts[AllReduce], counts[Gather] - 1


def check(config, model, adapter=None):
    one = logits_on_threads(replace(config, tensor_parallel_size=1), model, IDS, adapter)
    assert np.abs(logits_on_threads(config, model, IDS, adapter) - one).max() < 2e-5 * np.abs(one).max()
    return one


@pytest.mark.parametrize("size", [2, 5])
def test_a_layer_takes_two_all_reduces_and_adds_its_bias_once(biased, size):
    config, model = opened(biased, tensor_parallel_size=size)
    assert exchanges(config, model) == (4, 0)
    check(config, model)


@pytest.mark.parametrize("options", [{"deterministic": True}, {"backend": "cpu"}, {"tp_compress": "int8"}])
def test_no_sum_crosses_ranks_where_the_bits_are_promised_or_gathers_are_compressed(biased, options):
    config, model = opened(biased, tensor_parallel_size=2)
    assert exchanges(replace(config, **options), model) == (0, 8)


@pytest.mark.parametrize(("form", "counts"), [("int4", (4, 0)), ("awq", (4, 0)), ("gptq", (0, 8))])
def test_quantized_layers_are_cut_between_groups_unless_those_are_shuffled(biased, tmp_path, form, counts):
    options = {"quantization": form} if form == "int4" else {}
    config, model = opened(biased if options else quantized_twins(biased, tmp_path, form)[0], **options)
    config = replace(config, tensor_parallel_size=4)
    assert exchanges(config, model) == counts
    check(config, model)


def test_a_layer_whose_heads_would_cut_a_group_gathers(tiny):
    config, model = opened(tiny, quantization="int8", tensor_parallel_size=2)
    assert exchanges(config, model) == (2, 4)  # 3 heads of 16 are no group of 64; the MLP's 160 are cut at 64 or 128
    check(config, model)


@pytest.mark.parametrize("name", ["llama", "gpt_oss"])
def test_the_blocks_of_a_gguf_file_stay_quantized(tmp_path, name):
    metadata, tensors = random_model(name, tmp_path)
    path = write(tmp_path / "model.gguf", metadata, quantize(tensors, Type.Q8_0, Type.Q4_1, Type.Q5_0)[0])
    config, model = opened(path, tensor_parallel_size=2)
    program = share_of(config, 1, model.program, model.source, None)
    cut = [weight for weight in program.weights() if weight.inputs.start]
    dtypes = [model.source.dtype(it) for it in cut]
    assert dtypes == [model.source.dtype(it.stored) for it in cut] and set(dtypes) - {"f32"}
    check(config, model)


def test_an_adapter_is_split_with_its_layer(biased, tmp_path):
    folder = write_adapter(biased, tmp_path / "adapter", target_modules=["o_proj", "down_proj"]).path
    config, model = opened(biased, tensor_parallel_size=3, lora_path=folder)
    factors = dict(peft_weights.match(PeftConfig(tmp_path / "adapter"), model.adapters.base).read())
    assert np.abs(check(config, model, factors) - logits_on_threads(config, model, IDS)).max() > 0.1


def test_experts_and_a_shared_one_are_added_before_one_all_reduce(tmp_path):
    sizes = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
    folder = write_config_only(tmp_path, model_type="qwen2_moe", shared_expert_intermediate_size=64, **sizes)
    config, model = opened(folder, load_format="dummy", tensor_parallel_size=3)
    program = share_of(config, 1, model.program, model.source, None)
    assert exchanges(config, model) == (4, 0) and all(op.depth == 1 for op in program.body if isinstance(op, AllReduce))
    check(config, model)


@pytest.mark.parametrize(
    ("formula", "linear"),
    [
        *((it, True) for it in ("a + b", "a + sigmoid(x) * b", "-(a - b) / (x + 1)")),
        *((it, False) for it in ("a + b + x", "a * b", "a + b + 1", "a + relu(b)", "a + x / b", "a * b / a")),
    ],
)
def test_only_a_linear_formula_may_run_before_the_all_reduce(formula, linear):
    builder = Builder()
    a, b, x = (builder.embed(name, 9, 8) for name in "abx")
    builder.select(builder.elementwise(formula, a=a, b=b, x=x))
    assert is_linear(builder.program(16).body[-1], [a, b]) == linear
