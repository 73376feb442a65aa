import pytest

from benchmarks.redis_server import PROGRAM, StoreServer


@pytest.fixture
def store():
    if PROGRAM is None:
        pytest.skip("it needs redis-server or valkey-server on the PATH")
    with StoreServer() as server:
        yield server
