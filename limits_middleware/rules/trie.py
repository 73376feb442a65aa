"""Which of a route's rules a path reaches, given wildcards, ``except_keys`` and ``same_as``."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from limits_middleware.rules.errors import PolicyError
from limits_middleware.rules.paths import Wildcard, parse_path
from limits_middleware.rules.rule import BoundRule

# The root and its members never share a node with others, since JSON in strings is only for those.
_UNSHARED_LEVELS = 2


@dataclass(eq=False)
class _Prefix:
    """The start that some rules' paths have in common."""

    length: int
    rules: list[BoundRule] = field(default_factory=list)
    """Those whose paths end here."""
    below: dict[str | Wildcard, "_Prefix"] = field(default_factory=dict)
    describes_shape: bool = False  # Each of these two is true if it is of any rule here or below.
    has_default: bool = False


class Reached:
    """The rules that apply at one place in a document, and the prefixes that go on below it."""

    def __init__(self, rules: list[BoundRule], prefixes: list[_Prefix], depth: int) -> None:
        self.rules = [rule for rule in rules if not _only_names_another(rule)]
        self.prefixes = [prefix for prefix in prefixes if prefix.below]
        self.depth = depth
        # Through a same_as, only a null gets a default: that object may just amend the first.
        self._with_defaults = [p for p in self.prefixes if p.length == depth and p.has_default]
        self.key = (
            frozenset(map(id, self.rules)),
            frozenset(self.prefixes),
            frozenset(self._with_defaults),
            min(depth, _UNSHARED_LEVELS),
        )
        """It is equal for two places that can share a node."""

    def rules_of_members(self) -> list[BoundRule]:
        """For the defaults: the rules of this object's members, if any of them has one."""
        members = (member for prefix in self._with_defaults for member in prefix.below.values())
        return [rule for member in members for rule in member.rules]

    def described_steps(self) -> Iterator[str | Wildcard]:
        for prefix in self.prefixes:
            yield from (step for step, below in prefix.below.items() if below.describes_shape)


class Trie:
    def __init__(self, rules: Sequence[BoundRule]) -> None:
        self._root = _Prefix(0)
        for rule in rules:
            prefix = self._root
            prefix.has_default |= "default" in rule.options
            for step in rule.path:
                if step not in prefix.below:
                    prefix.below[step] = _Prefix(prefix.length + 1)
                prefix = prefix.below[step]
                prefix.describes_shape |= not rule.given.any_shape
                prefix.has_default |= "default" in rule.options
            prefix.rules.append(rule)
        self._named = {id(rule): self._named_by(rule) for rule in rules if rule.given.same_as}

    def _named_by(self, rule: BoundRule) -> _Prefix:
        prefix = self._root
        for step in parse_path(rule.given.same_as):
            prefix = prefix.below.get(step) or _Prefix(0)
        if not prefix.below and all(other is rule for other in prefix.rules):
            raise PolicyError(f"{rule.text!r}: same_as: no rule is at or below that path.")
        return prefix

    def start(self) -> Reached:
        return self._reach([self._root], 0, None)

    def steps_from(self, reached: Reached) -> dict[str | Wildcard, Reached]:
        below: dict[str | Wildcard, list[_Prefix]] = {}
        for prefix in reached.prefixes:
            for step, longer in prefix.below.items():
                below.setdefault(step, []).append(longer)
        for_any_key = below.get(Wildcard.KEY, [])
        for rule in (rule for prefix in for_any_key for rule in prefix.rules):
            for key in rule.given.except_keys or ():
                below.setdefault(key, [])
        return {
            step: self._reach(
                prefixes + for_any_key if isinstance(step, str) else prefixes,
                reached.depth + 1,
                step,
            )
            for step, prefixes in below.items()
        }

    def _reach(self, starts: list[_Prefix], depth: int, step: str | Wildcard | None) -> Reached:
        prefixes = starts.copy()
        rules = []
        for prefix in prefixes:  # The list grows by each prefix that a same_as names.
            for rule in prefix.rules:
                if prefix in starts and step in (rule.given.except_keys or ()):
                    continue
                rules.append(rule)
                named = self._named.get(id(rule))
                if named is not None and named not in prefixes:
                    prefixes.append(named)
        return Reached(rules, prefixes, depth)


def _only_names_another(rule: BoundRule) -> bool:
    says_more = rule.options or rule.given.any_string or rule.token_role
    return rule.given.same_as is not None and not says_more
