import pytest

from tests.helpers.public_data import serve_downloads


@pytest.fixture
def server():
    with serve_downloads() as server:
        yield server
