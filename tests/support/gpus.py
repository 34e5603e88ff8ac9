"""Engines on the GPU's path. They are small, since Triton's interpreter runs each program of a launch in Python."""

from torch.utils._python_dispatch import TorchDispatchMode

from abreast import LLM

SMALL = {"backend": "torch", "dtype": "float32", "max_model_len": 96, "max_num_batched_tokens": 40, "max_num_seqs": 4}
SMALL |= {"max_tuning_seconds": 0}


def on_gpu(folder, gpu, **options):
    return LLM(folder, **SMALL | {"device": gpu} | options)


class Crossings(TorchDispatchMode):
    """Notes what would move data between the host and a GPU, or wait for one. The interpreter's own copies aside."""

    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, function, types, arguments=(), options=None):
        if function.__name__.partition(".")[0] in ("lift_fresh", "_local_scalar_dense", "item", "nonzero"):
            self.seen.append(function.__name__)
        return function(*arguments, **options or {})
