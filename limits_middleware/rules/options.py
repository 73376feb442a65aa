"""Everything that a policy can say: the options of a rule, and the settings.

A setting is a field of RouteSettings or ProcessSettings, which carries its Option, and a typed
keyword argument that Policy and RoutePolicy share. The manual's tables are made from these, with
the fields' docstrings.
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
    is_public: bool = True
    """False is for what only the presets need. The manual leaves those out."""


_MORE = "has more than {}"
_NUMBER_TOO_LONG = "is longer than the {} allowed for a number"

RULE_OPTIONS = {
    "max_bytes": Option("bytes", 413),
    "max_chars": Option("chars", 413, "is longer than {}"),
    "max_json_bytes": Option("bytes", 413, "is larger than {} as JSON", family="json"),
    "max_total_bytes": Option("bytes", 413, "takes the total past {}"),
    "max_items": Option("items", 422, _MORE, family="json"),
    "max_count": Option("items", 422, "takes the count past {}"),
    "max_value": Option("items", 422),
    "forbid": Option(status=422),
    "clamp_max": Option("items", overflow="clamp"),
    "clamp_min": Option("items", overflow="clamp"),
    "clamp_negative": Option(is_public=False),
    "default": Option("items", overflow="put in"),
    "defaults_for": Option(family="json", is_public=False),
    "max_decoded_bytes": Option("bytes", 413, "is larger than {} once decoded", family="media"),
    "max_pixels": Option("pixels", 413, "is an image of more than {}", family="media"),
    "max_total_pixels": Option("pixels", 413, "takes the images past {}", family="media"),
    "only_images": Option(family="media"),
    "any_data_url": Option(family="media", is_public=False),
    "any_string": Option(is_public=False),
    "any_shape": Option(),
    "same_as": Option(family="json"),
    "except_keys": Option(family="json", is_public=False),
    "pool": Option(),
    "cost": Option("bytes", overflow="charge"),
    "tokens": Option(family="json"),
}
CLAMPS = ("clamp_max", "clamp_min", "default")
"""The options that rewrite a request."""
OF_NUMBERS = ("max_value", *CLAMPS)
TOTALS = ("max_total_bytes", "max_count", "max_total_pixels")
"""The options that add up over all of a rule's matches, and that a pool shares."""
AS_FLAT = {"max_items": "max_count", "max_json_bytes": "max_bytes"}
"""What an option for JSON becomes on a form's field or a query parameter."""

Errors: TypeAlias = str | Callable[[Any], Any]
"""A dialect's name, or a function from a Refusal to a Starlette response."""

Client: TypeAlias = Any
"""``"address"``, ``"header:NAME"``, a function of the scope, or FastAPI's ``Depends(...)``."""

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
    weight: float | EllipsisType
    plan: str | EllipsisType | None
    oversized_lines: Literal["refuse", "skip"] | EllipsisType
    format: str | Sequence[str] | EllipsisType
    errors: Errors | EllipsisType
    mode: Literal["enforce", "report"] | EllipsisType
    optional: bool | EllipsisType
    hold: bool | EllipsisType
    cost_factor: float | EllipsisType


class PolicyArguments(RouteArguments, total=False):
    """The settings that Policy takes."""

    max_memory: _Cap
    budget: _Cap
    spool_after: _Cap
    max_spool: _Cap
    max_drain: _Cap
    spool_dir: str | os.PathLike[str] | EllipsisType | None
    quota_store: str | os.PathLike[str] | EllipsisType | None
    client: Client | EllipsisType
    client_share: float | str | EllipsisType | None


