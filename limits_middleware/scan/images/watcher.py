"""The caps on one value that is a file: its decoded bytes, and its pixels."""

from array import array
from collections.abc import Callable

from limits_middleware.refusal import LimitExceeded, Refusal, place_of
from limits_middleware.rules.table import Media, Table
from limits_middleware.scan.images import base64_text
from limits_middleware.scan.images.kinds import HEAD_BYTES, kind_of
from limits_middleware.scan.images.probe import Probe
from limits_middleware.scan.images.walks import Unclear
from limits_middleware.scan.problems import over
from limits_middleware.scan.verdict import Findings

_STEPS_PER_FRAME = 20  # Beginning an image takes about as long as this many steps of a walk.


class Watcher:
    """Feed it the value, as base64 text or (``is_text`` false) as bytes. It raises LimitExceeded.

    Once it is ``done``, it needs no more of the value.
    """

    done = _has_size = _has_frames = False
    _size = _pixels = 0

    def __init__(
        self,
        media: Media,
        table: Table,
        tally: "array[int]",
        findings: Findings,
        pointer: Callable[[], str],
        *,
        is_text: bool,
    ) -> None:
        self._media = media
        self._caps = table.caps
        self._tally = tally
        self._findings = findings
        self._pointer = pointer
        self._is_text = is_text
        # The start of a text is kept until we know where its base64 begins.
        self._start: bytes | None = b"" if is_text else None
        self._reader: Probe | base64_text.Decoding | None = None
        self._only_images = media.only_images
        if media.pixels_cap or media.pixel_totals:
            self._begin_image(as_text=is_text)

    def _begin_image(self, *, as_text: bool) -> None:
        probe = Probe(self._findings, self._found_size)
        self._reader = base64_text.Decoding(probe) if as_text else probe
        self._has_size = False
        self._pixels = 0

    def feed(self, data: bytes, *, final: bool = False) -> None:
        if self.done:
            return
        try:
            if self._start is not None:
                data = self._after_prefix(data, final=final)
            if self._start is None:
                self._measure(data, final=final)
        except Unclear:
            raise self._no_size() from None

    def _after_prefix(self, text: bytes, *, final: bool) -> bytes:
        text = self._start = ((self._start or b"") + text).lstrip()
        if len(text) < base64_text.PREFIX_BYTES and not final:
            return b""
        self._start = None
        if base64_text.is_link(text):  # it is never fetched, but its own length has the byte cap
            self._reader = None
        length, is_base64 = base64_text.prefix_of(text)
        if self._reader is not None:
            self._has_frames = base64_text.has_frames(text[:length])
            if self._has_frames or (length and self._media.any_data_url):
                self._only_images = self._has_frames
            if not (self._only_images or text[:5].lower() == b"data:"):
                return text  # It may be a document's own text, so it is an image only as base64.
            if kind_of(text[:HEAD_BYTES]) == "netpbm":  # This kind can be plain text.
                self._begin_image(as_text=False)
                self._is_text = False
            elif not is_base64:
                raise Unclear
        return text[length:]

    def _measure(self, data: bytes, *, final: bool) -> None:
        slot = self._media.decoded_cap
        is_over = False
        if slot:
            most = self._caps[slot].amount
            if self._is_text:  # four characters make three bytes
                data = base64_text.without_filler(data)
                most = (4 * most + 3) // 3
            room = most - self._size
            self._size = self._size + len(data)
            is_over = len(data) > room
            data = data[:room]
            decoded = self._size * 3 // 4 if self._is_text else self._size
            self._tally[slot] = max(self._tally[slot], decoded)
        *ended, rest = data.split(b",") if self._has_frames else [data]
        for frame in ended:
            self._read(frame, final=True)
            self._findings.image_steps += _STEPS_PER_FRAME
            self._begin_image(as_text=True)
        self._read(rest, final=final and not is_over)
        if is_over:
            raise over(self._caps[slot], self._pointer())
        self.done = self._reader is None and not (slot or self._has_frames)

    def _read(self, data: bytes, *, final: bool) -> None:
        reader = self._reader
        if reader is not None:
            reader.feed(data, final=final)
            if reader.done or final:
                self._reader = None
                if self._only_images and not self._has_size:
                    raise Unclear

    def _found_size(self, width: int, height: int) -> None:
        self._has_size = True
        more = max(width * height - self._pixels, 0)
        self._pixels += more
        slot = self._media.pixels_cap
        if slot:  # first, since it says better what is wrong
            self._count(slot, self._pixels)
        for slot in self._media.pixel_totals:
            self._count(slot, self._tally[slot] + more)
        self._findings.pixels += more

    def _count(self, slot: int, pixels: int) -> None:
        if pixels > self._caps[slot].amount:
            raise over(self._caps[slot], self._pointer())
        self._tally[slot] = max(self._tally[slot], pixels)

    def _no_size(self) -> LimitExceeded:
        pointer = self._pointer()
        detail = f"{place_of(pointer)} has no readable image size. Send a common kind, such as PNG."
        return LimitExceeded(Refusal(422, detail, "image", pointer=pointer))
