"""Checking the Rules that the scanner can't judge, on a parameter's value.

The scanner sees a request as it was sent. It can't know which branch of a union a value will take,
or what a validator or a route class will make of it. Such a Rule is checked on the input of the
validation, where that is enough to tell. Otherwise it is checked on the result as well.
"""

import json
from array import array
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from decimal import Decimal
from itertools import chain
from typing import Any, TypeAlias

from limits_middleware.fastapi.costs import Costs
from limits_middleware.fastapi.lookahead import LookAhead
from limits_middleware.fastapi.types import Kind, Type
from limits_middleware.fastapi.values import ABSENT, SEQUENCES, branches_for, find
from limits_middleware.refusal import LimitExceeded, place_of, pointer_to
from limits_middleware.rules.table import ANYTHING
from limits_middleware.scan.json.document import Document
from limits_middleware.scan.plan import Plan
from limits_middleware.scan.problems import is_unreadable
from limits_middleware.scan.verdict import Findings

_Path: TypeAlias = tuple[str | int, ...]
_Part: TypeAlias = tuple[Type, Any, _Path]


class RuleCheck:
    """One walk over one value, which is at ``pointer`` in the request.

    ``plans`` has the Rules for each type, and an entry for each type that leads to one.
    ``parse`` reads the text of a ``Json[...]``. Without it, the value has been validated.
    """

    def __init__(
        self,
        costs: Costs,
        plans: Mapping[Type, list[Plan]],
        pointer: str,
        parse: Callable[[str | bytes], Any] | None = None,
    ) -> None:
        self._tables = costs.field_tables
        self._plans = plans
        self._pointer = pointer
        self._parse = parse
        self._ahead = LookAhead(costs, enough=0, parse=parse)
        self._tallies: dict[Plan, array[int]] = {}
        self.is_complete = True
        """False if some Rule can be judged only on the validated value."""

    def check(self, node: Type, value: Any, path: _Path = (), *, is_changed: bool = False) -> None:
        """Raises LimitExceeded. ``is_changed`` says that one of the app's validators is above."""
        if node not in self._plans or value is None or value is ABSENT:
            return
        is_a_result = self._parse is None and node.kind is Kind.AFTER
        if is_a_result and not is_changed and isinstance(value, str | bytes | int | float):
            return  # The app has made this of a value that was within its cap.
        for plan in self._plans[node]:
            self._judge(plan, value, path)
        is_changed = is_changed or node.kind is Kind.BEFORE
        for inner, member, steps in self._parts(node, value):
            self.check(inner, member, path + steps, is_changed=is_changed)

    def _parts(self, node: Type, value: Any) -> Iterator[_Part]:
        if node.kind is Kind.BEFORE and self._parse is not None:
            self.is_complete = False
        elif node.kind is Kind.JSON and self._parse is not None:
            yield node.inner[0], self._parse(value) if isinstance(value, str | bytes) else None, ()
        elif node.kind is Kind.CLASS and isinstance(value, node.core["cls"]):
            yield node.inner[0], value.root if node.core.get("root_model") else _members(value), ()
        elif node.kind in (Kind.UNION, Kind.TAGGED):
            yield from ((branch, value, ()) for branch in self._branches_taken(node, value))
        elif node.kind is Kind.FIELDS:
            yield from self._fields(node, value)
        elif node.kind is Kind.LIST:
            for index, item in enumerate(value if isinstance(value, SEQUENCES) else ()):
                yield node.inner[0], item, (index,)
        elif node.kind is Kind.MAP:
            for key, member in value.items() if isinstance(value, Mapping) else ():
                yield node.inner[0], key, (key,)
                yield node.inner[1], member, (key,)
        else:
            yield from ((inner, value, ()) for inner in node.inner)

    def _branches_taken(self, node: Type, value: Any) -> list[Type]:
        """A value that a branch without the Rule could have taken passes."""
        branches = branches_for(node, value)
        if len(branches) > 1:
            branches = [branch for branch in branches if not self._ahead.look(branch, value)]
        if len(branches) <= 1:
            return branches
        self.is_complete = False
        if self._parse is not None:
            return []
        makers = [branch for branch in branches if _makes(branch, value)]
        return (makers or branches)[:1] if makers or all(b in self._plans for b in branches) else []

    def _fields(self, node: Type, value: Any) -> Iterator[_Part]:
        is_by_name = self._parse is None and isinstance(value, dict)
        table = self._tables[node]
        for field in node.fields if is_by_name else table.named_in(value):
            way, member = find(value, [[field.name]] if is_by_name else field.ways)
            yield field.type, member, tuple(field.ways[0] if is_by_name else way)
        if node.inner and isinstance(value, dict):
            names = {field.name for field in node.fields}
            for key, member in table.extras_in(value).items():
                yield node.inner[0], ABSENT if key in names else member, (key,)

    def _judge(self, plan: Plan, value: Any, path: _Path) -> None:
        is_decoded = self._parse is None and isinstance(value, bytes)
        if _surely_fits(plan, value) or (is_decoded and plan.json.nodes[plan.root].media):
            return
        text = json.dumps(value, default=_as_json, ensure_ascii=False, skipkeys=True)
        tally = self._tallies.setdefault(plan, plan.json.new_tally())
        try:
            scan(plan, tally, plan.root, text.encode("utf-8", "surrogatepass"))
        except LimitExceeded as error:
            steps = [s if isinstance(s, int) else str(s).encode("utf-8", "replace") for s in path]
            pointer = self._pointer + pointer_to(steps)
            if pointer.startswith("?"):  # A query parameter has no parts.
                pointer = "?" + pointer.lstrip("/?").partition("/")[0]
            detail = error.refusal.detail.replace(place_of(None), place_of(pointer), 1)
            raise LimitExceeded(replace(error.refusal, pointer=pointer, detail=detail)) from None


