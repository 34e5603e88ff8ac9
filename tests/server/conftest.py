import pytest

from support.server import serving


@pytest.fixture(scope="module")
def server(tiny):
    with serving(tiny, {"dtype": "float32"}) as client:
        yield client
