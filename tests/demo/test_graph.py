import pytest

from limits_middleware import limits
from tests.support.demo import settle, until


def tell(memory, lines):
    """A queueful at a time, so that no enrichment is dropped."""
    lines, step = list(lines), memory.policy.limits.MAX_AUTOGRAPH_QUEUE
    ids = []
    for start in range(0, len(lines), step):
        ids += memory.remember_extracted(text="\n".join(lines[start : start + step]))["ids"]
        settle(memory)
    return ids


def link(memory, fact, targets):
    return memory.remember(
        fact=fact, links=[{"target": t, "relation": "supports"} for t in targets]
    )["id"]


def test_entities_and_their_profiles(memory):
    first, *_ = tell(
        memory, ["Ada Park maintains the Atlas.", "Atlas depends on Postgres.", "Bo and Cy left."]
    )
    profile = memory.entity(name=" ATLAS")
    assert {key: value for key, value in profile.items() if not key.startswith("facts")} == {
        "found": True,
        "relations": [{"relation": "depends_on", "to": "Postgres"}],
        "relations_in": [{"relation": "maintains", "from": "Ada Park"}],
        "relations_truncated": False,
        "relations_in_truncated": False,
    }
    assert memory.entity(name="Bo")["relations"] == []
    fused = memory.recall_fused(query="maintains")
    assert [m["content"][:5] for m in fused["memories"]] == ["Ada P", "Atlas"]
    assert len(memory.recall_fused(query="maintains", hops=1)["memories"]) == 1
    memory.forget(id=first)
    assert (
        memory.entity(name="Ada Park")["found"],
        memory.entity(name="Atlas")["relations_in"],
    ) == (False, [])


def test_why_walks_breadth_first_to_the_depth_asked(memory):
    chain = []
    for number in range(limits.MAX_WHY_HOPS + 2):
        chain.append(link(memory, f"step{number}", chain[-1:]))
    walk = memory.why(decision="step0")
    assert [(node["id"], node["hop"]) for node in walk["nodes"]] == [
        (chain[n], n) for n in range(limits.DEFAULT_WHY_HOPS + 1)
    ]
    assert (walk["edges"][0], walk["truncated"]) == (
        {"from": chain[1], "to": chain[0], "relation": "supports"},
        False,
    )
    assert len(memory.why(decision=chain[0], max_hops=99)["nodes"]) == limits.MAX_WHY_HOPS + 1
    assert memory.why(decision="unheard")["nodes"] == []


def test_a_hub_is_cut_exactly_past_the_degree(memory):
    cap = limits.MAX_WHY_NODE_DEGREE
    leaves = memory.remember_extracted(text="\n".join(f"leaf {n}" for n in range(cap + 1)))["ids"]
    for count in (cap, cap + 1):
        walk = memory.why(decision=link(memory, "hub", leaves[:count]))
        assert (len(walk["edges"]), walk["truncated"]) == (cap, count > cap)
        assert memory.recall_fused(query="hub")["truncated"] == (count > cap)


