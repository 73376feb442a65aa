"""Bursts of requests that each take 60 MiB, with max_memory = "512 MiB" and no cost written.

A known route has had three requests, one after another. The peak is the kernel's own count.
"""

import asyncio
import io
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache, partial
from time import perf_counter

from PIL import Image

from benchmarks.clients import GREEDY, ask, request
from benchmarks.report import MIB, mib, table
from benchmarks.servers import Server, asgi, running
from limits_middleware.load.client import Target
from limits_middleware.load.watch import Sampler, probe

BURST = 40
HANDLERS = {
    "/thread": "allocates in a thread",
    "/late": "allocates late, in an async handler",
    "/unzip": "unzips an upload of 60 KiB",
    "/decode": "decodes a PNG of 50 KiB",
}


@contextmanager
def hungry_app(guard: str) -> Iterator[Server]:
    command = asgi("uvicorn", "benchmarks.hungry_app:app")
    with running(command, {"GUARD": guard, "MAX_MEMORY": "512 MiB"}) as server:
        yield server


@cache
def request_for(path: str) -> bytes:
    if path == "/unzip":
        content = zlib.compress(b"x" * (60 * MIB))
    elif path == "/decode":
        Image.new("RGB", (3966, 3966), "teal").save(file := io.BytesIO(), "PNG")
        content = file.getvalue()
    else:
        return request(path, b"")
    part = (
        b'--b\r\nContent-Disposition: form-data; name="file"; filename="a"\r\n\r\n%b\r\n--b--\r\n'
    )
    return request(path, part % content, b"Content-Type: multipart/form-data; boundary=b")


def at_once(server: Server, paths: list[str]) -> list[int]:
    async def send() -> list[int]:
        return await asyncio.gather(*(ask(server, GREEDY, data) for data in requests))

    requests = [*map(request_for, paths)]
    return asyncio.run(send())


def burst(server: Server, paths: list[str]) -> list[str]:
    """How many were served, the peak, the seconds for all, and the slowest probe."""
    started = perf_counter()
    with Sampler(partial(probe, Target("127.0.0.1", server.port), "/health")) as probes:
        served = at_once(server, paths).count(200)
    seconds, peak = perf_counter() - started, server.memory("VmHWM")
    return [f"{served} of {len(paths)}", mib(peak), f"{seconds:.1f}", f"{max(probes.samples):.2f}"]


def main() -> None:
    rows = []
    for path, name in HANDLERS.items():
        request_for(path)
        for guard, warm, which in (("none", 0, "bare"), ("ours", 3, "known"), ("ours", 0, "new")):
            with hungry_app(guard) as server:
                for _ in range(warm):
                    assert at_once(server, [path]) == [200]
                rows.append([name, which, *burst(server, [path] * BURST)])
    with hungry_app("ours") as server:
        assert at_once(server, ["/cache"]) == [200]
        rows.append(["each of those, beside a cache of 600 MiB", "new"])
        rows[-1] += burst(server, [*HANDLERS] * 5)
    header = ["The handler", "Route", "Served", "Peak RSS, MiB", "Seconds", "Slowest probe, s"]
    table("Hungry handlers", header, rows)
