"""What is known of the values at one path, and of those below it.

A key may be a field's name, or data, as in a map of users. So a key is *settled*, and may be
written down, only if it looks like a name and has recurred; among many keys, it must be common too.
The sizes under every other key are joined in ``other``, which is the path's ``*``.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, Self

from limits_middleware.learn.measure import Measure

RECURRENCE = 3  # requests
MOST_KEYS = 128
_MANY_KEYS = 32
_COMMON = 0.2  # of the requests that had the object
# No white space, no @ except in front, and at most three digits.
_NAME = re.compile(r"(?!(?:\D*\d){4})[@$]?[^\W\d][\w./:\[\]-]{0,47}")


def looks_like_a_name(key: str) -> bool:
    return len(key) < 50 and _NAME.fullmatch(key) is not None


@dataclass(slots=True, eq=False)
class Field:
    samples: int = 0
    sizes: dict[str, Measure] = field(default_factory=dict)
    """By kind of value: a "string" in bytes, an "array" or an "object" in items."""
    keys: dict[str, "Field"] = field(default_factory=dict)
    item: "Field | None" = None
    other: "Field | None" = None
    is_crowded: bool = False
    """It has had many keys, as a map does."""

    def measure(self, kind: str) -> Measure:
        return self.sizes.get(kind) or self.sizes.setdefault(kind, Measure())

    def walk(self) -> Iterator["Field"]:
        yield self
        for inner in filter(None, (*self.keys.values(), self.item, self.other)):
            yield from inner.walk()

    def absorb(self, other: "Field") -> Self:
        self.samples += other.samples
        self.is_crowded |= other.is_crowded
        for kind, measure in other.sizes.items():
            self.measure(kind).absorb(measure)
        for key, inner in other.keys.items():
            self.keys.setdefault(key, Field()).absorb(inner)
        if other.item is not None:
            self.item = (self.item or Field()).absorb(other.item)
        if other.other is not None:
            self.other = (self.other or Field()).absorb(other.other)
        return self

    def drop_unsettled(self) -> None:
        """Move the sizes of its unsettled keys into ``other``, and forget their names."""
        self.is_crowded |= len(self.keys) > _MANY_KEYS
        needed = max(RECURRENCE, _COMMON * self.samples if self.is_crowded else 0)
        for key in [key for key, inner in self.keys.items() if inner.samples < needed]:
            self.other = (self.other or Field()).absorb(self.keys.pop(key))

    def settle(self) -> Self:
        """The same, at every depth."""
        self.drop_unsettled()
        for inner in filter(None, (*self.keys.values(), self.item, self.other)):
            inner.settle()
        return self

    def to_json(self) -> dict[str, Any]:
        saved = {
            "sizes": {kind: measure.to_json() for kind, measure in self.sizes.items()},
            "keys": {key: inner.to_json() for key, inner in self.keys.items()},
            "item": self.item and self.item.to_json(),
            "other": self.other and self.other.to_json(),
            "crowded": self.is_crowded,
        }
        return {"samples": self.samples} | {name: part for name, part in saved.items() if part}

    @classmethod
    def from_json(cls, saved: dict[str, Any]) -> Self:
        return cls(
            int(saved["samples"]),
            {kind: Measure.from_json(part) for kind, part in saved.get("sizes", {}).items()},
            {key: cls.from_json(part) for key, part in saved.get("keys", {}).items()},
            cls.from_json(saved["item"]) if "item" in saved else None,
            cls.from_json(saved["other"]) if "other" in saved else None,
            bool(saved.get("crowded")),
        )


@dataclass(slots=True, eq=False)
class RouteSizes:
    """``whole.sizes`` has what is measured over a whole request: the "body", the body again under
    the name of its format, its "values", "depth", longest "key" and "number", and its largest
    "string" and "container". ``groups`` has a tree for each of "fields", "form", "query", "tools"
    and "methods".
    """

    whole: Field = field(default_factory=Field)
    groups: dict[str, Field] = field(default_factory=dict)
    caps: dict[str, int] = field(default_factory=dict)
    """Those in force, by setting or by group, option and path, so that learning loosens none."""

    def absorb(self, other: "RouteSizes") -> Self:
        self.whole.absorb(other.whole)
        self.caps |= other.caps
        for name, tree in other.groups.items():
            self.groups.setdefault(name, Field()).absorb(tree)
        return self

    def count_paths(self) -> int:
        return 1 + sum(1 for tree in self.groups.values() for _ in tree.walk())

    def to_json(self) -> dict[str, Any]:
        """This never has an unsettled key."""
        settled = {name: Field().absorb(tree).settle() for name, tree in self.groups.items()}
        groups = {name: tree.to_json() for name, tree in settled.items()}
        return {"whole": self.whole.to_json(), "groups": groups, "caps": self.caps}

    @classmethod
    def from_json(cls, saved: dict[str, Any]) -> Self:
        groups = {name: Field.from_json(tree) for name, tree in saved["groups"].items()}
        caps = {place: int(amount) for place, amount in saved["caps"].items()}
        return cls(Field.from_json(saved["whole"]), groups, caps)
