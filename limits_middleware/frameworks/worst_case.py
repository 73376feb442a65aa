"""How many errors, and how many tries, a core schema could make of a value."""

from functools import cached_property
from typing import Any

from limits_middleware.frameworks.core_schemas import (
    MODELS,
    TRANSFORMS,
    Core,
    all_in,
    parts_of,
    reached_from,
)

MOST_ERRORS = 5000  # Each takes about a kilobyte,
_LONGEST_KEY, _DEEPEST = 64, 16  # and has a copy of the keys above it.
_CHARS_PER_ERROR = 128  # An error that lists a field's choices counts as one more for so many.


class WorstCase:
    def __init__(self, core: Core) -> None:
        self._core, self._parts = core, [*all_in(core)]
        self._by_reference = {part["ref"]: part for part in self._parts if "ref" in part}

    def has_few_errors(self, value: Any) -> bool:
        """Whether its errors would be few even if all of it were wrong."""
        of_an_object, of_any, has_parsers = self._most_errors
        room, level = MOST_ERRORS, [value]
        for _ in range(_DEEPEST):
            below: list[Any] = []
            for given in level:
                if isinstance(given, dict | list):
                    room -= of_an_object + len(given) * of_any
                    if room < 0 or (isinstance(given, dict) and _has_long_key(given)):
                        return False
                    below += given.values() if isinstance(given, dict) else given
                elif has_parsers and isinstance(given, str | bytes):
                    room -= len(given) // 8 * of_an_object
            if not (level := below):
                return room >= 0
        return False

    @cached_property
    def _most_errors(self) -> tuple[int, int, bool]:
        """For an object that lacks every key; for any other value; whether text may be parsed."""
        tries, parts = self._tries(self._core, {}), self._parts
        keys = max((len(part["fields"]) for part in parts if part["type"] in MODELS), default=1)
        has_parsers = any(part["type"] in ("json", *TRANSFORMS) for part in parts)
        weight = 1 + max(map(_quoted_chars, parts)) // _CHARS_PER_ERROR
        return tries * max(keys, 1), tries * weight, has_parsers

    def _tries(self, core: Core, known: dict[str, int]) -> int:
        """How many branches of unions may try one value, leaving out recursion."""
        if (reference := core.get("schema_ref")) is not None:
            if reference not in known:
                known[reference] = 1
                known[reference] = self._tries(self._by_reference[reference], known)
            return known[reference]
        parts = [core["schema"]] if core["type"] == "definitions" else parts_of(core)
        tries = [self._tries(part, known) for part in parts]
        return sum(tries) if core["type"] == "union" else max(tries, default=1)

    @cached_property
    def forks(self) -> set[int]:
        """The ids of the unions and models in which several parts lead back to the whole.

        Their work doubles with each level, and no container stops it at the first mistake.
        """
        forks = set()
        for name in {part["schema_ref"] for part in self._parts if "schema_ref" in part}:
            if self._leads_to(name, definition := self._by_reference[name]):
                for whole in (w for w in all_in(definition) if w["type"] in ("union", *MODELS)):
                    if sum(self._leads_to(name, part) for part in parts_of(whole)) > 1:
                        forks.add(id(whole))
        return forks

    def _leads_to(self, name: str, start: Core) -> bool:
        reached = reached_from([start], self._by_reference)
        return any(part.get("schema_ref") == name for part in reached)


def _quoted_chars(core: Core) -> int:
    """How much of the schema an error repeats."""
    choices = core.get("expected") or [member.value for member in core.get("members", ())]
    tags = [*core["choices"]] if core["type"] == "tagged-union" else []
    return len(repr([*choices, *tags, core.get("pattern")]))


def _has_long_key(given: dict[Any, Any]) -> bool:
    return any(isinstance(key, str) and len(key) > _LONGEST_KEY for key in given)
