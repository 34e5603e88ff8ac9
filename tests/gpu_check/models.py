"""Whole models through the engine: its self-test, tuning, graphs and sampler."""

import contextlib
import struct

import numpy as np
import torch

from abreast import SamplingParams
from abreast.backends.cuda.executor import GpuExecutor
from abreast.checkpoint.gguf.header import read_header
from abreast.options.config import EngineConfig
from abreast.runner.model import open_model

from gpu_check.engines import engine, fully_tuned, write_shape
from gpu_check.shapes import MODELS
from gpu_check.suites import TESTS
from gpu_check.tracing import record_kernels, traced
from gpu_check.worker import Skipped
from support.engines import bits
from support.numbered import unpack

_STYLES = (
    {"temperature": 1, "prompt_logprobs": 0},
    {"temperature": 0.7, "top_k": 20, "top_p": 0.8, "repetition_penalty": 1.05},
    {"temperature": 0, "prompt_logprobs": 0},
)
"""The longest reply is the first. A greedy one would repeat one token, and so one error."""
_PLAIN = {"tuned_kernels": False, "enforce_eager": True}


def _requests(lengths, reply, vocabulary):
    """Replies differ in length, so that the batch passes through several graphs' sizes. The first ends up alone."""
    rng = np.random.default_rng(0)
    replies = [reply, *(2 + 7 * index % max(1, reply - 4) for index in range(1, len(lengths)))]
    params = [
        SamplingParams(max_tokens=count, seed=index, logprobs=0, ignore_eos=True, **_STYLES[index % len(_STYLES)])
        for index, count in enumerate(replies)
    ]
    return [rng.integers(0, vocabulary, length).tolist() for length in lengths], params


def _logprobs(entries, ids):
    return [entry[token].logprob for entry, token in zip(entries, ids, strict=True)]


def _generated(outputs):
    """Each sequence's tokens, and their logprobs from the second on. Those that were not asked for are NaN."""
    sequences, rows = [], []
    for output in outputs:
        prompt, reply = output.prompt_token_ids, output.outputs[0]
        scored = _logprobs(output.prompt_logprobs[1:], prompt[1:]) if output.prompt_logprobs else None
        sequences.append([*prompt, *reply.token_ids])
        rows += [*(scored or [np.nan] * (len(prompt) - 1)), *_logprobs(reply.logprobs, reply.token_ids)]
    return sequences, np.array(rows)


def _scored(llm, sequences, **more):
    with llm:
        outputs = llm.generate(sequences, SamplingParams(max_tokens=0, prompt_logprobs=0), use_tqdm=False, **more)
    return np.concatenate([_logprobs(it.prompt_logprobs[1:], it.prompt_token_ids[1:]) for it in outputs])


def _judge(trial, outputs, plain, exact, dtype, routed):
    """The tuned path may be about as far from float32 as plain torch ops are in the same dtype, and no further.

    A rounding can tip a router, and so move a token far. Then the worst quarter of the tokens is left out.
    """
    got = _generated(outputs)[1]
    lengths = [(len(it.prompt_token_ids), len(it.outputs[0].token_ids)) for it in outputs]
    decoded = np.concatenate([np.arange(1, prompt + reply) > prompt for prompt, reply in lengths])
    floor, shares = max(1e-4, 4 * torch.finfo(getattr(torch, dtype)).eps), [0.5, 0.75 if routed else 1]
    usual = np.quantile(np.abs(plain - exact), shares)
    assert usual[0] < 8 * floor, f"The plain ops in {dtype} are off by a median of {usual[0]:.3g} nats."
    allowed, wrong = np.maximum(usual * [2, 3], [floor, 4 * floor]), []
    for label, part in ("prompts", ~decoded & ~np.isnan(got)), ("decoding", decoded):
        errors = np.quantile(np.abs(got - exact)[part], shares)
        found = {"work": label, "quantiles": shares, "error": errors.tolist(), "allowed": allowed.tolist()}
        trial.extend("errors", [found])
        wrong += [] if (errors <= allowed).all() else [found]
    assert not wrong, f"Logprobs are too far off, in nats: {wrong}"


def _against_plain_ops(trial, model, requests, dtype, options, tuned=None, oracle=None, **more):
    """The reference is the ``oracle``, or else the plain ops in float32, which the tests hold to transformers."""
    program = open_model(EngineConfig(str(model), load_format="dummy", skip_tokenizer_init=True)).program
    dtype = trial.dtype(dtype, program.overflows_float16)
    with engine(trial, model, dtype=dtype, **options | (tuned or {})) as llm:
        with fully_tuned(trial, llm) if isinstance(llm._engine.executor, GpuExecutor) else contextlib.nullcontext():
            outputs = llm.generate(*requests, use_tqdm=False, **more)
        sequences = _generated(outputs)[0]
        if "form" in options:
            llm.reset_prefix_cache()
            record_kernels(trial, "all", traced(trial, lambda: llm.generate(*requests, use_tqdm=False)))

    def plain(dtype):
        return _scored(engine(trial, model, dtype=dtype, **options | _PLAIN), sequences, **more)

    exact = oracle(sequences) if oracle else plain("float32")
    _judge(trial, outputs, plain(dtype), exact, dtype, routed=any(op.depth > 1 for op in program.body))


