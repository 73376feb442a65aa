import os
import random
import subprocess
import sys
from array import array
from collections import Counter

import pytest

import limits_middleware
from limits_middleware import Rule
from limits_middleware.scan.headers import declares_little
from tests.support import samples
from tests.support.harness import split, split_at_random
from tests.support.twins import assert_twins_agree, plan_for

compiled = pytest.importorskip(
    "limits_middleware.scan.json._json_c", reason="not built: no C compiler"
)


def test_the_engine_that_was_asked_for_is_the_one_that_loaded():
    assert (os.environ.get("LIMITS_ENGINE") or "c") == limits_middleware.ENGINE


@pytest.mark.parametrize(
    ("setting", "setup", "expected"),
    [
        ("python", "", "python"),
        (" C ", "", "c"),
        ("", "sys.modules['limits_middleware.scan.json._json_c'] = None", "python"),
        (
            "c",
            "sys.modules['limits_middleware.scan.json._json_c'] = None",
            "compiled scanner is missing",
        ),
        ("rust", "", "must be 'c' or 'python'"),
    ],
)
def test_choosing_the_engine(setting, setup, expected):
    code = f"import sys\n{setup}\nimport limits_middleware\nprint(limits_middleware.ENGINE)"
    env = os.environ | {"LIMITS_ENGINE": setting}
    done = subprocess.run(
        [sys.executable, "-c", code], env=env, capture_output=True, text=True, check=False
    )
    assert done.stdout == f"{expected}\n" or (done.returncode and expected in done.stderr)


@pytest.mark.parametrize("seed", range(4))
def test_twins_give_the_same_events_paths_and_counts(seed):
    rng, endings = random.Random(seed), Counter()
    for _ in range(60):
        fields = samples.fields(samples.rules(rng))
        if rng.random() < 0.3:
            fields[rng.choice(["$.*", "$[*]", "$.*.*"])] = Rule(clamp_max=5, max_json_bytes=500)
        plan = plan_for(fields, **samples.settings(rng))
        for _ in range(12):
            body = samples.document(rng)
            body = samples.damaged(rng, body) if rng.random() < 0.4 else body
            events, _ = assert_twins_agree(plan, body, [split(body, 1), split_at_random(body, rng)])
            endings[events[-1][0] if events else None] += 1
    assert len(endings) == 5, "the samples should pass, and fail in every way"


def test_every_byte_in_the_vector_loops():
    plan = plan_for({"$": Rule()})
    for byte in range(256):
        for before in (3, 50):
            assert_twins_agree(plan, b'"%b%c%b"' % (b"a" * before, byte, b"b" * 90), [])
            assert_twins_agree(plan, b"%b%c%b" % (b"1" * before, byte, b"2" * 20), [])


@pytest.mark.parametrize("special", [b'"', b"\\n", b"\x1f", b"\x7f", b"\x80", "é".encode(), b" "])
def test_every_position_in_the_vector_loops(special):
    plan = plan_for({"$": Rule(max_bytes=150)})
    for before in range(165):
        body = b'"' + b"a" * before + special + b"b" * (164 - before) + b'"'
        assert_twins_agree(plan, body, [split(body, 97)])


UNITS = [*(c.encode() for c in "a /é߿Āࠀก漢\uffff😀\U0010ffff"), b"\xed\xa0\x80", b"plain text " * 7]
UNITS += rb"\n \" \\ \t \r \b \f".split()
UNITS += rb"\u00e9 \u0080 \u0100 \u07Ff \u0800 \ud7ff \uD83D \ude00 \udbff\uDC00".split()
ODD_UNITS = rb"\/ \u0041 \u001f \u007f \u12 \u12g4 \u:123 \x \U0041".split()
ODD_UNITS += [
    b'"',
    b"\x1f",
    b"\x80",
    b"\xc1\xbf",
    b"\xc3",
    b"\xe0\x9f\x80",
    b"\xe6\xbc",
    b"\\\xc3\xa9",
]
ODD_UNITS += [
    b"\xf0\x8f\x80\x80",
    b"\xf0\x9f\x98",
    b"\xf4\x90\x80\x80",
    b"\xf5\x80\x80\x80",
    b"\xff",
]


