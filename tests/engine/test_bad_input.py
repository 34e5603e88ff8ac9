"""Bad input is refused by name, before it is queued, and harms no other request."""

import numpy as np
import pytest

from abreast import LLM, AbreastError, SamplingParams

from support.checkpoints import edit_tensors, random_ids
from support.engines import assert_idle

STEADY = SamplingParams(seed=0, max_tokens=30, ignore_eos=True)


@pytest.mark.parametrize(
    ("prompt", "settings", "named"),
    [
        ({"prompt_token_ids": [320]}, {}, "prompt_token_ids.*320.*0 to 319"),
        ({"prompt_token_ids": [-1]}, {}, "-1.*0 to 319"),
        ({"prompt_token_ids": [2**70]}, {}, "0 to 319"),
        ({"prompt_token_ids": np.array([2**32 + 1])}, {}, "0 to 319"),
        ({"prompt_token_ids": []}, {}, "empty"),
        ({"prompt_token_ids": [1.5]}, {}, "whole numbers"),
        ({"prompt_token_ids": [True]}, {}, "whole numbers"),
        ({"prompt_token_ids": [[1]]}, {}, "whole numbers"),
        ({"prompt_token_ids": "12"}, {}, "A prompt must be"),
        ({"prompt_token_ids": [1] * 1024}, {}, "1024 tokens.*max_model_len"),
        pytest.param("x" * 50_000_000, {}, "50000000 characters", id="huge"),
        ("a\ud83d", {}, "half a character"),
        (b"bytes", {}, "A prompt must be"),
        (None, {}, "A prompt must be"),
        ({"prompt": "a", "multi_modal_data": {"image": 1}}, {}, "no multimodal models"),
        ({"prompt": "a", "image": 1}, {}, "A prompt must be"),
        ({"role": "user", "content": "a"}, {}, r"chat\(\)"),
        ("a", {"logit_bias": {320: 1}}, "logit_bias.*0 to 259"),
        ("a", {"logit_bias": {300: 1}}, "logit_bias.*0 to 259"),
        ("a", {"allowed_token_ids": [-2]}, "allowed_token_ids"),
        ("a", {"stop_token_ids": [999]}, "stop_token_ids"),
        ("a", {"min_tokens": 1023, "max_tokens": None}, "min_tokens"),
    ],
)
def test_a_bad_request_is_refused_while_a_stream_goes_on(llm, prompt, settings, named):
    stream = llm.stream("good", STEADY)
    text = next(stream)
    with pytest.raises(ValueError, match=f"^Prompt 1: .*{named}") as caught:
        llm.generate(["fine", prompt], [STEADY, SamplingParams(**settings)])
    assert isinstance(caught.value, AbreastError) and "\n" not in str(caught.value) and len(str(caught.value)) < 400
    assert text + "".join(stream) == llm.generate("good", STEADY)[0].outputs[0].text
    assert_idle(llm)


def test_parameters_are_checked_again_after_assignment(llm):
    params = SamplingParams()
    params.top_k = -5
    with pytest.raises(ValueError, match="top_k"):
        llm.generate("a", params)


@pytest.mark.parametrize(
    ("call", "named"),
    [
        (lambda llm: llm.generate(), "no prompt"),
        (lambda llm: llm.generate("a", {"temperature": 0}), "SamplingParams"),
        (lambda llm: llm.generate(["a", "b"], [STEADY]), "2 prompts but 1"),
        (lambda llm: llm.generate("a", lora_request=object()), "lora_request must be a LoRARequest"),
        (lambda llm: llm.generate("a", priority=[1, 2]), "priority"),
        (lambda llm: llm.stream("a", SamplingParams(n=2)), "n=1"),
        (lambda llm: llm.chat("hello"), "list of dicts"),
        (lambda llm: llm.chat([]), "list of dicts"),
        (lambda llm: llm.chat([{"role": "user"}]), r"content of messages\[0\]"),
        (lambda llm: llm.chat([{"role": "usr", "content": "a"}]), "Did you mean 'user'"),
        (lambda llm: llm.chat([{"role": "user", "content": [{"type": "image_url"}]}]), "image_url.*only text"),
        (lambda llm: llm.chat([{"role": "user", "content": [{"audio": "a.wav"}]}]), "'audio'.*only text"),
        (lambda llm: llm.chat([{"role": "user", "content": "a", "images": ["AAAA"]}]), "'images'.*only text"),
        (lambda llm: llm.chat([{"role": "user", "content": "a"}], chat_template="{% if %}"), "line 1"),
        (lambda llm: llm.chat([{"role": "user", "content": "a"}], chat_template="{{ ''.__class__.x }}"), "unsafe"),
    ],
)
def test_a_bad_call_is_refused(llm, call, named):
    with pytest.raises(AbreastError, match=named):
        call(llm)


def test_a_request_with_every_token_banned_fails_alone(llm):
    banned = SamplingParams(allowed_token_ids=[5], logit_bias={5: -np.inf}, n=2)
    with pytest.raises(AbreastError, match=r"1 of 2 prompts failed.*banned") as caught:
        llm.generate(["a", "good"], [banned, STEADY])
    failed, good = caught.value.outputs
    assert failed.outputs[0].finish_reason == "error" and good.outputs == llm.generate("good", STEADY)[0].outputs
    assert_idle(llm)


@pytest.mark.parametrize(
    ("options", "scaled", "fix"),
    [({}, "v_proj", "kv_cache_dtype"), ({"backend": "torch", "dtype": "float16"}, "mlp", "dtype")],
)
def test_an_overflow_is_an_error_that_names_the_number_type_and_a_fix_that_works(folder, options, scaled, fix):
    factor = 1e3 if scaled == "mlp" else 1e16
    edit_tensors(folder, lambda tensors: [tensor.mul_(factor) for name, tensor in tensors.items() if scaled in name])
    with LLM(folder, device="cpu", **options) as llm:
        for _ in range(2):
            with pytest.raises(AbreastError, match=f"float16.*Use {fix}=.*'float32'"):
                llm.generate([random_ids(40)])
        with pytest.raises(AbreastError, match="float16"):
            list(llm.stream("abc"))
        assert_idle(llm)
    with LLM(folder, device="cpu", **options | {fix: "float32"}) as llm:
        assert len(llm.generate([random_ids(40)], STEADY)[0].outputs[0].token_ids) == 30
