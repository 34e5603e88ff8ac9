"""Any mix of stages and ranks gives the bits of one process, and each stage holds only its own layers."""

import json
import signal

import numpy as np
import pytest

from abreast import LLM, AbreastError, SamplingParams
from abreast.checkpoint.model_config import ModelConfig
from abreast.models import build_program
from abreast.options.config import EngineConfig
from abreast.program.pipeline import balanced_counts, pipeline_stage
from abreast.runner.model import open_model
from abreast.runner.ranks import workers as waiting
from abreast.runner.ranks.shares import share_of

from support.adapters import write_adapter
from support.cases import CASES
from support.checkpoints import SHAPE, oracle_logprobs, own_logprobs, random_ids, write_checkpoint
from support.engines import assert_idle, bits
from support.gguf_files import Type, quantize, random_model, write
from support.gpus import on_gpu
from support.in_threads import logits_on_threads
from support.processes import abreast
from support.ranks import PARAMS, PROMPTS, sabotage, workers


@pytest.fixture(scope="module")
def deep(tmp_path_factory):
    """Its embedding is tied, and only its last layers have a window."""
    window = {"use_sliding_window": True, "sliding_window": 50, "max_window_layers": 2}
    folder = tmp_path_factory.mktemp("deep")
    return write_checkpoint(folder, "qwen3", num_hidden_layers=4, head_dim=16, tie_word_embeddings=True, **window)


def results(llm, **more):
    made = [bits(output) for output in llm.generate(PROMPTS, PARAMS, **more)]
    assert_idle(llm)
    return made


def alone(folder, **options):
    with LLM(folder, device="cpu", **options) as llm:
        return results(llm)


@pytest.fixture(scope="module")
def expected(deep):
    return alone(deep)


def restarts(capsys):
    return [line for line in capsys.readouterr().err.splitlines() if "Restarting" in line]


def test_uneven_stages_keep_the_bits_with_steps_in_flight_and_after_a_kill(deep, expected, monkeypatch, capsys):
    with LLM(deep, device="cpu", pipeline_layers="1,2,1", max_num_batched_tokens=64) as llm:
        assert "in stages of 1, 2 and 1 layers" in capsys.readouterr().err
        first, second, third = (site.pages for site in llm._engine.executor.sites)
        assert first[0] == second[0] == second[1] == third[1] > first[1] == third[0] == 0
        send, open_steps = waiting.Workers.send, []

        def watched(self, *arguments):
            call = send(self, *arguments)
            open_steps.append(len(self._open))
            if len(open_steps) == 9:
                workers()[1].kill()
            return call

        monkeypatch.setattr(waiting.Workers, "send", watched)
        assert results(llm) == expected and max(open_steps) == 3
    (line,) = restarts(capsys)
    assert line.startswith("abreast: Rank 1 on") and "SIGKILL" in line and not workers()


def test_stages_of_several_ranks_keep_the_bits(deep, expected):
    assert alone(deep, pipeline_parallel_size=2, tensor_parallel_size=2) == expected


@pytest.mark.slow
@pytest.mark.parametrize(("name", "counts", "size"), [("gemma4", [3, 1], 2), ("qwen3_5", [1, 1, 1], 1)])
def test_shared_caches_and_recurrent_state_keep_their_bits_quantized(tmp_path, name, counts, size):
    folder = CASES[name].write_published(tmp_path)
    layout = {"pipeline_layers": counts, "tensor_parallel_size": size, "max_num_batched_tokens": 37}
    assert alone(folder, quantization="int8", **layout) == alone(folder, quantization="int8")


@pytest.mark.slow
def test_an_adapter_may_leave_a_stage_alone_and_weights_may_stream(deep, tmp_path, keep):
    adapter = write_adapter(deep, tmp_path / "late", layers_to_transform=[2, 3], target_modules=["k_proj", "o_proj"])
    wanted = alone(deep, lora_path=adapter.path)
    keep(0.0)
    assert alone(deep, lora_path=adapter.path, pipeline_layers=[2, 2]) == wanted


@pytest.mark.slow
def test_a_tied_gguf_file_keeps_its_bits(tmp_path):
    metadata, tensors = random_model("gemma3_text", tmp_path)
    path = write(tmp_path / "model.gguf", metadata, quantize(tensors, Type.Q8_0, Type.Q4_0)[0])
    one, two = (EngineConfig(str(path), backend="cpu", num_threads=1, pipeline_parallel_size=n) for n in (1, 2))
    model, ids = open_model(one), random_ids(20)
    assert model.program.names.ties
    assert np.array_equal(logits_on_threads(two, model, ids), logits_on_threads(one, model, ids))


@pytest.mark.slow
def test_the_torch_backend_over_gloo_equals_transformers(deep):
    ids, layout = random_ids(70), {"pipeline_parallel_size": 2, "tensor_parallel_size": 2}
    with LLM(deep, backend="torch", device="cpu", max_num_batched_tokens=32, **layout) as llm:
        assert np.abs(own_logprobs(llm, ids) - oracle_logprobs(deep, ids)[:-1, :260]).max() < 3e-4


