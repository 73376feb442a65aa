"""What to call the route of a request, in an app of any framework or of none."""

import re
from collections.abc import Iterable
from functools import cached_property, lru_cache

from limits_middleware.apps.django import django_routes
from limits_middleware.apps.routes import served_by
from limits_middleware.policy.matching import Match, Router

_WORD = re.compile(r"[A-Za-z_.-]{1,32}|v\d{1,2}[a-z]{0,8}\d?")
_MOST_SEGMENTS = 12
_MOST_KEPT = 4096  # paths whose routes are remembered
_LONGEST_KEPT = 256  # characters
_USUAL_METHODS = ("GET", "POST", "PUT", "PATCH", "DELETE", "QUERY")


class RouteNames:
    """The app's routes are read when they are first needed, since by then it has them all."""

    def __init__(self, app: object) -> None:
        self._app = app
        self._found = lru_cache(_MOST_KEPT)(self._find)

    @cached_property
    def known(self) -> list[str]:
        """A name is a match, or several joined by " | " where they lead to one view."""
        served = (served for served in served_by(self._app) if not served.is_mount)
        return [*dict.fromkeys(one.name for one in served), *django_routes(self._app)]

    @cached_property
    def in_threads(self) -> set[str]:
        """The names of the routes with ``def`` handlers."""
        return {served.name for served in served_by(self._app) if served.needs_thread}

    @cached_property
    def _router(self) -> Router[str]:
        matches = [(Match.parse(text), name) for name in self.known for text in name.split(" | ")]
        return Router(matches, "")

    def of_the_app(self, method: str, path: str) -> str:
        """It is empty if the app shows no such route."""
        find = self._found if len(path) <= _LONGEST_KEPT else self._find
        return find(method, path)

    def _find(self, method: str, path: str) -> str:
        return self._router.find(method, path)


def guessed_name(method: str, path: str, matches: Iterable[Match]) -> str:
    """The policy's template for the path, else the path with what looks like an id taken out."""
    if method not in _USUAL_METHODS:
        return ""
    for match in matches:
        if match.fits(path) and ":path}" not in match.path:
            return f"{method} {match.path}"
    segments = [*filter(None, path.split("/", _MOST_SEGMENTS))]
    words = (s if _WORD.fullmatch(s) else f"{{p{n}}}" for n, s in enumerate(segments, 1))
    return f"{method} /{'/'.join(words)}" if len(segments) < _MOST_SEGMENTS else ""
