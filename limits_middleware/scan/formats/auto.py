"""``auto``: inspect a body as whatever an app might parse it as, and leave errors to the app.

A body that opens like JSON is scanned as JSON, under any label. One that is labelled a form
is read as a form too, but that reading can refuse it only once it has turned out not to be
JSON, since curl labels everything a form. What neither understands goes to the census.
"""

from collections.abc import Generator, Iterable, Iterator
from itertools import chain

from limits_middleware.refusal import LimitExceeded
from limits_middleware.scan.census import Census
from limits_middleware.scan.cost import densest_cost, fields_cost
from limits_middleware.scan.decode.charsets import are_readable, charsets_in
from limits_middleware.scan.decode.transcode import BomSkipper, Transcoder
from limits_middleware.scan.formats import form, json, parts
from limits_middleware.scan.formats.multipart import Multipart
from limits_middleware.scan.headers import BodyHeaders
from limits_middleware.scan.plan import Format, Plan, Reader
from limits_middleware.scan.problems import is_unreadable
from limits_middleware.scan.steps import PAUSE, Step
from limits_middleware.scan.verdict import Findings

_JSON_OPENERS = (b"{", b"[", b'"')


class Auto(Reader):
    def __init__(self, plan: Plan, findings: Findings, headers: BodyHeaders) -> None:
        self._transcoder = Transcoder()
        self._bom = BomSkipper()
        self._census = Census()
        self._json = json.Json(plan, findings, headers)
        self._scanned = 0
        self._json.document.is_fixed = lambda number: True  # We pass on the bytes as they came.
        self._may_be_json = True
        self._form = form.reader(plan, findings, headers) if headers.is_form else None
        self._form_error: LimitExceeded | None = None
        self._ampersands = 0
        # In a charset such as UTF-7, brackets can be written so that we don't see them.
        self._is_readable = are_readable(charsets_in(headers.types), may_be_wide=True)

    def feed(self, data: bytes, *, final: bool = False) -> Iterator[Step]:
        text = data if self._transcoder.damaged else self._transcoder.feed(data, final=final)
        if self._may_be_json:
            text = yield from self._scan(text, final=final)
        if self._form is not None and self._form_error is None:
            yield from self._read_form(
                chain(self._form.feed(data), self._form.finish() if final else ())
            )
        error = self._form_error
        if error is not None and not self._may_be_json and not is_unreadable(error.refusal):
            raise error
        if isinstance(self._form, Multipart) and not self._form.doubted and error is None:
            return  # it is plainly multipart, and what its files contain is not the parser's cost
        if self._form is not None:
            self._ampersands += data.count(b"&")
        if text:
            self._census.feed(text)
        yield PAUSE

    def finish(self) -> Iterator[Step]:
        return self.feed(b"", final=True)

    def cost(self, size: int) -> int:
        if not self._is_readable:
            return densest_cost(size)
        known = self._json.cost(size) if self._scanned else super().cost(size)
        if self._form is not None:
            as_form = self._form.cost(size) + fields_cost(self._ampersands - self._form.parts)
            known = max(known, as_form) if self._scanned else as_form
        return known + self._census.cost()

    def cost_of_values(self) -> int:
        return self._json.cost_of_values()

    def _scan(self, text: bytes, *, final: bool) -> Generator[Step, None, bytes]:
        """Scan ``text`` for as long as it is JSON. Returns the rest."""
        if not self._scanned:
            text = self._bom.skip(text, final=final).lstrip(b" \t\r\n")
            if not text.startswith(_JSON_OPENERS):
                self._may_be_json = not (text or final or self._transcoder.damaged)
                return text
        start = self._scanned
        self._scanned = self._scanned + len(text)
        try:
            yield from chain(self._json.feed(text), self._json.finish() if final else ())
        except LimitExceeded as error:
            if not is_unreadable(error.refusal):
                raise
            self._may_be_json = False
            return text[max((error.refusal.offset or 0) - start, 0) :]
        self._may_be_json = not self._transcoder.damaged
        return b""

    def _read_form(self, steps: Iterable[Step]) -> Iterator[Step]:
        try:
            yield from steps
        except LimitExceeded as error:
            self._form_error = error.with_traceback(None)  # its frames would keep the piece alive


FORMAT = Format(
    Auto,
    json.FAMILIES | parts.FAMILIES,
    strict=False,
    transcodes=False,
    plain_json=True,
    glance=json.FORMAT.glance,
)
