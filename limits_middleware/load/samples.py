"""Valid requests from the user, for payloads to grow from."""

import json
from collections.abc import Sequence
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
    fields: Sequence[tuple[str, object]] = ()
    """A form's, in their order, with those that are repeated or blank."""
    is_urlencoded: bool = False
    """Its body is a form that can be sent as it is."""


def read_sample(policy: CompiledPolicy, request: str, file: str) -> Sample:
    route, query = check.find_route(policy.router, request)
    method, target = request.split(maxsplit=1)
    if method.upper() == "DELETE":
        raise UsageError("--sample: DELETE is never sent, since an app would carry it out.")
    try:
        body = Path(file).read_bytes()
    except OSError as error:
        raise UsageError(f"--sample: can't read {file}: {error.strerror}.") from None
    format = route.plan.format
    document = None
    fields = []
    is_urlencoded = False
    try:
        if body.strip() and format.families:
            text = body.decode(json.detect_encoding(body)).strip()
            body = text.encode()
            if "form" in format.families and "=" in text and not text.startswith(("{", "[", '"')):
                fields = parse_qsl(text, keep_blank_values=True)
                document = dict(fields)
                is_urlencoded = not any(is_a_file(value) for _, value in fields)
            else:
                document = json.loads(text.split("\n")[0] if "lines" in format.families else text)
                if not format.flat:
                    check.check(route, query, document, (), None, None)
                elif isinstance(document, dict):
                    listed = {k: v if isinstance(v, list) else [v] for k, v in document.items()}
                    fields = [(name, value) for name in listed for value in listed[name]]
    except LimitExceeded as error:
        raise UsageError(f"--sample: the policy refuses {file}: {error}") from None
    except (ValueError, RecursionError) as error:
        raise UsageError(f"--sample: {file} is not JSON, or a form's fields ({error}).") from None
    path = unquote(target.strip().partition("?")[0])
    body = body if body.strip() else b""
    return Sample(
        route, method.upper(), path, query.decode(), body, document, fields, is_urlencoded
    )


def is_a_file(value: object) -> bool:
    """As curl marks one."""
    return isinstance(value, str) and value.startswith("@")
