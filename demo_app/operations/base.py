"""How an operation is defined: its arguments, its rules, and a function."""

import math
import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Generic, TypeAlias, TypeVar

from pydantic import AfterValidator, BaseModel, ConfigDict, ValidationError

from demo_app.errors import Problem
from demo_app.store.database import Database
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

    def require(self, measure: int, name: str, pointer: str, **wording: Any) -> None:
        """For a cap that the middleware can't see: it depends on another field, or on a file."""
        if measure > self.limits[name]:
            raise LimitExceeded(Refusal.over(self.limits[name], pointer, **wording))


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
Whole: TypeAlias = Annotated[int, AfterValidator(_storable)]
Metadata: TypeAlias = Annotated[dict[str, Any], AfterValidator(_storable)]

# Rules that several operations share.
NAME = Rule(max_bytes=limits.MAX_NAME_BYTES)
QUERY = Rule(max_chars=limits.MAX_QUERY_CHARS)
METADATA = Rule(max_json_bytes=limits.MAX_METADATA_BYTES)
LIMIT = Rule(clamp_max=limits.MAX_RECALL_LIMIT)
HOPS = Rule(clamp_max=limits.MAX_WHY_HOPS)


class Arguments(BaseModel):
    """Types only. Sizes are the rules' job, and are checked before any of this is parsed."""

    model_config = ConfigDict(extra="forbid", frozen=True)


A = TypeVar("A", bound=Arguments)


@dataclass(frozen=True)
class Operation(Generic[A]):
    run: Callable[[Context, A], Result]
    arguments: type[A]
    rules: Mapping[str, Rule]
    max_body: Limit = limits.DEFAULT_MAX_BODY

    @property
    def name(self) -> str:
        return self.run.__name__

    def parse(self, given: object) -> A:
        if not isinstance(given, dict):
            raise Problem(422, "The arguments must be a JSON object.")
        try:
            return self.arguments.model_validate(given)
        except ValidationError as errors:
            first = errors.errors(include_input=False)[0]
            place = (
                ".".join(ascii(str(step)[:40])[1:-1] for step in first["loc"]) or "The arguments"
            )
            raise Problem(422, f"{place}: {first['msg'].removeprefix('Value error, ')}.") from None


def operation(
    arguments: type[A], rules: Mapping[str, Rule], max_body: Limit = limits.DEFAULT_MAX_BODY
) -> Callable[[Callable[[Context, A], Result]], Operation[A]]:
    """Define an operation, once for every transport. Its docstring describes the MCP tool."""
    return lambda run: Operation(run, arguments, rules, max_body)
