"""One message on one WebSocket, and what comes of it."""

import asyncio
from contextlib import suppress
from time import perf_counter

from websockets.asyncio.client import ClientConnection, connect
from websockets.exceptions import ConnectionClosed, InvalidStatus, WebSocketException

from limits_middleware.load.client import Outcome, Target
from limits_middleware.load.payloads import size_of, stream
from limits_middleware.load.scenario import Scenario

_STATUSES = {1007: 400, 1008: 422, 1009: 413, 1013: 503, 1011: 500}
_SILENCE = 1.0  # seconds, on top of the time that it took to send


async def converse(target: Target, scenario: Scenario, timeout: float) -> Outcome:
    """An app need not answer, so a socket that stays open has let the message in."""
    outcome = Outcome(chunked=False)
    started = perf_counter()
    url = f"{'wss' if target.tls else 'ws'}://{target.authority}{target.path_of(scenario)}"
    headers = [(name.decode(), value.decode()) for name, value in target.headers]
    try:
        async with asyncio.timeout(timeout):
            socket = await connect(
                url,
                additional_headers=headers,
                compression=None,
                proxy=None,
                max_size=None,
                open_timeout=None,
            )
            try:
                await _exchange(socket, scenario, outcome)
            finally:
                socket.transport.abort()
    except InvalidStatus as error:
        outcome.status = error.response.status_code
        outcome.start = bytes(error.response.body or b"")
    except TimeoutError:
        outcome.error = "timeout"
    except ConnectionRefusedError:
        outcome.error = "no server"
    except (OSError, WebSocketException):
        outcome.error = "reset"
    outcome.seconds = perf_counter() - started
    return outcome


async def _exchange(socket: ClientConnection, scenario: Scenario, outcome: Outcome) -> None:
    started = perf_counter()
    try:
        size = size_of(scenario.body)
        if size:
            await socket.send(stream(scenario.body), text=True)
        outcome.status = 200
        outcome.sent = size
        with suppress(TimeoutError):
            async with asyncio.timeout(
                _SILENCE + 4 * (perf_counter() - started + scenario.seconds)
            ):
                # What comes first may be a greeting, so only an answer or a refusal ends the wait.
                while b'"jsonrpc"' not in outcome.start:
                    outcome.start = (await socket.recv(decode=False))[:4096]
    except ConnectionClosed as closed:
        if closed.rcvd is None:
            outcome.status = None
            outcome.error = "reset"
            return
        code = closed.rcvd.code
        reason = closed.rcvd.reason
        standard_code = code - 3000 if code > 4000 else code  # daphne adds 3000.
        outcome.status = _STATUSES.get(standard_code, 200)
        name, is_ours, _ = reason.partition(": ")
        outcome.start = reason.encode()
        outcome.closed_for = name if is_ours and name.isidentifier() and code != 1011 else ""
