from contextlib import ExitStack

import pytest
from starlette.testclient import TestClient

from benchmarks.servers import demo, running
from demo_app.service import Memory
from demo_app.web.app import create_app


@pytest.fixture
def open_memory(tmp_path):
    """A store with some limits changed. Its ingest root is ``tmp_path / "root"``."""

    def open_memory(db="memory.db", embedder=None, **limits):
        memory = Memory(
            tmp_path / db, ingest_roots=[tmp_path / "root"], embedder=embedder, limits=limits
        )
        return stack.enter_context(memory)

    (tmp_path / "root").mkdir()
    with ExitStack() as stack:
        yield open_memory


@pytest.fixture
def memory(open_memory):
    return open_memory()


@pytest.fixture
def open_http(open_memory):
    with ExitStack() as stack:
        yield lambda **limits: stack.enter_context(TestClient(create_app(open_memory(**limits))))


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("demo")
    (folder / "note.txt").write_text("a note")
    with running(demo(folder / "memory.db", "--ingest-root", folder)) as started:
        yield started
        assert "Traceback" not in started.log
