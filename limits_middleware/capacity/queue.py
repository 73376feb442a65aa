"""The order in which waiting requests get their turn."""

import asyncio
from collections import OrderedDict
from collections.abc import Callable
from enum import Enum, auto
from functools import partial
from importlib import import_module

import anyio


class Lane(Enum):
    """What a request waits for. Lanes are served in this order, each first come, first served."""

    DEAR = auto()  # room to run
    SMALL = auto()  # the same, for a small request
    BEGUN = auto()  # memory for more of a body
    NEW = auto()  # memory for the start of one


class Waiter:
    """``attempt`` takes the room that it waits for, or returns False."""

    def __init__(self, lane: Lane, attempt: Callable[[], bool]) -> None:
        self.lane, self.attempt = lane, attempt
        self.granted, self.turn = False, anyio.Event()
        try:
            soon: Callable[..., object] = asyncio.get_running_loop().call_soon_threadsafe
        except RuntimeError:
            soon = import_module("trio").lowlevel.current_trio_token().run_sync_soon
        self.wake = partial(soon, self.turn.set)  # room may be given back from any thread


class WaitQueue:
    def __init__(self) -> None:
        self.size = 0
        self.lanes: dict[Lane, OrderedDict[Waiter, None]] = {lane: OrderedDict() for lane in Lane}

    def join(self, waiter: Waiter) -> None:
        self.lanes[waiter.lane][waiter] = None
        self.size += 1

    def leave(self, waiter: Waiter) -> None:
        del self.lanes[waiter.lane][waiter]
        self.size -= 1

    def advance(self) -> None:
        """Let in the front of each lane, for as long as it fits."""
        for waiters in self.lanes.values():
            while waiters and (first := next(iter(waiters))).attempt():
                self.leave(first)
                first.granted = True
                first.wake()
