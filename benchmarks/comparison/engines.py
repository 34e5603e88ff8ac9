"""One engine in a process of its own, which measures a cell whenever its name comes on stdin."""

import json
import os
import random
import statistics
import sys
import time
from pathlib import Path

from comparison.cells import CELLS, DEEP, DENSE, SMALL

_LEAST_SECONDS = 0.7
"""A cell that is quicker is repeated."""
_WARM_UP_STEPS, _WARM_UP_TOKENS = 4, 128


def tokens(count):
    return random.choices(range(100, 30_000), k=count)


def timed(action, *arguments):
    began = time.perf_counter()
    action(*arguments)
    return time.perf_counter() - began


class Abreast:
    """With the model's default sampling. Decoding is timed step by step, and its context stays in the prefix cache."""

    def __init__(self, path, precision, threads):
        import abreast

        options = {"device": "cpu", "num_threads": threads, "speculative_config": False, "max_num_seqs": 16}
        options |= {"max_model_len": 1024 if path.endswith(SMALL) else CELLS[DEEP].tokens + 128}
        options |= {"quantization": precision if precision.startswith("int") else None}
        if os.path.isfile(path):  # the file has no tokenizer and no generation config, and its folder has both
            options |= {"tokenizer": (folder := Path(path).parents[1] / DENSE)}
            options["override_generation_config"] = json.loads((folder / "generation_config.json").read_text())
        self.llm, self.contexts = abreast.LLM(path, **options), {}

    def seconds(self, streams, depth, steps):
        from speeds import seconds_of_steps

        params = self.llm.get_default_sampling_params()
        params.max_tokens, params.ignore_eos = steps + 4 if streams else 1, True
        if not streams:
            return timed(lambda: self.llm.generate([tokens(depth)], params, use_tqdm=False))
        if (streams, depth) not in self.contexts:
            self.contexts[streams, depth] = [tokens(depth) for _ in range(streams)]
        contexts, first = self.contexts[streams, depth], params.clone()
        first.max_tokens = 1
        self.llm.generate(contexts, first, use_tqdm=False)  # so that all streams begin in one step
        return seconds_of_steps(self.llm, [it + tokens(1) for it in contexts], params, steps)


class LlamaCpp:
    """Its bare llama_decode, with no sampling, and the better of flash attention on and off."""

    def __init__(self, path, precision, threads):
        import families_llama_cpp

        self.engine, self.flash = families_llama_cpp.LlamaCpp(path, threads), {}

    def seconds(self, streams, depth, steps):
        if (streams, depth) not in self.flash:
            trial = min(depth, 1024) if streams else _WARM_UP_TOKENS, min(steps, 2 * _WARM_UP_STEPS)
            self.flash[streams, depth] = min((0, 1), key=lambda it: self.engine.seconds(streams, it, *trial))
        return self.engine.seconds(streams, self.flash[streams, depth], depth, steps)


class ByCalls:
    """A greedy engine with a prefix cache. Decoding is the time that the reply adds to a call."""

    def __init__(self):
        self.contexts = {}

    def seconds(self, streams, depth, steps):
        def call(reply):
            return timed(self.generate, [context + tokens(1) for context in self.contexts[streams, depth]], reply)

        if not streams:
            return timed(self.generate, [tokens(depth)], 1)
        if (streams, depth) not in self.contexts:
            self.contexts[streams, depth] = [tokens(depth) for _ in range(streams)]
            call(1)
        before, whole, after = call(1), call(steps + 1), call(1)
        return whole - min(before, after)  # a stall in a short call would flatter the engine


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
        static = texts[0][:-1] if len(texts[0]) < CELLS["prefill"].tokens else []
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

    def seconds(self, streams, depth, steps):
        if not streams:
            return timed(self.forward, [tokens(depth)])
        if (streams, depth) not in self.caches:
            self.caches[streams, depth] = self.forward([tokens(depth)])
            self.caches[streams, depth].batch_repeat_interleave(streams)
        cache = self.caches[streams, depth]
        cache.crop(depth)
        return sum(timed(self.forward, [tokens(1)] * streams, cache) for _ in range(steps))


ENGINES = {
    "Abreast": Abreast,
    "llama.cpp": LlamaCpp,
    "OpenVINO GenAI": OpenVino,
    "CTranslate2": CTranslate2,
    "transformers": Transformers,
}


def serve(name, path, precision, threads):
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # some engines print
    engine, warm = ENGINES[name](path, precision, int(threads)), set()
    print("ready", file=answers, flush=True)
    for line in sys.stdin:
        streams, depth, steps = cell = CELLS[line.strip()]
        if cell not in warm and name != "llama.cpp":  # which warms up as it chooses its attention
            engine.seconds(streams, depth, min(steps, _WARM_UP_STEPS))
            warm.add(cell)
        times = []
        while sum(times) < _LEAST_SECONDS:
            times.append(engine.seconds(*cell))
        time.sleep(0.2)  # its threads stop spinning
        print((streams * steps or depth) / statistics.median(times), file=answers, flush=True)


if __name__ == "__main__":
    serve(*sys.argv[1:])
