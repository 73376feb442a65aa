"""``auto``: inspect a body as what it seems to be, and leave what can't be read to the app."""

from collections.abc import Iterator

from limits_middleware.refusal import LimitExceeded
from limits_middleware.scan.decode.transcode import BomSkipper, Transcoder
from limits_middleware.scan.formats import form, json
from limits_middleware.scan.headers import MULTIPART, URLENCODED, BodyHeaders
from limits_middleware.scan.plan import Format, Plan, Reader
from limits_middleware.scan.steps import Step
from limits_middleware.scan.verdict import Findings


class Auto(Reader):
    """The body is JSON if it opens with ``{`` or ``[``, and else a form if it is labelled one."""

    def __init__(self, plan: Plan, findings: Findings, headers: BodyHeaders) -> None:
        self._transcoder, self._bom = Transcoder(), BomSkipper()
        self._json = json.Json(plan, findings, headers)
        is_form = headers.media_type in (MULTIPART, URLENCODED)
        self._chosen = form.reader(plan, findings, headers) if is_form else Reader()
        self._undecided = True
        self._early: LimitExceeded | None = None  # from the form, while it still might be JSON

    def feed(self, data: bytes, *, final: bool = False) -> Iterator[Step]:
        if self._undecided or self._chosen is self._json:
            text = self._transcoder.feed(data, final=final)
        if self._undecided:
            text = self._bom.skip(text, final=final).lstrip(b" \t\r\n")
            self._undecided = not (text or final or self._transcoder.damaged)
            if text.startswith((b"{", b"[")):
                self._chosen = self._json
        if self._chosen is self._json:
            yield from self._json.feed(text)
            self._transcoder.check()
            return
        if self._early is None:
            try:
                yield from self._chosen.feed(data)
            except LimitExceeded as error:
                self._early = error
        if self._early is not None and not self._undecided:
            raise self._early

    def finish(self) -> Iterator[Step]:
        yield from self.feed(b"", final=True)
        yield from self._chosen.finish()

    def cost(self, size: int) -> int:
        return self._chosen.cost(size)


FORMAT = Format(
    Auto, json.FAMILIES | form.FAMILIES, strict=False, transcodes=False, plain_json=True
)
