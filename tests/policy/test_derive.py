import asyncio
import datetime
import random
from typing import Annotated

import fastmcp
import jsonschema
import pytest
from fastapi import Body, FastAPI
from mcp.server import MCPServer
from prometheus_client import CollectorRegistry

from limits_middleware import (
    Limit,
    LimitExceeded,
    LimitsMiddleware,
    Policy,
    PolicyError,
    RoutePolicy,
    Rule,
    annotate_openapi,
)
from tests.support.harness import call, passes, refused, route
from tests.support.schema_app import (
    DERIVED,
    app,
    server,
)


def broken(policy, value, request="POST /notes/1", **options):
    try:
        policy.check(request, value, **options)
    except LimitExceeded as error:
        return error.refusal.rule, error.refusal.pointer
    return None


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        ({"title": None, "either": ["ééé"], "loose": "longer", "free": {"a": "longer"}}, None),
        ({"title": "four"}, ("max_chars", "/title")),
        ({"either": "four"}, ("max_chars", "/either")),
        ({"loose": ["four"]}, ("max_chars", "/loose/0")),
        ({"labels": {"a": "", "b": ""}}, ("max_items", "/labels")),
        ({"labels": {"a": "four"}}, ("max_chars", "/labels/a")),
        ({"tree": {"children": [{"name": "four"}]}}, ("max_chars", "/tree/children/0/name")),
        (
            {"tree": {"children": [{"children": [{"name": "four"}]}]}},
            ("max_chars", "/tree/children/0/children/0/name"),
        ),
    ],
)
def test_pydantic_limits_become_rules(value, expected):
    assert broken(DERIVED, value) == expected


def test_queries_forms_and_the_order_of_paths():
    assert broken(DERIVED, {}, "POST /notes/1?q=a&q=b") == ("max_count", "?q")
    assert broken(DERIVED, {"user": "four"}, "POST /login") == ("max_chars", "/user")
    assert broken(DERIVED, {"title": "longer"}, "POST /notes/special") is None
    with pytest.raises(PolicyError, match="OpenAPI 3"):
        Policy.from_openapi({"swagger": "2.0"})


def test_mcp_tools():
    tools = asyncio.run(server.list_tools())
    for given in (tools, {"tools": [tool.model_dump(by_alias=True) for tool in tools]}):
        policy = Policy.from_mcp_tools(given)
        assert broken(policy, {"tags": ["a", "b"]}, "POST /mcp", tool="save") == (
            "max_items",
            "/tags",
        )


def random_schema(rng, depth=0):
    def inner():
        return random_schema(rng, depth + 1)

    keywords = {
        "type": lambda: rng.choice(
            ["string", "array", "object", ["string", "array"], ["object", "null"]]
        ),
        "enum": lambda: [random_value(rng) for _ in range(9)],
        **dict.fromkeys(("maxLength", "maxItems", "maxProperties"), lambda: rng.randrange(3)),
    }
    if depth < 3:
        keywords |= dict.fromkeys(
            ("items", "additionalProperties"), lambda: rng.choice([inner(), inner(), False])
        )
        keywords |= dict.fromkeys(
            ("anyOf", "oneOf", "allOf", "prefixItems"), lambda: [inner(), inner()]
        )
        keywords["properties"] = lambda: {
            key: inner() for key in rng.sample("ab", rng.randrange(1, 3))
        }
        keywords["patternProperties"] = lambda: {"^c": inner()}
    return {
        key: make()
        for key, make in keywords.items()
        if rng.random() < (0.6 if key[0] in "tm" else 0.2)
    }


def random_value(rng, depth=0):
    kind, size = rng.randrange(4 if depth < 3 else 2), rng.randrange(4)
    items = [random_value(rng, depth + 1) for _ in range(size * (kind > 1))]
    return [None, "é" * size, items, dict(zip(rng.sample("abc", 3), items, strict=False))][kind]


