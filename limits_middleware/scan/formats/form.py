"""``form``: multipart where the Content-Type suggests that, and urlencoded otherwise."""

from dataclasses import replace

from limits_middleware.scan.formats import multipart, urlencoded
from limits_middleware.scan.formats.parts import FormReader
from limits_middleware.scan.headers import MULTIPART, BodyHeaders
from limits_middleware.scan.plan import Plan
from limits_middleware.scan.verdict import Findings


def reader(plan: Plan, findings: Findings, headers: BodyHeaders) -> FormReader:
    if headers.media_type == MULTIPART or headers.names_a_boundary:
        return multipart.Multipart(plan, findings, headers)
    return urlencoded.Urlencoded(plan, findings, headers)


FORMAT = replace(multipart.FORMAT, reader=reader)
