"""Who may call, and what a call may take."""

import socket
from concurrent.futures import ThreadPoolExecutor

import httpx
import psutil
import pytest
from starlette.testclient import TestClient
from websockets.exceptions import InvalidStatus
from websockets.sync.client import connect

from benchmarks.servers import asgi, demo, running
from demo_app.web.app import create_app
from limits_middleware import limits
from tests.support.demo import until


def served(server, host, **headers):
    """Whether it is, on HTTP, MCP and the WebSocket, which must agree."""
    headers["origin"] = f"http://{host}"
    listing = {"jsonrpc": "2.0", "id": 1, "method": "tools/list"}
    with httpx.Client(base_url=server.url, headers={"host": host, **headers}) as http:
        answers = {http.get("/status").is_success, http.post("/mcp", json=listing).is_success}
    with socket.create_connection(("127.0.0.1", server.port)) as tcp:
        try:
            connect(f"ws://{host}/ws", sock=tcp, additional_headers=headers).close()
            answers.add(True)
        except InvalidStatus:
            answers.add(False)
    [answer] = answers
    return answer


def test_on_loopback_it_answers_only_to_its_own_names(server, tmp_path):
    for host in ("localhost:8000", "127.0.0.1", "[::1]:8000"):
        assert served(server, host)
    for host in ("evil.example", "localhost.evil.example:8000", "127.0.0.1.evil.example"):
        assert not served(server, host)
    env = {"LIMITS_DEMO": f'{{"db": "{tmp_path / "other.db"}"}}'}
    with running(asgi("uvicorn", "demo_app.web.app:from_environment", "--factory"), env) as other:
        assert (served(other, "localhost"), served(other, "evil.example")) == (True, False)


def test_a_token_and_another_name(tmp_path):
    with running(
        demo(tmp_path / "memory.db", "--token", "s3cret", "--allow-host", "Memory.Example")
    ) as server:
        assert served(server, "memory.example:443", authorization="bearer s3cret")
        assert not served(server, "other.example", authorization="Bearer s3cret")
        for given in ({}, {"authorization": "Bearer s3cre"}, {"authorization": "Basic s3cret"}):
            assert not served(server, "localhost", **given)
        statuses = [
            httpx.get(server.url + path).status_code for path in ("/", "/health", "/export")
        ]
        assert statuses == [200, 200, 401]


def test_workers_end_with_their_parent(tmp_path):
    with running(demo(tmp_path / "memory.db", "--workers", 2)) as server:
        until(lambda: server.log.count("startup complete") == 2)
        children = psutil.Process(server.process.pid).children()
        server.process.kill()

        def has_ended(child):
            try:
                return child.status() == psutil.STATUS_ZOMBIE
            except psutil.NoSuchProcess:
                return True

        until(lambda: all(map(has_ended, children)))


@pytest.mark.parametrize(
    ("name", "arguments", "cost"),
    [
        ("compile_context", {"fragments": [{"path": "a"}] * 64}, 64 * limits.INGEST_FILE_COST),
        ("compile_transcript", {"path": "a"}, limits.TRANSCRIPT_COST),
        ("compile_transcript", {"transcript": "User: hi"}, limits.TRANSCRIPT_COST),
    ],
)
def test_files_and_transcripts_are_charged_to_the_budget(
    open_memory, tmp_path, name, arguments, cost
):
    (tmp_path / "root" / "a").write_text("a note")
    memory = open_memory(DEFAULT_BUDGET="2 GiB")
    # The call waits for our write, with its cost taken.
    with (
        TestClient(create_app(memory)) as http,
        ThreadPoolExecutor(1) as pool,
        memory.context.database.write(own=True),
    ):
        pool.submit(http.post, f"/{name}", json={"query": "q", "token_budget": 0, **arguments})
        until(lambda: http.get("/limits").json()["budget"]["in_use"] >= cost)
