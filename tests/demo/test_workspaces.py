"""Keeping projects apart, and finding words in any script."""

import time
from datetime import datetime

import pytest

from tests.support.demo import failure, settle, until


def contents(result):
    return [found["content"] for found in result["memories"]]


def test_the_same_text_in_two_workspaces_is_two_facts(memory):
    first = memory.remember(fact="Ada uses Atlas", metadata={"n": 1}, workspace="a")
    second = memory.remember(
        fact="Ada uses Atlas", metadata={"n": 2}, workspace="b", ttl_seconds=60
    )
    assert (first["new"], second["new"]) == (True, True)
    assert memory.remember(fact="Ada uses Atlas", workspace=" a ") == {
        "id": first["id"],
        "new": False,
    }
    for read in (
        memory.recall,
        memory.recall_fused,
        lambda query, **rest: memory.list_memories(**rest),
    ):
        assert read(query="Atlas")["memories"] == []
        [a], [b] = (read(query="Atlas", workspace=name)["memories"] for name in "ab")
        assert (a["workspace"], a["metadata"], a["expires_at"]) == ("a", {"n": 1}, None)
    stored, expires = (
        datetime.fromisoformat(b[key]).timestamp() for key in ("stored_at", "expires_at")
    )
    assert (abs(stored - time.time()) < 30, round(expires - stored)) == (True, 60)
    assert memory.recall(query="elsewhere", workspace="a")["memories"] == []


def test_the_graph_stays_within_a_workspace(memory):
    ids = [memory.remember(fact=f"Ada uses {name}", workspace=name)["id"] for name in "AB"]
    settle(memory)
    assert memory.entity(name="Ada", workspace="B")["relations"] == [
        {"relation": "uses", "to": "B"}
    ]
    assert not memory.entity(name="Ada")["found"]
    assert ids[1] not in [node["id"] for node in memory.why(decision=ids[0], max_hops=9)["nodes"]]
    assert ids[0] not in [
        node["id"] for node in memory.why(decision=ids[0], workspace="B")["nodes"]
    ]
    assert failure(memory.relate, from_=ids[0], to=ids[1], relation="r")[0] == 404
    assert failure(memory.remember, fact="x", links=[{"target": ids[0], "relation": "r"}])[0] == 404
    assert failure(memory.retrieve_source, handle=ids[0], workspace="B")[0] == 404
    assert [memory.forget(id=ids[0], workspace=name)["found"] for name in "BA"] == [False, True]
    assert memory.entity(name="Ada", workspace="B")["found"]


def test_sources_are_counted_listed_and_expire(memory):
    def store(*texts, **rest):
        fragments = [{"content": text} for text in texts]
        return memory.compile_context(query="q", token_budget=0, fragments=fragments, **rest)[
            "retrieval_handles"
        ]

    kept, other = store("one", "two"), store("one", workspace="a")
    store("one", "brief", ttl_seconds=1)
    assert (memory.status()["sources"], memory.status()["source_bytes"]) == (4, 23)
    page = memory.list_sources(limit=2)
    assert [(s["handle"], s["preview"]) for s in page["sources"]] == [
        *zip(kept, ("one", "two"), strict=True)
    ]
    assert failure(memory.list_sources, cursor=page["next_cursor"], workspace="a")[0] == 422
    assert [s["handle"] for s in memory.list_sources(workspace="a")["sources"]] == other
    until(lambda: memory.status()["sources"] == 3)
    assert memory.list_sources(cursor=page["next_cursor"])["sources"] == []


SCRIPTS = {
    "数据库备份每天凌晨三点运行。": ["备份", "库", "什么时候备份？"],
    "データベースのバックアップは毎日実行されます。": [
        "バックアップ",
        "毎日",
        "バックアップはいつですか",
    ],
    "我的猫很可爱": ["猫在哪里"],
    "ﾃｽﾄﾌﾟﾗﾝ": ["プラン"],
    "コードをチェックする": ["チェック"],
    "데이터베이스 백업은 매일 실행됩니다": ["백업", "백업을"],
    "การสำรองข้อมูลทำงานทุกวัน": ["สำรอง", "ข้อมูล"],
    "ประชุมเวลาสามโมง": ["ประชุม"],
    "डेटाबेस का बैकअप रोज़ चलता है": ["बैकअप"],
    "किताब बैठक में अपनी": ["किताब"],
    "مَرْحَبًا بكم": ["مرحبا"],
    "I like papaya🙂 and ❤️mango": ["papaya", "mangoes", "papaya🙂"],
    "使用ＳＱＬｉｔｅ和Cafe\u0301": ["sqlite", "café", "cafe"],
}


@pytest.mark.parametrize("workspace", ["default", "项目"])
def test_recall_finds_a_word_in_any_script(memory, workspace):
    ids = [memory.remember(fact=fact, workspace=workspace)["id"] for fact in SCRIPTS]
    for fact, queries in SCRIPTS.items():
        for query in queries:
            assert contents(memory.recall(query=query, workspace=workspace)) == [fact], query
    for fact_id in ids:
        memory.forget(id=fact_id)
    with memory.context.database.write() as db:
        db.execute("CREATE VIRTUAL TABLE temp.left USING fts5vocab(main, words, row)")
        assert db.execute("SELECT * FROM temp.left").fetchall() == []