def test_a_derived_rule_never_refuses_what_the_schema_allows():
    rng, allowed, caught = random.Random(0), 0, 0
    for _ in range(400):
        schema = random_schema(rng)
        operation = {"requestBody": {"content": {"application/json": {"schema": schema}}}}
        policy = Policy.from_openapi({"openapi": "3.1.0", "paths": {"/x": {"post": operation}}})
        validator = jsonschema.Draft202012Validator(schema)
        for value in (random_value(rng) for _ in range(25)):
            verdict = broken(policy, value, "POST /x")
            caught += verdict is not None
            if validator.is_valid(value):
                allowed += 1
                assert verdict is None, (schema, value)
    assert min(allowed, caught) > 400


def test_merge_lays_rules_and_settings_over_derived_ones():
    own = {"$.title": Rule(max_bytes=4), "free": Rule(max_json_bytes="MINE"), "either": Rule()}
    merged = DERIVED.merge(route("POST /notes/{other}", fields=own, limits={"MINE": 9}))
    assert broken(merged, {"title": "ééé"}) == ("max_bytes", "/title")
    assert broken(merged, {"title": "four"}) == ("max_chars", "/title")
    assert broken(merged, {"free": {"a": "12"}}) == ("max_json_bytes", "/free")
    assert broken(merged, {"either": "longer"}) is None
    wide = DERIVED.merge(Policy([RoutePolicy("/{rest:path}", max_depth=1)], max_body="80 MiB"))
    for path in ("/notes/1", "/elsewhere"):
        assert broken(wide, {"free": {}}, f"POST {path}")[0] == "max_depth"
    assert broken(wide, {"title": "four"}) == ("max_chars", "/title")
    narrow = DERIVED.merge(route("POST /notes/7", max_depth=1))
    assert refused(narrow, b'{"title":"four"}', request="POST /notes/7")[1] == "max_chars"
    assert passes(narrow, b'{"free":{}}', request="POST /notes/8")
    assert passes(
        DERIVED.merge(route("POST /notes/{id}", format="raw")), b"{", request="POST /notes/1"
    )


@pytest.mark.parametrize(
    ("match", "both", "own"),
    [
        ("/projects/big/notes", "POST /projects/big/notes", "PUT /projects/big/notes"),
        ("POST /projects/big/{rest:path}", "POST /projects/big/notes", "POST /projects/big/x"),
        ("POST,PUT /projects/{n}/notes", "POST /projects/1/notes", "PUT /projects/1/notes"),
        ("POST /{id}/big/notes", "POST /projects/big/notes", "POST /x/big/notes"),
    ],
)
def test_merge_keeps_the_rules_where_routes_partly_overlap(match, both, own):
    base = route("GET,POST /projects/{id}/notes", fields={"text": Rule(max_chars=3)})
    merged = base.merge(route(match, max_depth=1))
    for request in (both, "GET /projects/other/notes"):
        assert broken(merged, {"text": "four"}, request) == ("max_chars", "/text")
    for request in (both, own):
        assert broken(merged, {"a": []}, request) == ("max_depth", "/a")
    assert broken(merged, {"text": "four"}, own) is None
    assert broken(merged, {"a": []}, "GET /projects/other/notes") is None


def test_what_the_document_cannot_tell_gives_no_rule():
    other = FastAPI()
    for path, most in (("/i/{id:int}", 1), ("/i/{name}", 9), ("/a/*", 1)):

        @other.post(path)
        def words(words: Annotated[list[str], Body(max_length=most)]):
            pass

    @other.post("/raw")
    def raw(data: Annotated[bytes, Body(max_length=50)]):
        pass

    document = other.openapi()
    document["paths"]["/raw"]["parameters"] = None
    assert passes(Policy.from_openapi(document), b"\x89PNG", request="POST /raw")
    assert passes(Policy.from_openapi(document), b'["a","b"]', request="POST /i/bob")


