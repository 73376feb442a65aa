"""JSON Lines: in the middleware, and in the batch reader."""

import asyncio
import io
import random

import pytest

from limits_middleware import LimitExceeded, Policy, Rule, aread_batches, read_batches
from tests.support import samples
from tests.support.harness import passes, refused, route, send, split, verdict

FOUR = route(format="jsonl", max_line=4)
SKIPS = route(format="jsonl", max_line=4, oversized_lines="skip")
BOM = b"\xef\xbb\xbf"
as_saved = pytest.mark.parametrize(
    ("start", "end", "last"),
    [(b"", b"\n", b"\n"), (BOM, b"\r\n", b"\r\n"), (b"", b"\n", b""), (BOM, b"\r\n", b"")],
)


@as_saved
def test_one_long_line_refuses_the_request(start, end, last):
    assert passes(FOUR, start + end.join([b"[11]", b"", b" \t", BOM + b"1234", b"{}"]) + last)
    problem = verdict(FOUR, start + end.join([b"{}", b'{"a":1}', b"{}"]) + last)
    assert (problem["status"], problem["rule"], problem["line"]) == (413, "max_line", 2)


@as_saved
def test_skipping_tells_the_app_and_the_client(start, end, last):
    body = start + end.join([b"{}", b'{"a":1}', b"{}", b"[oops"]) + last
    assert verdict(SKIPS, body) == start + b"{}" + end + b"{}" + end
    answer, spy = send(SKIPS, split(body, 3))
    assert answer.headers["limits-skipped-lines"] == "2, 4"
    assert spy.headers["content-length"] == str(len(spy.body))
    places = [(s.line, body[s.offset :][: s.length]) for s in spy.scope["limits"].skipped_lines]
    assert places == [(2, b'{"a":1}' + end), (4, b"[oops" + last)]


def test_the_skipped_header_is_bounded():
    answer, spy = send(SKIPS, b"12345\n" * 11_000)
    assert len(answer.headers["limits-skipped-lines"]) <= 512
    assert (spy.body, spy.scope["limits"].skipped_count) == (b"", 11_000)


def test_a_cap_inside_a_character_is_too_long_not_malformed():
    assert refused(FOUR, '"aaあ"'.encode())[1] == "max_line"


def test_rules_apply_to_each_line():
    fields = {"[*]": Rule(max_total_bytes=3, max_count=2, clamp_max=5)}
    policy = route(format="jsonl", fields=fields, max_values=3, max_lines=3)
    assert (
        verdict(policy, b'["ab","c"]\n\n["abc",9]\r\n[1,2]') == b'["ab","c"]\n\n["abc",5]\r\n[1,2]'
    )
    problem = verdict(policy, b'[]\n\n["ab","cd"]\n')
    assert (problem["rule"], problem["line"], problem["pointer"]) == ("max_total_bytes", 3, "/1")
    assert refused(policy, b"[]\n" * 4) == (422, "max_lines", None)
    problem = verdict(policy, b"[]\r\n [1,]\n")
    assert (problem["status"], problem["line"], problem["offset"]) == (400, 2, 8)
    assert verdict(policy, b"[\n]")["line"] == 1


def test_damage_to_utf16_is_refused_even_in_a_line_that_is_skipped():
    assert "UTF-16" in verdict(SKIPS, "{}\n123456".encode("utf-16") + b"x")["detail"]


def test_utf16_lines_are_transcoded():
    assert verdict(FOUR, '"é"\r\n{}\r\n'.encode("utf-16")) == '"é"\r\n{}\r\n'.encode()


@pytest.mark.parametrize("oversized_lines", ["refuse", "skip"])
def test_one_verdict_for_any_chunking(oversized_lines):
    rng, kinds = random.Random(0), set()
    policy = route(
        format="jsonl", max_line=60, max_depth=3, max_body=500, oversized_lines=oversized_lines
    )
    for _ in range(120):
        lines = [samples.document(rng).replace(b"\n", b"") for _ in range(rng.randrange(1, 4))]
        body = b"".join(
            rng.choice([b"", BOM, b"\n"]) + line + rng.choice([b"\n", b"\r\n"]) for line in lines
        )
        outcome = verdict(policy, samples.damaged(rng, body) if rng.random() < 0.3 else body)
        kinds.add(outcome["rule"] if isinstance(outcome, dict) else None)
    assert kinds >= {None, "malformed"}


