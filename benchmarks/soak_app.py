"""One replica of the soak: the demo, with quotas in a store and a policy that SIGHUP reloads."""

import os
import signal
from itertools import count

from starlette.applications import Starlette

from demo_app.service import Memory, build_policy
from demo_app.web.app import create_app
from limits_middleware import LimitsMiddleware, Policy, RoutePolicy


def policy(generation: int) -> Policy:
    """A refusal at /generation shows which one is in force."""
    own = Policy(
        [RoutePolicy("POST /generation", max_body=generation)],
        quota=["300 requests/10 s", "4 GiB/10 s"],
        quota_store=os.environ["QUOTA_STORE"],
        budget="256 MiB",
        max_spool="256 MiB",
    )
    return build_policy().merge(own)


def build() -> Starlette:
    def reload(*_: object) -> None:
        layer = app.middleware_stack
        while not isinstance(layer, LimitsMiddleware):
            layer = layer.app  # type: ignore[union-attr]
        layer.policy = policy(next(generations))

    memory = Memory(os.environ["STORE"])
    generations = count(1)
    memory.policy = policy(next(generations))
    app = create_app(memory)
    signal.signal(signal.SIGHUP, reload)
    return app
