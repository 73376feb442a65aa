"""What a pixel rule takes: the memory to refuse a bomb on uvicorn, and its time in process."""

import asyncio
import json
import random
import sys
from base64 import b64encode
from io import BytesIO

import httpx
from PIL import Image
from starlette.responses import PlainTextResponse

from benchmarks.costliest import Case, Request, measure
from benchmarks.report import MIB, mib, table
from benchmarks.servers import running
from limits_middleware import Rule

app = PlainTextResponse("ok")
_PATH = "messages[*].content[*].image_url"


def written(image: Image.Image, kind: str) -> bytes:
    image.save(file := BytesIO(), kind)
    return file.getvalue()


def chat(images: list[bytes]) -> bytes:
    urls = [f"data:image/png;base64,{b64encode(image).decode()}" for image in images]
    return json.dumps({"messages": [{"content": [{"image_url": url} for url in urls]}]}).encode()


def bomb() -> None:
    serve = [sys.executable, "-m", "limits_middleware.cli.main", "serve", "benchmarks.images:app"]
    image = written(Image.new("RGB", (12_000, 9_000)), "PNG")
    with running([*serve, "--preset", "openai", "--port", "{port}"]) as server:
        before = server.memory("VmRSS")
        answer = httpx.post(f"{server.url}/v1/chat/completions", content=chat([image]))
        grown = server.memory("VmHWM") - before
    row = (len(image) // 1024, answer.status_code, mib(grown))
    table("A PNG of 12,000 x 9,000", ("KiB", "Status", "RSS growth, MiB"), [row])


def checking(kind: str, side: int) -> tuple[object, ...]:
    noise = Image.frombytes("RGB", (side, side), random.Random(0).randbytes(3 * side * side))
    image = written(noise, kind)
    count = 24 * MIB // len(image)
    request = Request(chat([image] * count))
    seconds = []
    for rule in (Rule(max_bytes="32 MiB"), Rule(max_bytes="32 MiB", max_pixels=10**8)):
        case = Case(kind, {"fields": {_PATH: rule}, "max_body": "40 MiB"}, lambda _: request)
        cpu, _, status = asyncio.run(measure(case, request, runs=15))
        assert status == 200
        seconds.append(cpu)
    added = seconds[1] / seconds[0] - 1
    times = (f"{1000 * cpu:.1f}" for cpu in seconds)
    name = f"{count} {kind} of {len(image) // 1024:,} KiB"
    return name, *times, f"{added:.0%}"


def main() -> None:
    bomb()
    kinds = (("PNG", 1000), ("JPEG", 2000), ("WEBP", 1000), ("JPEG", 600), ("GIF", 1000))
    header = ("Images", "A byte cap, ms", "With a pixel cap, ms", "Added")
    table("32 MiB of base64 images", header, [checking(*kind) for kind in kinds])
