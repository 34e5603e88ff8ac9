"""One engine in a process of its own, which measures a cell whenever its name comes on stdin.

Each keeps the context of its decoding cells, so that only the first round computes it.
"""

import ctypes
import json
import os
import random
import statistics
import sys
import time

from comparison.cells import CACHED, DECODES, DEPTH, PREFILL, PROMPT, REPLY


def tokens(count):
    return random.choices(range(100, 30_000), k=count)


def timed(action, *arguments):
    began = time.perf_counter()
    action(*arguments)
    return time.perf_counter() - began


class ByCalls:
    """An engine with a prefix cache. Decoding is the time that the reply adds to a call."""

    def __init__(self):
        self.contexts = {}

    def prefill(self):
        return timed(self.generate, [tokens(PROMPT)], 1)

    def decode(self, streams, depth):
        def call(reply):
            return timed(self.generate, [context + tokens(1) for context in self.contexts[streams, depth]], reply)

        if (streams, depth) not in self.contexts:
            self.contexts[streams, depth] = [tokens(depth) for _ in range(streams)]
            call(1)
        before, whole, after = call(1), call(REPLY + 1), call(1)
        return whole - min(before, after)  # a stall in a short call would flatter the engine


class Abreast(ByCalls):
    def __init__(self, path, precision, threads):
        import abreast

        super().__init__()
        with open(f"{path}/config.json") as file:
            shape = json.load(file)
        kv_width = shape["hidden_size"] // shape["num_attention_heads"] * shape["num_key_value_heads"]
        self.params = abreast.SamplingParams
        self.llm = abreast.LLM(
            path,
            device="cpu",
            num_threads=threads,
            quantization=None if precision == "16-bit" else precision,
            speculative_config=False,
            max_model_len=2 * DEPTH,
            kv_cache_memory_bytes=4 * kv_width * shape["num_hidden_layers"] * CACHED,
        )

    def generate(self, prompts, reply):
        self.llm.generate(prompts, self.params(temperature=0, max_tokens=reply, ignore_eos=True), use_tqdm=False)


class OpenVino(ByCalls):
    def __init__(self, path, precision, threads):
        import openvino_genai

        super().__init__()
        scheduler = openvino_genai.SchedulerConfig()
        scheduler.enable_prefix_caching, scheduler.cache_size, scheduler.max_num_batched_tokens = True, 1, 512
        settings = {"INFERENCE_NUM_THREADS": threads}
        self.pipeline = openvino_genai.ContinuousBatchingPipeline(path, scheduler, "CPU", settings)

    def generate(self, prompts, reply):
        import numpy
        import openvino
        import openvino_genai

        config = openvino_genai.GenerationConfig(max_new_tokens=reply, ignore_eos=True)
        # It reuses only whole blocks of a prompt that it has seen.
        results = self.pipeline.generate(
            [openvino.Tensor(numpy.array([it])) for it in prompts], [config] * len(prompts)
        )
        assert all(len(result.m_generation_ids[0]) == reply for result in results)


class CTranslate2(ByCalls):
    def __init__(self, path, precision, threads):
        import ctranslate2

        super().__init__()
        self.generator = ctranslate2.Generator(path, intra_threads=threads)
        with open(f"{path}/vocabulary.json") as file:
            self.words = json.load(file)

    def generate(self, prompts, reply):
        """It caches one prefix for a whole batch, and gives each stream a copy."""
        texts = [[self.words[token] for token in prompt] for prompt in prompts]
        static = texts[0][:-1] if len(texts[0]) > PROMPT else []
        lengths = {"max_length": reply, "min_length": reply, "include_prompt_in_result": False}
        results = self.generator.generate_batch([it[len(static) :] for it in texts], static_prompt=static, **lengths)
        assert all(len(result.sequences[0]) == reply for result in results)


