"""One body's way from the wire to its reader."""

from collections.abc import Iterable, Iterator
from typing import TypeAlias

from limits_middleware.refusal import LimitExceeded, Refusal, past
from limits_middleware.scan.decode.inflate import Inflater, inflater_for
from limits_middleware.scan.decode.transcode import Transcoder
from limits_middleware.scan.headers import BodyHeaders
from limits_middleware.scan.plan import Plan
from limits_middleware.scan.problems import unreadable_encoding
from limits_middleware.scan.steps import STEP_BYTES

Decoded: TypeAlias = bytes | Refusal


class Decoder:
    """Yields decoded pieces, with a Refusal among them at the byte that crosses max_body.

    It can go on after that, since an RPC's id may come later. Where it can't decode, it
    yields a Refusal too, and then stops: from there on it only counts.
    """

    def __init__(self, plan: Plan, headers: BodyHeaders) -> None:
        self.received = self.inflated = 0
        self.was_compressed = self._is_plain = False
        self._format, self._headers = plan.format, headers
        self._max_body = plan.settings.max_body
        self._inflater: Inflater | None = None
        self._transcoder = Transcoder() if plan.format.transcodes else None
        self._stopped = not plan.format.inflates

    @property
    def size(self) -> int:
        return max(self.received, self.inflated)

    @property
    def is_empty(self) -> bool:
        return not (self.inflated if self.was_compressed else self.received)

    @property
    def transcoded(self) -> bool:
        return self._transcoder is not None and self._transcoder.active

    @property
    def window(self) -> int:
        """The memory in which the inflater keeps its own output."""
        return min(self._inflater.window, self.inflated) if self._inflater else 0

    def stop(self) -> None:
        self._stopped, self._is_plain, self._inflater = True, False, None

    def feed(self, chunk: bytes) -> Iterable[Decoded]:
        if self._is_plain and len(chunk) <= min(self._max_body - self.received, STEP_BYTES):
            self.received += len(chunk)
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

    def _decode(self, piece: bytes, *, final: bool = False) -> Iterator[Decoded]:
        if self._stopped or not self.received:  # an empty body passes, whatever its headers say
            return
        try:
            if self.received == len(piece):
                self._start()
            text, inflater = self._transcoder, self._inflater
            if inflater is not None and final:
                inflater.finish()
            for data in self._inflate(inflater, piece) if inflater and piece else [piece]:
                if text is None or isinstance(data, Refusal):
                    yield data
                else:
                    yield text.feed(data, final=final)
                    text.check()
            self._is_plain = not (self._stopped or inflater) and (text is None or text.is_utf8)
        except LimitExceeded as error:
            self.stop()
            yield error.refusal

    def _start(self) -> None:
        self._inflater = inflater_for(self._headers.encoding, self._most_to_inflate)
        self.was_compressed = self._inflater is not None
        if self._format.strict and not self._headers.charset_is_readable:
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
