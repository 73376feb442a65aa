"""Remembering, recalling, delivery and listing."""

import json
import time
from importlib.util import find_spec

import pytest

from demo_app.errors import StartupError
from limits_middleware import limits
from tests.support.demo import failure, settle, until


def contents(result):
    return [memory["content"] for memory in result["memories"]]


def remember_all(memory, lines):
    return memory.remember_extracted(text="\n".join(lines))["ids"]


def test_remember_recall_forget(memory):
    fact = memory.remember(
        fact="The deploys run on Fridays.\0", metadata={"team": "ops", "on": True}
    )["id"]
    memory.remember(fact="Deploy notes: lunch is at noon.", metadata={"on": 1})
    assert memory.remember(fact="The deploys run on Fridays.\0")["id"] == fact
    [best, _] = memory.recall(query='when do we DEPLOY "friday" OR*')["memories"]
    assert (best["id"], best["content"][-2:], best["metadata"]) == (
        fact,
        ".\0",
        {"team": "ops", "on": True},
    )
    assert [m["id"] for m in memory.recall(query="deploy", filter={"on": True})["memories"]] == [
        fact
    ]
    assert [memory.forget(id=fact)["found"] for _ in range(2)] == [True, False]
    assert contents(memory.recall(query="friday")) == []
    assert failure(memory.relate, from_=fact, to=fact, relation="supports")[0] == 404
    assert failure(memory.recall, query="x", limt=1) == (
        422,
        "limt: Extra inputs are not permitted.",
    )


def test_a_fact_expires(memory, monkeypatch):
    fact = memory.remember(fact="Brief", ttl_seconds=60)["id"]
    assert memory.retrieve_source(handle=fact)["text"] == "Brief"
    monkeypatch.setattr(time, "time", lambda now=time.time(): now + 61)
    assert contents(memory.recall(query="brief")) == []
    assert memory.status()["bytes"] == 0


def test_extraction_counts_what_it_skips(memory):
    cap = limits.MAX_EMBEDDABLE_TEXT_BYTES
    result = memory.remember_extracted(
        text=f"\ufeffOne. Two!\r\n\r\n{'x' * cap}\n{'y' * (cap + 1)}\nOne."
    )
    assert (len(result["ids"]), result["skipped_over_cap"]) == (3, 1)
    assert contents(memory.list_memories())[:2] == ["One.", "Two!"]


def test_query_terms(memory):
    words = [f"word{n}" for n in range(limits.MAX_QUERY_TERMS + 1)]
    memory.remember(fact=words[-1])
    at_cap, past = (memory.recall(query="the " + " ".join(some * 2)) for some in (words[1:], words))
    assert (contents(at_cap), at_cap["query_truncated"]) == ([words[-1]], False)
    assert (contents(past), past["query_truncated"]) == ([], True)


@pytest.mark.parametrize(
    ("operation", "cap", "arguments", "more"),
    [
        ("recall", limits.DEFAULT_RECALL_LIMIT, {"query": "n"}, "next_offset"),
        ("recall", limits.MAX_RECALL_LIMIT, {"query": "n", "limit": 5000}, "next_offset"),
        ("list_memories", limits.DEFAULT_LIST_LIMIT, {}, "next_cursor"),
    ],
)
def test_a_page_of_exactly_the_limit_is_not_flagged(memory, operation, cap, arguments, more):
    remember_all(memory, (f"n {n}" for n in range(cap)))
    page = getattr(memory, operation)(**arguments)
    assert (len(page["memories"]), page[more]) == (cap, None)
    memory.remember(fact="n more")
    page = getattr(memory, operation)(**arguments)
    rest = getattr(memory, operation)(**arguments, **{more.removeprefix("next_"): page[more]})
    assert len({*contents(page), *contents(rest)}) == cap + 1
    assert operation != "recall" or page["relation_delivery"]["selection_omissions"] == [
        "item_limit"
    ]


def test_a_page_is_bounded_in_bytes(open_memory):
    for room, count in ((10, 2), (9, 1)):  # each takes 3 bytes, and 2 of metadata
        memory = open_memory(MAX_PAGE_BYTES=room)
        remember_all(memory, ["n 1", "n 2"])
        page, found = memory.list_memories(), memory.recall(query="n")
        assert len(page["memories"]) == len(found["memories"]) == count
        assert bool(page["next_cursor"]) == bool(found["next_offset"]) == (count == 1)


def test_memories_fill_the_body_budget_whole_or_not_at_all(memory):
    cap = limits.DEFAULT_BODY_BUDGET_CHARS
    memory.remember(fact="fits ".ljust(cap, "é"), embed=False)
    over = memory.remember(fact="over ".ljust(cap + 1, "é"), embed=False)["id"]
    memory.remember(fact="over, but short")
    fits, left = memory.recall(query="fits"), memory.recall(query="over")
    assert (len(contents(fits)[0]), fits["relation_delivery"]["selection_omissions"]) == (cap, [])
    assert (contents(left), left["omitted"]) == (["over, but short"], [over])
    assert left["relation_delivery"]["selection_omissions"] == ["body_budget"]


def test_an_argument_wins_over_the_environment(open_memory, monkeypatch):
    monkeypatch.setenv("LIMITS_DEFAULT_BODY_BUDGET_CHARS", "3")
    memory = open_memory()
    memory.remember(fact="four")
    assert [contents(memory.recall(query="four", **more)) for more in ({}, {"body_budget": 4})] == [
        [],
        ["four"],
    ]
    assert failure(memory.recall, query="four", body_budget=0)[0] == 422
    with pytest.raises(StartupError, match="DEFAULT_RELATION_EDGE_CAP must be from 1"):
        open_memory(DEFAULT_RELATION_EDGE_CAP=0)


