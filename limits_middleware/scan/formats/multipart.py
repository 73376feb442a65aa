"""multipart/form-data, through python-multipart's streaming parser."""

import logging
import re
from collections.abc import Iterator
from functools import partial

from python_multipart.exceptions import FormParserError
from python_multipart.multipart import MultipartParser, parse_options_header

from limits_middleware.rules.table import Cap
from limits_middleware.scan.formats.parts import FormReader
from limits_middleware.scan.problems import malformed, over
from limits_middleware.scan.steps import PAUSE, Step

_QUOTED = re.compile(rb'"(?:[^"\\]|\\.)*+"', re.DOTALL)
_NAME_PARAMETER = re.compile(rb";\s*name(\*[^=;]*)?\s*=", re.IGNORECASE)

# The parser logs the bytes that it trips on. A refusal is logged once, without them.
_SILENT = logging.Logger("limits_middleware.multipart", logging.CRITICAL)


class Multipart(FormReader):
    _parser: MultipartParser | None = None
    _header_bytes = _offset = _delimiters = 0
    _tail = _delimiter = b""
    _ended = False

    def _start(self) -> MultipartParser:
        most = self.plan.settings.max_part_header_bytes
        self._header, self._value = bytearray(), bytearray()
        try:
            boundary = parse_options_header(self.headers.types[0])[1].get(b"boundary", b"")
            parser = MultipartParser(
                boundary,
                {
                    "on_part_begin": self._on_part_begin,
                    "on_header_field": partial(self._on_header_text, self._header),
                    "on_header_value": partial(self._on_header_text, self._value),
                    "on_header_end": self._on_header_end,
                    "on_headers_finished": self._on_headers_finished,
                    "on_part_data": lambda data, start, end: self.fields.add(data[start:end]),
                    "on_part_end": self.fields.end,
                    "on_end": self._on_end,
                },
                # Ours is the cap that speaks; these only back it up.
                max_header_count=most + 1,
                max_header_size=most + (1 << 20),
            )
        except (FormParserError, ValueError):
            boundary = b""
        if not boundary:
            raise malformed("The form's Content-Type has no usable boundary.")
        parser.logger, self._delimiter = _SILENT, b"--" + boundary
        return parser

    def read(self, data: bytes) -> Iterator[Step]:
        self._parser = self._parser or self._start()
        try:
            self._parser.write(data)
        except FormParserError as error:
            offset = self._offset + max(getattr(error, "offset", 0), 0)
            raise malformed(f"The form is not valid multipart at byte {offset}.", offset) from None
        self._offset += len(data)
        seen = self._tail + data
        self._delimiters += seen.count(self._delimiter)
        self._tail = seen[1 - len(self._delimiter) :].rpartition(self._delimiter)[2]
        yield PAUSE

    def finish(self) -> Iterator[Step]:
        if not self._ended:
            raise malformed("The form ends before its closing boundary.", self._offset)
        # Django starts a part at any occurrence, so it would find parts that we didn't measure.
        if self._delimiters > self.parts + 1:
            raise malformed("The form's boundary occurs where no part starts.")
        yield from super().finish()

    def _on_part_begin(self) -> None:
        self.begin_part()
        self._header_bytes, self._dispositions = 0, list[bytes]()

    def _on_header_text(self, text: bytearray, data: bytes, start: int, end: int) -> None:
        text += data[start:end]
        self._header_bytes += end - start
        if self._header_bytes > (most := self.plan.settings.max_part_header_bytes):
            raise over(Cap("max_part_header_bytes", most), None, f"The header of part {self.parts}")

    def _on_header_end(self) -> None:
        if self._header.strip().lower() == b"content-disposition":
            self._dispositions.append(bytes(self._value))
        del self._header[:], self._value[:]

    def _on_headers_finished(self) -> None:
        # Parsers differ on which of several names wins, and on whether name*= is one.
        names = _NAME_PARAMETER.findall(_QUOTED.sub(b"", b";".join(self._dispositions)))
        name = None
        if names == [b""] and len(self._dispositions) == 1:
            name = parse_options_header(self._dispositions[0])[1].get(b"name")
        if name is None:
            raise malformed(f"Part {self.parts} needs one Content-Disposition with one name.")
        self.check_name(len(name))
        self.fields.name(name)

    def _on_end(self) -> None:
        self._ended = True
