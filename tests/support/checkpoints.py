"""Tiny random checkpoints, written by transformers, which is also the oracle for them."""

import json
import sys

import numpy as np
import tokenizers
import torch
import transformers
from safetensors.torch import load_file, save_file

BOS, EOS, END_OF_TURN, PAD = range(256, 260)
TOKENS, ROWS = 260, 320
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}[{{ m.role }}]{{ m.content }}<eot>{% endfor %}"
    "{% if add_generation_prompt %}[assistant]{% endif %}"
)
SHAPE = {
    "hidden_size": 96,
    "intermediate_size": 160,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "max_position_embeddings": 1024,
}
VISION = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
VISION |= {"image_size": 8, "patch_size": 2}
GPT2_SHAPE = {"n_embd": 96, "n_layer": 2, "n_head": 4, "n_positions": 1024}


def write_tokenizer(folder):
    """Token i is the byte i. BOS is added by both the tokenizer and the template."""
    from transformers.convert_slow_tokenizer import bytes_to_unicode

    core = tokenizers.Tokenizer(tokenizers.models.BPE({char: byte for byte, char in bytes_to_unicode().items()}, []))
    core.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = tokenizers.decoders.ByteLevel()
    core.add_special_tokens(["<s>", "</s>", "<eot>", "<pad>"])
    core.post_processor = tokenizers.processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", BOS)])
    core.save(str(folder / "tokenizer.json"))
    settings = {"bos_token": "<s>", "eos_token": "</s>", "chat_template": TEMPLATE}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))


def _auto_class(config):
    """For a config with a vision tower, the class that has the tower too."""
    with_tower = type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING and hasattr(config, "text_config")
    return transformers.AutoModelForImageTextToText if with_tower else transformers.AutoModelForCausalLM


def write_checkpoint(folder, family="llama", dtype=torch.bfloat16, shards=2, nest=None, adjust=None, **settings):
    """``nest`` makes the whole config of the text model's. ``adjust`` may change the model before it is saved."""
    shape = GPT2_SHAPE if family == "gpt2" else SHAPE
    settings = {**shape, "vocab_size": ROWS, "bos_token_id": BOS, "eos_token_id": EOS, **settings}
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **(nest(settings) if nest else settings))
    model = _auto_class(config).from_config(config)
    with torch.no_grad():
        buffers = [it for name, it in model.named_buffers() if name in model.state_dict() and it.is_floating_point()]
        for parameter in (*model.parameters(), *buffers):  # large enough that each, biases too, moves the logits
            if parameter.ndim == 2:
                parameter.normal_(0, 1.5 * min(parameter.shape) ** -0.5)
            elif parameter.ndim > 2:
                parameter.normal_(0, 0.2)
            else:
                parameter += torch.empty_like(parameter).normal_(0, 0.2)
        if adjust:
            adjust(model)
    size = sum(parameter.numel() for parameter in model.parameters()) * dtype.itemsize
    model.to(dtype).save_pretrained(folder, max_shard_size=int(1.3 * size / shards))
    write_tokenizer(folder)
    return folder


def write_config_only(folder, **settings):
    """For load_format="dummy"."""
    folder.mkdir(exist_ok=True)
    config = {"model_type": "llama", **SHAPE, "vocab_size": ROWS, "eos_token_id": EOS, **settings}
    (folder / "config.json").write_text(json.dumps(config))
    write_tokenizer(folder)
    return folder


def edit_json(path, drop=(), **changes):
    values = {key: value for key, value in json.loads(path.read_text()).items() if key not in drop}
    path.write_text(json.dumps(values | changes))


def shards(folder):
    return sorted(folder.glob("*.safetensors"))


def edit_tensors(folder, change):
    """Calls ``change(tensors)`` on each shard."""
    for path in shards(folder):
        tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
        change(tensors)
        save_file(tensors, path, metadata={"format": "pt"})


def _attend_to_halves(module, query, key, value, *arguments, **options):
    attend = sys.modules[type(module).__module__].eager_attention_forward
    return attend(module, query, key.half().float(), value.half().float(), *arguments, **options)


transformers.AttentionInterface.register("halves", _attend_to_halves)
transformers.AttentionMaskInterface.register("halves", transformers.AttentionMaskInterface()["eager"])


def oracle_logprobs(folder, ids, half_cache=False):
    """Row i is the distribution after token i. ``half_cache`` rounds keys and values as the cpu backend does.

    Where the cache holds something else, it is a function that makes the model round that.
    """
    attention = "halves" if half_cache is True else "eager"  # sdpa would leave out a soft cap
    kind = _auto_class(transformers.AutoConfig.from_pretrained(folder))
    model = kind.from_pretrained(folder, dtype=torch.float32, attn_implementation=attention)
    if callable(half_cache):
        half_cache(model)
    with torch.no_grad():
        return model(torch.tensor([ids])).logits[0].double().log_softmax(-1).numpy()


def own_logprobs(llm, ids):
    """The same for the real tokens, without the last row."""
    from abreast import SamplingParams
    from abreast.engine import calls

    (request,), _ = calls.prepare(llm._engine, [ids], SamplingParams(max_tokens=0, prompt_logprobs=-1))
    calls.run_all(llm._engine, [request], compact=True, show_progress=False)
    records = request.choices[0].sequence.scores[1:]
    rows = np.empty(records["top_logprobs"].shape)
    np.put_along_axis(rows, records["top_tokens"], records["top_logprobs"], axis=1)
    return rows


def random_ids(count, seed=0):
    return np.random.default_rng(seed).integers(0, 256, count).tolist()


IDS = random_ids(300)


def logprobs(folder, **options):
    """``own_logprobs`` of IDS, from a model that is loaded for this alone."""
    from abreast import LLM

    with LLM(folder, device="cpu", **options) as llm:
        return own_logprobs(llm, IDS)
