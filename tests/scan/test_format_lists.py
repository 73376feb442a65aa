"""Several matches or formats on one route, and totals that several rules share."""

import httpx
import pytest

from limits_middleware import Policy, PolicyError, RoutePolicy, Rule
from tests.support.harness import dumps, passes, refused, route, send

TOML = """
[[route]]
match = ["POST /notes", "PUT /notes/{id}"]
format = ["json", "form"]
[route.fields]
title = { max_bytes = 6, max_total_bytes = 10, pool = "text" }
"tags[*]" = { max_bytes = 6, pool = "text" }
"""


@pytest.fixture
def notes(tmp_path):
    (file := tmp_path / "limits.toml").write_text(TOML)
    return Policy.from_toml(file)


def status(policy, target="POST /notes", **content):
    request = httpx.Request("POST", "http://x", **content)
    headers = {"content-type": request.headers.get("content-type", "text/plain")}
    return send(policy, request.read(), request=target, headers=headers)[0].status


@pytest.mark.parametrize("target", ["POST /notes", "PUT /notes/7"])
@pytest.mark.parametrize(
    ("note", "expected"),
    [
        ({"title": "123456", "tags": ["12", "34"]}, 200),
        ({"title": "1234567"}, 413),
        ({"tags": ["1234567"]}, 413),
        ({"title": "123456", "tags": ["12", "345"]}, 413),
    ],
)
def test_the_fields_apply_to_every_match_and_format(notes, target, note, expected):
    assert status(notes, target, json=note) == expected
    assert status(notes, target, data=note) == expected
    assert status(notes, target, data=note, files={"file": b"x" * 99}) == expected
    assert status(notes, "PUT /notes", json=note) == 200


@pytest.mark.parametrize("label", ["text/plain", "application/x-www-form-urlencoded"])
def test_a_body_that_opens_like_json_is_checked_as_json(notes, label):
    options = {"request": "POST /notes", "headers": {"content-type": label}}
    assert refused(notes, b' \n{"title": "1234567"}', **options) == (413, "max_bytes", "/title")


def test_a_form_cannot_hide_in_json(notes):
    label = {"content-type": "application/x-www-form-urlencoded"}
    answer, _ = send(notes, b'{"a": "&title=1234567&"}', request="POST /notes", headers=label)
    assert answer.status == 413
    label = {"content-type": "multipart/form-data; boundary=x"}
    assert refused(notes, b"{}", request="POST /notes", headers=label)[:2] == (400, "malformed")


def test_a_pool_shares_its_count_and_no_other_rule_joins_it():
    shared = {"a[*]": Rule(max_count=3, pool="p"), "b[*]": Rule(pool="p")}
    policy = route(fields=shared | {"c[*]": Rule(max_count=3)})
    assert passes(policy, dumps({"a": [1, 2], "b": [3], "c": [4, 5, 6]}))
    assert refused(policy, dumps({"a": [1, 2], "b": [3, 4]}))[1:] == ("max_count", "/b/1")


def test_a_merge_does_not_drop_the_fields_of_a_list_of_formats(notes):
    with pytest.raises(PolicyError, match="keep 'json' in a list"):
        notes.merge(route("POST /notes", format="multipart"))


def test_a_misspelt_pool_is_warned_of():
    with pytest.warns(UserWarning, match="pool 'txt'"):
        route(fields={"a": Rule(max_count=1, pool="text"), "b": Rule(pool="txt")})


def test_merging_and_the_inventory(notes):
    tighter = RoutePolicy("PUT /notes/{id}", fields={"title": Rule(max_bytes=2)})
    merged = notes.merge(Policy([tighter]))
    assert status(merged, "PUT /notes/7", data={"title": "123"}) == 413
    assert status(merged, "PUT /notes/7", json={"title": "12", "tags": ["12345", "1234"]}) == 413
    assert status(merged, "POST /notes", data={"title": "123"}) == 200
    pooled = [row for row in notes.inventory() if row.get("pool") == "text"]
    assert {row["rule"] for row in pooled} == {"max_total_bytes"}
    assert all("POST /notes" in row["route"] and "PUT /notes" in row["route"] for row in pooled)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"match": []}, "match"),
        ({"format": []}, "format"),
        ({"format": ["json", "jsn"]}, "jsn"),
        ({"format": ["json", "mcp"]}, "format"),
    ],
)
def test_mistakes(options, message):
    with pytest.raises(PolicyError, match=message):
        route(**options)


def test_with_auto_in_the_list_what_cannot_be_read_is_left_to_the_app():
    policy = route(format=["json", "auto"], fields={"t": Rule(max_bytes=1)})
    assert all(passes(policy, body) for body in (b'{"t":', b"<t>12</t>", b"\x81\xa1t"))
    assert refused(policy, b'{"t":"12"}', headers={"content-type": "a/b"})[1] == "max_bytes"
    clamping = route(format=["json", "auto"], fields={"n": Rule(clamp_max=1)})
    assert clamping.check("POST /x", {"n": 2}) == {"n": 1}
    assert refused(clamping, b'{"n":2}', headers={"content-type": "a/b"})[1] == "clamp_max"
