"""``format = "auto"``: inspect a body as what it seems to be."""

from collections.abc import Callable, Iterator

from limits_middleware.refusal import LimitExceeded
from limits_middleware.scan.document import BomSkipper, Document
from limits_middleware.scan.plan import Findings, Plan, Stage, Step
from limits_middleware.scan.transcode import Transcoder


class Auto:
    """JSON if it opens with ``{`` or ``[``; else a form, if labelled one (``new_form``)."""

    def __init__(
        self, plan: Plan, findings: Findings, new_form: Callable[[], Stage] | None
    ) -> None:
        self._plan, self._findings, self._new_form = plan, findings, new_form
        self.text, self._bom = Transcoder(), BomSkipper()
        self.json: Document | None = None
        self._form: Stage | None = None
        self._undecided = True
        self._early: LimitExceeded | None = None  # from the form, while it still might be JSON

    def feed(self, data: bytes, *, final: bool = False) -> Iterator[Step]:
        if self.json is not None:
            yield self.json.check(self.text.feed(data, final=final))
            self.text.check()
            return
        if self._undecided:
            text = self._bom.skip(self.text.feed(data, final=final), final=final)
            text = text.lstrip(b" \t\r\n")
            self._undecided = not (text or final or self.text.damaged)
            if text.startswith((b"{", b"[")):
                self.json = Document(self._plan, self._findings, self._plan.root)
                yield self.json.check(text)
                self.text.check()
                return
        if self._new_form is not None and self._early is None:
            try:
                self._form = self._form or self._new_form()
                yield from self._form.feed(data)
            except LimitExceeded as error:
                self._early = error
        if self._early is not None and not self._undecided:
            raise self._early

    def finish(self) -> Iterator[Step]:
        yield from self.feed(b"", final=True)
        if (stage := self.json or self._form) is not None:
            yield from stage.finish()
