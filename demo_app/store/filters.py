"""Metadata as it is stored, and exact matching on it."""

from decimal import Decimal
from functools import lru_cache
from typing import Any

import orjson


def canonical(value: Any) -> bytes:
    return orjson.dumps(value, option=orjson.OPT_SORT_KEYS)


def has_metadata(stored: bytes, wanted: bytes) -> bool:
    """Compared as JSON text, because Python would take ``true`` for ``1``."""
    members = _members(wanted)
    if not all(text in stored for _, text in members):
        return False  # most rows end here, unparsed
    metadata = orjson.loads(stored)
    return all(key in metadata and canonical(metadata[key]) == text for key, text in members)


@lru_cache(maxsize=8)
def _members(wanted: bytes) -> list[tuple[str, bytes]]:
    return [(key, canonical(value)) for key, value in orjson.loads(wanted).items()]


def least_size(value: Any) -> int:
    """The fewest bytes of JSON that a value can have come in. We write 1e15 out in full."""
    return len(canonical(value)) - _saved(value)


def _saved(value: Any) -> int:
    if isinstance(value, dict | list):
        return sum(map(_saved, value.values() if isinstance(value, dict) else value))
    if not isinstance(value, float):
        return 0
    sign, digits, exponent = Decimal(repr(value)).normalize().as_tuple()
    return max(len(canonical(value)) - (sign + len(digits) + len(f"e{exponent}")), 0)
