"""Triton kernels, each beside the function that launches it. Importing this registers them. Nothing else needs Triton.

No kernel is specialised on a number that changes from step to step, so the self-test compiles all that will run.
All sums are in float32, and ``tl.dot`` is told not to round float32 inputs to TF32.
"""

import importlib
import os
import pkgutil

os.environ.setdefault("TRITON_DEFAULT_FP_FUSION", "1")  # Triton's default up to 3.9, which warns unless it is named
# On ROCm, Triton would compile one kernel for tensors under 2 GiB and another for larger ones, such as a real KV cache.
os.environ.setdefault("AMDGCN_USE_BUFFER_OPS", "0")
for _module in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_module.name}")
