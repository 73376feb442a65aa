"""Counts that last, and that workers share: the file."""

import asyncio
import multiprocessing
import os
import signal
import sqlite3
from collections import Counter
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import closing

import anyio
import httpx
import pytest
from fastapi import FastAPI
from fastapi.testclient import TestClient

from benchmarks.servers import asgi, running
from limits_middleware import LimitsMiddleware, Policy, machine, protect
from tests.support.guarded import until
from tests.support.harness import COMMAND, Spy, call

ME = "127.0.0.1"
SERVICE = """
from fastapi import FastAPI
from limits_middleware import LimitsMiddleware, Policy, protect

policy = Policy(quota=["3/month", "9/minute"])
app = protect(FastAPI(), policy)
admin = LimitsMiddleware(FastAPI(), policy)
for path in PATHS:
    app.get(path)(lambda: "ok")
    admin.app.get(path)(lambda: "ok")
"""


def statuses_of_a_run(folder, state, command, paths=("/work",), times=2):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "main.py").write_text(SERVICE.replace("PATHS", repr(paths)))
    with running(command, {"XDG_STATE_HOME": str(state)}, cwd=folder) as server:
        return [httpx.get(f"{server.url}/work").status_code for _ in range(times)], server.log


def test_a_month_outlasts_deploys_with_no_setting_and_other_services_count_apart(tmp_path):
    state = tmp_path / "state"
    statuses, log = statuses_of_a_run(tmp_path / "releases/1", state, asgi("uvicorn", "main:app"))
    [file] = state.glob("*/*.sqlite")
    assert statuses == [200, 200]
    assert f"quota counts are kept in {file}" in log
    assert (file.stat().st_mode & 0o777, file.parent.stat().st_mode & 0o777) == (0o600, 0o700)
    assert not any(ME.encode() in one.read_bytes() for one in file.parent.iterdir())

    workers = asgi("gunicorn", "main:app", "--workers", "2")
    assert statuses_of_a_run(tmp_path / "releases/2", state, workers, ("/new", "/work"))[0] == [
        200,
        429,
    ]
    for folder, app in (("releases/2", "main:admin"), ("other", "main:app")):
        assert statuses_of_a_run(tmp_path / folder, state, asgi("uvicorn", app))[0] == [200, 200]


@pytest.mark.parametrize("server", ["granian", "hypercorn", "daphne"])
def test_it_outlasts_a_restart_on_any_server(server, tmp_path):
    command = asgi(server, "main:admin")
    runs = [statuses_of_a_run(tmp_path, tmp_path / "state", command)[0] for _ in range(2)]
    assert runs == [[200, 200], [200, 429]]


def test_with_no_home_to_write_to_it_uses_a_private_temporary_folder(tmp_path, monkeypatch):
    (tmp_path / "a file").touch()
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    _, log = statuses_of_a_run(tmp_path, tmp_path / "a file", asgi("uvicorn", "main:app"))
    assert f"kept in {tmp_path}/limits-middleware-" in log


