"""The common case in one step: a small JSON body that came whole and needs nothing done."""

from array import array

from limits_middleware.scan.events import CLOSE, OPEN
from limits_middleware.scan.plan import Plan


def plainly_fine(plan: Plan, body: bytes) -> "array[int] | None":
    """The tally, if ``body`` passes as it is. With None, the Inspector is to decide."""
    if type(body) is not bytes or len(body) > plan.shortcut_size or body[0] not in b"{[":
        return None
    tally = plan.blank_tally[:]
    scanner = plan.new_scanner(tally, plan.root)
    event = scanner.feed(body)
    start = 0
    while event is not None:
        kind, offset, index = event
        if kind == OPEN:
            start = offset
        elif kind != CLOSE or offset - start > 18 or not body[start:offset].isdigit():
            return None
        else:
            node, number = plan.table.nodes[index], int(body[start:offset])
            if node.clamp_max is not None and number > node.clamp_max:
                return None
            if node.clamp_min is not None and number < node.clamp_min:
                return None
        event = scanner.resume()
    return tally if scanner.finish() is None else None
