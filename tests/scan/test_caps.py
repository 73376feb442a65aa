"""Each cap at N and N+1. ``verdict`` feeds a body whole, byte by byte and at random splits."""

import json
import logging

import pytest

from limits_middleware import Limit, Policy, Rule, limits
from tests.support.harness import dumps, passes, refused, route, send, verdict

# A character as written, with its bytes, and its bytes in compact JSON.
SPELLINGS = [
    *(("a", 1, 1), ("é", 2, 2), ("あ", 3, 3), ("😀", 4, 4), (r"\u0061", 1, 1), (r"\u3042", 3, 3)),
    *((r"\ud83d\ude00", 4, 4), (r"\ud83d", 3, 3), (r"\n", 1, 2), (r"\u0001", 1, 6), (r"\/", 1, 1)),
]


@pytest.mark.parametrize(("written", "size", "compact"), SPELLINGS)
def test_string_caps(written, size, compact):
    body = f'{{"t": "{written * 5}"}}'.encode()
    measures = {"max_bytes": 5 * size, "max_total_bytes": 5 * size, "max_chars": 5}
    for option, measure in (measures | {"max_json_bytes": 5 * compact + 2}).items():
        assert passes(route(fields={"t": {option: measure}}), body)
        assert refused(route(fields={"t": {option: measure - 1}}), body) == (413, option, "/t")
    assert passes(route(max_string_bytes=5 * size), body)
    assert refused(route(max_string_bytes=5 * size - 1), body) == (413, "max_string_bytes", "/t")
    key = f'[{{"{written * 5}":1}}]'.encode()
    assert passes(route(max_key_bytes=5 * size), key)
    assert refused(route(max_key_bytes=5 * size - 1), key) == (413, "max_key_bytes", "/0")


@pytest.mark.parametrize(
    ("setting", "body", "measure", "status", "pointer"),
    [
        ("max_body", b'{"a": 1}', 8, 413, None),
        ("max_depth", b'[[{"a":["[[[["]}]]', 4, 422, "/0/0/a"),
        ("max_values", b'{"a":[1,null],"b":""}', 5, 422, "/b"),
        ("max_number_chars", b"[-Infinity,-1.5e+3]", 7, 422, "/1"),
        ("max_container_items", b'{"a":[1,2,3]}', 3, 422, "/a"),
    ],
)
def test_settings(setting, body, measure, status, pointer):
    assert passes(route(**{setting: measure}), body)
    assert refused(route(**{setting: measure - 1}), body) == (status, setting, pointer)


@pytest.mark.parametrize(
    ("path", "option", "body", "measure", "status", "pointer"),
    [
        ("a", "max_items", b'{"a":[[],{},3]}', 3, 422, "/a"),
        ("$", "max_items", b'{"a":1,"a":2}', 2, 422, ""),
        ("[*].p", "max_count", b'[{"p":1},{"p":null},{},{"p":"x"}]', 2, 422, "/3/p"),
        ("*[*]", "max_total_bytes", b'{"a":["xx","x"],"b":["xx"]}', 5, 413, "/b/0"),
        ("m", "max_json_bytes", b'{"m": {\r\n  "a" : [1.50, "\\u0062"]\r\n}}', 16, 413, "/m"),
        ('["a.b/~"]', "max_bytes", b'{"a.b/~":"xx"}', 2, 413, "/a.b~1~0"),
    ],
)
def test_rules(path, option, body, measure, status, pointer):
    assert passes(route(fields={path: {option: measure}}), body)
    assert refused(route(fields={path: {option: measure - 1}}), body) == (status, option, pointer)


@pytest.mark.parametrize(
    "body", [b'{"t":"a","t":"12345"}', b'{"t":"12345","t":"a"}', rb'{"\u0074":"12345"}']
)
def test_every_duplicate_and_spelling_of_a_key_is_measured(body):
    assert refused(route(fields={"t": Rule(max_bytes=4)}), body) == (413, "max_bytes", "/t")


