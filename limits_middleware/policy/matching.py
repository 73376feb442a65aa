"""From a method and a path to the first route that matches, in time independent of their number."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from http import HTTPMethod
from itertools import count
from typing import Generic, TypeVar

from starlette.convertors import CONVERTOR_TYPES
from starlette.routing import PARAM_REGEX, compile_path

from limits_middleware.rules.errors import PolicyError, unknown

T = TypeVar("T")

_WEBDAV = ("PROPFIND", "PROPPATCH", "MKCOL", "COPY", "MOVE", "LOCK", "UNLOCK", "REPORT", "SEARCH")
_METHODS = (*map(str, HTTPMethod), "WS", "QUERY", *_WEBDAV)
_ANY_PATH = re.compile(r"\{\w+:path\}")


def normalise(path: str) -> str:
    """Ignore repeated and trailing slashes, and a last newline, as routers variously do."""
    return "/" + "/".join(filter(None, path.removesuffix("\n").split("/")))


@dataclass(frozen=True)
class Match:
    """``"GET,POST /items/{id}"``, parsed."""

    methods: frozenset[str] | None  # None is any
    path: str
    pattern: re.Pattern[str] = field(compare=False)

    @classmethod
    def parse(cls, text: object) -> "Match":
        if not isinstance(text, str) or "/" not in text:
            raise PolicyError(f"a match is written like 'POST /path', not {text!r}.")
        before, _, rest = text.strip().partition("/")
        methods = set(before.upper().replace(",", " ").split())
        for method in methods - set(_METHODS):
            raise unknown("method", method, _METHODS)
        if "GET" in methods:
            methods.add("HEAD")
        path = normalise(rest)
        if re.search(r"[{}*?<>]|/:", PARAM_REGEX.sub("x", path)):
            raise PolicyError(
                f"can't read the path {path!r}. Write {{name}} for one segment and"
                " {name:path} for the rest, and leave out any query."
            )
        for _, convertor in PARAM_REGEX.findall(path):
            if convertor and convertor[1:] not in CONVERTOR_TYPES:
                raise unknown("convertor", convertor[1:], CONVERTOR_TYPES)
        try:
            compile_path(path)
        except ValueError as error:
            raise PolicyError(str(error)) from None
        return cls(frozenset(methods) or None, path, _pattern(path))

    @cached_property
    def shape(self) -> str:
        return PARAM_REGEX.sub("{}", self.path)

    def takes(self, method: str) -> bool:
        return self.methods is None or method in self.methods

    def fits(self, path: str) -> bool:
        # "/files/{rest:path}" also serves "/files/", which has lost its slash here.
        return bool(self.pattern.match(path) or self.pattern.match(path + "/"))

    def covers(self, other: "Match") -> bool:
        """Whether this matches every request that ``other`` does."""
        methods = self.methods is None or (other.methods or {""}) <= self.methods
        sample = PARAM_REGEX.sub(lambda m: "{}/{}" if m[2] == ":path" else "{}", other.path)
        same = PARAM_REGEX.sub(r"{\2}", self.path) == PARAM_REGEX.sub(r"{\2}", other.path)
        return methods and (same or self.fits(sample))

    def meets(self, other: "Match") -> bool:
        """Whether some request matches both."""
        return other.covers(self) or bool(self.overlaps(other))

    def overlaps(self, other: "Match") -> list[str]:
        """Matches for the requests that both take."""
        methods = [given for given in (self.methods, other.methods) if given is not None]
        shared = frozenset.intersection(*methods) if methods else frozenset()
        if methods and not shared:
            return []
        named = ",".join(sorted(shared - {"HEAD"} if "GET" in shared else shared))
        found = _shared_segments(*(tuple(one.path.split("/")[1:]) for one in (self, other)))
        return [f"{named} /{_renamed('/'.join(segments))}".strip() for segments in found]


def _renamed(path: str) -> str:
    """Two matches may have used one name in different places."""
    names = count(1)
    return PARAM_REGEX.sub(lambda m: f"{{p{next(names)}{m[2] or ''}}}", path)


def _pattern(path: str) -> re.Pattern[str]:
    """It matches what Starlette's does, but doesn't try each way of dividing a long path.

    Where the next parameter could take whatever this one leaves, the shortest match is as good
    as any other, so it is never revisited.
    """
    first, *rest = PARAM_REGEX.split(path)
    kinds = [(kind or ":str")[1:] for kind in rest[1::3]]
    literals = rest[2::3]
    pattern = re.escape(first)
    for kind, literal, following in zip(kinds, literals, [*kinds[1:], None], strict=False):
        regex = CONVERTOR_TYPES[kind].regex
        in_one_segment = kind != "path" and "/" not in literal
        if kind in ("str", "int", "path") and (
            following == "path" or (following == "str" and in_one_segment)
        ):
            pattern += f"(?>{regex}?{re.escape(literal)})"
        else:
            pattern += f"(?:{regex}){re.escape(literal)}"
    return re.compile(pattern + "$", re.DOTALL)


@lru_cache(maxsize=4096)
def _shared_segments(a: tuple[str, ...], b: tuple[str, ...]) -> tuple[tuple[str, ...], ...]:
    for one, another in ((a, b), (b, a)):
        if len(one) == 1 and _ANY_PATH.fullmatch(one[0]):
            return (another,)
    if not a or not b:
        return ((),) if a == b else ()
    for wide, narrow in ((a[0], b[0]), (b[0], a[0])):
        if _ANY_PATH.fullmatch(wide) or (
            _segment(wide).covers(_segment(narrow)) and not _ANY_PATH.fullmatch(narrow)
        ):
            # A parameter for any path may end with this segment, or go on.
            rests = [(a[1:], b[1:])]
            rests += [(a, b[1:])] if _ANY_PATH.fullmatch(a[0]) else []
            rests += [(a[1:], b)] if _ANY_PATH.fullmatch(b[0]) else []
            found = ((narrow, *rest) for pair in rests for rest in _shared_segments(*pair))
            return tuple(dict.fromkeys(found))
    return ()


@lru_cache(maxsize=4096)  # merging compares every route of one policy with every one of the other
def _segment(text: str) -> Match:
    return Match.parse(f"/{text}")


@dataclass
class _Branch:
    children: dict[str, "_Branch"] = field(default_factory=dict)  # "{" is any segment
    ending: list[int] = field(default_factory=list)
    open_ended: list[int] = field(default_factory=list)


class Router(Generic[T]):
    def __init__(self, routes: Sequence[tuple[Match, T]], default: T) -> None:
        self._routes = routes
        self._default = default
        self._root = _Branch()
        for index, (match, _) in enumerate(routes):
            self._add(index, match.path)
        self.literal = {
            (method, match.path): self._search(method, match.path)
            for match, _ in routes
            if "{" not in match.path
            for method in match.methods or _METHODS
        }

    def _add(self, index: int, path: str) -> None:
        branch = self._root
        for segment in filter(None, path.split("/")):
            if any(kind not in ("", ":str", ":int") for _, kind in PARAM_REGEX.findall(segment)):
                branch.open_ended.append(index)  # it may span segments
                return
            branch = branch.children.setdefault("{" if "{" in segment else segment, _Branch())
        branch.ending.append(index)

    def find(self, method: str, path: str) -> T:
        return self.literal.get((method, path)) or self._search(method, path)

    def find_template(self, method: str, path: str) -> T:
        """For a path as OpenAPI writes it, where ``{id}`` may be the app's ``{id:int}``."""
        shape = PARAM_REGEX.sub("{}", normalise(path))
        plain = self.find(method, path)
        for match, route in self._routes:
            if route is plain or (match.takes(method) and match.shape == shape):
                return route
        return plain

    def _search(self, method: str, path: str) -> T:
        if not self._routes:
            return self._default
        segments = path.removesuffix("\n").split("/")
        branches = [self._root]
        candidates = self._root.open_ended.copy()
        for segment in segments:
            if segment:
                reached = []
                for branch in branches:
                    for key in (segment, "{") if segment != "{" else "{":
                        child = branch.children.get(key)
                        if child is not None:
                            reached.append(child)
                            candidates += child.open_ended
                branches = reached
                if not branches:
                    break
        for branch in branches:
            candidates += branch.ending
        normal = normalise(path) if candidates else path
        for index in sorted(candidates):
            match, route = self._routes[index]
            if match.takes(method.upper()) and match.fits(normal):
                return route
        return self._default