def test_relations_come_all_or_none(memory, open_memory):
    def delivery(store=memory, **options):
        return store.recall(query="n", limit=99, **options)["relation_delivery"]

    ids, outsider = (
        remember_all(memory, (f"n {n}" for n in range(12))),
        memory.remember(fact="other")["id"],
    )
    pairs = [(a, b) for a in ids for b in ids]
    memory.relate(from_=ids[0], to=outsider, relation="unknown")
    for a, b in pairs[: limits.DEFAULT_RELATION_EDGE_CAP]:
        memory.relate(from_=a, to=b, relation="supports")
    whole = delivery(relation_budget=99_999)
    assert (whole["status"], len(whole["edges"])) == ("complete", limits.DEFAULT_RELATION_EDGE_CAP)
    size = len(json.dumps({"relation_delivery": whole}, separators=(",", ":")))
    assert delivery(open_memory(DEFAULT_RELATION_BUDGET_CHARS=size)) == whole
    cut = delivery(open_memory(DEFAULT_RELATION_BUDGET_CHARS=size - 1))
    assert cut == delivery() == whole | {"status": "omitted_budget", "edges": []}
    memory.relate(from_=ids[0], to=ids[1], relation="unknown")
    assert delivery()["status"] == "omitted_edge_cap"
    assert delivery(relation_edge_cap=999)["status"] == "omitted_unknown_type"
    assert "empty frame" in failure(memory.recall, query="other", relation_budget=50)[1]


def test_cursors_are_sealed(memory, open_memory):
    remember_all(memory, "ab")
    cursor = memory.list_memories(limit=1)["next_cursor"]
    assert contents(open_memory().list_memories(cursor=cursor)) == ["b"]
    altered = cursor[:-1] + ("A" if cursor[-1] != "A" else "B")
    for store, arguments in (
        *((memory, {"cursor": wrong}) for wrong in (altered, cursor + "!", "AA==", "é")),
        (memory, {"cursor": cursor, "filter": {"a": 1}}),
        (open_memory("other.db"), {"cursor": cursor}),
    ):
        assert failure(store.list_memories, **arguments)[0] == 422


@pytest.mark.skipif(not find_spec("onnxruntime"), reason="it needs the embed extra")
def test_ranking_by_meaning_also_for_facts_stored_without_it(open_memory):
    plain = open_memory()
    remember_all(plain, ["The cat sleeps on the sofa.", "Invoices are due monthly."])
    plain.remember(fact="A feline, never embedded.", embed=False)
    assert contents(plain.recall(query="kitten napping")) == []
    memory = open_memory(embedder="Xenova/all-MiniLM-L6-v2")
    settle(memory)
    assert contents(memory.recall(query="kitten napping")) == ["The cat sleeps on the sofa."]
    car = memory.remember(fact="My automobile needs new tyres.", metadata={"k": 1})["id"]
    assert memory.recall(query="car repair", filter={"k": 1})["memories"][0]["id"] == car
    assert memory.why(decision="vehicle wheels " * 270)["nodes"][0]["id"] == car
    memory.forget(id=car)
    assert car not in [found["id"] for found in memory.recall(query="car repair")["memories"]]


@pytest.mark.skipif(not find_spec("onnxruntime"), reason="it needs the embed extra")
def test_a_model_that_cannot_be_loaded(open_memory, tmp_path):
    with pytest.raises(StartupError, match=r"can't load the embedder .* no onnx/model.onnx"):
        open_memory(embedder=str(tmp_path))
    assert not (tmp_path / "memory.db").exists()


def test_search_finds_what_people_type(memory):
    typed = {
        "We met in Łódź.": ["lodz", "ŁÓDŹ"],
        "København, Straße 5, Þórsmörk": ["kobenhavn", "strasse", "thorsmork"],
        "Η Αθήνα και ο Βόλος": ["αθηνα", "ΒΟΛΟΣ"],
        "Новая ёлка": ["елка"],
        "这只猫很可爱": ["我的猫"],
        "Lunch:🍕👍🏽": ["🍕", "👍", "lunch"],
        "ℹ️Notice 1️⃣first": ["notice", "first"],
        "𝐁𝐨𝐥𝐝 ﬁsh": ["bold", "fish"],
    }
    for fact in (*typed, "我的狗", "Dinner was 🍔"):
        memory.remember(fact=fact)
    for fact, queries in typed.items():
        for query in queries:
            assert [m["content"] for m in memory.recall(query=query)["memories"]] == [fact], query


def test_a_forgotten_facts_vector_leaves_the_process(open_memory):
    memory = open_memory(embedder="Xenova/all-MiniLM-L6-v2")
    ids = [memory.remember(fact=fact)["id"] for fact in ("The cat sleeps.", "The car is red.")]
    memory.recall(query="an animal")
    [vector] = (meaning := memory.context.meaning).embed(["The cat sleeps."])
    assert vector in meaning._matrix.tobytes()
    memory.forget(id=ids[0])
    until(lambda: vector not in meaning._matrix.tobytes())
    assert [found["id"] for found in memory.recall(query="a vehicle")["memories"]] == ids[1:]
