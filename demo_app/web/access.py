"""Who may call: not other sites' pages, under our name or theirs, nor anyone without the token."""

from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass
from hmac import compare_digest
from ipaddress import ip_address
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send
from starlette.websockets import WebSocketClose

from demo_app.errors import Problem
from demo_app.web.http import reply

_OPEN_TO_ALL = ("/", "/health")  # the page has no data, and asks for the token itself


@dataclass(frozen=True)
class Access:
    hosts: Collection[str] = ()
    """Names that we answer to, besides those of loopback."""
    token: str | None = None
    on_loopback: bool | None = None
    """Only then, or with ``hosts``, is the name checked. None goes by the server's address."""


def host_name(host: str) -> str:
    """Without its port or brackets. It is empty if ``host`` is not one."""
    with suppress(ValueError):
        return str(ip_address(host))
    with suppress(ValueError):
        return (urlsplit(host if "//" in host else f"//{host}").hostname or "").removesuffix(".")
    return ""


def is_loopback(name: str) -> bool:
    with suppress(ValueError):
        return ip_address(name).is_loopback
    return name == "localhost" or name.endswith(".localhost")


class AccessCheck:
    def __init__(self, app: ASGIApp, access: Access) -> None:
        self.app = app
        self._access = access
        self._hosts = {host_name(host.strip()) for host in access.hosts} - {""}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan" or (problem := self._problem(scope)) is None:
            await self.app(scope, receive, send)
        elif scope["type"] == "websocket":
            await WebSocketClose(1008)(scope, receive, send)
        else:
            headers = {"www-authenticate": "Bearer"} if problem.status == 401 else None
            await reply(problem.to_problem(), problem.status, headers)(scope, receive, send)

    def _problem(self, scope: Scope) -> Problem | None:
        headers = Headers(raw=list(scope["headers"]))
        access = self._access
        on_loopback = access.on_loopback
        if on_loopback is None:
            on_loopback = is_loopback(str((scope.get("server") or [""])[0]))
        # A page can point its own name at 127.0.0.1, and its Origin then matches its Host.
        for name in map(host_name, headers.getlist("host") if on_loopback or self._hosts else ()):
            if not (is_loopback(name) or name in self._hosts):
                return Problem(403, "This service doesn't answer to that Host. See --allow-host.")
        if "origin" in headers and headers["origin"].partition("://")[2] != headers.get("host"):
            return Problem(403, "Pages of another origin may not call this service.")
        if access.token and scope["path"] not in _OPEN_TO_ALL:
            scheme, _, given = headers.get("authorization", "").partition(" ")
            is_right = compare_digest(given.strip().encode("latin-1"), access.token.encode())
            if scheme.lower() != "bearer" or not is_right:
                return Problem(401, "Send the token, as the header Authorization: Bearer TOKEN.")
        return None
