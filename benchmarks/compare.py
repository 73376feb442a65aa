"""The load tool's payloads against one service behind each guard."""

from benchmarks.apps import COMPILE
from benchmarks.report import mib, table
from benchmarks.traffic import Measured, guarded, measure
from limits_middleware import Policy
from limits_middleware.load.payloads import size_of
from limits_middleware.load.scenario import Scenario
from limits_middleware.load.scenarios import Planner

GUARDS = {
    "none": "No guard",
    "fastapi": "FastAPI's cap",
    "litestar": "Litestar's cap",
    "ours": "Ours",
}
SMALLEST = 2**20  # a smaller payload takes nobody's memory


def run(guard: str, scenario: Scenario) -> Measured:
    """Chunked, since any of them can refuse a declared length without reading."""
    with guarded(guard) as server:
        return measure(server, scenario, chunked=True)


def main() -> None:
    results = {
        (f"`{scenario.name.partition(': ')[2]}`", mib(size_of(scenario.body))): [
            run(guard, scenario) for guard in GUARDS
        ]
        for scenario in Planner(Policy([COMPILE])).scenarios
        if scenario.kind == "oversized" and size_of(scenario.body) >= SMALLEST
    }
    header = ["Payload", "MiB", *GUARDS.values()]
    rows = (
        [*payload, *(f"{mib(m.growth)}, {1000 * m.probe:,.0f} ms" for m in by_guard)]
        for payload, by_guard in results.items()
    )
    table("RSS growth for one payload, MiB", header, rows)
