"""What a request's headers say about its body."""

import re
from collections.abc import Iterable
from typing import NamedTuple, TypeAlias

from limits_middleware.rules.amounts import UNLIMITED

RawHeaders: TypeAlias = Iterable[tuple[bytes, bytes]]

MULTIPART = b"multipart/form-data"
URLENCODED = b"application/x-www-form-urlencoded"
JSON = b"application/json"
_MAX_DIGITS = 18  # of a length that is below UNLIMITED
_DESCRIBING = frozenset((b"content-length", b"content-type", b"content-encoding"))
_ONLY_UTF8_PARAMETER = re.compile(rb"[^;]*+(?:; ?charset=utf-8)?", re.IGNORECASE)


class BodyHeaders(NamedTuple):
    length: int = 0  # the largest that was declared; good only for refusing early
    types: tuple[bytes, ...] = ()
    encoding: bytes = b""
    mirrored: tuple[str, ...] = ()  # MCP arguments that are repeated in headers
    expects_continue: bool = False
    is_chunked: bool = False

    @classmethod
    def read(cls, headers: RawHeaders) -> "BodyHeaders":
        length = 0
        types = []
        encodings = []
        mirrored = []
        expects = False
        is_chunked = False
        for given, value in headers:
            name = given.lower()
            if name == b"content-length":
                length = max(length, *map(parse_length, set(value.split(b","))))
            elif name == b"content-type":
                types.append(value)
            elif name == b"content-encoding":
                encodings.append(value)
            elif name == b"transfer-encoding":
                is_chunked = True
            elif name == b"expect":
                expects = value.strip().lower() == b"100-continue"
            elif name.startswith(b"mcp-param-"):
                mirrored.append(value.decode("latin-1"))
        return cls(length, tuple(types), b",".join(encodings), tuple(mirrored), expects, is_chunked)

    @property
    def least_size(self) -> int:
        """The least that the body will count as. A compressed one may inflate to anything."""
        size = self.length or int(self.is_chunked)
        return min(size, 1) if self.encoding else size

    @property
    def media_type(self) -> bytes:
        return self.types[0].partition(b";")[0].strip().lower() if self.types else b""

    @property
    def is_form(self) -> bool:
        return self.media_type in (MULTIPART, URLENCODED) or self.names_a_boundary

    @property
    def names_a_boundary(self) -> bool:
        """Litestar reads such a body as multipart, whatever its media type."""
        return any(b"boundary" in value.partition(b";")[2].lower() for value in self.types)


def declares_little(headers: list[tuple[bytes, bytes]], size: int, /) -> bool:
    """A quick look: any declared length is at most ``size``, nothing is coded, it is no form."""
    for given, value in headers:
        name = given.lower()
        if name not in _DESCRIBING:
            continue
        if name == b"content-length":
            if len(value) > _MAX_DIGITS or not value.isdigit() or int(value) > size:
                return False
        elif name == b"content-encoding" or not (value == JSON or _is_plain_type(value.lower())):
            return False
    return True


def _is_plain_type(value: bytes) -> bool:
    return b"form-" not in value and _ONLY_UTF8_PARAMETER.fullmatch(value) is not None


def parse_length(value: bytes) -> int:
    """0 for what is not a length. ``int()`` alone raises on thousands of leading zeros."""
    digits = value.strip().lstrip(b"0")
    if not digits.isdigit():
        return 0
    return int(digits) if len(digits) <= _MAX_DIGITS else UNLIMITED
