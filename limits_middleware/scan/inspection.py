"""The inspection of one request, whichever way it came in.

An inspection starts out READING, and moves only forward:

    READING ──── a lenient format can't read on ────> COUNTING
       │                                                 │
       ├── a refusal, with the caller unknown ──> FINDING_ID
       │                                                 │
       └── the end of the body, or a refusal ─────────> DONE

The caller takes every step of ``feed`` and ``finish``, in order, and then asks for the
verdict. Nothing is raised. The verdict depends on the bytes alone, never on their chunking.
"""

from collections.abc import Iterable, Iterator
from enum import Enum, auto
from itertools import chain
from types import MappingProxyType

from limits_middleware.refusal import LimitExceeded, Refusal, past
from limits_middleware.scan.decode.decoder import Decoded, Decoder
from limits_middleware.scan.formats.json import Json
from limits_middleware.scan.headers import BodyHeaders
from limits_middleware.scan.plan import Plan, Reader
from limits_middleware.scan.problems import is_unreadable
from limits_middleware.scan.query import check_query
from limits_middleware.scan.steps import DISCARD, PAUSE, REPLAY, Forward, Park, Reserve, Step
from limits_middleware.scan.verdict import Findings, Verdict


class State(Enum):
    READING = auto()
    COUNTING = auto()
    FINDING_ID = auto()
    DONE = auto()


# Looking a member up on its enum is slow, and these are compared for every piece.
READING, COUNTING, FINDING_ID, DONE = State


class Inspection:
    """With ``call``, the body is just the arguments of the tool or method of that name."""

    def __init__(
        self, plan: Plan, headers: BodyHeaders, query: bytes = b"", call: str | None = None
    ) -> None:
        self.state = READING
        self.refusal: Refusal | None = None
        self._plan, self._strict = plan, plan.format.strict
        self._findings = findings = Findings()
        self._decoder = Decoder(plan, headers)
        self._reader: Reader = (
            plan.format.reader(plan, findings, headers)
            if call is None
            else Json(plan, findings, headers, call)
        )
        self._parked = self._reserved = 0
        self._replayed = b""
        self._query: bytes | None = None
        if headers.length > plan.settings.max_body:
            self._refuse(past("max_body", plan.settings.max_body))
        elif query and plan.query is not None:
            try:
                self._query = check_query(plan.query, findings, query)
            except LimitExceeded as error:
                self._refuse(error.refusal)

    def feed(self, chunk: bytes) -> Iterator[Step]:
        return self._take(self._decoder.feed(chunk), None if self._strict else chunk)

    def finish(self) -> Iterator[Step]:
        if self.state is READING:
            yield from self._take(self._decoder.finish())
        if self.state is READING and not self._decoder.is_empty:
            yield from self._read(self._reader.finish())
        self._end()

    def replay(self, data: bytes) -> None:
        """The answer to a REPLAY step."""
        self._replayed = data

    def abandon(self) -> None:
        """The request has failed for another reason. At most, go on to find its caller."""
        if self.state is not DONE and self._reader.seeks_caller:
            self.state = FINDING_ID
        else:
            self._end()

    def verdict(self) -> Verdict:
        findings, decoder = self._findings, self._decoder
        recoded = decoder.transcoded or (self._strict and decoder.was_compressed)
        return Verdict(
            cost=int(self._reader.cost(decoder.size) * self._plan.settings.cost_factor),
            size=decoder.size,
            tallies=tuple(findings.tallies),
            refusal=self.refusal,
            caller=self._reader.caller,
            clamped=MappingProxyType(findings.clamped),
            skipped=tuple(findings.skipped),
            skip_count=findings.skip_count,
            query=self._query,
            rewritten=findings.rewritten or recoded,
            transcoded=decoder.transcoded,
        )

    def _take(self, decoded: Iterable[Decoded], as_sent: bytes | None = None) -> Iterator[Step]:
        """Do with the decoder's output what the state calls for, then forward ``as_sent``."""
        decoder, reader = self._decoder, self._reader
        for data in decoded:
            if isinstance(data, Refusal):
                if self.state is READING and not is_unreadable(data):
                    yield from self._read(reader.cut_off())
                self._fail(data)
            elif self.state is READING and data:
                yield from self._read(reader.feed(data))
            elif self.state is FINDING_ID:
                yield from reader.seek_caller(data)
                too_far = decoder.size > self._plan.settings.max_body + self._plan.max_drain
                if too_far or not reader.seeks_caller:
                    self._end()
            if self.state is DONE:
                return
            if decoder.was_compressed:
                growth, self._reserved = decoder.window - self._reserved, decoder.window
                yield Reserve(growth) if growth > 0 else PAUSE
        if as_sent and self.state is not DONE:
            yield Forward(as_sent)

    def _read(self, steps: Iterable[Step]) -> Iterator[Step]:
        """Pass on a reader's steps, for as long as the request is being read."""
        try:
            for step in steps:
                if step is REPLAY:
                    while self._parked and self.state is READING:
                        yield REPLAY
                        data, self._replayed = self._replayed, b""
                        self._parked -= len(data)
                        yield from self._read(self._reader.replay(data))
                    yield DISCARD
                else:
                    if type(step) is Park:
                        self._parked += len(step.data)
                    elif step is DISCARD:
                        self._parked = 0
                    # A lenient format inspects a copy, so nothing of it is forwarded.
                    yield step if self._strict else PAUSE
                if self.state is not READING:
                    return
        except LimitExceeded as error:
            self._fail(error.refusal)

    def _fail(self, refusal: Refusal) -> None:
        if self._strict or not is_unreadable(refusal):
            self._refuse(refusal)
        elif self.state is READING:
            self.state = COUNTING

    def _refuse(self, refusal: Refusal) -> None:
        self.refusal = self.refusal or refusal
        self.abandon()

    def _end(self) -> None:
        self.state = DONE
        self._decoder.stop()


def inspect_whole(inspection: Inspection, chunks: Iterable[bytes]) -> Iterator[bytes]:
    """Run an inspection up to its first refusal, using memory freely. Yields the app's body."""
    parked = bytearray()
    for chunk in chain(chunks, [None]):
        for step in inspection.finish() if chunk is None else inspection.feed(chunk):
            if isinstance(step, Forward):
                yield step.data
            elif isinstance(step, Park):
                parked += step.data
            elif step is REPLAY:
                inspection.replay(bytes(parked))
            elif step is DISCARD:
                parked.clear()
        if inspection.refusal is not None:
            return
