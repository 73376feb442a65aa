"""Clamps: which texts apps read as numbers, and what those become."""

import math
import re
from collections.abc import Callable
from decimal import Decimal, InvalidOperation

from limits_middleware.refusal import LimitExceeded, Refusal, citation, name_of, place_of
from limits_middleware.rules.table import Node

_ZEROS_BEFORE_A_SIGN = re.compile(r"\s*+\+?0++(?=-)")


def read_number(text: str | bytes) -> Decimal | float | None:
    """The number that ``int()``, ``float()`` or pydantic would see in ``text``."""
    if isinstance(text, str):
        # pydantic is the most lenient: it reads "0__5", "5_e3" and "0-5".
        text = text.replace("_", "")
        zeros = _ZEROS_BEFORE_A_SIGN.match(text)
        if zeros:
            text = text[zeros.end() :]
    else:
        text = text.decode()
    try:
        rough = float(text)
    except ValueError:
        return None
    if not math.isfinite(rough):
        return rough
    try:
        return Decimal(text)
    except InvalidOperation:  # an exponent too far below zero
        return rough


def clamp(text: str | bytes, node: Node, pointer: Callable[[], str]) -> int | None:
    """What ``text`` becomes; None if it is in range, or no number.

    Raises LimitExceeded for NaN, and past ``max_value``.
    """
    number = read_number(text)
    if number is not None and (most := node.max_value) is not None and not number <= most:
        raise _must_be(pointer(), "max_value", most)
    if isinstance(number, float) and math.isnan(number):
        raise cannot_clamp(pointer(), node)  # it is in no range, and has no nearer end
    return None if number is None else bound_for(number, node)


def bound_for(number: Decimal | float, node: Node) -> int | None:
    """The end of the node's range that ``number`` lies beyond, if any."""
    if node.clamp_max is not None and (
        number > node.clamp_max or (node.clamp_negative and number < 0)
    ):
        return node.clamp_max
    if node.clamp_min is not None and number < node.clamp_min:
        return node.clamp_min
    return None


def cannot_clamp(pointer: str, node: Node, bound: int | None = None) -> LimitExceeded:
    """For NaN, or (with ``bound``) for a value that can't be rewritten where it stands."""
    above = node.clamp_max is not None and bound in (None, node.clamp_max)
    amount = (node.clamp_max if above else node.clamp_min) or bound or 0
    return _must_be(pointer, "clamp_max" if above else "clamp_min", amount)


def _must_be(pointer: str, rule: str, amount: int) -> LimitExceeded:
    side, most = ("least", None) if rule == "clamp_min" else ("most", int(amount))
    detail = f"{place_of(pointer)} must be a number of at {side} {amount:,}{citation(amount)}"
    return LimitExceeded(Refusal(422, detail, rule, name_of(amount), most, pointer=pointer))
