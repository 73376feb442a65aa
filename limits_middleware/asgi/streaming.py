"""Requests that reach the app as they are checked: ``hold = false``, and report mode."""

from starlette.types import Message

from limits_middleware.asgi.deadlines import receive_within
from limits_middleware.asgi.exchange import Exchange
from limits_middleware.refusal import LimitExceeded


class ResponseAborted(RuntimeError):
    """Raised to the server, since ASGI has no other way to break off a response."""


class Streaming(Exchange):
    """On a violation the app sees a disconnect: an exception would become its own 400 or 500."""

    _responding = _responded = False

    async def run(self) -> None:
        try:
            if self.inspector.refusal is None:
                await self.call_app(self._receive, self._send)
        except Exception:
            if self.inspector.refusal is None:
                raise  # otherwise it is the app's way of noticing the disconnect
        finally:
            await self.intake.close()
        refusal = self.inspector.refusal
        if refusal is None:
            self.guard.observer.admitted(self.route, self.findings)
        elif not self._responding:
            await self.refuse(refusal)
        else:
            self.guard.observer.refused(self.route, refusal, self.scope)
            if not self._responded:
                raise ResponseAborted(refusal.detail)

    async def _receive(self) -> Message:
        if self.inspector.refusal is None:
            if self.ended:
                return await self.receive()
            self.asked = True
            try:
                message = self.clock.count(*await receive_within(self.receive, self.clock.seconds))
                if message["type"] == "http.request":
                    await self.inspect_whole(message)
                if self.inspector.refusal is None:
                    return message
            except LimitExceeded as error:
                self.inspector.refuse(error.refusal)
        return {"type": "http.disconnect"}

    async def _send(self, message: Message) -> None:
        if self.inspector.refusal is None:
            self._responding = True
            self._responded = message["type"] != "http.response.start" and not message.get(
                "more_body"
            )
            await self.send(message)


class Reporting(Exchange):
    """The app gets everything as it came. Inspection keeps pace with its reading."""

    async def run(self) -> None:
        self._report()
        try:
            await self.guard.app(self.scope, self._receive, self.send)
        finally:
            await self.intake.close()
            if self.inspector.refusal is None:
                self.guard.observer.admitted(self.route, self.findings)

    async def _receive(self) -> Message:
        message = await self.receive()
        if message["type"] == "http.request" and not self.ended and self.inspector.refusal is None:
            await self.inspect_whole(message)
            self.admission.cost = self.inspector.cost
            self._report()
        return message

    def _report(self) -> None:
        refusal = self.inspector.refusal
        if refusal is not None and refusal.status != 503:  # that is the dry run's own lack of room
            self.admission.would_refuse = refusal
            self.guard.observer.refused(self.route, refusal, self.scope, enforced=False)
