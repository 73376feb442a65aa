"""A polite client beside a noisy one.

To take all the room, the noisy one stalls its uploads just before their end, which works whatever
the app does. It adds more until it is refused, and the polite one then asks for as much. Where
there is a sample, a second scenario keeps the app busy with large ones.
"""

import asyncio
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from ipaddress import IPv4Address
from secrets import randbelow, token_hex
from time import perf_counter

from limits_middleware.limits.limit import MIB
from limits_middleware.load.client import REQUEST_TIMEOUT, TRICKLED, Outcome, Target, send
from limits_middleware.load.judging import (
    FAILED,
    HELD,
    INCONCLUSIVE,
    NEEDS_A_SAMPLE,
    Finding,
    Result,
    answer_of,
    result_of,
    status_of,
    together,
    trouble_with,
)
from limits_middleware.load.runner import Job
from limits_middleware.load.scenario import Ordinary, Scenario
from limits_middleware.rules.options import ProcessSettings

_MOST_CONNECTIONS = 900
_MOST_BUSY = 200
_LARGEST_UPLOAD = 64 * MIB
_BYTES_A_SECOND = 400e6
_SETTLING = 0.2  # seconds for the server to notice a change
_PATIENCE = 3.0  # seconds after which an upload that doesn't move is stuck
_BUSY_FOR = 2.0  # seconds
_TOO_MUCH_ROOM = "it was never refused: test with a smaller max_spool and budget, and no proxy"
_TOO_LONG_A_WAIT = "an upload would wait too long for its refusal: test with a shorter max_wait"
_SAME_CLIENT = "it can't pass for a second client here: give --polite-header"


def second_client(
    target: Target, process: ProcessSettings, headers: Sequence[tuple[bytes, bytes]]
) -> Target | None:
    """By the headers given, else by a made-up value of the policy's header, else by address."""
    if not headers and str(process.client).startswith("header:"):
        headers = [(str(process.client).removeprefix("header:").encode(), token_hex(8).encode())]
    if headers:
        return replace(target, headers=[*({**dict(target.headers), **dict(headers)}).items()])
    if target.host == "localhost" or target.host.startswith("127."):
        # Another each time, since a quota outlasts a run.
        source = str(IPv4Address("127.1.0.1") + randbelow(2**16))
        return replace(target, host=target.host.replace("localhost", "127.0.0.1"), source=source)
    return None


def neighbour_jobs(
    noisy: Target, polite: Target | None, process: ProcessSettings, ordinary: Sequence[Ordinary]
) -> Iterator[Job]:
    held = [o for o in ordinary if o.route.holds and o.request.method != "GET"]
    room = process.max_spool or process.budget // 2

    def fitness(one: Ordinary) -> tuple[bool, bool, bool, int]:
        size = min(one.route.settings.max_body, _LARGEST_UPLOAD)
        can_fill = size * _MOST_CONNECTIONS > room and (
            size > process.spool_after or not process.max_spool
        )
        # An RPC's refusal waits for the end of its body, so a stalled one never hears of it.
        return can_fill, not one.route.plan.format.is_rpc, one.is_sample, size

    best = max(held, key=fitness, default=None)
    if best:
        pair = _Pair(noisy, polite, best, process, "a neighbour that stalls its uploads")
        waiting = 0 if process.max_spool else best.route.settings.max_wait
        if not fitness(best)[0]:
            yield Job.skipped(pair.scenario, _TOO_MUCH_ROOM, "served")
        elif waiting > REQUEST_TIMEOUT:
            yield Job.skipped(pair.scenario, _TOO_LONG_A_WAIT, "served")
        else:
            seconds = 2 + room / _BYTES_A_SECOND + waiting
            yield Job(pair.scenario.name, seconds, partial(pair.hoard, room), 0, writes=2)
    for one in (one for one in held if one.is_sample):
        pair = _Pair(noisy, polite, one, process, "a neighbour that keeps the app busy")
        yield Job(pair.scenario.name, _BUSY_FOR + 2, pair.keep_busy, 0, writes=math.inf)


