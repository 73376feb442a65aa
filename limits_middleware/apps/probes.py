"""Health checks and scrapes, which a service should answer whatever else is wrong."""

from starlette.types import Scope

from limits_middleware.apps.layers import without_root

PROBE_PATHS = frozenset(["/health", "/healthz", "/livez", "/readyz", "/ready", "/ping", "/metrics"])


def is_probe(scope: Scope) -> bool:
    if scope.get("method") not in ("GET", "HEAD"):
        return False
    # A mount adds to the root path, and a mounted app's own /ping may be anything.
    root = scope.get("app_root_path", scope.get("root_path")) or ""
    return without_root(scope["path"], root).rstrip("/") in PROBE_PATHS
