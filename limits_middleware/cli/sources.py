"""What the commands read: an app, an MCP server, or an OpenAPI file."""

import json
import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any, NamedTuple

from limits_middleware.apps.django import django_routes
from limits_middleware.apps.layers import layers
from limits_middleware.apps.routes import served_by
from limits_middleware.cli.common import UsageError, load_app, require_extra
from limits_middleware.fastapi.parameters import operations_of
from limits_middleware.fastapi.routes import protection_of
from limits_middleware.learn import folder
from limits_middleware.learn.operations import operations_in
from limits_middleware.learn.recording import Recording
from limits_middleware.learn.tree import RouteSizes
from limits_middleware.middleware import LimitsMiddleware
from limits_middleware.policy.policy import Policy
from limits_middleware.policy.schemas.operations import Operation, operations

_USUAL_FOLDER = "sizes"


class Source(NamedTuple):
    operations: list[Operation]
    app: Any = None
    is_mcp_server: bool = False


def read_source(name: str, prefix: str | None) -> Source:
    """An app without schemas is described by what was recorded of its requests."""
    if Path(name).is_dir():
        return Source(operations_in(read_sizes(Path(name))))
    if Path(name).exists() or ":" not in name:
        return Source(operations(_document(Path(name)), prefix))
    sizes = Path(_USUAL_FOLDER)
    with redirect_stdout(sys.stderr):  # what the app prints must not end up in our output
        for app in layers(outermost := load_app(name)):
            sizes = app.folder if isinstance(app, Recording) else sizes
            if hasattr(app, "list_tools") or hasattr(app, "get_tools"):
                return Source([], app, is_mcp_server=True)
            if hasattr(app, "openapi_schema") and not hasattr(app, "openapi"):  # Litestar
                return Source(operations(app.openapi_schema.to_schema(), prefix), app)
            if served_by(app) and hasattr(app, "routes"):
                before = f"/{(prefix or '').strip('/')}".rstrip("/")
                found = [o._replace(paths=(before + o.paths[0],)) for o in operations_of(app)]
                return Source(found, app)
            if callable(getattr(app, "openapi", None)):
                return Source(operations(app.openapi(), prefix), app)
        routes = {route: RouteSizes() for route in django_routes(outermost)}
    if folder.files_in(sizes):
        routes |= read_sizes(sizes)
    if not routes:
        raise UsageError(
            f"{name} has no OpenAPI document, routes or MCP tools. Record its traffic, and name"
            " the folder in its place."
        )
    return Source(operations_in(routes), outermost)


def read_sizes(path: Path) -> folder.Routes:
    files = folder.files_in(path)
    if not files:
        raise UsageError(f"{path} has no recorded sizes. Run the app with record={str(path)!r}.")
    routes: folder.Routes = {}
    for file in files:
        try:
            for name, route in folder.read(file).items():
                routes.setdefault(name, RouteSizes()).absorb(route)
        except folder.Unreadable as error:
            raise UsageError(f"{error} Move it away to go on without it.") from None
    return routes


def policy_of_app(name: str) -> Policy:
    """The one in force, under ``protect`` or a LimitsMiddleware."""
    with redirect_stdout(sys.stderr):
        for app in layers(load_app(name)):
            protection = protection_of(app)
            if protection:
                in_force: Policy = protection.in_force(protection.policy)
                return in_force
            if isinstance(app, LimitsMiddleware):
                return app.policy
            for added in getattr(app, "user_middleware", ()):
                if added.cls is LimitsMiddleware:
                    return next(iter(added.args), added.kwargs.get("policy")) or Policy()
    raise UsageError(f"{name} has no guard of its own. Protect it, or name a policy's file.")


def _document(path: Path) -> Any:
    try:
        data = path.read_bytes()
    except OSError as error:
        raise UsageError(
            f"can't read {path}: {error.strerror}. Name a file, or module:app."
        ) from None
    if path.suffix.lower() not in (".yaml", ".yml"):
        try:
            return json.loads(data)
        except (ValueError, RecursionError) as error:
            raise UsageError(f"{path} is not JSON ({error}). Name a YAML file *.yaml.") from None
    require_extra("yaml", "yaml")
    import yaml

    class Loader(yaml.SafeLoader):
        """OpenAPI is YAML 1.2, in which ``on`` and ``no`` are words."""

    words = {"true": True, "false": False}
    Loader.add_constructor(
        "tag:yaml.org,2002:bool", lambda _, node: words.get(node.value.lower(), node.value)
    )
    try:
        return yaml.load(data, Loader)
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        raise UsageError(f"{path} is not YAML: {error}") from None
