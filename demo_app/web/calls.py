"""What the transports share: reading JSON, and running the service off the event loop."""

import codecs
import json
from collections.abc import Callable
from typing import Any, TypeVar

import anyio
import anyio.to_thread
import orjson
from starlette.types import Scope

from demo_app.operations.base import Result
from demo_app.service import Memory

T = TypeVar("T")

_READER_THREADS = 8


class Calls:
    def __init__(self, memory: Memory) -> None:
        self.memory = memory
        # Waiting writes each hold a thread. There must be more, or none would be told "busy".
        threads = memory.policy.limits.MAX_PENDING_WRITES + 1 + _READER_THREADS
        self._limiter = anyio.CapacityLimiter(threads)

    async def in_thread(self, work: Callable[..., T], *arguments: Any) -> T:
        return await anyio.to_thread.run_sync(work, *arguments, limiter=self._limiter)

    async def run(self, name: str, arguments: object, scope: Scope) -> Result:
        """``scope`` is the one that the middleware admitted."""
        return await self.in_thread(self.memory.run, name, arguments, scope["limits"].clamped)


def parse(admitted: bytes | str) -> Any:
    """The middleware has made sure that this is JSON, or empty."""
    data = admitted.encode() if isinstance(admitted, str) else admitted
    try:
        return orjson.loads(data.removeprefix(codecs.BOM_UTF8) or b"{}")
    except orjson.JSONDecodeError:
        return json.loads(data)  # NaN or a lone surrogate: let validation say where it is