class Transformers:
    """Its bare forward pass, in bfloat16 if the CPU has instructions for that, and else in float32."""

    def __init__(self, path, precision, threads):
        import torch
        import transformers

        torch.set_num_threads(threads)
        torch.set_grad_enabled(False)
        load = transformers.AutoModelForCausalLM.from_pretrained
        self.tensor, self.caches = torch.tensor, {}
        self.model = load(path, dtype=torch.bfloat16 if torch.cpu._is_avx512_bf16_supported() else torch.float32)

    def forward(self, rows, cache=None):
        return self.model(self.tensor(rows), past_key_values=cache, use_cache=True, logits_to_keep=1).past_key_values

    def prefill(self):
        return timed(self.forward, [tokens(PROMPT)])

    def decode(self, streams, depth):
        if (streams, depth) not in self.caches:
            self.caches[streams, depth] = self.forward([tokens(depth)])
            self.caches[streams, depth].batch_repeat_interleave(streams)
        cache = self.caches[streams, depth]
        cache.crop(depth)
        return sum(timed(self.forward, [tokens(1)] * streams, cache) for _ in range(REPLY))


class LlamaCpp:
    """Its bare llama_decode, with no sampling, and the better of flash attention on and off."""

    def __init__(self, path, precision, threads):
        import llama_cpp

        self.c, self.threads, self.contexts = llama_cpp, threads, {}
        llama_cpp.llama_backend_init()
        self.model = llama_cpp.llama_model_load_from_file(path.encode(), llama_cpp.llama_model_default_params())
        self.batch = llama_cpp.llama_batch_init(4096, 0, 1)

    def context(self, flash, streams, depth):
        if (key := (flash, streams, depth)) not in self.contexts:
            params = self.c.llama_context_default_params()
            params.n_threads = params.n_threads_batch = self.threads
            params.n_ctx, params.n_seq_max, params.flash_attn_type = streams * (depth + 256), streams, flash
            self.contexts[key] = context = self.c.llama_init_from_model(self.model, params)
            if depth:
                self.run(context, [(0, position) for position in range(depth)], False)
            for stream in range(1, streams):
                self.c.llama_memory_seq_cp(self.c.llama_get_memory(context), 0, stream, -1, -1)
        for stream in range(streams):
            self.c.llama_memory_seq_rm(self.c.llama_get_memory(self.contexts[key]), stream, depth, -1)
        return self.contexts[key]

    def run(self, context, places, all_logits):
        batch = self.batch
        batch.n_tokens = len(places)
        for row, ((stream, position), token) in enumerate(zip(places, tokens(len(places)), strict=True)):
            batch.token[row], batch.pos[row], batch.n_seq_id[row], batch.seq_id[row][0] = token, position, 1, stream
            batch.logits[row] = all_logits or row == len(places) - 1
        began = time.perf_counter()
        assert self.c.llama_decode(context, batch) == 0
        self.c.llama_synchronize(context)
        return time.perf_counter() - began

    def prefill(self):
        return min(self.run(self.context(flash, 1, 0), [(0, at) for at in range(PROMPT)], False) for flash in (0, 1))

    def decode(self, streams, depth):
        return min(
            sum(self.run(context, [(it, depth + step) for it in range(streams)], True) for step in range(REPLY))
            for context in [self.context(flash, streams, depth) for flash in (0, 1)]
        )


ENGINES = {
    "Abreast": Abreast,
    "llama.cpp": LlamaCpp,
    "OpenVINO GenAI": OpenVino,
    "CTranslate2": CTranslate2,
    "transformers": Transformers,
}


def quantize(source, target, precision):
    import llama_cpp

    params = llama_cpp.llama_model_quantize_default_params()
    params.ftype = getattr(llama_cpp, f"LLAMA_FTYPE_MOSTLY_Q{precision[-1]}_0")
    assert llama_cpp.llama_model_quantize(source.encode(), target.encode(), ctypes.byref(params)) == 0


def serve(name, path, precision, threads):
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # some engines print
    engine = ENGINES[name](path, precision, int(threads))
    for line in sys.stdin:
        cell, speeds, began = line.strip(), [], time.perf_counter()
        while time.perf_counter() < began + 0.7:
            if cell == PREFILL:
                speeds.append(PROMPT / engine.prefill())
            else:
                speeds.append(DECODES[cell][0] * REPLY / engine.decode(*DECODES[cell]))
        time.sleep(0.2)  # its threads stop spinning
        print(statistics.median(speeds), file=answers, flush=True)


if __name__ == "__main__":
    {"quantize": quantize, "serve": serve}[sys.argv[1]](*sys.argv[2:])
