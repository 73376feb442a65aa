"""``raw``: count the bytes, and touch nothing. A rule for ``$`` measures the body as a file."""

from collections.abc import Iterator

from limits_middleware.scan.headers import BodyHeaders
from limits_middleware.scan.images.watcher import Watcher
from limits_middleware.scan.plan import Format, Plan, Reader
from limits_middleware.scan.steps import PAUSE, Step
from limits_middleware.scan.verdict import Findings


class Raw(Reader):
    _watcher: Watcher | None = None

    def __init__(self, plan: Plan, findings: Findings, headers: BodyHeaders) -> None:
        media = plan.json.nodes[plan.root].media
        if media is not None:
            tally = findings.new_tally(plan.json)
            self._watcher = Watcher(media, plan.json, tally, findings, lambda: "", is_text=False)

    def feed(self, data: bytes, *, final: bool = False) -> Iterator[Step]:
        if self._watcher is not None:
            self._watcher.feed(data, final=final)
            yield PAUSE

    def finish(self) -> Iterator[Step]:
        return self.feed(b"", final=True)


FORMAT = Format(
    Raw,
    media_type=b"application/octet-stream",
    strict=False,
    inflates=False,
    transcodes=False,
    is_one_file=True,
)
