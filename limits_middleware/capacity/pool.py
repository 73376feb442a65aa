"""An amount that clients share.

A client that already holds some may take more only while it stays within ``share`` of what the
others have left. At 0.75, one client gets 75%, two busy ones settle at 43% each, and there is
always room for a newcomer.
"""

import math
from collections.abc import Hashable
from typing import TypeAlias

ClientKey: TypeAlias = Hashable


class Pool:
    """What is taken from a pool is also taken from the one that it is ``within``.

    An ``elastic`` pool gives any amount to a request that has it to itself, so that nothing is too
    large to run. A ``share`` of 0 allows each client one request. ``overtaking`` is for the queue:
    a client that would hold no more than that may pass one that is first in line and doesn't fit.
    """

    __slots__ = ("by_client", "elastic", "overtaking", "share", "size", "used", "within")

    def __init__(
        self,
        size: float = math.inf,
        *,
        share: float = 1,
        within: "Pool | None" = None,
        elastic: bool = False,
        overtaking: float = math.inf,
    ) -> None:
        self.size = size
        self.share = share
        self.within = within
        self.elastic = elastic
        self.overtaking = overtaking
        self.used = 0
        """It includes what was taken from the pools within this one."""
        self.by_client: dict[ClientKey, int] = {}

    def free(self) -> float:
        free = self.size - self.used
        return free if self.within is None else min(free, self.within.free())

    def needed(self, client: ClientKey, amount: int, own: int = 0) -> float:
        """How much must be free for a request that has ``own`` here to take ``amount`` more."""
        held = self.by_client.get(client, 0)
        if held == own:  # It is the client's only request here, so no share applies.
            return -math.inf if self.elastic and own and len(self.by_client) == 1 else amount
        return (held + amount) / self.share - held if self.share else math.inf

    def fits(self, client: ClientKey, amount: int, own: int = 0) -> bool:
        if self.within is None and self.used + amount <= self.size * self.share:
            return True  # Even if one client held all that is in use, it would be within its share.
        if self.elastic and not self.by_client:
            return True
        return self.needed(client, amount, own) <= self.free()

    def add(self, client: ClientKey, amount: int) -> None:
        """A negative amount returns room. A client that holds nothing is forgotten."""
        by_client = self.by_client
        if not amount:
            return
        if client not in by_client:
            by_client[client] = amount
        elif held := by_client[client] + amount:
            by_client[client] = held
        else:
            del by_client[client]
        self.used += amount
        outer = self.within
        while outer is not None:
            outer.used += amount
            outer = outer.within
