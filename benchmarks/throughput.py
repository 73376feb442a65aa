"""Requests per second over uvicorn, with and without the guard, in alternating short rounds."""

import socket
from statistics import median
from time import perf_counter

from benchmarks.report import against, table
from benchmarks.traffic import guarded

BODY = b'{"fragments":[%b]}' % b",".join([b'{"content":"%b"}' % (b"x" * 493)] * 4) + b" "
REQUEST = b"POST /compile HTTP/1.1\r\nHost: a\r\nContent-Type: application/json\r\n"
REQUEST += b"Content-Length: %d\r\n\r\n%b" % (len(BODY), BODY)
CONNECTIONS, ROUNDS, PAIRS, SECONDS = 32, 12, 4, 0.4


def rate(port: int) -> float:
    """Each connection keeps one request under way, so the server is never idle."""
    connections = [socket.create_connection(("127.0.0.1", port)) for _ in range(CONNECTIONS)]
    for connection in connections:
        connection.sendall(REQUEST)
    done, start = 0, perf_counter()
    while (passed := perf_counter() - start) < SECONDS:
        for connection in connections:
            answer = connection.recv(4096)
            while not answer.endswith(b"\r\n\r\n4"):
                assert answer.startswith(b"HTTP/1.1 200"), answer
                answer += connection.recv(4096)
            connection.sendall(REQUEST)
        done += CONNECTIONS
    for connection in connections:
        connection.close()
    return done / passed


def main() -> None:
    rounds: list[tuple[float, float]] = []
    for _ in range(PAIRS):  # two processes of the same app differ by a few percent
        with guarded("none") as bare, guarded("ours") as ours:
            rounds += [(rate(bare.port), rate(ours.port)) for _ in range(ROUNDS)]
    kept = median(with_guard / without for without, with_guard in rounds)
    row = [f"{median(rates):,.0f}" for rates in zip(*rounds, strict=True)]
    header = ["Unguarded", "Guarded", "Kept", "Target"]
    table(
        "Requests per second, FastAPI, 2 KiB bodies",
        header,
        [[*row, against(f"{kept:.1%}", kept >= 0.95), "95%"]],
    )
