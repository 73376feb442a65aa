import random
from urllib.parse import unquote_to_bytes

import pytest

from limits_middleware import (
    Policy,
    Rule,
)
from tests.support import samples
from tests.support.forms import MULTIPART, URLENCODED, multipart
from tests.support.harness import (
    passes,
    refused,
    route,
    send,
    verdict,
)


def urlencoded(*pairs):
    return b"&".join(
        name + b"=" + b"".join(b"%%%02X" % byte for byte in value) for name, value in pairs
    )


both = pytest.mark.parametrize(
    ("encode", "headers"), [(multipart, MULTIPART), (urlencoded, URLENCODED)]
)


@both
@pytest.mark.parametrize(
    ("option", "values", "measure", "status"),
    [
        ("max_bytes", ["é\r\n--edg".encode()], 9, 413),
        ("max_chars", ["é😀".encode() + b"\x80\xe3"], 4, 413),
        ("max_total_bytes", [b"12", b"", b"345"], 5, 413),
        ("max_count", [b"1", b"", b"3"], 3, 422),
    ],
)
def test_rules_by_name(encode, headers, option, values, measure, status):
    for name in (b"user.name", b"file"):
        body = encode((b"other", b"x" * 20), *((name, value) for value in values))
        policies = [
            route(format="form", fields={name.decode(): {option: n}})
            for n in (measure, measure - 1)
        ]
        assert passes(policies[0], body, headers=headers)
        assert refused(policies[1], body, headers=headers) == (status, option, f"/{name.decode()}")


@both
@pytest.mark.parametrize("format", ["auto", "form"])
def test_settings(encode, headers, format):
    body = encode((b"a", b"1234"), (b"b", b""))
    assert passes(route(format=format, max_parts=2, max_part_bytes=4), body, headers=headers)
    assert refused(route(format=format, max_parts=1), body, headers=headers) == (
        422,
        "max_parts",
        None,
    )
    assert refused(route(format=format, max_part_bytes=3), body, headers=headers) == (
        413,
        "max_part_bytes",
        "/a",
    )


def test_a_file_with_its_own_cap():
    policy = route(format="form", max_part_bytes=4, fields={"file": Rule(max_bytes=16)})
    assert passes(policy, multipart((b"file", b"x" * 16), (b"t", b"1234")), headers=MULTIPART)
    assert refused(policy, multipart((b"t", b"12345")), headers=MULTIPART)[2] == "/t"


def test_names_are_read_as_apps_read_them():
    policy = route(format="form", fields={"a b": Rule(max_bytes=1)}, max_key_bytes=9)
    assert refused(policy, b"&&z&%61+b=12")[2] == "/a b"
    assert refused(policy, multipart((b" a b ", b"12")), headers=MULTIPART)[1] == "max_bytes"
    accented = route(format="form", fields={"é": Rule(max_bytes=1)})
    assert refused(accented, multipart((b"\xe9", b"12")), headers=MULTIPART)[1] == "max_bytes"
    assert refused(policy, b"0123456789=1")[1] == "max_key_bytes"


GOOD = multipart((b"t", b"1"))


@pytest.mark.parametrize(
    "body",
    [
        GOOD[:-8],
        b"not a form",
        GOOD.replace(b'name="t"', b"size=1"),
        GOOD.replace(b'name="t"', b'name="u"; name="t"'),
        GOOD.replace(b'name="t"', b"name=\"u\"; name*=utf-8''t"),
        GOOD.replace(b"\r\n\r\n", b'\r\nContent-Disposition: form-data; name="u"\r\n\r\n'),
        GOOD.replace(b"Content-Disposition:", b"Content Disposition"),
        multipart((b"u", b"hidden" + multipart((b"t", b"SECRET"))[:-12])),
        GOOD + GOOD,
    ],
)
def test_a_form_that_parsers_could_read_differently(body, caplog):
    assert refused(route(format="form"), body, headers=MULTIPART) == (400, "malformed", None)
    assert passes(Policy(), body, headers=MULTIPART)
    assert {record.name for record in caplog.records} == {"limits_middleware"}


def test_a_form_needs_one_type_and_a_boundary():
    for types in (["multipart/form-data"], [*URLENCODED.values(), *MULTIPART.values()]):
        headers = [("content-type", value) for value in types]
        assert refused(route(format="form"), GOOD, headers=headers)[0] == 400


def test_part_headers_are_bounded():
    frame = len(b'Content-Dispositionform-data; name=""')
    assert passes(Policy(), multipart((b"n" * (8192 - frame), b"")), headers=MULTIPART)
    for body in (
        multipart((b"n" * (8193 - frame), b"")),
        GOOD.replace(b"Con", b"a:b\r\n" * 5000 + b"Con"),
    ):
        assert verdict(Policy(), body, headers=MULTIPART)["limit"] == "MAX_PART_HEADER_BYTES"


def test_auto_lets_a_file_with_curls_default_label_through():
    assert passes(Policy(), b"\x89PNG\0" + b"a&" * 2000, headers=URLENCODED)
    assert passes(Policy(), b"text " * 20_000, headers=URLENCODED)


@both
def test_one_verdict_for_any_chunking(encode, headers):
    rng, kinds = random.Random(0), set()
    fields = {"a": Rule(max_bytes=7, max_chars=4), "*": Rule(max_total_bytes=20, max_count=3)}
    for _ in range(200):
        pieces = [b"x", "é".encode(), b"\r\n", b"--", b"%", b"\xe3"]
        pairs = [
            (rng.choice([b"a", b"file"]), b"".join(rng.choices(pieces, k=rng.randrange(7))))
            for _ in range(rng.randrange(1, 5))
        ]
        body = samples.damaged(rng, encode(*pairs)) if rng.random() < 0.4 else encode(*pairs)
        policy = route(
            format="form", fields=fields, max_body=rng.choice([999, rng.randrange(20, 300)])
        )
        outcome = verdict(policy, body, headers=headers)
        kinds.add(outcome["rule"] if isinstance(outcome, dict) else None)
    assert kinds >= {None, "max_chars", "max_total_bytes", "max_count", "max_body"}


def test_escapes_are_measured_as_urllib_decodes_them():
    rng = random.Random(0)
    for _ in range(150):
        written = b"".join(
            rng.choices(
                [b"%", b"%", b"=", b"4", b"e", b"g", b"+", b"\r\n", b"%C3", b"%a9", b"\xa9"], k=9
            )
        )
        value = unquote_to_bytes(written)
        for option, size in (
            ("max_bytes", len(value)),
            ("max_chars", len(value.decode(errors="replace"))),
        ):
            statuses = [
                send(route(format="form", fields={"a": {option: cap}}), b"a=" + written)[0].status
                for cap in (size, size - 1)
            ]
            assert statuses == [200, 413], written


def test_a_multipart_name_is_a_key():
    policy, long = route(format="form", max_key_bytes=10), multipart((b"n" * 11, b""))
    assert refused(policy, long, headers=MULTIPART) == refused(policy, b"n" * 11 + b"=")
    assert verdict(policy, fine := multipart((b"n" * 10, b"")), headers=MULTIPART) == fine


def test_the_rule_for_a_parts_headers_is_the_setting_that_lifts_it():
    body = multipart((b"n" * 9000, b""))
    _, rule, _ = refused(route(format="form"), body, headers=MULTIPART)
    assert verdict(route(format="form", **{rule: "16 KiB"}), body, headers=MULTIPART) == body