class _Pair:
    def __init__(
        self,
        noisy: Target,
        polite: Target | None,
        ordinary: Ordinary,
        process: ProcessSettings,
        name: str,
    ) -> None:
        self._noisy = noisy
        self._polite = polite
        self._ordinary = ordinary
        self._process = process
        self._largest = int(min(ordinary.route.settings.max_body, _LARGEST_UPLOAD))
        self._polite_size = min(self._largest, 4 * max(process.spool_after, MIB // 4))
        asked = ordinary.of_size(self._polite_size)
        self.scenario: Scenario = replace(asked, name=f"{asked.route}: {name}")
        self._tasks: list[asyncio.Task[Outcome]] = []

    def _give_up(self, advice: str) -> Result:
        return result_of(self.scenario, [], Finding(INCONCLUSIVE, advice), "served")

    async def _rehearse(self, polite: Target) -> Result | None:
        """A result, if there is no point in going on."""
        too_large = self._ordinary.of_size(self._ordinary.route.settings.max_body + 1)
        alone = await self._ask(polite)
        finding = trouble_with(alone)
        if finding is None and self._ordinary.route.settings.max_body < 2**30:
            # Without a guard, the server would keep all that we send in memory.
            outcome = await send(self._noisy, too_large)
            if status_of(outcome) != 413 and not (finding := trouble_with(outcome)):
                return result_of(
                    self.scenario,
                    [outcome],
                    Finding(FAILED, "got through: a body past max_body, so there is no guard"),
                    "served",
                )
        return result_of(self.scenario, [alone], finding, "served") if finding else None

    async def hoard(self, room: int, seconds: float) -> Result:
        if self._polite is None:
            return self._give_up(_SAME_CLIENT)
        result = await self._rehearse(self._polite)
        if result:
            return result
        try:
            fill = self._fill_disk if self._process.max_spool else self._fill_memory
            if not await fill(room):
                return self._give_up(_TOO_MUCH_ROOM)
            stalled = sum(not task.done() for task in self._tasks)
            answers = [await self._ask(self._polite)]
            return self._judged(
                answers, f"the neighbour held {stalled} uploads, and could add no more"
            )
        finally:
            await self._stop()

    async def _fill_disk(self, room: int) -> bool:
        """A full disk refuses at once. Smaller uploads then take what the large ones have left."""
        large = self._largest
        small = min(large, max(self._polite_size // 2, self._process.spool_after + 2 * TRICKLED))
        return await self._fill(large, room + room // 8 + 4 * large) and await self._fill(
            small, 3 * large + 8 * small, pause=_SETTLING / 4
        )

    async def _fill_memory(self, room: int) -> bool:
        """Without a disk an upload waits for room, which the sockets' buffers hide until its 503.

        It then gives back what it had, so each is smaller than the polite client's request.
        """
        small = self._polite_size // 2
        max_wait = self._ordinary.route.settings.max_wait
        return await self._fill(small, room + 8 * small, pause=_SETTLING / 4, wait=max_wait)

    async def _fill(self, size: int, most: int, pause: float = 0, wait: float = 0) -> bool:
        """Add stalled uploads until one is refused. False if none is, even after ``wait``."""
        upload = replace(self._ordinary.of_size(size), kind="stalled")
        first = len(self._tasks)
        for _ in range(min(most // size + 1, _MOST_CONNECTIONS - first)):
            is_stuck = not await self._stall(upload, size)
            await asyncio.sleep(pause)
            if is_stuck or self._has_been_refused(first):
                break
        end = perf_counter() + wait + _PATIENCE
        while not self._has_been_refused(first) and perf_counter() < end:
            await asyncio.sleep(0.01)
        await asyncio.sleep(_SETTLING)
        return self._has_been_refused(first)

    async def _stall(self, upload: Scenario, size: int) -> bool:
        """Send all but its end. False if the server stops reading it."""
        outcome = Outcome(chunked=False)
        moved = perf_counter()
        sending = send(self._noisy, upload, timeout=TRICKLED, outcome=outcome)
        task = asyncio.create_task(sending)
        self._tasks.append(task)
        while (sent := outcome.sent) < size - TRICKLED and not task.done():
            await asyncio.sleep(0.002)
            moved = perf_counter() if outcome.sent > sent else moved
            if perf_counter() - moved > _PATIENCE:
                return False
        return True

    def _has_been_refused(self, first: int) -> bool:
        return any(
            task.done() and status_of(task.result()) in (429, 503) for task in self._tasks[first:]
        )

    async def keep_busy(self, seconds: float) -> Result:
        async def pester() -> Outcome:
            while True:
                theirs.append(await self._ask(self._noisy))
                await asyncio.sleep(0.1)

        if self._polite is None:
            return self._give_up(_SAME_CLIENT)
        alone = await self._ask(self._polite)
        if not alone.is_success:
            finding = trouble_with(alone) or Finding(INCONCLUSIVE, NEEDS_A_SAMPLE)
            return result_of(self.scenario, [alone], finding, "served")
        theirs: list[Outcome] = []
        count = min(
            self._process.budget // (2 * self._polite_size) + 4,
            _MOST_BUSY,
            8 + int(alone.seconds * 400),
        )
        self._tasks = [asyncio.create_task(pester()) for _ in range(count)]
        answers = []
        try:
            await asyncio.sleep(min(alone.seconds / 2, 1) + _SETTLING)
            end = perf_counter() + _BUSY_FOR
            while perf_counter() < end:
                answers.append(await self._ask(self._polite))
                await asyncio.sleep(0.1)
        finally:
            await self._stop()
        refused = sum(status_of(outcome) in (429, 503) for outcome in theirs)
        return self._judged(answers, f"the neighbour had {count} under way, and {refused} refused")

    def _judged(self, answers: Sequence[Outcome], note: str) -> Result:
        def judge(outcome: Outcome) -> Finding:
            if status_of(outcome) == 503 or outcome.status is None:
                why = f"the polite client was shut out ({answer_of(outcome)})"
                return Finding(FAILED, why + self._hint())
            return trouble_with(outcome) or Finding(HELD)  # whatever the app says, it has been run

        return result_of(self.scenario, answers, together([*map(judge, answers)]), "served") | {
            "note": note
        }

    def _hint(self) -> str:
        """With --polite-header, the two may be one client to the guard."""
        client = self._process.client
        polite = self._polite
        if polite is None or polite.source or callable(client):
            return ""
        if client == "address":
            return '; the policy knows a client by its address, so set client = "header:NAME"'
        name = client.removeprefix("header:").encode()
        if dict(polite.headers).get(name) != dict(self._noisy.headers).get(name):
            return ""
        return f"; both sent the same {name.decode()}, which is the policy's client"

    async def _ask(self, target: Target) -> Outcome:
        return await send(target, self.scenario)

    async def _stop(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
        await asyncio.sleep(_SETTLING)
