import os
import shutil
from pathlib import Path

import pytest

from support.checkpoints import write_checkpoint


def pytest_addoption(parser):
    parser.addoption("--device", default="cpu", help="where the torch backend runs; `make gpu-check` gives cuda")


def pytest_configure(config):
    if config.getoption("--device").startswith("cuda"):
        import torch

        if not torch.cuda.is_available():
            raise pytest.UsageError(f"torch {torch.__version__} sees no GPU, so there is nothing to check here.")


@pytest.fixture(scope="session", autouse=True)
def private_kernel_cache(tmp_path_factory):
    os.environ["ABREAST_CACHE_DIR"] = str(tmp_path_factory.mktemp("kernels"))


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """A random Llama: 260 byte-level tokens in 320 rows, a chat template, two shards and an index."""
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
