"""Exports, backups, and stores that an earlier release wrote."""

import base64
import io
import json
import shutil
import sqlite3
import stat
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import httpx
import pytest
from PIL import Image
from starlette.testclient import TestClient

from benchmarks.servers import demo, running
from demo_app.operations.exporting import export
from demo_app.service import Memory
from demo_app.web.app import create_app
from limits_middleware import limits
from tests.support.demo import settle

VERSION_1 = Path(__file__).parent / "version_1"
VERSION_2 = VERSION_1.with_name("version_2")
VERSION_3 = VERSION_1.with_name("version_3")


def includes(new, old):
    """Members may have been added. A score follows the length of the other facts in the index."""
    if isinstance(old, dict):
        return all(key == "score" or includes(new[key], old[key]) for key in old)
    if isinstance(old, list):
        return len(new) == len(old) and all(map(includes, new, old))
    return new == old


def assert_answers_as_it_did(db):
    with Memory(db) as memory:
        settle(memory)
        for name, arguments, answer in json.loads((VERSION_1 / "answers.json").read_text()):
            assert includes(getattr(memory, name)(**arguments), answer), (name, arguments)
        assert memory.recall(query="备份")["memories"][0]["stored_at"] is None
        assert memory.entity(name="Dropped69")["found"]
        assert memory.status()["sources"] == 2
        for listed, key in (
            (memory.list_memories()["memories"], "id"),
            (memory.list_sources()["sources"], "handle"),
        ):
            assert all(memory.forget(id=found[key])["found"] for found in listed)
        assert (memory.status()["facts"], memory.status()["bytes"]) == (0, 0)


def test_a_store_of_version_1_opens_whole(tmp_path):
    assert_answers_as_it_did(shutil.copy(VERSION_1 / "store.sqlite", tmp_path))


KILLED_AT = """
import os, sqlite3, sys
def connect(*arguments, connect=sqlite3.connect, **options):
    db = connect(*arguments, **options)
    db.execute("PRAGMA cache_size = 1")  # so that what is half done reaches the disk
    db.set_trace_callback(lambda statement: sys.argv[2] in statement and os.kill(os.getpid(), 9))
    return db
sqlite3.connect = connect
from demo_app.service import Memory
Memory(sys.argv[1])
"""


@pytest.mark.parametrize(
    "statement", ["RENAME TO old_edges", "INTO vectors", "DROP TABLE old_sources", "COMMIT"]
)
def test_a_migration_that_is_killed_has_changed_nothing(tmp_path, statement):
    db = shutil.copy(VERSION_1 / "store.sqlite", tmp_path)
    assert (
        subprocess.run([sys.executable, "-c", KILLED_AT, db, statement], check=False).returncode
        == -9
    )
    query = "SELECT name, sql FROM sqlite_schema"
    untouched = f"file:{VERSION_1 / 'store.sqlite'}?immutable=1"
    with (
        closing(sqlite3.connect(db)) as now,
        closing(sqlite3.connect(untouched, uri=True)) as before,
    ):
        assert now.execute(query).fetchall() == before.execute(query).fetchall()
    assert_answers_as_it_did(db)


def test_an_import_restores_an_export(open_memory):
    memory = open_memory()
    memory.remember_extracted(text="\n".join(f"note {n} " + "x" * 999 for n in range(600)))
    first = memory.remember(
        fact="Ada uses Atlas", workspace="é", ttl_seconds=999, metadata={"a": [1]}
    )["id"]
    later = memory.remember(fact="x" * limits.MAX_FACT_BYTES, workspace="é", embed=False)["id"]
    settle(memory)
    ada = memory.why(decision=first)["nodes"][1]["id"]
    for source, target in ((first, later), (later, ada), (ada, first)):
        memory.relate(from_=source, to=target, relation="supports")
    fragments = [{"content": "left out", "media": {"mime": "a/b", "bytes_b64": "AAAA"}}]
    memory.compile_context(query="q", token_budget=0, fragments=fragments, ttl_seconds=999)
    copy = open_memory("copy.db")
    with TestClient(create_app(memory)) as old, TestClient(create_app(copy)) as new:
        exported = old.get("/export").content
        for _ in range(2):
            result = new.post("/import", content=exported).json()
            assert [result[key] for key in ("imported", "links", "sources", "skipped")] == [
                602,
                3,
                1,
                [],
            ]
        settle(copy)
        assert new.get("/export").content == exported
        assert copy.status()["bytes"] == memory.status()["bytes"]
        assert copy.list_sources() == memory.list_sources()
        newer = new.post("/import", content=exported.replace(b'"version":1', b'"version":2'))
        assert (newer.status_code, newer.json()["imported"]) == (422, 0)
        odd = [
            {"fact": "x", "expires_at": at}
            for at in ("9998-01-01T00:00Z", "0001-01-01T00:00Z", "2001-01-01T00:00Z", "soon")
        ]
        odd.append({"type": "link", "from": ada, "to": "n_1", "relation": "r", "to_entity": "Eve"})
        assert (
            new.post("/import", content="\n".join(map(json.dumps, odd))).json()["skipped_count"]
            == 5
        )
        assert limits.MAX_EXPORTS in [
            row["value"] for row in copy.policy.inventory() if row["route"] == "GET /export"
        ]


