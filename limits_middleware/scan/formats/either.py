"""A list of formats, such as ``["json", "form"]``: the rules apply to whichever comes.

A body that is not labelled a form is JSON. One that is labelled urlencoded, but opens like JSON,
is checked as both: curl labels everything so, and the app may believe the label or the bytes.
"""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import partial

from limits_middleware.scan.decode.inflate import names_a_known_coding
from limits_middleware.scan.decode.transcode import BomSkipper, Transcoder
from limits_middleware.scan.formats.urlencoded import Urlencoded
from limits_middleware.scan.headers import BodyHeaders
from limits_middleware.scan.plan import Format, Plan, Reader
from limits_middleware.scan.problems import malformed, unreadable_encoding
from limits_middleware.scan.steps import PAUSE, Step
from limits_middleware.scan.verdict import Findings


def either(json: Format, form: Format) -> Format:
    families = json.families | form.families
    return replace(json, reader=partial(_reader, json, form), families=families, as_form=form)


def or_else(strict: Format, auto: Format) -> Format:
    """With "auto" in the list, the fields apply to what can be read, and the rest is the app's.

    Only a strict format rewrites a body, so JSON that needs inflating or clamps still gets that.
    """

    def by_label(plan: Plan, headers: BodyHeaders) -> Format:
        is_json = not headers.media_type or b"json" in headers.media_type
        # An app ignores a coding that isn't one, such as "UTF-8".
        is_compressed = names_a_known_coding(headers.encoding)
        is_rewritten = is_json and (is_compressed or (plan.clamps and not headers.encoding))
        return strict if is_rewritten or (strict.as_form and headers.is_form) else auto

    return replace(strict, families=strict.families | auto.families, by_label=by_label)


def _reader(
    json: Format, form: Format, plan: Plan, findings: Findings, headers: BodyHeaders
) -> Reader:
    as_json = json.reader(plan, findings, headers)
    return _Labelled(as_json, form.reader(plan, findings, headers)) if headers.is_form else as_json


class _Labelled(Reader):
    """Both readers take the white space at the start, until the first other byte decides."""

    def __init__(self, json: Reader, form: Reader) -> None:
        self._json = json
        self._form = form
        self._transcoder = Transcoder()
        self._bom = BomSkipper()
        self._is_json: bool | None = None

    def feed(self, data: bytes, *, final: bool = False) -> Iterator[Step]:
        if self._is_json is None:
            data = self._transcoder.feed(data, final=final)
            if self._transcoder.active:
                raise unreadable_encoding("A body that is labelled a form must be UTF-8.")
            first = self._bom.skip(data, final=final).lstrip(b" \t\r\n")[:1]
            if first:
                self._is_json = first in b"{["
            if isinstance(self._form, Urlencoded):
                self._form.may_be_json = self._is_json is not False
            elif self._is_json:
                raise malformed("The body opens like JSON, but is labelled a multipart form.")
            if self._is_json is None:
                yield from _unforwarded(self._json.feed(data))
        if self._is_json:
            yield from self._json.feed(data)
            yield from _unforwarded(self._form.feed(data))
        else:
            yield from self._form.feed(data)

    def finish(self) -> Iterator[Step]:
        if self._is_json is None:
            yield from self.feed(b"", final=True)
        yield from self._json.finish() if self._is_json else ()
        yield from self._form.finish()

    def cost(self, size: int) -> int:
        return max(self._form.cost(size), self._json.cost(size) if self._is_json else 0)

    def cost_of_values(self) -> int:
        return self._json.cost_of_values()


def _unforwarded(steps: Iterable[Step]) -> Iterator[Step]:
    return (PAUSE for _ in steps)
