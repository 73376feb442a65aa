"""Waking a task from another thread, on asyncio or trio."""

import asyncio
from collections.abc import Callable
from functools import partial
from importlib import import_module


def from_any_thread(call: Callable[[], object]) -> Callable[[], object]:
    """A function that has the running event loop make ``call``, and doesn't wait for that."""
    try:
        return partial(asyncio.get_running_loop().call_soon_threadsafe, call)
    except RuntimeError:
        return partial(import_module("trio").lowlevel.current_trio_token().run_sync_soon, call)
