"""The costliest inputs that we can devise for each parser: the guard's own CPU, in process.

Each is sent plain at one size and at ten times that, and then as the largest that the default
limits let through or that 64 KiB of gzip can carry. A figure is the least of three runs.
"""

import asyncio
import gzip
import logging
import sys
from base64 import b64encode
from collections.abc import Callable
from dataclasses import dataclass, field
from importlib import import_module
from time import perf_counter, process_time
from typing import Any

from starlette.types import Message, Receive, Scope, Send

from benchmarks.report import MIB, show, table, worst_of
from limits_middleware import ENGINE, LimitsMiddleware, Policy, RoutePolicy, Rule

WIRE = 64 * 1024
CLAMP = Rule(clamp_max=10)
MULTIPART = (b"content-type", b"multipart/form-data; boundary=B")
URLENCODED = (b"content-type", b"application/x-www-form-urlencoded")
CALL = b'{"method":"tools/call","params":{"name":"t","arguments":{%b}},"id":1}'
MCP: dict[str, Any] = {"tools": {"t": {"n": CLAMP}}}
FORM: dict[str, Any] = {"format": "form", "fields": {"*": Rule(max_chars="10 MiB")}}
IMAGE: dict[str, Any] = {"fields": {"*": Rule(max_pixels=99, only_images=False)}}
GIF_COMMENT = b"GIF89a\1\0\1\0\0\0\0!\xfe"
zstd = import_module("compression.zstd" if sys.version_info >= (3, 14) else "backports.zstd")


@dataclass
class Request:
    body: bytes = b""
    headers: list[tuple[bytes, bytes]] = field(default_factory=list)
    query: bytes = b""
    path: str = "/x"


@dataclass
class Case:
    name: str
    settings: dict[str, Any]
    make: Callable[[int], Request]
    """Makes the input at about that many bytes."""
    in_body: bool = True
    match: str = "/x"


