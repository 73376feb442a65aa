"""``serve``: any ASGI app behind the guard, with no change to its code."""

import logging
import signal
import sys
from argparse import Namespace
from typing import TYPE_CHECKING

from limits_middleware.asgi.middleware import LimitsMiddleware
from limits_middleware.cli.common import OK, USAGE, UsageError, load_app, require_extra
from limits_middleware.observe.log import logger
from limits_middleware.policy.policy import Policy
from limits_middleware.rules.amounts import UNLIMITED

if TYPE_CHECKING:
    from uvicorn import Config

_WEBSOCKET_MARGIN = 2**20  # so that a message just over our cap gets our answer, not the server's


def run(options: Namespace) -> int:
    require_extra("serve", "uvicorn")
    import uvicorn

    logger.setLevel(logging.INFO)
    policy = _policy(options)
    if not callable(app := load_app(options.app)):
        raise UsageError(f"{options.app} is not an ASGI app.")
    logging.basicConfig(format="%(levelname)s:  %(message)s")
    guarded = LimitsMiddleware(app, policy, record=options.record)
    config = uvicorn.Config(guarded, options.host, options.port)
    _follow(policy, config)
    if options.policy and sys.platform != "win32":
        signal.signal(signal.SIGHUP, lambda *_: _reload(guarded, options, config))
    server = uvicorn.Server(config)
    try:
        server.run()
    except SystemExit:  # uvicorn has said why, such as a port in use
        return USAGE
    return OK if server.started else USAGE


def _policy(options: Namespace) -> Policy:
    own = Policy.from_toml(options.policy) if options.policy else Policy()
    if options.preset is None:
        return own
    return Policy.preset(options.preset, limits=own.given_limits, **own.settings).merge(own)


def _follow(policy: Policy, config: "Config") -> None:
    """uvicorn assembles a WebSocket message before we see it, so its own cap must follow ours."""
    routes, default = policy.compiled.routes, policy.compiled.default
    sockets = [route for route in routes if any(match.takes("WS") for match in route.matches)]
    largest = max(route.settings.max_body for route in (*sockets, default))
    if largest < UNLIMITED:
        config.ws_max_size = max(config.ws_max_size, largest + _WEBSOCKET_MARGIN)


def _reload(guarded: LimitsMiddleware, options: Namespace, config: "Config") -> None:
    try:
        guarded.policy = _policy(options)
    except Exception as error:  # whatever is wrong with the file, the server must go on
        logger.error("The old policy stays in force. %s", error)
    else:
        _follow(guarded.policy, config)
        logger.info("Reloaded %s.", options.policy)
