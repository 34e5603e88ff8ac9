"""What the default arithmetic and quantizing at load cost in quality, against dtype="float32".

python benchmarks/quantization.py wiki.test.raw [--windows 40]

With --gptq, the model is first rounded to 4 bits in GPTQ's layout, and the rows are against that model in float32.
"""

import argparse
import functools
import json
import shutil
import statistics
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

from abreast import LLM, SamplingParams
from abreast.backends.cpu.weights.packing import packed_bytes
from abreast.options.config import EngineConfig
from abreast.options.names import DEFAULT_MODEL
from abreast.program.ops import Linear
from abreast.runner.model import open_model
from abreast.weights.source import whole_rows

WINDOW = 512
ROWS = {"16-bit": {}, "int8": {"quantization": "int8"}, "int4": {"quantization": "int4"}}


def logprobs(llm, ids):
    """Of the second half of the window, as llama.cpp takes them. They come from the backend, to spare their sorting."""
    backend, rows = llm._engine.executor, []
    read = functools.partial(backend.read, backend.program.logits)
    backend.pick = lambda *arguments: (rows.append(read()), type(backend).pick(backend, *arguments))
    llm.generate([ids], SamplingParams(max_tokens=0, prompt_logprobs=0), use_tqdm=False)
    del backend.pick
    return log_softmax(np.concatenate(rows)[WINDOW // 2 :])


def log_softmax(logits):
    logits = logits.astype(np.float64)
    logits -= logits.max(1, keepdims=True)
    return logits - np.log(np.exp(logits).sum(1, keepdims=True))


def bits_a_weight(llm):
    backend = llm._engine.executor
    weights = [op.weight for op in backend.program.body if isinstance(op, Linear)]
    return (
        8 * sum(packed_bytes(it, backend.source) for it in weights) / sum(len(it.rows) * it.columns for it in weights)
    )


def as_gptq(model, folder, group=64):
    """Each group is rounded to its own range, with no calibration."""
    opened, tensors = open_model(EngineConfig(model)), {}
    shutil.copytree(opened.folder, folder, ignore=shutil.ignore_patterns("*.safetensors*"), dirs_exist_ok=True)
    layers = {op.weight for op in opened.program.body if isinstance(op, Linear)}
    for weight in (it for it in opened.program.weights() if it.name not in dict(opened.program.names.ties)):
        values = np.concatenate([rows for _, rows in whole_rows(opened.source, weight)])
        if weight not in layers:
            tensors[weight.name] = values.reshape(weight.shape).astype(np.float16)
            continue
        groups, module = values.T.reshape(-1, group, len(values)), weight.name.removesuffix("weight")
        low = np.minimum(groups.min(1), 0)
        scales = np.maximum((np.maximum(groups.max(1), 0) - low) / 15, 1e-6).astype(np.float16)
        zeros = np.clip(np.rint(-low / scales), 0, 15)
        codes = np.clip(np.rint(groups / scales[:, None]) + zeros[:, None], 0, 15).reshape(-1, len(values))
        tensors |= {
            f"{module}qweight": in_words(codes.T).T,
            f"{module}qzeros": in_words(zeros),
            f"{module}scales": scales,
        }
    save_file({name: np.ascontiguousarray(it) for name, it in tensors.items()}, folder / "model.safetensors")
    settings = {"quant_method": "gptq", "bits": 4, "group_size": group, "checkpoint_format": "gptq_v2"}
    config = json.loads((opened.folder / "config.json").read_text()) | {"quantization_config": settings}
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def in_words(codes):
    pairs = np.ascontiguousarray(codes[:, ::2] + 16 * codes[:, 1::2], np.uint8)
    return pairs.view("<i4")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--windows", type=int, default=40, help="spread evenly over the text")
    parser.add_argument("--rows", nargs="+", choices=ROWS, default=list(ROWS))
    parser.add_argument("--gptq", type=Path, metavar="FOLDER", help="where to write the model in GPTQ's layout")
    args = parser.parse_args()
    args.model = as_gptq(args.model, args.gptq) if args.gptq else args.model
    settings = [{"dtype": "float32"}, *(ROWS[name] for name in args.rows)]
    engines = [LLM(args.model, device="cpu", enable_prefix_caching=False, **options) for options in settings]
    ids = engines[0].get_tokenizer().encode(args.text.read_text("utf-8"))
    divergences = []
    for start in np.linspace(0, len(ids) - WINDOW, args.windows, dtype=int):
        exact, *others = (logprobs(llm, ids[start : start + WINDOW]) for llm in engines)
        divergences.append([(np.exp(exact) * (exact - other)).sum(1).mean() for other in others])

    print("| | bits a weight | mean KL |\n|---|---|---|")
    for row, (name, llm) in enumerate(zip(args.rows, engines[1:], strict=True)):
        quality = f"{bits_a_weight(llm):.3g} | {statistics.mean(each[row] for each in divergences):.2g}"
        print(f"| {name} | {quality} |")


if __name__ == "__main__":
    main()
