import contextlib
import importlib.util
import os
import shutil
import signal
from dataclasses import replace
from pathlib import Path

import pytest

from support.interpreter import define_kernels


def pytest_addoption(parser):
    parser.addoption("--device", default="cpu", help="where the torch backend runs; `make gpu-check` gives cuda")


def pytest_configure(config):
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell starts a background job with it ignored
    os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")  # torch's idle threads would spin on the other worker's core
    if config.getoption("--device").startswith("cuda"):
        import torch

        if not torch.cuda.is_available():
            raise pytest.UsageError(f"torch {torch.__version__} sees no GPU, so there is nothing to check here.")
    elif importlib.util.find_spec("triton"):
        define_kernels()


def pytest_collection_modifyitems(items):
    """The folders with the longest files go first, so that the workers finish together."""
    items.sort(key=lambda item: item.path.parent.name not in ("cuda", "models", "ranks", "real"))


@pytest.fixture
def gpu(pytestconfig, monkeypatch):
    """The device of the Triton kernels: a real GPU, or the CPU under Triton's interpreter."""
    pytest.importorskip("triton")
    if (device := pytestconfig.getoption("--device")) == "cpu":
        monkeypatch.setenv("TRITON_INTERPRET", "1")
    return device


@pytest.fixture(scope="session", autouse=True)
def disk_cache_of_this_run(pytestconfig, tmp_path_factory):
    """Packed weights and converted files are private to the run. Compiled kernels outlive it, in pytest's cache.

    Sharing them is safe, since a kernel is found by a hash of its source and checksummed when it is read.
    """
    base = tmp_path_factory.getbasetemp()
    root = (base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / "cache"
    root.mkdir(exist_ok=True)
    os.environ["ABREAST_CACHE_DIR"] = str(root)
    # Another worker may have made the link, or the checkout may be read-only.
    with contextlib.suppress(OSError):
        if hasattr(pytestconfig, "cache"):
            (root / "kernels").symlink_to(pytestconfig.cache.mkdir("kernels"))
    return root


@pytest.fixture
def empty_disk_cache(disk_cache_of_this_run, tmp_path, monkeypatch):
    """A cache folder for one test, with no weights in it. The kernels are still shared, so do not delete them."""
    root, kernels = tmp_path / "cache", disk_cache_of_this_run / "kernels"
    root.mkdir()
    kernels.mkdir(exist_ok=True)
    (root / "kernels").symlink_to(kernels)
    monkeypatch.setenv("ABREAST_CACHE_DIR", str(root))
    return root


@pytest.fixture
def keep(monkeypatch):
    """Makes a tiny model keep only a share of its weights, and stream the rest in several pieces a matrix."""
    from abreast.backends.cpu.weights import packing
    from abreast.runner import start as starting

    plan, share = starting.plan_memory, [1.0]
    monkeypatch.setattr(packing, "PIECE_BYTES", 16_000)
    monkeypatch.setattr("abreast.backends.cpu.weights.packed.MIB", 0)
    monkeypatch.setattr(
        starting,
        "plan_memory",
        lambda *given: replace(made := plan(*given), limits=replace(made.limits, resident=share[0])),
    )
    return lambda value: share.insert(0, value)


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """A random Llama: 260 byte-level tokens in 320 rows, a chat template, two shards and an index."""
    from support.checkpoints import write_checkpoint

    return write_checkpoint(tmp_path_factory.mktemp("tiny"))


@pytest.fixture
def folder(tiny, tmp_path):
    """A copy of it, to damage."""
    return Path(shutil.copytree(tiny, tmp_path / "model"))


@pytest.fixture(scope="session")
def llm(tiny):
    from abreast import LLM

    with LLM(tiny, device="cpu") as loaded:
        yield loaded
