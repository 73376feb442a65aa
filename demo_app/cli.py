"""The ``limits-demo`` command."""

import argparse
import json
import multiprocessing
import os
import signal
import socket
import sys
import tempfile
import threading
import time
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any

from demo_app.errors import Problem, StartupError
from demo_app.store.file import back_up
from limits_middleware import PolicyError

if TYPE_CHECKING:
    from starlette.types import ASGIApp

_NEEDS = ("uvicorn", "websockets", "mcp", "pydantic", "cryptography", "prometheus_client")
_GRACE_SECONDS = 5
_WEBSOCKET_MARGIN = 2**20  # so that a message just over our cap gets our answer, not the server's


def main() -> None:
    options = _parser().parse_args()
    missing = [name for name in _NEEDS if find_spec(name) is None]
    if missing:
        sys.exit(f"limits-demo needs {', '.join(missing)}. In a checkout: pip install '.[demo]'")
    try:
        (_back_up if options.backup is not None else _serve_stdio if options.stdio else _serve)(
            options
        )
    except (StartupError, PolicyError, Problem) as error:
        sys.exit(f"limits-demo: {error}")
    except KeyboardInterrupt:
        pass


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="limits-demo",
        description="A memory store for agents, behind limits_middleware.",
        epilog="Change a limit with its environment variable, such as LIMITS_MAX_FACT_BYTES=2MiB.",
    )
    add = parser.add_argument
    add("--host", default="127.0.0.1", help="default: %(default)s")
    add("--port", type=int, default=8000, help="default: %(default)s")
    add("--db", metavar="FILE", default="memory.db", help="the SQLite file; default: %(default)s")
    add(
        "--ingest-root",
        metavar="DIR",
        action="append",
        default=[],
        help="allow paths under DIR; repeatable",
    )
    add("--workers", metavar="N", type=int, default=1, help="processes; default: %(default)s")
    add(
        "--embedder",
        metavar="MODEL",
        help="rank by meaning too: Xenova/all-MiniLM-L6-v2, or a folder",
    )
    add(
        "--allow-host",
        metavar="NAME",
        action="append",
        default=[],
        help="answer to this Host too; repeatable",
    )
    add(
        "--token",
        default=os.environ.get("LIMITS_DEMO_TOKEN"),
        help="require it as a Bearer token; default: LIMITS_DEMO_TOKEN, which ps doesn't show",
    )
    instead = parser.add_mutually_exclusive_group().add_argument
    instead("--stdio", action="store_true", help="serve MCP on standard input and output instead")
    instead("--backup", metavar="FILE", help="copy the store, even while it is in use, and exit")
    return parser


def _memory_arguments(options: argparse.Namespace) -> dict[str, Any]:
    # A desktop client starts us without a shell to expand ~.
    roots = [*map(os.path.expanduser, options.ingest_root)]
    return {
        "db": os.path.expanduser(options.db),
        "ingest_roots": roots,
        "embedder": options.embedder,
    }


def _back_up(options: argparse.Namespace) -> None:
    back_up(Path(options.db).expanduser(), Path(options.backup).expanduser())
    print(f"Copied {options.db} to {options.backup}.")


def _serve_stdio(options: argparse.Namespace) -> None:
    import anyio

    from demo_app.service import Memory
    from demo_app.web.stdio import serve_stdio

    for name in (signal.SIGINT, signal.SIGPIPE):  # each write is on disk, so just end
        signal.signal(name, signal.SIG_DFL)
    with Memory(**_memory_arguments(options)) as memory:
        anyio.run(serve_stdio, memory)


def worker_app() -> "ASGIApp":
    """What each of uvicorn's workers runs. One whose parent is killed would keep the port."""
    from demo_app.web.app import from_environment

    def end_with(parent: multiprocessing.process.BaseProcess) -> None:
        parent.join()
        os.kill(os.getpid(), signal.SIGTERM)
        time.sleep(_GRACE_SECONDS)
        os._exit(1)

    parent = multiprocessing.parent_process()
    if parent:
        threading.Thread(target=end_with, args=[parent], daemon=True).start()
    return from_environment()


def _serve(options: argparse.Namespace) -> None:
    import uvicorn

    from demo_app.service import Memory
    from demo_app.web.access import host_name, is_loopback

    if options.workers < 1:
        raise StartupError("--workers must be 1 or more.")
    family = socket.AF_INET6 if ":" in options.host else socket.AF_INET
    try:
        with socket.create_server((options.host, options.port), family=family) as listener:
            on_loopback = is_loopback(listener.getsockname()[0])
    except (OSError, OverflowError) as error:
        code = getattr(error, "errno", 0) or 0
        cause = os.strerror(code) if code > 0 else error
        raise StartupError(
            f"can't listen on {options.host} port {options.port}: {cause}."
        ) from None
    token = None if options.token is None else options.token.strip()
    if token is not None and not (token and token.isascii() and token.isprintable()):
        raise StartupError("--token must be printable ASCII, and not empty.")
    for host in options.allow_host:
        if not host_name(host.strip()) or "*" in host:
            raise StartupError(
                f"--allow-host takes one name, such as memory.example, not {host!r}."
            )
    hosts = [*options.allow_host, options.host] if options.allow_host or on_loopback else []
    access = {"hosts": hosts, "token": token, "on_loopback": on_loopback}
    os.environ["LIMITS_DEMO_ACCESS"], arguments = json.dumps(access), _memory_arguments(options)
    os.environ["WEB_CONCURRENCY"] = str(options.workers)  # The default budget is divided by it.
    os.environ["LIMITS_DEMO"] = json.dumps(arguments)
    with Memory(**arguments) as memory:  # fail here, once and clearly, rather than in each worker
        max_message = memory.policy.limits.MAX_COMPILE_BODY_BYTES + _WEBSOCKET_MARGIN
    del memory
    with tempfile.TemporaryDirectory(prefix="limits-demo-") as shared_metrics:
        if options.workers > 1:
            os.environ["PROMETHEUS_MULTIPROC_DIR"] = shared_metrics
        uvicorn.run(
            "demo_app.cli:worker_app",
            factory=True,
            host=options.host,
            port=options.port,
            workers=options.workers,
            ws_max_size=max_message,
            access_log=False,
        )


if __name__ == "__main__":
    main()
