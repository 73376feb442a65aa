import random
from contextlib import suppress

import pytest
from fastapi import FastAPI
from pydantic import TypeAdapter, ValidationError

from limits_middleware import LimitsMiddleware, Rule, limits
from tests.support.harness import call, dumps, passes, refused, route, send, verdict

RANGE = Rule(clamp_min=1, clamp_max=100)
BODY, QUERY = route(fields={"n": RANGE}), route(query={"limit": RANGE})


@pytest.mark.parametrize(
    ("given", "clamped"),
    [
        *(("101", "100"), ("100.0000000000000000001", "100"), ("1e999999999999999999999", "100")),
        *(("Infinity", "100"), ("0", "1"), ("-Infinity", "1"), ("1e-99999999999999999999", "1")),
        *(('"5000"', '"100"'), ('" 5_000 "', '"100"'), ('"5e3"', '"100"'), ('"٥٠٠٠"', '"100"')),
        *((r'"\u0035000"', '"100"'), ('"+inf"', '"100"'), ('"-3"', '"1"')),
        *((same, same) for same in ("100", "1.0", "1e2", '"7"', '"many"', '""', "true", "null")),
    ],
)
def test_a_clamp_changes_only_that_value_and_keeps_its_type(given, clamped):
    frame = '\ufeff{{ "a":"é", "n" : {0}, "n":{0}}} '
    assert verdict(BODY, frame.format(given).encode()) == frame.format(clamped).encode()


def test_no_string_that_pydantic_reads_as_a_number_stays_out_of_range():
    rng, readers, read = random.Random(0), [TypeAdapter(int), TypeAdapter(float)], 0
    for _ in range(6000):
        text = "".join(
            rng.choices(["0", "0", "500", "_", "-", "+", ".", " ", "e"], k=rng.randrange(1, 6))
        )
        checked = BODY.check("POST /x", {"n": text})["n"]
        for reader in readers:
            with suppress(ValidationError):
                assert 1 <= reader.validate_python(checked) <= 100, text
                read += 1
    assert read > 1000


async def test_outer_layers_see_the_apps_route_after_a_clamp():
    async def outer(scope, receive, send):
        await LimitsMiddleware(app, BODY)(scope, receive, send)
        assert scope["route"].path == "/x"

    app = FastAPI()
    app.post("/x")(lambda: 1)
    assert "limits-clamped" in (await call(outer, b'{"n":500}')).headers


def test_what_cannot_be_clamped_is_refused():
    for nan in (b"NaN", b'"nan"', b'" -NaN"'):
        assert refused(BODY, b'{"n":%b}' % nan) == (422, "clamp_max", "/n")
    assert refused(BODY, dumps({"n": " " * 997 + "5000"})) == (422, "max_number_chars", "/n")
    assert refused(BODY, b'{"n":[5000]}') == (422, "shape", "/n")
    assert refused(QUERY, b"", request="GET /x?limit=nan") == (422, "clamp_max", "?limit")


def test_a_root_value_is_clamped():
    assert verdict(route(fields={"$": RANGE}), b"5000") == b"100"


def test_a_clamp_is_reported_to_the_app_and_the_client():
    policy = route(fields={"token_budget": Rule(clamp_max=limits.MAX_TOKEN_BUDGET)})
    chunks = [b'{"token_budget":9999', b"9999999}"]
    answer, spy = send(policy, chunks, headers={"transfer-encoding": "chunked"})
    assert answer.headers["limits-clamped"] == "/token_budget=10000000"
    assert spy.scope["limits"].clamped == {"/token_budget": 10_000_000}
    assert spy.headers == {"content-length": str(len(spy.body))}
    answer, spy = send(policy, b'{"token_budget":5}')
    assert not answer.headers
    assert spy.scope["limits"].clamped == {}


def test_the_header_is_ascii_and_bounded():
    answer, _ = send(route(fields={"*": RANGE}), dumps({f"é\r\n,={n}": 500 for n in range(3000)}))
    header = answer.headers["limits-clamped"]
    assert header.startswith("/%C3%A9%0D%0A%2C%3D0=100, ")
    assert header.endswith(" more")
    assert len(header) <= 512


@pytest.mark.parametrize(
    ("given", "clamped"),
    [
        ("q=a+b&limit=5000&z", "q=a+b&limit=100&z"),
        ("l%69mit=%35000&limit=2&limit=+1_000", "l%69mit=100&limit=2&limit=100"),
    ],
)
def test_query_clamps(given, clamped):
    answer, spy = send(QUERY, request=f"GET /x?{given}")
    assert spy.scope["query_string"].decode() == clamped
    assert answer.headers["limits-clamped"] == "?limit=100"


def test_query_caps():
    rules = {"q": Rule(max_chars=2), "tag[]": Rule(max_count=2, max_total_bytes=3)}
    policy = route(query=rules | {"*": Rule(max_bytes=4)})
    assert passes(policy, b"", request="GET /x?q=%C3%A9%C3%A9&tag[]=a&tag%5B%5D=bc&z=1234")
    for query, expected in {
        "q=abc": (413, "max_chars", "?q"),
        "z=12345": (413, "max_bytes", "?z"),
        "tag[]&tag[]&tag[]": (422, "max_count", "?tag[]"),
        "tag[]=ab&tag[]=cd": (413, "max_total_bytes", "?tag[]"),
    }.items():
        assert refused(policy, b"", request=f"GET /x?{query}") == expected


def test_the_header_counts_the_clamps_that_it_has_no_room_for():
    answer, _ = send(route(fields={"[*]": Rule(clamp_max=1)}), dumps([5] * 500))
    *listed, rest = answer.headers["limits-clamped"].split(", ")
    assert rest == f"+{500 - len(listed)} more"


def test_a_body_that_becomes_utf8_is_labelled_so():
    label = {"content-type": "application/json; charset=utf-16", "x-note": "a; charset=utf-16"}
    _, spy = send(route(format="json"), '{"a": 1}'.encode("utf-16"), headers=label)
    assert spy.headers["content-type"] == "application/json; charset=utf-8"
    assert spy.headers["x-note"] == label["x-note"]
