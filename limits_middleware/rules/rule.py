"""A rule: what one path may contain."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self, TypeAlias

from limits_middleware.limits import Limit
from limits_middleware.rules.amounts import UNLIMITED, Amount, is_name, parse_amount
from limits_middleware.rules.errors import PolicyError, at, unknown
from limits_middleware.rules.names import TABLE, LimitTable, resolve
from limits_middleware.rules.options import OF_NUMBERS, RULE_OPTIONS, TOTALS
from limits_middleware.rules.paths import Path, Wildcard, parse_path

SCHEMA_KEYWORD = "x-limits"
_TOKEN_ROLES = ("input", "output", "times")


@dataclass(frozen=True, kw_only=True, repr=False, eq=False)
class Rule:
    """Caps for the values at one path. A value equal to its cap passes."""

    max_bytes: Amount | None = None
    """The length of a string in UTF-8, or of a form's field or file."""
    max_chars: Amount | None = None
    """The length of a string in Unicode code points."""
    max_json_bytes: Amount | None = None
    """The value as compact UTF-8 JSON: minimal escapes, numbers as written."""
    max_total_bytes: Amount | None = None
    """What ``max_bytes`` measures, summed over every match."""
    max_items: Amount | None = None
    """Items of an array, members of an object."""
    max_count: Amount | None = None
    """How many non-null values match the path."""
    max_value: Amount | None = None
    """The largest number allowed, also when it is written as text."""
    forbid: bool | None = None
    """The field must be absent or null."""
    clamp_max: Amount | None = None
    """A larger number is rewritten to this, and reported."""
    clamp_min: Amount | None = None
    """A smaller number is rewritten to this, and reported."""
    clamp_negative: bool | None = None
    """A negative number means "no limit" to the app, so it too is rewritten to ``clamp_max``."""
    default: Amount | None = None
    """With ``clamp_max``: it is put in where the field is absent or null, and reported."""
    defaults_for: str | None = None
    """An object in which this field has any other text gets no defaults."""
    max_decoded_bytes: Amount | None = None
    """Base64 text, or a ``data:`` URL, as decoded; a form's file as it is."""
    max_pixels: Amount | None = None
    """The width times the height of an image."""
    max_total_pixels: Amount | None = None
    """The pixels of all the images that match."""
    only_images: bool | None = None
    """False lets content that is no image past a pixel cap."""
    any_data_url: bool | None = None
    """Of content that is no image, only a ``data:`` URL passes a pixel cap."""
    any_string: bool | None = None
    """A string passes here too, though the other options are for an array or an object."""
    any_shape: bool | None = None
    """The rule describes no shape, here or above, because the app checks the types itself."""
    same_as: str | None = None
    """Another path, whose rules and those below it apply here too. It may be one above."""
    except_keys: Sequence[str] | None = None
    """For a path that ends in ``*``: the keys that it leaves out."""
    pool: str | None = None
    """Rules with the same pool share their totals and counts."""
    cost: Amount | None = None
    """Bytes added to the request's cost for each non-null match, such as for a file it names."""
    tokens: str | None = None
    """What the value is to a quota in tokens: ``"input"``, ``"output"`` or ``"times"``."""

    def __new__(cls, **options: object) -> Self:
        for option in options.keys() - RULE_OPTIONS.keys():
            raise unknown("option", option, RULE_OPTIONS)
        return super().__new__(cls)

    def __post_init__(self) -> None:
        for option, amount in options_of(self).items():
            with at(option):
                if option in ("pool", "defaults_for"):
                    if not isinstance(amount, str) or not amount.strip():
                        raise PolicyError(f"expected a name, not {amount!r}.")
                elif option == "except_keys":
                    if not isinstance(amount, list | tuple) or {*map(type, amount)} - {str}:
                        raise PolicyError(f"expected a list of keys, not {amount!r}.")
                    object.__setattr__(self, option, tuple(amount))
                elif option == "tokens":
                    if amount not in _TOKEN_ROLES:
                        raise unknown("value", amount, _TOKEN_ROLES)
                elif option == "same_as":
                    parse_path(amount)
                elif not RULE_OPTIONS[option].unit:
                    if not isinstance(amount, bool):
                        raise PolicyError(f"expected true or false, not {amount!r}.")
                elif not is_name(amount):
                    parse_amount(amount, RULE_OPTIONS[option].unit, signed=option in OF_NUMBERS)

    def __repr__(self) -> str:
        return f"Rule({', '.join(f'{k}={v!r}' for k, v in options_of(self).items())})"

    # A limit's name counts, or `Annotated`, which caches by equality, would mix two limits up.
    def __eq__(self, other: object) -> bool:
        return isinstance(other, Rule) and repr(self) == repr(other)

    def __hash__(self) -> int:
        return hash(repr(self))

    def __get_pydantic_json_schema__(self, schema: object, handler: Any) -> dict[str, Any]:
        """pydantic calls this for ``Annotated[str, Rule(...)]``. Derivation reads it back."""
        options = {option: _as_json(value) for option, value in options_of(self).items()}
        written = handler(schema)
        return {**written, SCHEMA_KEYWORD: {**written.get(SCHEMA_KEYWORD, {}), **options}}


