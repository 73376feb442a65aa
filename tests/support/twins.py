"""Runs the scanners side by side, below the public interface, where their counts can be seen."""

from functools import partial

from limits_middleware import Policy, RoutePolicy
from limits_middleware.scan.cost import json_cost
from limits_middleware.scan.json import engine
from limits_middleware.scan.json.events import CLOSE
from limits_middleware.scan.json.whole import MOST_SPANS

ENGINES = {
    "python": engine.prepare_python,
    **{
        f"c, vectors {level}": partial(engine.prepare_c, vectors=level)
        for level in range(getattr(getattr(engine, "_json_c", None), "BEST_VECTORS", -1) + 1)
    },
}


def plan_for(fields, **settings):
    return (
        Policy([RoutePolicy("/x", format="json", fields=fields, **settings)])
        .compiled.routes[0]
        .plan
    )


def trace(new_scanner, plan, chunks):
    """Every event with its path, and the tally."""
    tally = plan.json.new_tally()
    scanner, events = new_scanner(tally, plan.root), []
    for chunk in (*chunks, None):
        event = scanner.finish() if chunk is None else scanner.feed(chunk)
        while event is not None:
            events.append((*event, scanner.path()))
            if event[0] > CLOSE:
                return events, list(tally)
            event = scanner.resume()
    return events, list(tally)


def assert_twins_agree(plan, body, chunkings):
    engines = {name: prepare(plan.json) for name, prepare in ENGINES.items()}
    events, counts = expected = trace(engines["python"].new_scanner, plan, [body])
    spans = engines["python"].spans(plan.json.new_tally(), plan.root, body, 0)
    assert (spans is None) == (len(events) > 2 * MOST_SPANS or any(e[0] > CLOSE for e in events))
    for name, prepared in engines.items():
        for chunks in ([body], *chunkings):
            assert trace(prepared.new_scanner, plan, chunks) == expected, (name, chunks)
        assert prepared.spans(tally := plan.json.new_tally(), plan.root, body, 0) == spans, name
        assert spans is None or list(tally) == counts
        assert prepared.cost(plan.root, body) == (None if events else json_cost(len(body), counts))
    return expected