def table(**given):
    return Policy(limits=given).limits


def test_batches_are_bounded_and_resumable():
    data = b"".join(b'{"n":%d}\n' % n for n in range(2001))
    batches = list(read_batches(io.BytesIO(data)))
    assert [len(batch.events) for batch in batches] == [1000, 1000, 1]
    assert batches[-1].next_offset == len(data)
    resumed = read_batches(io.BytesIO(data), batches[0].next_offset)
    assert [batch.events for batch in resumed] == [batch.events for batch in batches[1:]]
    for room, sizes in ((14, [2, 1]), (13, [1, 1, 1])):
        batches = read_batches(io.BytesIO(data[:24]), limits=table(MAX_BATCH_BYTES=room))
        assert [len(batch.events) for batch in batches] == sizes


@as_saved
@pytest.mark.parametrize("size", [1, 5, 1000])
async def test_bad_lines_are_stepped_over_and_reported(start, end, last, size):
    big = b"9" * 30
    lines = [
        big,
        b"",
        big + b"9",
        b"{oops",
        b'"\xff"',
        b"[" * 30,
        b'[NaN,"\\ud83d"]',
        b"null",
        b"x" * 999,
    ]
    data = start + end.join(lines) + last

    async def chunks():
        for chunk in split(data, size):
            yield chunk

    [batch] = [
        batch async for batch in aread_batches(chunks(), limits=table(MAX_JSONL_LINE_BYTES=30))
    ]
    assert (batch.events[0], batch.events[1][1], batch.events[2]) == (int(big), "\ud83d", None)
    assert (batch.lines, batch.next_offset) == ([1, 7, 8], len(data))
    assert [skipped.line for skipped in batch.skipped] == [3, 4, 5, 6, 9]
    assert data[batch.skipped[1].offset :].startswith(b"{oops")
    assert "MAX_JSONL_LINE_BYTES" in batch.skipped[0].reason


async def test_a_chunk_of_blank_lines_lets_other_requests_run():
    async def chunks():
        yield b"\n" * 2**16 + b"7"

    async def read():
        return [(batch.events, batch.lines) async for batch in aread_batches(chunks())]

    reading, turns = asyncio.create_task(read()), 0
    while not reading.done():
        await asyncio.sleep(0)
        turns += 1
    assert (reading.result(), turns > 10) == ([([7], [2**16 + 1])], True)


def test_an_unfinished_last_line_does_not_advance_the_offset(tmp_path):
    def read(offset, **options):
        return [
            (batch.events, batch.next_offset) for batch in read_batches(path, offset, **options)
        ]

    path = tmp_path / "log.jsonl"
    path.write_bytes(b'{}\n{"a":')
    assert read(0) == read(0, growing=True) == [([{}], 3)]
    assert read(3) == []
    path.write_bytes(b'{}\n{"a":1}\n12')
    assert read(3, growing=True) == [([{"a": 1}], 11)]
    assert read(3) == [([{"a": 1}, 12], 13)]


def test_lines_that_end_with_cr_alone_are_not_taken_for_an_unfinished_one():
    [batch] = read_batches(io.BytesIO(b'{"a":1}\r{"a":2}\r'))
    assert "CR alone" in batch.skipped[0].reason
    assert not list(read_batches(io.BytesIO(b"1\r2"), growing=True))


def test_a_flood_of_bad_lines_comes_in_bounded_batches():
    assert [len(batch.skipped) for batch in read_batches(io.BytesIO(b"x\n" * 1500))] == [1000, 500]


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-le", "utf-16-be", "utf-32"])
def test_a_utf16_file_is_named_as_the_cause(encoding):
    with pytest.raises(LimitExceeded, match="Save them as UTF-8"):
        list(read_batches(io.BytesIO('{"a":1}\n'.encode(encoding))))
