import pytest

from abreast.backends.cpu.backend import CpuBackend
from abreast.backends.cpu.target import PORTABLE, Target
from abreast.backends.torch.backend import TorchBackend

from support.programs import LIMITS, MemoryWeights


def pytest_generate_tests(metafunc):
    if "kind" in metafunc.fixturenames:
        on_cpu = metafunc.config.getoption("--device") == "cpu"
        metafunc.parametrize("kind", ["cpu", "portable", "torch"] if on_cpu else ["torch"])


@pytest.fixture
def start(kind, pytestconfig):
    """Loads a builder's program on each backend in turn. Returns the backend and its weights."""
    backends = []

    def load(builder, dtype="f32", given=None, sampleable=None, limits=LIMITS, source=None):
        program = builder.program(limits.context)
        weights = source(program) if source else MemoryWeights(program, dtype, given)
        sampleable = sampleable or program.logits.width
        if kind == "torch":
            backend = TorchBackend(program, weights, sampleable, pytestconfig.getoption("--device"), "float32", None)
        else:
            backend = CpuBackend(program, weights, sampleable, 3, Target.host() if kind == "cpu" else PORTABLE)
        backends.append(backend)
        backend.load(limits)
        return backend, weights

    yield load
    for backend in backends:
        backend.close()