@pytest.mark.parametrize("guard", [protect, LimitsMiddleware])
def test_under_a_test_client_counts_end_with_the_lifespan(guard, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    (api := FastAPI()).get("/")(lambda: "ok")
    app = guard(api, Policy(quota=["2/minute", "2/month"]))
    for _ in range(3):
        with TestClient(app) as client:
            assert [client.get("/").status_code for _ in range(3)] == [200, 200, 429]
    assert not [*tmp_path.iterdir()]


def ask_at_once(url, times):
    with httpx.Client(headers={"connection": "close"}) as http, ThreadPoolExecutor(8) as threads:
        return [*threads.map(http.get, [url] * times)]


def wait_for_both_workers(server):
    pids = set()
    while len(pids) < 2:
        pids.update(answer.json() for answer in ask_at_once(f"{server.url}/pid", 16))


@pytest.mark.parametrize("name", ["uvicorn", "gunicorn", "granian", "hypercorn"])
def test_a_servers_workers_share_one_count(name, tmp_path):
    command = asgi(name, "tests.support.workers:app", "--workers", "2")
    with running(command, {"TMPDIR": str(tmp_path)}) as server:
        wait_for_both_workers(server)
        for _ in range(2):
            answers = ask_at_once(f"{server.url}/work", 130)
            assert Counter(answer.status_code for answer in answers) == {200: 60, 429: 70}
            assert httpx.get(f"{server.url}/usage").json() == [60, 120]
            assert httpx.delete(f"{server.url}/usage").json() == [0, 0]


def test_serve_has_workers_which_reload_their_policy(tmp_path):
    (file := tmp_path / "limits.toml").write_text('[[route]]\nmatch = "/work"\nquota = "9/hour"')
    serve = [*COMMAND, "serve", "tests.support.workers:plain", "--port", "{port}"]
    with running([*serve, "--workers", "2", "--policy", file]) as server:
        wait_for_both_workers(server)
        assert sum(answer.is_success for answer in ask_at_once(f"{server.url}/work", 40)) == 9
        for text, line in ((file.read_text().replace("9", "12"), "Reloaded"), ("[", "old policy")):
            file.write_text(text)
            server.process.send_signal(signal.SIGHUP)
            asyncio.run(until(lambda line=line: server.log.count(line) == 2))
        assert sum(answer.is_success for answer in ask_at_once(f"{server.url}/work", 40)) == 3


def test_processes_that_are_no_servers_workers_share_nothing():
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        assert pool.submit(machine.master).result() is None


def in_file(path, quota="5/day", **limits):
    policy = Policy(quota=quota, quota_store=str(path), limits={"QUOTA_STORE_PAUSE": 1} | limits)
    return LimitsMiddleware(Spy(), policy)


def write_sql(path, script):
    with closing(sqlite3.connect(path)) as database:
        database.executescript(script)


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda path: path.write_bytes(b"damaged" * 999), "file is not a database"),
        (lambda path: write_sql(path, "CREATE TABLE users (name)"), "other program's database"),
        (lambda path: write_sql(path, "PRAGMA user_version = 2"), "a newer limits-middleware"),
    ],
)
async def test_a_file_that_cannot_be_used_is_left_as_it_is_until_it_is_removed(
    spoil, cause, tmp_path, caplog
):
    spoil(path := tmp_path / "counts.sqlite")
    content = path.read_bytes()
    app = in_file(path)
    assert [(await call(app)).status for _ in range(6)] == [200] * 5 + [429]
    assert f"{path}: " in caplog.text
    assert cause in caplog.text
    with pytest.raises(ConnectionError):
        await app.reset("someone else")
    assert path.read_bytes() == content
    path.unlink()
    with anyio.fail_after(10):
        while (await in_file(path).usage(ME))[0]["used"] != 5:
            await anyio.sleep(0.1)


@pytest.mark.parametrize(
    ("pragma", "cause"), [("max_page_count = 1", "disk is full"), ("query_only = 1", "readonly")]
)
async def test_on_a_disk_that_takes_nothing_a_process_counts_for_itself(
    pragma, cause, tmp_path, monkeypatch, caplog
):
    def connect(*arguments, plain=sqlite3.connect, **options):
        (database := plain(*arguments, **options)).execute(f"PRAGMA {pragma}")
        return database

    monkeypatch.setattr(sqlite3, "connect", connect)
    app = in_file(tmp_path / "counts.sqlite")
    assert [(await call(app)).status for _ in range(6)] == [200] * 5 + [429]
    assert cause in caplog.text


@pytest.mark.parametrize("quota", ["1/month", "3/month"])
async def test_the_file_is_bounded_and_a_crowd_erases_only_itself(quota, tmp_path):
    app = in_file(path := tmp_path / "counts.sqlite", quota, MAX_QUOTA_COUNTS=8)
    for client in [ME, *map(str, range(300))]:
        await call(app, client=(client, 1))
    with closing(sqlite3.connect(path)) as database:
        assert database.execute("SELECT count(*) FROM counts").fetchone()[0] <= 80
    assert (await in_file(path, quota).usage(ME))[0]["used"] == 1


def test_services_that_share_a_servers_settings_count_apart(tmp_path):
    (shared := tmp_path / "settings.py").write_text('wsgi_app = "main:app"')
    command = [
        word for word in asgi("gunicorn", "main:app", "-c", str(shared)) if word != "main:app"
    ]
    for folder in ("one", "other"):
        assert statuses_of_a_run(tmp_path / folder, tmp_path / "state", command)[0] == [200, 200]


def test_a_temporary_folder_that_others_can_read_is_not_used(tmp_path, monkeypatch):
    (tmp_path / "state").write_text("This is no folder.")
    (shared := tmp_path / f"limits-middleware-{os.getuid()}").mkdir()
    shared.chmod(0o777)
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    command = asgi("uvicorn", "main:app")
    assert statuses_of_a_run(tmp_path / "app", tmp_path / "state", command)[0] == [200, 200]
    assert not [*shared.iterdir()]
