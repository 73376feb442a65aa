"""Reading one request into a route's sizes."""

import re
from codecs import BOM_UTF8
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import NamedTuple

from limits_middleware.learn.tree import MOST_KEYS, Field, RouteSizes, looks_like_a_name
from limits_middleware.learn.walking import (
    JsonWalk,
    Steps,
    form_fields,
    lines_of,
)
from limits_middleware.policy.compiled import Route
from limits_middleware.rules.amounts import UNLIMITED
from limits_middleware.rules.paths import format_path
from limits_middleware.rules.table import DEPTH, KEY, NUMBER, VALUES
from limits_middleware.scan.headers import URLENCODED, BodyHeaders

_LEARNED_SETTINGS = (
    *("max_body", "max_line", "max_values", "max_depth", "max_key_bytes", "max_number_chars"),
    *("max_string_bytes", "max_container_items", "max_part_bytes"),
)
_DEEPEST_PATH = 16
_MOST_CALLS = 10_000
_LONGEST_CALL_NAME = 200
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


class Measuring:
    """``room`` is how many more paths may be added. What finds none is noted as "unplaced"."""

    def __init__(self, route: RouteSizes, room: int) -> None:
        self._route = route
        self.room = room
        self._largest: dict[tuple[Field, str], int] = {}
        self._visited: dict[Field, None] = {route.whole: None}
        self._values = 0

    def take(self, sample: Sample, body: bytes | None) -> None:
        whole = self._route.whole
        if whole.samples < 3 or whole.samples % 100 == 0:
            self._route.caps = _caps_of(sample.in_force)
        if sample.query:
            self._note_pairs("query", form_fields(sample.query))
        if sample.size:
            try:
                format = (
                    "unread" if body is None else self._read(body, sample.headers, sample.in_force)
                )
            except ValueError:
                format = "raw"
            self._note(whole, "body", sample.size)
            self._note(whole, format, sample.size)
        if self._values:
            self._note(whole, "values", self._values)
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
            self._note_pairs("form", form_fields(body, headers.types[0]))
            return "form"
        start = len(BOM_UTF8) if body.startswith(BOM_UTF8) else 0
        if any(word in headers.media_type for word in _LINES):
            for line_start, end in lines_of(body):
                self._note_json(JsonWalk(body, max(line_start, start), end), self._in_fields)
                self._note(self._route.whole, "line", end - line_start)
            return "jsonl"
        if headers.is_form and not _OPENS_LIKE_JSON.match(body):
            self._note_pairs("form", form_fields(body))
            return "form"
        is_json = route.settings.format == "json" or bool(route.rules.get("fields"))
        # An upload may happen to be JSON. curl and browsers label JSON as a form or as text.
        is_mislabelled = headers.media_type in _LOOSE_LABELS and _OPENS_LIKE_JSON.match(body)
        if not (is_json or is_mislabelled or headers.media_type.endswith(b"json")):
            return "raw"
        calls = None if is_json or b'"jsonrpc"' not in body else _calls_in(body, start)
        self._note_json(
            JsonWalk(body, start), partial(self._in_call, calls) if calls else self._in_fields
        )
        return "jsonrpc" if calls else "json"

    def _note_json(self, walk: JsonWalk, find: Callable[[Steps], Field | None]) -> None:
        for path, kind, size, _, _ in walk:
            field = find(path)
            if kind:
                self._note_size(field, kind, size)
        self._values += walk.tally[VALUES]
        for kind, slot in (("depth", DEPTH), ("key", KEY), ("number", NUMBER)):
            if walk.tally[slot]:
                self._note(self._route.whole, kind, walk.tally[slot])

    def _in_fields(self, path: Steps) -> Field | None:
        return self._below(self._group("fields"), path)

    def _in_call(self, calls: Mapping[Steps, tuple[str, str]], path: Steps) -> Field | None:
        call = path[:1] if path and isinstance(path[0], int) else ()
        group, name = calls.get(call, ("", ""))
        arguments = (*call, b"params", b"arguments") if group == "tools" else (*call, b"params")
        if not group or path[: len(arguments)] != arguments:
            return None
        return self._below(self._member(self._group(group), name), path[len(arguments) :])

    def _below(self, field: Field | None, path: Steps) -> Field | None:
        if len(path) > _DEEPEST_PATH:
            return None
        for step in path:
            if isinstance(step, int):
                field = self._item(field)
            else:
                field = self._member(field, step.decode(errors="replace"))
        return field

    def _note_pairs(self, group: str, pairs: Iterable[tuple[bytes, int]]) -> None:
        """Each name is noted as an array of strings, since it may be repeated."""
        tree = self._group(group)
        repeats = Counter[Field | None]()
        for name, size in pairs:
            self._note(self._route.whole, "key", len(name))
            field = self._member(tree, name.decode(errors="replace"))
            repeats[field] += 1
            self._note_size(self._item(field), "string", size)
        for field, count in repeats.items():
            self._note_size(field, "array", count)
        self._note_size(tree, "object", len(repeats))

    def _group(self, name: str) -> Field:
        tree = self._route.groups.setdefault(name, Field())
        self._visited[tree] = None
        return tree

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
        place = (field, kind)
        if size > self._largest.get(place, -1):
            self._largest[place] = size


def _caps_of(route: Route) -> dict[str, int]:
    settings = {name: int(getattr(route.settings, name)) for name in _LEARNED_SETTINGS}
    return {name: cap for name, cap in settings.items() if cap < UNLIMITED} | {
        f"{group} {option} {format_path(rule.path)}": int(rule.options[option])
        for group, rules in route.rules.items()
        for rule in rules
        for option in rule.options.keys() & {"max_bytes", "max_items", "max_count"}
    }


def _calls_in(body: bytes, start: int) -> dict[Steps, tuple[str, str]] | None:
    """By its path, each call's group of rules and its name. None if the body is not JSON-RPC."""
    calls: dict[Steps, tuple[str, str]] = {}
    seen: dict[Steps, bytes] = {}
    for path, kind, _, first, end in JsonWalk(body, start):
        call = path[:1] if path and isinstance(path[0], int) else ()
        inside = path[len(call) :]
        if inside in ((b"jsonrpc",), (b"method",), (b"params", b"name")):
            seen[inside] = body[first + 1 : min(end - 1, first + _LONGEST_CALL_NAME)]
        elif not inside and (path or kind != "array"):  # A call ends here.
            if (b"jsonrpc",) not in seen or len(calls) >= _MOST_CALLS:
                return None
            is_tool = seen.get((b"method",), b"").replace(b"\\", b"") == b"tools/call"
            name = seen.get((b"params", b"name") if is_tool else (b"method",), b"")
            calls[call], seen = (
                ("tools" if is_tool else "methods", name.decode(errors="replace")),
                {},
            )
    return calls
