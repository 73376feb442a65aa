"""The usual transport: inspect the whole body, take room for it, then replay it to the app."""

from functools import partial

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from limits_middleware.asgi.deadlines import Arrival, receive_within
from limits_middleware.asgi.exchange import Exchange
from limits_middleware.asgi.gate import Ticket
from limits_middleware.asgi.leaving import ClientLeft, wait_unless_client_leaves
from limits_middleware.asgi.refuse import Upload, send_refusal
from limits_middleware.asgi.rewrite import call_app
from limits_middleware.capacity.buffer import Buffer
from limits_middleware.refusal import LimitExceeded
from limits_middleware.scan.glance import NO_BODY, glance
from limits_middleware.scan.json.engine import declares_little
from limits_middleware.scan.verdict import Verdict

_WORTH_WATCHING = 0.5  # seconds; watching for a disconnect costs more than a shorter wait does


async def hold(app: ASGIApp, ticket: Ticket, scope: Scope, receive: Receive, send: Send) -> None:
    """Most requests have no body, or a small one that comes whole. A glance is enough for those."""
    route = ticket.route
    plan = route.plan
    arrivals: list[Arrival] = []
    if declares_little(scope["headers"], plan.glance_size) and (
        plan.query is None or ticket.glance_at_query(plan.query, scope)
    ):
        message, _ = arrival = await receive_within(receive, route.first_wait)
        arrivals = [arrival]
        del arrival
        if message is not None and message["type"] == "http.request":
            body = message.get("body")
            verdict = glance(plan, body, ticket.gate.wants_tallies) if body else NO_BODY
            if verdict is not None and message.get("more_body"):
                # Some servers send the end of a body as a message of its own.
                verdict = (
                    verdict
                    if body and await _ends_here(arrivals, receive, route.first_wait)
                    else None
                )
                message = {**message, "more_body": False}
            if verdict is not None and route.needs_only_memory and ticket.admit_now(verdict, scope):
                return await app(scope, partial(_replay, [message], receive), send)
            if verdict is not None and (not body or _can_keep(ticket, scope, len(body))):
                if not await _admit(ticket, ticket.with_query(verdict), scope, receive):
                    return None
                if (refusal := ticket.verdict.refusal) is None:
                    return await app(scope, partial(_replay, [message], receive), send)
                return await send_refusal(
                    ticket.gate, scope, receive, send, ticket.reply(refusal), Upload.ENDED
                )
            del body
        del message  # its bytes may move to disk
    await _Held(ticket, scope, receive, send).run(app, arrivals)


async def _replay(unread: list[Message], receive: Receive) -> Message:
    return unread.pop() if unread else await receive()


def _can_keep(ticket: Ticket, scope: Scope, size: int) -> bool:
    return size <= ticket.gate.process.spool_after and ticket.open_lease(scope).try_keep(size)


async def _admit(ticket: Ticket, verdict: Verdict, scope: Scope, receive: Receive) -> bool:
    """Conclude the ticket, waiting for room if need be. False if the client has left."""
    lease = ticket.open_lease(scope)
    if ticket.route.settings.max_wait > _WORTH_WATCHING:
        lease.wait_for = partial(wait_unless_client_leaves, receive)
    try:
        ticket.conclude(await ticket.take_room(verdict, scope), scope)
    except ClientLeft:
        return False
    finally:
        lease.wait_for = None  # the lease may outlive the request, and its receive() must not
    return True


async def _ends_here(arrivals: list[Arrival], receive: Receive, patience: float) -> bool:
    [(_, waited)] = arrivals
    last, _ = arrival = await receive_within(receive, patience - waited)
    arrivals.append(arrival)
    return (
        last is not None
        and last["type"] == "http.request"
        and not (last.get("body") or last.get("more_body"))
    )


class _Held(Exchange):
    _replayed = False
    _last: Message | None = None  # kept here, in case the app cancels the receive() that has it

    def __init__(self, ticket: Ticket, scope: Scope, receive: Receive, send: Send) -> None:
        self._body = Buffer(ticket.open_lease(scope), ticket.gate.process.spool_after)
        super().__init__(ticket, scope, receive, send, self._body)

    async def run(self, app: ASGIApp, arrivals: list[Arrival]) -> None:
        """``arrivals`` has what has been received already, which we take out of it."""
        try:
            if await self._read(arrivals) and await _admit(
                self.ticket, self.intake.verdict(), self.scope, self.receive
            ):
                verdict = self.ticket.verdict
                if verdict.refusal is not None:
                    return await self.refuse(verdict.refusal)
                size = self._body.size if verdict.rewritten else None
                await call_app(app, self.scope, self._replay, self.send, verdict, size)
        finally:
            await self.intake.close()

    async def _read(self, arrivals: list[Arrival]) -> bool:
        """Read until there is a verdict. False means that the client has left."""
        await self.intake.advance()
        try:
            if self.headers.length > self.ticket.gate.process.spool_after:
                self.ticket.foresee(self.headers.length, self.scope)
        except LimitExceeded as error:
            self.intake.fail(error.refusal)
        while not self.ended and self.intake.refusal is None:
            if message := await self.receive_in_time(arrivals.pop(0) if arrivals else None):
                if message["type"] != "http.request":
                    return False
                self.feed(message)
                del message  # its bytes may move to disk
                await self.intake.advance()
        return True

    async def _replay(self) -> Message:
        if not self._replayed:
            piece = await self._body.read()
            if self._body.unread:
                return {"type": "http.request", "body": piece, "more_body": True}
            if not self._replayed:  # else another task took the end meanwhile
                self._replayed = True
                self._last = {"type": "http.request", "body": piece, "more_body": False}
            await self._body.close()  # now, since the response may stream for long
        last, self._last = self._last, None
        return last or await self.receive()
