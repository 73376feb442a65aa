"""What may be at each path of a request.

A scanner knows only a value's path, and not which branch of a union the app will take. So all the
shapes that can be at one path are joined into one Place, which allows what any of them allows. This
is the subset construction that makes an automaton deterministic.
"""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from itertools import chain
from math import prod
from typing import Any, TypeAlias

from limits_middleware.policy.schemas.shapes import (
    ANY_SIZES,
    CHANGED,
    UNREAD,
    Shape,
    Step,
    leading_to,
    reachable,
)
from limits_middleware.rules.amounts import is_name, parse_amount
from limits_middleware.rules.errors import PolicyError
from limits_middleware.rules.options import OF_NUMBERS, RULE_OPTIONS
from limits_middleware.rules.paths import Path, Wildcard
from limits_middleware.rules.rule import options_of
from limits_middleware.rules.table import STRING_OPTIONS

_Branch: TypeAlias = tuple[Shape, ...]
"""One thing that a value may be. All of these shapes then hold for it."""

# Schemas that refer to each other unfold exponentially, so each of these bounds the work.
_MOST_UNSHARED = 400  # Past this many places, a schema that is used twice is written out once.
_MOST_PLACES = 20_000
_MOST_BRANCHES = 256


@dataclass(eq=False, repr=False)
class Place:
    path: Path = ()
    sizes: Mapping[str, int] = field(default_factory=lambda: ANY_SIZES)
    options: dict[str, Any] = field(default_factory=dict)
    """Those of the rules that were written for it."""
    below: dict[Step, "Place"] = field(default_factory=dict)
    same_as: "Place | None" = None
    """An earlier place, which has its options and all that is below it."""
    has_rule_on_keys: bool = False

    @property
    def is_anything(self) -> bool:
        return self.sizes == ANY_SIZES and not (self.options or self.below or self.same_as)

    @property
    def members(self) -> dict[str, "Place"]:
        return {step: place for step, place in self.below.items() if isinstance(step, str)}

    def parts(self) -> list["Place"]:
        return [self.same_as] if self.same_as else [*self.below.values()]

    def known_parts(self) -> list["Place"]:
        """What is below it, without the keys that an object with named members merely allows."""
        has_members = bool(self.members)
        return [p for step, p in self.below.items() if not (step is Wildcard.KEY and has_members)]

    def all(self) -> list["Place"]:
        return reachable([self], Place.parts)


class Unfolding:
    """The places of a shape, from ``root`` down.

    Where branches disagree about a rule, the largest amount counts. Where one has no rule, the
    others' rule still applies, unless ``is_validated``: the rules are then also checked during
    validation, so the scanner may leave them out. Places without any limit are then left out too.
    """

    def __init__(self, shape: Shape, *, is_validated: bool = False) -> None:
        self._is_validated = is_validated
        self._limited = leading_to(Shape.has_a_limit, shape, Shape.parts)
        self._branches: dict[Shape, list[_Branch]] = {}
        self.paths: dict[Shape, set[Path]] = {}
        """Where each shape that has rules was met."""
        self._inexact: set[Shape] = set()
        if not self._unfold(shape, _MOST_UNSHARED, shares=False):
            self._unfold(shape, _MOST_PLACES, shares=True)

    def judges(self, shape: Shape) -> bool:
        """Whether the scanner refuses exactly what this shape's rules do."""
        return shape in self.paths and shape not in self._inexact

    def _unfold(self, shape: Shape, most: int, *, shares: bool) -> bool:
        """Breadth first, up to ``most`` places. Returns whether that was all."""
        self.root = Place()
        self.paths.clear()
        pending = [(self.root, self._branches_of(shape), dict[object, Place]())]
        for place, branches, earlier in pending:  # The list grows as we go.
            branches_alike = frozenset(map(frozenset, branches))
            place.sizes = _either([_sizes_of(branch) for branch in branches])
            if branches_alike in earlier:
                place.same_as = earlier[branches_alike]
                continue
            self._add_rules(place, branches)
            steps = self._steps(place, branches)
            if steps and len(pending) > most:
                if not shares:
                    return False
                self._give_up(branches)
                continue
            known = earlier if shares else earlier.copy()
            if steps:
                known[branches_alike] = place
            for step in steps:
                place.below[step] = Place((*place.path, step))
                pending.append((place.below[step], self._step_into(branches, step, steps), known))
        return True

    def _give_up(self, branches: list[_Branch]) -> None:
        ruled = [shape for shape in reachable(chain(*branches), Shape.parts) if shape.rules]
        if ruled and not self._is_validated:
            raise PolicyError("the schemas overlap in too many ways for their rules to be placed.")
        self._inexact.update(ruled)

    def _branches_of(self, shape: Shape) -> list[_Branch]:
        if shape not in self._branches:
            self._branches[shape] = [()]  # This is what it finds if it refers straight to itself.
            says_something = shape.sizes != ANY_SIZES or shape.inside or shape.rules or shape.keys
            own: list[_Branch] = [(shape,) if says_something or shape in (UNREAD, CHANGED) else ()]
            choices = [branch for choice in shape.any_of for branch in self._branches_of(choice)]
            parts = [self._branches_of(part) for part in shape.all_of]
            self._branches[shape] = _product([own, choices or [()], *parts])
        return self._branches[shape]

    def _steps(self, place: Place, branches: list[_Branch]) -> list[Step]:
        steps = (
            step
            for shape in chain(*branches)
            for step, inner in shape.inside.items()
            if _container_of(step) in place.sizes
            and (inner in self._limited or not self._is_validated)
        )
        return list(dict.fromkeys(steps))

    def _step_into(self, branches: list[_Branch], step: Step, steps: list[Step]) -> list[_Branch]:
        found: list[_Branch] = []
        for branch in branches:
            if _container_of(step) not in _sizes_of(branch):
                continue
            other = Wildcard.KEY if isinstance(step, str) else step
            inner = (shape.inside.get(step) or shape.inside.get(other) for shape in branch)
            parts = [self._branches_of(shape) for shape in inner if shape]
            markers = tuple(shape for shape in branch if shape in (UNREAD, CHANGED))
            is_ignored = any(isinstance(key, str) for shape in branch for key in shape.inside)
            found += _product(parts) if parts else [markers or ((UNREAD,) if is_ignored else ())]
            if step is Wildcard.KEY and is_ignored:  # A rule for * would meet the named keys too.
                found.append(())
        return list(dict.fromkeys(found))

    def _add_rules(self, place: Place, branches: list[_Branch]) -> None:
        shapes = list(dict.fromkeys(chain(*branches)))
        keys = chain(*(chain(*self._branches_of(shape.keys)) for shape in shapes if shape.keys))
        place.has_rule_on_keys = any(shape.rules for shape in keys)
        ruled = [shape for shape in shapes if shape.rules]
        if not ruled:
            return
        of_each = [
            _combined([options_of(rule) for shape in branch for rule in shape.rules], min)
            for branch in branches
        ]
        place.options = _combined(of_each, max)
        # Only the scanner can join totals, or read an upload.
        needs_scanner = "pool" in place.options or any(shape.is_file for shape in shapes)
        if self._is_validated and not needs_scanner:
            for branch, own in zip(branches, of_each, strict=True):
                for option in place.options.keys() - own.keys() - {"cost"}:
                    if _would_meet(option, branch):
                        del place.options[option]
        is_untyped = any(_sizes_of(b) == ANY_SIZES and UNREAD not in b for b in branches)
        for shape in ruled:
            self.paths.setdefault(shape, set()).add(place.path)
            is_kept = all(options_of(rule).items() <= place.options.items() for rule in shape.rules)
            if is_untyped or not is_kept:
                self._inexact.add(shape)


