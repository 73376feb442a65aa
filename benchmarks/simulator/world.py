"""One run of a service. The guard sees only ASGI, a clock, and a figure for the memory in use."""

import asyncio
import math
from collections import deque
from collections.abc import Awaitable, Callable, Coroutine, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from random import Random
from typing import Any
from unittest.mock import patch

from starlette.routing import Route
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from benchmarks.simulator.loop import VirtualLoop
from limits_middleware import LimitsMiddleware, Policy

MIB = 2**20


@dataclass(eq=False)
class Call:
    """One attempt by a client. Its ``random`` gives the same work in the bare and guarded runs."""

    route: str
    sent: float
    random: Random
    patience: float = math.inf
    client: str = "10.0.0.1"
    body: bytes = b""
    given: dict[str, Any] = field(default_factory=dict)
    """Whatever its handler is to know."""
    began: float = math.inf
    status: int = 0
    headers: dict[bytes, bytes] = field(default_factory=dict)
    answer: bytes = b""
    seconds: float = math.inf
    """Until its client had the first bytes of an answer."""
    work: dict[object, float] = field(default_factory=dict)
    """The seconds that it had of each backend."""
    send: Send | None = None

    @property
    def is_answered(self) -> bool:
        return self.status == 200 and self.seconds < math.inf

    async def stream(self, piece: bytes) -> None:
        assert self.send is not None
        if not self.given.get("is_streaming"):
            self.given["is_streaming"] = True
            await self.send({"type": "http.response.start", "status": 200, "headers": []})
        await self.send({"type": "http.response.body", "body": piece, "more_body": True})


Handler = Callable[[Call], Awaitable[int | None]]
"""It may return a status."""
Rate = float | Callable[[float], float]


