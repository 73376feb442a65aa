"""Bodies and decoders are charged while they arrive, in memory or on disk."""

import os
import random
import tracemalloc

import anyio
import brotli
import pytest

from limits_middleware import (
    LimitsMiddleware,
    Policy,
)
from tests.support.guarded import GREEDY, KIB, LARGE, MIB, POLITE, Guarded, flood, peer, until
from tests.support.harness import STALL, Spy, call, dumps, send, split


async def stall(guarded, tasks, numbers, size):
    """Each of these clients sends ``size`` bytes, and then nothing."""
    for number in numbers:
        guarded.start(tasks, number, [b"x" * size, STALL], **peer(number))
        await anyio.sleep(0.004)
    await anyio.sleep(0.1)


async def test_large_bodies_go_to_disk_once_they_hold_an_eighth_of_the_budget():
    guarded = Guarded(budget="8 MiB", spool_after="1 GiB")
    async with anyio.create_task_group() as tasks:
        await stall(guarded, tasks, range(4), 400 * KIB)
        assert guarded.gauge("held_bytes") == guarded.gauge("spooled_bytes") == 800 * KIB
        tasks.cancel_scope.cancel()


async def test_small_bodies_stay_in_memory_beside_large_ones_up_to_a_quarter():
    guarded = Guarded(budget="8 MiB", spool_after="1 GiB")
    async with anyio.create_task_group() as tasks:
        await stall(guarded, tasks, range(2), 510 * KIB)
        await stall(guarded, tasks, range(2, 10), 60 * KIB)
        assert guarded.gauge("spooled_bytes") == 0
        await stall(guarded, tasks, range(10, 40), 60 * KIB)
        assert guarded.gauge("held_bytes") <= 2 * MIB
        tasks.cancel_scope.cancel()


async def test_without_a_spool_small_bodies_get_past_large_ones_up_to_three_quarters():
    guarded = Guarded(Spy(), budget="8 MiB", max_spool=0)
    async with anyio.create_task_group() as tasks:
        await stall(guarded, tasks, range(20), 256 * KIB)
        with anyio.fail_after(2):
            assert (await call(guarded.app, [b"a" * KIB, b"b"], **peer(20))).status == 200
        await stall(guarded, tasks, range(21, 100), 60 * KIB)
        assert guarded.gauge("held_bytes") <= 6 * MIB
        tasks.cancel_scope.cancel()


async def test_a_decoders_window_is_charged_while_its_body_arrives():
    guarded = Guarded(budget="256 MiB")
    unfinished = brotli.compress(b" " * (3 * MIB), lgwin=22)
    async with anyio.create_task_group() as tasks:
        guarded.start(tasks, "a", [unfinished, STALL], headers={"content-encoding": "br"})
        await anyio.sleep(0.3)
        assert guarded.gauge("held_bytes") >= 3 * MIB
        tasks.cancel_scope.cancel()
    guarded.assert_idle()


def test_a_declared_length_is_never_charged(run):
    async def scenario():
        guarded = Guarded(Spy(), budget="6 MiB", max_spool=0)
        async with anyio.create_task_group() as tasks:
            for name in "ab":
                guarded.start(tasks, name, [STALL], headers={"content-length": str(9 * MIB)})
            await anyio.wait_all_tasks_blocked()
            assert (await call(guarded.app, LARGE)).status == 200
            tasks.cancel_scope.cancel()

    run(scenario)


def test_a_spooled_body_is_replayed_whole_from_an_unlinked_file(run, tmp_path):
    async def scenario():
        body = random.Random(0).randbytes(3 * MIB)
        guarded = Guarded(spool_dir=tmp_path)
        async with anyio.create_task_group() as tasks:
            guarded.start(tasks, "a", [*split(body, 50_001), 0.3, b""])
            await until(lambda: guarded.gauge("spooled_bytes") > 2 * MIB)
            assert not list(tmp_path.iterdir())
            await until(lambda: guarded.running and guarded.spy.body == body)
            assert guarded.gauge("spooled_bytes") == 0, "it is freed once read, not at the end"
            guarded.spy.gate.set()
        guarded.assert_idle()

    run(scenario)


