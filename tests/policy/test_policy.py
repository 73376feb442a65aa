import copy
import pickle
import sys

import pytest
from fastapi import FastAPI

from limits_middleware import (
    Limit,
    LimitExceeded,
    LimitsMiddleware,
    Policy,
    PolicyError,
    RoutePolicy,
    Rule,
    limits,
    read_batches,
)
from limits_middleware.rules.options import (
    ROUTE_SETTINGS,
    SETTINGS,
    PolicyArguments,
    RouteArguments,
)
from tests.support.harness import call, route, send

TOML = """\
max_body = "2 MiB"

[limits]
MAX_NOTE_BYTES = "4 B"  # é

[[route]]
match = "POST /notes"
idle_timeout = "500 ms"
[route.fields]
"notes[*].text" = { max_bytes = "MAX_NOTE_BYTES" }

[[route]]
match = "get /search"
max_depth = "none"
[route.query]
limit = { clamp_min = 1, clamp_max = "MAX_RECALL_LIMIT" }
"""


def value_of(policy, rule):
    return next(row["value"] for row in reversed(policy.inventory()) if row["rule"] == rule)


def test_an_entry_is_an_int_that_knows_itself():
    fact = limits.MAX_FACT_BYTES
    assert (fact, str(fact), fact.name, fact.unit) == (2**20, "1048576", "MAX_FACT_BYTES", "bytes")
    assert pickle.loads(pickle.dumps(fact)).hint == copy.deepcopy(fact).hint == fact.hint
    assert all(entry.reason and entry.name == name for name, entry in Policy().limits.items())
    assert limits.MAX_COMPILE_BODY_BYTES == 80 * 2**20


def test_clamp_functions_and_metadata_bytes():
    for name, cap in {
        "clamp_recall_limit": 1000,
        "clamp_hops": 10,
        "clamp_token_budget": 10**7,
    }.items():
        for table in (limits, Policy().limits):
            assert [getattr(table, name)(n) for n in (1, cap, cap + 1)] == [1, cap, cap]
    assert Policy(limits={"MAX_WHY_HOPS": 3}).limits.clamp_hops(9) == 3
    assert limits.metadata_bytes({"a": ["é", "\ud83d"]}) == 18
    loop = []
    loop.append(loop)
    assert limits.metadata_bytes(loop) == limits.metadata_bytes({"a": object()}) == sys.maxsize


def test_explicit_wins_over_the_environment_which_wins_over_the_default(monkeypatch):
    def cap(**given):
        return value_of(
            route(fields={"t": Rule(max_bytes=limits.MAX_FACT_BYTES)}, limits=given), "max_bytes"
        )

    before = Policy()
    monkeypatch.setenv("LIMITS_MAX_FACT_BYTES", " 2mib")
    assert (cap(), cap(MAX_FACT_BYTES=5)) == (2 * 2**20, 5)
    assert before.limits.MAX_FACT_BYTES == limits.MAX_FACT_BYTES == 2**20
    monkeypatch.setenv("LIMITS_MINE", "7")
    assert route(max_body=Limit("MINE", 3, hint="Less.")).limits.MINE.hint == "Less."
    assert value_of(route(max_body=Limit("MINE", 3)), "max_body") == 7
    monkeypatch.setenv("LIMITS_MAX_FACT_BYTES", "2 MiBs")
    with pytest.raises(PolicyError, match=r"LIMITS_MAX_FACT_BYTES.*'MiB'"):
        Policy()


def test_derived_limits_follow(monkeypatch):
    monkeypatch.setenv("LIMITS_MAX_TRANSCRIPT_BYTES", "10")
    assert Policy(limits={"MAX_TOTAL_MEDIA_BYTES": 100}).limits.MAX_COMPILE_BODY_BYTES == 120
    assert Policy(limits={"MAX_COMPILE_BODY_BYTES": 7}).limits["MAX_COMPILE_BODY_BYTES"] == 7
    monkeypatch.delenv("WEB_CONCURRENCY", raising=False)
    whole = value_of(Policy(), "budget")
    monkeypatch.setenv("WEB_CONCURRENCY", "4")
    assert value_of(Policy(), "budget") == whole // 4


