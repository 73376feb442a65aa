"""Quotas, imports, the usage log, and what the store survives."""

import itertools
import json
import re
import socket
import sqlite3
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress

import httpx
import psutil
import pytest

from benchmarks.servers import ROOT, demo, free_port, running
from demo_app.service import Memory
from limits_middleware import Policy, limits
from tests.support.demo import failure, until


def lines(*records):
    return b"".join(
        (r if isinstance(r, bytes) else json.dumps(r).encode()) + b"\n" for r in records
    )


@pytest.mark.parametrize(("limit", "cap"), [("MAX_STORE_FACTS", 5), ("MAX_STORE_BYTES", 15)])
def test_a_full_store_refuses_and_evicts_nothing(open_memory, limit, cap):
    memory = open_memory(**{limit: cap})
    for count, fact in enumerate("abcde", 1):  # each takes 3 bytes
        last = memory.remember(fact=fact)["id"]
        assert bool(memory.status()["warnings"]) == (count >= 4)
    assert failure(memory.remember, fact="f") == (507, limit)
    assert memory.remember(fact="e")["id"] == last
    assert len(memory.list_memories()["memories"]) == 5
    memory.forget(id=last)
    assert memory.remember(fact="f")


def test_the_write_after_the_last_place_in_line_is_told_busy(open_http, tmp_path):
    def write(number):
        return http.post("/remember", json={"fact": f"n {number}"})

    http, cap = open_http(), limits.MAX_PENDING_WRITES
    with (
        closing(sqlite3.connect(tmp_path / "memory.db")) as other,
        ThreadPoolExecutor(cap + 1) as pool,
    ):
        other.execute("BEGIN IMMEDIATE")
        waiting = [pool.submit(write, number) for number in range(cap + 1)]  # one is running
        until(lambda: http.get("/status").json()["pending_writes"] == cap)
        busy = write("last")
        assert http.post("/recall", json={"query": "n"}).status_code == 200
        other.rollback()
    assert (busy.status_code, busy.json()["limit"], busy.headers["retry-after"]) == (
        503,
        "MAX_PENDING_WRITES",
        "1",
    )
    assert {write.result().status_code for write in waiting} == {200}


def test_an_import_reports_lines_and_offsets_as_they_were_sent(open_http):
    def padded(fact, size):
        return json.dumps({"fact": fact}).encode().ljust(size)

    http, cap = open_http(), limits.MAX_JSONL_LINE_BYTES
    link = {"fact": "linked", "links": [{"target": "nothing", "relation": "supports"}]}
    body = lines(
        padded("fits", cap),
        padded("long", cap + 1),
        b"",
        {"fct": 1},
        link,
        {"fact": "x" * 3000},
        {"fact": "last"},
    )
    answer = http.post("/import", content=body + padded("long too", cap + 1))
    result = answer.json()
    assert (result["imported"], result["skipped_count"], result["next_offset"]) == (
        2,
        5,
        len(body) + cap + 1,
    )
    assert [skipped["line"] for skipped in result["skipped"]] == [2, 4, 5, 6, 8]
    assert "MAX_JSONL_LINE_BYTES" in result["skipped"][0]["reason"]
    assert answer.headers["limits-skipped-lines"] == "2, 8"
    assert http.post("/import", content=lines({"fact": "never"}, b"{oops")).json()["line"] == 2
    assert http.get("/status").json()["facts"] == 2


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-be", "utf-32"])
def test_offsets_count_the_bytes_that_were_sent(open_http, encoding):
    records = ["é" * 999, "数🙂", "x" * 999, "a", "b"]
    start, rest = (
        "".join(f'{{"fact": "{r}"}}\r\n\n' for r in part) for part in (records[:4], records[4:])
    )
    body = (start + rest).encode(encoding)
    small = dict.fromkeys(("MAX_JSONL_LINE_BYTES", "MAX_FACT_BYTES"), 999)
    stopped = open_http(MAX_STORE_FACTS=2, **small).post("/import", content=body).json()
    assert (stopped["skipped_count"], stopped["next_offset"]) == (2, len(start.encode(encoding)))
    resumed = open_http().post("/import", content=body[stopped["next_offset"] :]).json()
    assert (resumed["imported"], resumed["next_offset"]) == (1, len(body) - stopped["next_offset"])


