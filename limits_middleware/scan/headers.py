"""What a request's headers say about its body."""

import codecs
import re
from collections.abc import Iterable
from typing import NamedTuple, TypeAlias

from limits_middleware.rules.amounts import UNLIMITED

RawHeaders: TypeAlias = Iterable[tuple[bytes, bytes]]

MULTIPART, URLENCODED = b"multipart/form-data", b"application/x-www-form-urlencoded"
CHARSET = re.compile(rb"(;\s*charset\s*=\s*)\"?([^\";\s]*)\"?", re.IGNORECASE)
_MAX_DIGITS = 18  # of a length that is below UNLIMITED
_SEMICOLON = ord(";")  # looking for a byte is far quicker than looking for bytes
_DESCRIBING = frozenset((b"content-length", b"content-type", b"content-encoding"))
_ONLY_UTF8 = re.compile(rb"[^;]*; ?charset=utf-8", re.IGNORECASE)
# In these, JSON's punctuation is what we take it for.
_READABLE_CHARSETS = ("utf-8", "utf-16", "utf-32", "ascii", "iso8859-", "cp125")


class BodyHeaders(NamedTuple):
    length: int = 0  # the largest that was declared; good only for refusing early
    types: tuple[bytes, ...] = ()
    encoding: bytes = b""
    mirrored: tuple[str, ...] = ()  # MCP arguments that are repeated in headers
    expects_continue: bool = False

    @classmethod
    def read(cls, headers: RawHeaders) -> "BodyHeaders":
        length, types, encodings, mirrored, expects = 0, [], [], [], False
        for given, value in headers:
            name = given.lower()
            if name == b"content-length":
                length = max(length, *map(parse_length, value.split(b",")))
            elif name == b"content-type":
                types.append(value)
            elif name == b"content-encoding":
                encodings.append(value)
            elif name == b"expect":
                expects = value.strip().lower() == b"100-continue"
            elif name.startswith(b"mcp-param-"):
                mirrored.append(value.decode("latin-1"))
        return cls(length, tuple(types), b",".join(encodings), tuple(mirrored), expects)

    @property
    def media_type(self) -> bytes:
        return self.types[0].partition(b";")[0].strip().lower() if self.types else b""

    @property
    def charset_is_readable(self) -> bool:
        """False for the likes of UTF-7, in which an app could see other JSON than we do."""
        for _, charset in CHARSET.findall(b";".join(self.types)):
            try:
                name = codecs.lookup(charset[:40].decode("latin-1")).name
            except (LookupError, ValueError):
                continue  # nor could the app decode by it
            if not name.startswith(_READABLE_CHARSETS):
                return False
        return True


def declares_little(headers: list[tuple[bytes, bytes]], size: int, /) -> bool:
    """A quick look: at most ``size`` bytes, if a length is given, and nothing to decode."""
    for given, value in headers:
        if (name := given.lower()) not in _DESCRIBING:
            continue
        if name == b"content-length":
            if len(value) > _MAX_DIGITS or not value.isdigit() or int(value) > size:
                return False
        elif name == b"content-encoding" or (
            _SEMICOLON in value and not _ONLY_UTF8.fullmatch(value)
        ):
            return False
    return True


def parse_length(value: bytes) -> int:
    """0 for what is not a length. ``int()`` alone raises on thousands of leading zeros."""
    digits = value.strip().lstrip(b"0")
    if not digits.isdigit():
        return 0
    return int(digits) if len(digits) <= _MAX_DIGITS else UNLIMITED
