"""Everything that a policy can say: the options of a rule, and the settings.

A setting is a field of RouteSettings or ProcessSettings, which carries its Option, and a typed
keyword argument that Policy and RoutePolicy share. No other list of them exists.
"""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields
from types import EllipsisType
from typing import Annotated, Any, Literal, TypeAlias, TypedDict, get_args

from limits_middleware.rules.amounts import UNLIMITED, Amount


@dataclass(frozen=True, slots=True)
class Option:
    """One row of the table of options."""

    unit: str = ""
    """What its amount counts. It is empty where the value is not an amount."""
    status: int | None = None
    """The status of a refusal past it."""
    phrase: str = "is larger than {}"
    """What such a refusal says of the thing that was measured."""
    noun: str = ""
    """What the phrase calls the unit, where that is not the unit's own name."""
    default: Any = None
    """The value when a policy is silent. For an amount, a limit's name; None is off."""
    family: str = ""
    """It applies only under formats that measure this: "json", "lines", "form" or "rpc".
    "content" is for all that look inside a body."""
    overflow: str = ""
    """What happens past it, where that is not a refusal."""
    off: int = UNLIMITED
    """The amount that stands for "turned off"."""
    may_be_zero: bool = True


_MORE, _NUMBER_TOO_LONG = "has more than {}", "is longer than the {} allowed for a number"

RULE_OPTIONS = {
    "max_bytes": Option("bytes", 413),
    "max_chars": Option("chars", 413, "is longer than {}"),
    "max_json_bytes": Option("bytes", 413, "is larger than {} as JSON", family="json"),
    "max_total_bytes": Option("bytes", 413, "takes the total past {}"),
    "max_items": Option("items", 422, _MORE, family="json"),
    "max_count": Option("items", 422, "takes the count past {}"),
    "clamp_max": Option("items", overflow="clamp"),
    "clamp_min": Option("items", overflow="clamp"),
    "clamp_negative": Option(),
    "max_decoded_bytes": Option("bytes", 413, "is larger than {} once decoded", family="media"),
    "max_pixels": Option("pixels", 413, "is an image of more than {}", family="media"),
    "max_total_pixels": Option("pixels", 413, "takes the images past {}", family="media"),
    "only_images": Option(family="media"),
    "any_string": Option(),
    "pool": Option(),
    "cost": Option("bytes", overflow="charge"),
}
CLAMPS = ("clamp_max", "clamp_min")
TOTALS = ("max_total_bytes", "max_count", "max_total_pixels")
"""The options that add up over all of a rule's matches, and that a pool shares."""

Errors: TypeAlias = str | Callable[[Any], Any]
"""A dialect's name, or a function from a Refusal to a Starlette response."""

Client: TypeAlias = str | Callable[[Any], object]
"""``"address"``, ``"header:NAME"``, or a function from a scope to who is asking."""

# A setting that is left out, or given as ..., is inherited. None turns a cap off.
_Cap: TypeAlias = Amount | EllipsisType | None
_Duration: TypeAlias = float | _Cap


class RouteArguments(TypedDict, total=False):
    """The settings that RoutePolicy and Policy both take."""

    max_body: _Cap
    max_depth: _Cap
    max_values: _Cap
    max_number_chars: _Cap
    max_key_bytes: _Cap
    max_key_copies: _Cap
    max_string_bytes: _Cap
    max_container_items: _Cap
    max_line: _Cap
    max_lines: _Cap
    max_parts: _Cap
    max_part_bytes: _Cap
    max_part_header_bytes: _Cap
    max_batch: _Cap
    max_watched_values: _Cap
    max_tiny_members: _Cap
    idle_timeout: _Duration
    min_rate: _Cap
    max_concurrent: _Cap
    max_concurrent_per_client: _Cap
    max_wait: _Duration
    quota: str | Sequence[str] | EllipsisType | None
    oversized_lines: Literal["refuse", "skip"] | EllipsisType
    format: str | Sequence[str] | EllipsisType
    errors: Errors | EllipsisType
    mode: Literal["enforce", "report"] | EllipsisType
    optional: bool | EllipsisType
    hold: bool | EllipsisType
    cost_factor: float | EllipsisType


class PolicyArguments(RouteArguments, total=False):
    """The settings that Policy takes."""

    budget: _Cap
    spool_after: _Cap
    max_spool: _Cap
    max_drain: _Cap
    spool_dir: str | os.PathLike[str] | EllipsisType | None
    quota_store: str | EllipsisType | None
    client: Client | EllipsisType
    client_share: float | str | EllipsisType | None


