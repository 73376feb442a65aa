"""Admission control for ASGI apps: measure a request as it arrives, refuse it before it runs."""

from limits_middleware import limits
from limits_middleware.asgi.admission import Admission
from limits_middleware.asgi.handler import limit_exceeded_handler
from limits_middleware.batches import Batch, aread_batches, read_batches
from limits_middleware.fastapi.protect import guard_of, protect
from limits_middleware.limits import Limit
from limits_middleware.middleware import LimitsMiddleware
from limits_middleware.policy.policy import Policy
from limits_middleware.policy.route import RoutePolicy
from limits_middleware.policy.schemas.annotate import annotate_openapi
from limits_middleware.refusal import LimitExceeded, Refusal
from limits_middleware.rules.errors import PolicyError
from limits_middleware.rules.rule import Rule
from limits_middleware.scan.json.engine import ENGINE

__version__ = "0.1.0"

__all__ = [
    "ENGINE",
    "Admission",
    "Batch",
    "Limit",
    "LimitExceeded",
    "LimitsMiddleware",
    "Policy",
    "PolicyError",
    "Refusal",
    "RoutePolicy",
    "Rule",
    "annotate_openapi",
    "aread_batches",
    "guard_of",
    "limit_exceeded_handler",
    "limits",
    "protect",
    "read_batches",
]