def test_the_first_cap_in_byte_order_decides_and_ties_go_to_the_aggregate_then_the_innermost():
    def rule_for(body=b'{"m":{"t":"12345"}}', outer=99, **options):
        settings = {"max_body": options.pop("max_body", 99)}
        fields = {
            "m": Rule(max_json_bytes=min(outer, settings["max_body"])),
            "m.t": Rule(**options),
        }
        return refused(route(fields=fields, **settings), body)[1:]

    assert rule_for(max_bytes=4, max_total_bytes=4) == ("max_total_bytes", "/m/t")
    assert rule_for(max_bytes=3, max_total_bytes=4) == ("max_bytes", "/m/t")
    assert rule_for(max_bytes=4, outer=10) == ("max_bytes", "/m/t")
    assert rule_for(max_bytes=4, outer=9) == ("max_json_bytes", "/m")
    assert rule_for(max_bytes=4, max_body=15) == ("max_body", None)
    assert rule_for(max_bytes=4, max_body=16) == ("max_bytes", "/m/t")
    assert rule_for(b'{"m":{"t":"12345\\x', max_bytes=4) == ("max_bytes", "/m/t")
    declared, _ = send(route(fields={"t": Rule(max_bytes=1)}, max_body=12), b'{"t":"123456"}')
    assert declared.json["rule"] == "max_body"


def test_where_two_paths_match_both_apply():
    policy = route(fields={"*": Rule(max_bytes=3), "t": Rule(max_bytes=9, max_chars=2)})
    assert refused(policy, '{"t":"éé"}'.encode())[1] == "max_bytes"
    assert refused(policy, b'{"t":"abc"}')[1] == "max_chars"


def test_a_rule_of_its_own_replaces_the_setting_for_every_string_or_container():
    fields = {"t": Rule(max_bytes=5), "list": Rule(max_items=3)}
    policy = route(fields=fields, max_string_bytes=1, max_container_items=2)
    assert passes(policy, b'{"t":"12345","list":[1,2,3]}')
    assert refused(policy, b'{"u":"12"}') == (413, "max_string_bytes", "/u")


def test_rules_describe_a_shape():
    policy = route(fields={"fact": Rule(max_bytes=4), "rows": Rule(max_items=2), "rows[*]": Rule()})
    assert refused(policy, b'{"fact":["12345"]}') == (422, "shape", "/fact")
    assert refused(policy, b'{"rows":{}}') == (422, "shape", "/rows")
    assert refused(policy, b"[]") == (422, "shape", "")
    assert passes(policy, b'{"fact":123456,"rows":null,"other":[{"a":"123456"}]}')
    either = route(fields={"content": Rule(max_bytes=4), "content[*].text": Rule(max_bytes=4)})
    assert passes(either, b'{"content":"1234"}')
    assert passes(either, b'{"content":[{"text":"1234"}]}')
    assert refused(either, b'{"content":{"text":"12345"}}') == (422, "shape", "/content")


@pytest.mark.parametrize(
    ("limit", "format", "make"),
    [
        (limits.DEFAULT_MAX_BODY, "auto", lambda n: b" " * n),
        (limits.DEFAULT_MAX_DEPTH, "auto", lambda n: b"[" * n + b"]" * n),
        (limits.DEFAULT_MAX_NUMBER_CHARS, "auto", lambda n: b"[" + b"1" * n + b"]"),
        (limits.DEFAULT_MAX_KEY_BYTES, "auto", lambda n: b'{"' + b"k" * n + b'":0}'),
        (limits.DEFAULT_MAX_LINE, "jsonl", b"0".ljust),
        (limits.DEFAULT_MAX_PARTS, "form", lambda n: b"a&" * n),
    ],
)
def test_the_defaults(limit, format, make):
    assert send(Policy(format=format), make(limit))[0].status == 200
    problem = send(Policy(format=format), make(limit + 1))[0].json
    assert (problem["limit"], problem["max"]) == (limit.name, limit)


def test_the_problem_document():
    policy = route(fields={"fragments[*].content": Rule(max_bytes=limits.MAX_FRAGMENT_BYTES)})
    fragments = [{}, {}, {}, {"content": "x" * (limits.MAX_FRAGMENT_BYTES + 1)}]
    answer, _ = send(policy, dumps({"fragments": fragments}))
    assert answer.headers["content-type"] == "application/problem+json"
    assert answer.json == {
        "type": "about:blank",
        "title": "Content Too Large",
        "status": 413,
        "detail": "fragments[3].content is larger than 1 MiB (MAX_FRAGMENT_BYTES)."
        " Split it into smaller fragments.",
        "rule": "max_bytes",
        "limit": "MAX_FRAGMENT_BYTES",
        "max": 1048576,
        "unit": "bytes",
        "pointer": "/fragments/3/content",
    }


