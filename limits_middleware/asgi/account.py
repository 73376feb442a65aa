"""One request's account with its quotas, from the reservation to the last byte of the answer."""

import sys
from collections.abc import Mapping

from starlette.types import Message, Send

from limits_middleware.asgi.gate import Gate
from limits_middleware.asgi.turns import Turns
from limits_middleware.capacity.pool import ClientKey
from limits_middleware.policy.compiled import Route
from limits_middleware.quotas.reservation import Reservation
from limits_middleware.scan.headers import BodyHeaders
from limits_middleware.scan.meter import Meter, estimate
from limits_middleware.scan.verdict import Tokens, Verdict

_OF_QUOTA = 10  # A guess at the output is at most a tenth of a quota, so a small one still admits.


class Account:
    """On a WebSocket, the handshake and each message have one."""

    _status = 0
    meter: Meter | None = None

    def __init__(self, gate: Gate, route: Route, client: ClientKey, verdict: Verdict) -> None:
        self._gate, self._route, self._size = gate, route, verdict.size
        self._final: set[str] = set()
        """The units that nothing but the app may settle again."""
        amounts = {"requests": 1, "bytes": verdict.size}
        if route.plan.json.token_roles:
            self.meter = Meter(request := verdict.tokens or Tokens())
            amounts["tokens"] = estimate(request, self._expected_output())
        self.reservation = Reservation(
            gate.counts, route.quotas, client, amounts, dry=not route.enforced
        )

    def _expected_output(self) -> int:
        if "output" not in self._route.plan.json.token_roles or not self._size:
            return 0
        least = min(quota.amount for quota in self._route.quotas if quota.unit == "tokens")
        return min(int(self._gate.limits.LLM_EXPECTED_OUTPUT_TOKENS), least // _OF_QUOTA)

    def follow(self, earlier: "Account") -> None:
        """For a WebSocket's next message. An answer that is under way goes on in this account."""
        if self.meter and earlier.meter and not earlier.is_final("tokens"):
            self.meter.take_over(*earlier.meter.hand_over())
        elif self.meter:
            self.meter.take_over(0, None)
        earlier.end()

    def is_final(self, unit: str) -> bool:
        return unit in self._final

    def settle(self, amounts: Mapping[str, int], *, is_final: bool = False) -> None:
        for unit, amount in amounts.items():
            if is_final or unit not in self._final:
                self.reservation.settled[unit] = amount
        if is_final:
            self._final.update(amounts)
        if self.reservation.is_closed:
            self.reservation.write()

    def correct(self, verdict: Verdict) -> None:
        """A body that was streamed is known only afterwards."""
        if verdict.size > self._size:
            self.settle({"bytes": verdict.size})
        if self.meter is not None and self._status < 400:
            self.meter.text = (verdict.tokens or Tokens()).of_text

    def give_back(self) -> None:
        """For a request that is refused after all. What its app has settled stands."""
        self.settle({quota.unit: 0 for quota in self._route.quotas})
        self._final.update(self.reservation.settled)
        self.reservation.write()

    async def send(self, message: Message, send: Send) -> None:
        """Each message goes out before we read it."""
        kind, meter = message["type"], self.meter
        if kind in ("http.response.start", "websocket.accept"):
            return await send(self._started(message))
        if meter is not None and kind == "http.response.body":
            meter.add(bytes(message.get("body", b"")))
        elif meter is not None and kind == "websocket.send":
            meter.add_message(message.get("text") or "")
        await send(message)
        if meter is not None:
            turns = Turns()
            while meter.step():
                if turns.is_over():
                    await turns.take_next()
        # A background task or an open socket may keep the request for long after its answer.
        is_last = kind == "http.response.body" and not message.get("more_body")
        if is_last or (meter is not None and meter.is_up_to_date):
            self._settle_tokens()
            self.reservation.write()

    def _started(self, message: Message) -> Message:
        headers, self._status = [*message.get("headers", ())], message.get("status", 101)
        if self.meter is not None and message["type"] == "http.response.start":
            self.meter.begin(BodyHeaders.read(headers), failed=self._status >= 400)
        if self._route.enforced:
            headers += [(key.encode(), text.encode()) for key, text in self.reservation.headers()]
        return {**message, "headers": headers}

    def _settle_tokens(self) -> None:
        if self.meter is not None and (tokens := self.meter.used()) is not None:
            self.settle({"tokens": tokens})

    def end(self) -> None:
        """A request that was cancelled before any answer keeps its reservation."""
        if self.meter is not None and not self._status and isinstance(sys.exception(), Exception):
            self.settle({"tokens": 0})  # The server will answer with an error.
        self._settle_tokens()
        self.reservation.close()
        if 200 <= self._status < 300:
            self._gate.observer.settled(self._route, self.reservation.settled)
