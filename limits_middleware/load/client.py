"""One request on one connection. It listens while it sends, and stops at the answer."""

import asyncio
import json
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from string import punctuation
from time import perf_counter
from typing import Any
from urllib.parse import quote

import h11

from limits_middleware.dialects import DIALECTS
from limits_middleware.load.payloads import size_of, stream
from limits_middleware.load.scenario import Scenario

REQUEST_TIMEOUT = 60  # seconds
_KEPT = 4096  # of an answer; ours are shorter
_OF_THE_BODY = (b"content-type", b"content-encoding", b"content-length", b"transfer-encoding")
_RPC_ERROR = re.compile(rb'"error":\s*\{\s*"(?:code|message)"|"isError":\s*true')
TRICKLED = 600  # bytes that a stalled upload keeps back, to send one each second


@dataclass(frozen=True)
class Target:
    host: str
    port: int
    prefix: str = ""
    tls: bool = False
    headers: Sequence[tuple[bytes, bytes]] = ()
    source: str = ""
    """The address to send from, where that is to tell one client from another."""

    def path_of(self, scenario: Scenario) -> str:
        path = self.prefix + quote(scenario.path) if scenario.path != "/" else self.prefix or "/"
        return path + (f"?{quote(scenario.query, punctuation)}" if scenario.query else "")

    @property
    def authority(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


@dataclass
class Outcome:
    chunked: bool
    status: int | None = None
    error: str = ""  # why there is no status
    sent: int = 0  # before the answer began
    seconds: float = 0
    response_bytes: int = 0
    start: bytes = b""
    quotas: bytes = b""  # its RateLimit-Policy header
    closed_for: str = ""  # the limit that a WebSocket's close reason names

    @property
    def is_success(self) -> bool:
        """An RPC's error, or a tool's, comes with status 200."""
        is_rpc_error = b'"jsonrpc"' in self.start and _RPC_ERROR.search(self.start)
        return 200 <= (self.status or 0) < 300 and not is_rpc_error and not self.refusal

    @property
    def refusal(self) -> dict[str, Any]:
        """The ``status`` and ``rule``, if the answer is one of our refusals in any protocol."""
        if self.closed_for:
            return {"status": self.status, "rule": self.closed_for}
        with suppress(ValueError):
            document = json.loads(self.start)
            for dialect in DIALECTS.values():
                found = dialect.recognise(self.status or 0, document)
                if found:
                    return {"status": found[0], "rule": found[1]}
        return {}


async def send(
    target: Target,
    scenario: Scenario,
    *,
    chunked: bool = False,
    timeout: float = REQUEST_TIMEOUT,
    outcome: Outcome | None = None,
) -> Outcome:
    """Give an ``outcome`` to follow its progress."""
    outcome = outcome or Outcome(chunked)
    started = perf_counter()
    try:
        async with asyncio.timeout(timeout):
            reader, writer = await asyncio.open_connection(
                target.host,
                target.port,
                ssl=target.tls or None,
                local_addr=(target.source, 0) if target.source else None,
            )
            http = h11.Connection(h11.CLIENT)
            upload = asyncio.create_task(_upload(http, writer, target, scenario, outcome))
            try:
                if scenario.kind == "abandoned":
                    await upload
                    outcome.error = "left"
                    await _hang_up(reader, writer)
                else:
                    await _listen(http, reader, upload, outcome, started)
            finally:
                upload.cancel()
                writer.transport.abort()
    except TimeoutError:
        outcome.error = "timeout"
    except ConnectionRefusedError:
        outcome.error = "no server"
    except (OSError, h11.RemoteProtocolError):
        outcome.error = "reset"
    outcome.seconds = outcome.seconds or perf_counter() - started
    return outcome


async def _hang_up(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    """Wait for the server to notice, or these would pile up beyond ``--concurrency``."""
    with suppress(OSError, NotImplementedError):  # TLS can't half-close
        writer.write_eof()
        await asyncio.wait_for(reader.read(1), 1)


async def _upload(
    http: h11.Connection,
    writer: asyncio.StreamWriter,
    target: Target,
    scenario: Scenario,
    outcome: Outcome,
) -> None:
    size = size_of(scenario.body)
    usual = {
        b"host": target.authority.encode("idna"),
        b"accept": b"application/json, text/event-stream",
    }
    # A user's header replaces a usual one. But only we know how each payload is written.
    headers = [*(usual | dict(target.headers)).items()]
    headers = [header for header in headers if header[0] not in _OF_THE_BODY]
    headers.append((b"content-type", scenario.content_type))
    if scenario.encoding:
        headers.append((b"content-encoding", scenario.encoding))
    if outcome.chunked:
        headers.append((b"transfer-encoding", b"chunked"))
    else:
        headers.append((b"content-length", b"%d" % size))
    path = target.path_of(scenario)
    stop = {"slow": 1, "abandoned": size // 2, "stalled": size - TRICKLED}.get(scenario.kind, size)
    with suppress(OSError):  # the answer may still be there to read
        writer.write(http.send(h11.Request(method=scenario.method, target=path, headers=headers)))
        for chunk in stream(scenario.body):
            room = stop - outcome.sent
            writer.write(http.send(h11.Data(chunk[:room])))
            outcome.sent += len(chunk[:room])
            await writer.drain()
            await asyncio.sleep(0)  # drain() only yields when the buffer is full
            if outcome.sent == stop < size:
                for _ in range(TRICKLED - 1 if scenario.kind == "stalled" else 0):
                    await asyncio.sleep(1)
                    writer.write(http.send(h11.Data(chunk[-1:])))
                return
        writer.write(http.send(h11.EndOfMessage()))


async def _listen(
    http: h11.Connection,
    reader: asyncio.StreamReader,
    upload: "asyncio.Task[None]",
    outcome: Outcome,
    started: float,
) -> None:
    while not isinstance(event := http.next_event(), h11.EndOfMessage):
        if event is h11.NEED_DATA:
            http.receive_data(await reader.read(2**16))
        elif isinstance(event, h11.Response):
            upload.cancel()
            outcome.status = event.status_code
            outcome.seconds = perf_counter() - started
            outcome.quotas = dict(event.headers).get(b"ratelimit-policy", b"")
        elif isinstance(event, h11.Data):
            outcome.response_bytes += len(event.data)
            if len(outcome.start) < _KEPT:
                outcome.start += event.data[:_KEPT]
                if outcome.refusal:  # its last byte would wait for the rest of our upload
                    return
        elif not isinstance(event, h11.InformationalResponse):
            raise ConnectionResetError