# fmt: off
@dataclass(frozen=True, slots=True)
class RouteSettings:
    """A route's settings, inherited and resolved. An amount that had a name is a Limit."""

    max_body: Annotated[int, Option("bytes", 413, default="DEFAULT_MAX_BODY")]
    """A body, both as it is sent and once inflated; or one WebSocket message."""
    max_depth: Annotated[int, Option("levels", 422, "is nested deeper than {}",
        default="DEFAULT_MAX_DEPTH", family="json")]
    """Nesting: ``[[]]`` has depth 2."""
    max_values: Annotated[int, Option("items", 422, "takes the body past {}", "values",
        default="DEFAULT_MAX_VALUES", family="json")]
    """Scalars and containers in a document."""
    max_number_chars: Annotated[int, Option("chars", 422, _NUMBER_TOO_LONG,
        default="DEFAULT_MAX_NUMBER_CHARS", family="json", may_be_zero=False)]
    """One number, as written."""
    max_key_bytes: Annotated[int, Option("bytes", 413, "has a key larger than {}",
        default="DEFAULT_MAX_KEY_BYTES", family="content")]
    """An object's key, or a form field's name."""
    max_string_bytes: Annotated[int, Option("bytes", 413, family="json")]
    """Each string without its own ``max_bytes``, ``max_chars`` or ``max_decoded_bytes``."""
    max_container_items: Annotated[int, Option("items", 422, _MORE, family="json")]
    """Each container without a ``max_items`` of its own."""
    max_line: Annotated[int, Option("bytes", 413, default="DEFAULT_MAX_LINE", family="lines")]
    """One line of JSON Lines, without its line end."""
    max_lines: Annotated[int, Option("items", 422, _MORE, "lines", family="lines")]
    """Lines that aren't blank."""
    max_parts: Annotated[int, Option("items", 422, _MORE, "fields and files",
        default="DEFAULT_MAX_PARTS", family="form")]
    """Fields and files of a form."""
    max_part_bytes: Annotated[int, Option("bytes", 413, family="form")]
    """Each field or file without its own ``max_bytes``, ``max_chars`` or ``max_decoded_bytes``."""
    max_part_header_bytes: Annotated[int, Option("bytes", 413,
        default="MAX_PART_HEADER_BYTES", family="form")]
    """The headers of one multipart part."""
    max_batch: Annotated[int, Option("items", 422, _MORE, "calls",
        default="DEFAULT_MAX_BATCH", family="rpc")]
    """Calls in an RPC batch."""
    max_watched_values: Annotated[int, Option("items", 422, _MORE, "values to look into",
        default="DEFAULT_MAX_WATCHED_VALUES", family="json")]
    """Values that are under a clamp or a decoded or pixel cap, or are an MCP tool's arguments."""
    max_tiny_members: Annotated[int, Option("items", 422, _MORE, "tiny compressed members",
        default="DEFAULT_MAX_TINY_MEMBERS", family="content")]
    """Joined compressed streams that inflate to under 64 bytes."""
    idle_timeout: Annotated[float, Option("seconds", 408, "stopped arriving for {}",
        default="DEFAULT_IDLE_TIMEOUT", may_be_zero=False)]
    """The longest silence while a body arrives."""
    min_rate: Annotated[int, Option("bytes/s", 408, "arrived more slowly than {}",
        default="DEFAULT_MIN_RATE", off=0)]
    """The least average speed of a body, judged after its first 10 s."""
    max_concurrent: Annotated[int, Option("items", 503,
        default="auto", overflow="wait", may_be_zero=False)]
    """Seats: requests in the app at once. ``"auto"`` finds a limit when the app is overloaded."""
    max_concurrent_per_client: Annotated[int, Option("items", 429, "has more than {} at once",
        "requests", may_be_zero=False)]
    """One client's requests that are waiting, or not yet answered."""
    max_wait: Annotated[float, Option("seconds", 503, default="DEFAULT_MAX_WAIT")]
    """How long a request may wait for a seat and for memory."""
    quota: Annotated[tuple[str, ...], Option(status=429, default=())]
    """For each client, such as ``"100 MiB/hour"`` or ``"50000 tokens/month"``, or a list."""
    weight: Annotated[float, Option(default=1)]
    """Multiplies a client's turn in the queues."""
    plan: Annotated[str | None, Option()]
    """A name for the log and for ``scope["limits"].plan``."""
    oversized_lines: Annotated[str, Option(default="refuse", family="lines")]
    """``"skip"`` drops a line that is over ``max_line``, and admits the rest."""
    format: Annotated[str | tuple[str, ...], Option(default="auto")]
    """A format, or a list like ``["json", "form"]``. Fields, tools or methods imply theirs."""
    errors: Annotated[Errors | None, Option()]
    """``"problem"``, ``"openai"``, ``"anthropic"`` or a function; else the format's own."""
    mode: Annotated[str, Option(default="enforce")]
    """``"report"`` is a dry run."""
    optional: Annotated[bool, Option(default=False, is_public=False)]
    """For a preset's routes: no warning that the app lacks one, or that a limit is unreachable."""
    hold: Annotated[bool, Option(default=True)]
    """False passes each chunk on once it is checked."""
    cost_factor: Annotated[float, Option(default=1.0)]
    """Multiplies the cost, for handlers heavier than a parse."""


@dataclass(frozen=True, slots=True)
class ProcessSettings:
    """The settings of a whole middleware, resolved."""

    max_memory: Annotated[int, Option("bytes", 503,
        default="DEFAULT_MAX_MEMORY", overflow="wait", may_be_zero=False)]
    """Memory in use. An amount is for this process; the default is 90% of the whole container."""
    budget: Annotated[int, Option("bytes", 503,
        default="DEFAULT_BUDGET", overflow="wait", may_be_zero=False)]
    """For reading and parsing bodies. It is a quarter of the memory, divided among the workers."""
    spool_after: Annotated[int, Option("bytes", default="DEFAULT_SPOOL_AFTER", overflow="spool")]
    """A held body that is larger goes to disk."""
    max_spool: Annotated[int, Option("bytes", 503, default="DEFAULT_MAX_SPOOL")]
    """All the bodies on disk; 0 means memory only."""
    max_drain: Annotated[int, Option("bytes", default="DEFAULT_MAX_DRAIN", overflow="close")]
    """What is discarded after a refusal, so that the client can read it."""
    spool_dir: Annotated[str | None, Option()]
    """Where those bodies go, if not to the system's temporary directory."""
    quota_store: Annotated[str | None, Option()]
    """A file's path, or a Valkey or Redis URL; else a file in the user's state folder."""
    client: Annotated[Client, Option(default="address")]
    """Who is asking. It may be ``"header:NAME"``, a function of the scope, or ``Depends(...)``."""
    client_share: Annotated[float, Option("share", 503, default=0.75, overflow="wait", off=1)]
    """What one client may have of what the others have left."""
# fmt: on


def _options_of(settings: type[Any]) -> dict[str, Option]:
    return {field.name: get_args(field.type)[1] for field in fields(settings)}


ROUTE_SETTINGS = _options_of(RouteSettings)
PROCESS_SETTINGS = _options_of(ProcessSettings)
SETTINGS = ROUTE_SETTINGS | PROCESS_SETTINGS
OPTIONS = RULE_OPTIONS | SETTINGS
