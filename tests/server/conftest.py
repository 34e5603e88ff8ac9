import pytest

from support.encoders import write_cross_encoder, write_encoder
from support.server import serving


@pytest.fixture(scope="module")
def server(tiny):
    with serving(tiny) as client:
        yield client


@pytest.fixture(scope="session")
def three(tiny, tmp_path_factory):
    """A model of each task, by its name."""
    embedder, reranker = (tmp_path_factory.mktemp(it) for it in ("embedder", "reranker"))
    return {"tiny": tiny, "embedder": write_encoder(embedder), "reranker": write_cross_encoder(reranker)}
