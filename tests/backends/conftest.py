import pytest

from abreast.backends.base import Shard
from abreast.backends.cpu.compiler.target import PORTABLE, Target
from abreast.backends.cpu.executor import CpuExecutor
from abreast.options.config import EngineConfig

from support.programs import LIMITS, MemoryWeights


def pytest_generate_tests(metafunc):
    if "kind" in metafunc.fixturenames:
        on_cpu = metafunc.config.getoption("--device") == "cpu"
        costly = [pytest.param(kind, marks=pytest.mark.slow) for kind in ("portable", "triton")]
        metafunc.parametrize("kind", ["cpu", "torch", *costly] if on_cpu else ["torch", "triton"])


@pytest.fixture
def slow(kind, pytestconfig):
    """Triton's interpreter runs each tile in Python, so it gets fewer of them."""
    return kind == "triton" and pytestconfig.getoption("--device") == "cpu"


@pytest.fixture
def start(kind, pytestconfig, request):
    """Loads a builder's program on each backend in turn. Returns the backend and its weights."""
    backends = []

    def load(builder, dtype="f32", given=None, sampleable=None, limits=LIMITS, source=None):
        program = builder.program(limits.context)
        weights = source(program) if source else MemoryWeights(program, dtype, given)
        shard = Shard(program, weights, sampleable or program.logits.width)
        config = EngineConfig("made by hand", dtype="float32", enforce_eager=True)
        if kind == "torch":
            from abreast.backends.torch.executor import TorchExecutor

            backend = TorchExecutor(shard, config, pytestconfig.getoption("--device"))
        elif kind == "triton":
            from abreast.backends.cuda.executor import ALL_KERNELS, GpuExecutor

            # Without the self-test, which would hide a wrong kernel behind the plain op.
            backend = GpuExecutor(shard, config, request.getfixturevalue("gpu"), ALL_KERNELS)
        else:
            backend = CpuExecutor(shard, 3, Target.host() if kind == "cpu" else PORTABLE)
        backends.append(backend)
        backend.load(limits)
        return backend, weights

    yield load
    for backend in backends:
        backend.close()
