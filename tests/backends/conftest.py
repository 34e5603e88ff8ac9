import pytest

from abreast.backends.cpu.backend import CpuBackend
from abreast.backends.cpu.compiler.target import PORTABLE, Target
from abreast.backends.cuda.backend import GpuBackend
from abreast.backends.cuda.fusion import KERNELS
from abreast.backends.cuda.probe import Probe
from abreast.backends.cuda.wishes import Wishes
from abreast.backends.torch.backend import TorchBackend

from support.programs import LIMITS, MemoryWeights


def pytest_generate_tests(metafunc):
    if "kind" in metafunc.fixturenames:
        on_cpu = metafunc.config.getoption("--device") == "cpu"
        metafunc.parametrize("kind", ["cpu", "portable", "torch", "triton"] if on_cpu else ["torch", "triton"])


@pytest.fixture
def slow(kind, pytestconfig):
    """Triton's interpreter runs each tile in Python, so it gets fewer of them."""
    return kind == "triton" and pytestconfig.getoption("--device") == "cpu"


@pytest.fixture
def start(kind, pytestconfig, request, monkeypatch):
    """Loads a builder's program on each backend in turn. Returns the backend and its weights."""
    backends = []

    def load(builder, dtype="f32", given=None, sampleable=None, limits=LIMITS, source=None):
        program = builder.program(limits.context)
        weights = source(program) if source else MemoryWeights(program, dtype, given)
        sampleable = sampleable or program.logits.width
        if kind == "torch":
            backend = TorchBackend(program, weights, sampleable, pytestconfig.getoption("--device"), "float32", None)
        elif kind == "triton":
            # Without the start-up's own checks, which would hide a wrong kernel behind the plain op.
            monkeypatch.setattr(Probe, "choose", lambda *_: KERNELS)
            monkeypatch.setattr(GpuBackend, "_prove", lambda *_: None)
            arguments = program, weights, sampleable, request.getfixturevalue("gpu"), "float32", None
            backend = GpuBackend(*arguments, wishes=Wishes(graphs=False))
        else:
            backend = CpuBackend(program, weights, sampleable, 3, Target.host() if kind == "cpu" else PORTABLE)
        backends.append(backend)
        backend.load(limits)
        return backend, weights

    yield load
    for backend in backends:
        backend.close()