def scan(plan: Plan, tally: "array[int]", root: int, text: bytes) -> None:
    """Raises LimitExceeded. What can't be read is left to pydantic."""
    document = Document(plan, Findings(), tally, root)
    document.is_fixed = lambda number: True  # It is too late to rewrite anything.
    try:
        deque(chain(document.feed(text), document.finish()), maxlen=0)
    except LimitExceeded as error:
        if not is_unreadable(error.refusal):
            raise


def _surely_fits(plan: Plan, value: Any) -> bool:
    """Most values pass by their length alone, which spares them the scan."""
    node = plan.json.nodes[plan.root]
    maxima = plan.json.maxima
    if node.watched or node.totals or node.counts or node.json_cap:
        return False
    if isinstance(value, str):
        size = len(value.encode("utf-8", "surrogatepass"))
        return size <= maxima[node.bytes_cap] and len(value) <= maxima[node.chars_cap]
    is_container = isinstance(value, list | dict) and node.shapes == ANYTHING
    return is_container and len(value) <= maxima[node.items_cap]


def _makes(node: Type, value: Any) -> bool:
    """Whether the value is an instance of this very model."""
    while node.kind is not Kind.CLASS and len(node.inner) == 1 and not node.inside:
        node = node.inner[0]
    return node.kind is Kind.CLASS and type(value) is node.core["cls"]


def _members(instance: Any) -> dict[str, Any]:
    """Those of a model or a dataclass, without the defaults where we can tell them."""
    names = getattr(instance, "model_fields_set", None)
    names = instance.__dataclass_fields__ if names is None else names
    return {name: getattr(instance, name, None) for name in names}


def _as_json(value: Any) -> Any:
    if isinstance(value, bytes):
        is_text = value.decode("utf-8", "ignore").encode() == value
        return value.decode() if is_text else "x" * len(value)
    if isinstance(value, SEQUENCES):
        return [*value]
    if isinstance(value, Decimal):
        return str(value)
    if hasattr(value, "model_fields_set") or hasattr(value, "__dataclass_fields__"):
        return _members(value)
    if hasattr(value, "get_secret_value"):
        return value.get_secret_value()
    return value.unicode_string() if hasattr(value, "unicode_string") else None  # That is a URL.
