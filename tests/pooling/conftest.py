import shutil

import pytest

from abreast import LLM

from support.encoders import write_cross_encoder, write_encoder


@pytest.fixture(scope="session")
def bert(tmp_path_factory):
    """With none of the files of sentence-transformers."""
    return write_encoder(tmp_path_factory.mktemp("bert"))


@pytest.fixture
def copy(bert, tmp_path):
    return shutil.copytree(bert, tmp_path / "model")


@pytest.fixture(scope="session")
def cross_encoder(tmp_path_factory):
    return write_cross_encoder(tmp_path_factory.mktemp("cross"))


@pytest.fixture(scope="session")
def embedder(bert):
    with LLM(bert, device="cpu") as llm:
        yield llm


@pytest.fixture(scope="session")
def reranker(cross_encoder):
    with LLM(cross_encoder, device="cpu") as llm:
        yield llm