def _real_sizes(trial, name, form):
    """A context that is long enough to split, among many short ones."""
    config = MODELS[name].config(trial.rehearsal)
    lengths, reply = trial.size(([3000, 700, 257, *range(5, 42)], 24), ([9, 2], 4))
    options = {"form": form, "max_model_len": trial.size(4096, 32), "max_num_seqs": trial.size(256, 2)}
    options["kv_cache_memory_bytes"] = trial.size(1 << 29, 1 << 20)
    return write_shape(trial, config), _requests(lengths, reply, config["vocab_size"]), options


def real_shape(trial, name, form, dtype):
    """For llama-8b, this also compiles what the timed checks will try."""
    folder, requests, options = _real_sizes(trial, name, form)
    _against_plain_ops(trial, folder, requests, dtype, options, {"max_tuning_seconds": trial.size(40, 0)})


def same_bits(trial, name, form):
    """In one batch with graphs, and each alone in other chunks without. Only ``deterministic`` may achieve that."""
    folder, (prompts, params), options = _real_sizes(trial, name, form)
    options |= {"dtype": trial.dtype("bfloat16")}

    def together(**more):
        with engine(trial, folder, **options, **more) as llm, fully_tuned(trial, llm):
            return list(map(bits, llm.generate(prompts, params, use_tqdm=False)))[:6]

    def alone(**more):
        with engine(
            trial, folder, enforce_eager=True, max_num_batched_tokens=trial.size(100, 4), **options, **more
        ) as llm:
            return [
                bits(llm.generate([one], own, use_tqdm=False)[0]) for one, own in zip(prompts[:6], params, strict=False)
            ]

    pairs = zip(
        together(deterministic=True, max_tuning_seconds=trial.size(15, 0)), alone(deterministic=True), strict=True
    )
    assert not (differing := [index for index, (a, b) in enumerate(pairs) if a != b]), f"Requests {differing} differ."
    if not trial.rehearsal:
        assert together() != alone(), "They agree without deterministic too, so these sizes prove nothing."


def _tiny_sizes(trial, vocabulary=256):
    lengths, reply = trial.size(([33, 150, 70], 100), ([5, 2], 3))
    options = {"max_model_len": trial.size(176, 16), "max_num_seqs": len(lengths), "kv_cache_memory_bytes": 1 << 25}
    return _requests(lengths, reply, vocabulary), options | {"max_num_batched_tokens": 64, "skip_tokenizer_init": True}


def family(trial, model_type):
    """Tiny, against transformers."""
    from support.cases import CASES, LEADING
    from support.checkpoints import oracle_logprobs

    for name, case in CASES.items():
        if case is LEADING[model_type] or (case.model_type == model_type and case.other_ops):
            original, published = (
                case.write(trial.folder / f"{name} original"),
                case.write_published(trial.folder / name),
            )

            def oracle(sequences, folder=original):
                return np.concatenate([oracle_logprobs(folder, ids)[range(len(ids) - 1), ids[1:]] for ids in sequences])

            requests, options = _tiny_sizes(trial)
            _against_plain_ops(trial, published, requests, "bfloat16", options, oracle=oracle)


def _write_gguf(folder):
    """A fixture of llama.cpp's converter, with its matrices overwritten by random blocks of Q8_0 and Q4_0 in turn."""
    path, rng = unpack("llama", folder)[1], np.random.default_rng(0)
    data = bytearray(path.read_bytes())
    for index, (name, tensor) in enumerate(read_header(path).tensors.items()):
        count, kind, values = int(np.prod(tensor.shape)), 0, rng.normal(1, 0.1, tensor.shape).astype("<f4")
        if len(tensor.shape) == 2:
            kind, size, spread = (8, 32, 74) if index % 2 else (2, 16, 4.6)
            values = rng.integers(0, 256, (count // 32, 2 + size), np.uint8)
            values[:, :2] = (rng.uniform(1, 2, (len(values), 1)) / spread / 10).astype("<f2").view(np.uint8)
        data[tensor.offset : tensor.offset + values.nbytes] = values.tobytes()
        entry = struct.pack("<Q", len(name)) + name.encode()
        struct.pack_into("<I", data, data.index(entry) + len(entry) + 4 + 8 * len(tensor.shape), kind)
    path.write_bytes(data)
    return path


def checkpoint(trial, name):
    """A tiny one in each format of file."""
    (requests, options), more = _tiny_sizes(trial, vocabulary=64), {}
    if name == "gguf":
        model = _write_gguf(trial.folder)
    elif name == "mxfp4":
        from support.cases.gpt_oss import write_mxfp4

        model = write_mxfp4(trial.folder / "model", trial.folder / "widened")
    elif name == "lora":
        from support.adapters import write_adapter
        from support.checkpoints import write_checkpoint

        model = write_checkpoint(trial.folder / "model")
        adapters = [write_adapter(model, trial.folder / f"adapter {seed}", seed) for seed in range(2)]
        more, options = (
            {"lora_request": [*adapters, None][: len(requests[0])]},
            options | {"enable_lora": True, "max_loras": 2},
        )
    else:
        model = TESTS / "fixtures/quantized" / name
    _against_plain_ops(trial, model, requests, "float16" if name == "awq" else "bfloat16", options, **more)


def two_gpus(trial, option):
    """Over NCCL, against one GPU."""
    from support.checkpoints import write_checkpoint

    if trial.machine["gpus"] < 2 and not trial.rehearsal:
        raise Skipped("It takes two GPUs.")
    requests, options = _tiny_sizes(trial)
    _against_plain_ops(trial, write_checkpoint(trial.folder / "model"), requests, "bfloat16", options, {option: 2})
    assert not (off := [it for it in trial.notices if " is off" in it or " are off" in it]), off
