"""Triton kernels, each beside the function that launches it. Nothing else imports Triton.

No kernel is specialised on a number that changes from step to step, so the start-up probe compiles all that will run.
All sums are in float32, and ``tl.dot`` is told not to round float32 inputs to TF32.
"""

import os

os.environ.setdefault("TRITON_DEFAULT_FP_FUSION", "1")  # Triton's default up to 3.9, which warns unless it is named
