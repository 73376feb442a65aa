"""The quick way through an inspection, for a small body that came whole and needs nothing done.

A glance can only admit. Where it has any doubt it says so, and a full Inspection decides.
"""

from limits_middleware.rules.table import Node
from limits_middleware.scan.clamp import bound_for
from limits_middleware.scan.cost import json_cost, key_copies
from limits_middleware.scan.json.engine import Scanner
from limits_middleware.scan.json.events import CLOSE, OPEN
from limits_middleware.scan.plan import Plan
from limits_middleware.scan.verdict import Verdict

_LONGEST_PLAIN_NUMBER = 18  # digits

NO_BODY = Verdict()


def glance(plan: Plan, body: bytes) -> Verdict | None:
    """The verdict that an Inspection would reach, given headers that pass ``declares_little``."""
    if type(body) is not bytes or len(body) > plan.glance_size or body[0] not in b"{[":
        return None
    tally = plan.blank_tally[:]
    if plan.passes_whole is not None:
        if not plan.passes_whole(tally, plan.root, body):
            return None
    elif not _passes(plan, plan.new_scanner(tally, plan.root), body):
        return None
    if key_copies(tally) > plan.settings.max_key_copies:
        return None
    cost = int(json_cost(len(body), tally) * plan.settings.cost_factor)
    if plan.json.costs:
        cost += plan.json.added_cost(tally)
    return Verdict(cost, len(body), ((plan.json.caps, tally),))


def _passes(plan: Plan, scanner: Scanner, body: bytes) -> bool:
    start, event = 0, scanner.feed(body)
    while event is not None:
        kind, offset, index = event
        if kind == OPEN:
            start = offset
        elif kind != CLOSE or not _needs_no_clamp(body[start:offset], plan.json.nodes[index]):
            return False
        event = scanner.resume()
    return scanner.finish() is None


def _needs_no_clamp(written: bytes, node: Node) -> bool:
    is_plain = len(written) <= _LONGEST_PLAIN_NUMBER and written.isdigit()
    return is_plain and bound_for(int(written), node) is None