def fill(unit: bytes, size: int) -> bytes:
    return unit * max(size // len(unit), 1)


def body(frame: bytes, unit: bytes, *headers: tuple[bytes, bytes]) -> Callable[[int], Request]:
    return lambda size: Request(frame % fill(unit, size), list(headers))


def parts(disposition: bytes, value: bytes = b"") -> Callable[[int], Request]:
    part = b'--B\r\nContent-Disposition: form-data; name="f"%b\r\n\r\n%b\r\n' % (disposition, value)
    return body(b"%b--B--\r\n", part, MULTIPART)


def encoded(start: bytes, unit: bytes) -> Callable[[int], Request]:
    return lambda size: Request(b'{"a":"%b"}' % b64encode(start + fill(unit, size * 3 // 4)))


def coded(coding: bytes, member: bytes) -> Callable[[int], Request]:
    return body(b"%b", member, (b"content-encoding", coding))


def mirrored(size: int) -> Request:
    headers = [(b"mcp-param-%d" % n, b"%d" % (n + 99)) for n in range(size // 50)]
    return Request(CALL % (fill(b'"n":11,', size // 2) + b'"z":0'), headers)


def charsets(size: int) -> Request:
    return Request(
        b"{}",
        [(b"content-type", b"a/b" + b"".join(b";charset=x%d" % n for n in range(size // 14)))],
    )


CASES = [
    Case("JSON: tiny values", {}, body(b"[%b0]", b"[],")),
    Case("JSON: escapes in keys", {}, body(b'{%b"a":0}', b'"' + b"\\u00e9" * 99 + b'":0,')),
    Case(
        "JSON: UTF-16",
        {"format": "json"},
        lambda n: Request(('["%s"]' % ("漢" * (n // 2))).encode("utf-16")),
    ),
    Case(
        "JSON: a clamped key, repeated", {"fields": {"n": CLAMP}}, body(b'{%b"z":0}', b'"n":"1_1",')
    ),
    Case(
        "JSON: clamped keys to clip",
        {"fields": {"*": CLAMP}},
        body(b'{%b"z":0}', b'"' + "é".encode() * 40 + b'":11,'),
    ),
    Case("unreadable text", {}, body(b"42%b", b'[,\x01:"\xf0')),
    Case("MCP: arguments with JSON inside", MCP, body(CALL % b'%b"z":0', b'"a":"[]",')),
    Case("MCP: escapes with JSON inside", MCP, body(CALL % b'"a":"[%b0]"', b'\\"\\\\n\\",')),
    Case("MCP: a batch", MCP, body(b"[%b0]", CALL % b'"n":11' + b",")),
    Case("MCP: a repeated id", MCP, body(b'{%b"z":0}', b'"id":1,')),
    Case("MCP: mirrored arguments", MCP, mirrored, in_body=False),
    Case("multipart: escaped quotes", FORM, parts(b"; x=" + b'\\"' * 4000)),
    Case("multipart: a quoted string of them", FORM, parts(b'; x="' + b'\\"' * 4000 + b'"')),
    Case("multipart: many headers", {}, parts(b"\r\na:b" * 1500)),
    Case(
        "multipart: many charsets",
        FORM,
        parts(b"\r\nContent-Type: a" + b"".join(b";charset=%d" % n for n in range(600))),
    ),
    Case("multipart: near boundaries", FORM, parts(b"", b"\r\n--" * 2600)),
    Case("multipart: empty parts", FORM, parts(b"")),
    Case("urlencoded: escapes", FORM, body(b"a=%b", b"%%%41%e9", URLENCODED)),
    Case("urlencoded: escaped names", FORM, body(b"%b", b"%41" * 3400 + b"=&", URLENCODED)),
    Case("urlencoded: separators", {}, body(b"%b", b"&", URLENCODED)),
    Case("image: tiny JPEG segments", IMAGE, encoded(b"\xff\xd8", b"\xff\xfe\0\2")),
    Case("image: short GIF blocks", IMAGE, encoded(GIF_COMMENT, b"\x7f" * 128)),
    Case("image: escapes in base64", IMAGE, body(b'{"a":"%b"}', b"\\n\\u00e9")),
    Case("image: many that are empty", IMAGE, body(b'{%b"z":""}', b'"a":"",')),
    Case("deflate: empty members", {}, coded(b"deflate", b"\x03\x00"), in_body=False),
    Case("gzip: small members", {}, coded(b"gzip", gzip.compress(b" " * 64)), in_body=False),
    Case("zstd: empty frames", {}, coded(b"zstd", zstd.compress(b"")), in_body=False),
    Case(
        "br: a full window",
        {},
        lambda n: Request(
            bytes.fromhex("9f9cffff00a440b6e2b240aaeeff03"), [(b"content-encoding", b"br")]
        ),
        in_body=False,
    ),
    Case(
        "query: empty fields",
        {"query": {"*": Rule(max_chars=9)}},
        lambda n: Request(query=fill(b"a&", n)),
        in_body=False,
    ),
    Case(
        "query: clamps",
        {"query": {"*": CLAMP}},
        lambda n: Request(query=fill(b"a=11&", n)),
        in_body=False,
    ),
    Case("headers: made-up charsets", {"format": "json"}, charsets, in_body=False),
    Case(
        "path: three parameters in a segment",
        {},
        lambda n: Request(path="/" + "a-" * (n // 2)),
        in_body=False,
        match="/{a}-{b}-{c}.json",
    ),
]


async def measure(case: Case, request: Request, runs: int = 3) -> tuple[float, float, int]:
    """The CPU seconds, the longest that the loop was kept, and the status."""

    async def app(scope: Scope, receive: Receive, send: Send) -> None:
        await send({"type": "http.response.start", "status": 200})

    async def receive() -> Message:
        return {
            "type": "http.request",
            "body": chunks.pop() if chunks else b"",
            "more_body": bool(chunks),
        }

    async def send(message: Message) -> None:
        statuses.append(message.get("status", 0))

    policy = Policy([RoutePolicy(case.match, **case.settings)], spool_after="1 GiB")
    guarded = LimitsMiddleware(app, policy)
    results = []
    for _ in range(runs):
        chunks = [request.body[at : at + 4 * WIRE] for at in range(0, len(request.body), 4 * WIRE)][
            ::-1
        ]
        statuses: list[int] = []
        scope = {"type": "http", "method": "POST", "path": request.path}
        scope |= {"headers": request.headers, "query_string": request.query}  # type: ignore[dict-item]
        started = process_time()
        longest = 0.0
        task = asyncio.create_task(guarded(scope, receive, send))
        while not task.done():
            before = perf_counter()
            await asyncio.sleep(0)
            longest = max(longest, perf_counter() - before)
        await task
        results.append((process_time() - started, longest, statuses[0]))
    return min(cpu for cpu, _, _ in results), min(kept for _, kept, _ in results), results[0][2]


def costliest_on_the_wire(case: Case) -> Request:
    if not case.in_body:
        return case.make(WIRE - 100)
    size = 10 * MIB - 200
    while len(zipped := gzip.compress((plain := case.make(size)).body)) > WIRE:
        size = size * WIRE // len(zipped) * 9 // 10
    return Request(zipped, [*plain.headers, (b"content-encoding", b"gzip")])


def main() -> None:
    logging.disable()
    rows: list[list[object]] = []
    for case in CASES:
        size = 10 * WIRE // 8 if case.in_body else WIRE // 10
        requests = (case.make(size), case.make(10 * size), costliest_on_the_wire(case))
        (less, *_), (more, *_), (most, _, status) = runs = [
            asyncio.run(measure(case, r)) for r in requests
        ]
        kept = max(longest for _, longest, _ in runs)
        rows.append(
            [
                case.name,
                f"{1000 * less:.1f}",
                f"{1000 * more:.1f}",
                f"{more / less:.1f}×",
                f"{1000 * most:.0f}",
                status,
                f"{1000 * kept:.0f}",
            ]
        )
    header = [
        "Input",
        "CPU, ms",
        "At 10×",
        "Growth",
        "64 KiB on the wire, ms",
        "Status",
        "Loop kept, ms",
    ]
    show("All of the inputs", header, rows)
    table(f"The costliest inputs, with the {ENGINE} scanner", header, worst_of(rows, 3, 4, 6))
