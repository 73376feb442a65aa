"""What the app finds in ``scope["limits"]``, and how its own refusals reach the client."""

from typing import Any

from starlette.requests import HTTPConnection
from starlette.responses import Response
from starlette.websockets import WebSocket, WebSocketState

from limits_middleware.asgi.guard import Guard
from limits_middleware.asgi.render import close_frame, compact, render, rpc_response
from limits_middleware.policy.compiled import Route
from limits_middleware.refusal import LimitExceeded, Refusal
from limits_middleware.scan.envelope import Envelope
from limits_middleware.scan.plan import Findings, SkippedLine


class Admission:
    """What was done to let a request in. On a WebSocket, it describes the latest message."""

    cost: int
    """The memory that reading and parsing the body should take, in bytes."""
    would_refuse: Refusal | None = None
    """In report mode, the refusal that was not sent."""

    _findings: Findings | None = None
    _envelope: Envelope | None = None

    def __init__(self, guard: Guard, route: Route, taken: int = 0) -> None:
        self._guard, self._route, self.cost = guard, route, taken
        self._charges = [taken] if taken else []  # a list, since only one thread can pop an item

    @property
    def clamped(self) -> dict[str, int]:
        """The new values by pointer, such as ``{"/token_budget": 100}`` or ``{"?limit": 100}``."""
        changed = self._findings.clamped if self._findings and self._enforced else {}
        return {pointer: int(value) for pointer, value in changed.items()}

    @property
    def skipped_lines(self) -> list[SkippedLine]:
        """Lines that were dropped, each with ``line``, ``offset``, ``length`` and ``reason``."""
        return list(self._findings.skipped) if self._findings and self._enforced else []

    @property
    def skipped_count(self) -> int:
        """How many lines were dropped. Only the first 10,000 are listed."""
        return self._findings.skip_count if self._findings and self._enforced else 0

    @property
    def _enforced(self) -> bool:
        return self._route.settings.mode == "enforce"

    def release(self) -> None:
        """Return the cost early, for a long stream that has dropped its body. Safe to repeat."""
        try:
            cost = self._charges.pop()
        except IndexError:
            return
        self._guard.budget.give_back(cost)

    def __repr__(self) -> str:
        return f"Admission(cost={self.cost}, clamped={self.clamped}, skipped={self.skipped_count})"


async def limit_exceeded_handler(connection: HTTPConnection, error: Exception) -> Any:
    """A Starlette or FastAPI exception handler: a LimitExceeded, as the route would refuse it."""
    if not isinstance(error, LimitExceeded):
        raise error
    refusal, admission = error.refusal, connection.scope.get("limits")
    route = envelope = observer = None
    if isinstance(admission, Admission):
        route, envelope, observer = admission._route, admission._envelope, admission._guard.observer
        observer.refused(route, refusal, connection.scope)
    if isinstance(connection, WebSocket):
        if envelope is not None and connection.application_state is WebSocketState.CONNECTED:
            await connection.send_text(compact(rpc_response(refusal, envelope)))
        if connection.application_state is not WebSocketState.DISCONNECTED:
            await connection.close(*close_frame(refusal))
        return None
    reply = render(refusal, route, envelope, observer)
    response = Response(reply.body, reply.status)
    response.raw_headers = reply.headers
    return response
