"""A whole body: wire bytes, then inflated, then transcoded, then the stage for its format."""

from collections.abc import Iterable, Iterator
from functools import partial

from limits_middleware.refusal import LimitExceeded, Refusal
from limits_middleware.rules.settings import RPC_FORMATS
from limits_middleware.rules.table import VALUES, Cap
from limits_middleware.scan import cost
from limits_middleware.scan.auto import Auto
from limits_middleware.scan.document import Document
from limits_middleware.scan.envelope import Envelope
from limits_middleware.scan.headers import BodyHeaders
from limits_middleware.scan.inflate import Inflater, inflater_for
from limits_middleware.scan.lines import Lines
from limits_middleware.scan.plan import STEP, Findings, Plan, SetAside, Stage, Step, TakeBack
from limits_middleware.scan.problems import malformed, unreadable_encoding
from limits_middleware.scan.rpc import Rpc
from limits_middleware.scan.transcode import Transcoder
from limits_middleware.scan.urlencoded import Urlencoded

_MULTIPART, _URLENCODED = b"multipart/form-data", b"application/x-www-form-urlencoded"


class Inspector:
    """Take the steps of ``feed`` and ``finish``, then look at ``refusal``; nothing is raised.

    After a refusal, ``feed`` is still of use while ``searching``: it looks for an RPC's id.
    """

    def __init__(
        self, plan: Plan, findings: Findings, headers: BodyHeaders, stage: Stage | None = None
    ) -> None:
        self.findings = findings
        self.refusal: Refusal | None = None
        self.received = self.inflated = 0
        self._plan, self._headers, self._stage = plan, headers, stage
        self.max_body = plan.settings.max_body
        self._format = plan.settings.format
        self._rewrites = self._format not in ("auto", "raw")
        self._text = Transcoder() if self._rewrites and self._format != "form" else None
        self._inflater: Inflater | None = None
        self._readable = self._format != "raw"
        self._rpc: Rpc | None = None
        self._plain: Document | None = None
        if stage is None and self._format in RPC_FORMATS:
            self._stage = self._rpc = Rpc(plan, findings, headers.mirrored)
        if headers.length > self.max_body:
            self._too_large()

    @property
    def envelope(self) -> Envelope | None:
        return self._rpc.envelope if self._rpc else None

    @property
    def searching(self) -> bool:
        return self._rpc is not None and self._readable and self._rpc.envelope.searching

    @property
    def transcoded(self) -> bool:
        return self._text is not None and self._text.active

    @property
    def decoder_memory(self) -> int:
        return min(self._inflater.window, self.inflated) if self._inflater else 0

    @property
    def cost(self) -> int:
        size, findings = max(self.received, self.inflated), self.findings
        for line in findings.skipped:
            size -= line.length
        if findings.parts:
            estimate = cost.form_cost(size, findings.parts)
        elif findings.tally[VALUES]:
            estimate = cost.json_cost(max(size, 0), findings.tally, findings.line_values)
        else:
            estimate = cost.raw_cost(max(size, 0))
        return int(estimate * self._plan.settings.cost_factor)

    def refuse(self, refusal: Refusal) -> None:
        """The first refusal stands."""
        self.refusal = self.refusal or refusal

    def give_up(self) -> None:
        """Read no further, and free what reading needs."""
        self._readable, self._inflater = False, None

    def feed(self, chunk: bytes) -> Iterable[Step]:
        size = len(chunk)
        if (
            self._plain is None
            or size > STEP
            or self.received + size > self.max_body
            or self.refusal
        ):
            return self._feed(chunk)
        self.received += size
        checked = self._check_plain(self._plain, chunk)
        return (checked if self._rewrites else chunk,)

    def _feed(self, chunk: bytes) -> Iterator[Step]:
        if chunk and not self.received and self._readable:
            self._start()
        at = 0
        while at < len(chunk) and (self.refusal is None or self.searching):
            room = self.max_body - self.received
            if room <= 0 and self.refusal is None:
                yield from self._cut_off()
                continue
            piece = chunk[at : at + (room if 0 < room < STEP else STEP)]
            at += len(piece)
            self.received += len(piece)
            if self._plain is not None and self.refusal is None:
                yield self._check_plain(self._plain, piece)
            elif self._readable:
                yield from self._guard(self._decode(piece))
                self._plain = self._plain_document()
        if not self._rewrites and self.refusal is None:
            yield chunk

    def finish(self) -> Iterator[Step]:
        if self.received and self._readable and self.refusal is None:
            yield from self._guard(self._finish())
        self.findings.used["max_body"] = max(self.received, self.inflated)
        self.findings.changed |= self.transcoded or (self._rewrites and self._inflater is not None)

    def _start(self) -> None:
        """Not before the first byte: an empty body passes, whatever its headers say."""
        try:
            self._inflater = inflater_for(self._headers.encoding, self._inflate_step)
            if self._rewrites and not self._headers.charset_is_readable:
                raise unreadable_encoding("The body's charset is not supported. Send UTF-8.")
            self._stage = self._stage or _stage_for(self._plan, self.findings, self._headers)
        except LimitExceeded as error:
            self._fail(error.refusal, of_stage=False)

    def _plain_document(self) -> Document | None:
        """Most large bodies are plain UTF-8 JSON, and can skip the layers in between."""
        stage, text = self._stage, self._text
        if isinstance(stage, Auto):
            text, stage = stage.text, stage.json
        is_utf8 = text is not None and text.encoding and not text.active
        return stage if is_utf8 and not self._inflater and isinstance(stage, Document) else None

    def _check_plain(self, document: Document, piece: bytes) -> bytes:
        try:
            checked = document.check(piece)
        except LimitExceeded as error:
            self._fail(error.refusal, of_stage=True)
            return b""
        return checked if self._rewrites else b""

    def _inflate_step(self) -> int:
        return min(self.max_body - self.inflated + 1, STEP) if self.refusal is None else STEP

    def _decode(self, wire: bytes) -> Iterator[Step]:
        if self._inflater is None:
            yield from self._scan(wire)
            return
        for piece in self._inflater.feed(wire):
            room = self.max_body - self.inflated
            self.inflated += len(piece)
            if self.refusal is None and len(piece) > room:
                yield from self._scan(piece[:room])
                yield from self._cut_off("The inflated body")
                yield from self._scan(piece[room:])
            else:
                yield from self._scan(piece)
            if self.refusal is not None and not self.searching:
                return

    def _scan(self, data: bytes, *, final: bool = False) -> Iterator[Step]:
        if self._text is not None:
            data = self._text.feed(data, final=final)
        if self.refusal is None and self._stage is not None:
            yield from self._guard(self._stage.feed(data), of_stage=True)
        elif self._rpc is not None and self.searching:
            yield from self._rpc.read_ahead(data)
        if self._text is not None:
            self._text.check()
        yield b""

    def _finish(self) -> Iterator[Step]:
        if self._inflater is not None:
            self._inflater.finish()
        yield from self._scan(b"", final=True)
        if (
            self._stage is not None
            and self.refusal is None
            and (self.inflated or not self._inflater)
        ):
            yield from self._guard(self._stage.finish(), of_stage=True)

    def _cut_off(self, subject: str | None = None) -> Iterator[Step]:
        if self._rpc is not None and self.refusal is None:
            yield from self._guard(self._rpc.catch_up(), of_stage=True)
        self._too_large(subject)

    def _too_large(self, subject: str | None = None) -> None:
        self.refuse(Cap("max_body", self.max_body).refusal(None, subject))

    def _guard(self, steps: Iterable[Step], *, of_stage: bool = False) -> Iterator[Step]:
        """Turn what ``steps`` raise into the verdict."""
        try:
            for step in steps:
                if not of_stage:
                    yield step
                elif not self._rewrites:
                    yield b""  # it inspected a copy
                elif isinstance(step, TakeBack) and step.feed is not None:
                    yield TakeBack(partial(self._take_back, step))
                    if self.refusal is not None:
                        return
                else:
                    yield step
        except LimitExceeded as error:
            self._fail(error.refusal, of_stage=of_stage)

    def _fail(self, refusal: Refusal, *, of_stage: bool) -> None:
        if self._rewrites or refusal.rule not in ("malformed", "encoding"):
            self.refuse(refusal)
        elif of_stage:
            self._stage = self._plain = None  # from here on, auto only counts
        self._readable &= of_stage

    def _take_back(self, step: TakeBack, data: bytes) -> Iterator[Step]:
        if self.refusal is None and step.feed is not None:
            yield from self._guard(step.feed(data), of_stage=True)


