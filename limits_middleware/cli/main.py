"""Arguments, and the exit code."""

import argparse
import os
import sys
import warnings
from collections.abc import Callable, Sequence
from importlib import import_module
from typing import TypeAlias

from limits_middleware.cli.common import USAGE, UsageError, require_extra
from limits_middleware.rules.amounts import parse_amount
from limits_middleware.rules.errors import PolicyError

Add: TypeAlias = Callable[..., object]
"""A subcommand's ``add_argument``."""

_MAX_CONCURRENCY, _MAX_DURATION, _MAX_RATE = 1000, 3600, 5000


def main(arguments: Sequence[str] | None = None) -> int:
    options = _parser().parse_args(arguments)
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: print(
                f"warning: {message}", file=sys.stderr
            )
            if options.module.startswith("load"):
                require_extra("load", "h11", "psutil", "websockets")
            code: int = import_module(f"limits_middleware.cli.{options.module}").run(options)
        sys.stdout.flush()
    except (UsageError, PolicyError) as error:
        print(f"limits-middleware: {error}", file=sys.stderr)
        return USAGE
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:  # such as `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    return code


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="limits-middleware",
        description="Write, try and load-test limits for an ASGI app.",
        epilog="Exit codes: 0 admitted or done; 1 refused, or an audit or a load test failed;"
        " 2 a usage or policy error, or a load test that proved nothing.",
    )
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def command(name: str, summary: str, example: str, module: str = "") -> Add:
        epilog = f"Example: limits-middleware {name} {example}"
        sub = commands.add_parser(
            name, help=summary, description=f"{summary[0].upper()}{summary[1:]}.", epilog=epilog
        )
        sub.set_defaults(module=module or name)
        return sub.add_argument

    add = command(
        "check", "say what a policy makes of one request", 'limits.toml "POST /notes" note.json'
    )
    _add_policy(add)
    add("request", metavar="REQUEST", help="such as 'POST /notes' or 'GET /search?limit=500'")
    add("file", metavar="FILE", nargs="?", help="the body; - reads standard input")
    _add_header(add, "Content-Encoding: gzip")
    _add_json(add)

    add = command("inventory", "list each limit in force", "limits.toml")
    _add_policy(add)
    add("--all", action="store_true", help="also list the named limits that no route uses")
    _add_json(add)

    _add_source(
        command("derive", "print a policy from an app's own schemas", "main:app > limits.toml")
    )

    add = command("learn", "print a policy from recorded sizes", "sizes/ > limits.toml")
    add("folder", metavar="FOLDER", help="what the middleware was given as record=")

    add = command(
        "audit", "list fields without a bound, and rules that match nothing", "limits.toml main:app"
    )
    _add_policy(add)
    _add_source(add)
    _add_json(add)

    add = command(
        "serve", "run an ASGI app behind the guard, on uvicorn", "main:app --policy limits.toml"
    )
    add("app", metavar="APP", help="module:app")
    add(
        "--policy",
        metavar="FILE",
        help="a TOML file, read again on SIGHUP; without one, the safe defaults apply",
    )
    add("--preset", metavar="NAME", help="openai or anthropic; a --policy is laid over it")
    add("--record", metavar="FOLDER", help="record the sizes of requests there, for learn")
    add("--host", default="127.0.0.1", help="default: %(default)s")
    add(
        "--port",
        metavar="N",
        type=_between(int, 0, 65535),
        default=8000,
        help="default: %(default)s",
    )

    _add_load_arguments(
        command(
            "load", "send a server payloads that are past its policy's caps",
            "http://127.0.0.1:8000 --app main:app --probe /health", "load",
        )
    )  # fmt: skip
    return parser


