"""Requests for one route that use a given amount of a cap, and are otherwise like its sample."""

import json
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import Any
from urllib.parse import parse_qsl, quote, urlencode

from limits_middleware.load import payloads as make
from limits_middleware.load.payloads import Payload, Repeat, at_path, size_of, string
from limits_middleware.load.samples import Sample, is_a_file
from limits_middleware.load.scenario import Scenario
from limits_middleware.rules.options import OPTIONS
from limits_middleware.rules.paths import Path, Wildcard
from limits_middleware.rules.rule import BoundRule
from limits_middleware.scan.headers import MULTIPART, URLENCODED
from limits_middleware.scan.plan import Format

LONGEST_QUERY = 8000  # servers refuse a longer URL themselves
_LINK = b"https://example.invalid/"
_MULTIPART = MULTIPART + b"; boundary=" + make.BOUNDARY


class Builder:
    """``format`` is the route's, or for a list of formats, one of those."""

    def __init__(self, sample: Sample, name: str, format: Format) -> None:
        self.format = format
        self._sample = sample
        self._settings = sample.route.settings
        content_type = format.media_type.replace(MULTIPART, _MULTIPART)
        self.base = Scenario(
            name, sample.method, sample.path, b"", sample.query, content_type, route=name
        )

    def ordinary(self) -> Scenario:
        sample = self._sample
        if sample.is_urlencoded:
            return replace(self.base, content_type=URLENCODED, body=sample.body)
        if sample.fields:
            return self._form(None, b"", 0, b"")
        is_as_given = self._sample.body or self.base.method == "GET" or not self.format.families
        if self.format.flat or is_as_given:
            return replace(self.base, body=self._sample.body)
        return self._json("", b"{}")

    def for_rule(self, group: str, rule: BoundRule, option: str, amount: int) -> Iterator[Scenario]:
        size = amount
        count = 1
        last = amount
        if option in ("max_count", "forbid"):
            size = 1
            count = amount
            last = 1
        elif option == "max_total_bytes":
            size = max(
                min(amount, *(rule.options.get(o, amount) for o in ("max_bytes", "max_chars"))), 1
            )
            count = -(-amount // size)
            last = amount - size * (count - 1)
        name = "_" if not rule.path or isinstance(rule.path[0], Wildcard) else rule.path[0]
        if OPTIONS[option].family == "media":
            yield from self._for_media(group, name, rule, option, amount)
        elif option == "max_value" and group == "query":
            yield replace(
                self.ordinary(), query=f"{self.base.query}&{quote(name)}={amount}".lstrip("&")
            )
        elif option == "max_value":
            number = b"%d" % amount
            yield (
                self._form(name, b"", 1, number)
                if self.format.flat
                else self.grown(group, rule.path, number)
            )
        elif group == "query":
            if count * (size + 2) <= LONGEST_QUERY:
                values = [*["A" * size] * (count - 1), "A" * last][:count]
                others = [pair for pair in parse_qsl(self.base.query, True) if pair[0] != name]
                query = urlencode([*others, *((name, value) for value in values)])
                yield replace(self.ordinary(), query=query)
        elif self.format.flat:
            yield self._form(name, make.text(size), count, make.text(last))
        elif option == "max_items":
            given = make.value_at(self._around(group), rule.path)
            items, members = (
                at_path((step,), make.written(make.value_at(given, (step,)) or 0), amount)
                for step in (Wildcard.ITEM, Wildcard.KEY)
            )
            plain = make.array(b"0", amount)
            for value in (members, items) if isinstance(given, dict) else (items, members, plain):
                yield self.grown(group, rule.path, value)
        elif option == "max_json_bytes":
            for value in (
                at_path(("_",), string(amount - 8)),
                string(amount - 2),
                Repeat(b"1", amount),
            ):
                yield self.grown(group, rule.path, value)
        else:
            if option == "max_count" and (given := make.value_at(self._around(group), rule.path)):
                yield self.grown(group, rule.path, make.written(given), count)
            yield self.grown(group, rule.path, string(size), count, string(last))
            if option == "max_count":
                yield self.grown(group, rule.path, b"0", count)
            elif option == "max_total_bytes" and (link := size - len(_LINK)) >= 0:
                # Under a pixel rule only an image or a link gets as far as the total.
                item, final = (
                    (b'"' + _LINK, make.text(max(n, 0)), b'"') for n in (link, last - len(_LINK))
                )
                yield self.grown(group, rule.path, item, count, final)

    def _for_media(
        self, group: str, name: str, rule: BoundRule, option: str, amount: int
    ) -> Iterator[Scenario]:
        """Images that declare their size, and have no more than a header and some padding."""
        each = amount
        count = 1
        size = 0
        if option == "max_decoded_bytes":
            each = 1
            size = amount
        elif option == "max_total_pixels":
            each = min(amount, rule.options.get("max_pixels", amount))
            count = -(-amount // max(each, 1))
        is_text = not (self.format.is_one_file or self.format.media_type == MULTIPART)
        item, last = (
            make.image(n, size, as_text=is_text)
            for n in (each, amount - each * (count - 1) if not size else 1)
        )
        if self.format.is_one_file:
            yield replace(self.base, body=last)
        elif self.format.flat:
            yield self._form(name, item, count, last, is_file=True)
        elif group != "query":
            yield self.grown(group, rule.path, (b'"', item, b'"'), count, (b'"', last, b'"'))

    def for_settings(self) -> dict[str, Callable[[int], Iterable[Scenario]]]:
        base = self.base
        families = self.format.families
        forms: dict[str, Callable[[int], Iterable[Scenario]]] = {
            "max_parts": lambda n: [self._form("_", b"", n, b"")],
            "max_part_bytes": lambda n: [self._form("_", b"", 1, make.text(n))],
        }
        if not families:
            return {"max_body": lambda n: [replace(base, body=make.text(n))]}
        if self.format.flat:  # what follows the last field counts towards the body alone
            empty = self._form("_", b"", 1, b"").body
            return forms | {
                "max_body": lambda n: [
                    replace(base, body=(empty, Repeat(b"&", n - size_of(empty))))
                ]
            }
        padding = (
            b"\n" if "lines" in families and self._settings.oversized_lines == "refuse" else b" "
        )
        anywhere = self._anywhere
        # What an envelope and the wrapper around the value add to the depth, and to the values.
        levels, values = {"tools": (3, 8), "methods": (2, 6)}.get(
            self.format.rule_group or "", (1, 2)
        )
        values += _count_values(self._around("") or {}) - 1
        builders: dict[str, Callable[[int], Iterable[Scenario]]] = {
            "max_body": lambda n: [
                self._padded(root, n, padding) for root in (self._given(), b"{}", b"[]")
            ],
            "max_depth": lambda n: anywhere((Repeat(b"[", n - levels), Repeat(b"]", n - levels))),
            "max_values": lambda n: anywhere(make.array(b"[]", n - values)),
            "max_number_chars": lambda n: anywhere(Repeat(b"1", n)),
            "max_key_bytes": lambda n: anywhere((b"{", string(n), b":0}")),
            "max_string_bytes": lambda n: anywhere(string(n)),
            "max_container_items": lambda n: anywhere(make.array(b"0", n)),
        }
        if "lines" in families:
            builders["max_lines"] = lambda n: [replace(base, body=Repeat(self._given() + b"\n", n))]
            if self._settings.oversized_lines == "refuse":
                builders["max_line"] = lambda n: [self._padded(self._given(), n, b" ")]
        return builders | (forms if "form" in families else {})

    def _form(
        self, name: str | None, value: Payload, count: int, last: Payload, *, is_file: bool = False
    ) -> Scenario:
        """The sample's fields, with ``count`` new values in place of those of this name."""
        given = self._sample.fields
        if not given and isinstance(self._sample.document, dict):  # The route takes JSON too.
            given = [*self._sample.document.items()]
        others = [(key, one) for key, one in given if key != name]
        if self.format.media_type != URLENCODED:
            parts = (make.part(key, _as_text(one), is_file=is_a_file(one)) for key, one in others)
            is_file = is_file or any(key == name and is_a_file(one) for key, one in given)
            body: Payload = (*parts, make.form(name or "", value, count, last, is_file=is_file))
            return replace(self.base, content_type=_MULTIPART, body=body)
        start = urlencode([(key, _as_text(one)) for key, one in others]).encode()
        head = b"&%b=" % quote(name or "").encode()
        body = (start, Repeat((head, value), count - 1), head, last, b"&") if count else start
        return replace(self.base, content_type=URLENCODED, body=body)

    def _padded(self, root: bytes, size: int, padding: bytes) -> Scenario:
        scenario = self._json("", root)
        return replace(
            scenario, body=(scenario.body, Repeat(padding, max(size - size_of(scenario.body), 0)))
        )

    def _around(self, group: str) -> Any:
        """The sample's document; of an RPC call the arguments, if it is the call of that group."""
        document = self._sample.document
        if not self.format.is_rpc:
            return document
        is_mcp = self.format.rule_group == "tools"
        if group.partition(".")[2] not in ("", self._called()):
            return None
        return make.value_at(document, ("params", "arguments") if is_mcp else ("params",))

    def _called(self) -> Any:
        path = ("params", "name") if self.format.rule_group == "tools" else ("method",)
        return make.value_at(self._sample.document, path)

    def _given(self) -> bytes:
        document = self._around("")
        return b"{}" if document is None else make.written(document)

    def grown(
        self, group: str, path: Path, value: Payload, count: int = 1, last: "Payload | None" = None
    ) -> Scenario:
        return self._json(group, at_path(path, value, count, last, self._around(group)))

    def _anywhere(self, value: Payload) -> Iterator[Scenario]:
        paths: list[Path] = [("_",), (Wildcard.ITEM,), (Wildcard.ITEM, "_")]
        return (self.grown("", path, value) for path in paths)

    def _json(self, group: str, document: Payload) -> Scenario:
        """For RPC, the id comes last, as some clients send it."""
        name = json.dumps(group.partition(".")[2] or self._called() or "load").encode()
        if self.format.rule_group == "tools":
            document = (
                b'{"method":"tools/call","params":{"name":%b,"arguments":' % name,
                document,
                b"}",
            )
        elif self.format.rule_group == "methods":
            document = b'{"method":%b,"params":' % name, document
        else:
            return replace(self.base, body=document)
        return replace(self.base, body=(document, b',"jsonrpc":"2.0","id":1}'))


def _count_values(document: object) -> int:
    inside = [*document.values()] if isinstance(document, dict) else document
    return 1 + (sum(map(_count_values, inside)) if isinstance(inside, list) else 0)


def _as_text(value: object) -> bytes:
    return (value if isinstance(value, str) else json.dumps(value)).encode(errors="replace")
