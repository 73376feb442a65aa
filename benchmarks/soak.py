"""`make soak`: mixed legal and oversized traffic against the demo, on three servers.

Behind nginx there are two replicas, a quota store that is restarted midway, reloads of the policy
and a greedy client. It fails on a 500, an oversized request that gets in, a polite request that is
refused, a lost acknowledged write, or growth in memory, descriptors or temporary files.
"""

import argparse
import asyncio
import gzip
import json
import random
import signal
import sys
import tempfile
from collections import Counter
from collections.abc import AsyncIterator, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from statistics import median
from time import monotonic
from typing import Any, NamedTuple

import httpx
import psutil
from websockets.asyncio.client import connect

from benchmarks.clients import GREEDY, ask, request
from benchmarks.redis_server import StoreServer
from benchmarks.report import MIB, mib, table
from benchmarks.servers import Server, asgi, free_port, running
from demo_app.errors import Problem
from demo_app.service import Memory

NGINX = """
daemon off; pid {folder}/nginx.pid; error_log stderr;
events {{}}
http {{
    access_log off;
    client_body_temp_path {folder}/n; proxy_temp_path {folder}/n; fastcgi_temp_path {folder}/n;
    uwsgi_temp_path {folder}/n; scgi_temp_path {folder}/n;
    map $http_upgrade $connection_upgrade {{ default upgrade; "" close; }}
    map $status $close_after {{ default ""; ~^(400|408|413|415|422|429|503)$ close; }}
    upstream replicas {{ server 127.0.0.1:{one}; server 127.0.0.1:{other}; }}
    server {{
        add_header Connection $close_after always;
        listen 127.0.0.1:{port};
        client_max_body_size 0;
        location / {{
            proxy_pass http://replicas;
            proxy_set_header Host $http_host;
            proxy_set_header X-Forwarded-For $remote_addr;
            proxy_http_version 1.1;
            proxy_request_buffering off;
            proxy_buffering off;
            proxy_set_header Upgrade $http_upgrade;
            proxy_set_header Connection $connection_upgrade;
        }}
    }}
}}
"""
CLIENTS = 6
WARM_UP_ROUNDS = 20
MEMORY_SLACK = 1.1
DESCRIPTOR_SLACK = 6
ROUNDS = 30
RELOAD_EVERY = 5


class Sample(NamedTuple):
    rss: float
    descriptors: float
    temporary: float


def compiling(*fragments: Any) -> bytes:
    return json.dumps({"query": "q", "token_budget": 10**7, "fragments": fragments}).encode()


def tool_call(size: int) -> bytes:
    params = {"arguments": {"fact": "x" * size}, "name": "remember"}
    return json.dumps(
        {"jsonrpc": "2.0", "method": "tools/call", "params": params, "id": 1}
    ).encode()


IMAGE = {"media": {"mime": "image/png", "bytes_b64": "A" * 4 * MIB}}
# A name, the path, the body, and what its answer must contain.
REQUESTS = [
    ("legal recall", "/recall", b'{"query":"writer 3"}', b"memories"),
    ("legal 8 MiB", "/compile_context", compiling(IMAGE, IMAGE), b"insights"),
    ("legal tool call", "/mcp", tool_call(9), b'"isError":false'),
    ("legal import", "/import", b'{"fact":"Imported"}\n' * 100, b'"imported":100'),
    ("long fact", "/remember", b'{"fact":"%b"}' % (b"x" * 5 * MIB), b"MAX_FACT_BYTES"),
    ("over max_body", "/recall", b" " * 12 * MIB, b"DEFAULT_MAX_BODY"),
    ("flood", "/compile_context", compiling({"metadata": [[]] * MIB}), b"MAX_METADATA_BYTES"),
    ("nesting", "/recall", b'{"a":' + b"[" * 10_000, b"DEFAULT_MAX_DEPTH"),
    ("gzip bomb", "/recall", gzip.compress(b" " * 100 * MIB), b"DEFAULT_MAX_BODY"),
    ("long tool call", "/mcp", tool_call(6 * MIB), b"MAX_FACT_BYTES"),
]


