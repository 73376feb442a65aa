"""WebSockets: each message is checked like a body before the app sees it."""

from contextlib import suppress
from time import perf_counter

import anyio
from starlette.types import Message, Receive, Scope, Send

from limits_middleware.asgi.admission import Admission
from limits_middleware.asgi.deadlines import Turns
from limits_middleware.asgi.guard import Guard, busy
from limits_middleware.asgi.render import close_frame, compact, render, rpc_response
from limits_middleware.asgi.rewrite import announcing
from limits_middleware.policy.compiled import Route
from limits_middleware.refusal import LimitExceeded, Refusal
from limits_middleware.scan.headers import BodyHeaders
from limits_middleware.scan.inspector import Inspector, inspect_all
from limits_middleware.scan.urlencoded import check_query


class _Closed(OSError):
    """What ASGI says that send() raises on a closed connection."""


class Conversation:
    def __init__(
        self, guard: Guard, route: Route, scope: Scope, receive: Receive, send: Send
    ) -> None:
        self._guard, self._route, self._scope = guard, route, scope
        self._server_receive, self._server_send = receive, send
        self._enforced = route.settings.mode == "enforce"
        self._admission = scope["limits"] = Admission(guard, route)
        self._pending: Message | None = None  # survives a cancelled receive()
        self._disconnect: Message | None = None  # once we have closed the connection

    async def run(self) -> None:
        scope, plan, send = self._scope, self._route.plan, self._send
        findings = self._admission._findings = plan.new_findings()
        try:
            query = check_query(plan, findings, scope.get("query_string", b""))
        except LimitExceeded as error:
            self._observe(error.refusal)
            if self._enforced:
                await self._deny(error.refusal)
                return
        if findings.clamped and self._enforced:
            scope, send = {**scope, "query_string": query}, announcing(send, findings)  # type: ignore[assignment]
        try:
            with suppress(_Closed):
                await self._guard.app(scope, self._receive, send)
        finally:
            self._admission.release()

    async def _send(self, message: Message) -> None:
        if self._disconnect is None:
            await self._server_send(message)
        elif message["type"] != "websocket.close":
            raise _Closed

    async def _receive(self) -> Message:
        self._admission.release()
        while self._disconnect is None:
            message = self._pending = self._pending or await self._server_receive()
            admitted = (
                await self._admit(message) if message["type"] == "websocket.receive" else message
            )
            self._pending = None
            if admitted is not None:
                return admitted
        return self._disconnect

    async def _admit(self, message: Message) -> Message | None:
        text, plan, admission = message.get("text"), self._route.plan, self._admission
        data = (
            bytes(message.get("bytes") or b"")
            if text is None
            else text.encode("utf-8", "surrogatepass")
        )
        findings = plan.new_findings()
        inspector = Inspector(plan, findings, BodyHeaders(len(data)))
        pieces, turns = [], Turns()
        for piece in inspect_all(inspector, [data]):
            pieces.append(piece)
            if perf_counter() > turns.ends:
                await turns.take_next()
        if inspector.refusal is None and self._enforced and not await self._charge(inspector.cost):
            inspector.refuse(busy("budget", self._guard.process.budget))
        admission.cost, admission.would_refuse = inspector.cost, None
        admission._findings, admission._envelope = findings, inspector.envelope
        if inspector.refusal is not None:
            self._observe(inspector.refusal)
            if not self._enforced:
                return message
            await self._refuse(inspector.refusal, inspector)
            return None
        self._guard.observer.admitted(self._route, findings)
        if not (findings.changed and self._enforced):
            return message
        if text is None:
            return {**message, "bytes": b"".join(pieces)}
        return {**message, "text": b"".join(pieces).decode("utf-8", "surrogatepass")}

    async def _charge(self, cost: int) -> bool:
        budget, charges = self._guard.budget, self._admission._charges
        if not cost or budget.try_take(cost):
            charges.append(cost)
            return True
        with anyio.move_on_after(self._guard.process.max_wait):
            await budget.take(cost)
            charges.append(cost)
        return bool(charges)

    def _observe(self, refusal: Refusal) -> None:
        if not self._enforced:
            self._admission.would_refuse = refusal
        self._guard.observer.refused(self._route, refusal, self._scope, enforced=self._enforced)

    async def _refuse(self, refusal: Refusal, inspector: Inspector) -> None:
        if inspector.envelope is not None:
            reply = {
                "type": "websocket.send",
                "text": compact(rpc_response(refusal, inspector.envelope)),
            }
        else:
            code, reason = close_frame(refusal)
            reply = {"type": "websocket.close", "code": code, "reason": reason}  # type: ignore[dict-item]
            self._disconnect = {**reply, "type": "websocket.disconnect"}
        with suppress(OSError):
            await self._server_send(reply)

    async def _deny(self, refusal: Refusal) -> None:
        """Refuse the handshake: with an HTTP answer, where the server can send one."""
        await self._server_receive()
        send, reply = self._server_send, render(refusal)
        if "websocket.http.response" in (self._scope.get("extensions") or {}):
            start = {"status": reply.status, "headers": reply.headers}
            await send({"type": "websocket.http.response.start", **start})
            await send({"type": "websocket.http.response.body", "body": reply.body})
        else:
            code, reason = close_frame(refusal)
            await send({"type": "websocket.close", "code": code, "reason": reason})
