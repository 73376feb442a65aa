"""What the two HTTP transports have in common: receiving a body, judging it, and refusing it."""

from threading import get_ident
from typing import TypeAlias

from starlette.types import Message, Receive, Scope, Send

from limits_middleware.asgi.deadlines import Deadline
from limits_middleware.asgi.intake import Intake
from limits_middleware.asgi.listener import Listener
from limits_middleware.asgi.refuse import Upload, drain, send_refusal
from limits_middleware.asgi.ticket import Ticket
from limits_middleware.capacity.buffer import Buffer
from limits_middleware.loops import within
from limits_middleware.refusal import LimitExceeded, Refusal
from limits_middleware.scan.glance import glance_at_query
from limits_middleware.scan.headers import BodyHeaders
from limits_middleware.scan.inspection import Inspection
from limits_middleware.scan.json.engine import declares_little
from limits_middleware.scan.verdict import Tallies

Arrival: TypeAlias = tuple[Message | None, float]
"""A message (None if it didn't come in time), and how long it took."""

DRAIN_FROM = "limits.drain_from"
"""A key of the scope: a ``receive`` that goes round the middleware outside us."""

# A client may send its body without waiting for "100 Continue". Up to this size the server
# takes that in by itself. A larger one has to be drained, or its client loses our answer.
_BUFFERED = 64 * 1024


class Body:
    """Most bodies need only a glance. ``inspect`` begins the full inspection of any other."""

    asked = ended = False
    listener: Listener | None = None
    intake: Intake | None = None
    buffer: Buffer | None = None
    as_sent: Scope | None = None
    """The headers and the query, if the app gets the scope before we inspect them."""

    def __init__(self, ticket: Ticket, scope: Scope, receive: Receive) -> None:
        self.ticket = ticket
        self.scope = scope
        self.receive = receive
        self._watching_thread: int | None = get_ident()
        self.tallies: Tallies | None = () if ticket.gate.has_metrics else None
        """For a glance."""

    def listen(self) -> Listener:
        """From now on all reading goes through the listener."""
        if self.listener is None:
            self.listener = Listener(self.receive)
            self.receive = self.listener.receive
        return self.listener

    @property
    def has_left(self) -> bool:
        return self.listener is not None and self.listener.has_left

    def watch_client(self) -> None:
        if get_ident() == self._watching_thread:  # Test clients may run several loops at once.
            self.listen().watch_in_the_background()

    def stop_watching(self) -> None:
        """It is final, since the request may yet turn late while its body is being freed."""
        self._watching_thread = None
        if self.listener is not None:
            self.listener.stop()

    def may_glance(self) -> bool:
        """Whether the headers promise a small, plain body, and the query passes as it is."""
        plan = self.ticket.route.plan
        scope = self.scope
        if not declares_little(scope["headers"], plan.glance_size):
            return False
        if plan.query is None:
            return True
        query = scope.get("query_string")
        if not query:
            return not plan.fills_query
        tally = glance_at_query(plan.query, query)
        if tally is not None and self.tallies is not None:
            self.tallies = [(plan.query.caps, tally)]
        return tally is not None

    def inspect(self) -> Intake:
        """What passes goes into ``buffer``, if there is one."""
        route = self.ticket.route
        scope = self.as_sent or self.scope
        self.headers = BodyHeaders.read(scope["headers"])
        self._deadline = Deadline(route)
        query = scope.get("query_string", b"")
        budget = self.ticket.gate.process.budget
        inspection = Inspection(route.plan, self.headers, query, budget=budget)
        self.intake = Intake(inspection, self.ticket.lease, self.buffer)
        return self.intake

    async def receive_in_time(
        self, intake: Intake, arrival: Arrival | None = None
    ) -> Message | None:
        """The next message, unless it has arrived already. None means that it came too late."""
        self.asked = True
        deadline = self._deadline
        try:
            return deadline.count(*(arrival or await within(deadline.seconds, self.receive)))
        except LimitExceeded as error:
            intake.fail(error.refusal)
            return None

    def feed(self, intake: Intake, message: Message) -> None:
        self.ended = not message.get("more_body")
        intake.feed(message.get("body", b""), last=self.ended)

    async def refuse(self, refusal: Refusal, send: Send) -> None:
        ticket = self.ticket
        self.receive = self.scope.get(DRAIN_FROM, self.receive)
        upload = await self._end_upload(self.intake, refusal) if self.intake else Upload.ENDED
        await send_refusal(
            ticket.gate, self.scope, self.receive, send, ticket.reply(refusal), upload
        )

    async def _end_upload(self, intake: Intake, refusal: Refusal) -> Upload:
        """Free what was kept of the body, and say what its client is doing now."""

        async def look_for_id(chunk: bytes) -> None:
            intake.feed(chunk)
            await intake.advance()

        await intake.close()
        upload = Upload.ENDED if self.ended else Upload.after(refusal)
        if upload is Upload.GOING and self.ticket.verdict.caller is not None:
            # The id may come last, and MCP clients lose their connection on an early answer.
            upload = await drain(self.ticket.gate, self.receive, look_for_id)
            self.ticket.verdict = intake.verdict()._replace(refusal=refusal)
        elif self.headers.expects_continue and not self.asked:
            return Upload.UNASKED if 0 < self.headers.length <= _BUFFERED else upload
        return upload
