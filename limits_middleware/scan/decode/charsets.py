"""The charsets that a Content-Type may name, and whether we read a body as an app would in them.

Names are looked up in a table of our own. ``codecs.lookup`` would try to import each name that
a client makes up, and then remember it for good.
"""

import encodings
import re
from collections.abc import Iterable
from encodings.aliases import aliases
from functools import cache
from pkgutil import iter_modules

CHARSET = re.compile(rb"(;\s*+charset\s*+=\s*+)[^;]*+", re.IGNORECASE)
_ANY_SPELLING = re.compile(rb"charset\s*+([*=][^;]*+)")
_PUNCTUATION = bytes(byte for byte in range(256) if not bytes([byte]).isalnum())
_ASCII_COMPATIBLE = ("utf_8", "ascii", "latin_1", "iso8859_", "cp125")
_WIDE = ("utf_16", "utf_32")


def charsets_in(content_types: Iterable[bytes]) -> set[str]:
    """The codecs that they name. A spelling that parsers read differently gives "unclear"."""
    found = set()
    for written in set(_ANY_SPELLING.findall(b";".join(content_types).lower())):
        if written.startswith(b"*") or b"\\" in written or written.count(b'"') % 2:
            found.add("unclear")
        elif codec := _codecs().get(written.translate(None, _PUNCTUATION)):
            found.add(codec)  # by any other name, the app couldn't decode either
    return found


def are_readable(charsets: Iterable[str], *, may_be_wide: bool) -> bool:
    """False for the likes of UTF-7, in which an app would see other punctuation than we do."""
    readable = _ASCII_COMPATIBLE + _WIDE if may_be_wide else _ASCII_COMPATIBLE
    return all(charset.startswith(readable) for charset in charsets)


@cache
def _codecs() -> dict[bytes, str]:
    names = {module.name: module.name for module in iter_modules(encodings.__path__)} | aliases
    return {name.lower().encode().translate(None, _PUNCTUATION): to for name, to in names.items()}
