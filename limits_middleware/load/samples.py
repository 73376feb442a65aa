"""Valid requests from the user, for payloads to grow from."""

import json
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import parse_qsl, unquote

from limits_middleware.policy import check
from limits_middleware.policy.compiled import CompiledPolicy, Route
from limits_middleware.refusal import LimitExceeded
from limits_middleware.rules.errors import UsageError


class Sample(NamedTuple):
    route: Route
    method: str
    path: str
    query: str = ""
    body: bytes = b""
    document: Any = None
    """Its JSON: of JSON Lines the first record, and of a form the fields."""


def read_sample(policy: CompiledPolicy, request: str, file: str) -> Sample:
    route, query = check.find_route(policy.router, request)
    method, target = request.split(maxsplit=1)
    if method.upper() == "DELETE":
        raise UsageError("--sample: DELETE is never sent, since an app would carry it out.")
    try:
        body = Path(file).read_bytes()
    except OSError as error:
        raise UsageError(f"--sample: can't read {file}: {error.strerror}.") from None
    format, document = route.plan.format, None
    try:
        if body.strip() and format.families:
            text = body.decode(json.detect_encoding(body)).strip()
            is_a_form = format.flat and not text.startswith("{")
            first = text.splitlines()[0] if "lines" in format.families else text
            document = (
                dict(parse_qsl(text, strict_parsing=True)) if is_a_form else json.loads(first)
            )
            body = json.dumps(document, separators=(",", ":")).encode()
            if not format.flat:
                check.check(route, query, document, (), None, None)
    except LimitExceeded as error:
        raise UsageError(f"--sample: the policy refuses {file}: {error}") from None
    except (ValueError, RecursionError) as error:
        raise UsageError(f"--sample: {file} is not JSON, or a form's fields ({error}).") from None
    path = unquote(target.strip().partition("?")[0])
    return Sample(
        route, method.upper(), path, query.decode(), body if body.strip() else b"", document
    )
