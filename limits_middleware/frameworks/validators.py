"""Copies of a parameter's validator that stop early, and that check what the scanner couldn't.

Validation can take far more memory than a parse, since it makes an error for each wrong value. So
a large value is validated by a copy that stops at the first wrong member of a container. A small
one gets all its errors, as FastAPI would give them.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache, cached_property, partial
from typing import Any

from pydantic_core import SchemaValidator, ValidationError, core_schema

from limits_middleware.frameworks import late_checks
from limits_middleware.frameworks.core_schemas import (
    LISTS,
    MODELS,
    SAME_VALUE,
    TRANSFORMS,
    Core,
    all_in,
    fields_of,
    is_json_of_text,
    parts_of,
    ways_to,
    with_parts,
)
from limits_middleware.frameworks.late_checks import Run
from limits_middleware.policy.schemas.declared import Occurrence
from limits_middleware.refusal import LimitExceeded

_MOST_ERRORS = 5000  # Each takes about a kilobyte,
_LONGEST_KEY, _DEEPEST = 64, 16  # and has a copy of the keys above it.
_UNKNOWN_KEYS_KEPT = 10


class GuardedAdapter:
    """It takes the place of a parameter's TypeAdapter, and changes nothing outside a request.

    ``late`` has the Rules to check here, by the id of their schema. Those ``beside`` it are for the
    whole value. ``pointer`` is the parameter's place in a request.
    """

    def __init__(
        self,
        plain: Any,
        late: Mapping[int, Sequence[Occurrence]],
        beside: Sequence[Occurrence],
        pointer: str,
        model_bytes: int,
    ) -> None:
        self.plain, self._core, self._pointer = plain, plain.core_schema, pointer
        self._late = {**late, id(self._core): [*late.get(id(self._core), ()), *beside]}
        self._parts, self._model_bytes = [*all_in(self._core)], model_bytes
        self._kinds = {part["type"] for part in self._parts}
        self._has_checks = "json" in self._kinds or any(self._late.values())

    def __getattr__(self, name: str) -> Any:
        return getattr(self.plain, name)

    def validate_python(self, value: Any, **options: Any) -> Any:
        return self._validate("validate_python", value, options)

    def validate_strings(self, value: Any, **options: Any) -> Any:
        return self._validate("validate_strings", value, options)

    def _validate(self, method: str, value: Any, options: dict[str, Any]) -> Any:
        if (run := late_checks.current.get(None)) is None:
            return getattr(self.plain, method)(value, **options)
        try:
            return self._validate_in(run, lambda one: getattr(one, method)(value, **options), value)
        except late_checks.Refused as error:
            raise LimitExceeded(error.refusal) from None

    def _validate_in(self, run: Run, validate_with: Callable[[Any], Any], value: Any) -> Any:
        run.begin()
        is_small = self._is_small(value)
        if is_small and not self._has_checks:
            return validate_with(self._thorough)
        try:
            return validate_with(self._quick)
        except ValidationError as error:
            run.raise_if_refused(error, self._pointer, value)
            if is_small:  # The checks change the wording of a union's errors.
                run.begin()
                validate_with(self._thorough)
            raise

    def _is_small(self, value: Any) -> bool:
        """Whether its errors would be few even if all of it were wrong."""
        of_an_object, of_any, has_parsers = self._most_errors
        room, level = _MOST_ERRORS, [value]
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
        tries = self._tries(self._core, {})
        keys = max(
            (len(part["fields"]) for part in self._parts if part["type"] in MODELS), default=1
        )
        return tries * max(keys, 1), tries, not self._kinds.isdisjoint(("json", *TRANSFORMS))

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
    def _by_reference(self) -> dict[str, Core]:
        return {part["ref"]: part for part in self._parts if "ref" in part}

    @cached_property
    def _recursive_unions(self) -> set[int]:
        """Those in which several branches lead back to the union, so that their tries multiply."""

        def leads_to(union: Core, start: Core) -> bool:
            pending, seen = [start], set()
            for schema in pending:
                for part in all_in(schema):
                    if part is union:
                        return True
                    if (reference := part.get("schema_ref")) and reference not in seen:
                        seen.add(reference)
                        pending.append(self._by_reference[reference])
            return False

        unions = (part for part in self._parts if part["type"] == "union")
        return {id(u) for u in unions if sum(leads_to(u, choice) for choice in parts_of(u)) > 1}

    @cached_property
    def _thorough(self) -> Any:
        return self._build(self._counting(self._core)) if self._recursive_unions else self.plain

    @cached_property
    def _quick(self) -> SchemaValidator:
        return self._build(self._stopping(self._core, (), {}))

    def _build(self, core: Core) -> SchemaValidator:
        with _not_reusing([part["cls"] for part in self._parts if part["type"] in _CLASSES]):
            return SchemaValidator(core)

    def _counting(self, core: Core) -> Core:
        return self._counted(core, with_parts(core, self._counting))

    def _counted(self, original: Core, core: Core) -> Core:
        if id(original) not in self._recursive_unions:
            return core
        return _around(
            core_schema.no_info_after_validator_function,
            late_checks.union_passed,
            _before(late_checks.union_tried, core),
        )

    def _stopping(self, core: Core, above: Sequence[Occurrence], config: Mapping[str, Any]) -> Core:
        """A Rule is checked just before the value meets its type, so after any validator."""
        kind, config = core.get("type"), core.get("config", config)
        rules = [*above, *self._late.get(id(core), ())]
        if kind in (*SAME_VALUE, *TRANSFORMS, "json"):
            inner = core.get("schema") or {"type": "any"}
            rest = {key: part for key, part in core.items() if key != "schema"}
            copy = with_parts(rest, partial(self._stopping, above=(), config=config))
            copy["schema"] = self._stopping(inner, rules, config)
            if kind != "json":
                return copy
            rules = [] if is_json_of_text(core) else rules
            copy = _before(partial(late_checks.check_embedded_json, self._model_bytes), copy)
        else:
            copy = _failing_fast(
                with_parts(core, partial(self._stopping, above=(), config=config)), config
            )
        for occurrence in rules:
            is_typed = kind not in ("any", "function-plain")
            copy = _before(partial(late_checks.check_rule, occurrence, is_typed), copy)
        return self._counted(core, copy)


_CLASSES = ("model", "dataclass")


def _has_long_key(given: dict[Any, Any]) -> bool:
    return any(isinstance(key, str) and len(key) > _LONGEST_KEY for key in given)


def _failing_fast(core: Core, config: Mapping[str, Any]) -> Core:
    kind = core.get("type")
    if kind == "dict" and not _dicts_fail_fast():
        lengths = {key: core.pop(key, None) for key in ("min_length", "max_length")}
        whole = SchemaValidator(core_schema.dict_schema(**lengths))
        return _around(
            core_schema.no_info_wrap_validator_function, partial(_one_by_one, whole), core
        )
    if kind == "dict" or (kind in LISTS and kind != "generator"):
        return {**core, "fail_fast": True}
    if (
        kind in MODELS
        and (core.get("extra_behavior") or config.get("extra_fields_behavior")) == "forbid"
    ):
        known = {way[0] for name, f in fields_of(core) for way in ways_to(name, f, config)}
        return _before(partial(_with_few_unknown_keys, known), core)
    return core


@cache
def _dicts_fail_fast() -> bool:
    """They do from pydantic 2.12."""
    return "fail_fast" in core_schema.DictSchema.__annotations__


def _one_by_one(whole: SchemaValidator, value: Any, validate: Callable[[Any], Any]) -> Any:
    if not isinstance(value, dict):
        return whole.validate_python(validate(value))
    parts = (validate({key: item}) for key, item in value.items())
    return whole.validate_python({key: item for part in parts for key, item in part.items()})


def _with_few_unknown_keys(known: set[Any], value: Any) -> Any:
    """Each would be an error, and a few are enough to fail."""
    if not isinstance(value, dict) or len(value) <= len(known) + _UNKNOWN_KEYS_KEPT:
        return value
    unknown = [key for key in value if key not in known][:_UNKNOWN_KEYS_KEPT]
    return {key: value[key] for key in (*(key for key in value if key in known), *unknown)}


def _before(function: Callable[[Any], Any], core: Core) -> Core:
    return _around(core_schema.no_info_before_validator_function, function, core)


def _around(make: Any, function: Callable[..., Any], core: Core) -> Core:
    """What refers to the schema must get the wrapper."""
    inner = {key: part for key, part in core.items() if key != "ref"}
    return dict(make(function, inner, ref=core.get("ref")))


@contextmanager
def _not_reusing(classes: Sequence[Any]) -> Iterator[None]:
    """pydantic would take a complete model's own validator in place of our copy of its schema."""
    complete = {cls for cls in classes if vars(cls).get("__pydantic_complete__")}
    try:
        for cls in complete:
            cls.__pydantic_complete__ = False
        yield
    finally:
        for cls in complete:
            cls.__pydantic_complete__ = True
