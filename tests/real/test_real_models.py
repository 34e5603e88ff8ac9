"""SmolLM2 and GPT-2 against transformers."""

import numpy as np
import pytest
import transformers

from abreast import LLM, SamplingParams

from support.checkpoints import oracle_logprobs, own_logprobs
from support.engines import bits
from support.hosts import ray_environment
from support.processes import abreast, python
from support.replicas import killed

pytestmark = pytest.mark.hub
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXT = """The ferry left the harbour at 6:45, a quarter of an hour late, with 312 passengers and two lorries of fish.
By noon the wind had turned to the north-west, and the captain, who had made the crossing since 1987, decided to wait
behind the island. Nobody minded much. The cook opened the galley early, a school class sang, and an old man explained
to anyone who would listen how the lighthouse had been built, stone by stone, over eleven summers.

def mean(values):
    return sum(values) / len(values)  # fails on an empty list

渡轮晚了十五分钟才离港。中午风向变了，船长决定在岛后面等一等。🙂 Ça ne dérangeait personne."""


@pytest.fixture(scope="module", params=[SMOLLM2, pytest.param("openai-community/gpt2", marks=pytest.mark.slow)])
def real(request):
    with LLM(request.param, device="cpu") as llm:
        yield llm, llm._engine.model.folder


def test_mean_kl_from_transformers(real):
    llm, folder = real
    ids = llm.get_tokenizer().encode(TEXT)
    expected = oracle_logprobs(folder, ids)[:-1]
    assert abs((np.exp(expected) * (expected - own_logprobs(llm, ids))).sum(1).mean()) < 1e-5


@pytest.mark.slow
@pytest.mark.parametrize(("quantization", "most"), [("int8", 0.003), ("int4", 0.3)])
def test_mean_kl_when_quantized_at_load(quantization, most):
    """This text loses more than WikiText-2, on which benchmarks/quantization.py measures."""
    with LLM(SMOLLM2, device="cpu", quantization=quantization) as llm:
        ids = llm.get_tokenizer().encode(TEXT)
        expected = oracle_logprobs(llm._engine.model.folder, ids)[:-1]
        assert most / 30 < (np.exp(expected) * (expected - own_logprobs(llm, ids))).sum(1).mean() < most


def test_token_ids_and_text_equal_those_of_transformers(real):
    llm, folder = real
    ours, theirs = llm.get_tokenizer(), transformers.AutoTokenizer.from_pretrained(folder)
    # AutoTokenizer 5 drops the rule on digits from SmolLM2's tokenizer.json, which shows after a run of spaces.
    digits = "a  12345 ½ 3.14\n\n7"
    assert ours.encode(digits) == transformers.PreTrainedTokenizerFast.from_pretrained(folder)(digits).input_ids
    for text in (TEXT, " leading", "<|endoftext|>hi<|im_end|>\n", "tab\t\r\n  "):
        ids = theirs(text).input_ids
        assert ours.encode(text) == ids
        assert ours.decode(ids) == theirs.decode(ids) == b"".join(ours.pieces[token] for token in ids).decode()
    assert (len(ours), ours.eos_token_id, ours.bos_token_id) == (len(theirs), theirs.eos_token_id, theirs.bos_token_id)
    if theirs.chat_template:
        turns = [{"role": role, "content": TEXT} for role in ("system", "user", "assistant", "user")]
        for messages in (turns, turns[1:2]):
            expected = theirs.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)
            assert llm.chat(messages, SamplingParams(max_tokens=1))[0].prompt_token_ids == expected


def test_chat_answers_and_remembers():
    lines = b"What is the capital of France?\nWhich river flows through that city?\n"
    done = abreast("chat", "--temperature", 0, "--max-tokens", 24, stdin=lines)
    assert "Paris" in done.stdout and "Seine" in done.stdout


@pytest.mark.slow
def test_the_vllm_benchmark_command_works_as_typed():
    flags = "--num-prompts 1 --input-len 32 --output-len 128 --trust-remote-code --enforce-eager --dtype float16"
    done = abreast("bench", "throughput", "--model", SMOLLM2, *flags.split())
    assert done.returncode == 0 and "Total num output tokens:  128" in done.stdout


ON_RANKS = """
    import sys
    from abreast import LLM, SamplingParams

    if sys.argv[3] == "ray":
        from abreast.runner.ranks.ray_session import ray_session

        session = ray_session(60)  # one Ray for all the sizes
        session.__enter__()
    styles = {"temperature": 0, "prompt_logprobs": 2}, {"seed": 1, "n": 2}
    params = [SamplingParams(max_tokens=8, logprobs=3, **style) for style in styles]

    def results(**options):
        with LLM(sys.argv[1], device="cpu", **options) as llm:
            return [(each.prompt_logprobs, each.outputs) for each in llm.generate([sys.argv[2], "Hello"], params)]

    alone = results()
    print([results(tensor_parallel_size=n, distributed_executor_backend=sys.argv[3]) == alone for n in (1, 2, 3, 4)])
"""


@pytest.mark.slow
@pytest.mark.parametrize("through", ["mp", "ray"])
def test_smollm2_has_the_same_bits_on_one_to_four_ranks(through):
    with ray_environment() as env:
        assert python(ON_RANKS, SMOLLM2, TEXT, through, env=env).stdout == f"{[True] * 4}\n"


@pytest.mark.slow
def test_smollm2_has_the_same_bits_on_a_mix_of_replicas_stages_and_ranks_after_a_kill():
    styles = {"temperature": 0, "prompt_logprobs": 2}, {"seed": 1, "n": 2}
    calls = [TEXT, "Hello"], [SamplingParams(max_tokens=8, logprobs=3, ignore_eos=True, **style) for style in styles]
    with LLM(SMOLLM2, device="cpu", max_model_len=512) as llm:
        alone = [bits(output) for output in llm.generate(*calls)]
    mix = {"data_parallel_size": 2, "pipeline_layers": [11, 19], "tensor_parallel_size": 2}
    with LLM(SMOLLM2, device="cpu", max_model_len=512, **mix) as llm:
        assert [bits(output) for output in llm.generate(*calls)] == alone
        with killed(llm, 0, after_steps=3, rank=3):
            assert [bits(output) for output in llm.generate(*calls)] == alone
        assert llm._engine.moved


@pytest.mark.slow
def test_pythia_follows_transformers_despite_its_large_keys():
    with LLM("EleutherAI/pythia-70m", device="cpu") as llm:
        ids = llm.get_tokenizer().encode(TEXT)
        (output,) = llm.generate([ids], SamplingParams(max_tokens=0, prompt_logprobs=0))
        expected = oracle_logprobs(llm._engine.model.folder, ids)[range(len(ids) - 1), ids[1:]]
    own = [entry[token].logprob for entry, token in zip(output.prompt_logprobs[1:], ids[1:], strict=True)]
    assert np.abs(own - expected).mean() < 0.15
