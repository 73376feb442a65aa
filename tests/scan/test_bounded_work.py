"""The guard's own work is linear, and what is costly to check is limited."""

import asyncio
import encodings
import gzip
import sys

import pytest

from benchmarks import costliest
from limits_middleware import Policy, Rule
from tests.support.codings import zstd
from tests.support.harness import (
    dumps,
    passes,
    refused,
    route,
    send,
    verdict,
)
from tests.support.rpc import MCP, RPC, problem, tool_call


def count_calls(work):
    """Python's calls stand in for time, which a test can't measure reliably."""

    def count(frame, event, argument):
        nonlocal calls
        calls += 1

    calls = 0
    sys.setprofile(count)
    try:
        work()
    finally:
        sys.setprofile(None)
    return calls


@pytest.mark.parametrize("case", costliest.CASES, ids=lambda case: case.name)
def test_work_grows_no_faster_than_the_input(case):
    def calls(size):
        request = case.make(size)
        return count_calls(lambda: asyncio.run(costliest.measure(case, request, runs=1)))

    calls(3000)  # it fills what is cached once
    assert calls(30_000) < 15 * calls(3000)


def test_a_long_path_is_not_divided_in_every_way():
    policy, path = route("/{a}-{b}-{c}-{d}.json", max_body=1), "/" + "a-" * 20_000
    assert send(policy, b"12", request=f"POST {path}")[0].status == 200  # not in a lifetime, else
    assert send(policy, b"12", request=f"POST {path}x.json")[0].status == 413


def test_no_charset_name_is_remembered():
    before = len(encodings._cache)
    headers = {"content-type": "a/b" + "".join(f";charset=x{n}" for n in range(1200))}
    assert passes(route(format="json"), b"{}", headers=headers)
    assert len(encodings._cache) < before + 10


@pytest.mark.parametrize(
    ("coding", "member"),
    [
        ("deflate", b"\x03\x00"),
        ("gzip", gzip.compress(b" ", mtime=0)),
        ("zstd", zstd.compress(b"")),
    ],
)
@pytest.mark.parametrize("format", ["auto", "jsonl"])
def test_tiny_members_are_limited(coding, member, format):
    policy, headers = Policy(max_tiny_members=5, format=format), {"content-encoding": coding}
    assert send(policy, member * 5, headers=headers)[0].status == 200
    assert refused(policy, member * 6, headers=headers) == (422, "max_tiny_members", None)
    assert (
        send(policy, gzip.compress(b" " * 64) * 99, headers={"content-encoding": "gzip"})[0].status
        == 200
    )


def test_a_batch_is_limited():
    policy = route(format="jsonrpc", max_batch=3)
    assert passes(policy, dumps([{"method": "m"}] * 3))
    found = problem(verdict(policy, dumps([{"method": "m"}] * 4)))
    assert (found["status"], found["detail"]) == (422, "The batch has more than 3 calls.")
    assert problem(send(RPC, dumps([0] * 10_001))[0].json)["limit"] == "DEFAULT_MAX_BATCH"


def test_watched_values_are_limited_in_each_document():
    policy = route(fields={"[*]": Rule(clamp_max=5)}, max_watched_values=2, format="jsonl")
    assert passes(policy, b"[1,null]\n[1,2]\n")
    assert refused(policy, b"[1,null,3]")[:2] == (422, "max_watched_values")
    arguments = tool_call({str(n): None for n in range(20_001)})
    assert problem(send(MCP, dumps(arguments))[0].json)["limit"] == "DEFAULT_MAX_WATCHED_VALUES"


def test_an_id_may_repeat_but_not_endlessly():
    assert passes(RPC, b'{"id":1,"id":2,"method":"m"}')
    assert (
        'more than one "id"'
        in problem(verdict(RPC, b'{%b"method":"m"}' % (b'"id":1,' * 200)))["detail"]
    )
