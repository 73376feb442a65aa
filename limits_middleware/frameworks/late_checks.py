"""What is checked while pydantic validates, because only then is it known.

The scanner sees a request as it was sent. It can't know which branch of a union a value will take,
or what a validator or a route class will make of it. A Rule in such a place is checked here too,
by the same inspection, on the value that is about to meet its type.
"""

import json
from array import array
from collections import Counter, deque
from collections.abc import Callable, Iterable
from contextvars import ContextVar
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import Any, Final

from starlette.types import Scope

from limits_middleware.asgi.ticket import Ticket
from limits_middleware.policy.compiled import Route
from limits_middleware.policy.schemas.declared import Occurrence
from limits_middleware.refusal import LimitExceeded, Refusal, citation, past, place_of, pointer_to
from limits_middleware.rules.table import ANYTHING, CONTAINERS, FREE
from limits_middleware.scan.cost import json_cost
from limits_middleware.scan.json.document import Document
from limits_middleware.scan.plan import Plan
from limits_middleware.scan.problems import is_unreadable
from limits_middleware.scan.verdict import Findings

TOO_MANY_ERRORS: Final = ("too_many_errors", "There are too many mistakes here to list")
_OVER_A_LIMIT = "over_a_limit"
_VALUES_PER_TRY = 10  # A try takes about as long as this many values do.
_MOST_FAILED_TRIES = 1000  # Their errors are all kept.


class Refused(Exception):
    """It ends a validation at once. pydantic would take a LimitExceeded for a validation error."""

    def __init__(self, refusal: Refusal) -> None:
        self.refusal = refusal


class Run:
    """One request's validation."""

    def __init__(
        self, ticket: Ticket, scope: Scope, plan_for: Callable[[Route, Occurrence, bool], Plan]
    ) -> None:
        self.ticket, self.scope, self.plan_for = ticket, scope, plan_for

    def begin(self) -> None:
        self.refusals: list[Callable[[], Refusal | None]] = []
        """Each is worded only if it is needed, since a union may yet take the value."""
        self.tallies: dict[Occurrence, array[int]] = {}
        # These two go by a value's id. The value is kept, so that no other gets its id.
        self.counted: dict[tuple[Occurrence, int], object] = {}
        self.tries: dict[int, tuple[int, object]] = {}
        self.repeated_tries = self.defaults = 0
        self.unfinished: list[int] = []
        """The places in the schema that are being tried, or have failed and keep their errors."""
        self.unfinished_at = Counter[int]()

    def raise_if_refused(self, error: Any, start: str, value: Any) -> None:
        """A value over its cap fails like any wrong one, so that a union can try another branch."""
        for line in error.errors(include_input=False) if self.refusals else ():
            if line["type"] == _OVER_A_LIMIT and (
                refusal := self.refusals[line["ctx"]["number"]]()
            ):
                pointer = start + _pointer_in(value, line["loc"]) if start[:1] != "?" else start
                detail = refusal.detail.replace(place_of(None), place_of(pointer), 1)
                raise LimitExceeded(replace(refusal, pointer=pointer, detail=detail))

    def is_enforced(self, refusal: Refusal) -> bool:
        """In report mode, the first refusal is only reported."""
        ticket = self.ticket
        if not ticket.route.enforced and ticket.verdict.refusal is None:
            ticket.verdict = ticket.verdict._replace(refusal=refusal)
            ticket.report(self.scope)
        return ticket.route.enforced


current: ContextVar[Run] = ContextVar("limits_middleware.validation")


def check_rule(occurrence: Occurrence, is_typed: bool, value: Any) -> Any:
    run = current.get()
    plan = run.plan_for(run.ticket.route, occurrence, is_typed)
    fits = _fits_by_length(value, plan)
    if fits or (occurrence, id(value)) in run.counted or run.ticket.verdict.refusal:
        return value
    tally = run.tallies.setdefault(occurrence, plan.json.new_tally())
    judge = partial(_judge, plan, tally, value)
    if fits is False and run.ticket.route.enforced:
        _fail(run, judge)
    if (refusal := judge()) and run.is_enforced(refusal):
        _fail(run, lambda: refusal)
    # Another branch of a union may meet it again. Python shares shorter values between places.
    if isinstance(value, dict | list) or (isinstance(value, str) and len(value) > 1):
        run.counted[occurrence, id(value)] = value
    return value


def _fail(run: Run, refusal: Callable[[], Refusal | None]) -> None:
    from pydantic_core import PydanticCustomError

    run.refusals.append(refusal)
    raise PydanticCustomError(_OVER_A_LIMIT, "Over a limit", {"number": len(run.refusals) - 1})


