"""Real servers on 127.0.0.1, for the benchmarks and the tests. Each is stopped by its own id."""

import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).parent.parent
_COMMANDS = {
    "uvicorn": "uvicorn --no-access-log --backlog 4096 --port {port}",
    "granian": "granian --interface asgi --host 127.0.0.1 --port {port}",
    "gunicorn": "gunicorn --worker-class asgi --bind 127.0.0.1:{port}",
    "daphne": "daphne --bind 127.0.0.1 --port {port}",
    "hypercorn": "hypercorn --bind 127.0.0.1:{port}",
}


@dataclass(frozen=True)
class Server:
    process: "subprocess.Popen[bytes]"
    port: int
    log_path: Path

    @property
    def url(self) -> str:
        return f"http://127.0.0.1:{self.port}"

    @property
    def log(self) -> str:
        return self.log_path.read_text(errors="replace")

    def memory(self, field: str) -> int:
        """VmRSS, or the peak that the kernel has seen, VmHWM."""
        status = Path(f"/proc/{self.process.pid}/status").read_text()
        return int(status.partition(f"{field}:")[2].split()[0]) * 1024

    def kill(self) -> None:
        """With its workers: it leads a process group of its own."""
        with suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return int(listener.getsockname()[1])


@contextmanager
def running(
    command: Sequence[object], env: Mapping[str, str] | None = None, cwd: Path = ROOT, port: int = 0
) -> Iterator[Server]:
    """``{port}`` in the command is filled in. This waits until the server answers HTTP."""
    port = port or free_port()
    arguments = [str(part).replace("{port}", str(port)) for part in command]
    with (
        tempfile.NamedTemporaryFile(prefix="server-log-") as log,
        tempfile.TemporaryDirectory(prefix="server-state-") as state,
    ):
        process = subprocess.Popen(
            arguments,
            stdout=log,
            stderr=log,
            cwd=cwd,
            env={**os.environ, "XDG_STATE_HOME": state, **(env or {})},
            start_new_session=True,
        )
        server = Server(process, port, Path(log.name))
        try:
            deadline = time.monotonic() + 60
            while not _answers(port):
                if process.poll() is not None or time.monotonic() > deadline:
                    raise RuntimeError(f"{arguments} didn't start:\n{server.log}")
                time.sleep(0.05)
            yield server
        finally:
            process.terminate()
            with suppress(subprocess.TimeoutExpired):
                process.wait(3)
            server.kill()


def _answers(port: int) -> bool:
    with suppress(OSError), socket.create_connection(("127.0.0.1", port), timeout=30) as connection:
        connection.sendall(b"GET /health HTTP/1.1\r\nHost: 127.0.0.1\r\nConnection: close\r\n\r\n")
        return connection.recv(4096).startswith(b"HTTP/")
    return False


def asgi(server: str, app: str, *flags: str) -> list[str]:
    return [sys.executable, "-m", *_COMMANDS[server].split(), *flags, app]


def demo(db: Path, *flags: object) -> list[object]:
    return [sys.executable, "-m", "demo_app.cli", "--port", "{port}", "--db", db, *flags]