class Traffic:
    def __init__(self, front: Server, http2: bool) -> None:
        self.front = front
        self.http2 = http2
        self.acknowledged: list[str] = []
        self.faults: Counter[str] = Counter()
        self.slowest: dict[str, float] = {}
        self.requests = 0
        self.greedy: Counter[int] = Counter()

    async def warm_up(self) -> None:
        """The allocator keeps an arena for each thread, and each grows to its costliest request."""
        _, path, body, _ = REQUESTS[1]
        async with httpx.AsyncClient(base_url=self.front.url, timeout=60) as http:
            for _ in range(WARM_UP_ROUNDS):
                await asyncio.gather(*(http.post(path, content=body) for _ in range(CLIENTS)))

    async def client(self, number: int, end: float) -> None:
        rng = random.Random(number)
        address = f"127.0.1.{1 + number % CLIENTS}"
        transport = httpx.AsyncHTTPTransport(
            http1=not self.http2, http2=self.http2, local_address=address
        )
        async with httpx.AsyncClient(
            base_url=self.front.url, timeout=60, transport=transport
        ) as http:
            while (started := monotonic()) < end:
                self.requests += 1
                name, path, body, expected = rng.choice(REQUESTS)
                try:
                    roll = rng.random()
                    if roll < 0.3:
                        name = "write"
                        fact = {"fact": f"Writer{number} notes item {self.requests}"}
                        self.acknowledged.append(
                            (await http.post("/remember", json=fact)).json()["id"]
                        )
                    elif roll < 0.36:
                        name = "abandoned or WebSocket"
                        await (self._abandon() if roll < 0.33 else self._converse())
                    else:
                        headers = {
                            "content-type": "application/json",
                            "accept": "application/json, text/event-stream",
                        }
                        headers |= {"content-encoding": "gzip"} if "gzip" in name else {}
                        answer = await http.post(
                            path, content=_chunks(body) if roll < 0.68 else body, headers=headers
                        )
                        if expected not in answer.content:
                            self.faults[f"{name}: {answer.status_code}"] += 1
                except Exception as error:
                    self.faults[f"{name}: {type(error).__name__}"] += 1
                self.slowest[name] = max(self.slowest.get(name, 0), monotonic() - started)
                await asyncio.sleep(0.05)  # which keeps it within its quota

    async def be_greedy(self, end: float) -> None:
        """From one address: large requests, uploads that stall, and more than its quota."""

        async def pester(data: bytes, pause: float) -> None:
            while True:
                self.greedy[await ask(self.front, GREEDY, data)] += 1
                await asyncio.sleep(pause)

        large, small = (
            request(path, body).replace(b"Host: a", b"Host: localhost", 1)
            for _, path, body, _ in (REQUESTS[1], REQUESTS[0])
        )
        jobs = [(large, 1.0)] * 4 + [(large[:-1], 1.0)] * 60 + [(small, 0.1)] * 10
        with suppress(TimeoutError):
            async with asyncio.timeout(end - monotonic()):
                await asyncio.gather(*(pester(*job) for job in jobs))

    async def _abandon(self) -> None:
        _, writer = await asyncio.open_connection("127.0.0.1", self.front.port)
        writer.write(
            b"POST /compile_context HTTP/1.1\r\nHost: localhost\r\nContent-Length: 9000000\r\n\r\n"
        )
        writer.write(REQUESTS[1][2][: 3 * MIB])
        await writer.drain()
        writer.close()

    async def _converse(self) -> None:
        async with connect(f"ws://127.0.0.1:{self.front.port}/ws", proxy=None) as socket:
            for size, expected in ((2 * MIB, "MAX_FACT_BYTES"), (9, "result")):
                await socket.send(
                    json.dumps({"method": "remember", "params": {"fact": "x" * size}, "id": 1})
                )
                assert expected in str(await asyncio.wait_for(socket.recv(), 60))


async def _chunks(body: bytes) -> AsyncIterator[bytes]:
    for start in range(0, len(body), 2**16):
        yield body[start : start + 2**16]


class Deployment(NamedTuple):
    front: Server
    backends: list[Server]
    store: StoreServer | None = None


def sample(servers: list[Server]) -> Sample:
    rss = 0
    links = []
    for parent in (psutil.Process(server.process.pid) for server in servers):
        for process in (parent, *parent.children(recursive=True)):
            rss += process.memory_info().rss
            for descriptor in Path(f"/proc/{process.pid}/fd").iterdir():
                with suppress(OSError):
                    links.append(str(descriptor.readlink()))
    return Sample(rss, len(links), sum(link.endswith("(deleted)") for link in links))


async def disturb(deployment: Deployment, store: StoreServer, number: int, seconds: float) -> None:
    """In the middle of a round, so that requests are under way."""
    await asyncio.sleep(seconds / 3)
    if number == ROUNDS // 2:
        store.kill()
        await asyncio.sleep(seconds / 3)
        await asyncio.to_thread(store.start)
    elif number % RELOAD_EVERY == 1:
        for backend in deployment.backends:
            backend.process.send_signal(signal.SIGHUP)


