"""Finding out whether a client has left, without taking any message from the app."""

from collections import deque
from contextlib import suppress

import anyio
from starlette.types import Message, Receive

from limits_middleware.loops import start_task


class ClientLeft(Exception):
    """The client went away before its request ran, so there is nobody to answer."""


class Listener:
    """It stands in for the server's ``receive``, which only one task may call at a time."""

    def __init__(self, receive: Receive) -> None:
        self._receive = receive
        self.has_left = False
        self._kept: deque[Message] = deque()
        self._readers = 0
        self._watching: anyio.CancelScope | None = None
        self._arrived: anyio.Event | None = None
        """It is there while we are in the server's ``receive``."""
        self._is_stopped = False

    async def receive(self) -> Message:
        while self._arrived is not None and not self._kept:
            await self._arrived.wait()
        if self._kept:
            # The disconnect stays, for whoever else asks.
            return self._kept[0] if self.has_left and len(self._kept) == 1 else self._kept.popleft()
        self._readers += 1
        try:
            message = await self._receive()
        finally:
            self._readers -= 1
        self.has_left |= message["type"] == "http.disconnect"
        return message

    async def watch(self) -> None:
        """Raises ClientLeft. It returns if the app is listening, or has much left to read."""
        while not (self.has_left or self._readers or self._arrived or self._is_mid_body()):
            arrived = self._arrived = anyio.Event()
            try:
                message = await self._receive()
                self._kept.append(message)
                self.has_left = message["type"] == "http.disconnect"
            finally:
                self._arrived = None
                arrived.set()
        if self.has_left:
            raise ClientLeft

    def _is_mid_body(self) -> bool:
        """Some servers send the end of a body by itself, so we keep up to two pieces of it."""
        return len(self._kept) > 2 or (
            len(self._kept) == 2 and self._kept[1].get("more_body", False)
        )

    async def store(self) -> None:
        """There is nothing to store while a request waits before its body is read."""

    def watch_in_the_background(self) -> None:
        if not (self._watching or self._readers or self.has_left):
            start_task(self._watch_until_stopped)

    async def _watch_until_stopped(self) -> None:
        if self._is_stopped or self._watching:
            return
        # If the server's receive fails, the app will meet the same failure when it asks.
        with anyio.CancelScope() as self._watching, suppress(Exception):
            await self.watch()
        self._watching = None

    def stop(self) -> None:
        self._is_stopped = True
        if self._watching is not None:
            self._watching.cancel()
