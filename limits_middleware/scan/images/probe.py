"""Walking one image's bytes as they arrive, keeping next to none of them."""

from limits_middleware.scan.images.kinds import HEAD_BYTES, kind_of
from limits_middleware.scan.images.lookalikes import LOOKALIKES
from limits_middleware.scan.images.walks import WALKS, Report, Unclear, Walk
from limits_middleware.scan.verdict import Findings

# Steps that cover few bytes cost much for their size. A real image takes a few dozen, and a GIF
# about six for each frame.
_SHORT_STEP = 128  # bytes
_MAX_SHORT_STEPS = 100_000  # for all the images of a request
# A walk can't pause, so its steps must also be spread out: it earns them as it goes.
_MOST_SAVED_STEPS = 6000
_BYTES_PER_STEP = 4
_WALKS = WALKS | LOOKALIKES


class Probe:
    """``feed`` calls ``report`` with each size. It raises Unclear where it can't read on."""

    kind: str | None = None
    done = False
    _walk: Walk | None = None
    _pending = b""
    _skip = _read = 0
    _saved_steps: float = _MOST_SAVED_STEPS

    def __init__(self, findings: Findings, report: Report) -> None:
        self._findings = findings
        self._report = report

    def feed(self, data: bytes, *, final: bool = False) -> None:
        data = self._pending + data
        at = 0
        if self._walk is None and not self.done:
            if len(data) < HEAD_BYTES and not final:
                self._pending = data
                return
            self._start(data[:HEAD_BYTES])
        while self._walk is not None and not self.done:
            end = at + self._skip + self._read
            if end > len(data):
                skipped = min(self._skip, len(data) - at)
                self._skip = self._skip - skipped
                self._pending = data[at + skipped :]
                return
            self._step(self._walk, data[end - self._read : end])
            at = end

    def _start(self, head: bytes) -> None:
        self.kind = kind_of(head)
        if self.kind is None:
            self.done = True
        elif self.kind not in _WALKS:
            raise Unclear
        else:
            self._walk = _WALKS[self.kind](self._report)
            self._skip, self._read = next(self._walk)

    def _step(self, walk: Walk, data: bytes) -> None:
        try:
            self._skip, self._read = walk.send(data)
        except StopIteration:
            self.done = True
        self._findings.image_steps += self._skip + self._read < _SHORT_STEP
        earned = (self._skip + self._read) / _BYTES_PER_STEP
        self._saved_steps = min(self._saved_steps + earned - 1, _MOST_SAVED_STEPS)
        if self._findings.image_steps > _MAX_SHORT_STEPS or self._saved_steps < 0:
            raise Unclear