def test_the_largest_source_fits_on_a_line_that_an_import_takes(open_memory):
    memory, copy = open_memory(), open_memory("copy.db")
    media = {"mime": "a/b", "bytes_b64": "A" * limits.MAX_MEDIA_BYTES}
    fragment = {"content": "\x1b" * limits.MAX_FRAGMENT_BYTES, "media": media}
    memory.compile_context(query="q", token_budget=0, fragments=[fragment])
    with TestClient(create_app(memory)) as old, TestClient(create_app(copy)) as new:
        assert new.post("/import", content=old.get("/export").content).json()["sources"] == 1
        assert copy.list_sources() == memory.list_sources()
        odd = [{"text_b64": "/w=="}, {"text_b64": "A"}, {}, {"text": "a", "text_b64": "YQ=="}]
        lines = (json.dumps({"type": "source", **record}) for record in odd)
        assert new.post("/import", content="\n".join(lines)).json()["skipped_count"] == 4


def test_an_image_that_would_be_refused_now_is_restored(open_memory):
    memory, copy = open_memory(), open_memory("copy.db", MAX_MEDIA_PIXELS=100)
    for width in (11, 10):
        Image.new("L", (width, 10)).save(png := io.BytesIO(), "PNG")
        media = {"mime": "image/png", "bytes_b64": base64.b64encode(png.getvalue()).decode()}
        memory.compile_context(query="q", token_budget=0, fragments=[{"media": media}])
    with TestClient(create_app(memory)) as old, TestClient(create_app(copy)) as new:
        result = new.post("/import", content=old.get("/export").content).json()
    assert (result["sources"], result["skipped"]) == (2, [])


def test_a_store_of_version_2_opens_whole_and_is_indexed_again(tmp_path):
    with Memory(shutil.copy(VERSION_2 / "store.sqlite", tmp_path)) as memory:
        assert b"".join(export(memory.context)) == (VERSION_2 / "export.jsonl").read_bytes()
        for query, workspace in (("lodz", "trips"), ("αθηνα", None), ("🍕", None), ("ada", None)):
            [found] = memory.recall(query=query, workspace=workspace)["memories"]
            assert memory.forget(id=found["id"])["found"]
        with memory.context.database.read() as db:
            db.execute("CREATE VIRTUAL TABLE temp.terms USING fts5vocab(main, words, row)")
            assert db.execute("SELECT term FROM terms").fetchall() == [("big",), ("number",)]


def test_a_store_of_version_3_and_its_export_open_whole(tmp_path, open_http):
    exported = (VERSION_3 / "export.jsonl").read_bytes()
    with Memory(shutil.copy(VERSION_3 / "store.sqlite", tmp_path)) as memory:
        assert b"".join(export(memory.context)) == exported
        assert memory.recall(query="שלום")["memories"][0]["metadata"] == {"language": "he"}
    http = open_http()
    assert http.post("/import", content=exported).json()["skipped_count"] == 0
    assert http.get("/export").content == exported


def test_the_copy_of_a_forgotten_fact_brings_it_back_with_its_links(open_http):
    http = open_http()
    http.post("/import", content=(VERSION_3 / "export.jsonl").read_bytes())
    before = sorted(http.get("/export").text.splitlines())
    for fact in http.post("/list_memories", json={}).json()["memories"]:
        copy = http.post("/forget", json={"id": fact["id"], "copy": True}).json()["copy"]
        assert len(http.get("/export").text.splitlines()) == len(before) - 2
        http.post("/import", content=copy)
        assert sorted(http.get("/export").text.splitlines()) == before


def test_metadata_that_is_written_out_longer_comes_back(open_http):
    http, exported = open_http(), (VERSION_2 / "export.jsonl").read_bytes()
    assert http.post("/import", content=exported).json()["imported"] == 5
    assert http.get("/export").content == exported
    line = {"fact": "x", "metadata": {"a": "x" * limits.MAX_METADATA_BYTES}}
    assert "MAX_METADATA_BYTES" in http.post("/import", json=line).json()["skipped"][0]["reason"]
    line["metadata"]["a"] *= 5
    assert http.post("/import", json=line).json()["limit"] == "MAX_IMPORT_METADATA_BYTES"


def test_imported_facts_go_before_what_is_derived(open_memory):
    lines = [json.dumps({"fact": f"Ada{number} uses Atlas{number}."}) for number in range(100, 300)]
    memory = open_memory(MAX_STORE_BYTES=200 * len("Ada100 uses Atlas100.{}"))
    with TestClient(create_app(memory)) as http:
        assert http.post("/import", content="\n".join(lines[:20])).json()["imported"] == 20
        settle(memory)
        assert http.post("/import", content="\n".join(lines[20:])).json()["imported"] == 180
        assert memory.status()["facts"] == 200


def test_a_backup_of_a_live_store_has_everything_and_is_private(tmp_path):
    db, copy = tmp_path / "memory.db", tmp_path / "copy.db"
    with running(demo(db)) as server:
        httpx.post(
            f"{server.url}/remember_extracted", json={"text": "\n".join(map(str, range(722)))}
        )
        command = [sys.executable, "-m", "demo_app.cli", "--db", db, "--backup", copy]
        first, again = (subprocess.run(command, capture_output=True, check=False) for _ in range(2))
        assert {stat.S_IMODE(path.stat().st_mode) for path in tmp_path.iterdir()} == {0o600}
    assert (first.returncode, b"replaces nothing" in again.stderr) == (0, True)
    with Memory(copy) as memory:
        assert memory.status()["facts"] == 722
