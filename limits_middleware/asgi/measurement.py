"""What is measured of a request on its way through the app: its time, and its memory."""

from typing import TYPE_CHECKING

from limits_middleware.capacity.claim import Claim
from limits_middleware.capacity.endpoints import Endpoint
from limits_middleware.capacity.lease import Lease
from limits_middleware.capacity.seats import AutoSeats
from limits_middleware.scan.verdict import Verdict

if TYPE_CHECKING:
    from limits_middleware.asgi.gate import Gate

_MEASURE_EVERY = 0.05  # seconds; on a cheap route, a request is then due to be measured in full


class Measurement:
    __slots__ = ("_began", "_claim", "_endpoint", "_gate", "_is_due", "_lease", "_seats")

    def __init__(self, gate: "Gate", endpoint: Endpoint, lease: Lease, is_due: bool) -> None:
        self._gate, self._endpoint, self._lease, self._is_due = gate, endpoint, lease, is_due
        self._seats: AutoSeats | None = None
        self._claim: Claim | None = None
        self._began: float | None = None

    def automatic_seats(self) -> AutoSeats:
        seats = self._seats = self._endpoint.seats
        if seats.is_reported or self._lease.capacity.pacer.is_closed:
            self._gate.regulator.watch(self._endpoint)
        return seats

    def claim(self, verdict: Verdict) -> Claim | None:
        """Of the requests that should take nothing, only a few are watched."""
        memory, endpoint = self._gate.memory, self._endpoint
        if memory is not None and (self._is_due or not endpoint.growths.is_free(verdict.size)):
            self._claim = Claim(memory, endpoint, self._lease, verdict.size, verdict.cost)
        return self._claim

    def begin(self) -> None:
        self._began = now = self._lease.capacity.clock()
        if self._claim is None:
            self._endpoint.growths.uncounted += 1
        if self._is_due:
            self._endpoint.measure_at = now + _MEASURE_EVERY if self._endpoint.is_cheap else 0

    def answered(self, *, failed: bool) -> None:
        """An automatic seat lasts only until the response starts."""
        if (began := self._began) is None:
            return
        endpoint, self._began = self._endpoint, None
        endpoint.is_established |= not failed
        if self._claim is None:
            endpoint.growths.uncounted -= 1
        else:
            self._claim.answered(succeeded=not failed)
        if self._seats is not None:
            self._gate.regulator.answered(endpoint, began, failed=failed)
            self._lease.release((self._seats,))

    def end(self) -> None:
        if self._began is not None:
            self.answered(failed=True)
        if self._claim is not None:
            self._claim.finish()
            if not self._endpoint.is_cheap:
                self._endpoint.measure_at = 0