def _add_load_arguments(add: Add) -> None:
    add(
        "url",
        metavar="URL",
        help="the server; with a policy that has no routes, the path to POST to",
    )
    add("--policy", metavar="FILE", help="the TOML file that the server runs")
    add(
        "--app",
        metavar="APP",
        help="or module:app, a guarded app to take the policy from; URL may be an unguarded copy",
    )
    add(
        "--sample",
        metavar=("REQUEST", "FILE"),
        nargs=2,
        action="append",
        default=[],
        help="a valid request to grow payloads from, like 'POST /users/7/notes' note.json;"
        " for no body, give /dev/null",
    )
    _add_header(add, "Authorization: Bearer ...")
    add("--at-cap", action="store_true", help="also send legal payloads, which the app will store")
    add(
        "--neighbour",
        "--neighbor",
        action="store_true",
        help="also fill the server's room as one client, and ask as another",
    )
    add(
        "--polite-header",
        metavar="HEADER",
        action="append",
        default=[],
        type=_header,
        help="what makes a request that other client's, where the policy's client is a header",
    )
    add(
        "--rate",
        metavar="N",
        type=_between(float, 1, _MAX_RATE),
        help="also send each sample N times a second, and report the goodput",
    )
    add(
        "--within",
        metavar="SECONDS",
        type=_between(float, 0, 60),
        default=1,
        help="how soon an answer counts as goodput; default: %(default)s",
    )
    add(
        "--concurrency",
        metavar="N",
        type=_between(int, 1, _MAX_CONCURRENCY),
        default=4,
        help="requests at once; default: %(default)s",
    )
    add(
        "--duration",
        metavar="SECONDS",
        type=_between(float, 0, _MAX_DURATION),
        default=30,
        help="shared by the scenarios, each of which runs at least once; default: %(default)s",
    )
    add("--only", metavar="TEXT", default="", help="run the scenarios whose name has this")
    add("--probe", metavar="PATH", help="GET this meanwhile, and report its latency")
    add(
        "--max-probe-ms",
        metavar="MS",
        type=_between(float, 0, 60_000),
        help="fail if the probe is slower",
    )
    add("--pid", type=int, help="report the peak RSS of this process and its children")
    add("--max-rss", metavar="SIZE", type=_memory, help="fail if that is larger, such as 512MiB")
    add(
        "--allow-remote",
        action="store_true",
        help="allow a host other than loopback: one that is yours to test",
    )
    add("-v", "--verbose", action="store_true", help="list every scenario, with its figures")
    _add_json(add)


def _add_policy(add: Add) -> None:
    add("policy", metavar="POLICY", help="a TOML file")


def _add_json(add: Add) -> None:
    add("--json", action="store_true", help="print JSON")


def _add_source(add: Add) -> None:
    add(
        "source",
        metavar="SOURCE",
        help="module:app (FastAPI, Litestar or an MCP server), or an OpenAPI file (JSON, YAML)",
    )
    add("--prefix", metavar="PATH", help="where its paths are served, such as /api")


def _add_header(add: Add, example: str) -> None:
    add(
        "-H",
        "--header",
        action="append",
        default=[],
        type=_header,
        help=f"such as '{example}'; repeatable",
    )


def _memory(text: str) -> int:
    try:
        if (amount := parse_amount(text, "bytes")) >= 2**20:
            return amount
    except PolicyError:
        pass
    raise argparse.ArgumentTypeError("write a size with its unit, such as 512MiB")


def _header(text: str) -> tuple[bytes, bytes]:
    name, colon, value = text.partition(":")
    if (
        not colon
        or not name.strip().replace("-", "").replace("_", "").isalnum()
        or not text.isprintable()
    ):
        raise argparse.ArgumentTypeError("write a header like 'Name: value'")
    return name.strip().lower().encode(), value.strip().encode()


def _between(kind: type[int] | type[float], low: int, high: int) -> Callable[[str], float]:
    def number(text: str) -> float:
        if not low <= kind(text) <= high:
            raise argparse.ArgumentTypeError(f"must be from {low} to {high}")
        return kind(text)

    return number


if __name__ == "__main__":
    sys.exit(main())
