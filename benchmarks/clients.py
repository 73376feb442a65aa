"""A light HTTP client for many requests. A client is told from another by its loopback address."""

import asyncio
import json
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Self

from benchmarks.servers import Server, asgi, running

POLITE = "127.0.0.2"
GREEDY = "127.0.0.3"
THIRD = "127.0.0.4"
_IP_BIND_ADDRESS_NO_PORT = 24


@contextmanager
def busy_app(guard: str, *flags: str, **settings: object) -> Iterator[Server]:
    command = asgi("uvicorn", "benchmarks.busy_app:build", "--factory", *flags)
    with running(command, {"GUARD": guard, "SETTINGS": json.dumps(settings)}) as server:
        yield server
        server.kill()  # it would wait for its endless streams


def request(path: str, body: bytes, *headers: bytes) -> bytes:
    lines = (b"POST %b HTTP/1.1" % path.encode(), b"Host: a", b"Content-Length: %d" % len(body))
    return b"\r\n".join((*lines, *headers, b"", body))


class Connection:
    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader = reader
        self._writer = writer

    @classmethod
    async def open(cls, server: Server, address: str) -> Self:
        own = socket.socket()
        try:
            # Else bind() searches past every port that an earlier run has left in TIME_WAIT.
            own.setsockopt(socket.IPPROTO_IP, _IP_BIND_ADDRESS_NO_PORT, 1)
            own.setblocking(False)
            own.bind((address, 0))
            await asyncio.get_running_loop().sock_connect(own, ("127.0.0.1", server.port))
        except BaseException:
            own.close()
            raise
        return cls(*await asyncio.open_connection(sock=own))

    async def send(self, data: bytes) -> None:
        for start in range(0, len(data), 2**18):
            self._writer.write(data[start : start + 2**18])
            await self._writer.drain()

    async def ask(self, data: bytes) -> int:
        """The answer's status, once it has ended; 0 if the connection broke."""
        try:
            await self.send(data)
            head = (await self._reader.readuntil(b"\r\n\r\n")).lower()
            length = head.partition(b"content-length: ")[2].partition(b"\r")[0]
            if length:
                await self._reader.readexactly(int(length))
            elif b"connection: close" not in head:
                await self._reader.readuntil(b"0\r\n\r\n")  # It is the last of its chunks.
                length = b"0"
            while not length and await self._reader.read(2**16):
                pass
        except (OSError, asyncio.IncompleteReadError):
            return 0
        return int(head.split()[1])

    def close(self) -> None:
        self._writer.transport.abort()


async def ask(server: Server, address: str, data: bytes) -> int:
    """One request, on a connection of its own."""
    connection = await Connection.open(server, address)
    try:
        return await connection.ask(data)
    finally:
        connection.close()
