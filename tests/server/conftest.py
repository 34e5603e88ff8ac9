import pytest

from support.server import serving


@pytest.fixture(scope="module")
def server(tiny):
    with serving(tiny) as client:
        yield client
