"""What a schema says about the size of a value, whichever language it was written in."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import TypeAlias, TypeVar

from limits_middleware.rules.amounts import UNLIMITED
from limits_middleware.rules.paths import Wildcard
from limits_middleware.rules.rule import Rule

T = TypeVar("T")
Step: TypeAlias = str | Wildcard

ANY_SIZES: Mapping[str, int] = dict.fromkeys(("string", "array", "object", "scalar"), UNLIMITED)
"""The kinds of value. A scalar is a number or a boolean. Null has no size, so it isn't listed."""

# For an enum or a UUID. Apps take other spellings too, such as "urn:uuid:...", and they explain
# a typing mistake better than a 413 would.
ROOM_FOR_A_WORD = 64


@dataclass(eq=False, repr=False)
class Shape:
    """One node of a schema. Shapes may refer to each other in circles."""

    sizes: Mapping[str, int] = field(default_factory=lambda: ANY_SIZES)
    """Each kind of value that is allowed, with its largest size."""
    inside: dict[Step, "Shape"] = field(default_factory=dict)
    """The members by name, any other member, and the items."""
    keys: "Shape | None" = None
    all_of: list["Shape"] = field(default_factory=list)
    any_of: list["Shape"] = field(default_factory=list)
    rules: list[Rule] = field(default_factory=list)
    is_file: bool = False

    def parts(self) -> list["Shape"]:
        return [*self.all_of, *self.any_of, *self.inside.values(), *filter(None, [self.keys])]

    def has_a_limit(self) -> bool:
        return bool(self.rules) or min(self.sizes.values(), default=UNLIMITED) < UNLIMITED


UNREAD = Shape()
"""A value that the app drops or ignores. It may be anything, and no rule can harm it."""
CHANGED = Shape()
"""A value that the app's own code changes before it meets its type."""


def reachable(starts: Iterable[T], neighbours: Callable[[T], Iterable[T]]) -> list[T]:
    """The starts and all that they lead to, each once."""
    found = list(dict.fromkeys(starts))
    seen = set(found)
    for node in found:  # The list grows as we go.
        for neighbour in neighbours(node):
            if neighbour not in seen:
                seen.add(neighbour)
                found.append(neighbour)
    return found


def leading_to(
    is_goal: Callable[[T], object], root: T, neighbours: Callable[[T], Iterable[T]]
) -> set[T]:
    """The nodes below ``root`` that are goals, or from which one can be reached."""
    nodes = reachable([root], neighbours)
    parents: dict[T, list[T]] = {node: [] for node in nodes}
    for node in nodes:
        for neighbour in neighbours(node):
            parents[neighbour].append(node)
    return set(reachable(filter(is_goal, nodes), parents.__getitem__))
