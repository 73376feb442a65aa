"""What the two kinds of form have in common."""

from collections.abc import Iterable, Iterator

from limits_middleware.refusal import pointer_to
from limits_middleware.rules.table import Cap
from limits_middleware.scan.cost import form_cost
from limits_middleware.scan.decode.charsets import charsets_in
from limits_middleware.scan.fields import FormFields
from limits_middleware.scan.headers import BodyHeaders
from limits_middleware.scan.plan import Plan, Reader
from limits_middleware.scan.problems import malformed, over
from limits_middleware.scan.steps import Forward, Step
from limits_middleware.scan.verdict import Findings

FAMILIES = frozenset({"form", "content"})


class FormReader(Reader):
    """Counts a form's parts, and measures them in ``fields``. A subclass finds them in ``read``."""

    file_bytes = 0
    doubted = False
    """Under a lenient format: parsers could disagree on this body, so it may be no form at all."""

    def __init__(self, plan: Plan, findings: Findings, headers: BodyHeaders) -> None:
        self.plan = plan
        self.headers = headers
        self.parts = 0
        self.fields = FormFields(plan.form, findings, lambda name: pointer_to([name]))
        self.has_other_charset = bool(charsets_in(headers.types) - {"utf_8"})
        self._findings = findings
        self._max_parts = Cap("max_parts", plan.settings.max_parts)
        self._started = False

    def start(self) -> None:
        """Check the request's headers."""
        if len(set(self.headers.types)) > 1:
            self.doubt("The form has more than one Content-Type.")

    def read(self, data: bytes) -> Iterator[Step]:
        raise NotImplementedError

    def doubt(self, detail: str, offset: int | None = None) -> None:
        """A strict format refuses such a body. A lenient one measures it as best it can."""
        if self.plan.format.strict:
            raise malformed(detail, offset)
        self.doubted = True

    def feed(self, data: bytes) -> Iterator[Step]:
        if not self._started:
            self._started = True
            self.start()
        yield from self.read(data)
        yield Forward(data)

    def finish(self) -> Iterable[Step]:
        self._findings.note_use(self._max_parts, self.parts)
        return ()

    def cost(self, size: int) -> int:
        return form_cost(size, self.parts, 0 if self.doubted else self.file_bytes)

    def begin_part(self) -> None:
        self.parts += 1
        if self.parts > self._max_parts.amount:
            raise over(self._max_parts, subject="The form")

    def check_name(self, size: int) -> None:
        if size > self.plan.settings.max_key_bytes:
            raise over(Cap("max_key_bytes", self.plan.settings.max_key_bytes), "", "The form")
