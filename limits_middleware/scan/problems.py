"""The refusals that have no cap behind them."""

from limits_middleware.refusal import LimitExceeded, Refusal, place_of
from limits_middleware.rules.table import ARRAY, OBJECT, STRING

_SHAPES = {STRING: "a string", ARRAY: "an array", OBJECT: "an object"}


def malformed(detail: str, offset: int | None = None) -> LimitExceeded:
    return LimitExceeded(Refusal(400, detail, "malformed", offset=offset))


def not_json(offset: int, *, cut_short: bool) -> LimitExceeded:
    cause = "it ends too early, at" if cut_short else "a syntax or UTF-8 error at"
    return malformed(f"The body is not valid JSON: {cause} byte {offset}.", offset)


def unreadable_encoding(detail: str) -> LimitExceeded:
    return LimitExceeded(Refusal(415, detail, "encoding"))


def wrong_shape(pointer: str, shapes: int) -> LimitExceeded:
    allowed = " or ".join(name for shape, name in _SHAPES.items() if shapes & shape)
    detail = f"{place_of(pointer)} has the wrong shape: the limits here describe {allowed}."
    return LimitExceeded(Refusal(422, detail, "shape", pointer=pointer))
