"""The operations of an OpenAPI document, each with the requests that reach it."""

import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from http import HTTPMethod
from itertools import count
from typing import Any, NamedTuple
from urllib.parse import unquote, urlsplit

from limits_middleware.policy.schemas.json_schema import as_list, as_table, follow, read_schema
from limits_middleware.policy.schemas.shapes import Shape
from limits_middleware.rules.errors import PolicyError

PARAMETER = re.compile(r"\{([^{}/]*)\}")
_METHODS = {*HTTPMethod.__members__, "QUERY"}


class Operation(NamedTuple):
    """One way into an app. ``spec`` is its OpenAPI object, or None if nothing describes it."""

    method: str
    paths: tuple[str, ...]
    document: Any = None
    spec: Any = None
    shared_parameters: tuple[Any, ...] = ()
    shapes: Mapping[str, Shape] | None = None
    """Its parameters by their place, if they were read from an app and not from ``spec``."""

    @property
    def matches(self) -> list[str]:
        return [f"{self.method} {path}".strip() for path in self.paths]

    @property
    def content(self) -> Mapping[str, Any]:
        """The kinds of body that it takes, by media type."""
        body = resolved(self.document, as_table(self.spec).get("requestBody"))
        return as_table(body.get("content"))

    def parameters(self, place: str) -> Shape:
        """Those in the query, the path, the headers or the cookies, as the members of an object."""
        if self.shapes is not None:
            return self.shapes[place]
        shape = Shape()
        for listed in (*self.shared_parameters, *as_list(as_table(self.spec).get("parameters"))):
            given = resolved(self.document, listed)
            if given.get("in") == place:
                choices = [read_schema(self.document, given.get("schema"))]
                is_joined = not given.get("explode", True) or given.get("style", "form") != "form"
                choices += [Shape()] if is_joined else []  # Its items then come as one text.
                shape.inside[str(given.get("name"))] = Shape(any_of=choices)
        return shape


def operations(document: Any, prefix: str | None = None) -> list[Operation]:
    """In the order of matching: a concrete path wins over a templated one."""
    if not isinstance(document, Mapping) or not str(document.get("openapi", "")).startswith("3"):
        raise PolicyError("expected an OpenAPI 3 document, such as FastAPI's app.openapi().")
    found = []
    for path, given in as_table(document.get("paths")).items():
        item = resolved(document, given)
        for method, spec in {**item, **as_table(item.get("additionalOperations"))}.items():
            if str(method).upper() in _METHODS and isinstance(spec, Mapping):
                servers = spec.get("servers") or item.get("servers") or document.get("servers")
                # A proxy may take a server's prefix off, so the plain path is listed as well.
                prefixes = [*_prefixes(servers), ""] if prefix is None else [prefix]
                paths = dict.fromkeys(_template(before, str(path)) for before in prefixes)
                shared = tuple(as_list(item.get("parameters")))
                found.append(Operation(method.upper(), tuple(paths), document, spec, shared))
    return sorted(found, key=lambda found: ("{" in found.paths[-1], found.method != "HEAD"))


def _prefixes(servers: object) -> Iterator[str]:
    for server in map(as_table, as_list(servers)):
        url = str(server.get("url", ""))
        for name, variable in as_table(server.get("variables")).items():
            url = url.replace(f"{{{name}}}", str(as_table(variable).get("default", "")))
        with suppress(ValueError):
            yield unquote(urlsplit(url).path)


def _template(prefix: str, path: str) -> str:
    """OpenAPI allows parameter names that a match doesn't."""
    numbers = count(1)

    def rename(found: re.Match[str]) -> str:
        return (
            found[0] if found[1].isidentifier() and found[1].isascii() else f"{{p{next(numbers)}}}"
        )

    before = f"/{prefix.strip().strip('/')}".rstrip("/")
    return before + PARAMETER.sub(rename, re.sub(r"[?#].*", "", path))


def resolved(document: Any, value: object) -> Mapping[str, Any]:
    table = as_table(value)
    return as_table(follow(document, table["$ref"])) if "$ref" in table else table
