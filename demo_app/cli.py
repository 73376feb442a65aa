"""The ``limits-demo`` command."""

import argparse
import json
import os
import socket
import sys
import tempfile
from importlib.util import find_spec

from demo_app.errors import Problem, StartupError
from limits_middleware import PolicyError

_NEEDS = ("uvicorn", "websockets", "mcp", "pydantic", "cryptography", "prometheus_client")
_WEBSOCKET_MARGIN = 2**20  # so that a message just over our cap gets our answer, not the server's


def main() -> None:
    options = _parser().parse_args()
    if missing := [name for name in _NEEDS if find_spec(name) is None]:
        sys.exit(f"limits-demo needs {', '.join(missing)}: pip install 'limits-middleware[demo]'")
    try:
        _serve(options)
    except (StartupError, PolicyError, Problem) as error:
        sys.exit(f"limits-demo: {error}")
    except KeyboardInterrupt:
        pass


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="limits-demo",
        description="A memory store for agents, behind limits_middleware. No authentication.",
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
    return parser


def _serve(options: argparse.Namespace) -> None:
    import uvicorn

    from demo_app.service import Memory

    if options.workers < 1:
        raise StartupError("--workers must be 1 or more.")
    family = socket.AF_INET6 if ":" in options.host else socket.AF_INET
    try:
        socket.create_server((options.host, options.port), family=family).close()
    except (OSError, OverflowError) as error:
        cause = os.strerror(code) if (code := getattr(error, "errno", 0) or 0) > 0 else error
        raise StartupError(
            f"can't listen on {options.host} port {options.port}: {cause}."
        ) from None
    arguments = {
        "db": options.db,
        "ingest_roots": options.ingest_root,
        "embedder": options.embedder,
    }
    os.environ["WEB_CONCURRENCY"] = str(options.workers)  # the default budget is divided by it
    os.environ["LIMITS_DEMO"] = json.dumps(arguments)
    with Memory(**arguments) as memory:  # fail here, once and clearly, rather than in each worker
        max_message = memory.policy.limits.MAX_COMPILE_BODY_BYTES + _WEBSOCKET_MARGIN
    del memory
    with tempfile.TemporaryDirectory(prefix="limits-demo-") as shared_metrics:
        if options.workers > 1:
            os.environ["PROMETHEUS_MULTIPROC_DIR"] = shared_metrics
        uvicorn.run(
            "demo_app.web.app:from_environment",
            factory=True,
            host=options.host,
            port=options.port,
            workers=options.workers,
            ws_max_size=max_message,
            access_log=False,
        )


if __name__ == "__main__":
    main()