def _container_of(step: Step) -> str:
    return "array" if step is Wildcard.ITEM else "object"


def _product(parts: list[list[_Branch]]) -> list[_Branch]:
    """Each way to take one branch from every part. If those are too many, any one branch alone."""
    if prod(map(len, parts)) > max(_MOST_BRANCHES, *map(len, parts)):
        return list(dict.fromkeys(chain(*parts)))
    found: list[_Branch] = [()]
    for part in parts:
        found = [tuple(dict.fromkeys(left + right)) for left in found for right in part]
    return list(dict.fromkeys(found))


def _sizes_of(branch: _Branch) -> Mapping[str, int]:
    sizes = ANY_SIZES
    for shape in branch:
        sizes = {
            kind: min(size, sizes[kind]) for kind, size in shape.sizes.items() if kind in sizes
        }
    return sizes


def _either(choices: list[Mapping[str, int]]) -> Mapping[str, int]:
    kinds = dict.fromkeys(chain(*choices))
    return {kind: max(sizes.get(kind, 0) for sizes in choices) for kind in kinds}


def _would_meet(option: str, branch: _Branch) -> bool:
    """Whether the option could refuse or change a value that this branch takes."""
    kinds = _sizes_of(branch).keys()
    if option == "default":  # It would be put into an object of any branch.
        return CHANGED not in branch
    if UNREAD in branch or CHANGED in branch:
        return False
    if option in (*OF_NUMBERS, "clamp_negative"):
        return bool(kinds & {"string", "scalar"})
    if option == "max_items":
        return bool(kinds & {"array", "object"})
    return "string" in kinds if option in (*STRING_OPTIONS, "only_images") else bool(kinds)


def _combined(choices: Iterable[Mapping[str, Any]], choose: Callable[..., Any]) -> dict[str, Any]:
    """Each option that any has. ``choose`` is max for the loosest amount, or min."""
    options: dict[str, Any] = {}
    for option, value in chain(*(choice.items() for choice in choices)):
        other = options.setdefault(option, value)
        if other == value:
            continue
        unit = RULE_OPTIONS[option].unit
        if not unit or is_name(value) or is_name(other):
            raise PolicyError(
                f"one field has {option} = {other!r} and {value!r}. Give it one value."
            )
        sign = -1 if option == "clamp_min" else 1
        by_size = {sign * parse_amount(given, unit, signed=True): given for given in (value, other)}
        options[option] = by_size[choose(by_size)]
    return options
