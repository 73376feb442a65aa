"""The environment variables that override a setting in every policy and plan."""

import os
from contextvars import ContextVar

_SETTINGS = ("mode", "max_concurrent", "max_memory")

are_ignored = ContextVar("limits_middleware.switches", default=False)
"""It is set where the library tests itself."""


def switches() -> dict[str, str]:
    """By setting: the values that are given."""
    given = {key: os.environ.get(variable_for(key), "").strip() for key in _SETTINGS}
    return {key: value for key, value in given.items() if value and not are_ignored.get()}


def variable_for(key: str) -> str:
    return f"LIMITS_{key.upper()}"
