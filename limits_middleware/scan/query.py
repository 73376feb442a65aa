"""The query string, measured like a form and then clamped."""

import re
from collections.abc import Iterator
from urllib.parse import quote

from limits_middleware.refusal import clip
from limits_middleware.rules.table import Table
from limits_middleware.scan.clamp import clamp
from limits_middleware.scan.fields import Fields, unquote
from limits_middleware.scan.steps import EVENTS_PER_STEP, PAUSE, Step
from limits_middleware.scan.verdict import Findings

_PAIR = re.compile(rb"[^&]+")
_NAME_SHOWN = 64


def check_query(table: Table, findings: Findings, query: bytes) -> Iterator[Step]:
    """Raises LimitExceeded. If a clamp changes the query, the new one goes into ``findings``."""
    fields = Fields(table, findings, _pointer)
    rewritten = bytearray()
    copied = 0
    defaults = table.nodes[table.roots[None]].defaults
    named = set()
    for count, pair in enumerate(_PAIR.finditer(query), 1):
        name, _, written = pair[0].partition(b"=")
        value = unquote(written)
        fields.name(unquote(name))
        if value:
            fields.add(value)
            fields.end()
        if fields.node.watched and not fields.node.media:
            bound = fields.node.default
            if value:
                bound = clamp(value.decode("utf-8", "replace"), fields.node, fields.pointer)
            if bound is not None:
                rewritten += b"%b%b=%d" % (query[copied : pair.start()], name, bound)
                copied = pair.end()
                findings.note_clamp(fields.pointer(), bound)
            if fields.node.default is not None:
                named.add(unquote(name))
        if count % EVENTS_PER_STEP == 0:
            yield PAUSE
    pairs = [bytes(rewritten) + query[copied:]]
    for default in (one for one in defaults if named.isdisjoint(one.keys)):
        pairs.append(b"%b=%d" % (quote(default.keys[0]).encode(), default.amount))
        findings.note_clamp(_pointer(default.keys[0]), default.amount)
    if copied or pairs[1:]:
        findings.query = b"&".join(filter(None, pairs))


def _pointer(name: bytes) -> str:
    return "?" + clip(name[: 2 * _NAME_SHOWN].decode("utf-8", "replace"), _NAME_SHOWN)