class World:
    """Add routes and traffic, and then ``run`` it."""

    def __init__(self, seed: object = 0) -> None:
        self.random = Random(str(seed))
        self.loop = VirtualLoop()
        self.handlers: dict[str, Handler] = {}
        self.routes: list[Route] = []
        """Those that the app shows. Only the kind of each endpoint matters."""
        self.settings: dict[str, Any] = {"max_memory": "64 GiB"}
        self.calls: list[Call] = []
        self.memory = self.peak = 50 * MIB
        self.trims: list[float] = []
        """When the allocator was told to give memory back."""
        self.hides_leaving = False
        self.retries = 0
        self.accept_cost = 0.0
        """With a cost, the server accepts one connection in each turn, as uvloop does."""
        self._backlog: deque[Callable[[], object]] = deque()
        self._tasks: set[asyncio.Task[Any]] = set()
        self._starts: list[Callable[[], Coroutine[Any, Any, Any]]] = []
        self._app: ASGIApp = self

    @property
    def now(self) -> float:
        return self.loop.time()

    def route(self, path: str, handler: Handler, *, is_def: bool = False) -> None:
        self.handlers[path] = handler
        if is_def:
            self.routes.append(Route(path, lambda request: None))

    def allocate(self, size: float) -> None:
        self.memory += int(size)
        self.peak = max(self.peak, self.memory)

    # Traffic

    def at(self, moment: float, act: Callable[[], Awaitable[Any] | None]) -> None:
        async def later() -> None:
            await asyncio.sleep(moment)
            acting = act()
            if acting is not None:
                await acting

        self._starts.append(later)

    def offer(self, path: str, rate: Rate, until: float, clients: int = 1, **options: Any) -> None:
        """Calls at random moments, whether or not earlier ones have been answered."""
        random = Random(self.random.random())
        rate_at = rate if callable(rate) else lambda _: rate
        most = max(rate_at(tenth / 10) for tenth in range(int(until * 10)))

        async def arrive() -> None:
            moment = 0.0
            while (moment := moment + random.expovariate(most)) < until:
                if random.random() * most < rate_at(moment):
                    if moment > self.now:
                        await asyncio.sleep(moment - self.now)
                    chosen = {"client": f"10.0.1.{random.randrange(clients)}"} | options
                    self._start(self._try(path, moment, Random(random.random()), chosen))

        self._starts.append(arrive)

    def burst(self, path: str, count: int, moment: float = 0, **options: Any) -> None:
        for _ in range(count):
            self.callers(path, 1, moment, moment, **options)

    def callers(self, path: str, count: int, start: float, until: float, **options: Any) -> None:
        """Each of these waits for its answer before it calls again."""

        async def caller(random: Random) -> None:
            await self._try(path, self.now, Random(random.random()), options)
            while self.now < until:
                await self._try(path, self.now, Random(random.random()), options)

        for _ in range(count):
            self.at(start, partial(caller, Random(self.random.random())))

    async def _try(self, path: str, sent: float, random: Random, options: dict[str, Any]) -> None:
        for _ in range(1 + self.retries):
            call = Call(path, sent, random, **options)
            call.given = dict(call.given)
            if (await self.ask(call)).is_answered:
                return
            sent = self.now

    async def ask(self, call: Call) -> Call:
        """It returns when the client has its first bytes, or gives up."""
        self.calls.append(call)
        is_over = asyncio.Event()
        has_left = asyncio.Event()
        unread = [call.body]

        async def receive() -> Message:
            if unread:
                return {"type": "http.request", "body": unread.pop()}
            if self.accept_cost:  # Such a server reads a connection's end a turn after its data.
                await asyncio.sleep(0)
            await has_left.wait()
            return {"type": "http.disconnect"}

        async def send(message: Message) -> None:
            if is_over.is_set() or self.now - call.sent > call.patience:
                return
            if message["type"] == "http.response.start":
                call.status = message["status"]
                call.headers = dict(message["headers"])
            elif not message["body"].startswith(b":"):
                call.answer = message["body"]
                call.seconds = self.now - call.sent
                is_over.set()

        def give_up() -> None:
            if not (is_over.is_set() or self.hides_leaving):
                has_left.set()
            is_over.set()

        scope = {
            "type": "http",
            "method": "POST" if call.body else "GET",
            "path": call.route,
            "headers": [(b"content-length", b"%d" % len(call.body))],
            "client": (call.client, 1),
            "call": call,
        }
        if call.patience < math.inf:
            timer = self.loop.call_at(call.sent + call.patience, give_up)
        self._accept(lambda: self._start(self._app(scope, receive, send)))
        await is_over.wait()
        if call.patience < math.inf:
            timer.cancel()
        return call

    # The server

    def _start(self, awaitable: Awaitable[Any]) -> None:
        self._tasks.add(task := asyncio.ensure_future(awaitable))
        task.add_done_callback(self._ended)

    def _ended(self, task: asyncio.Task[Any]) -> None:
        if task.cancelled() or task.exception() is None:  # ``run`` raises any other's error.
            self._tasks.discard(task)

    def _accept(self, start: Callable[[], object]) -> None:
        if not self.accept_cost:
            start()
            return
        self._backlog.append(start)
        if len(self._backlog) == 1:
            self.loop.call_soon(self._accept_one)

    def _accept_one(self) -> None:
        self.loop.block(self.accept_cost)
        self._backlog.popleft()()
        if self._backlog:
            self.loop.call_soon(self._accept_one)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        call: Call = scope["call"]
        call.began = self.now
        call.send = send
        call.given["receive"] = receive
        status = await self.handlers[call.route](call)
        if call.given.get("is_cancelled"):
            return
        if not call.given.get("is_streaming"):
            await send({"type": "http.response.start", "status": status or 200, "headers": []})
        await send({"type": "http.response.body", "body": b"done"})
        if "afterwards" in call.given:
            await call.given["afterwards"]()

    @contextmanager
    def pretending(self) -> Iterator[None]:
        with (
            patch("limits_middleware.capacity.capacity.monotonic", self.loop.time),
            patch("limits_middleware.machine.own_memory", lambda: self.memory),
            patch(
                "limits_middleware.machine.return_freed_memory", lambda: self.trims.append(self.now)
            ),
        ):
            yield

    def run(self, seconds: float = 900, *, is_guarded: bool = True, **options: Any) -> "World":
        """Until all has ended, or the time is up. ``options`` are the middleware's."""

        async def live() -> None:
            for start in self._starts:
                self._start(start())
            while self._tasks and self.now < seconds:
                await asyncio.sleep(0.5)
                for task in [task for task in self._tasks if task.done()]:
                    task.result()

        with self.pretending(), asyncio.Runner(loop_factory=lambda: self.loop) as runner:
            if is_guarded:
                policy = self.settings.pop("policy", Policy()).merge(Policy(**self.settings))
                self._app = LimitsMiddleware(self, policy, **options)
            runner.run(live())
        return self

    def sent(self, start: float = 0, end: float = math.inf, **which: Any) -> list[Call]:
        """The calls that were sent in this span, and have these attributes."""
        return [
            call
            for call in self.calls
            if start <= call.sent < end and all(getattr(call, k) == v for k, v in which.items())
        ]
