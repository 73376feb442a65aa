"""The middleware's verdict, in process."""

import json
import logging
from typing import Any, TypeVar, cast
from urllib.parse import unquote, urlencode

from limits_middleware.policy.compiled import Route
from limits_middleware.policy.matching import Router
from limits_middleware.refusal import LimitExceeded
from limits_middleware.rules.errors import PolicyError
from limits_middleware.rules.table import Cap
from limits_middleware.scan.document import Document
from limits_middleware.scan.headers import BodyHeaders
from limits_middleware.scan.inspector import Inspector, inspect_all
from limits_middleware.scan.problems import malformed
from limits_middleware.scan.urlencoded import check_query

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
    router: Router[Route], request: str, data: T, tool: str | None, rpc_method: str | None
) -> T:
    route, query = find_route(router, request)
    format = route.settings.format
    if (tool is not None and format != "mcp") or (rpc_method is not None and format != "jsonrpc"):
        wanted = (
            "tool= needs format 'mcp'" if tool is not None else "rpc_method= needs format 'jsonrpc'"
        )
        raise PolicyError(f"{wanted}, but {request!r} matches a route with format {format!r}.")
    try:
        checked = _check(route, query, data, rpc_method if tool is None else tool)
    except LimitExceeded as error:
        if route.settings.mode == "enforce":
            raise
        logger.warning("would refuse %s: %s", route.name, json.dumps(error.refusal.detail))
        return data
    return cast(T, checked) if route.settings.mode == "enforce" else data


def _check(route: Route, query: bytes, data: object, call: str | None) -> object:
    plan = route.plan
    findings = plan.new_findings()
    check_query(plan, findings, query)
    as_bytes = isinstance(data, bytes | bytearray | memoryview)
    body = bytes(cast(bytes, data)) if as_bytes else _serialise(route, data)
    arguments = None
    if call is not None:
        arguments = Document(plan, findings, plan.table.roots.get(call, plan.root))
    inspector = Inspector(plan, findings, BodyHeaders(len(body)), arguments)
    pieces = list(inspect_all(inspector, [body]))
    if inspector.refusal is not None:
        raise LimitExceeded(inspector.refusal)
    if not findings.changed:
        return data
    if as_bytes:
        return b"".join(pieces)
    if findings.skipped:  # a single record can't be left out
        raise LimitExceeded(Cap("max_line", plan.settings.max_line).refusal(None, "The record"))
    return json.loads(b"".join(pieces))


def _serialise(route: Route, value: Any) -> bytes:
    try:
        if route.settings.format == "form":
            return urlencode(value, doseq=True).encode()
        text = json.dumps(value, ensure_ascii=False, separators=(",", ":"))
    except RecursionError:
        raise LimitExceeded(Cap("max_depth", route.settings.max_depth).refusal("")) from None
    except (TypeError, ValueError) as error:
        if "integer string conversion" in str(error):
            cap = Cap("max_number_chars", route.settings.max_number_chars)
            raise LimitExceeded(cap.refusal(None, "A number")) from None
        raise malformed(f"The value can't be serialised: {error}.") from None
    return text.encode("utf-8", "surrogatepass")