def _as_json(value: object) -> object:
    if not isinstance(value, Limit):
        return value
    if value is TABLE.get(value.name):
        return value.name
    return {"name": value.name, "value": int(value), "unit": value.unit, "hint": value.hint}


def rule_in_schema(written: object) -> Rule:
    """The rule that a schema has under SCHEMA_KEYWORD."""
    with at(SCHEMA_KEYWORD):
        if not isinstance(written, Mapping):
            raise PolicyError(f"expected a rule's options, not {written!r}.")
        try:
            options = {k: Limit(**v) if isinstance(v, Mapping) else v for k, v in written.items()}
            return Rule(**options)  # type: ignore[arg-type]
        except (TypeError, ValueError) as error:
            raise PolicyError(str(error)) from None


Rules: TypeAlias = Mapping[str, Rule | Mapping[str, Amount]]
"""Rules by path, as a policy is given them."""


@dataclass(frozen=True)
class BoundRule:
    """A rule with its path parsed and its amounts resolved."""

    text: str
    path: Path
    options: Mapping[str, int]
    """Those that are amounts, with the totals of its pool."""
    given: Rule
    token_role: str | None = None
    """Its ``tokens`` option, on a route with a quota in tokens."""


def options_of(rule: Rule) -> dict[str, Any]:
    return {option: amount for option, amount in vars(rule).items() if amount is not None}


def read_rules(rules: object, parse: Callable[[str], Path]) -> dict[str, Rule]:
    """Check everything about ``rules`` that doesn't depend on the policy's named limits."""
    if not isinstance(rules, Mapping):
        raise PolicyError(f"expected a table of rules by path, not {rules!r}.")
    checked = {}
    for text, rule in rules.items():
        parse(text)
        with at(repr(text)):
            checked[text] = rule if isinstance(rule, Rule) else _from_table(text, rule)
    return checked


def _from_table(text: str, options: object) -> Rule:
    if not isinstance(options, Mapping):
        raise PolicyError(f"expected a rule, such as {{ max_bytes = 1024 }}, not {options!r}.")
    for key, value in options.items():
        if isinstance(value, Mapping):  # what TOML makes of a dotted key without quotes
            raise PolicyError(f'{key!r} is not an option. Put a path in quotes: "{text}.{key}".')
    return Rule(**{str(key): value for key, value in options.items()})


def bind(
    rules: Mapping[str, Rule],
    parse: Callable[[str], Path],
    table: LimitTable,
    *,
    counts_tokens: bool = False,
) -> tuple[BoundRule, ...]:
    amounts: dict[str, dict[str, int]] = {text: {} for text in rules}
    pools: dict[str | None, dict[str, int]] = {}
    paths = {}
    for text, rule in rules.items():
        with at(repr(text)):
            paths[text] = parse(text)
            _check_place(rule, paths[text])
        if rule.forbid:
            amounts[text]["forbid"] = 0  # It is a count of the values that aren't null.
        for option, given in options_of(rule).items():
            unit = RULE_OPTIONS[option].unit
            if not unit:
                continue
            with at(f"{text!r}: {option}"):
                amount = resolve(given, unit, table, signed=option in OF_NUMBERS)
            if amount != UNLIMITED:  # else it names a limit that is off
                amounts[text][option] = amount
                if rule.pool is not None and option in TOTALS:
                    totals = pools.setdefault(rule.pool, {})
                    totals[option] = min(totals.get(option, amount), amount)
        if "default" in (own := amounts[text]) and own["default"] > own.get("clamp_max", UNLIMITED):
            if not is_name(rule.default):
                raise PolicyError(f"{text!r}: default is above clamp_max.")
            own["default"] = own["clamp_max"]  # A policy has tightened a preset's clamp.
    return tuple(
        BoundRule(
            text,
            paths[text],
            amounts[text] | pools.get(rule.pool, {}),
            rule,
            rule.tokens if counts_tokens else None,
        )
        for text, rule in rules.items()
    )


def _check_place(rule: Rule, path: Path) -> None:
    if rule.default is not None and not (path and isinstance(path[-1], str)):
        raise PolicyError("default needs a path that ends in a field's name.")
    if rule.default is not None and rule.clamp_max is None:
        raise PolicyError("default goes with clamp_max.")
    if rule.except_keys and path[-1:] != (Wildcard.KEY,):
        raise PolicyError("except_keys needs a path that ends in *.")
