"""The query string, measured like a form and then clamped."""

from limits_middleware.refusal import clip
from limits_middleware.rules.table import Table
from limits_middleware.scan.clamp import clamp
from limits_middleware.scan.fields import Fields, unquote
from limits_middleware.scan.verdict import Findings

_NAME_SHOWN = 64


def check_query(table: Table, findings: Findings, query: bytes) -> bytes | None:
    """The query string with clamps applied, or None if it stays. Raises LimitExceeded."""
    fields = Fields(table, findings, _pointer)
    pairs = query.split(b"&")
    for index, pair in enumerate(pairs):
        if not pair:
            continue
        name, _, written = pair.partition(b"=")
        value = unquote(written)
        fields.name(unquote(name))
        fields.add(value)
        fields.end()
        if fields.node.watched:
            bound = clamp(value.decode("utf-8", "replace"), fields.node, fields.pointer)
            if bound is not None:
                pairs[index] = b"%b=%d" % (name, bound)
                findings.note_clamp(fields.pointer(), bound)
    return b"&".join(pairs) if findings.clamped else None


def _pointer(name: bytes) -> str:
    return "?" + clip(name[: 2 * _NAME_SHOWN].decode("utf-8", "replace"), _NAME_SHOWN)
