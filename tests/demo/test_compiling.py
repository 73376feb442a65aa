import base64
import json
import os
import random
import tracemalloc

import pytest

from demo_app.service import Memory
from limits_middleware import limits
from tests.support.demo import failure

ASK = {"query": "database", "token_budget": 10**6}


def read_whole(memory, handle):
    chunks = [memory.retrieve_source(handle=handle)]
    while (offset := chunks[-1]["next_offset"]) is not None:
        chunks.append(memory.retrieve_source(handle=handle, offset=offset))
    return "".join(chunk["text"] for chunk in chunks), chunks


def test_compiling_ranks_fills_and_keeps_the_order(memory):
    texts = ["lunch is at one", "the Database is", "lunch is at one", "urgent and dull"]
    fragments = [{"content": text, "priority": "urgent" in text} for text in texts]
    result = memory.compile_context(query="database", token_budget=10, fragments=fragments)
    assert result["content"] == "the Database is\n\nurgent and dull"
    assert [d["action"] for d in result["decisions"]] == [
        "stored",
        "included",
        "duplicate",
        "included",
    ]
    assert result["insights"] == {"tokens_in": 20, "tokens_out": 10, "tokens_saved": 10}
    [handle] = result["retrieval_handles"]
    assert read_whole(memory, handle)[0] == texts[0]
    assert memory.compile_context(query="database", token_budget=10, fragments=fragments) == result
    assert memory.forget(id=handle)["found"]
    assert failure(memory.retrieve_source, handle=handle)[0] == 404


def test_what_the_middleware_admits_comes_back_whole(memory):
    text = "é\0" + "x" * (limits.MAX_FRAGMENT_BYTES - 3)
    media = {
        "mime": "image/png",
        "bytes_b64": base64.b64encode(random.Random(0).randbytes(3 * 2**20)).decode(),
    }
    result = memory.compile_context(
        query="q", token_budget=1, fragments=[{"content": text, "media": media}]
    )
    back, chunks = read_whole(memory, result["retrieval_handles"][0])
    assert (back, chunks[0]["media"], chunks[0]["total_chars"]) == (text, media, len(text))
    wrong = [{"media": media | {"bytes_b64": "no base64"}}]
    assert "not base64" in failure(memory.compile_context, **ASK, fragments=wrong)[1]


def test_a_source_comes_in_chunks(memory):
    cap = limits.MAX_SOURCE_CHUNK_CHARS
    for size, sizes in ((cap, [cap]), (cap + 1, [cap, 1])):
        _, chunks = read_whole(memory, memory.remember(fact="é" * size, embed=False)["id"])
        assert [len(chunk["text"]) for chunk in chunks] == sizes


def test_transcripts_are_split_on_turns(memory, tmp_path):
    turns = [("user", "Which\ndatabase?"), ("assistant", "SQLite.")]
    plain = "".join(f"{role.title()}: {text}\n" for role, text in turns)
    lines = "".join(json.dumps({"role": role, "content": text}) + "\n\n" for role, text in turns)
    expected = memory.compile_transcript(**ASK, transcript=plain)
    assert expected["context"]["content"] == "User: Which\ndatabase?\n\nAssistant: SQLite."
    for text in (plain, lines):
        (tmp_path / "root" / "chat").write_text(text, "utf-8-sig", newline="\r\n")
        assert memory.compile_transcript(**ASK, path="chat") == expected


@pytest.mark.parametrize("unit", ["あ", "User: turn number {}\n"])
def test_any_transcript_within_its_cap_compiles(memory, unit):
    text = "".join(
        unit.format(n) for n in range(limits.MAX_TRANSCRIPT_BYTES // (3 if unit == "あ" else 25))
    )
    result = memory.compile_transcript(query="q", token_budget=10**7, transcript=text)
    sizes = [segment["bytes"] for segment in result["segments"]]
    assert len(sizes) <= limits.MAX_FRAGMENTS
    assert max(sizes) <= limits.MAX_FRAGMENT_BYTES
    assert sum(sizes) >= len(text.encode()) - len(sizes)


def test_file_caps(open_memory, tmp_path):
    def compile_files(store, *sizes):
        for index, size in enumerate(sizes):
            (tmp_path / "root" / str(index)).write_bytes(b"x" * size)
        return store.compile_context(**ASK, fragments=[{"path": str(n)} for n in range(len(sizes))])

    memory, cap = open_memory(), limits.MAX_INGEST_FILE_BYTES
    assert len(compile_files(memory, *[cap] * 64)["content"]) == cap
    assert failure(lambda: compile_files(memory, cap + 1)) == (413, "MAX_INGEST_FILE_BYTES")
    for store in (memory, open_memory(MAX_INGEST_FILE_BYTES="2 MiB")):
        assert failure(lambda s=store: compile_files(s, cap + 1, *[cap] * 63)) == (
            413,
            "MAX_TOTAL_INGEST_BYTES",
        )
    (tmp_path / "root" / "long").write_bytes(b"x" * (limits.MAX_TRANSCRIPT_BYTES + 1))
    assert failure(memory.compile_transcript, **ASK, path="long") == (413, "MAX_TRANSCRIPT_BYTES")


def test_a_file_that_grows_is_refused_not_cut(memory, tmp_path, monkeypatch):
    def then_grow(descriptor, fstat=os.fstat):
        seen.append(fstat(descriptor))
        if len(seen) == 2:  # its size has just been checked
            os.truncate(path, 10**9)
        return seen[-1]

    (path := tmp_path / "root" / "log").write_text("short")
    seen = []
    monkeypatch.setattr(os, "fstat", then_grow)
    assert failure(memory.compile_context, **ASK, fragments=[{"path": "log"}])[0] == 413
    assert seen[1].st_size == 5


def test_missing_and_forbidden_paths_get_the_same_answer(memory, tmp_path):
    def read(path):
        return memory.compile_context(**ASK, fragments=[{"path": str(path)}])["content"]

    root, secret = tmp_path / "root", tmp_path / "root-secret"
    secret.write_text("secret")
    (root / "note").write_text("note")
    (root / "wide").write_text("note", "utf-16")
    for name, target in {
        "out": secret,
        "up": tmp_path,
        "in": root / "note",
        "loop": root / "loop",
    }.items():
        (root / name).symlink_to(target)
    os.mkfifo(root / "fifo")
    assert read("in") == read(root / "note") == read("../root/note") == "note"
    wrong = [
        "missing",
        "../root-secret",
        secret,
        "out",
        "up/root-secret",
        "fifo",
        "loop",
        ".",
        "a\0",
        "x" * 999,
    ]
    assert len({failure(read, path=path) for path in wrong}) == 1
    assert failure(read, path="wide") == (422, "fragments.0.path: the file is not UTF-8 text.")
    with Memory(tmp_path / "other.db") as rootless:
        assert "--ingest-root" in failure(rootless.compile_transcript, **ASK, path=str(secret))[1]


def test_an_emoji_does_not_widen_all_the_files_of_a_call(memory, tmp_path):
    for number in range(16):
        (tmp_path / "root" / str(number)).write_text(f"🙂{number} " + "word " * 200_000, "utf-8")
    fragments = [{"path": str(number)} for number in range(16)]
    tracemalloc.start()
    try:
        memory.compile_context(query="q", token_budget=9, fragments=fragments)
        assert tracemalloc.get_traced_memory()[1] < 3 * 16 * 2**20
    finally:
        tracemalloc.stop()
