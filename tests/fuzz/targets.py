"""What is fuzzed. An input is three bytes (target, variant, chunk size), then the body."""

import contextlib
import gzip
import io
import json
import random
import warnings
from base64 import b64encode
from time import process_time

from limits_middleware import LimitExceeded, Policy, PolicyError, RoutePolicy, Rule, read_batches
from limits_middleware.scan.headers import BodyHeaders
from limits_middleware.scan.inspection import Inspection, inspect_whole
from limits_middleware.scan.json.events import MALFORMED, OVER
from tests.support import samples
from tests.support.harness import route, split
from tests.support.twins import assert_twins_agree, plan_for

_rng = random.Random(0)
PLANS = [plan_for(samples.fields(samples.rules(_rng)), **samples.settings(_rng)) for _ in range(12)]
PLANS += [plan_for({}), plan_for({"*": Rule(clamp_max=5, max_json_bytes=99)})]
RULES = {
    "a": Rule(max_bytes=9),
    "b[*]": Rule(max_total_bytes=9),
    "n": Rule(clamp_min=0, clamp_max=5),
}
FORM = {"a": Rule(max_bytes=9, max_chars=5), "*": Rule(max_total_bytes=40, max_count=3)}
CALL = b'{"params":{"arguments":{"b":"[\\"x\\"]","n":9},"name":"t"},"method":"tools/call","id":1}'
PART = b'--x\r\nContent-Disposition: form-data; name="a"\r\n\r\n1\r\n--x--\r\n'
URLENCODED = BodyHeaders(types=(b"application/x-www-form-urlencoded",))
# A policy, the headers, and a body to start from.
STAGES = [
    (route(fields=RULES, max_body=200), BodyHeaders(), b'{"a":"x","n":"5e3"}'),
    (route(fields=RULES), BodyHeaders(), '{"a":"😀"}'.encode("utf-16")),
    (route(fields=RULES, max_body=300), BodyHeaders(encoding=b"gzip"), gzip.compress(b'{"n":9}')),
    (route(fields=RULES, format="jsonl", max_line=20), BodyHeaders(), b'{"n":9}\r\n\n{}'),
    (route(format="jsonl", max_line=9, oversized_lines="skip"), BodyHeaders(), b"[123456789]\n{}"),
    (route(tools={"t": RULES}, max_body=200), BodyHeaders(), CALL),
    (route(methods={"tools/call": RULES}), BodyHeaders(), b"[%b,%b]" % (CALL, CALL)),
    (route(format="form", fields=FORM), URLENCODED, b"a=%C3%A9+&b"),
    (
        route(format="form", fields=FORM),
        BodyHeaders(types=(b"multipart/form-data; boundary=x",)),
        PART,
    ),
    (route(max_depth=3, max_parts=3), URLENCODED, b" [[1]]"),
    (route(max_part_bytes=9), BodyHeaders(types=(b"multipart/form-data; boundary=x",)), PART),
    (route(max_depth=3), BodyHeaders(encoding=b"deflate"), b"[[1]]"),
]
PIXELS = Rule(max_pixels=99, max_decoded_bytes=400)
# The start of an image of each kind, 9 pixels square.
IMAGES = [
    b"\x89PNG\r\n\x1a\n\0\0\0\x0dIHDR\0\0\0\x09\0\0\0\x09\x08\2\0\0\0CRC.\0\0\0\0IDAT",
    b"\xff\xd8\xff\xe1\0\4ab\xff\xc0\0\x0b\x08\0\x09\0\x09\1\1\x11\0\xff\xda",
    b"GIF89a\x09\0\x09\0\0\0\0!\xfe\1a\0,\0\0\0\0\x09\0\x09\0\0\2\1a\0;",
    b"RIFF\0\0\0\0WEBPVP8X\x0a\0\0\0\0\0\0\0\x08\0\0\x08\0\0",
    b"\0\0\0\x0cftypavif\0\0\0\x20meta\0\0\0\0\0\0\0\x14ispe\0\0\0\0\0\0\0\x09\0\0\0\x09",
]
for image in IMAGES:
    STAGES += [
        (route(format="raw", fields={"$": PIXELS}), BodyHeaders(), image),
        (route(fields={"*": PIXELS}), BodyHeaders(), b'{"a":"data:;base64,%b"}' % b64encode(image)),
    ]