@pytest.mark.parametrize(
    ("written", "size"),
    [("64 KiB", 65536), ("1.5mb", 1_500_000), (" 1kB ", 1000), ("1,024", 1024), ("2_000 b", 2000)],
)
def test_sizes(written, size):
    assert value_of(Policy(max_body=written), "max_body") == size


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: Rule(max_byte=1), "Did you mean 'max_bytes'"),
        (lambda: Rule(max_bytes=-1), "max_bytes: must be 0 or more"),
        (lambda: Rule(max_bytes=True), "not True"),
        (lambda: Rule(max_bytes="1,5 MB"), "can't read '1,5 MB'"),
        (lambda: Rule(max_items="4 KiB"), "has a unit"),
        (lambda: Policy(max_bdoy=1), "Did you mean 'max_body'"),
        (lambda: Policy(max_body="1 MiBi"), "max_body: .*Did you mean 'MiB'"),
        (lambda: Policy(idle_timeout=0), "more than 0"),
        (lambda: Policy(hold="no"), "true or false"),
        (lambda: Policy(["POST /x"]), "list of RoutePolicy"),
        (lambda: Policy(limits={"MAX_FACT_BYTE": 1}), "Did you mean 'MAX_FACT_BYTES'"),
        (lambda: Policy(limits={"A": "B", "B": "A"}), "in terms of itself"),
        (lambda: route(max_body=Limit("A", 1), max_depth=Limit("A", 2)), "two different limits"),
        (lambda: route("PSOT /x"), "Did you mean 'POST'"),
        (lambda: route("POST x"), "like 'POST /path'"),
        (lambda: route("/files/*"), "{name:path}"),
        (lambda: route("/{a:pth}"), "Did you mean 'path'"),
        (lambda: route(budget=1), "of the whole policy"),
        (lambda: route(format="jsno"), "route '/x': format: .*Did you mean 'json'"),
        (lambda: route(fields={"a[0].b": Rule()}), r"Did you mean 'a\[\*\].b'"),
        (lambda: route(fields={"a[]": Rule()}), r"Did you mean 'a\[\*\]'"),
        (lambda: route(fields={"a..b": Rule()}), "Did you mean 'a.b'"),
        (lambda: route(fields={"/a/b": Rule()}), "Did you mean 'a.b'"),
        (lambda: route(fields={"a": 5}), "expected a rule"),
        (
            lambda: route(fields={"a": Rule(max_bytes="MAX_FACT")}),
            "'a': max_bytes: .*'MAX_FACT_BYTES'",
        ),
        (lambda: route(fields={"a": Rule(clamp_min=2, clamp_max=1)}), "above clamp_max"),
        (lambda: route(fields={"a": Rule()}, format="raw"), "can't apply fields"),
        (lambda: route(fields={"a": Rule()}, tools={"t": {}}), "can't apply tools"),
        (lambda: route(fields={"a": Rule(max_items=1)}, format="form"), "applies to JSON"),
        (lambda: route(fields={"a": Rule(clamp_max=1)}, format="form"), "to a form"),
        (lambda: route(query={"a": Rule(max_json_bytes=1)}), "applies to JSON"),
        (lambda: route(fields={"a": Rule(clamp_max=1)}, hold=False), "needs hold"),
        (lambda: route(format="jsonl", oversized_lines="skip", hold=False), "needs hold"),
        (lambda: route(max_line=5), "format = 'jsonl'"),
    ],
)
def test_a_mistake_is_named(build, message):
    with pytest.raises(PolicyError, match=message):
        build()


def test_a_policy_is_immutable():
    fields = {"t": Rule(max_bytes=1)}
    policy = route(fields=fields)
    fields.clear()
    assert send(policy, b'{"t":"12"}')[0].status == 413
    for target, name in (
        (policy, "routes"),
        (policy.routes[0], "match"),
        (Rule(), "max_bytes"),
        (policy.limits, "MAX_FACT_BYTES"),
    ):
        with pytest.raises(AttributeError):
            setattr(target, name, 1)


def test_an_unreachable_cap_is_a_warning():
    with pytest.warns(UserWarning, match="'t': max_bytes .* is unreachable"):
        route(fields={"t": Rule(max_bytes="11 MiB")})


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_toml_as_people_save_it(tmp_path, encoding, newline):
    (tmp_path / "p.toml").write_text(TOML, encoding, newline=newline)
    policy = Policy.from_toml(tmp_path / "p.toml")
    with pytest.raises(LimitExceeded) as caught:
        policy.check("POST /notes", {"notes": [{"text": "12345"}]})
    assert (caught.value.refusal.limit, caught.value.refusal.max) == ("MAX_NOTE_BYTES", 4)
    assert (value_of(policy, "max_body"), value_of(policy, "idle_timeout")) == (2 * 2**20, 0.5)
    assert send(policy, request="HEAD /search?limit=5000")[1].scope["query_string"] == b"limit=1000"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (b"max_body = 2 MiB", "not valid TOML.*line 1"),
        (b"# caf\xe9", "Save it as UTF-8"),
        (b"[[routes]]\nmatch='/x'", "Did you mean 'route'"),
        (b"[route]\nmatch='/x'", "double brackets"),
        (b"[[route]]\nmax_body=1", "route 1: it needs a match"),
        (b"[[route]]\nmatch='/x'\n[route.field]", "Did you mean 'fields'"),
        (b"[[route]]\nmatch='/x'\n[route.fields]\na.b={max_bytes=1}", 'in quotes: "a.b"'),
        (b"[limits]\nmax_body=1", r"above \[limits\]"),
        (None, "can't be read"),
    ],
)
def test_a_mistake_in_toml_names_the_file(tmp_path, text, message):
    if text:
        (tmp_path / "p.toml").write_bytes(text)
    with pytest.raises(PolicyError, match=rf"p\.toml: .*{message}"):
        Policy.from_toml(tmp_path / "p.toml")