async def drive(traffic: Traffic, deployment: Deployment, seconds: float) -> list[Sample]:
    """Samples are taken between the rounds, when nothing is under way."""
    await traffic.warm_up()
    samples = []
    for number in range(ROUNDS):
        end = monotonic() + seconds / ROUNDS
        work = [traffic.client(number * CLIENTS + n, end) for n in range(CLIENTS)]
        store = deployment.store
        if store:
            work += [traffic.be_greedy(end), disturb(deployment, store, number, seconds / ROUNDS)]
        await asyncio.gather(*work)
        await asyncio.sleep(0.5)
        samples.append(sample(deployment.backends))
    return samples


@contextmanager
def deployed(kind: str, folder: Path) -> Iterator[Deployment]:
    db = str(folder / "memory.db")
    with ExitStack() as stack:
        if kind == "nginx":
            store = stack.enter_context(StoreServer())
            port = free_port()
            command = asgi("uvicorn", "benchmarks.soak_app:build", "--factory")
            env = {"STORE": db, "QUOTA_STORE": store.url}
            one, other = replicas = [stack.enter_context(running(command, env)) for _ in range(2)]
            config = folder / "nginx.conf"
            config.write_text(
                NGINX.format(folder=folder, port=port, one=one.port, other=other.port)
            )
            yield Deployment(
                stack.enter_context(running(["nginx", "-c", config], port=port)), replicas, store
            )
        else:
            app = "demo_app.web.app:from_environment"
            command = asgi(kind, app, "--factory") if kind == "granian" else asgi(kind, f"{app}()")
            backend = stack.enter_context(running(command, {"LIMITS_DEMO": json.dumps({"db": db})}))
            yield Deployment(backend, [backend])


def faults_of(deployment: Deployment, traffic: Traffic) -> Iterator[str]:
    """That includes a disturbance which didn't take place, since the soak would then prove less."""
    for backend in deployment.backends:
        if "Traceback" in backend.log:
            print(backend.log[backend.log.index("Traceback") :][:4000], file=sys.stderr)
            yield "a traceback in the log"
        if deployment.store is not None:
            if "the quota store is back" not in backend.log:
                yield "the store was not missed, or not found again"
            in_force = httpx.post(f"{backend.url}/generation", content=b" " * 99).json()["max"]
            if in_force != 1 + ROUNDS // RELOAD_EVERY:
                yield "a reload was lost"
    if deployment.store is not None and not (traffic.greedy[429] and traffic.greedy[503]):
        yield f"the greedy client was not held back in both ways: {dict(traffic.greedy)}"
    yield from (f"the greedy client got {s}" for s in traffic.greedy if s >= 500 and s != 503)


def soak(kind: str, seconds: float) -> tuple[list[str], bool]:
    with tempfile.TemporaryDirectory() as folder:
        with deployed(kind, Path(folder)) as deployment:
            traffic = Traffic(deployment.front, http2=kind == "hypercorn")
            samples = asyncio.run(drive(traffic, deployment, seconds))
            traffic.faults.update(faults_of(deployment, traffic))
            for backend in deployment.backends:
                backend.kill()
        with Memory(Path(folder, "memory.db")) as memory:
            for fact in traffic.acknowledged:
                try:
                    memory.retrieve_source(handle=fact)
                except Problem:
                    traffic.faults["lost writes"] += 1
    middle, last = (
        Sample(*map(median, zip(*part, strict=True))) for part in (samples[10:20], samples[20:])
    )
    bounds = (middle.rss * MEMORY_SLACK, middle.descriptors + DESCRIPTOR_SLACK, middle.temporary)
    traffic.faults.update(
        f"{n} grew" for n, now, most in zip(Sample._fields, last, bounds, strict=True) if now > most
    )
    for fault, count in traffic.faults.items():
        print(f"{kind}: {fault} × {count}", file=sys.stderr)
    refused = traffic.greedy[429] + traffic.greedy[503]
    counts = (
        round(seconds),
        traffic.requests,
        len(traffic.acknowledged),
        refused,
        traffic.faults.total(),
    )
    slowest = f"{max(traffic.slowest.values()):.1f}"
    return [
        kind,
        *(f"{n:,}" for n in counts),
        slowest,
        mib(middle.rss),
        mib(last.rss),
    ], not traffic.faults


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    for kind, default in {"nginx": 600, "granian": 60, "hypercorn": 60}.items():
        parser.add_argument(f"--{kind}", type=float, default=default, metavar="SECONDS")
    results = [
        soak(kind, seconds) for kind, seconds in vars(parser.parse_args()).items() if seconds
    ]
    header = ["Server", "Seconds", "Polite requests", "Writes", "Greedy ones refused", "Faults"]
    header += ["Slowest, s", "RSS in the middle, MiB", "At the end"]
    table("Soak", header, (row for row, _ in results))
    sys.exit(not all(passed for _, passed in results))
