"""Tiny random models that embed or rerank, the files of sentence-transformers, and transformers as their oracle."""

import json
import string

import numpy as np
import tokenizers
import torch
import transformers

SPECIAL = ["[CLS]", "[PAD]", "[SEP]", "[UNK]"]
PIECES = [*SPECIAL, *(lead + it for lead in ("", "##") for it in string.ascii_letters + "北京上海")]
SHAPE = {"hidden_size": 72, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 3}
POSITIONS = 70
TEXTS = [
    "a",
    "The ferry left late",
    "北京 and 上海",
    "x" * 31,
    "one more text that runs on for longer than two tiles do",
    "",
]


def write_word_pieces(folder, family):
    """A token for each letter. As in published files, it is set to truncate and to pad."""
    core = tokenizers.Tokenizer(tokenizers.models.WordPiece({it: index for index, it in enumerate(PIECES)}))
    core.pre_tokenizer = tokenizers.pre_tokenizers.BertPreTokenizer()
    core.add_special_tokens(SPECIAL)
    kind = tokenizers.processors.BertProcessing if family == "bert" else tokenizers.processors.RobertaProcessing
    core.post_processor = kind(("[SEP]", 2), ("[CLS]", 0))
    core.enable_truncation(8)
    core.enable_padding(length=8, pad_id=1)
    core.save(str(folder / "tokenizer.json"))


def write_encoder(folder, family="bert", kind=transformers.AutoModel, **settings):
    settings = {"vocab_size": len(PIECES), "max_position_embeddings": POSITIONS, "pad_token_id": 1, **SHAPE, **settings}
    torch.manual_seed(0)
    model = kind.from_config(transformers.AutoConfig.for_model(family, **settings))
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.ndim == 2:
                parameter.normal_(0, parameter.shape[1] ** -0.5)
            else:
                parameter += torch.empty_like(parameter).normal_(0, 0.2)
    model.save_pretrained(folder)
    write_word_pieces(folder, family)
    return folder


def write_cross_encoder(folder, family="bert", **settings):
    settings = {"num_labels": 1, "type_vocab_size": 2 if family == "bert" else 1, **settings}
    return write_encoder(folder, family, transformers.AutoModelForSequenceClassification, **settings)


def write_modules(folder, *modules, text=None, model=None):
    """Each module after the transformer is a class's name and its config. The keywords are the other two files."""
    listed = [{"path": "", "type": "sentence_transformers.models.Transformer"}]
    files = {"modules.json": listed, "sentence_bert_config.json": text, "config_sentence_transformers.json": model}
    for index, (kind, config) in enumerate(modules, 1):
        listed.append({"path": f"{index}_{kind}", "type": f"sentence_transformers.models.{kind}"})
        files[f"{index}_{kind}/config.json"] = config
    for name, values in files.items():
        if values is not None:
            (folder / name).parent.mkdir(exist_ok=True)
            (folder / name).write_text(json.dumps(values))
    return folder


def oracle_tokens(folder, *texts, limit=None):
    """Of one text or one pair."""
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_file=str(folder / "tokenizer.json"))
    shape = {"truncation": bool(limit), "max_length": limit, "padding": False, "return_token_type_ids": True}
    return tokenizer(*([it] for it in texts), return_tensors="pt", **shape)


@torch.no_grad()
def oracle_states(folder, texts, limit=None):
    """For each text, the last hidden state of each token."""
    model = transformers.AutoModel.from_pretrained(folder, dtype=torch.float32)
    return [model(oracle_tokens(folder, it, limit=limit).input_ids).last_hidden_state[0].numpy() for it in texts]


@torch.no_grad()
def oracle_logits(folder, pairs, limit=None):
    model = transformers.AutoModelForSequenceClassification.from_pretrained(folder, dtype=torch.float32)
    inputs = [oracle_tokens(folder, *pair, limit=limit) for pair in pairs]
    if model.config.type_vocab_size == 1:
        inputs = [{"input_ids": it.input_ids} for it in inputs]
    return np.array([model(**it).logits.item() for it in inputs])


def unit(vectors):
    return vectors / np.linalg.norm(vectors, axis=-1, keepdims=True)


def sigmoid(x):
    return 1 / (1 + np.exp(-np.asarray(x)))


def embedded(llm, texts, **options):
    return np.array([it.outputs.embedding for it in llm.embed(texts, **options)])


def scored(llm, pairs, **options):
    return np.array([it.outputs.score for it in llm.score(*map(list, zip(*pairs, strict=True)), **options)])
