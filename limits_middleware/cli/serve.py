"""``serve``: any ASGI app behind the guard, with no change to its code."""

import json
import logging
import os
import signal
import sys
from argparse import Namespace
from contextlib import suppress
from inspect import signature
from typing import TYPE_CHECKING, Any

from limits_middleware.cli.common import OK, USAGE, UsageError, load_app, require_extra
from limits_middleware.middleware import LimitsMiddleware
from limits_middleware.observe.log import logger
from limits_middleware.policy.policy import Policy
from limits_middleware.rules.amounts import UNLIMITED

if TYPE_CHECKING:
    from uvicorn import Config

_OPTIONS = "_LIMITS_SERVE_OPTIONS"
_FOR_WORKERS = ("app", "policy", "preset", "record")
_WEBSOCKET_MARGIN = 2**20  # so that a message just over our cap gets our answer, not the server's


def run(options: Namespace) -> int:
    require_extra("serve", "uvicorn")
    import uvicorn

    config = uvicorn.Config("", options.host, options.port)
    try:
        if options.workers > 1:
            return _run_workers(options, config)
        config.app = _guarded(options, config)
        server = uvicorn.Server(config)
        server.run()
    except SystemExit:  # uvicorn has said why, such as a port in use.
        return USAGE
    return OK if server.started else USAGE


def _run_workers(options: Namespace, config: "Config") -> int:
    import uvicorn
    from uvicorn.supervisors import Multiprocess

    class Reloading(Multiprocess):
        def handle_hup(self) -> None:
            """uvicorn would restart them, and a mistake in the file would then stop the service."""
            for pid in filter(None, (worker.pid for worker in self.processes)):
                with suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGHUP)

    _guarded(options, config)  # This finds any mistake before the workers do.
    os.environ[_OPTIONS] = json.dumps({key: getattr(options, key) for key in _FOR_WORKERS})
    config.app = f"{__name__}:{app_of_a_worker.__name__}"
    config.factory = True
    config.workers = options.workers
    given: dict[str, Any] = {"sockets": [config.bind_socket()]}
    if "target" in signature(Multiprocess).parameters:  # An older uvicorn needs to be told.
        given["target"] = uvicorn.Server(config).run
    (Reloading if options.policy else Multiprocess)(config, **given).run()
    return OK


def app_of_a_worker() -> LimitsMiddleware:
    return _guarded(Namespace(**json.loads(os.environ[_OPTIONS])), None)


def _guarded(options: Namespace, config: "Config | None") -> LimitsMiddleware:
    logger.setLevel(logging.INFO)
    policy = _policy(options)
    app = load_app(options.app)
    if not callable(app):
        raise UsageError(f"{options.app} is not an ASGI app.")
    logging.basicConfig(format="%(levelname)s:  %(message)s")
    guarded = LimitsMiddleware(app, policy, record=options.record)
    _follow(policy, config)
    if options.policy and sys.platform != "win32":
        signal.signal(signal.SIGHUP, lambda *_: _reload(guarded, options, config))
    return guarded


def _policy(options: Namespace) -> Policy:
    own = Policy.from_toml(options.policy) if options.policy else Policy()
    if options.preset is None:
        return own
    return Policy.preset(options.preset, limits=own.given_limits, **own.settings).merge(own)


def _follow(policy: Policy, config: "Config | None") -> None:
    """uvicorn assembles a WebSocket message before we see it, so its own cap must follow ours."""
    routes = policy.compiled.routes
    default = policy.compiled.default
    sockets = [route for route in routes if any(match.takes("WS") for match in route.matches)]
    largest = max(route.settings.max_body for route in (*sockets, default))
    if config is not None and largest < UNLIMITED:
        config.ws_max_size = max(config.ws_max_size, largest + _WEBSOCKET_MARGIN)


def _reload(guarded: LimitsMiddleware, options: Namespace, config: "Config | None") -> None:
    try:
        guarded.policy = _policy(options)
    except Exception as error:  # whatever is wrong with the file, the server must go on
        logger.error("The old policy stays in force. %s", error)
    else:
        _follow(guarded.policy, config)
        logger.info("Reloaded %s.", options.policy)
