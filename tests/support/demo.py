"""Helpers for the tests of the demo."""

import time

import pytest

from demo_app.errors import Problem
from limits_middleware import LimitExceeded


def failure(call, **arguments):
    """The status, and the limit or else the detail."""
    with pytest.raises((LimitExceeded, Problem)) as caught:
        call(**arguments)
    if isinstance(caught.value, Problem):
        return caught.value.status, caught.value.detail
    return caught.value.refusal.status, caught.value.refusal.limit


def until(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def settle(memory):
    """Wait for the background worker."""
    until(
        lambda: (
            not any(
                map(memory.status().get, ("autograph_queued", "autograph_behind", "unembedded"))
            )
        )
    )
