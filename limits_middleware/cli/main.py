"""Arguments, and the exit code."""

import argparse
import os
import sys
import warnings
from collections.abc import Callable, Sequence
from importlib import import_module
from typing import Any, TypeAlias

from limits_middleware import __version__
from limits_middleware.cli.common import USAGE, UsageError, require_extra
from limits_middleware.rules.amounts import parse_amount
from limits_middleware.rules.errors import PolicyError

Add: TypeAlias = Callable[..., object]
"""A subcommand's ``add_argument``."""

_SAMPLE = (
    "a valid request to grow payloads from, like 'POST /users/7/notes' note.json;"
    " for no body, give /dev/null"
)


def main(arguments: Sequence[str] | None = None) -> int:
    options = _parser().parse_args(arguments)
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: print(
                f"warning: {message}", file=sys.stderr
            )
            if options.module == "load":
                require_extra("load", "h11", "websockets")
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
    parser.add_argument("--version", action="version", version=f"%(prog)s {__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def command(name: str, summary: str, example: str) -> Add:
        epilog = f"Example: limits-middleware {name} {example}"
        sub = commands.add_parser(
            name, help=summary, description=f"{summary[0].upper()}{summary[1:]}.", epilog=epilog
        )
        sub.set_defaults(module=name)
        return sub.add_argument

    add = command(
        "check", "say what a policy makes of one request", 'limits.toml "POST /notes" note.json'
    )
    _add_policy(add)
    add("request", metavar="REQUEST", help="such as 'POST /notes' or 'GET /search?limit=500'")
    add("file", metavar="FILE", nargs="?", help="the body; - reads standard input")
    _add_header(add, "Content-Encoding: gzip")
    _add_json(add)

    add = command("inventory", "list each limit in force", "main:app")
    add("policy", metavar="POLICY", help="a TOML file, or module:app for a guarded app")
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
    _add_options(add, _SERVE_OPTIONS)

    add = command(
        "load",
        "send a server payloads that are past its policy's caps",
        "http://127.0.0.1:8000 --app main:app --probe /health",
    )
    add("url", metavar="URL", help="the server; if the policy has no routes, the path to POST to")
    add("--sample", metavar=("REQUEST", "FILE"), nargs=2, action="append", default=[], help=_SAMPLE)
    _add_header(add, "Authorization: Bearer ...")
    _add_header(add, "X-Api-Key: other", "--polite-header", "for the neighbour's second client")
    _add_options(add, _LOAD_OPTIONS)
    _add_json(add)
    return parser


def _add_options(add: Add, options: Sequence[tuple[str, str, Any, object, str]]) -> None:
    for flags, name, kind, default, about in options:
        if kind is bool:
            add(*flags.split(), action="store_true", help=about)
        else:
            shown = f"{about}; default: %(default)s" if default else about
            add(*flags.split(), metavar=name, type=kind, default=default, help=shown)


def _add_policy(add: Add) -> None:
    add("policy", metavar="POLICY", help="a TOML file")


def _add_json(add: Add) -> None:
    add("--json", action="store_true", help="print JSON")


def _add_source(add: Add) -> None:
    about = "module:app, an OpenAPI file (JSON or YAML), or a folder of recorded sizes"
    add("source", metavar="SOURCE", help=about)
    add("--prefix", metavar="PATH", help="where its paths are served, such as /api")


def _add_header(add: Add, example: str, flags: str = "-H --header", use: str = "a header") -> None:
    about = f"{use}, such as '{example}'; repeatable"
    add(*flags.split(), metavar="HEADER", action="append", default=[], type=_header, help=about)


def _memory(text: str) -> int:
    try:
        amount = parse_amount(text, "bytes")
        if amount >= 2**20:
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


# Each row has the flags, the value's name, its type, its default and the help.
# fmt: off
_SERVE_OPTIONS = [
    ("--policy", "FILE", str, None, "a TOML file, read again on SIGHUP; else the defaults apply"),
    ("--preset", "NAME", str, None, "openai or anthropic; a --policy is laid over it"),
    ("--record", "FOLDER", str, None, "record the sizes of requests there, for learn"),
    ("--host", "HOST", str, "127.0.0.1", "the address to listen on"),
    ("--port", "N", _between(int, 0, 65535), 8000, "the port"),
    ("--workers", "N", _between(int, 1, 1024), 1, "worker processes, which share their quotas"),
]
_LOAD_OPTIONS = [
    ("--policy", "FILE", str, None, "the TOML file that the server runs"),
    ("--app", "APP", str, None, "or module:app, a guarded app to take the policy from"),
    ("--at-cap", "", bool, None, "also send legal payloads, which the app will store"),
    ("--neighbour --neighbor", "", bool, None, "also fill the server, and ask as another client"),
    ("--rate", "N", _between(float, 1, 5000), None, "also send each sample N times a second"),
    ("--overload", "", bool, None, "also find each sample's capacity, and offer multiples of it"),
    ("--plot", "FILE", str, None, "draw that test, as .png, .svg or .pdf"),
    ("--within", "SECONDS", _between(float, 0, 60), 1, "how soon an answer counts as goodput"),
    ("--concurrency", "N", _between(int, 1, 1000), 4, "requests at once"),
    ("--duration", "SECONDS", _between(float, 0, 3600), 30, "the most; 0 runs each once"),
    ("--only", "TEXT", str, "", "run the scenarios whose name has this"),
    ("--probe", "PATH", str, None, "GET this meanwhile, and report its latency"),
    ("--max-probe-ms", "MS", _between(float, 0, 60_000), None, "fail if the probe is slower"),
    ("--pid", "PID", int, None, "report the peak RSS of this process and its children"),
    ("--max-rss", "SIZE", _memory, None, "fail if that is larger, such as 512MiB"),
    ("--allow-remote", "", bool, None, "allow a host beyond loopback, if it is yours to test"),
    ("-v --verbose", "", bool, None, "list every scenario, with its figures"),
]
# fmt: on

if __name__ == "__main__":
    sys.exit(main())
