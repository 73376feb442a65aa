"""Who is asking. A client's key is for counting, and its name is for people."""

from base64 import b64decode
from collections.abc import Iterator, Mapping
from contextlib import suppress
from hashlib import blake2b
from ipaddress import ip_address
from socket import AF_INET, AF_INET6, inet_ntop, inet_pton
from typing import NamedTuple
from urllib.parse import unquote_to_bytes
from uuid import UUID

from starlette.requests import cookie_parser
from starlette.types import Scope

from limits_middleware.capacity.pool import ClientKey

_Name = str | bytes | int | UUID | None
_NAMING_FIELDS = ("id", "username", "sub", "email")
_PUBLIC_HEADERS = (b"host", b"origin", b"referer")  # These may well have a tenant's name in them.
_SHORTEST_SECRET = 8  # bytes; a shorter name could be part of a header by chance
_SHORTEST_IN_A_PATH = 16  # bytes; a shorter segment is likely to be a tenant's own name
_LONGEST_SHOWN = 100  # bytes
_SHOWN_DIGITS = 8
_MOST_PARAMETERS = 32  # The rest of a query is looked at as one.
_NETWORK_BYTES = 8  # One IPv6 subscriber has a whole /64.
_TEREDO = b"\x20\x01\0\0"
_SIX_TO_FOUR = b"\x20\x02"
_ENDING_IN_IPV4 = (
    bytes(10) + b"\xff\xff",  # mapped
    bytes(8) + b"\xff\xff\0\0",  # translated
    b"\0\x64\xff\x9b",  # NAT64
)


class Identity(NamedTuple):
    key: ClientKey
    name: str = ""
    """It is empty for an address."""


def identity_of(client: object, scope: Scope) -> Identity:
    """For what a header or the app calls a client. Raises TypeError if that can't be named."""
    name = name_of_client(client)
    key = key_of(name)
    return Identity(address_of(scope)) if key is None else Identity(key, shown_name(name, scope))


def address_of(scope: Scope) -> ClientKey:
    peer = scope.get("client")
    host = (peer[0] or "") if peer else ""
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


def name_of_client(client: object) -> _Name:
    """A user, or any other record, is named by one of its fields. Raises TypeError."""
    if isinstance(client, _Name):
        return client
    if getattr(client, "is_authenticated", None) is False:
        return None
    for field in _NAMING_FIELDS:
        name = client.get(field) if isinstance(client, Mapping) else getattr(client, field, None)
        if isinstance(name, _Name) and name not in (None, "", b""):
            return name
        # An object with no text of its own shows its address, which differs with each request.
        if name and any("__str__" in vars(kind) for kind in type(name).__mro__[:-1]):
            return str(name)
    raise TypeError(
        f"the client is a {type(client).__name__} with no id, username, sub or email,"
        " so it can't be counted. Give text, an integer or a UUID instead."
    )


def key_of(client: object) -> ClientKey | None:
    """For what a header or the app calls a client. Raises TypeError if that can't be named."""
    name = name_of_client(client)
    if name in (None, "", b""):
        return None
    # A digest, so that we keep neither a secret nor text as long as a client likes.
    text = name if isinstance(name, bytes) else str(name).encode("utf-8", "surrogatepass")
    return blake2b(text, digest_size=16).digest()


def shown_name(name: _Name, scope: Scope) -> str:
    """The name as it is. But one that the request itself carries may be a key or a token."""
    text = name if isinstance(name, bytes) else str(name).encode("utf-8", "surrogatepass")
    is_long = len(text) >= _SHORTEST_SECRET
    is_carried = any(
        text == value
        or (is_long and text in value)
        or (len(value) >= _SHORTEST_SECRET and value in text)
        for value in _carried(scope)
    )
    if is_carried or len(text) > _LONGEST_SHOWN:
        return f"#{blake2b(text, digest_size=16).hexdigest()[:_SHOWN_DIGITS]}"
    return text.decode("utf-8", "replace")


def _carried(scope: Scope) -> Iterator[bytes]:
    """The request's headers, path and query, as they are sent and as an app would decode them."""
    for key, value in scope["headers"]:
        name = key.lower()
        if name not in _PUBLIC_HEADERS:
            yield value
        if name == b"cookie":
            yield from (one.encode() for one in cookie_parser(value.decode("latin-1")).values())
        elif name.endswith(b"authorization"):
            scheme, _, credentials = value.partition(b" ")
            yield credentials
            with suppress(ValueError):
                yield b64decode(credentials) if scheme.lower() == b"basic" else b""
    segments = scope.get("path", "").encode("utf-8", "replace").split(b"/", _MOST_PARAMETERS)
    yield from (segment for segment in segments if len(segment) >= _SHORTEST_IN_A_PATH)
    for pair in scope.get("query_string", b"").split(b"&", _MOST_PARAMETERS):
        yield unquote_to_bytes(pair.partition(b"=")[2].replace(b"+", b" "))


def shown_address(key: ClientKey) -> str:
    if isinstance(key, bytes):
        return f"{inet_ntop(AF_INET6, key.ljust(16, bytes(1)))}/{8 * _NETWORK_BYTES}"
    return str(key or "")[:_LONGEST_SHOWN]


def header_of(scope: Scope, name: bytes) -> bytes | None:
    return next((value for key, value in scope["headers"] if key.lower() == name), None)


def is_behind_untrusted_proxy(scope: Scope) -> bool:
    """A server that trusts its proxy gives one of the forwarded addresses as the peer."""
    forwarded = [value for key, value in scope["headers"] if key.lower() == b"x-forwarded-for"]
    peer = scope.get("client")
    host = (peer[0] or "") if peer else ""
    if forwarded and not any(host and host.encode() in value for value in forwarded):
        with suppress(ValueError):
            return not host or ip_address(host).is_private
    return False
