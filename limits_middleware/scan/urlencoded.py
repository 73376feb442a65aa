"""``name=value&...``: a form's body, and a query string."""

import re
from collections.abc import Iterator
from urllib.parse import unquote_to_bytes

from limits_middleware.refusal import LimitExceeded, clip, pointer_to
from limits_middleware.rules.table import Cap
from limits_middleware.scan.clamp import NotANumber, bound_for, cannot_clamp
from limits_middleware.scan.fields import Fields
from limits_middleware.scan.plan import Findings, Plan, Step
from limits_middleware.scan.problems import malformed

_CUT_ESCAPE = re.compile(rb"%[0-9a-fA-F]?\Z")
_NAME_END = re.compile(rb"[=&]")
_SEPARATORS = re.compile(rb"&*+")


def _unquote(data: bytes) -> bytes:
    return unquote_to_bytes(data.replace(b"+", b" "))


class Urlencoded:
    def __init__(self, plan: Plan, findings: Findings) -> None:
        settings = plan.settings
        self._findings = findings
        self._fields = Fields(plan.form, findings, lambda n: pointer_to([n]), settings.max_parts)
        self._key_cap = Cap("max_key_bytes", settings.max_key_bytes)
        self._key_room = plan.form.key_room
        # curl labels any upload a form. Unless the route says so too, it may well be a file.
        self._guessing = settings.format == "auto"
        self._name: bytes | None = None  # None between fields
        self._name_size = 0
        self._in_value = False
        self._cut = b""

    def feed(self, data: bytes) -> Iterator[Step]:
        readable, binary, _ = data.partition(b"\0") if self._guessing else (data, b"", b"")
        text = self._cut + readable
        cut = _CUT_ESCAPE.search(text, max(len(text) - 2, 0))
        self._cut = cut[0] if cut else b""
        yield from self._read(text[: len(text) - len(self._cut)])
        if binary:
            raise malformed("The body is not a form.")
        yield data

    def finish(self) -> Iterator[Step]:
        yield from self._read(self._cut + b"&")
        self._findings.parts = self._findings.used["max_parts"] = self._fields.parts

    def _read(self, text: bytes) -> Iterator[Step]:
        at = 0
        while at < len(text):
            if self._in_value:
                end = text.find(b"&", at)
                self._fields.add(_unquote(text[at:] if end < 0 else text[at:end]))
                if end < 0:
                    return
                self._fields.end()
                self._name, self._in_value, at = None, False, end
                yield b""
            elif self._name is None:
                at = _SEPARATORS.match(text, at).end()  # type: ignore[union-attr]
                if at < len(text):
                    self._fields.begin()
                    self._name, self._name_size = b"", 0
            else:
                mark = _NAME_END.search(text, at)
                more = _unquote(text[at : mark.start() if mark else None])
                self._name = (self._name + more)[: self._key_room]
                self._name_size += len(more)
                if self._name_size > self._key_cap.amount and not self._guessing:
                    raise LimitExceeded(self._key_cap.refusal("", "The form"))
                if mark is None:
                    return
                self._fields.name(self._name)
                self._in_value, at = True, mark.start() + (mark[0] == b"=")


def check_query(plan: Plan, findings: Findings, query: bytes) -> bytes:
    """The query string for the app: the same one, with clamps applied."""
    fields = Fields(plan.query, findings, _query_pointer)
    pairs = query.split(b"&")
    for index, pair in enumerate(pairs):
        if not pair:
            continue
        name, _, written = pair.partition(b"=")
        value = _unquote(written)
        fields.name(_unquote(name))
        fields.add(value)
        fields.end()
        if not fields.node.watched:
            continue
        try:
            bound = bound_for(value.decode("utf-8", "replace"), fields.node)
        except NotANumber:
            raise cannot_clamp(fields.pointer, fields.node) from None
        if bound is not None:
            pairs[index] = b"%b=%d" % (name, bound)
            findings.note_clamp(fields.pointer, bound)
    return b"&".join(pairs)


def _query_pointer(name: bytes) -> str:
    return "?" + clip(name[:100].decode("utf-8", "replace"), 64)
