"""Attributes for the current OpenTelemetry span. We never import that package ourselves."""

import sys

from limits_middleware.refusal import Refusal


def describe(refusal: Refusal | None, waited: float) -> None:
    trace = sys.modules.get("opentelemetry.trace")
    if trace is None:
        return
    span = trace.get_current_span()
    if refusal is not None:
        span.set_attribute("limits.rule", refusal.rule)
    if refusal is not None and refusal.limit is not None:
        span.set_attribute("limits.limit", refusal.limit)
    if waited:
        span.set_attribute("limits.waited", waited)
