"""What pydantic would spend on a value, worked out beforehand and without any of the app's code.

Validation can cost far more than a parse. pydantic makes an error of about a kilobyte for each
mistake, fills in every default, and validates all that is below a union once for each branch.
Below a validator of the app's we know nothing, and say nothing.
"""

from collections.abc import Callable, Iterable
from itertools import islice, repeat
from typing import Any, NamedTuple

from limits_middleware.fastapi.costs import BYTES_PER_LEVEL, ERROR_BYTES, JSON_TYPES, Costs
from limits_middleware.fastapi.types import Kind, Type
from limits_middleware.fastapi.values import ABSENT, SEQUENCES, branches_for, find
from limits_middleware.rules.amounts import UNLIMITED

# A step is the validation of one number, which takes at least 15 ns.
_MODEL_STEPS = 16
_FIELD_STEPS = 3
_ERROR_STEPS = 6
_WORTH_KEEPING = 200  # A union's outcome that took fewer steps is just worked out again.
_UNREPORTED = 4  # An error that is dropped never becomes a dict, and is this many times smaller.

_PASSED_THROUGH = (Kind.WRAPPER, Kind.NULLABLE, Kind.AFTER, Kind.CLASS)


class Mistakes(NamedTuple):
    size: int
    """The bytes that their errors would take."""
    errors: int
    first: tuple[str | int, ...]
    """Where the first one is."""
    shown: Any
    """The value, without what follows the first mistake in each list or map."""


class TooManySteps(Exception):
    pass