def test_an_import_lists_a_bounded_number_of_skips_and_has_a_body_cap(open_http):
    cap = limits.MAX_IMPORT_SKIPS
    http = open_http(
        MAX_IMPORT_BODY_BYTES=3 * (cap + 1),
        MAX_JSONL_LINE_BYTES=99,
        MAX_FACT_BYTES=9,
        MAX_METADATA_BYTES=9,
        MAX_NAME_BYTES=9,
        MAX_RELATION_BYTES=9,
        **dict.fromkeys(("MAX_FRAGMENT_BYTES", "MAX_MEDIA_BYTES", "MAX_TOTAL_MEDIA_BYTES"), 9),
    )
    for count in (cap, cap + 1):
        result = http.post("/import", content=b"{}\n" * count).json()
        assert (len(result["skipped"]), result["skipped_count"]) == (cap, count)
    assert (
        http.post("/import", content=b"{}\n" * count + b"\n").json()["limit"]
        == "MAX_IMPORT_BODY_BYTES"
    )


def test_an_import_that_fills_the_store_can_be_resumed(open_http):
    count = limits.MAX_BATCH_EVENTS + 10
    body = lines(*({"fact": f"n {n}"} for n in range(count)))
    stopped = open_http(MAX_STORE_FACTS=count - 4).post("/import", content=body)
    assert (stopped.status_code, stopped.json()["imported"]) == (507, count - 4)
    http = open_http()
    assert (
        http.post("/import", content=body[stopped.json()["next_offset"] :]).json()["imported"] == 4
    )
    assert http.get("/status").json()["facts"] == count


def test_the_usage_log_keeps_its_newest_whole_entries_and_no_text(open_memory, tmp_path):
    log = tmp_path / "memory.db.usage.jsonl"
    open_memory().remember(fact="SECRET")
    cap = 10 * log.stat().st_size
    memory = open_memory(MAX_USAGE_LOG_BYTES=cap)
    for _ in range(9):
        memory.remember(fact="SECRET")
    assert (log.stat().st_size, memory.status()["usage_log_dropped"]) == (cap, 0)
    for _ in range(20):
        failure(memory.retrieve_source, handle="SECRET")
        assert log.stat().st_size <= cap
    _, *entries = map(json.loads, log.read_text().splitlines())
    assert len(entries) + memory.status()["usage_log_dropped"] == 30
    assert (entries[-1]["operation"], entries[-1]["outcome"]) == ("retrieve_source", 404)
    assert "SECRET" not in log.read_text()
    assert [(day["calls"], day["failed"]) for day in memory.status()["usage"]] == [(30, 20)]


def test_a_full_usage_log_sums_each_earlier_day(open_memory, tmp_path):
    log, kept = tmp_path / "memory.db.usage.jsonl", limits.MAX_USAGE_DAYS
    days = [int(time.time()) - 86_400 * back for back in range(kept + 9, 0, -1)]
    entries = (
        {"time": day, "operation": "recall", "outcome": 200} for day in days for _ in range(9)
    )
    log.write_bytes(lines({"dropped": 4}, b"damaged", *entries))
    memory = open_memory(MAX_USAGE_LOG_BYTES=log.stat().st_size)
    memory.remember(fact="x")
    assert log.read_text().count('"operations":{"recall":9}') == kept
    status = memory.status()
    assert ([day["calls"] for day in status["usage"]], status["usage_log_dropped"]) == (
        [9] * 6 + [1],
        4,
    )


def test_two_workers_lose_no_acknowledged_write_to_kill_9(tmp_path):
    def write(writer):
        with suppress(httpx.TransportError), httpx.Client(base_url=server.url) as http:
            for number in range(5000):
                acknowledged.append(
                    http.post("/remember", json={"fact": f"W{writer} says N{number}"}).json()["id"]
                )

    acknowledged = []
    with (
        running(demo(tmp_path / "memory.db", "--workers", 2)) as server,
        ThreadPoolExecutor(6) as pool,
    ):
        until(lambda: server.log.count("startup complete") == 2)
        for _ in range(20):  # new connections, so both workers count some
            httpx.post(f"{server.url}/recall", json={"query": "x" * 5000})
        assert httpx.get(f"{server.url}/limits").json()["counts"]["MAX_QUERY_CHARS"] == 20
        assert (
            'limit="MAX_QUERY_CHARS",route="POST /recall"} 20.0'
            in httpx.get(f"{server.url}/metrics").text
        )
        writers = [pool.submit(write, writer) for writer in range(6)]
        until(lambda: len(acknowledged) > 300)
        server.kill()
    assert [writer.result() for writer in writers] == [None] * 6
    with Memory(tmp_path / "memory.db") as memory:
        assert all(memory.retrieve_source(handle=fact)["text"] for fact in acknowledged)


