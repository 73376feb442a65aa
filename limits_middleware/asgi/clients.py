"""Who is asking. A client's key is used for counting, and is never logged or shown."""

from collections.abc import Callable
from hashlib import blake2b
from socket import AF_INET, AF_INET6, inet_ntop, inet_pton
from uuid import UUID

from starlette.types import Scope

from limits_middleware.capacity.pool import ClientKey
from limits_middleware.observe.observer import Observer
from limits_middleware.rules.options import Client

_IPV4_IN_IPV6 = bytes(10) + b"\xff\xff"
_NETWORK_BYTES = 8  # one IPv6 subscriber has a whole /64


def address_of(scope: Scope) -> ClientKey:
    host = (peer[0] or "") if (peer := scope.get("client")) else ""
    if ":" not in host:
        return host
    try:
        packed = inet_pton(AF_INET6, host.partition("%")[0])
    except (OSError, ValueError):  # a proxy's header can put anything here
        return host
    if packed.startswith(_IPV4_IN_IPV6):
        return inet_ntop(AF_INET, packed.removeprefix(_IPV4_IN_IPV6))
    return packed[:_NETWORK_BYTES]


def identifier(client: Client, observer: Observer) -> Callable[[Scope], ClientKey]:
    """The function that gives a request's client, for a policy's ``client`` setting."""
    if client == "address":
        return address_of
    wanted = b"" if callable(client) else client.removeprefix("header:").encode()

    def identify(scope: Scope) -> ClientKey:
        try:
            if callable(client):
                name = client(scope)
                if not isinstance(name, str | bytes | int | UUID | None):
                    # An object's text may be its address, which differs with each request.
                    raise TypeError("return text, bytes, an integer, a UUID or None")
            else:
                name = next(
                    (value for key, value in scope["headers"] if key.lower() == wanted), None
                )
            if name not in (None, "", b""):
                # A digest, so that we keep neither a secret nor text as long as a client likes.
                text = (
                    name if isinstance(name, bytes) else str(name).encode("utf-8", "surrogatepass")
                )
                return blake2b(text, digest_size=16).digest()
        except Exception:
            observer.hook_failed("the client function", has_identities=True)
        return address_of(scope)

    return identify