def _stage_for(plan: Plan, findings: Findings, headers: BodyHeaders) -> Stage:
    match plan.settings.format:
        case "auto":
            is_form = headers.media_type in (_MULTIPART, _URLENCODED)
            return Auto(
                plan, findings, partial(_form, plan, findings, headers) if is_form else None
            )
        case "form":
            return _form(plan, findings, headers)
        case "jsonl":
            return Lines(plan, findings)
    return Document(plan, findings, plan.root)


def _form(plan: Plan, findings: Findings, headers: BodyHeaders) -> Stage:
    if len(set(headers.types)) > 1:
        raise malformed("The form has more than one Content-Type.")
    if headers.media_type != _MULTIPART:
        return Urlencoded(plan, findings)
    from limits_middleware.scan.multipart import Multipart  # most services never need it

    return Multipart(plan, findings, headers.types[0])


def inspect_all(inspector: Inspector, chunks: Iterable[bytes]) -> Iterator[bytes]:
    """Run an inspector where memory may be used freely. Yields the body for the app."""
    aside: list[bytes] = []

    def take(steps: Iterable[Step]) -> Iterator[bytes]:
        for step in steps:
            if isinstance(step, bytes):
                yield step
            elif isinstance(step, SetAside):
                aside.append(step.data)
            else:
                pieces, aside[:] = aside.copy(), []
                for piece in pieces if step.feed else ():
                    yield from take(step.feed(piece))  # type: ignore[misc]

    for chunk in chunks:
        yield from take(inspector.feed(chunk))
        if inspector.refusal is not None and not inspector.searching:
            return
    yield from take(inspector.finish())
