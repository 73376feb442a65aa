"""A form of ``name=value&...``."""

import re
from collections.abc import Iterator

from limits_middleware.scan.fields import unquote
from limits_middleware.scan.formats.parts import FormReader
from limits_middleware.scan.problems import malformed
from limits_middleware.scan.steps import PAUSE, Step

_CUT_ESCAPE = re.compile(rb"%[0-9a-fA-F]?\Z")
_NAME_END = re.compile(rb"[=&]")
_FIELD_START = re.compile(rb"[^&]")


class Urlencoded(FormReader):
    """curl labels any upload a form, so under a lenient format this may well be a file."""

    _name: bytes | None = None  # None between fields
    _name_size = 0
    _in_value = False
    _cut = b""  # the start of an escape that the last piece ended in

    def read(self, data: bytes) -> Iterator[Step]:
        readable, binary, _ = (data, b"", b"") if self.plan.format.strict else data.partition(b"\0")
        text = self._cut + readable
        cut = _CUT_ESCAPE.search(text, max(len(text) - 2, 0))
        self._cut = cut[0] if cut else b""
        yield from self._split(text[: len(text) - len(self._cut)])
        if binary:
            raise malformed("The body is not a form.")

    def finish(self) -> Iterator[Step]:
        yield from self._split(self._cut + b"&")
        yield from super().finish()

    def _split(self, text: bytes) -> Iterator[Step]:
        at = 0
        while at < len(text):
            if self._in_value:
                end = text.find(b"&", at)
                self.fields.add(unquote(text[at:] if end < 0 else text[at:end]))
                if end < 0:
                    return
                self.fields.end()
                self._name, self._in_value, at = None, False, end
                yield PAUSE
            elif self._name is None:
                if (start := _FIELD_START.search(text, at)) is None:
                    return
                self.begin_part()
                self._name, self._name_size, at = b"", 0, start.start()
            else:
                mark = _NAME_END.search(text, at)
                more = unquote(text[at : mark.start() if mark else None])
                self._name = (self._name + more)[: self.plan.form.key_room]
                self._name_size += len(more)
                if self.plan.format.strict:
                    self.check_name(self._name_size)
                if mark is None:
                    return
                self.fields.name(self._name)
                self._in_value, at = True, mark.end() if mark[0] == b"=" else mark.start()
