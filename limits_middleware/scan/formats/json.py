"""``json``: the body is one JSON document."""

from collections.abc import Iterator

from limits_middleware.scan.cost import json_cost
from limits_middleware.scan.glance import glance_at_json
from limits_middleware.scan.headers import BodyHeaders
from limits_middleware.scan.json.document import Document
from limits_middleware.scan.plan import Format, Plan, Reader
from limits_middleware.scan.steps import Step
from limits_middleware.scan.verdict import Findings

FAMILIES = frozenset({"json", "content"})


class Json(Reader):
    """``call`` names the tool or method whose rules apply, in place of the route's fields."""

    def __init__(
        self, plan: Plan, findings: Findings, headers: BodyHeaders, call: str | None = None
    ) -> None:
        self.tally = findings.new_tally(plan.json)
        self.document = Document(plan, findings, self.tally, plan.json.roots.get(call, plan.root))

    def feed(self, data: bytes) -> Iterator[Step]:
        return self.document.feed(data)

    def finish(self) -> Iterator[Step]:
        return self.document.finish()

    def cost(self, size: int) -> int:
        return json_cost(size, self.tally)

    def cost_of_values(self) -> int:
        return json_cost(0, self.tally)


FORMAT = Format(Json, FAMILIES, "fields", plain_json=True, glance=glance_at_json)
