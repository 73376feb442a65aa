"""Copies of a parameter's validator that stop early, and that check what the scanner couldn't.

Validation can take far more memory than a parse, since it makes an error for each wrong value. So
a large value is validated by a copy that stops at the first wrong member of a container. A small
one gets all its errors, as FastAPI would give them.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache, cached_property, partial
from typing import Any

from pydantic_core import PydanticCustomError, SchemaValidator, ValidationError, core_schema

from limits_middleware.frameworks import late_checks
from limits_middleware.frameworks.core_schemas import (
    LISTS,
    MODELS,
    SAME_VALUE,
    TRANSFORMS,
    Core,
    all_in,
    defaults_in,
    fields_of,
    is_json_of_text,
    ways_to,
    with_parts,
)
from limits_middleware.frameworks.late_checks import Run
from limits_middleware.frameworks.worst_case import MOST_ERRORS, WorstCase
from limits_middleware.policy.schemas.declared import Occurrence
from limits_middleware.refusal import LimitExceeded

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
        self._worst = WorstCase(self._core)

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
            return self._validate_in(run, method, value, options)
        except late_checks.Refused as error:
            raise LimitExceeded(error.refusal) from None

    def _validate_in(self, run: Run, method: str, value: Any, options: dict[str, Any]) -> Any:
        """Our copies reword a union's errors, so a small wrong value ends at the plain one."""
        is_small = self._worst.has_few_errors(value)
        *earlier, last = self._for_small_values if is_small else [self._quick]
        for validator in earlier:
            run.begin()
            try:  # The app's own validators may change what they are given.
                return getattr(validator, method)(_copied(value), **options)
            except ValidationError as error:
                run.raise_if_refused(error, self._pointer, value)
        run.begin()
        try:
            return getattr(last, method)(value, **options)
        except ValidationError as error:
            if not is_small and error.error_count() > MOST_ERRORS:
                raise _too_many_errors(error.title) from None
            run.raise_if_refused(error, self._pointer, value)
            raise

    @cached_property
    def _for_small_values(self) -> list[Any]:
        """One that checks, one that shows the plain one to be quick enough, and the plain one."""
        checking = [self._quick] if self._has_checks else []
        counting = [self._build(self._counting(self._core))] if self._worst.forks else []
        return [*checking, *counting, self.plain]

    @cached_property
    def _quick(self) -> SchemaValidator:
        return self._build(self._stopping(self._core, (), {}))

    def _build(self, core: Core) -> SchemaValidator:
        with _not_reusing([part["cls"] for part in self._parts if part["type"] in _CLASSES]):
            return SchemaValidator(core)

    def _counting(self, core: Core) -> Core:
        return self._counted(core, with_parts(core, self._counting))

    def _counted(self, original: Core, core: Core) -> Core:
        """Any other union is counted only to learn when the failures inside it are dropped."""
        forks, place, is_union = self._worst.forks, id(original), original["type"] == "union"
        if not forks or not (is_union or place in forks):
            return core
        at_a_fork = late_checks.union_tried if is_union else late_checks.model_tried
        core = _before(partial(at_a_fork if place in forks else late_checks.tried, place), core)
        return _after(partial(late_checks.passed, place), core)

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
        if kind in MODELS and "json" in self._kinds and (defaults := defaults_in(core)) > 1:
            copy = _after(partial(late_checks.count_defaults, defaults), copy)
        for occurrence in rules:
            is_typed = kind not in ("any", "function-plain")
            copy = _before(partial(late_checks.check_rule, occurrence, is_typed), copy)
        return self._counted(core, copy)


_CLASSES = ("model", "dataclass")


def _copied(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _copied(item) for key, item in value.items()}
    return [*map(_copied, value)] if isinstance(value, list) else value


def _too_many_errors(title: str) -> ValidationError:
    error = PydanticCustomError(*late_checks.TOO_MANY_ERRORS)
    return ValidationError.from_exception_data(title, [{"type": error, "input": None}])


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


def _after(function: Callable[[Any], Any], core: Core) -> Core:
    return _around(core_schema.no_info_after_validator_function, function, core)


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
