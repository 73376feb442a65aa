"""How an operation is defined: its arguments, its rules, and a function."""

import math
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Generic, Literal, TypeAlias, TypeVar

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, ValidationError

from demo_app.errors import Problem
from demo_app.store.database import Database
from demo_app.store.ids import DEFAULT_WORKSPACE
from limits_middleware import Limit, LimitExceeded, Refusal, Rule, limits

if TYPE_CHECKING:
    from demo_app.operations.meaning import Meaning

Result: TypeAlias = dict[str, Any]


@dataclass(frozen=True)
class Context:
    database: Database
    limits: Mapping[str, Limit]
    ingest_roots: Sequence[Path] = ()
    meaning: "Meaning | None" = None
    new_facts: threading.Event = field(default_factory=threading.Event)
    on_cut: list[Callable[[str], None]] = field(default_factory=list)

    def cuts(self, name: str, is_cut: object = True) -> bool:
        """Says ``is_cut``, and counts it if this limit has kept something out of an answer."""
        for tell in self.on_cut if is_cut else ():
            tell(name)
        return bool(is_cut)

    def require(self, measure: int, name: str, pointer: str, **wording: Any) -> None:
        """For a cap that the middleware can't see: it depends on another field, or on a file."""
        if measure > self.limits[name]:
            raise LimitExceeded(Refusal.over(self.limits[name], pointer, **wording))

    def expiry(self, ttl_seconds: int | None) -> float | None:
        self.require(ttl_seconds or 0, "MAX_TTL_SECONDS", "/ttl_seconds", rule="max_value")
        return None if ttl_seconds is None else time.time() + ttl_seconds


def _storable(value: Any) -> Any:
    """JSON allows more than SQLite and most clients can hold."""
    if isinstance(value, str):
        try:
            value.isascii() or value.encode()
        except UnicodeEncodeError:
            raise ValueError("it has a lone surrogate, which is not Unicode text") from None
    elif isinstance(value, int | float):
        if not abs(value) < 2**63 or math.isnan(value):
            raise ValueError("numbers must be finite, and fit in 64 bits")
    elif isinstance(value, dict):
        for key, inner in value.items():
            if not isinstance(key, str):
                raise ValueError("keys must be strings")
            _storable(key), _storable(inner)
    elif isinstance(value, list | tuple):
        for inner in value:
            _storable(inner)
    return value


def _not_blank(text: str) -> str:
    if not text or text.isspace():
        raise ValueError("it is blank")
    return text


Text: TypeAlias = Annotated[str, AfterValidator(_storable)]
Words: TypeAlias = Annotated[Text, AfterValidator(_not_blank)]
Whole: TypeAlias = Annotated[int, Field(ge=0), AfterValidator(_storable)]
Positive: TypeAlias = Annotated[int, Field(gt=0), AfterValidator(_storable)]
Metadata: TypeAlias = Annotated[dict[str, Any], AfterValidator(_storable)]

# Rules that several operations share.
NAME = Rule(max_bytes=limits.MAX_NAME_BYTES)
QUERY = Rule(max_chars=limits.MAX_QUERY_CHARS)
METADATA = Rule(max_json_bytes=limits.MAX_METADATA_BYTES)
LIMIT = Rule(clamp_max=limits.MAX_RECALL_LIMIT)
HOPS = Rule(clamp_max=limits.MAX_WHY_HOPS)


class Arguments(BaseModel):
    # Types only. Sizes are the rules' job, and are checked before any of this is parsed.
    # A field's docstring describes it to an agent, with the value of any {LIMIT} filled in.
    model_config = ConfigDict(extra="forbid", frozen=True, use_attribute_docstrings=True)


class InWorkspace(Arguments):
    workspace: Annotated[Words, AfterValidator(str.strip)] | None = None
    """Keeps a project's memories apart; at most {MAX_NAME_BYTES}. Left out, it is "default"."""

    @property
    def where(self) -> str:
        """A call that names something by its id reads ``workspace``, as None is then any."""
        return self.workspace or DEFAULT_WORKSPACE


A = TypeVar("A", bound=InWorkspace)
Effect: TypeAlias = Literal["reads", "adds", "deletes"]


@dataclass(frozen=True)
class Operation(Generic[A]):
    run: Callable[[Context, A], Result]
    arguments: type[A]
    rules: Mapping[str, Rule]
    effect: Effect
    max_body: Limit

    @property
    def name(self) -> str:
        return self.run.__name__


def operation(
    arguments: type[A],
    rules: Mapping[str, Rule],
    effect: Effect = "reads",
    max_body: Limit = limits.DEFAULT_MAX_BODY,
) -> Callable[[Callable[[Context, A], Result]], Operation[A]]:
    """Define an operation, once for every transport. Its docstring describes the MCP tool."""
    return lambda run: Operation(run, arguments, {**rules, "workspace": NAME}, effect, max_body)


def parse(arguments: type[A], given: object) -> A:
    if not isinstance(given, dict):
        raise Problem(422, "The arguments must be a JSON object.")
    try:
        return arguments.model_validate(given)
    except ValidationError as errors:
        first = errors.errors(include_input=False)[0]
        place = ".".join(ascii(str(step)[:40])[1:-1] for step in first["loc"]) or "The arguments"
        raise Problem(422, f"{place}: {first['msg'].removeprefix('Value error, ')}.") from None