def test_without_a_spool_bodies_take_turns_in_memory(run):
    async def scenario():
        guarded, peak = Guarded(Spy(), budget="6 MiB", max_spool=0, spool_dir="/nowhere"), 0
        async with anyio.create_task_group() as tasks:
            for name in range(8):
                guarded.start(tasks, name, [p for c in split(LARGE, 200_000) for p in (0.001, c)])
            while len(guarded.answers) < 8:
                peak = max(peak, guarded.gauge("held_bytes"))
                await anyio.sleep(0.001)
        assert {answer.status for answer in guarded.answers.values()} == {200}
        assert 0 < peak <= 6 * MIB
        guarded.assert_idle()

    run(scenario)


def test_a_spool_that_is_full_or_broken_gives_503(tmp_path, caplog, monkeypatch):
    assert send(Policy(max_spool="1 MiB"), LARGE)[0].json["rule"] == "max_spool"
    caplog.clear()
    answer, _ = send(Policy(spool_dir=tmp_path / "gone"), LARGE)
    assert (answer.status, answer.headers["retry-after"]) == (503, "1")
    assert "gone" not in answer.body.decode()
    [record] = caplog.records
    assert "gone: No such file or directory" in record.getMessage()
    monkeypatch.setattr("tempfile.TemporaryFile", lambda **_: open("/dev/full", "r+b"))  # noqa: SIM115
    assert send(Policy(), LARGE)[0].status == 503
    assert "No space left on device" in caplog.text


async def test_one_byte_chunks_cost_no_more_than_their_bytes():
    count, sent = 15_000, 0

    async def receive():
        nonlocal sent
        sent += 1
        if sent == count:
            held.append(tracemalloc.get_traced_memory()[0])
        return {"type": "http.request", "body": b"x", "more_body": sent < count}

    async def discard(message):
        pass

    held, spy = [], Spy()
    await call(app := LimitsMiddleware(spy), request="POST /")
    await anyio.sleep(0)
    tracemalloc.start()
    try:
        await app({"type": "http", "method": "POST", "path": "/", "headers": []}, receive, discard)
    finally:
        tracemalloc.stop()
    assert len(spy.body) == count
    assert held[0] < 2 * count


@pytest.mark.parametrize("max_spool", ["16 MiB", 0])
def test_stalled_uploads_leave_room_for_another_client(play, max_spool):
    async def scenario(tasks):
        guarded = Guarded(Spy(), budget="64 MiB", max_spool=max_spool, max_wait=5)
        for number in range(20):
            guarded.start(tasks, number, [LARGE, STALL], **GREEDY)
        await until(lambda: len(guarded.answers) == 14 or guarded.gauge("waiting_requests") == 7)
        assert (await call(guarded.app, split(LARGE, 100_000), **POLITE)).status == 200
        if max_spool:
            answer = await call(guarded.app, LARGE, **GREEDY)
            assert (answer.json["rule"], answer.receives_before_answer) == ("max_spool", 0)
            assert (await call(guarded.app, b"{}", **GREEDY)).status == 200

    play(scenario)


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


def test_spooled_bodies_share_one_descriptor_and_stay_apart(run, tmp_path):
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


async def test_bodies_that_stall_after_a_whole_document_are_charged_or_spooled():
    guarded, document = Guarded(budget="8 MiB"), dumps(["x" * 60_000])
    async with anyio.create_task_group() as tasks:
        for number in range(100):
            guarded.start(tasks, number, [document, STALL], **peer(number))
        with anyio.fail_after(10):
            await until(
                lambda: (
                    guarded.gauge("spooled_bytes") + guarded.gauge("held_bytes")
                    == 100 * len(document)
                )
            )
        assert guarded.gauge("held_bytes") <= 2 * MIB
        tasks.cancel_scope.cancel()


async def test_a_small_body_is_charged_while_it_waits_to_run():
    guarded, document = Guarded(max_concurrent=1), dumps(["x" * 60_000])
    async with anyio.create_task_group() as tasks:
        await flood(guarded, tasks, 4, document)
        assert guarded.gauge("held_bytes") == 3 * len(document)
        guarded.spy.gate.set()
    assert [entry["body"] for entry in guarded.spy.calls] == [document] * 4
    guarded.assert_idle()


@pytest.mark.parametrize("hold", [True, False])
async def test_a_body_whose_end_comes_by_itself_is_not_charged_twice(hold):
    guarded, document = Guarded(hold=hold), dumps(["x" * 9000])
    async with anyio.create_task_group() as tasks:
        guarded.start(tasks, "a", [document, b""])
        await until(lambda: guarded.running and guarded.spy.body)
        assert (guarded.spy.body, guarded.gauge("held_bytes")) == (document, 0)
        guarded.spy.gate.set()