@pytest.mark.parametrize("kind", ["fastapi", "mcp"])
async def test_a_huge_string_is_refused_after_little_has_been_held(kind):
    if kind == "fastapi":
        inner, policy, path = app, Policy.from_openapi(app.openapi(), max_body="80 MiB"), "/notes/1"
        start, end = b'{"text":"', b'"}'
    else:
        inner, path = server.streamable_http_app(), "/mcp"
        policy = Policy.from_mcp_tools(server, max_body="80 MiB")
        start = b'{"method":"tools/call","params":{"name":"save","arguments":{"text":"'
        end = b'"}},"id":1}'
    registry, held = CollectorRegistry(), []
    guarded = LimitsMiddleware(inner, policy, metrics=registry)

    async def watching(scope, receive, send):
        async def watched_receive():
            held.append(
                sum(registry.get_sample_value(f"limits_{g}_bytes") for g in ("held", "spooled"))
            )
            return await receive()

        await guarded(scope, watched_receive, send)

    answer = await call(watching, [start, *[b"x" * 2**16] * 16 * 70, end], request=f"POST {path}")
    assert b"text is longer than 1,000,000 chars" in answer.body
    assert 900_000 < max(held) <= 2 * 2**20


THREE, HUNDRED = ({"type": "string", "maxLength": most} for most in (3, 100))
FORM = "application/x-www-form-urlencoded"


def taking(schema, *media_types):
    body = {"type": "object", "properties": {"a": schema}}
    content = {media_type: {"schema": body} for media_type in media_types or ["application/json"]}
    return {"requestBody": {"content": content}}


def described(paths, **more):
    return {"openapi": "3.1.0", "paths": paths, **more}


def derived(schema, *media_types, **more):
    return Policy.from_openapi(described({"/x": {"post": taking(schema, *media_types)}}, **more))


def test_prefixes():
    servers = [{"url": "https://{host}/{v}/", "variables": {"v": {"default": "v1"}}}]
    document = described({"/x": {"post": taking(THREE)}}, servers=servers)
    for prefix, applies in ((None, ["/v1/x", "/x"]), ("/api", ["/api/x"]), ("", ["/x"])):
        policy, paths = Policy.from_openapi(document, prefix=prefix), ("/v1/x", "/api/x", "/x")
        assert [p for p in paths if broken(policy, {"a": "four"}, f"POST {p}")] == applies
        annotated = annotate_openapi(document, policy, prefix=prefix)["paths"]["/x"]["post"]
        assert "max_chars" in [row["rule"] for row in annotated["x-limits"]]


def test_a_number_in_a_query_or_a_form_is_not_a_short_string():
    either = {"anyOf": [{"type": "integer"}, THREE]}
    parameters = [{"name": "q", "in": "query", "schema": either}]
    policy = Policy.from_openapi(described({"/x": {"get": {"parameters": parameters}}}))
    assert broken(policy, b"", "GET /x?q=12345") is None
    for types in ([FORM], [FORM, "application/json"]):
        assert passes(derived(either, *types), b"a=12345", headers={"content-type": FORM})


@pytest.mark.parametrize("other", ["/n/", "/n#b"])
def test_paths_that_a_request_cannot_tell_apart_get_the_looser_cap(other):
    paths = {"/n": {"post": taking(THREE)}, other: {"post": taking(HUNDRED)}}
    policy = Policy.from_openapi(described(paths))
    assert broken(policy, {"a": "x" * 100}, "POST /n/") is None
    assert broken(policy, {"a": "x" * 101}, "POST /n") == ("max_chars", "/a")


def test_references_and_the_query_method_follow_the_specs():
    beside = {"properties": {"a": {"$ref": "#/any/1", "maxLength": 1}}, "any": [{}, THREE]}
    for dialect, longest in (("http://json-schema.org/draft-07/schema#", 3), ("", 1)):
        policy = Policy.from_mcp_tools(
            [{"name": "t", "inputSchema": beside | {"$schema": dialect}}]
        )
        assert broken(policy, {"a": "x" * longest}, "POST /mcp", tool="t") is None
        assert broken(policy, {"a": "x" * (longest + 1)}, "POST /mcp", tool="t")
    policy = Policy.from_openapi(described({"/x": {"query": taking(THREE)}}))
    assert broken(policy, {"a": "four"}, "QUERY /x") == ("max_chars", "/a")


