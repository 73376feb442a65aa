"""The verdict on a small request that came whole and needs nothing done, in one call.

A glance is a pure function. It can only say that a request passes. Where it has any doubt it
returns None, and a full Inspection decides.
"""

import re
from array import array
from collections.abc import Sequence
from operator import gt

from limits_middleware.rules.table import FREE, STRING, Node, Table
from limits_middleware.scan.clamp import bound_for
from limits_middleware.scan.cost import json_cost
from limits_middleware.scan.fields import unquote
from limits_middleware.scan.json.exact import QUOTE
from limits_middleware.scan.json.text import lane_in
from limits_middleware.scan.plan import Plan
from limits_middleware.scan.verdict import Caller, Tallies, Verdict

_LONGEST_PLAIN_NUMBER = 18  # digits
# A few parameters, with names that every app reads alike.
_PLAIN_QUERY = re.compile(rb"(?:[\w.\[\]-]++=[^&]{0,2048}+(?:&|\Z)){1,32}+")

NO_BODY = Verdict()

# A named tuple's own constructor would take a tenth of all the time that a small request has.
_new = tuple.__new__
_AFTER_SIZE = NO_BODY[2:]
_AFTER_TALLIES = NO_BODY[3:]
_AFTER_CALLER = NO_BODY[5:-1]


def glance(plan: Plan, body: bytes, tallies: Tallies | None = None) -> Verdict | None:
    """The verdict that an Inspection would reach, given headers that pass ``declares_little``.

    It has tallies only if some are given to begin with, such as the query's, or an empty list.
    """
    if not body:
        return NO_BODY._replace(tallies=tallies) if tallies else NO_BODY
    if type(body) is not bytes or (size := len(body)) > plan.glance_size or body[0] not in b"{[":
        return None
    whole_cost = plan.whole_cost
    if whole_cost is not None and tallies is None:
        cost = whole_cost(plan.root, body)
        return None if cost is None else _new(Verdict, (cost, size) + _AFTER_SIZE)  # noqa: RUF005
    if whole_cost is not None and tallies is not None:
        tally = plan.blank_tally[:]
        cost = whole_cost(plan.root, body, tally)
        first = cost, size, ((plan.json.caps, tally), *tallies)
        return None if cost is None else _new(Verdict, first + _AFTER_TALLIES)
    verdict = plan.format.glance(plan, body) if plan.format.glance else None
    return (
        verdict._replace(tallies=(*verdict.tallies, *tallies)) if verdict and tallies else verdict
    )


def glance_at_json(
    plan: Plan,
    body: bytes,
    node: int | None = None,
    offset: int = 0,
    caller: Caller | None = None,
    lane: str = "",
) -> Verdict | None:
    """``node`` is for the value at ``offset``, where that isn't the route's root at the start."""
    tally = plan.blank_tally[:]
    settings = plan.settings
    table = plan.json
    spans = plan.spans(tally, plan.root if node is None else node, body, offset)
    if spans is None or len(spans) > 3 * settings.max_watched_values:
        return None
    for at in range(0, len(spans), 3):
        watched = table.nodes[spans[at]]
        start = spans[at + 1]
        end = spans[at + 2]
        if watched.names_lane:
            lane = lane_in(body[start:end])
        elif not _needs_nothing(watched, body, start, end):
            return None
    cost = int(json_cost(len(body), tally) * settings.cost_factor)
    if table.costs:
        cost += table.added_cost(tally)
    tallies = ((table.caps, tally),)
    return _new(Verdict, (cost, len(body), tallies, None, caller, *_AFTER_CALLER, lane))


def _needs_nothing(node: Node, body: bytes, start: int, end: int) -> bool:
    if not node.may_embed_json:
        return _needs_no_clamp(body[start:end], node)
    return body[start] != QUOTE or bool(node.described & STRING and body[start + 1] not in b"[{ \\")


def _needs_no_clamp(written: bytes, node: Node) -> bool:
    is_plain = len(written) <= _LONGEST_PLAIN_NUMBER and written.isdigit()
    if not is_plain or bound_for(number := int(written), node) is not None:
        return False
    return node.max_value is None or number <= node.max_value


def glance_at_query(table: Table, query: bytes) -> "array[int] | None":
    """The tally of a query that passes as it is."""
    if table.costs or table.nodes[table.roots[None]].defaults or not _PLAIN_QUERY.fullmatch(query):
        return None
    nodes = table.nodes
    maxima = table.maxima
    tally = table.new_tally()
    root = nodes[table.roots[None]]
    for pair in query.split(b"&"):
        name, _, value = pair.partition(b"=")
        if not name or (index := root.keys.get(name, root.other_key)) == FREE:
            continue
        if not value.isalnum():
            value = unquote(value)
        node = nodes[index]
        size = len(value)
        if node.watched and (node.media or not _needs_no_clamp(value, node)):
            return None
        if (node.counts or node.totals) and not _adds_up(node, size, tally, maxima):
            return None
        slot = node.bytes_cap
        if slot and size > tally[slot]:
            if size > maxima[slot]:
                return None
            tally[slot] = size
        slot = node.chars_cap
        if slot and size > tally[slot]:
            chars = len(value.decode("utf-8", "replace"))
            if chars > maxima[slot]:
                return None
            tally[slot] = max(chars, tally[slot])
    return tally


def _adds_up(node: Node, size: int, tally: "array[int]", maxima: Sequence[int]) -> bool:
    for slot in node.counts:
        tally[slot] += 1
    for slot in node.totals:
        tally[slot] += size
    return not any(map(gt, tally, maxima))
