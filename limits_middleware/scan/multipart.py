"""multipart/form-data, through python-multipart's streaming parser."""

import logging
import re
from collections.abc import Iterator

from python_multipart.exceptions import FormParserError
from python_multipart.multipart import MultipartParser, parse_options_header

from limits_middleware.refusal import LimitExceeded, Refusal, pointer_to
from limits_middleware.scan.fields import Fields
from limits_middleware.scan.plan import Findings, Plan, Step
from limits_middleware.scan.problems import malformed

_QUOTED = re.compile(rb'"(?:[^"\\]|\\.)*+"', re.DOTALL)
_NAME_PARAMETER = re.compile(rb";\s*name(\*[^=;]*)?\s*=", re.IGNORECASE)

# The parser logs the bytes that it trips on. A refusal is logged once, without them.
_SILENT = logging.Logger("limits_middleware.multipart", logging.CRITICAL)


class Multipart:
    def __init__(self, plan: Plan, findings: Findings, content_type: bytes) -> None:
        self._findings = findings
        self._fields = Fields(
            plan.form, findings, lambda n: pointer_to([n]), plan.settings.max_parts
        )
        self._max_headers = plan.max_part_header_bytes
        self._header_bytes = self._offset = self._delimiters = 0
        self._header = self._value = self._tail = b""
        self._dispositions: list[bytes] = []
        self._ended = False
        try:
            boundary = parse_options_header(content_type)[1].get(b"boundary", b"")
            self._parser = MultipartParser(
                boundary,
                {
                    "on_part_begin": self._on_part_begin,
                    "on_header_field": self._on_header_field,
                    "on_header_value": self._on_header_value,
                    "on_header_end": self._on_header_end,
                    "on_headers_finished": self._on_headers_finished,
                    "on_part_data": lambda data, start, end: self._fields.add(data[start:end]),
                    "on_part_end": self._fields.end,
                    "on_end": self._on_end,
                },
                # Ours is the cap that speaks; these only back it up.
                max_header_count=self._max_headers + 1,
                max_header_size=self._max_headers + (1 << 20),
            )
        except (FormParserError, ValueError):
            boundary = b""
        if not boundary:
            raise malformed("The form's Content-Type has no usable boundary.")
        self._parser.logger = _SILENT
        self._delimiter = b"--" + boundary

    def feed(self, data: bytes) -> Iterator[Step]:
        try:
            self._parser.write(data)
        except FormParserError as error:
            offset = self._offset + max(getattr(error, "offset", 0), 0)
            raise malformed(f"The form is not valid multipart at byte {offset}.", offset) from None
        self._offset += len(data)
        seen = self._tail + data
        self._delimiters += seen.count(self._delimiter)
        self._tail = seen[1 - len(self._delimiter) :].rpartition(self._delimiter)[2]
        yield data

    def finish(self) -> Iterator[Step]:
        self._findings.parts = self._findings.used["max_parts"] = self._fields.parts
        if not self._ended:
            raise malformed("The form ends before its closing boundary.", self._offset)
        # Django starts a part at any occurrence, so it would find parts that we didn't measure.
        if self._delimiters > self._fields.parts + 1:
            raise malformed("The form's boundary occurs where no part starts.")
        yield b""

    def _on_part_begin(self) -> None:
        self._fields.begin()
        self._header_bytes, self._dispositions = 0, []

    def _on_header_field(self, data: bytes, start: int, end: int) -> None:
        self._header += self._counted(data[start:end])

    def _on_header_value(self, data: bytes, start: int, end: int) -> None:
        self._value += self._counted(data[start:end])

    def _counted(self, data: bytes) -> bytes:
        self._header_bytes += len(data)
        if self._header_bytes > self._max_headers:
            subject = f"The header of part {self._fields.parts}"
            raise LimitExceeded(
                Refusal.over(self._max_headers, rule="max_part_bytes", subject=subject)
            )
        return data

    def _on_header_end(self) -> None:
        if self._header.strip().lower() == b"content-disposition":
            self._dispositions.append(self._value)
        self._header = self._value = b""

    def _on_headers_finished(self) -> None:
        # Parsers differ on which of several names wins, and on whether name*= is one.
        names = _NAME_PARAMETER.findall(_QUOTED.sub(b"", b";".join(self._dispositions)))
        name = None
        if names == [b""] and len(self._dispositions) == 1:
            name = parse_options_header(self._dispositions[0])[1].get(b"name")
        if name is None:
            raise malformed(
                f"Part {self._fields.parts} needs one Content-Disposition with one name."
            )
        self._fields.name(name)

    def _on_end(self) -> None:
        self._ended = True
