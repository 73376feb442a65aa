"""Carrying out an inspector's steps: keeping what passes, in turns with other requests."""

from collections.abc import Iterable
from time import perf_counter

from limits_middleware.asgi.deadlines import Turns
from limits_middleware.asgi.guard import Guard
from limits_middleware.asgi.hold import HeldBody, SpoolFailed
from limits_middleware.refusal import LimitExceeded
from limits_middleware.scan.inspector import Inspector
from limits_middleware.scan.plan import SetAside, Step


class Intake:
    """Without ``keep``, it only inspects. Whatever goes wrong becomes the inspector's refusal."""

    __slots__ = ("_aside", "_guard", "_keep", "_turns", "body", "cause", "inspector")

    def __init__(self, guard: Guard, inspector: Inspector, *, keep: bool) -> None:
        self._guard, self.inspector, self._keep = guard, inspector, keep
        self.body = HeldBody(guard)
        self.cause = ""  # of a refusal that is the server's fault
        self._aside: HeldBody | None = None
        self._turns = Turns()

    async def run(self, steps: Iterable[Step]) -> None:
        inspector, turns = self.inspector, self._turns
        for step in steps:
            if inspector.refusal is None:
                try:
                    if not isinstance(step, bytes):
                        await self._park(step)
                    elif step and self._keep:
                        await self.body.add(step)
                    if inspector.inflated and self._keep:
                        await self.body.pin_decoder(inspector.decoder_memory)
                except LimitExceeded as error:
                    self.cause = error.cause if isinstance(error, SpoolFailed) else ""
                    inspector.refuse(error.refusal)
            elif inspector.inflated > self._guard.process.max_drain + inspector.max_body:
                inspector.give_up()
            if perf_counter() > turns.ends:
                await turns.take_next()

    async def _park(self, step: Step) -> None:
        if isinstance(step, SetAside):
            if step.data:
                self._aside = self._aside or HeldBody(self._guard, may_wait=self._keep)
                await self._aside.add(step.data)
        elif self._aside is not None and not isinstance(step, bytes):
            aside, self._aside = self._aside, None
            try:
                self._guard.budget.let_go(aside)  # its bytes are about to be charged again
                while step.feed is not None and aside.unread and self.inspector.refusal is None:
                    await self.run(step.feed(await aside.read()))
            finally:
                await aside.close()

    async def close(self) -> None:
        try:
            await self.body.close()
        finally:
            if self._aside is not None:
                await self._aside.close()
