"""What a rehearsal leaves out of a start, which would take the interpreter minutes. tests/cuda covers it."""

from abreast.backends.cuda.executor import GpuExecutor
from abreast.backends.cuda.self_test import SelfTest
from abreast.backends.torch.table import KERNELS, SAMPLING


def spare_the_interpreter():
    def unchecked(test, stages):
        return {SAMPLING, *(kernel.name for kernel in KERNELS)} if test._real.table.available else set()

    SelfTest.choose, GpuExecutor._run_worst_step = unchecked, lambda *_: None
