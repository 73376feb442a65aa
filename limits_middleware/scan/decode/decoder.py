"""One body's way from the wire to its reader."""

import re
from collections.abc import Iterable, Iterator
from typing import TypeAlias

from limits_middleware.refusal import LimitExceeded, Refusal, past
from limits_middleware.scan.decode.charsets import are_readable, charsets_in
from limits_middleware.scan.decode.inflate import (
    Inflater,
    OutOfBounds,
    inflater_for,
    names_a_known_coding,
)
from limits_middleware.scan.decode.transcode import AS_UTF8, Transcoder
from limits_middleware.scan.headers import BodyHeaders
from limits_middleware.scan.plan import Format, Plan
from limits_middleware.scan.problems import unreadable_encoding
from limits_middleware.scan.steps import PAUSE, STEP_BYTES, Signal

Decoded: TypeAlias = bytes | Refusal | Signal

_NOT_TEXT = re.compile(rb"[\x00-\x08\x0e-\x1f]")


class Decoder:
    """Yields decoded pieces, with a Refusal among them at the byte that crosses max_body.

    It can go on after that, since an RPC's id may come later. Where it can't decode, it stops,
    and from there on only counts. A strict format gets a Refusal for that; a lenient one only
    if the body really is compressed. Before its ``memory`` is first used, it yields PAUSE.
    """

    def __init__(self, plan: Plan, format: Format, headers: BodyHeaders) -> None:
        self.received = self.inflated = self._first_byte = 0
        self.was_compressed = self._is_plain = False
        self.stopped = False
        self.sent_as = AS_UTF8
        self._format = format.as_form if format.as_form and headers.is_form else format
        self._plan = plan
        self._headers = headers
        self._max_body = plan.settings.max_body
        self._inflater: Inflater | None = None
        self._transcoder = Transcoder() if self._format.transcodes else None
        self._unless_text: Refusal | None = None

    @property
    def size(self) -> int:
        return max(self.received, self.inflated)

    @property
    def is_empty(self) -> bool:
        return not (self.inflated if self.was_compressed else self.received)

    @property
    def memory(self) -> int:
        """What the inflater may take for its next piece."""
        return self._inflater.memory(self._first_byte, self.inflated) if self._inflater else 0

    def stop(self) -> None:
        self.stopped = True
        self._is_plain = False
        self._inflater = None

    def feed(self, chunk: bytes) -> Iterable[Decoded]:
        size = len(chunk)
        if self._is_plain and size <= STEP_BYTES and self.received + size <= self._max_body:
            self.received += size
            return (chunk,)
        return self._split(chunk)

    def finish(self) -> Iterator[Decoded]:
        return self._decode(b"", final=True)

    def _split(self, chunk: bytes) -> Iterator[Decoded]:
        at = 0
        while at < len(chunk):
            room = self._max_body - self.received
            if room == 0:
                yield past("max_body", self._max_body)
            piece = chunk[at : at + (room if 0 < room < STEP_BYTES else STEP_BYTES)]
            at += len(piece)
            self.received += len(piece)
            yield from self._decode(piece)
            if self._unless_text is not None and _NOT_TEXT.search(piece):
                yield self._unless_text

    def _decode(self, piece: bytes, *, final: bool = False) -> Iterator[Decoded]:
        if self.stopped or not self.received:  # an empty body passes, whatever its headers say
            return
        try:
            if self.received == len(piece):
                self._start(piece)
                yield PAUSE
            text = self._transcoder
            inflater = self._inflater
            if inflater is not None and final:
                inflater.finish()
            for data in self._inflate(inflater, piece) if inflater and piece else [piece]:
                if text is None or not isinstance(data, bytes):
                    yield data
                else:
                    utf8 = text.feed(data, final=final)
                    self.sent_as = text.sent_as
                    yield utf8
                    text.check()
            self._is_plain = not (self.stopped or inflater) and (text is None or text.is_utf8)
        except LimitExceeded as error:
            self.stop()
            if self._format.strict or isinstance(error, OutOfBounds):
                yield error.refusal
            elif not self.was_compressed and names_a_known_coding(self._headers.encoding):
                self._unless_text = error.refusal  # the app may undo what we couldn't

    def _start(self, piece: bytes) -> None:
        headers = self._headers
        format = self._format
        # A middleware that has undone gzip may have left the header. No gzip opens like JSON.
        is_undone = self._plan.format.by_label and headers.encoding == b"gzip" and piece[0] in b"{["
        if headers.encoding and format.inflates and not is_undone:
            most_tiny = self._plan.settings.max_tiny_members
            self._inflater = inflater_for(headers.encoding, self._most_to_inflate, most_tiny)
            self.was_compressed = self._inflater is not None
            self._first_byte = piece[0]
        if format.strict and not are_readable(
            charsets_in(headers.types), may_be_wide=format.transcodes
        ):
            raise unreadable_encoding("The body's charset is not supported. Send UTF-8.")

    def _most_to_inflate(self) -> int:
        room = self._max_body - self.inflated
        return room + 1 if 0 <= room < STEP_BYTES else STEP_BYTES

    def _inflate(self, inflater: Inflater, piece: bytes) -> Iterator[Decoded]:
        for data in inflater.feed(piece):
            room = self._max_body - self.inflated
            self.inflated += len(data)
            if 0 <= room < len(data):
                refusal = past("max_body", self._max_body, subject="The inflated body")
                yield from (data[:room], refusal, data[room:])
            else:
                yield data
