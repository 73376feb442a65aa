"""The inspection of one request, whichever way it came in.

An inspection only ever moves down this list of states:

    READING      its reader measures each piece
    COUNTING     a lenient format has nothing more to read, so only max_body applies
    FINDING_ID   it has been refused, and reads on only to learn whom to reply to
    DONE         the body has ended, or there is nothing more to learn

The caller takes every step of ``begin``, ``feed`` and ``finish``, in order, and then asks for
the verdict. Nothing is raised. The verdict depends on the bytes alone, never on their chunking.
"""

from collections.abc import Iterable, Iterator
from enum import Enum, auto
from itertools import chain
from types import MappingProxyType

from limits_middleware.refusal import LimitExceeded, Refusal, past
from limits_middleware.rules.amounts import UNLIMITED
from limits_middleware.scan.cost import raw_cost, too_costly
from limits_middleware.scan.decode.decoder import Decoded, Decoder
from limits_middleware.scan.formats.json import Json
from limits_middleware.scan.headers import BodyHeaders
from limits_middleware.scan.plan import Plan, Reader
from limits_middleware.scan.problems import is_unreadable
from limits_middleware.scan.query import check_query
from limits_middleware.scan.steps import (
    DISCARD,
    PAUSE,
    REPLAY,
    STEP_BYTES,
    Forward,
    Park,
    Reserve,
    Step,
)
from limits_middleware.scan.verdict import Findings, Verdict


class State(Enum):
    READING = auto()
    COUNTING = auto()
    FINDING_ID = auto()
    DONE = auto()


# Looking a member up on its enum is slow, and these are compared for every piece.
READING, COUNTING, FINDING_ID, DONE = State


