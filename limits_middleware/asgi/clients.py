"""Who is asking. A client's key is used for counting, and is never logged or shown."""

from collections.abc import Mapping
from contextlib import suppress
from hashlib import blake2b
from ipaddress import ip_address
from socket import AF_INET, AF_INET6, inet_ntop, inet_pton
from uuid import UUID

from starlette.types import Scope

from limits_middleware.capacity.pool import ClientKey

_Name = str | bytes | int | UUID | None
_NETWORK_BYTES = 8  # One IPv6 subscriber has a whole /64.
_TEREDO, _SIX_TO_FOUR = b"\x20\x01\0\0", b"\x20\x02"
_ENDING_IN_IPV4 = (
    bytes(10) + b"\xff\xff",  # mapped
    bytes(8) + b"\xff\xff\0\0",  # translated
    b"\0\x64\xff\x9b",  # NAT64
)


def address_of(scope: Scope) -> ClientKey:
    host = (peer[0] or "") if (peer := scope.get("client")) else ""
    if ":" not in host:
        return host
    try:
        packed = inet_pton(AF_INET6, host.partition("%")[0])
    except (OSError, ValueError):  # A proxy's header can put anything here.
        return host
    if packed.startswith(_ENDING_IN_IPV4) or (packed.startswith(bytes(12)) and packed[12]):
        return inet_ntop(AF_INET, packed[12:])
    if packed.startswith(_TEREDO):
        return inet_ntop(AF_INET, bytes(byte ^ 0xFF for byte in packed[12:]))
    if packed.startswith(_SIX_TO_FOUR):
        return inet_ntop(AF_INET, packed[2:6])
    return packed[:_NETWORK_BYTES]


def id_of(client: object) -> object:
    """A user, or any other record, is named by its id."""
    return (
        client.get("id", client) if isinstance(client, Mapping) else getattr(client, "id", client)
    )


def key_of(name: object) -> ClientKey | None:
    """For what a header or the app calls a client. Raises TypeError for what names nobody."""
    if not isinstance(name, _Name) and not isinstance(name := id_of(name), _Name):
        # An object's text may be its address, which differs with each request.
        raise TypeError("a client is text, bytes, an integer, a UUID, or has one as its id")
    if name in (None, "", b""):
        return None
    # A digest, so that we keep neither a secret nor text as long as a client likes.
    text = name if isinstance(name, bytes) else str(name).encode("utf-8", "surrogatepass")
    return blake2b(text, digest_size=16).digest()


def header_of(scope: Scope, name: bytes) -> bytes | None:
    return next((value for key, value in scope["headers"] if key.lower() == name), None)


def is_behind_untrusted_proxy(scope: Scope) -> bool:
    """A server that trusts its proxy gives one of the forwarded addresses as the peer."""
    forwarded = [value for key, value in scope["headers"] if key.lower() == b"x-forwarded-for"]
    host = (peer[0] or "") if (peer := scope.get("client")) else ""
    if forwarded and not any(host and host.encode() in value for value in forwarded):
        with suppress(ValueError):
            return not host or ip_address(host).is_private
    return False
