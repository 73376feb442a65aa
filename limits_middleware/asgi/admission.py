"""What the app finds in ``scope["limits"]``."""

import math
from typing import Any

from limits_middleware.asgi.account import Account
from limits_middleware.asgi.clients import shown_address
from limits_middleware.asgi.gate import Gate
from limits_middleware.capacity.lease import Lease
from limits_middleware.policy.compiled import Route
from limits_middleware.policy.policy import Policy
from limits_middleware.refusal import Refusal
from limits_middleware.rules.quotas import LARGEST, unit_named
from limits_middleware.scan.decode.transcode import AS_UTF8, SentAs
from limits_middleware.scan.glance import NO_BODY
from limits_middleware.scan.verdict import SkippedLine, Verdict


class Admission:
    """What was done to let a request in. On a WebSocket, it describes the latest message."""

    # These belong to the Ticket, which is the one kind of Admission.
    route: Route
    verdict: Verdict
    lease: Lease
    gate: Gate
    _client_name: str
    account: Account | None = None
    policy: Policy
    """The policy that it came in under."""

    @property
    def guard(self) -> Any:
        """The LimitsMiddleware that let it in."""
        return self.gate.guard

    @property
    def client(self) -> str:
        """Who it is from: an address, a tenant, or a short digest of a header's value."""
        return self._client_name or shown_address(self.lease.client)

    @property
    def plan(self) -> str | None:
        """The ``plan`` setting of that policy."""
        return self.route.settings.plan

    @property
    def cost(self) -> int:
        """The memory that reading and parsing the body should take, in bytes."""
        return self.verdict.cost

    @property
    def waited(self) -> float:
        """The seconds that it waited for a seat and for memory."""
        return self.lease.waited

    @property
    def would_refuse(self) -> Refusal | None:
        """In report mode, the refusal that was not sent."""
        return None if self.route.enforced else self.verdict.refusal

    @property
    def clamped(self) -> dict[str, int]:
        """The new values by pointer, such as ``{"/token_budget": 100}`` or ``{"?limit": 100}``."""
        return {pointer: int(value) for pointer, value in self._applied.clamped.items()}

    @property
    def skipped_lines(self) -> list[SkippedLine]:
        """Lines that were dropped, each with ``line``, ``offset``, ``length`` and ``reason``."""
        return list(self._applied.skipped)

    @property
    def skipped_count(self) -> int:
        """How many lines were dropped. Only the first 10,000 are listed."""
        return self._applied.skip_count

    @property
    def sent_as(self) -> SentAs:
        """For ``aread_batches``: how a body that the app gets as UTF-8 was encoded."""
        return self._applied.sent_as if self.route.holds else AS_UTF8

    @property
    def _applied(self) -> Verdict:
        return self.verdict if self.route.enforced else NO_BODY

    def settle(self, **used: float) -> None:
        """Say what the request really used, such as ``credits=40``. Any thread may.

        A fraction is rounded up. For each unit the last call counts, and one that the route has
        no quota in is ignored.
        """
        for unit, amount in used.items():
            if isinstance(amount, str) or not 0 <= amount < LARGEST:
                raise ValueError(f"{unit} must be a number from 0 to 2^52, not {amount!r}.")
        if self.account is not None:
            amounts = {unit_named(unit): math.ceil(amount) for unit, amount in used.items()}
            self.account.settle(amounts, is_final=True)

    async def usage(self) -> list[dict[str, Any]]:
        """What this request's client has used of each quota of its plan, as JSON-ready rows."""
        return await self.gate.counts.usage(self.lease.client, self.policy.compiled.quotas)

    def release(self) -> None:
        """Return the cost early, for a handler that has dropped its body. It is safe to repeat."""
        self.lease.release((self.lease.capacity.small_costs, self.lease.capacity.main))

    def __repr__(self) -> str:
        return f"Admission(cost={self.cost}, clamped={self.clamped}, skipped={self.skipped_count})"