MATCHES = ["GET,POST /a", "/a/{id}/b", "/a/special/b", "PUT /f/{rest:path}", "/n/{n:int}.json", "/"]


@pytest.mark.parametrize(
    ("request_line", "index"),
    [
        *(("POST /a", 0), ("HEAD /a", 0), ("POST //a//", 0), ("POST /a\n", 0), ("PUT /a", None)),
        *(("PATCH /a/special/b", 1), ("POST /a/1/2/b", None), ("PUT /f/x/y", 3), ("PUT /f/", 3)),
        *(("PUT /fx", None), ("POST /n/12.json", 4), ("POST /n/x.json", None), ("post /a", 0)),
        *(("POST /", 5), ("POST /A", None)),
    ],
)
def test_matching(request_line, index):
    policy = Policy([RoutePolicy(match, max_body=n) for n, match in enumerate(MATCHES)], max_body=9)
    answer, _ = send(policy, b"x" * 10, request=request_line)
    assert answer.json["max"] == (9 if index is None else index)


@pytest.mark.parametrize("own", [True, False])
async def test_the_root_path_is_left_out(own):

    app = FastAPI(root_path="/api" if own else "")
    app.post("/facts")(lambda: 1)
    guarded = LimitsMiddleware(app, route("POST /facts", max_body=1))
    for path, status in {"/api/facts": 413, "/facts": 413, "/apix/facts": 404}.items():
        answer = await call(guarded, b"12", request=f"POST {path}", root_path="" if own else "/api")
        assert answer.status == status


def test_check_takes_bytes_or_a_value():
    policy = route(fields={"t": Rule(max_bytes=2), "n": Rule(clamp_max=5)})
    value = {"t": "é", "n": 5}
    assert policy.check("POST /x", value) is value
    assert policy.check("POST /x", {"n": 9.5}) == {"n": 5}
    assert policy.check("POST /x", b'{"n": 9}') == b'{"n": 5}'
    deep = []
    for _ in range(100_000):
        deep = [deep]
    wrong = {"max_bytes": {"t": "abc"}, "malformed": {"t": {1}}, "max_depth": {"z": deep}}
    for rule, data in (wrong | {"max_number_chars": {"z": 10**5000}}).items():
        with pytest.raises(LimitExceeded) as caught:
            policy.check("POST /x", data)
        assert pickle.loads(pickle.dumps(caught.value)).refusal.rule == rule
    with pytest.raises(PolicyError, match="tool= needs format 'mcp'"):
        policy.check("POST /x", {}, tool="t")


@pytest.mark.parametrize(
    "settings",
    [
        {"client": "x-api-key"},
        {"weight": 0},
        {"client_share": 0},
        {"client_share": 75},
        {"max_concurrent": 0},
    ],
)
def test_a_wrong_setting_is_named(settings):
    with pytest.raises(PolicyError, match=f"^{next(iter(settings))}: "):
        Policy(**settings)


def test_a_strict_check_needs_a_route():
    policy = route("POST /notes")
    assert policy.check("POST /note", b"1") == policy.check("POST /notes", b"1", strict=True)
    with pytest.raises(PolicyError, match="'POST /note' matches no route"):
        policy.check("POST /note", b"1", strict=True)


def test_a_name_takes_the_unit_of_its_use():
    limits = {"SLOW": "PATIENCE", "PATIENCE": "2 min", "MAX_TAGS": 1}
    policy = route(limits=limits, idle_timeout="SLOW", fields={"$": Rule(max_items="MAX_TAGS")})
    found = [(policy.limits[name], policy.limits[name].unit) for name in limits]
    assert found == [(120, "seconds"), (120, "seconds"), (1, "items")]
    assert send(policy, b"[1,2]")[0].json["detail"] == "The body has more than 1 item (MAX_TAGS)."
    with pytest.raises(PolicyError, match="SLOW: unknown unit 's'"):
        route(limits={"SLOW": "30 s"}, max_body="SLOW")


@pytest.mark.parametrize("workers", ["0", "auto"])
def test_an_odd_number_of_workers_stops_nothing(workers, monkeypatch, tmp_path):
    monkeypatch.setenv("WEB_CONCURRENCY", workers)
    assert send(Policy(budget="1 GiB"), b"{}")[0].status == 200
    (tmp_path / "log").write_text("1\n")
    assert next(read_batches(tmp_path / "log")).events == [1]
    assert send(Policy(), b"{}")[0].status == 200


def test_each_setting_has_its_keyword():
    assert RouteArguments.__optional_keys__ == ROUTE_SETTINGS.keys()
    assert PolicyArguments.__optional_keys__ == SETTINGS.keys()