# fmt: off
@dataclass(frozen=True, slots=True)
class RouteSettings:
    """A route's settings, inherited and resolved. An amount that had a name is a Limit."""

    max_body: Annotated[int, Option("bytes", 413, default="DEFAULT_MAX_BODY")]
    max_depth: Annotated[int, Option("levels", 422, "is nested deeper than {}",
        default="DEFAULT_MAX_DEPTH", family="json")]
    max_values: Annotated[int, Option("items", 422, "takes the body past {}", "values",
        default="DEFAULT_MAX_VALUES", family="json")]
    max_number_chars: Annotated[int, Option("chars", 422, _NUMBER_TOO_LONG,
        default="DEFAULT_MAX_NUMBER_CHARS", family="json", may_be_zero=False)]
    max_key_bytes: Annotated[int, Option("bytes", 413, "has a key larger than {}",
        default="DEFAULT_MAX_KEY_BYTES", family="content")]
    max_key_copies: Annotated[int, Option("bytes", 422,
        "has too many values for its longest key: copies of it could pass {}", family="json")]
    max_string_bytes: Annotated[int, Option("bytes", 413, family="json")]
    max_container_items: Annotated[int, Option("items", 422, _MORE, family="json")]
    max_line: Annotated[int, Option("bytes", 413, default="DEFAULT_MAX_LINE", family="lines")]
    max_lines: Annotated[int, Option("items", 422, _MORE, "lines", family="lines")]
    max_parts: Annotated[int, Option("items", 422, _MORE, "fields and files",
        default="DEFAULT_MAX_PARTS", family="form")]
    max_part_bytes: Annotated[int, Option("bytes", 413, family="form")]
    max_part_header_bytes: Annotated[int, Option("bytes", 413,
        default="MAX_PART_HEADER_BYTES", family="form")]
    max_batch: Annotated[int, Option("items", 422, _MORE, "calls",
        default="DEFAULT_MAX_BATCH", family="rpc")]
    max_watched_values: Annotated[int, Option("items", 422, _MORE, "values to look into",
        default="DEFAULT_MAX_WATCHED_VALUES", family="json")]
    max_tiny_members: Annotated[int, Option("items", 422, _MORE, "tiny compressed members",
        default="DEFAULT_MAX_TINY_MEMBERS", family="content")]
    idle_timeout: Annotated[float, Option("seconds", 408, "stopped arriving for {}",
        default="DEFAULT_IDLE_TIMEOUT", may_be_zero=False)]
    min_rate: Annotated[int, Option("bytes/s", 408, "arrived more slowly than {}",
        default="DEFAULT_MIN_RATE", off=0)]
    max_concurrent: Annotated[int, Option("items", 503, overflow="wait", may_be_zero=False)]
    max_concurrent_per_client: Annotated[int, Option("items", 429, "has more than {} at once",
        "requests", may_be_zero=False)]
    max_wait: Annotated[float, Option("seconds", 503, default="DEFAULT_MAX_WAIT")]
    quota: Annotated[tuple[str, ...], Option(status=429, default=())]
    oversized_lines: Annotated[str, Option(default="refuse", family="lines")]
    format: Annotated[str | tuple[str, ...], Option(default="auto")]
    errors: Annotated[Errors | None, Option()]
    mode: Annotated[str, Option(default="enforce")]
    optional: Annotated[bool, Option(default=False)]
    hold: Annotated[bool, Option(default=True)]
    cost_factor: Annotated[float, Option(default=1.0)]


@dataclass(frozen=True, slots=True)
class ProcessSettings:
    """The settings of a whole middleware, resolved."""

    budget: Annotated[int, Option("bytes", 503,
        default="DEFAULT_BUDGET", overflow="wait", may_be_zero=False)]
    spool_after: Annotated[int, Option("bytes", default="DEFAULT_SPOOL_AFTER", overflow="spool")]
    max_spool: Annotated[int, Option("bytes", 503, default="DEFAULT_MAX_SPOOL")]
    max_drain: Annotated[int, Option("bytes", default="DEFAULT_MAX_DRAIN", overflow="close")]
    spool_dir: Annotated[str | None, Option()]
    quota_store: Annotated[str | None, Option()]
    client: Annotated[Client, Option(default="address")]
    client_share: Annotated[float, Option("share", 503, default=0.75, overflow="wait", off=1)]
# fmt: on


def _options_of(settings: type[Any]) -> dict[str, Option]:
    return {field.name: get_args(field.type)[1] for field in fields(settings)}


ROUTE_SETTINGS, PROCESS_SETTINGS = _options_of(RouteSettings), _options_of(ProcessSettings)
SETTINGS = ROUTE_SETTINGS | PROCESS_SETTINGS
OPTIONS = RULE_OPTIONS | SETTINGS
