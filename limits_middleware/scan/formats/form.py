"""``form``: multipart where the Content-Type says so, and urlencoded otherwise."""

from limits_middleware.scan.formats.urlencoded import Urlencoded
from limits_middleware.scan.headers import MULTIPART, BodyHeaders
from limits_middleware.scan.plan import Format, Plan, Reader
from limits_middleware.scan.verdict import Findings

FAMILIES = frozenset({"form", "keys"})


def reader(plan: Plan, findings: Findings, headers: BodyHeaders) -> Reader:
    if headers.media_type != MULTIPART:
        return Urlencoded(plan, findings, headers)
    from limits_middleware.scan.formats.multipart import Multipart  # most services never need it

    return Multipart(plan, findings, headers)


FORMAT = Format(reader, FAMILIES, "fields", media_type=MULTIPART, transcodes=False, flat=True)
