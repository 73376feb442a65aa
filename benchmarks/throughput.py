"""Requests per second over uvicorn, with and without the guard, in alternating short rounds."""

import socket
from statistics import median
from time import perf_counter

from benchmarks.report import table
from benchmarks.traffic import guarded

BODY = b'{"fragments":[%b]}' % b",".join([b'{"content":"%b"}' % (b"x" * 493)] * 4) + b" "
REQUEST = b"POST /compile?GUARD HTTP/1.1\r\nHost: a\r\nContent-Type: application/json\r\n"
REQUEST += b"Content-Length: %d\r\n\r\n%b" % (len(BODY), BODY)
CONNECTIONS, ROUNDS, SECONDS = 32, 120, 0.1
GUARDS = {
    b"none": "No guard",
    b"starlette": "Starlette's limiter",
    b"ours": "`LimitsMiddleware`",
    b"protect": "`protect(app)`",
}


def rate(port: int, guard: bytes) -> float:
    """Each connection keeps one request under way, so the server is never idle."""
    request = REQUEST.replace(b"GUARD", guard)
    connections = [socket.create_connection(("127.0.0.1", port)) for _ in range(CONNECTIONS)]
    for connection in connections:
        connection.sendall(request)
    done, start = 0, perf_counter()
    while (passed := perf_counter() - start) < SECONDS:
        for connection in connections:
            answer = connection.recv(4096)
            while not answer.endswith(b"\r\n\r\n4"):
                assert answer.startswith(b"HTTP/1.1 200"), answer
                answer += connection.recv(4096)
            connection.sendall(request)
        done += CONNECTIONS
    for connection in connections:
        with connection:
            connection.recv(4096)  # so that the next round finds the server idle
    return done / passed


def main() -> None:
    with guarded("", "build_switching") as server:
        rounds = [[rate(server.port, guard) for guard in GUARDS] for _ in range(ROUNDS)]
    rows = []
    for index, name in enumerate(GUARDS.values()):
        kept = median(rates[index] / rates[0] for rates in rounds)
        per_second = median(rates[index] for rates in rounds)
        rows.append([name, f"{per_second:,.0f}", f"{kept:.1%}"])
    table("FastAPI on uvicorn, 2 KiB bodies", ["Guard", "Requests a second", "Kept"], rows)
