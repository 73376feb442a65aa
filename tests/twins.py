"""Runs the scanners side by side, below the public interface, where their counts can be seen."""

from functools import partial

from limits_middleware import Policy, RoutePolicy
from limits_middleware.scan.json import engine
from limits_middleware.scan.json.events import CLOSE

ENGINES = {
    "python": engine.prepare_python,
    "c, vectors": engine.prepare_c,
    "c, words": partial(engine.prepare_c, vectors=False),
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
    scanners = {name: prepare(plan.json) for name, prepare in ENGINES.items()}
    expected = trace(scanners["python"], plan, [body])
    for name, new_scanner in scanners.items():
        for chunks in ([body], *chunkings):
            assert trace(new_scanner, plan, chunks) == expected, (name, chunks)
    if plan.passes_whole is not None:
        tally = plan.json.new_tally()
        assert (plan.passes_whole(tally, plan.root, body), list(tally)) == (
            not expected[0],
            expected[1],
        )
    return expected
