"""Arguments, and the exit code."""

import argparse
import os
import sys
import warnings
from collections.abc import Callable, Sequence
from importlib import import_module

from limits_middleware.cli.common import USAGE, UsageError
from limits_middleware.rules.errors import PolicyError

_MAX_CONCURRENCY, _MAX_DURATION = 1000, 3600


def main(arguments: Sequence[str] | None = None) -> int:
    options = _parser().parse_args(arguments)
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: print(
                f"warning: {message}", file=sys.stderr
            )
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
        " 2 a usage or policy error.",
    )
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def command(name: str, summary: str, example: str, module: str = "") -> Callable[..., object]:
        epilog = f"Example: limits-middleware {name} {example}"
        sub = commands.add_parser(
            name, help=summary, description=f"{summary[0].upper()}{summary[1:]}.", epilog=epilog
        )
        sub.set_defaults(module=module or name)
        return sub.add_argument

    def add_header(add: Callable[..., object], example: str) -> None:
        add(
            "-H",
            "--header",
            action="append",
            default=[],
            type=_header,
            help=f"such as '{example}'; repeatable",
        )

    add = command(
        "check", "say what a policy makes of one request", 'limits.toml "POST /notes" note.json'
    )
    add("policy", metavar="POLICY", help="a TOML file")
    add("request", metavar="REQUEST", help="such as 'POST /notes' or 'GET /search?limit=500'")
    add("file", metavar="FILE", nargs="?", help="the body; - reads standard input")
    add_header(add, "Content-Encoding: gzip")
    add("--json", action="store_true", help="print JSON")

    add = command("inventory", "list each limit in force", "limits.toml")
    add("policy", metavar="POLICY", help="a TOML file")
    add("--all", action="store_true", help="also list the named limits that no route uses")
    add("--json", action="store_true", help="print JSON")

    def add_source(add: Callable[..., object]) -> None:
        add(
            "source",
            metavar="SOURCE",
            help="module:app (FastAPI, Litestar or an MCP server), or an OpenAPI file (JSON, YAML)",
        )
        add("--prefix", metavar="PATH", help="where its paths are served, such as /api")

    add_source(
        command("derive", "print a policy from an app's own schemas", "main:app > limits.toml")
    )

    add = command("learn", "print a policy from recorded sizes", "sizes/ > limits.toml")
    add("folder", metavar="FOLDER", help="what the middleware was given as record=")

    add = command(
        "audit", "list fields without a bound, and rules that match nothing", "limits.toml main:app"
    )
    add("policy", metavar="POLICY", help="a TOML file")
    add_source(add)
    add("--json", action="store_true", help="print JSON")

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

    add = command(
        "load", "send a server payloads that are past its policy's caps",
        "http://127.0.0.1:8000 --policy limits.toml --probe /health", "load.command",
    )  # fmt: skip
    add(
        "url",
        metavar="URL",
        help="the server; with a policy that has no routes, the path to POST to",
    )
    add("--policy", metavar="FILE", required=True, help="the TOML file that the server runs")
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
    add("--probe", metavar="PATH", help="GET this meanwhile, and report its latency")
    add("--pid", type=int, help="report the peak RSS of this process and its children")
    add("--only", metavar="TEXT", default="", help="run the scenarios whose name has this")
    add_header(add, "Authorization: Bearer ...")
    add("--at-cap", action="store_true", help="also send legal payloads, which the app will store")
    add(
        "--allow-remote",
        action="store_true",
        help="allow a host other than loopback: one that is yours to test",
    )
    add("--json", action="store_true", help="print JSON")
    return parser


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