class Inspection:
    """With ``call``, the body is just the arguments of the tool or method of that name.

    A body whose values can't be parsed within ``budget`` is refused.
    """

    def __init__(
        self,
        plan: Plan,
        headers: BodyHeaders,
        query: bytes = b"",
        call: str | None = None,
        budget: int = UNLIMITED,
    ) -> None:
        self._budget = budget
        self.state = READING
        self.refusal: Refusal | None = None
        format = plan.format.by_label(plan, headers) if plan.format.by_label else plan.format
        self._plan = plan
        self._strict = format.strict
        self._findings = findings = Findings()
        self._decoder = Decoder(plan, format, headers)
        self._reader: Reader = (
            format.reader(plan, findings, headers)
            if call is None
            else Json(plan, findings, headers, call)
        )
        # An app that ignores Content-Encoding parses the bytes as they were sent.
        has_two_readings = headers.encoding and format.inflates and not self._strict
        self._as_sent = format.reader(plan, findings, headers) if has_two_readings else None
        self._parked = self._reserved = 0
        self._replayed = b""
        self._query = query
        if headers.length > plan.settings.max_body:
            self._refuse(past("max_body", plan.settings.max_body))

    def begin(self) -> Iterator[Step]:
        """Check what comes before the body."""
        has_work = self._query or self._plan.fills_query
        if has_work and self._plan.query is not None and self.state is READING:
            yield from self._read(check_query(self._plan.query, self._findings, self._query))

    def feed(self, chunk: bytes) -> Iterator[Step]:
        if self._as_sent is not None:
            return self._feed_both(self._as_sent, chunk)
        return self._take(self._decoder.feed(chunk), None if self._strict else chunk)

    def finish(self) -> Iterator[Step]:
        if self.state is READING:
            yield from self._take(self._decoder.finish())
        if self.state is READING and not self._decoder.is_empty:
            yield from self._read(self._reader.finish())
        if self.state is READING and self._as_sent is not None and self._decoder.received:
            yield from self._read(self._as_sent.finish())
        if self.refusal is None and self._is_too_costly():
            self._refuse(too_costly(self._budget))
        self.stop()

    def _is_too_costly(self) -> bool:
        """A body that is mostly text costs a few times its size, and ``max_body`` bounds that."""
        size = self._decoder.size
        if size <= STEP_BYTES:  # A glance must come to the same verdict.
            return False
        values = max(reader.cost_of_values() for reader in (self._reader, self._as_sent) if reader)
        return values > size and values + raw_cost(size) > self._budget

    def replay(self, data: bytes) -> None:
        """The answer to a REPLAY step."""
        self._replayed = data

    def abandon(self) -> None:
        """The request has failed for another reason. At most, go on to find its caller."""
        if self.state is not DONE and self._reader.seeks_caller:
            self.state = FINDING_ID
        else:
            self.stop()

    def stop(self) -> None:
        """Read no further, and free the decoder."""
        self.state = DONE
        self._decoder.stop()

    def verdict(self) -> Verdict:
        findings = self._findings
        decoder = self._decoder
        recoded = decoder.sent_as.unit > 1 or (self._strict and decoder.was_compressed)
        cost = self._reader.cost(decoder.size)
        if self._as_sent is not None:
            cost = max(cost, self._as_sent.cost(decoder.received))
        return Verdict(
            cost=int(cost * self._plan.settings.cost_factor) + findings.added_cost(),
            size=decoder.size,
            tallies=tuple(findings.tallies),
            refusal=self.refusal,
            caller=self._reader.caller,
            clamped=MappingProxyType(findings.clamped),
            skipped=tuple(findings.skipped),
            skip_count=findings.skip_count,
            query=findings.query,
            rewritten=findings.rewritten or recoded,
            sent_as=decoder.sent_as,
            tokens=findings.tokens(),
            lane=findings.lane,
        )

    def _feed_both(self, as_sent: Reader, chunk: bytes) -> Iterator[Step]:
        for start in range(0, len(chunk), STEP_BYTES):
            piece = chunk[start : start + STEP_BYTES]
            if self.state is READING:
                room = self._plan.settings.max_body - self._decoder.received
                yield from self._read(as_sent.feed(piece[:room]))
            yield from self._take(self._decoder.feed(piece), piece)

    def _take(self, decoded: Iterable[Decoded], as_sent: bytes | None = None) -> Iterator[Step]:
        """Do with the decoder's output what the state calls for, then forward ``as_sent``."""
        decoder = self._decoder
        reader = self._reader
        for data in decoded:
            if not isinstance(data, bytes):
                if isinstance(data, Refusal):
                    if self.state is READING and data.rule == "max_body":
                        yield from self._read(reader.cut_off())
                    self._refuse(data)
            elif self.state is READING and data:
                self._findings.sent_as = decoder.sent_as
                yield from self._read(reader.feed(data))
            elif self.state is FINDING_ID:
                yield from reader.seek_caller(data)
                too_far = decoder.size > self._plan.settings.max_body + self._plan.max_drain
                if too_far or not reader.seeks_caller:
                    self.stop()
            if self.state is DONE:
                return
            if decoder.was_compressed or self._findings.listed:
                needed = decoder.memory + self._findings.memory
                reserved = self._reserved
                self._reserved = needed
                yield PAUSE if needed == reserved else Reserve(needed)
                if self.state is DONE:
                    return
        if as_sent and self.state is not DONE:
            yield Forward(as_sent)

    def _read(self, steps: Iterable[Step]) -> Iterator[Step]:
        """Pass on a reader's steps, for as long as the request is being read."""
        try:
            for step in steps:
                if step is REPLAY:
                    while self._parked and self.state is READING:
                        yield REPLAY
                        data = self._replayed
                        self._replayed = b""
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


def inspect_whole(inspection: Inspection, chunks: Iterable[bytes]) -> Iterator[bytes]:
    """Run an inspection up to its first refusal, using memory freely. Yields the app's body."""
    parked = bytearray()
    for steps in chain([inspection.begin()], map(inspection.feed, chunks), [inspection.finish()]):
        for step in steps:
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
