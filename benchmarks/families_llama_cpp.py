"""llama.cpp's side of families.py. It runs in the peers' environment."""

import ctypes
import json
import os
import random
import sys
import time
from pathlib import Path

PROMPT, DEPTH, STEPS = 512, 128, 32
CELLS = {"prefill": 0, "1 stream": 1, "16 streams": 16}
"""The streams that decode in each."""
_MXFP4 = 39


def convert(tree, folder, target, layout):
    """With llama.cpp's own converter, and no tokenizer. The "fused" layout joins layers that read the same inputs."""
    sys.path[:0] = tree, f"{tree}/gguf-py"
    import gguf
    import torch
    from conversion import get_model_class

    config = json.loads((Path(folder) / "config.json").read_text())
    kind = get_model_class(config["architectures"][0])

    def no_tokenizer(model):
        model._set_vocab_none()
        model.gguf_writer.add_vocab_size(config["vocab_size"])
        if config.get("q_lora_rank", 0) is None:  # llama.cpp knows DeepSeek-V2-Lite by its number of layers
            model.gguf_writer.add_q_lora_rank(0)

    kind.set_vocab, kind.no_mtp = no_tokenizer, True
    fused = {
        "fuse_qkv": True,
        "fuse_gate_up_exps": gguf.MODEL_TENSOR.FFN_GATE_UP_EXP in gguf.MODEL_TENSORS[kind.model_arch],
    }
    with torch.inference_mode():
        kind(Path(folder), gguf.LlamaFileType.MOSTLY_F16, Path(target), **(fused if layout == "fused" else {})).write()


def quantize(source, target, name, experts):
    """Experts that are stored in MXFP4 stay so."""
    import llama_cpp

    params = llama_cpp.llama_model_quantize_default_params()
    params.ftype = getattr(llama_cpp, f"LLAMA_FTYPE_MOSTLY_{name}")
    override = llama_cpp.llama_cpp.llama_model_tensor_override
    kept = (override * 2)(override(rb"_exps\.weight", _MXFP4))
    if experts == "mxfp4":
        params.tt_overrides = kept
    assert llama_cpp.llama_model_quantize(source.encode(), target.encode(), ctypes.byref(params)) == 0


class LlamaCpp:
    """Its bare llama_decode, with no sampling. Recurrent state cannot be rewound, so a run starts from nothing."""

    def __init__(self, path, threads):
        import llama_cpp

        self.c, self.threads = llama_cpp, threads
        llama_cpp.llama_backend_init()
        self.model = llama_cpp.llama_model_load_from_file(path.encode(), llama_cpp.llama_model_default_params())
        assert self.model, f"llama.cpp cannot load {path}"
        self.vocabulary = llama_cpp.llama_vocab_n_tokens(llama_cpp.llama_model_get_vocab(self.model))
        self.batch, self.contexts = llama_cpp.llama_batch_init(PROMPT, 0, 1), {}

    def context(self, streams, flash, depth=DEPTH):
        if (key := (streams, flash, depth)) not in self.contexts:
            params = self.c.llama_context_default_params()
            params.n_threads = params.n_threads_batch = self.threads
            params.n_ctx, params.n_seq_max = streams * (depth + 128) or PROMPT, max(streams, 1)
            params.flash_attn_type, params.swa_full = flash, False
            self.contexts[key] = self.c.llama_init_from_model(self.model, params)
        return self.contexts[key]

    def run(self, context, places, all_logits):
        batch = self.batch
        batch.n_tokens = len(places)
        for row, (stream, position) in enumerate(places):
            batch.token[row], batch.pos[row] = random.randrange(self.vocabulary), position
            batch.n_seq_id[row], batch.seq_id[row][0] = 1, stream
            batch.logits[row] = all_logits or row == len(places) - 1
        began = time.perf_counter()
        assert self.c.llama_decode(context, batch) == 0
        self.c.llama_synchronize(context)
        return time.perf_counter() - began

    def seconds(self, streams, flash, depth, steps):
        """Of the steps; or with no streams, of a prompt of ``depth`` tokens. A long context is kept."""
        is_kept = depth > PROMPT and (streams, flash, depth) in self.contexts
        memory = self.c.llama_get_memory(context := self.context(streams, flash, depth))
        if is_kept:
            assert self.c.llama_memory_seq_rm(memory, 0, depth, -1)
        else:
            self.c.llama_memory_clear(memory, False)
            chunks = (range(start, min(depth, start + PROMPT)) for start in range(0, depth, PROMPT))
            prefill = sum(self.run(context, [(0, position) for position in chunk], False) for chunk in chunks)
            if not streams:
                return prefill
        for stream in range(1, streams):
            self.c.llama_memory_seq_cp(memory, 0, stream, -1, -1)
        # The first step copies the shared state, and builds the graph.
        times = [self.run(context, [(it, depth + step) for it in range(streams)], True) for step in range(1 + steps)]
        return sum(times[1:])

    def speed(self, streams, flash):
        return (streams * STEPS or PROMPT) / self.seconds(streams, flash, DEPTH if streams else PROMPT, STEPS)


def load(path):
    """Shows that it runs."""
    engine = LlamaCpp(path, 1)
    engine.run(engine.context(16, 0), [(0, 0), (1, 0)], True)


def logits(path, arrays):
    """Replaces a file of windows of token ids with the logits of their second halves, less the last of each."""
    import llama_cpp
    import numpy as np

    windows, rows = np.load(arrays), []
    engine = llama_cpp.Llama(path, n_ctx=windows.shape[1], logits_all=True)
    for ids in windows.tolist():
        engine.reset()
        engine.eval(ids)
        rows.append(engine.scores[len(ids) // 2 : len(ids) - 1].copy())
    np.save(arrays, np.concatenate(rows))


def serve(path, threads):
    """Answers a line with the streams and whether to use flash attention by the tokens a second."""
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # it prints
    engine = LlamaCpp(path, int(threads))
    for line in sys.stdin:
        speed = engine.speed(*map(int, line.split()))
        time.sleep(0.2)  # its threads stop spinning
        print(speed, file=answers, flush=True)


if __name__ == "__main__":
    {it.__name__: it for it in (convert, quantize, load, logits, serve)}[sys.argv[1]](*sys.argv[2:])
