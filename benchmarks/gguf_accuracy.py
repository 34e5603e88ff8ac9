"""What each engine's arithmetic costs on the same GGUF file, which llama.cpp's converter and quantizer make.

    python benchmarks/gguf_accuracy.py wiki.test.raw [TYPE ...] [--scratch DIR] [--windows N]

The yardstick is the file as the gguf package widens it, in plain torch ops and float32.
"""

import argparse
import tempfile
from pathlib import Path

import gguf
import numpy as np
from comparison import peers
from families import PEER
from quantization import WINDOW, log_softmax, logprobs

from abreast import LLM
from abreast.options.config import EngineConfig
from abreast.options.names import DEFAULT_MODEL
from abreast.runner.model import open_model
from abreast.weights.source import dequantize, to_float32


def widen(source, target):
    reader = gguf.GGUFReader(source)
    writer = gguf.GGUFWriter(target, reader.fields["general.architecture"].contents())
    for key, field in reader.fields.items():
        if not key.startswith("GGUF.") and key != "general.architecture":
            writer.add_key_value(key, field.contents(), *field.types)
    for tensor in reader.tensors:
        writer.add_tensor(tensor.name, gguf.dequantize(tensor.data, tensor.tensor_type))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return target


def values(source, weight):
    whole = np.empty((len(weight.rows), weight.columns), np.float32)
    for block in source.blocks(weight):
        floats = block.scales is None
        part = to_float32(block.values) if floats else dequantize(block, source.grouping(weight), source.dtype(weight))
        whole[block.row : block.row + len(part), block.column : block.column + part.shape[1]] = part
    return whole if (order := source.order(weight)) is None else whole[:, np.argsort(order)]


def largest_difference(file, wide):
    """Between any weight as Abreast reads it from the one file and from the other."""
    ours, theirs = (open_model(EngineConfig(str(it))) for it in (file, wide))
    return max(np.abs(values(ours.source, it) - values(theirs.source, it)).max() for it in ours.program.weights())


def scores(file, windows, **options):
    with LLM(file, device="cpu", enable_prefix_caching=False, max_model_len=2 * WINDOW, **options) as llm:
        return np.concatenate([logprobs(llm, ids) for ids in windows.tolist()])


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("text", type=Path)
    parser.add_argument("types", nargs="*", metavar="TYPE", default=["Q8_0", "Q4_0", "Q4_K_M", "IQ4_XS"])
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--windows", type=int, default=4, help="spread evenly over the text")
    parser.add_argument("--scratch", type=lambda text: Path(text).absolute(), default=".bench")
    parser.add_argument("--torch", default="torch", help="the requirement for the peers' torch")
    args = parser.parse_args()
    args.scratch.mkdir(parents=True, exist_ok=True)
    python, model = peers.install(args.scratch, args.torch), open_model(EngineConfig(args.model))
    whole = peers.converted(python, args.scratch, model.folder, "llama.cpp", "16-bit")
    ids = np.array(model.tokenizer.encode(args.text.read_text("utf-8")))
    windows = ids[np.linspace(0, len(ids) - WINDOW, args.windows, dtype=int)[:, None] + np.arange(WINDOW)]
    print("| file | largest difference in a weight | Abreast's mean KL | llama.cpp's |\n|---|---|---|---|")
    for name in args.types:
        with tempfile.TemporaryDirectory(dir=args.scratch) as place:
            file, wide, arrays, log = (Path(place, it) for it in ("file.gguf", "wide.gguf", "arrays.npy", "log"))
            peers.run(python, PEER, "quantize", whole, file, name, "floats", log=log)
            np.save(arrays, windows)
            peers.run(python, PEER, "logits", file, arrays, log=log)
            exact = scores(widen(file, wide), windows, backend="torch")
            found = scores(file, windows), log_softmax(np.load(arrays))
            ours, theirs = ((np.exp(exact) * (exact - it)).sum(1).mean() for it in found)
            print(f"| {name} | {largest_difference(file, wide):.1g} | {ours:.2g} | {theirs:.2g} |", flush=True)


if __name__ == "__main__":
    main()
