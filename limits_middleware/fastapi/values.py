"""Finding the parts of a value as pydantic would."""

from collections import deque
from typing import Any

from limits_middleware.fastapi.types import Kind, Type, Way, ways_in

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


def extras_of(node: Type, value: dict[Any, Any]) -> dict[Any, Any]:
    known = {way[0] for field in node.fields for way in field.ways}
    return {key: member for key, member in value.items() if key not in known}


def branches_for(node: Type, value: Any) -> list[Type]:
    """The branches of a union that pydantic may try. A tag that we can read leaves only one."""
    where = node.core.get("discriminator")
    if node.kind is Kind.UNION or callable(where) or not isinstance(value, dict):
        return node.inner
    tag = find(value, ways_in(where))[1]
    tags = [*node.core["choices"]]
    if isinstance(tag, str) and tag in tags:
        return [node.inner[tags.index(tag)]]
    return [] if all(isinstance(known, str) for known in tags) else node.inner
