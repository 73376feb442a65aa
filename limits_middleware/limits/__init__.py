"""The constant table: every named limit, with its default value.

The entries are written in one file for each owner, and all are attributes of this module.
A policy may give any of them another value, so a service reads ``policy.limits``.
Bytes are UTF-8 bytes; chars are Unicode code points.
"""

import json
import sys

from limits_middleware.limits.library import *
from limits_middleware.limits.limit import Limit as Limit
from limits_middleware.limits.memory_service import *
from limits_middleware.limits.presets import *


def clamp_recall_limit(limit: int) -> int:
    """``limit``, or the default MAX_RECALL_LIMIT if that is less."""
    return min(limit, int(MAX_RECALL_LIMIT))


def clamp_hops(hops: int) -> int:
    """``hops``, or the default MAX_WHY_HOPS if that is less."""
    return min(hops, int(MAX_WHY_HOPS))


def clamp_token_budget(tokens: int) -> int:
    """``tokens``, or the default MAX_TOKEN_BUDGET if that is less."""
    return min(tokens, int(MAX_TOKEN_BUDGET))


def metadata_bytes(meta: object) -> int:
    """The size of ``meta`` as compact UTF-8 JSON.

    What can't be serialised measures ``sys.maxsize``, so that a check fails closed.
    """
    try:
        text = json.dumps(meta, ensure_ascii=False, separators=(",", ":"))
    except (TypeError, ValueError, RecursionError):
        return sys.maxsize
    return len(text.encode("utf-8", "surrogatepass"))
