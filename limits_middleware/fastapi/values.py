"""Finding the parts of a value as pydantic would."""

from collections import deque
from typing import Any

from limits_middleware.fastapi.types import Field, Kind, Type, Way, ways_in

ABSENT: Any = object()
SEQUENCES = (list, tuple, set, frozenset, deque)


def find(value: Any, ways: list[Way]) -> tuple[Way, Any]:
    """The first way that leads to a member, and that member."""
    for way in ways:
        member = value
        for step in way:
            if isinstance(member, dict):
                member = member.get(step, ABSENT)
            elif isinstance(member, list | tuple) and isinstance(step, int):
                member = member[step] if -len(member) <= step < len(member) else ABSENT
            else:
                member = ABSENT
        if member is not ABSENT:
            return way, member
    return ways[0], ABSENT


class FieldTable:
    """A model's fields by their keys, so that work follows a value's size and not the model's."""

    def __init__(self, fields: list[Field]) -> None:
        self._fields = fields
        self.required = sum(field.is_required for field in fields)
        self._places: dict[str | int, list[int]] = {}
        for place, field in enumerate(fields):
            for way in field.ways:
                self._places.setdefault(way[0], []).append(place)

    def named_in(self, value: Any) -> list[Field]:
        """The fields that the value may have, in the model's order."""
        if not isinstance(value, dict) or 2 * len(value) >= len(self._fields):
            return self._fields
        places = {place for key in value for place in self._places.get(key, ())}
        return [self._fields[place] for place in sorted(places)]

    def extras_in(self, value: dict[Any, Any]) -> dict[Any, Any]:
        return {key: member for key, member in value.items() if key not in self._places}


def branches_for(node: Type, value: Any) -> list[Type]:
    """The branches of a union that pydantic may try. A tag that we can read leaves only one."""
    where = node.core.get("discriminator")
    if node.kind is Kind.UNION or callable(where) or not isinstance(value, dict):
        return node.inner
    tag = find(value, ways_in(where))[1]
    tags = [*node.core["choices"]]
    if tag in tags:
        return [node.inner[tags.index(tag)]]
    return [] if all(isinstance(known, str | int | None) for known in tags) else node.inner