class LookAhead:
    """One look at one value. ``look`` returns its mistakes, and adds up the other costs.

    It stops counting a container's mistakes once their errors would take ``enough`` bytes.
    ``parse`` reads the text of a ``Json[...]``. Without it, the value has been validated.
    """

    def __init__(
        self,
        costs: Costs,
        enough: int,
        most_steps: int = UNLIMITED,
        parse: Callable[[str | bytes], Any] | None = None,
    ) -> None:
        self._costs = costs
        self._passing = costs.passing
        self._enough = enough
        self._most_steps = most_steps
        self._parse = parse
        self._steps = 0
        self._is_in_text = False
        self._outcomes: dict[tuple[Type, int], tuple[Mistakes | None, int, int]] = {}
        self.instance_bytes = 0
        self.dropped_bytes = 0
        """The most that errors take at one time, of those that are then dropped."""

    @property
    def has_dropped_uncounted(self) -> bool:
        return self.dropped_bytes * _UNREPORTED > self._enough

    def look(self, node: Type, value: Any) -> Mistakes | None:
        """Raises TooManySteps."""
        if type(value) in self._passing[node]:
            return None
        while node.kind in _PASSED_THROUGH:
            if node.kind is Kind.CLASS and type(value) not in JSON_TYPES:
                return None if isinstance(value, node.core["cls"]) else self._wrong(node, value)
            node = node.inner[0]
        look_at = _LOOKS.get(node.kind)
        return None if look_at is None else look_at(self, node, value)

    def _wrong(self, node: Type, value: Any) -> Mistakes:
        self._steps += _ERROR_STEPS
        return Mistakes(self._costs.error_bytes[node], 1, (), value)

    def at_leaf(self, node: Type, value: Any) -> Mistakes | None:
        is_right = "missing" in node.core or self._costs.takes(
            node, value, was_text=self._is_in_text
        )
        return None if is_right else self._wrong(node, value)

    def at_forgiving(self, node: Type, value: Any) -> None:
        self._drop(self.look(node.inner[0], value))

    def _drop(self, mistakes: Mistakes | None) -> None:
        if mistakes is not None:
            self.dropped_bytes = max(self.dropped_bytes, mistakes.size // _UNREPORTED + 1)

    def at_json(self, node: Type, value: Any) -> Mistakes | None:
        if self._parse is None:
            return self.look(node.inner[0], value)
        parsed = self._parse(value) if isinstance(value, str | bytes) else ABSENT
        if parsed is ABSENT:
            return self._wrong(node, value)
        was_in_text = self._is_in_text
        self._is_in_text = True
        mistakes = self.look(node.inner[0], parsed)
        self._is_in_text = was_in_text
        return mistakes and mistakes._replace(shown=value)

    def at_list(self, node: Type, value: Any) -> Mistakes | None:
        if node.core["type"] == "generator":  # Its items are validated as the handler takes them.
            return None
        if not isinstance(value, SEQUENCES):
            return self._wrong(node, value)
        self._steps += len(value) + _FIELD_STEPS
        if self._passing[node.inner[0]].issuperset(map(type, value)):
            return None
        found = self._members(zip(range(len(value)), repeat(node.inner[0]), value))
        if found is None:
            return None
        # The items before the wrong one stay, so that the app's error has its true index.
        return found._replace(shown=[*islice(value, int(found.first[0])), found.shown])

    def at_map(self, node: Type, value: Any) -> Mistakes | None:
        if not isinstance(value, dict):
            return self._wrong(node, value)
        self._steps += _FIELD_STEPS * (len(value) + 1)
        keys, values = node.inner
        of_values = self._members(zip(value, repeat(values), value.values()))
        of_keys = self._members(zip(value, repeat(keys), value))
        if of_values is None:
            return of_keys and of_keys._replace(shown={of_keys.shown: value[of_keys.shown]})
        total = of_values if of_keys is None else _added(of_values, of_keys, None)
        return total._replace(shown={of_values.first[0]: of_values.shown})

    def _members(self, members: Iterable[tuple[Any, Type, Any]]) -> Mistakes | None:
        """The mistakes of them all. What is shown is the first wrong member."""
        total = None
        for step, node, value in members:
            if type(value) not in self._passing[node] and (found := self.look(node, value)):
                total = _added(total, found, step)
                if total.size > self._enough:
                    break
        return total

    def at_fields(self, node: Type, value: Any) -> Mistakes | None:
        kind = (
            "object" if isinstance(value, dict) else "array" if isinstance(value, SEQUENCES) else ""
        )
        if kind not in node.sizes:
            return self._wrong(node, value)
        self._steps += _MODEL_STEPS + _FIELD_STEPS * len(node.fields)
        self.instance_bytes += self._costs.instance_bytes.get(node, 0)
        total = None
        shown = value
        table = self._costs.field_tables[node]
        missing = table.required
        for _, ways, inner, is_required, _ in table.named_in(value):
            way, member = find(value, ways)
            if member is ABSENT:
                continue
            missing -= is_required
            if type(member) not in self._passing[inner] and (found := self.look(inner, member)):
                total = _added(total, found, way[0])
                if len(way) == 1 and found.shown is not member:
                    shown = value.copy() if shown is value else shown
                    shown[way[0]] = found.shown
        if missing:
            self._steps += _ERROR_STEPS * missing
            total = _added(total, Mistakes(ERROR_BYTES * missing, missing, (), value), None)
        if node.inner:
            extras = table.extras_in(value)
            found = self._members(zip(extras, repeat(node.inner[0]), extras.values()))
            if found:
                total = _added(total, found, None)
                shown = {key: member for key, member in shown.items() if key not in extras}
                shown[found.first[0]] = found.shown
        return total and total._replace(shown=shown)

    def at_tagged(self, node: Type, value: Any) -> Mistakes | None:
        branches = branches_for(node, value)
        if not branches:
            return self._wrong(node, value)
        return self.look(branches[0], value) if len(branches) == 1 else None

    def at_union(self, node: Type, value: Any) -> Mistakes | None:
        """We look at a value once. pydantic does so again for each branch of each union above."""
        steps = self._steps
        instance_bytes = self.instance_bytes
        known = self._outcomes.get((node, id(value)))
        if known is not None:
            mistakes = known[0]
            self._steps += known[1]
            self.instance_bytes += known[2]
        else:
            mistakes = self._each_branch(node, value)
            if self._steps - steps > _WORTH_KEEPING:
                outcome = mistakes, self._steps - steps, self.instance_bytes - instance_bytes
                self._outcomes[node, id(value)] = outcome
        if self._steps > self._most_steps:
            raise TooManySteps
        return mistakes

    def _each_branch(self, node: Type, value: Any) -> Mistakes | None:
        before = self.instance_bytes
        kept = None
        failed: list[Mistakes] = []
        for branch in node.inner:
            found = self.look(branch, value)
            built = self.instance_bytes - before
            self.instance_bytes = before
            if found is not None:
                failed.append(found)
                continue
            kept = built if kept is None else min(kept, built)
            # pydantic goes on past a model that fits, in case a later one fits better.
            if not built or node.core.get("mode") == "left_to_right":
                break
        total = None
        if failed:
            errors = sum(found.errors for found in failed)
            size = sum(found.size for found in failed) + errors * BYTES_PER_LEVEL
            total = max(failed, key=lambda found: found.size)._replace(size=size, errors=errors)
        if kept is None:
            return total
        self.instance_bytes += kept
        self._drop(total)
        return None


_LOOKS: dict[Kind, Callable[[LookAhead, Type, Any], Mistakes | None]] = {
    Kind.LEAF: LookAhead.at_leaf,
    Kind.FORGIVING: LookAhead.at_forgiving,
    Kind.JSON: LookAhead.at_json,
    Kind.LIST: LookAhead.at_list,
    Kind.MAP: LookAhead.at_map,
    Kind.FIELDS: LookAhead.at_fields,
    Kind.TAGGED: LookAhead.at_tagged,
    Kind.UNION: LookAhead.at_union,
}


def _added(total: Mistakes | None, found: Mistakes, step: str | int | None) -> Mistakes:
    """``found`` is at ``step`` within the value that ``total`` is for."""
    size = found.size + found.errors * (
        BYTES_PER_LEVEL + 2 * len(step if type(step) is str else "")
    )
    if total is None:
        first = found.first if step is None else (step, *found.first)
        return Mistakes(size, found.errors, first, found.shown)
    return Mistakes(total.size + size, total.errors + found.errors, total.first, total.shown)
