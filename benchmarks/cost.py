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

from benchmarks.report import MIB, against, mib, table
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
# In a fresh process, so that no freed memory is there to reuse.
PARSE = """
import json, sys
def memory(field):
    return int(open("/proc/self/status").read().partition(field + ":")[2].split()[0]) * 1024
idle = memory("VmRSS")
with open(sys.argv[1], "rb") as file:
    json.loads(b"".join(list(iter(lambda: file.read(65536), b""))))
print(memory("VmHWM") - idle)
"""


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
    for name, make in SHAPES.items():
        body = json.dumps(make(), ensure_ascii=False, separators=(",", ":")).encode()
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "body").write_bytes(body)
            peak = int(subprocess.check_output([sys.executable, "-c", PARSE, Path(folder, "body")]))
        ratio = estimate(body) / peak
        rows.append([name, mib(len(body)), mib(peak), against(f"{ratio:.2f}×", 0.8 <= ratio <= 3)])
    table("The cost estimate (target: 0.8× to 3×)", ["Body", "MiB", "Peak, MiB", "Estimate"], rows)
