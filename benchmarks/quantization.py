"""What the default arithmetic and quantizing at load cost in quality, against dtype="float32".

python benchmarks/quantization.py wiki.test.raw [--windows 40]
"""

import argparse
import functools
import statistics
from pathlib import Path

import numpy as np

from abreast import LLM, SamplingParams
from abreast.backends.cpu.weights.packing import packed_bytes
from abreast.options.names import DEFAULT_MODEL
from abreast.program.ops import Linear

WINDOW = 512
ROWS = {"16-bit": {}, "int8": {"quantization": "int8"}, "int4": {"quantization": "int4"}}


def logprobs(llm, ids):
    """Of the second half of the window, as llama.cpp takes them. They come from the backend, to spare their sorting."""
    backend, rows = llm._engine.executor, []
    read = functools.partial(backend.read, backend.program.logits)
    backend.pick = lambda *arguments: (rows.append(read()), type(backend).pick(backend, *arguments))
    llm.generate([ids], SamplingParams(max_tokens=0, prompt_logprobs=0), use_tqdm=False)
    del backend.pick
    logits = np.concatenate(rows)[WINDOW // 2 :].astype(np.float64)
    logits -= logits.max(1, keepdims=True)
    return logits - np.log(np.exp(logits).sum(1, keepdims=True))


def bits_a_weight(llm):
    backend = llm._engine.executor
    weights = [op.weight for op in backend.program.body if isinstance(op, Linear)]
    return (
        8 * sum(packed_bytes(it, backend.source) for it in weights) / sum(len(it.rows) * it.columns for it in weights)
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--windows", type=int, default=40, help="spread evenly over the text")
    parser.add_argument("--rows", nargs="+", choices=ROWS, default=list(ROWS))
    args = parser.parse_args()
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