ROOMY = [policy.merge(route(max_body=None)) for policy, _, _ in STAGES]
SLOW_SECONDS = 0.02
BATCH_LIMITS = Policy(limits={"MAX_JSONL_LINE_BYTES": 30, "MAX_BATCH_EVENTS": 2}).limits
QUERY = route(query=FORM | {"n": Rule(clamp_max=5)})


def scanners(variant, size, body):
    events, _ = assert_twins_agree(PLANS[variant % len(PLANS)], body, [split(body, size)])
    ending = events[-1][0] if events else 0
    if ending < OVER or ending == MALFORMED:
        try:
            json.loads(body.decode("utf-8", "surrogatepass"))
        except ValueError:
            assert ending == MALFORMED
        else:
            assert ending != MALFORMED


def stages(variant, size, body):
    policy, headers, _ = STAGES[variant % len(STAGES)]
    plan, outcomes = policy.compiled.routes[0].plan, []
    for chunks in ([body], split(body, size)):
        inspection = Inspection(plan, headers)
        passed = b"".join(inspect_whole(inspection, chunks))
        outcomes.append(inspection.refusal or (passed, inspection.verdict().skipped))
    assert outcomes[0] == outcomes[1], outcomes


def growth(variant, size, body):
    """Flags a slow input: repeat a stretch of it, in the body or a header, and watch the time."""

    def seconds(times):
        text = body[:at] + body[at : at + 1 + size % 8] * times + body[at:]
        in_header = variant // len(STAGES) % 4 == 0
        given = headers._replace(types=(b"".join(headers.types) + text,)) if in_header else headers
        started = process_time()
        list(inspect_whole(Inspection(plan, given), [sample if in_header else text]))
        return process_time() - started

    _, headers, sample = STAGES[variant % len(STAGES)]
    plan, at = ROOMY[variant % len(STAGES)].compiled.routes[0].plan, size * len(body) // 80
    if seconds(800) > SLOW_SECONDS:
        less, more = (min(seconds(times) for _ in range(3)) for times in (80, 800))
        assert more < SLOW_SECONDS or more < 30 * less, (
            f"slow input: {less:.4f} s, then {more:.4f} s"
        )


def batches(variant, size, body):
    with contextlib.suppress(LimitExceeded):
        found = list(read_batches(io.BytesIO(body), growing=True, limits=BATCH_LIMITS))
        assert (found[-1].next_offset if found else 0) == body.rfind(b"\n") + 1


def policy_text(variant, size, body):
    text = body.decode("utf-8", "replace")
    builders = [
        lambda: route(fields={text: Rule()}),
        lambda: route(max_body=text, idle_timeout=text),
        lambda: Policy([RoutePolicy(text, query={text: Rule()})]),
        lambda: QUERY.check(f"GET /x?{text}", b""),
    ]
    with warnings.catch_warnings(action="ignore"), contextlib.suppress(PolicyError, LimitExceeded):
        builders[variant % len(builders)]()


TARGETS = [scanners] * 7 + [stages] * 6 + [growth, batches, policy_text]


def run(data):
    if len(data) > 3:
        TARGETS[data[0] % len(TARGETS)](data[1], 1 + data[2] % 80, data[3:])


def seeds():
    rng = random.Random(0)
    for variant in range(40):
        yield bytes([0, variant, variant]) + samples.document(rng)
    for variant in (12, 13):  # long enough for the vector paths
        yield bytes([0, variant, 70]) + b'["%s",1,-2.5,0,%s1]' % (
            r"é\"\n\u00e9\ud83d\ude00あ😀 a".encode() * 5,
            b"12.5, " * 9,
        )
    for variant, (_, _, body) in enumerate(STAGES):
        yield bytes([7, variant, 0]) + body
        yield bytes([13, variant, 40]) + body
    yield bytes([14, 0, 0]) + b'{"a":1}\r\n\n[\n'
    for variant, text in enumerate([b'a[*].["b.c"]', b"1.5 MiB", b"GET /{a:path}", b"n=9&a=%41"]):
        yield bytes([15, variant, 0]) + text
