"""The transport that calls the app at once: for ``hold = false``, and for report mode.

Inspection keeps pace with the app's reading. On a violation the app sees a disconnect, since
an exception would become its own 400 or 500. In report mode it gets everything as it came.
"""

from collections import deque

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from limits_middleware.asgi.body import Body
from limits_middleware.asgi.intake import Intake
from limits_middleware.asgi.listener import ClientLeft
from limits_middleware.asgi.rewrite import call_app
from limits_middleware.asgi.ticket import Ticket
from limits_middleware.scan.glance import NO_BODY, glance
from limits_middleware.scan.steps import STEP_BYTES
from limits_middleware.scan.verdict import Verdict

_MOST_READ_AHEAD = 64  # messages


class ResponseAborted(RuntimeError):
    """Raised to the server, since ASGI has no other way to break off a response."""


async def stream(app: ASGIApp, ticket: Ticket, scope: Scope, receive: Receive, send: Send) -> None:
    body = (_Checked if ticket.route.enforced else _DryRun)(ticket, scope, receive)
    body.listen()
    try:
        await ticket.admit(await body.begin(), body)
        await body.run(app, send)
    finally:
        body.stop_watching()
        if body.intake is not None:
            if ticket.account is not None:
                ticket.account.correct(body.intake.verdict())
            await body.intake.close()


class _Streamed(Body):
    _unchecked: deque[Message]
    """What has been fed to the inspection. It outlasts a cancelled ``receive()``."""

    async def begin(self) -> Verdict:
        """The verdict on the headers. Its size is the declared one, for the quotas."""
        intake = self._start_inspection()
        await intake.advance()
        # It takes at least a byte, or a client that declares nothing would never be stopped.
        return intake.verdict()._replace(size=max(self.headers.length, 1))

    def _start_inspection(self) -> Intake:
        self._unchecked = deque()
        return self.inspect()

    async def _checked(self, intake: Intake, arrived: Message | None) -> Message | None:
        """Take in what has arrived. Returns the next message, unless another task was quicker."""
        if arrived is not None:
            if arrived["type"] != "http.request" or self.ended:
                return arrived
            self._unchecked.append(arrived)
            self.feed(intake, arrived)
        await intake.advance()
        return self._unchecked.popleft() if self._unchecked else None

    async def store(self) -> None:
        """Nothing has arrived yet."""

    async def watch(self) -> None:
        """A disconnect comes after the body, so this reads ahead, as far as a small body goes."""
        size = sum(len(message.get("body", b"")) for message in self._unchecked)
        if self.intake and self.ticket.try_keep(STEP_BYTES):
            while size < STEP_BYTES and len(self._unchecked) < _MOST_READ_AHEAD:
                self.asked = True
                message = await self.receive()
                if message["type"] != "http.request":
                    raise ClientLeft
                if self.ended:
                    break
                self._unchecked.append(message)
                self.feed(self.intake, message)
                size += len(message.get("body", b""))


class _Checked(_Streamed):
    """For ``hold = false``."""

    intake: Intake
    _is_responding = _has_responded = False

    async def run(self, app: ASGIApp, send: Send) -> None:
        ticket = self.ticket
        intake = self.intake
        self._server_send = send
        ticket.stop_keeping()  # What it read ahead goes on now.
        if ticket.verdict.refusal is not None:
            intake.fail(ticket.verdict.refusal)
        try:
            if intake.refusal is None:
                await call_app(app, self.scope, self._receive, self._send, ticket.verdict)
        except Exception:
            if intake.refusal is None:
                raise  # Otherwise it is the app's way of noticing the disconnect.
        ticket.verdict = intake.verdict()
        ticket.report(self.scope)
        if intake.refusal is not None and not self._is_responding:
            if ticket.account is not None:
                ticket.account.give_back()
            await self.refuse(intake.refusal, send)
        elif intake.refusal is not None and not self._has_responded:
            raise ResponseAborted(intake.refusal.detail)

    async def _receive(self) -> Message:
        intake = self.intake
        while intake.refusal is None:
            if self.ended and not self._unchecked:
                return await self.receive()
            arrived = None if self._unchecked else await self.receive_in_time(intake)
            message = await self._checked(intake, arrived)
            if self.ended:
                self.ticket.verdict = intake.verdict()
            if message is not None and intake.refusal is None:
                return message
        return {"type": "http.disconnect"}

    async def _send(self, message: Message) -> None:
        if self.intake.refusal is not None:
            # From ASGI 2.4 on, an app may rely on this, and not listen for the disconnect.
            version = self.scope.get("asgi", {}).get("spec_version", "2.0")
            if [int(part) for part in version.split(".")] >= [2, 4]:
                raise OSError("The request was refused.")
            return
        if message["type"] == "http.response.start":
            self._is_responding = True
        elif self._is_responding:  # Before that there are only hints, which commit us to nothing.
            self._has_responded = not message.get("more_body")
        await self._server_send(message)


class _DryRun(_Streamed):
    """For report mode. A request that looks small is inspected only if a glance is not enough."""

    _is_reported = False

    async def begin(self) -> Verdict:
        if self.ticket.route.quotas or not self.may_glance():
            return await super().begin()
        return NO_BODY

    async def run(self, app: ASGIApp, send: Send) -> None:
        scope = self.scope
        if self.intake is None:  # The app may change these before it reads the body.
            self.as_sent = {
                "headers": scope["headers"][:],
                "query_string": scope.get("query_string", b""),
            }
        elif self.ticket.verdict.refusal is not None:
            self.intake.fail(self.ticket.verdict.refusal)
            self._report()
        try:
            await app(scope, self._receive, send)
        finally:
            self._report()

    async def _receive(self) -> Message:
        message = None
        while message is None:
            arrived = None if self.intake and self._unchecked else await self.receive()
            if arrived is not None and self.intake is None and not self._needs_inspection(arrived):
                return arrived
            message = await self._checked(
                intake := self.intake or self._start_inspection(), arrived
            )
            if self.ended or intake.refusal is not None:
                self._report()
        return message

    def _needs_inspection(self, message: Message) -> bool:
        if self._is_reported or message["type"] != "http.request":
            return False
        verdict = glance(self.ticket.route.plan, message.get("body", b""), self.tallies)
        if verdict is None or message.get("more_body"):
            return True
        self.ticket.verdict = verdict
        self._report()
        return False

    def _report(self) -> None:
        if not self._is_reported:
            self._is_reported = True
            if self.intake is not None:
                self.ticket.verdict = self.intake.dry_verdict()
            self.ticket.report(self.scope)