def test_the_rule_that_can_be_stated_is():
    policy = derived({"anyOf": [{"type": "string"}, {"type": "array", "maxItems": 1}]})
    assert broken(policy, {"a": "x" * 9999}, "POST /x") is None
    assert broken(policy, {"a": [1, 2]}, "POST /x") == ("max_items", "/a")
    policy = derived(THREE, "application/json", FORM)
    assert broken(policy, {"a": "four"}, "POST /x") == ("max_chars", "/a")
    assert refused(policy, b"a=four", headers={"content-type": FORM})[1] == "max_chars"
    assert passes(policy, b"a=one", headers={"content-type": FORM})


@pytest.mark.parametrize(
    ("schema", "taken"),
    [
        ({"enum": ["red", "blue"]}, "purple"),
        ({"type": "string", "format": "base64", "maxLength": 90}, "A" * 120),
        ({"const": "x" * 200}, "x" * 200),
        ({"type": "string", "format": "uuid"}, "urn:uuid:00000000-0000-0000-0000-000000000001"),
    ],
)
def test_words_are_bounded(schema, taken):
    assert broken(derived(schema), {"a": taken}, "POST /x") is None
    assert broken(derived(schema), {"a": "x" * 201}, "POST /x") == ("max_chars", "/a")


def test_annotating_yaml_and_a_route_with_a_convertor():
    shared, today = taking({}), datetime.date(2026, 1, 1)
    document = described({"/i/{id}": {"post": shared}, "/j": {"post": shared}}, info={"v": today})
    annotated = annotate_openapi(document, route("/i/{id:int}", max_body=7))
    assert annotated["paths"]["/i/{id}"]["post"]["x-limits"][0]["value"] == 7
    assert "x-limits" not in annotated["paths"]["/j"]["post"]
    assert annotated["x-limits"][0]["value"] == 10 * 2**20


@pytest.mark.parametrize("kind", [MCPServer, fastmcp.FastMCP])
def test_rules_beside_a_tools_arguments(kind):
    tools, own = kind("notes"), Limit("MAX_TITLE", 4, hint="Be brief.")

    @tools.tool()
    def save(
        title: Annotated[str, Rule(max_bytes=own)],
        body: str | list[Annotated[str, Rule(max_bytes=2)]] = "",
    ) -> None:
        pass

    policy = Policy.from_mcp_tools(tools)
    with pytest.raises(LimitExceeded, match=r"MAX_TITLE.*Be brief"):
        policy.check("POST /mcp", {"title": "ééé"}, tool="save")
    assert broken(policy, {"body": "any string"}, "POST /mcp", tool="save") is None
    assert broken(policy, {"body": ["one"]}, "POST /mcp", tool="save") == ("max_bytes", "/body/0")


def test_a_policy_is_written_as_toml_that_reads_back(tmp_path):
    own = Policy(
        [
            RoutePolicy(
                ["/é", "/b"], fields={'["a.\\"b"]': Rule(max_items=Limit("N", 2, "items"))}
            ),
            RoutePolicy(
                "/rpc", tools={"a b": {"x": Rule(clamp_min=-1)}}, quota=None, max_body=None
            ),
        ],
        limits={"MINE": "3 KiB", "MAX_FACT_BYTES": 5},
        quota=["MINE/hour", "5 requests/minute"],
        idle_timeout=0.5,
        spool_dir=None,
    )
    for policy in (own, DERIVED, Policy.preset("openai")):
        (tmp_path / "limits.toml").write_text(policy.to_toml())
        read = Policy.from_toml(tmp_path / "limits.toml")
        assert read.inventory() == policy.inventory()
    with pytest.raises(PolicyError, match="client is a function"):
        Policy(client=id).to_toml()
