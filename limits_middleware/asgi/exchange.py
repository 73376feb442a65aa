"""What the two HTTP transports have in common: reading a body, and refusing it."""

from starlette.types import Message, Receive, Scope, Send

from limits_middleware.asgi.deadlines import Arrival, Clock, receive_within
from limits_middleware.asgi.gate import Ticket
from limits_middleware.asgi.intake import Intake
from limits_middleware.asgi.refuse import Upload, drain, send_refusal
from limits_middleware.capacity.buffer import Buffer
from limits_middleware.refusal import LimitExceeded, Refusal
from limits_middleware.scan.headers import BodyHeaders
from limits_middleware.scan.inspection import Inspection

_UPLOAD_AFTER = {"idle_timeout": Upload.GIVEN_UP, "min_rate": Upload.TRICKLING}
# A client may send its body without waiting for "100 Continue". Up to this size the server
# takes that in by itself. A larger one has to be drained, or its client loses our answer.
_BUFFERED = 64 * 1024


class Exchange:
    """One HTTP request under inspection. ``body`` is where it is held, if it is."""

    asked = ended = False

    def __init__(
        self, ticket: Ticket, scope: Scope, receive: Receive, send: Send, body: Buffer | None = None
    ) -> None:
        self.ticket, self.scope, self.receive, self.send = ticket, scope, receive, send
        self.headers, self._clock = BodyHeaders.read(scope["headers"]), Clock(ticket.route)
        inspection = Inspection(ticket.route.plan, self.headers, scope.get("query_string", b""))
        self.intake = Intake(inspection, ticket.open_lease(scope), body)

    async def receive_in_time(self, arrival: Arrival | None = None) -> Message | None:
        """The next message, unless it has arrived already. None means that it came too late."""
        self.asked = True
        try:
            return self._clock.count(
                *(arrival or await receive_within(self.receive, self._clock.seconds))
            )
        except LimitExceeded as error:
            self.intake.fail(error.refusal)
            return None

    def feed(self, message: Message) -> None:
        self.ended = not message.get("more_body")
        self.intake.feed(message.get("body", b""), last=self.ended)

    async def refuse(self, refusal: Refusal) -> None:
        """Send the refusal with which the ticket has been concluded."""
        ticket, gate = self.ticket, self.ticket.gate
        await self.intake.close()
        upload = Upload.ENDED if self.ended else _UPLOAD_AFTER.get(refusal.rule, Upload.GOING)
        if upload is Upload.GOING and ticket.verdict.caller is not None:
            # The id may come last, and MCP clients lose their connection on an early answer.
            upload = await drain(gate, self.receive, self._look_for_id)
            ticket.verdict = self.intake.verdict()
        elif (
            self.headers.expects_continue
            and not self.asked
            and 0 < self.headers.length <= _BUFFERED
        ):
            upload = Upload.UNASKED
        await send_refusal(gate, self.scope, self.receive, self.send, ticket.reply(refusal), upload)

    async def _look_for_id(self, chunk: bytes) -> None:
        self.intake.feed(chunk)
        await self.intake.advance()
