"""What can be seen of the wrapped app, and how its router reads a path."""

import sys
from collections.abc import Iterator
from typing import Any

_MAX_LAYERS = 50


def layers(app: object) -> Iterator[Any]:
    """Middleware keeps the next layer in ``app``, by a convention that nearly all follow."""
    for _ in range(_MAX_LAYERS):
        yield app
        if hasattr(app, "routes") or (app := getattr(app, "app", None)) is None:
            return


def innermost(app: object) -> Any:
    *_, inner = layers(app)
    return inner


def framework_of(inner: object) -> str:
    """ "starlette" (FastAPI too), "litestar" or "django"; empty where we can't tell."""
    packages = (kind.__module__.partition(".")[0] for kind in type(inner).__mro__)
    return next((name for name in packages if name in ("starlette", "litestar", "django")), "")


class PathReader:
    """Routers take a root path off in different ways. This gives each that the app may use."""

    def __init__(self, app: object) -> None:
        # FastAPI(root_path=...) puts it in the scope only after a wrapper has looked.
        paths = (getattr(layer, "root_path", "") for layer in layers(app))
        self._own_root = next((path for path in paths if path and isinstance(path, str)), "")
        settings: Any = getattr(sys.modules.get("django.conf"), "settings", None)
        script_name = (
            settings.FORCE_SCRIPT_NAME if settings is not None and settings.configured else ""
        )
        self._script_name = str(script_name or "").rstrip("/")
        self._framework = framework_of(innermost(app))
        self.has_own_root = bool(self._own_root or self._script_name)

    def readings(self, path: str, root: str) -> list[str]:
        """The likeliest comes first."""
        as_litestar = [path.split(root, 1)[-1]] if root else []
        if self._framework == "litestar" and as_litestar:
            return as_litestar
        usual = without_root(path, self._own_root, root)
        as_django = [without_root(path, self._script_name)] if self._script_name else []
        if self._framework == "django":
            return as_django or [usual]
        return [usual, *as_django] if self._framework else [usual, *as_django, *as_litestar]


def without_root(path: str, *roots: str) -> str:
    for root in roots:
        if root and path.startswith(root) and path[len(root) : len(root) + 1] in ("", "/"):
            return path[len(root) :] or "/"
    return path
