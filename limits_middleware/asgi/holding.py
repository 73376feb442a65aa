"""The usual way of a request: inspect all of it, take the budget, then replay it to the app."""

import anyio
from starlette.types import Message

from limits_middleware.asgi.deadlines import Arrival, receive_within
from limits_middleware.asgi.exchange import Exchange
from limits_middleware.asgi.guard import busy
from limits_middleware.asgi.rewrite import matching_headers
from limits_middleware.refusal import LimitExceeded


class Holding(Exchange):
    _replayed = False
    _last: Message | None = None  # kept here, in case the app cancels the receive() that has it

    async def run(self, first: list[Arrival] | None = None) -> None:
        """``first`` has what has been received already, which we take out of it."""
        try:
            if await self._read(first) and await self._wait_for_room():
                await self._call_app()
            elif self.inspector.refusal is not None:
                await self.refuse(self.inspector.refusal)
        finally:
            self.admission.release()
            await self.intake.close()

    async def _read(self, first: list[Arrival] | None) -> bool:
        """False if the request is refused, or its client has left."""
        clock = self.clock
        while not self.ended and self.inspector.refusal is None:
            self.asked = True
            try:
                message = clock.count(
                    *(first.pop(0) if first else await receive_within(self.receive, clock.seconds))
                )
            except LimitExceeded as error:
                self.inspector.refuse(error.refusal)
                break
            if message["type"] != "http.request":
                return False
            await self.inspect(message)
            del message  # its bytes may be on disk now
        return self.inspector.refusal is None

    async def _wait_for_room(self) -> bool:
        guard, body, charges = self.guard, self.intake.body, self.admission._charges
        cost = self.admission.cost = self.inspector.cost
        self.inspector.give_up()  # frees the decoder
        if not cost or guard.budget.try_take(cost, body):
            charges.append(cost)
            return True
        left = False

        async def watch_client() -> None:
            nonlocal left
            if left := (await self.receive())["type"] == "http.disconnect":
                tasks.cancel_scope.cancel()

        async with anyio.create_task_group() as tasks:
            tasks.cancel_scope.deadline = anyio.current_time() + guard.process.max_wait
            tasks.start_soon(watch_client)
            await guard.budget.take(cost, body)
            charges.append(cost)
            tasks.cancel_scope.cancel()
        if not charges and not left:
            self.inspector.refuse(busy("budget", guard.process.budget))
        return bool(charges) and not left

    async def _call_app(self) -> None:
        changes = {}
        if self.findings.changed:
            size = self.intake.body.size
            changes["headers"] = matching_headers(self.scope["headers"], self.inspector, size)
        self.guard.observer.admitted(self.route, self.findings)
        await self.call_app(self._replay, self.send, **changes)

    async def _replay(self) -> Message:
        body = self.intake.body
        if not self._replayed:
            piece = await body.read() if body.spooled else body.pop()
            if body.unread:
                return {"type": "http.request", "body": piece, "more_body": True}
            if not self._replayed:  # else another task took the end meanwhile
                self._replayed = True
                self._last = {"type": "http.request", "body": piece, "more_body": False}
            if body.spooled:
                await body.close()  # now, since the response may stream for long
        last, self._last = self._last, None
        return last or await self.receive()
