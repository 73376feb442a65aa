"""Getting a refusal to a client that is still sending.

Closing a connection with unread bytes resets it, and many clients then never see the
answer. So the answer goes out at once, but ends only after the rest of the body has been
discarded, within bounds. On HTTP/1 its last byte is kept back until then: a server closes
as soon as the declared length has been sent.
"""

from collections.abc import Awaitable, Callable
from contextlib import suppress
from enum import Enum, auto

import anyio
import anyio.lowlevel
from starlette.types import Receive, Scope, Send

from limits_middleware.asgi.gate import Gate
from limits_middleware.dialects.dialect import Reply
from limits_middleware.loops import within
from limits_middleware.refusal import Refusal

_LINGER = 0.1  # seconds
_MESSAGES_PER_TURN = 64  # a server may hand over thousands without ever yielding


class Upload(Enum):
    ENDED = auto()
    UNASKED = auto()  # the client waits for "100 Continue", which a receive() would send
    GOING = auto()
    TRICKLING = auto()
    GIVEN_UP = auto()  # it has stalled, or the drain is spent

    @classmethod
    def after(cls, refusal: Refusal) -> "Upload":
        """What a client whose body has not ended is doing."""
        return {"idle_timeout": cls.GIVEN_UP, "min_rate": cls.TRICKLING}.get(
            refusal.rule, cls.GOING
        )


async def send_refusal(
    gate: Gate, scope: Scope, receive: Receive, send: Send, reply: Reply, upload: Upload
) -> None:
    start = {"type": "http.response.start", "status": reply.status, "headers": reply.headers}
    with suppress(OSError):  # what send() raises once the client has left
        if upload is Upload.ENDED:
            await send(start)
            await send({"type": "http.response.body", "body": reply.body})
            return
        http1 = scope.get("http_version", "1.1").startswith("1")
        if http1:
            reply.headers.append((b"connection", b"close"))
        await send(start)
        rest = reply.body
        if upload in (Upload.GOING, Upload.TRICKLING):
            first, rest = (rest[:-1], rest[-1:]) if http1 else (rest, b"")
            await send({"type": "http.response.body", "body": first, "more_body": True})
            if await drain(gate, receive, brief=upload is Upload.TRICKLING) is Upload.ENDED:
                await send({"type": "http.response.body", "body": rest})
                return
        await _end_unread(receive, send, rest, ask=upload in (Upload.GOING, Upload.TRICKLING))


async def drain(
    gate: Gate,
    receive: Receive,
    look: Callable[[bytes], Awaitable[None]] | None = None,
    *,
    brief: bool = False,
) -> Upload:
    """Discard the rest of a body. ``look`` sees each chunk."""
    idle = gate.limits.MAX_DRAIN_IDLE_SECONDS
    end = anyio.current_time() + (idle if brief else gate.limits.MAX_DRAIN_SECONDS)
    room = int(gate.process.max_drain)
    messages = 0
    while room > 0 and anyio.current_time() < end:
        # A pause of our own is not the client's silence, and ``within`` doesn't count it.
        message, _ = await within(min(idle, end - anyio.current_time()), receive)
        if message is None:
            break
        if message["type"] != "http.request":
            return Upload.ENDED
        chunk = message.get("body", b"")
        room -= len(chunk)
        if look is not None:
            await look(chunk)
        if not message.get("more_body"):
            return Upload.ENDED
        messages += 1
        if messages % _MESSAGES_PER_TURN == 0:
            await anyio.lowlevel.checkpoint()
    return Upload.GIVEN_UP


async def _end_unread(receive: Receive, send: Send, rest: bytes, *, ask: bool) -> None:
    """hypercorn's last send() blocks for good on a full queue of unread chunks. Keep it moving."""

    async def discard() -> None:
        with discarding:
            if not ask:
                await anyio.sleep(_LINGER)  # only if that send() turns out to be stuck
            while (await receive())["type"] == "http.request":
                await anyio.lowlevel.checkpoint()

    # A scope of its own, so that the task ends normally. A cancelled task's traceback would keep
    # `receive` alive until the next garbage collection, and granian the connection open with it.
    discarding = anyio.CancelScope()
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(discard)
        with suppress(OSError):
            await send({"type": "http.response.body", "body": rest})
        discarding.deadline = anyio.current_time() + (_LINGER if ask else 0)
