"""A real Valkey or Redis server on 127.0.0.1, for the benchmarks and the tests."""

import shutil
import signal
import socket
import subprocess
import time
from contextlib import suppress
from typing import Self

from benchmarks.servers import free_port

PROGRAM = shutil.which("valkey-server") or shutil.which("redis-server")
PASSWORD = "s3cret-word"


class StoreServer:
    """It runs inside a ``with`` block, and keeps nothing on disk."""

    def __init__(self, *options: str) -> None:
        self.port = free_port()
        self._options = options
        self.url = f"redis://:{PASSWORD}@127.0.0.1:{self.port}/0"

    def __enter__(self) -> Self:
        self.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.kill()

    def start(self) -> None:
        options = [
            "--bind",
            "127.0.0.1",
            "--port",
            str(self.port),
            "--save",
            "",
            "--requirepass",
            PASSWORD,
        ]
        self._process = subprocess.Popen(
            [PROGRAM or "redis-server", *options, *self._options], stdout=subprocess.DEVNULL
        )
        for _ in range(500):
            with suppress(OSError), socket.create_connection(("127.0.0.1", self.port)):
                return
            time.sleep(0.01)
        raise RuntimeError("the store didn't start")

    def freeze(self) -> None:
        self._process.send_signal(signal.SIGSTOP)

    def thaw(self) -> None:
        self._process.send_signal(signal.SIGCONT)

    def kill(self) -> None:
        self._process.kill()
        self._process.wait()