@pytest.mark.slow
def test_each_stage_replays_graphs_of_triton_kernels(tiny, llm, gpu):
    if gpu != "cpu" and pytest.importorskip("torch").cuda.device_count() < 2:
        pytest.skip("it takes two GPUs")
    params, prompts = SamplingParams(max_tokens=3, temperature=0, logprobs=0, ignore_eos=True), [[5, 6], [7], [8]]
    with on_gpu(tiny, gpu, pipeline_parallel_size=2, max_model_len=16, max_num_seqs=4) as staged:
        own, wanted = ([it.outputs[0] for it in each.generate(prompts, params)] for each in (staged, llm))
    assert [it.token_ids for it in own] == [it.token_ids for it in wanted]
    assert [it.cumulative_logprob for it in own] == pytest.approx([it.cumulative_logprob for it in wanted], abs=0.02)


@pytest.mark.slow
@pytest.mark.parametrize(("rank", "size"), [(1, 1), (3, 2)])
def test_the_stage_that_hangs_is_named_and_not_those_that_wait(
    deep, expected, monkeypatch, tmp_path, capsys, rank, size
):
    sabotage(monkeypatch, rank, "hangs_in_a_step", once=tmp_path / "done")
    layout = {"tensor_parallel_size": size, "pipeline_parallel_size": 4 - size}
    assert alone(deep, distributed_timeout_seconds=2, **layout) == expected
    (line,) = restarts(capsys)
    assert line.startswith(f"abreast: Rank {rank} on") and "no progress" in line and " and rank" not in line


@pytest.mark.slow
def test_a_frozen_stage_and_an_exception_harm_no_later_call(deep, expected, monkeypatch, tmp_path, capsys):
    sabotage(monkeypatch, 0, "raises_in_a_step", once=tmp_path / "done")
    with LLM(deep, device="cpu", pipeline_parallel_size=2, distributed_timeout_seconds=4) as llm:
        with pytest.raises(KeyError, match="layer"):
            results(llm)
        assert results(llm) == expected
        workers()[0].send_signal(signal.SIGSTOP)
        assert results(llm) == expected
    (line,) = restarts(capsys)
    assert line.startswith("abreast: Rank 0 on") and "no sign of life" in line


def program_of(model_type, **settings):
    return build_program(ModelConfig({"model_type": model_type, "vocab_size": 320, **SHAPE, **settings}, "a test"))


def test_the_stage_with_the_head_takes_fewer_layers():
    assert balanced_counts(program_of("llama", num_hidden_layers=12, vocab_size=32), 3) == [4, 4, 4]
    assert balanced_counts(program_of("llama", num_hidden_layers=12, vocab_size=2208), 3) == [5, 5, 2]
    assert balanced_counts(program_of("llama", num_hidden_layers=5, vocab_size=10**6), 3) == [2, 2, 1]


def test_a_message_holds_only_what_later_stages_read():
    kinds = ["sliding_attention", "full_attention"] * 3
    sizes = {"num_hidden_layers": 6, "hidden_size_per_layer_input": 8, "head_dim": 16, "global_head_dim": 16}
    program = program_of("gemma4_text", layer_types=kinds, num_kv_shared_layers=2, **sizes)
    stages = [pipeline_stage(program, [2, 2, 1, 1], index) for index in range(4)]
    # The residual, each later layer's embedding, and the input of each layer whose cache a later stage reads.
    assert [it.message_widths[1] for it in stages] == [96 + 4 * 8, 3 * 96 + 2 * 8, 2 * 96 + 8, 0]
    assert [[cache.layer for cache in it.caches] for it in stages] == [[0, 1], [2, 3], [2], [3]]
    assert [len(it.lookups) for it in stages] == [1, 0, 0, 0]


def test_the_ranks_of_a_stage_each_send_their_own_columns(deep):
    config = EngineConfig(str(deep), backend="cpu", tensor_parallel_size=3, pipeline_parallel_size=2)
    model = open_model(config)
    widths = [share_of(config, rank, model.program, model.source, None).message_widths for rank in range(6)]
    assert widths == [(0, 32)] * 3 + [(32, 0)] * 3


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"pipeline_parallel_size": 5}, "each stage needs a layer.*from 1 to 4"),
        ({"pipeline_layers": [2, 3]}, "adds up to 5, and the model has 4 layers"),
        ({"pipeline_layers": [2, 2], "pipeline_parallel_size": 3}, "one count for each stage"),
        ({"pipeline_layers": "4,0"}, "a count of layers for each stage"),
    ],
)
def test_stages_that_cannot_work_are_refused(deep, options, message):
    with pytest.raises(AbreastError, match=message):
        LLM(deep, **options)


def test_doctor_plans_each_stage_by_its_own_layers(deep):
    report = json.loads(abreast("doctor", deep, "--assume", "4x24GiB", "--pipeline-layers", "3,1", "--json").stdout)
    details = [it["detail"] for it in report["findings"] if it["check"] == "plan"]
    assert report["starts"] and "4 assumed GPUs of 24.00 GiB, in stages of 3 and 1 layers" in details[0]
    shares = [it.partition(": ")[2] for it in details if it.startswith("Rank")]
    assert shares[0] == shares[1] != shares[2] and len(shares) == 4