def test_a_full_disk_is_a_clear_error_and_damages_nothing(tmp_path):
    # A cap on file size fails writes as a full disk does, without needing a mount.
    command = ["sh", "-c", 'ulimit -f 4000 && exec "$@"', "sh", *demo(tmp_path / "memory.db")]
    with running(command) as server, httpx.Client(base_url=server.url) as http:
        for stored in itertools.count():
            answer = http.post(
                "/remember", json={"fact": f"n {stored} " + "x" * 200_000, "embed": False}
            )
            if answer.status_code != 200 or stored == 99:
                break
        assert (answer.status_code, "disk is full" in answer.json()["detail"]) == (507, True)
        assert (
            len(http.post("/recall", json={"query": "n", "limit": 99}).json()["omitted"])
            == stored
            > 0
        )
    with closing(sqlite3.connect(tmp_path / "memory.db")) as db:
        assert db.execute("PRAGMA integrity_check").fetchall() == [("ok",)]


@pytest.mark.skipif(sys.platform != "linux", reason="it lowers another process's limit")
def test_reading_needs_no_write_when_a_fact_expires(tmp_path):
    with running(demo(tmp_path / "memory.db")) as server, httpx.Client(base_url=server.url) as http:
        http.post("/remember", json={"fact": "a note that stays"})
        http.post("/remember", json={"fact": "a note about Atlas", "ttl_seconds": 1})
        psutil.Process(server.process.pid).rlimit(psutil.RLIMIT_FSIZE, (0, 0))
        time.sleep(1.1)
        assert http.post("/remember", json={"fact": "more"}).status_code == 507
        for name, arguments in (("recall", {"query": "note"}), ("list_memories", {})):
            [found] = http.post(f"/{name}", json=arguments).json()["memories"]
            assert found["content"] == "a note that stays"
        assert http.get("/status").json()["facts"] == 1
        assert len(http.get("/export").text.splitlines()) == 2


def test_filtered_recalls_take_turns(open_memory, monkeypatch):
    def has_metadata(stored, wanted):
        inside.append(None)
        time.sleep(0.01)
        at_once.append(len(inside))
        inside.pop()
        return True

    inside, at_once = [], []
    monkeypatch.setattr("demo_app.store.database.has_metadata", has_metadata)
    (memory := open_memory()).remember(fact="a note")
    with ThreadPoolExecutor(8) as threads:
        [*threads.map(lambda _: memory.recall(query="note", filter={"a": 1}), range(8))]
    assert at_once == [1] * 8


def fails_to_start(db, *flags, port=None, code=""):
    command = [sys.executable, "-c", f"import sys\n{code}\nfrom demo_app.cli import main\nmain()"]
    command += ["--db", db, "--port", str(port or free_port()), *flags]
    done = subprocess.run(command, capture_output=True, text=True, timeout=60, check=False)
    assert (done.returncode, done.stderr.count("\n")) == (1, 1), done.stderr
    return done.stderr


def test_a_file_that_is_not_ours_is_left_as_it_is(tmp_path):
    (tmp_path / "text").write_text("my notes\n" * 99)
    Memory(tmp_path / "newer").close()
    for name, statement in {
        "other": "CREATE TABLE facts (x)",
        "newer": "PRAGMA user_version = 5",
    }.items():
        with closing(sqlite3.connect(tmp_path / name)) as db:
            db.execute(statement)
    for name in ("text", "other", "newer"):
        before = (tmp_path / name).read_bytes()
        assert (
            "schema version 5" if name == "newer" else "not a limits-demo database"
        ) in fails_to_start(tmp_path / name)
        assert (tmp_path / name).read_bytes() == before


def test_other_reasons_not_to_start(tmp_path):
    db = tmp_path / "memory.db"
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "Address already in use" in fails_to_start(db, port=taken.getsockname()[1])
    assert "is not a directory" in fails_to_start(db, "--ingest-root", tmp_path / "missing")
    assert "pip install '.[demo]'" in fails_to_start(db, code="sys.modules['mcp'] = None")
    assert "--token" in fails_to_start(db, "--token", " ")
    assert "--allow-host" in fails_to_start(db, "--allow-host", "*")
    assert "there is no store" in fails_to_start(db, "--backup", tmp_path / "copy")
    assert not db.exists()


def test_every_entry_of_the_table_is_read_somewhere_and_tested():
    def text_of(*folders):
        files = (file for folder in folders for file in (ROOT / folder).rglob("*"))
        read = (f for f in files if f.suffix in (".py", ".toml") and f.parent.name != "limits")
        return "".join(file.read_text() for file in read)

    source, tests = text_of("limits_middleware", "demo_app"), text_of("tests")
    for name in Policy().limits:
        setting = name.removeprefix("DEFAULT_").lower()  # the middleware's go by their settings
        assert all(re.search(rf"\b({name}|{setting})\b", text) for text in (source, tests)), name