@pytest.mark.parametrize("odd", [b"", *ODD_UNITS])
def test_text_of_every_kind_across_the_blocks(odd):
    rng = random.Random(odd)
    caps = {"max_bytes": 900, "max_chars": 900, "max_total_bytes": 900, "max_json_bytes": 900}
    roomy, tight = (plan_for({"$": Rule(**c)}) for c in (caps, caps | {"max_bytes": 150}))
    for before in range(130 if odd else 900):
        units = rng.sample(UNITS, rng.choice([1, 2, 3, 9]))
        start, rest = (b"".join(rng.choices(units, k=rng.randrange(40))) for _ in "ab")
        body = b'"\\n%b%b%b%b"%b' % (
            b"a" * (before % 65),
            start,
            odd,
            rest,
            b" " * rng.choice([0, 80]),
        )
        assert_twins_agree(rng.choice([roomy, roomy, tight]), body, [split_at_random(body, rng)])


@pytest.mark.parametrize("odd", [b"", b"\xe3\x81", b"\x81", b"\xe0\x80\x80", "é😀".encode()])
def test_long_runs_of_three_byte_characters(odd):
    plan, character = plan_for({"$": Rule(max_bytes=900, max_chars=900)}), "あ".encode()
    for before in range(90):
        body = b'"%b%b%b"' % (character * before, odd, character * 60)
        assert_twins_agree(plan, body, [[body]])


def test_runs_of_numbers():
    rng = random.Random(0)
    plain = [
        b"0",
        b"-0",
        b"12",
        b" -1.5",
        b"0.25",
        b"1" * 31,
        b"1" * 32,
        b"1." + b"2" * 30,
        b"1" * 32 + b".5",
    ]
    odd = [
        b"01",
        b"-01",
        b"-",
        b"1.",
        b".5",
        b"1.2.3",
        b"1e5",
        b"  1",
        b"1 ",
        b"",
        b"1" * 33,
        b"1" * 32 + b".",
    ]
    plans = [
        plan_for({"$": Rule(max_json_bytes=300, max_items=25)}),
        plan_for({}, max_values=20, max_number_chars=31),
        plan_for({"[*]": Rule(max_count=25)}),
    ]
    for _ in range(900):
        items = rng.choices(rng.sample(plain, 3), k=rng.randrange(30))
        items.insert(rng.randrange(len(items) + 1), rng.choice(odd + plain))
        body = b"[%b]" % b",".join(items) + b" " * 50
        assert_twins_agree(rng.choice(plans), body, [split_at_random(body, rng)])


def test_long_keys_are_kept_alike():
    long = "k" * 70 + "😀" * 3
    plan = plan_for({long: Rule(max_bytes=1), "*": Rule(max_bytes=2)})
    for key in (long, long + "x", long[:-1], "k" * 85 + "😀", "k" * 83 + "😀", "k" * 500):
        for written in (key.encode(), key.replace("😀", r"\ud83d\ude00").encode()):
            body = b'{"%b":"xyz"}' % written
            events, _ = assert_twins_agree(plan, body, [split(body, 1), split(body, 7)])
            assert events[0][1] == len(body) - (4 if key == long else 3)


def test_the_compiled_scanner_checks_what_it_is_given():
    node, maxima = (7, False, 0, 0, 0, 0, 0, 0, (), (), ()), (9,) * 9
    for index, wrong in ((2, 9), (6, 1), (7, -1), (8, (9,)), (10, ((b"k", 1),))):
        with pytest.raises(ValueError, match="out of range"):
            compiled.Program(((*node[:index], wrong, *node[index + 1 :]),), maxima, 80, True)
    program = compiled.Program((node,), maxima, 80, True)
    for tally, root in ((array("q", [0] * 8), 0), (array("q", [0] * 9), 1)):
        with pytest.raises(ValueError, match="out of range"):
            compiled.Scanner(program, tally, root)


def test_twins_take_the_same_quick_look_at_headers():
    rng, answers = random.Random(0), Counter()
    names = [b"content-length", b"Content-Length", b"CONTENT-TYPE", b"content-encoding", b"host"]
    values = [b"", b"9", b"10", b"11", b"0" * 30, b"9" * 18, b"-1", b" 1", b"a/b", b"a;", b"\xff"]
    values += [
        b"a; Charset=UTF-8",
        b";charset=utf-8",
        b"a;b; charset=utf-8",
        b"a; charset=utf-7",
        b"FORM-",
        b"a/x-www-form-urlencoded",
    ]
    for _ in range(3000):
        pairs = [rng.choice([tuple, list])((rng.choice(names), rng.choice(values))) for _ in "ab"]
        answers[answer := compiled.declares_little(pairs, 10)] += 1
        assert answer == declares_little(pairs, 10), pairs
    assert min(answers[True], answers[False]) > 100
