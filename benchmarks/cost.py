"""The cost estimate, against the measured peak of joining the chunks and ``json.loads``."""

import asyncio
import base64
import json
import random
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from starlette.types import Message, Receive, Scope, Send

from benchmarks.report import MIB, mib, show, table
from limits_middleware import LimitsMiddleware, Policy

_rng = random.Random(0)
SHAPES: dict[str, Callable[[], Any]] = {
    "ASCII": lambda: ["some words " * 100] * 20_000,
    "CJK": lambda: ["漢字かな" * 100] * 20_000,
    "one emoji in ASCII": lambda: ["x" * (20 * MIB) + "😀"],
    "floats": lambda: [_rng.random() for _ in range(900_000)],
    "integers": lambda: [_rng.randrange(100_000) for _ in range(900_000)],
    "tiny objects": lambda: [{"a": n % 10} for n in range(400_000)],
    "empty arrays": lambda: [[]] * 900_000,
    "base64": lambda: [base64.b64encode(_rng.randbytes(3 * MIB)).decode() for _ in range(5)],
}
# Text that ``auto`` can't scan, and how an app parses it.
UNSCANNED: dict[str, tuple[Callable[[], str], str]] = {
    "a Socket.IO frame of integers": (
        lambda: "421" + _compact(["m", SHAPES["integers"]()]),
        "frame",
    ),
    "a Socket.IO frame of empty arrays": (lambda: "421" + _compact(["m", [[]] * 900_000]), "frame"),
    "a Socket.IO frame with one emoji": (lambda: "421" + _compact(["x" * 9 * MIB + "😀"]), "frame"),
    "JSON Lines of tiny objects": (lambda: '{"a":1,"b":"xy"}\n' * 300_000, "lines"),
    "JSON Lines of prose": (
        lambda: '{"text":"%s"}\n' % ("Some words, and more. " * 9) * 50_000,
        "lines",
    ),
}
# In a fresh process, so that no freed memory is there to reuse.
PARSE = """
import json, sys
def memory(field):
    return int(open("/proc/self/status").read().partition(field + ":")[2].split()[0]) * 1024
idle = memory("VmRSS")
with open(sys.argv[1], "rb") as file:
    read = lambda: b"".join(list(iter(lambda: file.read(65536), b"")))
    if sys.argv[2] == "lines":
        [json.loads(line) for line in read().splitlines()]
    else:
        json.loads(read().decode()[3:] if sys.argv[2] == "frame" else read())
print(memory("VmHWM") - idle)
"""


def _compact(value: object) -> str:
    return json.dumps(value, ensure_ascii=False, separators=(",", ":"))


def estimate(body: bytes) -> int:
    async def app(scope: Scope, receive: Receive, send: Send) -> None:
        pass

    async def receive() -> Message:
        return {"type": "http.request", "body": body}

    async def send(message: Message) -> None:
        raise AssertionError(f"it was refused: {message}")

    scope: Scope = {"type": "http", "method": "POST", "path": "/", "headers": []}
    asyncio.run(LimitsMiddleware(app, Policy(max_body=None))(scope, receive, send))
    return int(scope["limits"].cost)


def main() -> None:
    rows = []
    for name in (*SHAPES, *UNSCANNED):
        text, parse = (
            (UNSCANNED[name][0](), UNSCANNED[name][1])
            if name in UNSCANNED
            else (_compact(SHAPES[name]()), "")
        )
        body = text.encode()
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "body").write_bytes(body)
            peak = int(
                subprocess.check_output([sys.executable, "-c", PARSE, Path(folder, "body"), parse])
            )
        ratio = estimate(body) / peak
        rows.append([name, mib(len(body)), mib(peak), f"{ratio:.2f}×"])
    rows.sort(key=lambda row: row[-1])
    header = ["Body", "MiB", "Peak, MiB", "Estimate"]
    show("All of the bodies", header, rows)
    table("The cost estimate", header, [*rows[:3], rows[-1]])
