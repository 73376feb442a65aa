"""The middleware's verdict, in process."""

import json
import logging
from collections.abc import Iterable, Mapping
from typing import Any, TypeAlias, TypeVar, cast
from urllib.parse import unquote, urlencode

from limits_middleware.policy.compiled import Route
from limits_middleware.policy.matching import Router
from limits_middleware.refusal import LimitExceeded, past
from limits_middleware.rules.amounts import UNLIMITED
from limits_middleware.rules.errors import PolicyError
from limits_middleware.scan.formats import formats_for
from limits_middleware.scan.headers import BodyHeaders
from limits_middleware.scan.inspection import Inspection, inspect_whole
from limits_middleware.scan.problems import malformed

Headers: TypeAlias = Mapping[str, str] | Iterable[tuple[str | bytes, str | bytes]]
T = TypeVar("T")

logger = logging.getLogger("limits_middleware")


def find_route(router: Router[Route], request: str) -> tuple[Route, bytes]:
    """The route for ``"POST /path?query"``, and the query."""
    method, _, target = request.strip().partition(" ")
    path, _, query = target.strip().partition("?")
    if not method.isalpha() or not path.startswith("/"):
        raise PolicyError(f"a request is written like 'POST /path', not {request!r}.")
    return router.find(method.upper(), unquote(path)), query.encode()


def check(
    route: Route,
    query: bytes,
    data: T,
    headers: Headers,
    tool: str | None,
    rpc_method: str | None,
    budget: int = UNLIMITED,
) -> T:
    for keyword, group, name in (("tool", "tools", tool), ("rpc_method", "methods", rpc_method)):
        if name is not None and route.plan.format.rule_group != group:
            wanted = f"{keyword}= needs format {formats_for(group)[0]!r}"
            raise PolicyError(f"{wanted}, but route {route.name!r} has {route.settings.format!r}.")
    try:
        checked = _check(route, query, data, headers, rpc_method if tool is None else tool, budget)
    except LimitExceeded as error:
        if route.enforced:
            raise
        logger.warning("would refuse %s: %s", route.name, json.dumps(error.refusal.detail))
        return data
    return cast(T, checked) if route.enforced else data


def _check(
    route: Route, query: bytes, data: object, headers: Headers, call: str | None, budget: int
) -> object:
    as_bytes = isinstance(data, bytes | bytearray | memoryview)
    body = bytes(cast(bytes, data)) if as_bytes else _serialise(route, data)
    pairs = headers.items() if isinstance(headers, Mapping) else headers
    described = BodyHeaders.read((_encoded(name), _encoded(value)) for name, value in pairs)
    inspection = Inspection(route.plan, described._replace(length=len(body)), query, call, budget)
    pieces = list(inspect_whole(inspection, [body]))
    verdict = inspection.verdict()
    if verdict.refusal is not None:
        raise LimitExceeded(verdict.refusal)
    if not verdict.rewritten:
        return data
    if as_bytes:
        return b"".join(pieces)
    if verdict.skipped:  # a single record can't be left out
        raise LimitExceeded(past("max_line", route.settings.max_line, subject="The record"))
    return json.loads(b"".join(pieces))


def _encoded(text: str | bytes) -> bytes:
    return text.encode("latin-1", "replace") if isinstance(text, str) else text


def _serialise(route: Route, value: Any) -> bytes:
    try:
        if route.plan.format.flat:
            return urlencode(value, doseq=True).encode()
        text = json.dumps(value, ensure_ascii=False, separators=(",", ":"))
    except RecursionError:
        raise LimitExceeded(past("max_depth", route.settings.max_depth, "")) from None
    except (TypeError, ValueError) as error:
        if "integer string conversion" in str(error):
            most = route.settings.max_number_chars
            raise LimitExceeded(past("max_number_chars", most, subject="A number")) from None
        raise malformed(f"The value can't be serialised: {error}.") from None
    return text.encode("utf-8", "surrogatepass")
