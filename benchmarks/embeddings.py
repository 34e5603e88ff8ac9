"""The time to embed real paragraphs, against sentence-transformers and ONNX Runtime, with tokenizing and pooling.

It needs `pip install sentence-transformers onnxruntime`. All engines cut a paragraph at the model's limit. The peers
sort the paragraphs by length, and take the batch size that was fastest on a sample.
"""

import argparse
import functools
import statistics
import time
from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download

from abreast import LLM
from abreast.system.host import default_threads

BATCH_SIZES = 1, 2, 4, 8, 16, 32, 64
SAMPLE, SHORTEST = 128, 100
REFERENCE = "sentence-transformers, float32"


def read_paragraphs(path, count):
    """The first lines that are not headings or fragments."""
    lines = (line.strip() for line in Path(path).read_text("utf-8").splitlines())
    return [line for line in lines if len(line) >= SHORTEST and not line.startswith("=")][:count]


def abreast(model, threads, **options):
    llm = LLM(model, device="cpu", num_threads=threads, **options)
    return lambda texts: np.array(
        [it.outputs.embedding for it in llm.embed(texts, truncate_prompt_tokens=-1, use_tqdm=False)]
    )


def onnx_runtime(path, reference, threads):
    """For a model that takes the mean and normalizes it."""
    import onnxruntime
    from tokenizers import Tokenizer

    onnxruntime.disable_telemetry_events()
    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads = threads
    session = onnxruntime.InferenceSession(path, settings, providers=["CPUExecutionProvider"])
    tokenizer = Tokenizer.from_str(reference.tokenizer.backend_tokenizer.to_str())
    tokenizer.no_padding()
    tokenizer.enable_truncation(reference.max_seq_length)

    def embed(texts, batch_size):
        rows = [it.ids for it in tokenizer.encode_batch_fast(texts)]
        order, vectors = np.argsort([len(it) for it in rows]), [None] * len(rows)
        for start in range(0, len(rows), batch_size):
            own = order[start : start + batch_size]
            ids, mask = np.zeros((2, len(own), len(rows[own[-1]])), np.int64)
            for place, index in enumerate(own):
                ids[place, : len(rows[index])], mask[place, : len(rows[index])] = rows[index], 1
            states = session.run(None, {"input_ids": ids, "attention_mask": mask, "token_type_ids": 0 * ids})[0]
            for place, index in enumerate(own):
                vectors[index] = states[place, : len(rows[index])].sum(0)
        return np.array(vectors) / np.linalg.norm(vectors, axis=1, keepdims=True)

    return embed


def timed(embed, texts):
    time.sleep(0.2)  # until the last engine's threads have stopped spinning
    began = time.perf_counter()
    vectors = embed(texts)
    return time.perf_counter() - began, vectors


def at_best_batch_size(embed, texts):
    """The sample has neighbours by length, so that its batches have as little padding as those of all the texts."""
    by_length = sorted(texts, key=len)
    sample = [it for part in (1, 3) for it in by_length[part * len(texts) // 4 :][: SAMPLE // 2]]
    embed(sample[:8], batch_size=4)
    seconds = {size: timed(functools.partial(embed, batch_size=size), sample)[0] for size in BATCH_SIZES}
    return (best := min(seconds, key=seconds.get)), functools.partial(embed, batch_size=best)


def engines(args, texts):
    """By name: the batch size, and a function from texts to their embeddings."""
    import torch
    from sentence_transformers import SentenceTransformer

    torch.set_num_threads(args.num_threads)
    reference = SentenceTransformer(args.model, device="cpu")
    peers = {REFERENCE: reference.encode}
    if args.bfloat16:
        narrow = SentenceTransformer(args.model, device="cpu", model_kwargs={"dtype": torch.bfloat16})
        peers["sentence-transformers, bfloat16"] = narrow.encode
    for name, file in (("float32", "model.onnx"), ("int8", "model_quantized.onnx")):
        path = hf_hub_download(args.onnx, f"onnx/{file}")
        peers[f"ONNX Runtime, {name}"] = onnx_runtime(path, reference, args.num_threads)
    own = {"default (16 bits)": {}, "float32": {"dtype": "float32"}, "int8": {"quantization": "int8"}}
    found = {name: at_best_batch_size(embed, texts) for name, embed in peers.items()}
    return found | {f"Abreast, {name}": ("", abreast(args.model, args.num_threads, **it)) for name, it in own.items()}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", help="a UTF-8 file with a paragraph on each line, such as WikiText-2's wiki.test.raw")
    parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--onnx", default="Xenova/all-MiniLM-L6-v2", help="the repository of the model's ONNX files")
    parser.add_argument("--bfloat16", action="store_true", help="also time sentence-transformers in bfloat16")
    for name, default in {"paragraphs": 1000, "rounds": 3, "num-threads": default_threads()}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    args = parser.parse_args()
    texts = read_paragraphs(args.text, args.paragraphs)
    found = engines(args, texts)
    for _, embed in found.values():
        embed(texts[:16])
    rounds = [{name: timed(embed, texts) for name, (_, embed) in found.items()} for _ in range(args.rounds)]

    print(f"| {len(texts)} paragraphs, {args.num_threads} threads | batch | paragraphs/s | ratio | its range | error |")
    print("|---|---|---|---|---|---|")
    for name, (batch, _) in found.items():
        speed = len(texts) / statistics.median(it[name][0] for it in rounds)
        ratios = [it[REFERENCE][0] / it[name][0] for it in rounds]
        error = np.abs(rounds[0][name][1] - rounds[0][REFERENCE][1]).max()
        spread = f"{min(ratios):.2f} to {max(ratios):.2f}"
        print(f"| {name} | {batch} | {speed:.0f} | {statistics.median(ratios):.2f} | {spread} | {error:.1e} |")


if __name__ == "__main__":
    main()
