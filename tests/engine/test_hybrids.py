"""A model with recurrent state, in the engine. The table of families holds each such model to the same bits."""

import pytest

from abreast import LLM, BeamSearchParams, SamplingParams

from support.cases import CASES
from support.checkpoints import random_ids
from support.engines import assert_idle, bits
from support.pipelines import pipelined
from support.ranks import workers

DROPS_REASONING = (
    "{% for m in messages %}{{ m.role[0] }}:{{ m.content.split('</think>')[-1] }}<eot>{% endfor %}"
    "{% if add_generation_prompt %}a:<think>{% endif %}"
)
LETTERS = list(range(97, 123))
STEM = random_ids(200)
PROMPTS = [STEM[:length] + random_ids(3, index) for index, length in enumerate([5, 40, 100, 200] * 2)]
PARAMS = [
    SamplingParams(
        max_tokens=40, logprobs=1, ignore_eos=True, seed=index, n=1 + index % 3, allowed_token_ids=LETTERS[:3]
    )
    for index in range(len(PROMPTS))
]


@pytest.fixture(scope="module")
def hybrid(tmp_path_factory):
    return CASES["qwen3_5_text"].write_published(tmp_path_factory.mktemp("hybrid"))


@pytest.fixture(scope="module")
def uncached(hybrid):
    options = {"enable_prefix_caching": False, "speculative_config": False, "chat_template": DROPS_REASONING}
    with LLM(hybrid, device="cpu", **options) as llm:
        yield llm


def work(llm):
    beams = llm.beam_search([STEM[:50]], BeamSearchParams(4, 8, ignore_eos=True))
    return list(map(bits, llm.generate(PROMPTS, PARAMS))), beams


def test_a_chats_turn_computes_no_more_than_the_last_reply_the_new_message_and_32_tokens(hybrid, uncached):
    params = SamplingParams(max_tokens=60, seed=1, logprobs=0, allowed_token_ids=LETTERS)
    messages, answer = [{"role": "system", "content": "Answer briefly. " * 9}], ""
    with LLM(hybrid, device="cpu", chat_template=DROPS_REASONING) as llm:
        for turn in range(10):
            messages.append({"role": "user", "content": (question := f"Question {turn}{'?' * 3 * turn}")})
            (output,) = llm.chat(messages, params)
            computed = len(output.prompt_token_ids) - output.num_cached_tokens
            assert turn == 0 or computed <= len(answer) + len(question) + 32
            reasoning, answer = output.outputs[0].text[:40], output.outputs[0].text[40:]
            messages.append({"role": "assistant", "content": f"{reasoning}</think>{answer}"})
        assert bits(output) == bits(uncached.chat(messages[:-1], params)[0])

        other = [messages[0], {"role": "user", "content": "Another chat, with the same system prompt."}]
        (output,) = llm.chat(other, params)
        assert output.num_cached_tokens == 144 and bits(output) == bits(uncached.chat(other, params)[0])


@pytest.mark.parametrize("slots", [3, 8])
def test_with_few_slots_and_pages_sequences_take_turns_with_the_same_bits(hybrid, uncached, slots):
    engine = uncached._engine
    setting = slots * engine.model.program.state_bytes + 16 * sum(engine.executor.footprint.pages)
    with LLM(hybrid, device="cpu", max_model_len=256, kv_cache_memory_bytes=setting, speculative_config=True) as llm:
        assert 4 <= llm._engine.plan.limits.states <= 1 + slots
        assert work(llm) == work(uncached) and llm._engine.scheduler.preemptions > 0
        with pipelined(llm, 3):
            llm.reset_prefix_cache()
            assert work(llm) == work(uncached)
        assert_idle(llm)


def test_a_rank_that_dies_takes_its_snapshots_with_it_and_changes_no_bit(hybrid, uncached):
    expected, params = work(uncached), SamplingParams(max_tokens=50, seed=2, allowed_token_ids=LETTERS)
    with LLM(hybrid, device="cpu", tensor_parallel_size=2) as llm:
        assert work(llm) == expected
        stream = llm.stream("a" * 50, params)
        head = "".join(next(stream) for _ in range(5))
        workers()[1].kill()
        assert head + "".join(stream) == "".join(uncached.stream("a" * 50, params))
        assert work(llm) == expected
