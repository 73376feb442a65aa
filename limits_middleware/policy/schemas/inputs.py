"""The places in the body and the query of some operations, which one route is to serve."""

from collections.abc import Sequence

from limits_middleware.policy.schemas.json_schema import as_table, read_schema
from limits_middleware.policy.schemas.operations import Operation
from limits_middleware.policy.schemas.places import Place, Unfolding
from limits_middleware.policy.schemas.shapes import ANY_SIZES, Shape

_FORMS = ("multipart/form-data", "application/x-www-form-urlencoded")


def body_of(operations: Sequence[Operation]) -> tuple[tuple[str, ...], Place]:
    """The formats that these take, and all that any of them allows. No format means any bytes."""
    kinds: set[str] = set()
    styled: set[str] = set()
    choices = []
    for operation in operations:
        kinds |= {_kind(str(media_type)) for media_type in operation.content} or {""}
        for entry in map(as_table, operation.content.values()):
            styled |= as_table(entry.get("encoding")).keys()
            choices.append(read_schema(operation.document, entry.get("schema")))
    body = Unfolding(Shape(any_of=choices)).root
    # FastAPI describes raw bytes and text as a JSON string, too.
    if "" in kinds or body.sizes.keys() - {"scalar"} == {"string"}:
        return (), body
    for name, field in body.members.items() if "form" in kinds else ():
        if name in styled or not _is_same_as_text(field):
            for place in field.all():  # It may be written in ways that we don't know.
                place.sizes = ANY_SIZES
    return tuple(kind for kind in ("json", "form") if kind in kinds), body


def _is_same_as_text(field: Place) -> bool:
    """Whether a form's field is the very string, or number, that the schema describes."""
    if field.sizes.keys() == {"array"}:
        field = next(iter(field.below.values()), Place())
    return field.sizes.keys() in ({"string"}, {"scalar"}, set())


def query_of(operations: Sequence[Operation]) -> dict[str, Place]:
    choices = [operation.parameters("query") for operation in operations]
    return Unfolding(Shape(any_of=choices)).root.members


def _kind(media_type: str) -> str:
    essence = media_type.partition(";")[0].strip().lower()
    return "form" if essence in _FORMS else "json" if essence.endswith(("/json", "+json")) else ""
