"""One HTTP request under inspection: what holding and streaming have in common."""

import anyio
from starlette.types import Message, Receive, Scope, Send

from limits_middleware.asgi.admission import Admission
from limits_middleware.asgi.deadlines import Clock
from limits_middleware.asgi.guard import Guard
from limits_middleware.asgi.intake import Intake
from limits_middleware.asgi.refuse import Upload, drain, send_refusal
from limits_middleware.asgi.render import render
from limits_middleware.asgi.rewrite import announcing
from limits_middleware.policy.compiled import Route
from limits_middleware.refusal import LimitExceeded, Refusal
from limits_middleware.scan.headers import BodyHeaders
from limits_middleware.scan.inspector import Inspector
from limits_middleware.scan.urlencoded import check_query

_UPLOAD_AFTER = {"idle_timeout": Upload.GIVEN_UP, "min_rate": Upload.TRICKLING}


class Exchange:
    def __init__(
        self, guard: Guard, route: Route, scope: Scope, receive: Receive, send: Send
    ) -> None:
        self.guard, self.route, self.scope = guard, route, scope
        self.receive, self.send = receive, send
        self.findings = route.plan.new_findings()
        self.headers = BodyHeaders.read(scope["headers"])
        self.inspector = Inspector(route.plan, self.findings, self.headers)
        self.intake = Intake(guard, self.inspector, keep=route.holds)
        self.clock = Clock(route)
        self.asked = self.ended = False
        self.admission = scope["limits"] = Admission(guard, route)
        self.admission._findings, self.admission._envelope = self.findings, self.inspector.envelope
        self.query: bytes = scope.get("query_string", b"")
        if route.has_query and self.query and self.inspector.refusal is None:
            try:
                self.query = check_query(route.plan, self.findings, self.query)
            except LimitExceeded as error:
                self.inspector.refuse(error.refusal)

    async def inspect(self, message: Message) -> None:
        """Check the next ``http.request`` message."""
        self.ended = not message.get("more_body")
        if chunk := message.get("body"):
            await self.intake.run(self.inspector.feed(bytes(chunk)))
        if self.ended:
            await self.intake.run(self.inspector.finish())

    async def inspect_whole(self, message: Message) -> None:
        """For the app's own ``receive()``, which it may cancel: the chunk must not be lost."""
        with anyio.CancelScope(shield=True):
            await self.inspect(message)

    async def call_app(self, receive: Receive, send: Send, **changes: object) -> None:
        if self.findings.clamped:
            changes["query_string"] = self.query
        scope = {**self.scope, **changes} if changes else self.scope
        try:
            await self.guard.app(scope, receive, announcing(send, self.findings))
        finally:
            if changes:  # outer layers look for what the app adds, such as its route
                self.scope.update({key: scope[key] for key in scope.keys() - changes.keys()})

    async def refuse(self, refusal: Refusal) -> None:
        await self.intake.close()
        guard, envelope = self.guard, self.inspector.envelope
        guard.observer.refused(self.route, refusal, self.scope, cause=self.intake.cause)
        upload = Upload.ENDED if self.ended else _UPLOAD_AFTER.get(refusal.rule, Upload.GOING)
        if upload is Upload.GOING and envelope is not None:
            # The id may come last, and MCP clients lose their connection on an early answer.
            upload = await drain(guard, self.receive, self._look_for_id)
        elif self.headers.expects_continue and not self.asked:
            upload = Upload.UNASKED
        reply = render(refusal, self.route, envelope, guard.observer)
        await send_refusal(guard, self.scope, self.receive, self.send, reply, upload)

    async def _look_for_id(self, chunk: bytes) -> int:
        before = self.inspector.inflated
        await self.intake.run(self.inspector.feed(bytes(chunk)))
        return max(len(chunk), self.inspector.inflated - before)
