"""Finding the line of the app's own code at which some requests are waiting.

It looks at the tasks and threads once, when it is asked, so it costs nothing at other times.
"""

import gc
import sys
import sysconfig
import threading
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from itertools import islice
from pathlib import Path
from traceback import walk_stack
from types import FrameType
from typing import Any

from starlette.types import Scope

from limits_middleware.loops import coroutines_of_tasks

_MOST_LOOKED_AT = 24  # requests
_MOST_FRAMES = 500  # of one task
_MOST_TASKS = 20  # of one request
_OURS = str(Path(__file__).parent.parent)
_NOT_THE_APPS = (_OURS, sysconfig.get_path("stdlib"), "<")
_LISTENING = ("listen_for_disconnect", "_watch_until_stopped")  # These wait for the client.
_OF_A_REQUEST = ("scope", "send")  # A task that a request has started shares one of these with it.


def where_waiting(scopes: Sequence[Scope]) -> str:
    """Such as "db.py:42 in get_session". It is empty unless most of them are at one line."""
    sample = scopes[:: len(scopes) // _MOST_LOOKED_AT + 1]
    wanted = {id(scope) for scope in sample}
    stacks = [[*_frames_of(coroutine)] for coroutine in coroutines_of_tasks()]
    by_mark: dict[int, list[list[FrameType]]] = defaultdict(list)
    for stack in stacks:
        is_above_us = any(frame.f_code.co_filename.startswith(_OURS) for frame in stack)
        for mark in () if is_above_us else _marks(stack):
            by_mark[mark].append(stack)
    places = Counter(
        _place_of(stack[depth:], by_mark)
        for stack in stacks
        for depth, frame in enumerate(stack)
        if _is_entry(frame, wanted)
    )
    return next((place for place, count in places.items() if count > len(sample) / 2), "")


def _place_of(own: list[FrameType], by_mark: Mapping[int, list[list[FrameType]]]) -> str:
    """It is in the request's own task, or else in the nearest one that works for it."""
    related = [own]
    for stack in islice(related, _MOST_TASKS):
        place = _innermost_place(stack)
        if place:
            return place
        for mark in _marks(stack):
            related += (one for one in by_mark[mark][:_MOST_TASKS] if one not in related)
    return ""


def _frames_of(awaitable: Any) -> Iterator[FrameType]:
    """From the task's own frame to the one that waits, which may be in a worker thread."""
    frame = None
    for _ in range(_MOST_FRAMES):
        if type(awaitable).__name__.startswith(("async_generator_a", "coroutine_wrapper")):
            # These have no attribute for what they wrap.
            awaitable = gc.get_referents(awaitable)[0]
        inner = getattr(awaitable, "cr_frame", None) or getattr(awaitable, "ag_frame", None)
        if inner is None or inner.f_code.co_name in _LISTENING:
            break
        frame = inner
        yield frame
        awaitable = getattr(awaitable, "cr_await", None) or getattr(awaitable, "ag_await", None)
    worker = frame and frame.f_locals.get("worker")  # This is anyio's name for its thread.
    if isinstance(worker, threading.Thread):
        top = sys._current_frames().get(worker.ident or 0)  # noqa: SLF001
        yield from reversed([one for one, _ in walk_stack(top)] if top else [])


def _is_entry(frame: FrameType, scopes: set[int]) -> bool:
    """Whether it is the guard's own frame for one of the requests."""
    code = frame.f_code
    is_ours = code.co_name in ("hold", "stream") and code.co_filename.startswith(_OURS)
    return is_ours and id(frame.f_locals.get("scope")) in scopes


def _marks(stack: list[FrameType]) -> set[int]:
    marks = set()
    for frame in stack:
        code = frame.f_code
        for name in _OF_A_REQUEST:
            has_it = name in code.co_varnames or name in code.co_freevars
            if has_it and (value := frame.f_locals.get(name)) is not None:
                marks.add(id(value))
    return marks


def _innermost_place(stack: list[FrameType]) -> str:
    for frame in reversed(stack):
        file = frame.f_code.co_filename
        is_middleware = "call_next" in frame.f_code.co_varnames
        if not (file.startswith(_NOT_THE_APPS) or "-packages" in file or is_middleware):
            return f"{Path(file).name}:{frame.f_lineno} in {frame.f_code.co_name}"
    return ""