@pytest.mark.parametrize(
    ("limit", "part"), [("MAX_WHY_NODES", "nodes"), ("MAX_WHY_EDGES", "edges")]
)
def test_a_whole_walk_is_cut_exactly_past_its_caps(memory, limit, part):
    cap, branches = getattr(limits, limit), 40
    leaves = memory.remember_extracted(text="\n".join(f"leaf {n}" for n in range(500)))["ids"]
    # Under the seed: separate leaves to fill the nodes, or shared ones to fill the edges.
    below = [leaves[: cap - 1 - branches][n::branches] for n in range(branches)]
    below = below if part == "nodes" else [leaves[: cap // branches - 1]] * branches
    seed = link(memory, "seed", [link(memory, f"branch {n}", some) for n, some in enumerate(below)])
    for truncated in (False, True):
        walk = memory.why(decision=seed)
        assert (len(walk[part]), walk["truncated"]) == (cap, truncated)
        assert {edge[end] for edge in walk["edges"] for end in ("from", "to")} == {
            n["id"] for n in walk["nodes"]
        }
        link(memory, "branch 0", leaves[-1:])


def test_a_profile_is_cut_exactly_past_its_cap(memory):
    cap = limits.MAX_ENTITY_RELATIONS
    tell(
        memory,
        [
            *(f"Hub uses Tool{n}" for n in range(cap)),
            *(f"User{n} likes Hub" for n in range(cap + 1)),
        ],
    )
    tell(memory, ["Hub uses Tool0 a lot"])
    profile = memory.entity(name="Hub")
    assert (len(profile["relations"]), profile["relations_truncated"]) == (cap, False)
    assert (len(profile["relations_in"]), profile["relations_in_truncated"]) == (cap, True)


def test_a_profile_reads_a_bounded_number_of_rows(open_memory):
    memory = open_memory(MAX_AUTOGRAPH_QUEUE=5000)
    tell(memory, (f"Hub uses Tool, take {n}" for n in range(limits.MAX_ENTITY_SCAN_EDGES)))
    assert not memory.entity(name="Hub")["relations_truncated"]
    tell(memory, ["Hub uses Another"])
    profile = memory.entity(name="Hub")
    assert (len(profile["relations"]), profile["relations_truncated"]) == (1, True)


def test_what_a_full_queue_drops_is_logged_and_caught_up(memory, caplog):
    cap = limits.MAX_AUTOGRAPH_QUEUE
    for prefix, count in (("First", cap), ("Second", 500)):
        memory.remember_extracted(text="\n".join(f"{prefix}{n} exists" for n in range(count)))
        assert memory.status()["autograph_dropped"] == count - cap
        settle(memory)
    assert all(memory.entity(name=f"Second{n}")["found"] for n in range(500))
    assert f"{500 - cap} enrichments were dropped" in caplog.text


def test_what_a_full_store_drops_is_caught_up_once_there_is_room(open_memory):
    memory = open_memory(MAX_STORE_BYTES=220)
    filler = memory.remember(fact="x" * 200)["id"]
    memory.remember(fact="Ada exists")
    until(lambda: memory.status()["autograph_behind"])
    memory.forget(id=filler)
    until(lambda: memory.entity(name="Ada")["found"])


def test_a_profile_has_the_newest_facts_that_mention_it(memory):
    cap = limits.MAX_ENTITY_FACTS
    for count in (cap, cap + 1):
        tell(memory, [f"Hub did thing {n}" for n in range(count)])
        profile = memory.entity(name="hub")
        assert (len(profile["facts"]), profile["facts_truncated"]) == (cap, count > cap)
    assert profile["facts"][0]["content"] == f"Hub did thing {cap}"


@pytest.mark.parametrize(
    "sentences",
    [
        ["Dr. Smith joined Acme Inc. in Jan. 2020.", "He left."],
        ["We asked J. R. Smith, e.g. on Friday.", "Use plan B.", "It works."],
        ["Run with Plan B.", "Carol lives on Main St.", "He uses MS.", "Zed too."],
        ["She joined Acme Inc.", "Bob said no.", "So did I."],
    ],
)
def test_an_abbreviation_does_not_end_a_sentence(memory, sentences):
    memory.remember_extracted(text=" ".join(sentences))
    assert [found["content"] for found in memory.list_memories()["memories"]] == sentences
    settle(memory)
    if sentences[0].startswith("Dr."):
        assert memory.entity(name="Dr. Smith")["relations"] == [
            {"relation": "joined", "to": "Acme Inc"}
        ]


def test_an_edge_can_be_forgotten(memory):
    one, other = (memory.remember(fact=fact)["id"] for fact in "ab")
    edge = memory.relate(from_=one, to=other, relation="supports")["edge_id"]
    assert [memory.forget(id=edge)["found"] for _ in range(2)] == [True, False]
    assert (memory.why(decision=one)["edges"], memory.status()["facts"]) == ([], 2)


def test_a_fact_with_too_many_names_is_counted(memory):
    for count in (limits.MAX_LINKS, limits.MAX_LINKS + 1):
        tell(memory, [", ".join(f"N{n}" for n in range(count))])
        assert memory.status()["autograph_cut"] == count - limits.MAX_LINKS
