"""Reading one request into a route's sizes. It is parsed as an app would, and then let go."""

import json
import re
from collections.abc import Iterable
from typing import Any, NamedTuple
from urllib.parse import parse_qsl

from limits_middleware.learn.tree import MOST_KEYS, Field, RouteSizes, looks_like_a_name
from limits_middleware.policy.compiled import Route
from limits_middleware.rules.amounts import UNLIMITED
from limits_middleware.rules.paths import format_path
from limits_middleware.scan.formats.part_headers import read_boundary, read_part
from limits_middleware.scan.headers import URLENCODED, BodyHeaders

_LEARNED_SETTINGS = (
    *("max_body", "max_line", "max_values", "max_depth", "max_key_bytes", "max_number_chars"),
    *("max_string_bytes", "max_container_items", "max_part_bytes"),
)
_DEEPEST_PATH = 16
_MOST_PAIRS = 100_000
_LINES = (b"ndjson", b"jsonl", b"json-seq")
_LOOSE_LABELS = (b"", b"text/plain", URLENCODED)
_OPENS_LIKE_JSON = re.compile(rb"\s*[\[{]")


class Sample(NamedTuple):
    route: str
    client: int
    headers: BodyHeaders
    query: bytes
    size: int
    chunks: list[bytes] | None
    """The body, or None if there was no room for a copy."""
    in_force: Route


class _Text(int):
    """Stands for a string of this many bytes."""


class _Number(int):
    """Stands for a number of this many characters."""

    @classmethod
    def of(cls, written: str) -> "_Number":
        return cls(len(written))


class Measuring:
    """``room`` is how many more paths may be added. What finds none is noted as "unplaced"."""

    def __init__(self, route: RouteSizes, room: int) -> None:
        self._route, self.room = route, room
        self._largest: dict[tuple[Field, str], int] = {}
        self._visited: dict[Field, None] = {route.whole: None}
        self._values = self._depth = self._key = self._number = 0

    def take(self, sample: Sample, body: bytes | None) -> None:
        whole = self._route.whole
        if whole.samples < 3 or whole.samples % 100 == 0:
            self._route.caps = _caps_of(sample.in_force)
        if sample.query:
            self._note_pairs("query", _pairs(sample.query))
        if sample.size:
            try:
                format = (
                    "unread" if body is None else self._read(body, sample.headers, sample.in_force)
                )
            except (ValueError, RecursionError):
                format = "raw"
            self._note(whole, "body", sample.size)
            self._note(whole, format, sample.size)
        shape = ("values", "depth", "key", "number")
        for kind, size in zip(
            shape, (self._values, self._depth, self._key, self._number), strict=True
        ):
            if size:
                self._note(whole, kind, size)
        for (field, kind), size in self._largest.items():
            field.measure(kind).add(size, sample.client)
        for field in self._visited:
            field.samples += 1
        for field in self._visited:
            if len(field.keys) >= MOST_KEYS:
                field.drop_unsettled()

    def _read(self, body: bytes, headers: BodyHeaders, route: Route) -> str:
        """Returns the body's format."""
        if headers.names_a_boundary:
            self._note_pairs("form", _parts(body, headers))
            return "form"
        if any(word in headers.media_type for word in _LINES):
            lines = [*filter(bytes.strip, body.splitlines())]
            for line in lines:
                self._walk(_parsed(line), self._group("fields"))
            self._note(self._route.whole, "line", max(map(len, lines)))
            return "jsonl"
        if headers.is_form and not _OPENS_LIKE_JSON.match(body):
            self._note_pairs("form", _pairs(body))
            return "form"
        is_json = route.settings.format == "json"
        # An upload may happen to be JSON. curl and browsers label JSON as a form or as text.
        is_mislabelled = headers.media_type in _LOOSE_LABELS and _OPENS_LIKE_JSON.match(body)
        if not (is_json or is_mislabelled or headers.media_type.endswith(b"json")):
            return "raw"
        document = _parsed(body)
        calls = document if isinstance(document, list) else [document]
        if (
            is_json
            or not calls
            or not all(isinstance(call, dict) and "jsonrpc" in call for call in calls)
        ):
            self._walk(document, self._group("fields"))
            return "json"
        for call in calls:
            self._note_call(call)
        return "jsonrpc"

    def _note_call(self, call: dict[str, Any]) -> None:
        group, name, params = "methods", call.get("method"), call.pop("params", None)
        if name == "tools/call" and isinstance(params, dict):
            call["params"] = params
            group, name, params = "tools", params.get("name"), params.pop("arguments", None)
        self._walk(call, None, 1)
        self._walk(params, self._member(self._group(group), str(name)), 3)

    def _note_pairs(self, group: str, pairs: Iterable[tuple[str, int]]) -> None:
        """Each name is noted as an array of strings, since it may be repeated."""
        by_name: dict[str, list[_Text]] = {}
        for name, size in pairs:
            by_name.setdefault(name, []).append(_Text(size))
        self._walk(by_name, self._group(group))

    def _group(self, name: str) -> Field:
        self._visited[tree := self._route.groups.setdefault(name, Field())] = None
        return tree

    def _walk(self, value: Any, field: Field | None, depth: int = 0) -> None:
        self._values += 1
        if (kind := type(value)) is _Number:
            self._number = max(self._number, int(value))
        elif kind is str:
            self._note_size(field, "string", _utf8_size(value))
        elif kind is _Text:
            self._note_size(field, "string", int(value))
        elif kind is list or kind is dict:
            self._note_size(field, "array" if kind is list else "object", len(value))
            self._depth = max(self._depth, depth + 1)
            parent = field if depth < _DEEPEST_PATH else None
            if kind is list:
                item = self._item(parent) if value else None
                for inner in value:
                    self._walk(inner, item, depth + 1)
            else:
                for key, inner in value.items():
                    self._key = max(self._key, _utf8_size(key))
                    self._walk(inner, self._member(parent, key), depth + 1)

    def _item(self, parent: Field | None) -> Field | None:
        if parent is None:
            return None
        parent.item = parent.item or self._new()
        return self._visit(parent.item)

    def _member(self, parent: Field | None, key: str) -> Field | None:
        if parent is None:
            return None
        if key in parent.keys:
            return self._visit(parent.keys[key])
        if len(parent.keys) < MOST_KEYS and looks_like_a_name(key) and (field := self._new()):
            parent.keys[key] = field
            return self._visit(field)
        parent.other = parent.other or self._new()
        return self._visit(parent.other)

    def _new(self) -> Field | None:
        if self.room <= 0:
            return None
        self.room -= 1
        return Field()

    def _visit(self, field: Field | None) -> Field | None:
        if field is not None:
            self._visited[field] = None
        return field

    def _note_size(self, field: Field | None, kind: str, size: int) -> None:
        overall = "string" if kind == "string" else "container"
        self._note(self._route.whole, overall, size)
        if field is None:
            self._note(self._route.whole, f"unplaced {overall}", size)
        else:
            self._note(field, kind, size)

    def _note(self, field: Field, kind: str, size: int) -> None:
        if size > self._largest.get(place := (field, kind), -1):
            self._largest[place] = size


