"""One description of every refusal, whichever transport renders it."""

import json
import re
from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass, field, fields
from http import HTTPStatus
from json.encoder import encode_basestring_ascii
from typing import Any, Self

from limits_middleware.limits import Limit
from limits_middleware.rules.options import OPTIONS, Option

# With RFC 9110's names, which Python before 3.13 doesn't know.
_TITLES = {int(status): status.phrase for status in HTTPStatus}
_TITLES |= {413: "Content Too Large", 422: "Unprocessable Content"}

# Sizes as JSON text. They keep the longest rendering, MCP's, under 1 KiB.
_KEY_ROOM = 64
_PLACE_ROOM = 90
_POINTER_ROOM = 260
_TEXT_ROOM = 600

_RPC_CODES = {400: -32700, 429: -32603, 503: -32603}
_INVALID_PARAMS = -32602
_RULE_OF_UNIT = {"bytes": "max_bytes", "chars": "max_chars"}


@dataclass(frozen=True, slots=True)
class Refusal:
    """Why a request was refused. It names the limit and the place, never a value."""

    status: int
    detail: str
    rule: str
    limit: str | None = None
    max: int | float | None = None
    unit: str | None = None
    pointer: str | None = None
    line: int | None = None
    offset: int | None = None
    headers: tuple[tuple[str, str], ...] = field(default=(), repr=False, compare=False)
    """What an HTTP answer should say besides. These are no part of the problem document."""

    def __post_init__(self) -> None:
        room = _TEXT_ROOM - len(self.limit or "")
        if self.pointer is not None:
            object.__setattr__(self, "pointer", clip(self.pointer, _POINTER_ROOM))
            room -= len(json.dumps(self.pointer))
        object.__setattr__(self, "detail", clip(self.detail, room // 2))

    @classmethod
    def over(
        cls,
        limit: int,
        pointer: str | None = None,
        *,
        rule: str | None = None,
        status: int | None = None,
        unit: str | None = None,
        subject: str | None = None,
    ) -> Self:
        """The refusal for something that is over ``limit``, worded like the middleware's own.

        The defaults follow from the limit's unit: a size is 413, a count 422.
        ``subject`` starts the sentence, where the pointer doesn't say it well.
        """
        named = limit if isinstance(limit, Limit) else None
        unit = unit or (named.unit if named is not None else "bytes")
        rule = rule or _RULE_OF_UNIT.get(unit, "max_items")
        option = OPTIONS.get(rule) or Option()
        phrase = option.phrase.format(format_amount(limit, option.noun or unit))
        return cls(
            status=status or (413 if unit in _RULE_OF_UNIT else 422),
            detail=f"{subject or place_of(pointer)} {phrase}{citation(limit)}",
            rule=rule,
            limit=name_of(limit),
            max=limit + 0,  # a plain number, where it was a Limit
            unit=unit,
            pointer=pointer,
        )

    def to_problem(self) -> dict[str, Any]:
        """An RFC 9457 problem document. Members that don't apply are left out."""
        title = _TITLES.get(self.status, "Refused")
        given = {name: value for name in _MEMBERS if (value := getattr(self, name)) is not None}
        return {"type": "about:blank", "title": title, **given}

    def to_jsonrpc(self) -> dict[str, Any]:
        """The ``error`` member of a JSON-RPC response."""
        code = _RPC_CODES.get(self.status, _INVALID_PARAMS)
        return {"code": code, "message": self.detail, "data": self.to_problem()}

    def to_mcp(self) -> dict[str, Any]:
        """The result of an MCP ``tools/call``, which the calling model gets to read."""
        return {
            "content": [{"type": "text", "text": self.detail}],
            "isError": True,
            "resultType": "complete",
            "_meta": {"limits/refusal": self.to_problem()},
        }


_MEMBERS = [each.name for each in fields(Refusal) if each.name != "headers"]


class LimitExceeded(ValueError):
    """A refusal as an exception, for code that runs in process."""

    def __init__(self, refusal: Refusal) -> None:
        super().__init__(refusal)
        self.refusal = refusal

    def __str__(self) -> str:
        return self.refusal.detail


def past(rule: str, amount: Any, pointer: str | None = None, subject: str | None = None) -> Refusal:
    """The refusal for crossing one of the options or settings that OPTIONS lists."""
    option = OPTIONS[rule]
    return Refusal.over(
        amount, pointer, rule=rule, status=option.status, unit=option.unit, subject=subject
    )


def name_of(amount: float) -> str | None:
    return amount.name if isinstance(amount, Limit) else None


def citation(amount: float) -> str:
    """The end of a refusal's sentence: the limit's name and hint, where it has them."""
    if isinstance(amount, Limit):
        return f" ({amount.name}). {amount.hint}".rstrip()
    return "."


def format_amount(amount: float, unit: str) -> str:
    """``1 MiB`` where that is exact, else ``1,500 bytes``."""
    counted, slash, period = unit.partition("/")
    if slash and period != "s":
        return f"{format_amount(amount, counted)}/{period}"
    if unit == "bytes" and amount:
        for suffix, size in (("GiB", 1 << 30), ("MiB", 1 << 20), ("KiB", 1 << 10)):
            if amount % size == 0:
                return f"{amount // size:,} {suffix}"
    if amount == 1 and unit.isalpha():
        unit = f"{unit[:-3]}y" if unit.endswith("ries") else unit.removesuffix("s")
    return f"{amount:,} {unit}"


def clip(text: str, room: int) -> str:
    """Shorten ``text`` until it takes no more than ``room`` bytes inside a JSON string."""

    def size(chars: int) -> int:
        return len(encode_basestring_ascii(text[:chars])) - len('""')

    if size(room + 1) <= room:
        return text
    kept = bisect_right(range(1, room), room - len("..."), key=size)
    return text[:kept].removesuffix("~") + "..."


def pointer_to(path: Sequence[bytes | int]) -> str:
    """An RFC 6901 pointer, from a scanner's keys and indexes."""
    return "".join(f"/{step if isinstance(step, int) else _token(step)}" for step in path)


def _token(key: bytes) -> str:
    text = key[: _KEY_ROOM + 1].decode("utf-8", "replace")
    return clip(text.replace("~", "~0").replace("/", "~1"), _KEY_ROOM)


def place_of(pointer: str | None) -> str:
    """A pointer as people write it: ``fragments[3].content``."""
    if not pointer:
        return "The body"
    if pointer.startswith("?"):
        return f"The query parameter {clip(pointer[1:], _PLACE_ROOM)}"
    place = ""
    for token in pointer.split("/")[1:]:
        key = token.replace("~1", "/").replace("~0", "~")
        if key.isascii() and key.isdigit():
            place += f"[{key}]"
        elif re.fullmatch(r"[\w-]+", key):
            place += f".{key}"
        else:
            place += f"[{json.dumps(key, ensure_ascii=False)}]"
    return clip(place.removeprefix("."), _PLACE_ROOM)
