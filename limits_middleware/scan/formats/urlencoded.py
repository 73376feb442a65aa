"""``urlencoded``: a form of ``name=value&...``."""

import re
from binascii import a2b_qp
from collections.abc import Iterator

from limits_middleware.scan.fields import unquote
from limits_middleware.scan.formats.parts import FAMILIES, FormReader
from limits_middleware.scan.headers import MULTIPART, URLENCODED
from limits_middleware.scan.plan import Format
from limits_middleware.scan.problems import malformed, unreadable_encoding
from limits_middleware.scan.steps import PAUSE, Step

_CUT_ESCAPE = re.compile(rb"%[0-9a-fA-F]?\Z")
_NAME_END = re.compile(rb"[=&]")
_FIELD_START = re.compile(rb"[^&]")
_AS_QUOTED_PRINTABLE = bytes.maketrans(b"%+\r\n", b"=   ")
_ESCAPE_BYTES = len(b"%00")


def _stand_in(written: bytes) -> bytes:
    """``unquote(written)``, except that a stray ``%`` or line end may become other ASCII.

    ``unquote`` runs Python for each escape, and a small compressed body can have millions.
    Quoted-printable has the same escapes after another mark, and is decoded in C.
    """
    if b"%" not in written:
        return written.replace(b"+", b" ")
    marked = written.replace(b"=", b"%3D").translate(_AS_QUOTED_PRINTABLE)
    # In that coding "==" is one byte and a last "=" is none, so we keep both from occurring.
    return a2b_qp(marked.replace(b"==", b"!=").replace(b"==", b"!=") + b"!")[:-1]


class Urlencoded(FormReader):
    """curl labels any upload a form, so under a lenient format this may well be a file."""

    may_be_json = False
    """Then a long stretch without ``=`` is not taken for an overlong name."""
    _name: bytes | None = None  # None between fields
    _name_size = 0
    _in_value = False
    _cut = b""  # the start of an escape that the last piece ended in

    def start(self) -> None:
        super().start()
        if self.headers.media_type == MULTIPART or self.headers.names_a_boundary:
            raise unreadable_encoding(f"This form must be sent as {URLENCODED.decode()}.")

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
                self.fields.add(_stand_in(text[at:] if end < 0 else text[at:end]))
                if end < 0:
                    return
                self.fields.end()
                self._name = None
                self._in_value = False
                at = end
                yield PAUSE
            elif self._name is None:
                start = _FIELD_START.search(text, at)
                if start is None:
                    return
                self.begin_part()
                self._name = b""
                self._name_size = 0
                at = start.start()
            else:
                mark = _NAME_END.search(text, at)
                more = text[at : mark.start() if mark else None]
                # Only so much of a name is needed to tell it from those that have rules.
                self._name = (self._name + more)[: _ESCAPE_BYTES * self.plan.form.key_room]
                self._name_size += len(_stand_in(more))
                if self.plan.format.strict and not self.may_be_json:
                    self.check_name(self._name_size)
                if mark is None:
                    return
                self.fields.name(unquote(self._name), chars_are_bytes=self.has_other_charset)
                self._in_value = True
                at = mark.end() if mark[0] == b"=" else mark.start()


FORMAT = Format(Urlencoded, FAMILIES, "fields", media_type=URLENCODED, transcodes=False, flat=True)
