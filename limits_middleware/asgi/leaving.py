"""Noticing that a client has left while its request waits in line."""

import anyio
from starlette.types import Receive


class ClientLeft(Exception):
    pass


async def wait_unless_client_leaves(receive: Receive, turn: anyio.Event) -> None:
    """Raises ClientLeft. The body has ended, so only a disconnect can still come."""
    left = False

    async def watch() -> None:
        nonlocal left
        with watching:
            if left := (await receive())["type"] == "http.disconnect":
                tasks.cancel_scope.cancel()

    watching = anyio.CancelScope()  # drain.py says why it has a scope of its own
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(watch)
        await turn.wait()
        watching.cancel()
    if left:
        raise ClientLeft
