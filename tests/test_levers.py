"""No input turns the guard against the service: its memory is charged, and its work is bounded."""

import asyncio
import encodings
import gzip
import json
import logging
import os
import random
import subprocess
import sys
import zlib
from urllib.parse import unquote_to_bytes

import anyio
import pytest

from benchmarks import dearest
from limits_middleware import ENGINE, LimitsMiddleware, Policy, Rule
from tests.harness import (
    STALL,
    Spy,
    call,
    converse,
    dumps,
    passes,
    refused,
    route,
    send,
    split,
    verdict,
)
from tests.test_budget import LARGE, MIB, Guarded, run, until  # noqa: F401
from tests.test_compression import zstd
from tests.test_forms import MULTIPART, URLENCODED, multipart
from tests.test_rpc import MCP, RPC, problem, tool_call

BR_BOMB = bytes.fromhex("9f9cffff00a440b6e2b240aaeeff03")


@pytest.mark.parametrize("settings", [{}, {"hold": False}, {"format": "mcp"}])
async def test_a_decoder_does_not_run_before_its_window_is_charged(settings, monkeypatch):
    import brotli

    class Watched:
        def __init__(self):
            self.real, self.started = real(), False

        def process(self, data, **options):
            if not self.started:
                self.started = True
                charged.append(guarded.gauge("held_bytes") - 16 * MIB * len(alive))
                alive.append(1)
            return self.real.process(data, **options)

        def __getattr__(self, name):
            return getattr(self.real, name)

        def __del__(self):
            if self.started:
                alive.pop()

    real, charged, alive = brotli.Decompressor, [], []
    monkeypatch.setattr(brotli, "Decompressor", Watched)
    guarded = Guarded(Spy(), budget="64 MiB", max_body="1 MiB", max_drain="1 MiB", **settings)
    async with anyio.create_task_group() as tasks:
        for name in range(8):
            guarded.start(tasks, name, BR_BOMB, headers={"content-encoding": "br"})
    assert len(charged) == 8
    assert min(charged) >= 16 * MIB
    assert {answer.status for answer in guarded.answers.values()} <= {400, 413}
    guarded.assert_idle()


async def test_the_lists_of_clamps_and_skipped_lines_are_charged():
    guarded = Guarded(format="jsonl", max_line=1, oversized_lines="skip")
    async with anyio.create_task_group() as tasks:
        guarded.start(tasks, "a", [b"12\n" * 10_000, STALL])
        with anyio.fail_after(10):
            await until(lambda: guarded.gauge("held_bytes") > 2 * MIB)
        tasks.cancel_scope.cancel()


async def test_a_waiting_message_is_kept_as_utf8_and_charged():
    async def app(scope, receive, send):
        if scope["type"] == "http":
            return await spy(scope, receive, send)
        got.append((await receive())["text"])

    spy, got, text = Spy(anyio.Event()), [], '["%s😀"]' % ("x" * MIB)
    guarded = Guarded(app, budget="8 MiB")
    async with anyio.create_task_group() as tasks:
        guarded.start(tasks, "first", LARGE * 2)
        await until(lambda: spy.calls and not guarded.gauge("spooled_bytes"))
        for _ in range(3):
            tasks.start_soon(converse, guarded.app, [text])
        await until(lambda: guarded.gauge("waiting_requests") == 3)
        assert guarded.gauge("held_bytes") + guarded.gauge("spooled_bytes") == 3 * len(
            text.encode()
        )
        spy.gate.set()
    assert got == [text] * 3
    guarded.assert_idle()


def test_spooled_bodies_share_one_descriptor_and_stay_apart(run, tmp_path):  # noqa: F811
    async def scenario():
        guarded, rng = Guarded(Spy(), spool_after=0, spool_dir=tmp_path), random.Random(0)
        bodies, most = [b"\0" + rng.randbytes(rng.randrange(900_000)) for _ in range(40)], 0
        async with anyio.create_task_group() as tasks:
            for name, body in enumerate(bodies):
                pieces = split(body, rng.randrange(50_000, 300_000))
                guarded.start(tasks, name, [p for piece in pieces for p in (piece, 0.02)] + [b""])
            while len(guarded.answers) < len(bodies):
                files = [*open_in(tmp_path)]
                most = max(most, len(files))
                await anyio.sleep(0.01)
        assert most == 1
        assert sorted(entry["body"] for entry in guarded.spy.calls) == sorted(bodies)
        assert not [*open_in(tmp_path)]

    run(scenario)


