"""``multipart``: multipart/form-data, but only such as every mainstream parser reads alike.

Django starts a part wherever the boundary occurs, and looks for fields before the first and
after the last; others don't. So we cut the body at every occurrence too, and then demand that
each stands where the standard puts it. No library reads so strictly, or in linear time.
"""

from collections.abc import Iterator
from enum import Enum, auto

from limits_middleware.rules.table import Cap
from limits_middleware.scan.formats.part_headers import Part, read_boundary, read_part
from limits_middleware.scan.formats.parts import FAMILIES, FormReader
from limits_middleware.scan.headers import MULTIPART
from limits_middleware.scan.plan import Format
from limits_middleware.scan.problems import malformed, over, unreadable_encoding
from limits_middleware.scan.steps import PAUSE, Step

_CRLF = b"\r\n"
_BLANK_LINE = b"\r\n\r\n"
_DASHES = b"--"
_HEADER_FRAME = len(b"\r\n: \r\n\r\n")  # what max_part_header_bytes doesn't count


class _Place(Enum):
    PREAMBLE = auto()
    HEADERS = auto()
    VALUE = auto()
    EPILOGUE = auto()


class Multipart(FormReader):
    _place = _Place.PREAMBLE
    _delimiter = _rival = b""
    _tail = b""  # the end of the last piece, which may be the start of a delimiter
    _offset = 0  # of the tail
    _block = b""  # the headers so far
    _is_file = False

    def start(self) -> None:
        super().start()
        if self.headers.media_type != MULTIPART and self.plan.format.strict:
            raise unreadable_encoding(f"This form must be sent as {MULTIPART.decode()}.")
        boundary = read_boundary(self.headers.types[0])
        if boundary is None:
            raise malformed("The form's Content-Type has no usable boundary.")
        if not boundary.is_clear:
            self.doubt("The form's Content-Type must give its boundary once, and plainly.")
        self._delimiter = _DASHES + boundary.text
        self._rival = boundary.rival and _DASHES + boundary.rival + _CRLF

    def read(self, data: bytes) -> Iterator[Step]:
        text = self._tail + data
        at = 0
        while (found := text.find(self._delimiter, at)) >= 0:
            ends_line = text.endswith(_CRLF, at, found)
            self._take(text, at, found - len(_CRLF) if ends_line else found)
            self._cross_delimiter(self._offset + found, ends_line=ends_line)
            at = found + len(self._delimiter)
            yield PAUSE
        end = max(at, len(text) - len(self._delimiter) - len(_CRLF))
        self._take(text, at, end)
        self._tail = text[end:]
        self._offset += end

    def finish(self) -> Iterator[Step]:
        self._take(self._tail, 0, len(self._tail))
        if self._place is not _Place.EPILOGUE:
            self.doubt("The form ends before its closing boundary.", self._offset + len(self._tail))
        yield from super().finish()

    def _cross_delimiter(self, offset: int, *, ends_line: bool) -> None:
        ends_value = self._place is _Place.VALUE and ends_line
        if not ends_value and not (self._place is _Place.PREAMBLE and (ends_line or not offset)):
            self.doubt("The form's boundary occurs where no part starts.", offset)
            self.begin_part()
        if self._place is _Place.VALUE:
            self.fields.end()
        self._place = _Place.HEADERS
        self._block = b""

    def _take(self, text: bytes, start: int, end: int) -> None:
        """Take ``text[start:end]``, in which no delimiter starts."""
        if (
            self._rival
            and (found := text.find(self._rival, start, end + len(self._rival) - 1)) >= 0
        ):
            self._take_plain(text[start:found])
            self.doubt("The form's boundary needs quotes in its Content-Type.")
            start = found
        self._take_plain(text[start:end])

    def _take_plain(self, data: bytes) -> None:
        if self._place is _Place.HEADERS:
            data = self._take_headers(data)
        if self._place is _Place.VALUE:
            self.fields.add(data)
            self.file_bytes += len(data) if self._is_file else 0
        elif self._place is _Place.PREAMBLE and data.translate(None, _CRLF):
            self.doubt("The form has text before its first boundary.")
        elif self._place is _Place.EPILOGUE and b":" in data:
            self.doubt("The form has a header after its closing boundary.")

    def _take_headers(self, data: bytes) -> bytes:
        """Read what follows a delimiter, up to the blank line. Returns what comes after that."""
        had = len(self._block)
        block = self._block + data
        if len(block) < len(_DASHES):
            self._block = block
            return b""
        if had < len(_DASHES):
            if block.startswith(_DASHES):
                self._place = _Place.EPILOGUE
                return block
            self.begin_part()
        most = self.plan.settings.max_part_header_bytes
        end = block.find(_BLANK_LINE, max(had - len(_BLANK_LINE), 0), most + _HEADER_FRAME)
        if end >= 0:
            self._name_part(
                read_part(block[len(_CRLF) : end] + _CRLF) if block.startswith(_CRLF) else None
            )
            return block[end + len(_BLANK_LINE) :]
        if len(block) >= most + _HEADER_FRAME:
            if self.plan.format.strict or block.startswith(_CRLF):
                raise over(
                    Cap("max_part_header_bytes", most), None, f"The header of part {self.parts}"
                )
            self._name_part(None)
            return block
        self._block = block
        return b""

    def _name_part(self, part: Part | None) -> None:
        if part is None:
            self.doubt(
                f"Part {self.parts} needs plain headers, and one Content-Disposition with one name."
            )
            part = Part(b"", is_file=False, has_other_charset=False, is_base64=False)
        self.check_name(len(part.name))
        self.fields.name(
            part.name,
            chars_are_bytes=self.has_other_charset or part.has_other_charset,
            is_file=part.is_file and not part.is_base64,
        )
        self._place = _Place.VALUE
        self._block = b""
        self._is_file = part.is_file


FORMAT = Format(Multipart, FAMILIES, "fields", media_type=MULTIPART, transcodes=False, flat=True)