def _caps_of(route: Route) -> dict[str, int]:
    settings = {name: int(getattr(route.settings, name)) for name in _LEARNED_SETTINGS}
    return {name: cap for name, cap in settings.items() if cap < UNLIMITED} | {
        f"{group} {option} {format_path(rule.path)}": int(rule.options[option])
        for group, rules in route.rules.items()
        for rule in rules
        for option in rule.options.keys() & {"max_bytes", "max_items", "max_count"}
    }


def _parsed(text: bytes) -> Any:
    return json.loads(text, parse_int=_Number.of, parse_float=_Number.of)


def _utf8_size(text: str) -> int:
    return len(text) if text.isascii() else len(text.encode("utf-8", "surrogatepass"))


def _pairs(encoded: bytes) -> list[tuple[str, int]]:
    # As Latin-1, each byte is one character.
    # A piece without = is not a name: it may be a token, or any text that curl labelled a form.
    text = re.sub(r"(?<![^&])(?=[^=&]++(?:&|\Z))", "=", encoded.decode("latin-1"))
    pairs = parse_qsl(text, keep_blank_values=True, encoding="latin-1", max_num_fields=_MOST_PAIRS)
    return [(name.encode("latin-1").decode(errors="replace"), len(value)) for name, value in pairs]


def _parts(body: bytes, headers: BodyHeaders) -> list[tuple[str, int]]:
    if not (boundary := read_boundary(headers.types[0])):
        raise ValueError("no boundary")
    sizes = []
    for piece in body.split(b"--" + boundary.text, _MOST_PAIRS)[1:-1]:
        end = piece.index(b"\r\n\r\n")
        if (part := read_part(piece[2 : end + 2])) is None:
            raise ValueError("a part has no plain name")
        sizes.append((part.name.decode(errors="replace"), max(len(piece) - end - 6, 0)))
    return sizes
