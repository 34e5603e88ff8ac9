"""LoRA adapters for the tiny checkpoints, written by PEFT, which is also the oracle for them."""

import warnings

import numpy as np
import peft
import torch
import transformers

from abreast import LoRARequest, SamplingParams
from abreast.engine import calls

from support.checkpoints import TOKENS, _auto_class


def _base(folder, attention="eager"):
    kind = _auto_class(transformers.AutoConfig.from_pretrained(folder))
    return kind.from_pretrained(folder, dtype=torch.float32, attn_implementation=attention)


def write_adapter(base, folder, seed=0, dtype=torch.float32, safe=True, **settings):
    """Its factors are large enough to move every logit. ``target_modules`` may be a function of the model."""
    model, settings = _base(base), {"r": 8, "lora_alpha": 12, "target_modules": "all-linear", **settings}
    if callable(settings["target_modules"]):
        settings["target_modules"] = settings["target_modules"](model)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        model = peft.get_peft_model(model, peft.LoraConfig(**settings))
        torch.manual_seed(seed)
        with torch.no_grad():
            for name, parameter in model.named_parameters():
                if ".lora_" in name and parameter.ndim == 2:
                    parameter.data = (torch.randn_like(parameter) * 0.5 * parameter.shape[1] ** -0.5).to(dtype)
        model.save_pretrained(folder, safe_serialization=safe)
    return LoRARequest(folder.name, seed + 1, folder)


def peft_logprobs(base, adapter, ids, half_cache=False):
    """Row i is the distribution of the real tokens after token i. The last token has none."""
    with warnings.catch_warnings(), torch.no_grad():
        warnings.simplefilter("ignore")
        model = peft.PeftModel.from_pretrained(_base(base, "halves" if half_cache else "eager"), adapter.path)
        return model.eval()(torch.tensor([ids])).logits[0].double().log_softmax(-1).numpy()[:-1, :TOKENS]


def adapted_logprobs(llm, adapters, ids):
    """The same from one batch, for each adapter or None."""
    params = SamplingParams(max_tokens=0, prompt_logprobs=-1)
    requests, _ = calls.prepare(llm._engine, [ids] * len(adapters), params, lora_request=adapters)
    calls.run_all(llm._engine, requests, compact=True, show_progress=False)
    records = np.stack([request.first.scores[1:] for request in requests])
    rows = np.empty(records["top_logprobs"].shape)
    np.put_along_axis(rows, records["top_tokens"], records["top_logprobs"], axis=2)
    return rows
