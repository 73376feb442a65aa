"""What the readers raise."""

from limits_middleware.refusal import LimitExceeded, Refusal, past, place_of
from limits_middleware.rules.table import ARRAY, OBJECT, STRING, Cap

_SHAPES = {STRING: "a string", ARRAY: "an array", OBJECT: "an object"}


def malformed(detail: str, offset: int | None = None) -> LimitExceeded:
    return LimitExceeded(Refusal(400, detail, "malformed", offset=offset))


def not_json(offset: int, *, cut_short: bool) -> LimitExceeded:
    cause = "it ends too early, at" if cut_short else "a syntax or UTF-8 error at"
    return malformed(f"The body is not valid JSON: {cause} byte {offset}.", offset)


def unreadable_encoding(detail: str, *headers: tuple[str, str]) -> LimitExceeded:
    return LimitExceeded(Refusal(415, detail, "encoding", headers=headers))


def is_unreadable(refusal: Refusal) -> bool:
    """Whether it says that the input can't be read, and not that it breaks a rule."""
    return refusal.rule in ("malformed", "encoding")


def over(cap: Cap, pointer: str | None = None, subject: str | None = None) -> LimitExceeded:
    if cap.rule == "forbid":
        detail = f"{place_of(pointer)} is not allowed here. Leave it out."
        return LimitExceeded(Refusal(422, detail, cap.rule, pointer=pointer))
    return LimitExceeded(past(cap.rule, cap.amount, pointer, subject))


def wrong_shape(pointer: str, shapes: int) -> LimitExceeded:
    allowed = " or ".join(name for shape, name in _SHAPES.items() if shapes & shape)
    detail = f"{place_of(pointer)} has the wrong shape: the limits here describe {allowed}."
    return LimitExceeded(Refusal(422, detail, "shape", pointer=pointer))