@pytest.mark.parametrize("key", ["k", "k" * 10_000, "😀" * 3000, '\0\n"~/' * 1000, "\ud83d" * 99])
def test_a_refusal_is_short_and_echoes_no_value(key, caplog):
    wordy = Limit("L" * 64, 4, hint="Please. " * 200)
    value = ["SECRET"] * 1000
    for _ in range(5):
        value = {key: value}
    send(Policy())  # a process's first middleware logs its budget
    with caplog.at_level(logging.INFO):
        answer, _ = send(route(max_string_bytes=wordy), dumps(value))
    assert answer.status == 413
    assert len(answer.body) < 1024
    [record] = caplog.records
    assert "\n" not in record.getMessage()
    assert "SECRET" not in answer.body.decode() + record.getMessage()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
@pytest.mark.parametrize("headers", [{}, {"content-type": "text/plain"}])
def test_a_named_format_applies_whatever_the_label_or_encoding(encoding, headers):
    policy = route(fields={"t": Rule(max_bytes=4)})
    body = '{"t":"12345"}'.encode(encoding)
    assert refused(policy, body, request="GET /x", headers=headers) == (413, "max_bytes", "/t")
    assert json.loads(verdict(policy, '{"t":"éé"}'.encode(encoding))) == {"t": "éé"}


def test_transcoding_makes_the_headers_match():
    headers = {"content-type": "application/json; charset=UTF-16"}
    _, spy = send(route(format="json"), '["é"]'.encode("utf-16"), headers=headers)
    assert spy.body == '["é"]'.encode()
    assert spy.headers == {"content-type": "application/json; charset=utf-8", "content-length": "6"}


def test_a_named_format_fails_closed():
    policy = route(format="json")
    assert verdict(policy, b'\xef\xbb\xbf{"a":1,}')["offset"] == 10
    assert "ends too early" in verdict(policy, b'{"a":"\\u12')["detail"]
    utf7 = {"content-type": "application/json; charset=utf-7"}
    assert refused(policy, b"{}", headers=utf7) == (415, "encoding", None)
    assert passes(policy, b"", request="GET /x", headers={"content-type": "application/json"})


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32-be"])
def test_auto_inspects_a_copy_and_leaves_the_unreadable_to_the_app(encoding):
    policy, form = Policy(max_depth=3), {"content-type": "application/x-www-form-urlencoded"}
    assert refused(policy, " \r\n[[[[]]]]".encode(encoding), headers=form)[1] == "max_depth"
    for text in ("[[[]]]", "[oops [[[[]]]]", "text [[[[]]]]", " "):
        assert passes(policy, text.encode(encoding))
    assert refused(Policy(max_body=8), b"[oops 789")[1] == "max_body"


def test_raw_only_counts():
    policy = route(format="raw", max_depth=1, max_body=8)
    assert passes(policy, b"[[[[]]]]", headers={"content-encoding": "gzip"})
    assert refused(policy, b"[[[[]]]] ")[1] == "max_body"


def test_same_as_repeats_rules_at_any_depth_and_shares_their_totals():
    fields = {"name": Rule(max_bytes=3, max_total_bytes=7), "parts[*]": Rule(same_as="$")}
    policy = route(fields=fields)
    assert passes(policy, b'{"name":"abc","parts":[{"parts":[{},{"name":"abc"}]}]}')
    assert refused(policy, b'{"parts":[{"parts":[{"name":"abcd"}]}]}') == (
        413,
        "max_bytes",
        "/parts/0/parts/0/name",
    )
    assert (
        refused(policy, b'{"parts":[{"name":"abc"},{"name":"abc"}],"name":"ab"}')[1]
        == "max_total_bytes"
    )
    assert refused(policy, b'{"parts":["a"]}')[1] == "shape"
    with pytest.raises(ValueError, match="no rule is at or below that path"):
        route(fields={"a": Rule(same_as="b")})


def test_any_shape_leaves_the_types_to_the_app():
    policy = route(fields={"a[*].b": Rule(max_bytes=1, any_shape=True)})
    assert all(passes(policy, body) for body in (b"[]", b'{"a":"xx"}', b'{"a":[{"b":["xx"]}]}'))
    assert refused(policy, b'{"a":[{"b":"xx"}]}')[1] == "max_bytes"
