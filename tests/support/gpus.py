"""Engines on the GPU's path. They are small, since Triton's interpreter runs each program of a launch in Python."""

from abreast import LLM

SMALL = {"backend": "torch", "dtype": "float32", "max_model_len": 96, "max_num_batched_tokens": 40, "max_num_seqs": 4}


def on_gpu(folder, gpu, **options):
    return LLM(folder, **SMALL | {"device": gpu} | options)
