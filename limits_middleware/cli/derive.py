"""``derive``: a policy as TOML, from what an app already says of its inputs."""

import json
import re
import sys
from argparse import Namespace
from collections.abc import Iterable, Iterator, Mapping
from contextlib import redirect_stdout
from pathlib import Path

from limits_middleware.cli.common import OK, UsageError, load_app
from limits_middleware.limits import Limit
from limits_middleware.policy.route import RoutePolicy
from limits_middleware.policy.schemas import derive
from limits_middleware.rules.rule import options_of


def run(options: Namespace) -> int:
    with redirect_stdout(sys.stderr):  # what the app prints must not end up in the policy
        derived = _derive(options.source)
    if derived.unbounded:
        print("# These have no bound of their own, so only max_body and the other settings apply:")
    for owner, paths in derived.unbounded.items():
        print(f"#   {_quoted(owner)[1:-1]}: {', '.join(_quoted(path)[1:-1] for path in paths)}")
    print(to_toml(derived.routes))
    if count := sum(map(len, derived.unbounded.values())):
        print(
            f"Fields without a bound: {count}. The comment at the top lists them.", file=sys.stderr
        )
    return OK


def _derive(source: str) -> derive.Derived:
    if Path(source).exists() or ":" not in source:
        try:
            return derive.from_openapi(json.loads(Path(source).read_bytes()))
        except OSError as error:
            raise UsageError(
                f"can't read {source}: {error.strerror}. Name a file, or module:app."
            ) from None
        except (json.JSONDecodeError, UnicodeDecodeError) as error:
            raise UsageError(
                f"{source} is not JSON ({error}). Convert YAML to JSON first."
            ) from None
    app = load_app(source)
    while app is not None:
        if callable(getattr(app, "openapi", None)):
            return derive.from_openapi(app.openapi())
        if hasattr(app, "openapi_schema"):  # Litestar
            return derive.from_openapi(app.openapi_schema.to_schema())
        if hasattr(app, "list_tools") or hasattr(app, "get_tools"):
            return derive.from_mcp_tools(app, "POST /mcp")
        app = getattr(app, "app", None)  # look inside middleware
    raise UsageError(f"{source} has no OpenAPI document or MCP tools to derive rules from.")


def to_toml(routes: Iterable[RoutePolicy]) -> str:
    return "\n".join(line for route in routes for line in _route(route))


def _route(route: RoutePolicy) -> Iterator[str]:
    matches = ", ".join(map(_quoted, route.matches))
    matches = matches if isinstance(route.match, str) else f"[{matches}]"
    yield from ("", "[[route]]", f"match = {matches}", *_pairs(route.settings))
    groups = {"fields": route.fields, "query": route.query}
    groups |= {f"tools.{_key(name)}": rules for name, rules in route.tools.items()}
    groups |= {f"methods.{_key(name)}": rules for name, rules in route.methods.items()}
    for group, rules in groups.items():
        if rules:
            yield f"[route.{group}]"
        for path, rule in rules.items():
            pairs = ", ".join(_pairs(options_of(rule)))
            yield f"{_key(path)} = {{ {pairs} }}" if pairs else f"{_key(path)} = {{}}"


def _pairs(table: Mapping[str, object]) -> Iterator[str]:
    for key, value in table.items():
        yield f"{key} = {json.dumps(value.name if isinstance(value, Limit) else value)}"


def _key(text: str) -> str:
    return text if re.fullmatch(r"[A-Za-z0-9_-]+", text) else _quoted(text)


def _quoted(text: str) -> str:
    """In ASCII, so that no console or redirection can spoil it."""
    escaped = text.replace("\\", "\\\\").replace('"', '\\"')
    return '"' + re.sub(r"[^ -~]", lambda found: f"\\U{ord(found[0]):08X}", escaped) + '"'
