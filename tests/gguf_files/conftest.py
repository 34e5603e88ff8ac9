import pytest

from support.gguf_files import random_model, write


@pytest.fixture
def parts(tmp_path_factory):
    """The metadata and the tensors of a small Llama, to change."""
    return random_model("llama", tmp_path_factory.mktemp("fixture"))


@pytest.fixture
def file(parts, tmp_path):
    return write(tmp_path / "tiny-Q4_K_M.gguf", *parts)


@pytest.fixture(autouse=True)
def store(tmp_path, monkeypatch):
    """Of Ollama, so that no test reads a real one."""
    monkeypatch.setenv("OLLAMA_MODELS", str(tmp_path / "ollama"))
    return tmp_path / "ollama"
