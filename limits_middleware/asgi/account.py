"""One request's account with its quotas, from the reservation to the last byte of the answer."""

import re
import sys
from collections.abc import Mapping
from typing import Protocol
from urllib.parse import unquote

from starlette.types import Message, Scope, Send

from limits_middleware.apps.probes import is_probe
from limits_middleware.asgi.gate import Gate
from limits_middleware.asgi.turns import Turns
from limits_middleware.capacity.lease import Lease
from limits_middleware.policy.compiled import Route
from limits_middleware.policy.policy import Policy
from limits_middleware.quotas.meter import Meter, estimate
from limits_middleware.quotas.reservation import Reservation
from limits_middleware.rules.quotas import Quota
from limits_middleware.scan.headers import BodyHeaders
from limits_middleware.scan.verdict import Tokens, Verdict

_OF_QUOTA = 10  # A guess at the output is at most a tenth of a quota, so a small one still admits.
_AROUND_THE_PATH = re.compile(r"^\w+://[^/]*|[?#].*")


class Request(Protocol):
    gate: Gate
    policy: Policy
    route: Route
    lease: Lease


class Account:
    """On a WebSocket, the handshake and each message have one."""

    _status = 0
    _is_complete = False
    _has_lost_its_client = False
    meter: Meter | None = None

    def __init__(self, request: Request, verdict: Verdict, scope: Scope) -> None:
        self._gate = gate = request.gate
        self._route = route = request.route
        self._size = verdict.size
        self._path = scope["path"]
        self._name = (gate.view.name_of(scope) or route.name) if route.has_token_quota else ""
        self._final: set[str] = set()
        """The units that nothing but the app may settle again."""
        self._quotas = [quota for quota in route.quotas if quota.owner or not is_probe(scope)]
        self._lenient: list[Quota] = []
        tokens = 0
        has_roles = bool(route.plan.json.token_roles)
        is_a_presets_call = route.settings.optional and scope["type"] == "http"
        if has_roles or (is_a_presets_call and route.has_token_quota):
            self.meter = Meter(verdict.tokens or Tokens())
            tokens = estimate(verdict.tokens or Tokens(), self._expected_output())
        is_known_to_use_tokens = has_roles or self._name in gate.token_users
        if request.policy.compiled.has_preset and not is_known_to_use_tokens:
            self._lenient = [one for one in self._quotas if one.unit == "tokens" and not one.owner]
        if "app_root_path" in scope:
            gate.counts.name_by(scope["root_path"].removeprefix(scope["app_root_path"]))
        self.reservation = Reservation(
            gate.counts,
            self._quotas,
            request.lease.client,
            verdict.size,
            tokens,
            lenient=self._lenient,
            dry=not route.enforced,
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
        if amounts.get("tokens"):
            self._gate.token_users.add(self._name)
        if is_final:
            self._final.update(amounts)
        if self.reservation.is_closed:
            self.reservation.write()

    def correct(self, verdict: Verdict) -> None:
        """A body that was streamed is known only afterwards."""
        if verdict.size > self._size:
            self.settle({"bytes": verdict.size})
        if self.meter is not None and self._status < 300:
            self.meter.text = (verdict.tokens or Tokens()).of_text

    def give_back(self) -> None:
        """For a request that is refused after all. What its app has settled stands."""
        self.settle({quota.unit: 0 for quota in self._quotas})
        self._final.update(self.reservation.settled)
        self.reservation.write()

    async def send(self, message: Message, send: Send) -> None:
        """Each message goes out before we read it."""
        kind = message["type"]
        meter = self.meter
        if kind in ("http.response.start", "websocket.accept"):
            return await send(self._started(message))
        if meter is not None and kind == "http.response.body":
            meter.add(bytes(message.get("body", b"")))
        elif meter is not None and kind == "websocket.send":
            meter.add_message(message.get("text") or "")
        try:
            await send(message)
        except OSError:
            self._has_lost_its_client = True
            raise
        if meter is not None:
            turns = Turns()
            while meter.step():
                if turns.is_over():
                    await turns.take_next()
        # A background task or an open socket may keep the request for long after its answer.
        self._is_complete = kind == "http.response.body" and not message.get("more_body")
        if self._is_complete or (meter is not None and meter.is_up_to_date):
            self._settle_tokens()
            self.reservation.write()

    def _started(self, message: Message) -> Message:
        headers = [*message.get("headers", ())]
        self._status = message.get("status", 101)
        if self.meter is not None and message["type"] == "http.response.start":
            self.meter.begin(BodyHeaders.read(headers), failed=self._status >= 300)
        if self._status in (301, 307, 308) and _only_adds_or_drops_a_slash(self._path, headers):
            self.give_back()  # The client will send the same request again.
        if self._route.enforced and self._quotas:
            headers += [(key.encode(), text.encode()) for key, text in self.reservation.headers()]
        return {**message, "headers": headers}

    def _settle_tokens(self) -> None:
        if self.meter is not None and (tokens := self.meter.used()) is not None:
            self.settle({"tokens": tokens})

    def end(self) -> None:
        if self.meter is not None and not self._is_complete:
            has_raised = isinstance(sys.exception(), Exception) and not self._has_lost_its_client
            self.meter.end(failed=has_raised)
        self._settle_tokens()
        self.reservation.close()
        if 200 <= self._status < 300:
            strict = [quota for quota in self._quotas if quota not in self._lenient]
            self._gate.observer.settled(strict, self.reservation.settled)


def _only_adds_or_drops_a_slash(path: str, headers: list[tuple[bytes, bytes]]) -> bool:
    """Any other redirect may be the answer itself, as for a short link or a failed login."""
    for name, value in headers:
        if name.lower() == b"location":
            target = unquote(_AROUND_THE_PATH.sub("", value.decode("latin-1")))
            return target != path and target.rstrip("/") == path.rstrip("/")
    return False