def open_in(folder):
    for descriptor in os.listdir("/proc/self/fd"):
        if str(folder) in (link := os.path.realpath(f"/proc/self/fd/{descriptor}")):
            yield link


async def test_without_a_spool_a_burst_is_served_in_turn():
    guarded, chunks = Guarded(Spy(), budget="16 MiB", max_spool=0), split(b"x" * MIB, 100_000)
    async with anyio.create_task_group() as tasks:
        for name in range(200):
            guarded.start(tasks, name, [p for chunk in chunks for p in (0.0, chunk)])
    assert {answer.status for answer in guarded.answers.values()} == {200}
    guarded.assert_idle()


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


@pytest.mark.parametrize("case", dearest.CASES, ids=lambda case: case.name)
def test_work_grows_no_faster_than_the_input(case):
    def calls(size):
        request = case.make(size)
        return count_calls(lambda: asyncio.run(dearest.measure(case, request, runs=1)))

    calls(3000)  # it fills what is cached once
    assert calls(30_000) < 15 * calls(3000)


def test_a_long_path_is_not_divided_in_every_way():
    policy, path = route("/{a}-{b}-{c}-{d}.json", max_body=1), "/" + "a-" * 20_000
    assert send(policy, b"12", request=f"POST {path}")[0].status == 200  # not in a lifetime, else
    assert send(policy, b"12", request=f"POST {path}x.json")[0].status == 413


@pytest.mark.parametrize(
    ("policy", "body", "query"),
    [
        (route(query={"*": Rule(max_chars=9)}), b"", "a=1&" * 16_000),
        (route(fields={"n": Rule(clamp_max=5)}), b'{%b"z":0}' % (b'"n":11,' * 9000), ""),
        (route(format="jsonrpc"), b"[%b0]" % (b'{"method":"m","params":1},' * 2400), ""),
    ],
    ids=["query", "clamps", "batch"],
)
async def test_work_on_one_chunk_takes_turns(policy, body, query):
    task = asyncio.create_task(
        call(LimitsMiddleware(Spy(), policy), body, request=f"POST /x?{query}")
    )
    turns = 0
    while not task.done():
        turns += 1
        await asyncio.sleep(0)
    assert (task.result().status, turns > 5) == (200, True)


async def test_many_long_scans_take_one_turn_in_each_round_of_the_loop(monkeypatch):
    class Counted:
        def __init__(self, bits):
            self.real = real(bits)

        def decompress(self, *arguments):
            working.add(asyncio.current_task())
            return self.real.decompress(*arguments)

        def __getattr__(self, name):
            return getattr(self.real, name)

    real, working, most = zlib.decompressobj, set(), 0
    app, bomb = LimitsMiddleware(Spy()), gzip.compress(b" " * MIB)
    monkeypatch.setattr(zlib, "decompressobj", Counted)
    tasks = [
        asyncio.create_task(call(app, bomb, headers={"content-encoding": "gzip"}))
        for _ in range(20)
    ]
    while not all(task.done() for task in tasks):
        await asyncio.sleep(0)
        most = max(most, len(working))
        working.clear()
    assert most == 1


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


@pytest.mark.parametrize("format", ["auto", "form"])
def test_a_file_costs_its_size_once(format):
    def cost(name):
        body = multipart((name, b"[]," * MIB))
        return send(Policy(format=format), body, headers=MULTIPART)[1].scope["limits"].cost / len(
            body
        )

    assert (round(cost(b"file"), 2), round(cost(b"text"), 2)) == (1, 3)


def test_the_scanner_and_the_budget_are_logged_once(caplog):
    with caplog.at_level(logging.INFO):
        for _ in range(2):
            send(Policy(budget="123 MiB"), b"a=1", headers=URLENCODED)
    assert caplog.messages == [
        f"The {ENGINE} scanner is loaded, and the budget is 123.0 MiB for each worker process."
    ]


FORKS = """
import os, time
from prometheus_client import CollectorRegistry, multiprocess
from limits_middleware import LimitsMiddleware, Policy

app = LimitsMiddleware(None, Policy(budget=1000), metrics=True)
for _ in range(3):
    if os.fork() == 0:
        os._exit(0)
    os.wait()
multiprocess.MultiProcessCollector(registry := CollectorRegistry())
print(registry.get_sample_value("limits_budget_bytes"))
"""


def test_each_forked_worker_counts_its_budget(tmp_path):
    env = os.environ | {"PROMETHEUS_MULTIPROC_DIR": str(tmp_path)}
    assert json.loads(subprocess.check_output([sys.executable, "-c", FORKS], env=env)) == 3000