def check_embedded_json(model_bytes: int, value: Any) -> Any:
    """For ``Json[...]``: the text gets the route's settings, and its parse is charged."""
    run, text = current.get(), value.encode("utf-8", "replace") if isinstance(value, str) else value
    if not isinstance(text, bytes):
        return value
    ticket, plan = run.ticket, run.ticket.route.plan
    tally = plan.json.new_tally()
    if (refusal := _scan(plan, tally, FREE, text)) and run.is_enforced(refusal):
        raise Refused(refusal)
    ticket.add_cost(json_cost(len(text), tally) + model_bytes * tally[CONTAINERS])
    return value


def count_defaults(defaults: int, value: Any) -> Any:
    """For the models inside ``Json[...]``, which the scanner can't count."""
    run = current.get()
    run.defaults += defaults
    if run.defaults > (most := run.ticket.route.settings.max_values):
        refusal = past("max_values", most, subject="With its defaults, a field")
        if run.is_enforced(refusal):
            raise Refused(refusal)
    return value


def tried(place: int, value: Any) -> Any:
    run = current.get()
    run.unfinished.append(place)
    run.unfinished_at[place] += 1
    return value


def model_tried(place: int, value: Any) -> Any:
    """Once a recursive model has failed often, the rest of its tree isn't looked at."""
    from pydantic_core import PydanticCustomError

    if current.get().unfinished_at[place] > _MOST_FAILED_TRIES:
        raise PydanticCustomError(*TOO_MANY_ERRORS)
    return tried(place, value)


def union_tried(place: int, value: Any) -> Any:
    """Each branch of a recursive union validates all that is below, so the tries multiply."""
    run = current.get()
    most, tries = run.ticket.gate.limits.MAX_UNION_TRIES, 1
    if isinstance(value, dict | list):
        tries += run.tries.get(id(value), (0, None))[0]
        run.tries[id(value)] = tries, value
    run.repeated_tries += tries > 1
    if (
        tries > most
        or run.unfinished_at[place] > _MOST_FAILED_TRIES
        or run.repeated_tries * _VALUES_PER_TRY > run.ticket.route.settings.max_values
    ):
        detail = f"The body is nested too deeply for a union with no discriminator{citation(most)}"
        refusal = Refusal(422, detail, "max_depth", most.name, int(most), most.unit)
        if run.is_enforced(refusal):
            raise Refused(refusal)
    return tried(place, value)


def passed(place: int, value: Any) -> Any:
    """The errors of whatever failed inside it are dropped now."""
    run, ended = current.get(), None
    while ended != place:
        run.unfinished_at[ended := run.unfinished.pop()] -= 1
    return value


def _fits_by_length(value: Any, plan: Plan) -> bool | None:
    """This spares most values the scan. None means that the length doesn't tell."""
    node, maxima = plan.json.nodes[plan.root], plan.json.maxima
    if node.watched or node.totals or node.counts or node.json_cap:
        return None
    if isinstance(value, str):
        size = len(value.encode("utf-8", "surrogatepass"))
        return size <= maxima[node.bytes_cap] and len(value) <= maxima[node.chars_cap]
    if isinstance(value, list | dict) and node.shapes == ANYTHING:
        return len(value) <= maxima[node.items_cap]
    return None


def _judge(plan: Plan, tally: "array[int]", value: Any) -> Refusal | None:
    return _scan(plan, tally, plan.root, _as_json(value))


def _as_json(value: Any) -> bytes:
    def plain(other: Any) -> Any:
        if isinstance(other, bytes):
            try:
                return other.decode()
            except UnicodeDecodeError:
                return "x" * len(other)
        is_a_list = isinstance(other, set | frozenset | deque)
        return [*other] if is_a_list else vars(other) if hasattr(other, "model_dump") else None

    text = json.dumps(value, default=plain, ensure_ascii=False, skipkeys=True)
    return text.encode("utf-8", "surrogatepass")


def _scan(plan: Plan, tally: "array[int]", root: int, text: bytes) -> Refusal | None:
    """What can't be read is left to pydantic."""
    document = Document(plan, Findings(), tally, root)
    document.is_fixed = lambda number: True  # It is too late to tell anyone of a clamp.
    try:
        deque(chain(document.feed(text), document.finish()), maxlen=0)
    except LimitExceeded as error:
        return None if is_unreadable(error.refusal) else error.refusal
    return None


def _pointer_in(value: Any, place: Iterable[str | int]) -> str:
    """An error's place also names the branches of unions, which are no part of the request."""
    steps: list[bytes | int] = []
    for step in place:
        if isinstance(value, dict) and step not in value:
            continue
        if isinstance(value, list) and not (isinstance(step, int) and step < len(value)):
            continue
        value = value[step] if isinstance(value, dict | list) else None  # type: ignore[index]
        steps.append(step if isinstance(step, int) else step.encode("utf-8", "replace"))
    return pointer_to(steps)
