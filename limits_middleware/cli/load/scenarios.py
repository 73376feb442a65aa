"""From a policy to scenarios.

Caps overlap, so a payload that is meant for one may cross another first. Each cap
offers a few candidates, and the policy's own inspection picks one that does cross it.
"""

import json
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Literal
from urllib.parse import quote

from starlette.routing import PARAM_REGEX

from limits_middleware.cli.load import payloads as make
from limits_middleware.cli.load.payloads import Payload, Repeat, at_path, size_of, string
from limits_middleware.policy.compiled import Route, for_a_form
from limits_middleware.policy.matching import Match
from limits_middleware.policy.policy import Policy
from limits_middleware.refusal import Refusal
from limits_middleware.rules.amounts import UNLIMITED
from limits_middleware.rules.options import OPTIONS
from limits_middleware.rules.paths import Path, Wildcard
from limits_middleware.rules.rule import BoundRule
from limits_middleware.scan.headers import MULTIPART, URLENCODED, BodyHeaders
from limits_middleware.scan.inspection import Inspection, inspect_whole
from limits_middleware.scan.plan import Format

_LARGEST_PAYLOAD = 2**31
_LARGEST_BOMB = 2**30
_LONGEST_QUERY = 8000  # servers refuse a longer URL themselves
_LINK = b"https://example.invalid/"
_SAMPLE_UUID = "00000000-0000-0000-0000-000000000001"
_MULTIPART = MULTIPART + b"; boundary=" + make.BOUNDARY
_NICKNAMES = {"max_depth": "deep nesting", "max_values": "a flood of tiny values"}


@dataclass(frozen=True)
class Scenario:
    name: str
    method: str
    path: str
    body: Payload = b""
    query: str = ""
    content_type: bytes = b"application/json"
    encoding: bytes = b""
    kind: Literal["oversized", "at cap", "slow", "abandoned"] = "oversized"
    expected: Refusal | None = None
    patience: float = 0  # for a slow body: the seconds after which it should be cut


class Planner:
    def __init__(self, policy: Policy, *, at_cap: bool = False) -> None:
        self.scenarios: list[Scenario] = []
        self.left_out: list[str] = []
        self._at_cap = at_cap
        self._tried: set[object] = set()
        routes = [(route, match) for route in policy.compiled.routes for match in route.matches]
        for route, match in routes or [(policy.compiled.default, Match.parse("POST /"))]:
            # Never DELETE: an unguarded app would carry it out.
            method = next((m for m in ("POST", "PUT", "PATCH", "GET") if match.takes(m)), None)
            path = PARAM_REGEX.sub(lambda m: _SAMPLE_UUID if m[2] == ":uuid" else "1", match.path)
            if method is None:
                self.left_out.append(f"{route.name}: its method is not tried")
            elif not route.enforced or policy.compiled.router.find(method, path) is not route:
                self.left_out.append(f"{route.name}: it refuses nothing, or is hidden")
            else:
                name = route.name if len(route.matches) < 2 else f"{method} {match.path}"
                path += "/" if route.name.endswith("/") and path != "/" else ""
                self._add_route(route, Scenario(name, method, path))

    def _add_route(self, route: Route, base: Scenario) -> None:
        self._route, self._settings, self._format = route, route.settings, route.plan.format
        content_type = self._format.media_type.replace(MULTIPART, _MULTIPART)
        self._base = replace(base, content_type=content_type)
        if route in self._tried:  # one payload shows that a further match leads to the same route
            if base.method != "GET":
                build = self._for_settings()["max_body"]
                self._add_cap("max_body", "max_body", route.settings.max_body, build)
            return
        self._tried.add(route)
        for group, rules in route.rules.items():
            for rule in rules:
                self._add_rule(group, rule)
                if self._format.as_form is not None and group == "fields":
                    self._add_as_form(self._format.as_form, rule)
        if base.method != "GET":
            self._add_once()

    def _add_rule(self, group: str, rule: BoundRule) -> None:
        place = f"{group.partition('.')[2]} {'?' if group == 'query' else ''}{rule.text}".strip()
        for option, amount in rule.options.items():
            if OPTIONS[option].status is not None:
                self._add_cap(
                    f"{place} {option}",
                    option,
                    amount,
                    partial(self._for_rule, group, rule, option),
                )

    def _add_as_form(self, format: Format, rule: BoundRule) -> None:
        """The same caps again, for a route that takes forms as well as JSON."""
        if (flat := for_a_form(rule)) is not None:
            as_json, self._format = self._format, format
            self._add_rule("fields", replace(flat, text=f"{rule.text} in a form"))
            self._format = as_json

    def _add_once(self) -> None:
        """What routes with the same settings have in common is tried on the first of them."""
        settings, route, tried = self._settings, self._route, self._tried
        if settings not in tried:
            tried.add(settings)
            for setting, build in self._for_settings().items():
                self._add_cap(
                    _NICKNAMES.get(setting, setting), setting, getattr(settings, setting), build
                )
            if self._format.inflates and settings.max_body < _LARGEST_BOMB:
                bombs = self._for_settings()["max_body"](min(10 * settings.max_body, _LARGEST_BOMB))
                zipped = (replace(s, body=make.gzipped(s.body), encoding=b"gzip") for s in bombs)
                self._add("gzip bomb", "max_body", zipped)
            self._add_unfinished()
        room = min(settings.max_body, _LARGEST_BOMB // 8) * 7 // 8  # what a whole-body cap lets in
        for option, value, name in (
            ("max_bytes", string(room), "a huge string"),
            ("max_json_bytes", make.array(b"[]", room // 3), "a huge flood"),
        ):
            found = [
                (g, r) for g, rules in route.rules.items() for r in rules if option in r.options
            ]
            if found and (settings, option) not in tried and not self._format.flat:
                group, rule = max(found, key=lambda pair: pair[1].options[option])
                is_line = "lines" in self._format.families  # then max_line has the say
                if group != "query" and not is_line and room > 2 * rule.options[option]:
                    tried.add((settings, option))
                    self._add(
                        f"{name} in {rule.text}",
                        option,
                        [self._json(group, at_path(rule.path, value))],
                    )

    def _add_unfinished(self) -> None:
        base = replace(self._base, body=make.Repeat(b" ", min(self._settings.max_body, 2**20)))
        if self._format.flat:  # spaces would be a field, or no multipart at all
            filler = b"&" if self._format.media_type == URLENCODED else b"\n"
            base = replace(base, body=Repeat(filler, size_of(base.body)))
        self.scenarios.append(
            replace(base, name=f"{base.name}: an abandoned body", kind="abandoned")
        )
        if (patience := self._route.first_wait) < UNLIMITED:
            self.scenarios.append(
                replace(base, name=f"{base.name}: a slow body", kind="slow", patience=patience)
            )

    def _add_cap(
        self, name: str, rule: str, cap: int, build: Callable[[int], Iterable[Scenario]]
    ) -> None:
        if cap < UNLIMITED and self._add(name, rule, build(cap + 1), cap) and self._at_cap:
            for candidate in build(cap):
                if self._verdict(candidate) is None:
                    self.scenarios.append(
                        replace(
                            candidate, name=f"{self._base.name}: {name}, at the cap", kind="at cap"
                        )
                    )
                    break

    def _add(
        self, name: str, rule: str, candidates: Iterable[Scenario], cap: int | None = None
    ) -> bool:
        name = f"{self._base.name}: {name}"
        for candidate in candidates:
            if (
                size_of(candidate.body) <= _LARGEST_PAYLOAD
                and len(candidate.query) <= _LONGEST_QUERY
            ):
                refusal = self._verdict(candidate)
                if refusal is not None and refusal.rule == rule and cap in (None, refusal.max):
                    self.scenarios.append(replace(candidate, name=name, expected=refusal))
                    return True
        self.left_out.append(f"{name}: no payload was found that is refused for just this")
        return False

    def _verdict(self, scenario: Scenario) -> Refusal | None:
        headers = BodyHeaders(0, (scenario.content_type,), scenario.encoding)
        inspection = Inspection(self._route.plan, headers, scenario.query.encode())
        deque(inspect_whole(inspection, make.stream(scenario.body)), maxlen=0)
        return inspection.refusal

    def _for_rule(
        self, group: str, rule: BoundRule, option: str, amount: int
    ) -> Iterator[Scenario]:
        size, count, last = amount, 1, amount
        if option == "max_count":
            size, count, last = 1, amount, 1
        elif option == "max_total_bytes":
            size = max(
                min(amount, *(rule.options.get(o, amount) for o in ("max_bytes", "max_chars"))), 1
            )
            count = -(-amount // size)
            last = amount - size * (count - 1)
        name = "_" if not rule.path or isinstance(rule.path[0], Wildcard) else rule.path[0]
        if OPTIONS[option].family == "media":
            yield from self._for_media(group, name, rule, option, amount)
        elif group == "query":
            if count * (size + 2) <= _LONGEST_QUERY:
                values = [*["A" * size] * (count - 1), "A" * last][:count]
                yield replace(
                    self._base, query="&".join(f"{quote(name)}={value}" for value in values)
                )
        elif self._format.flat:
            yield self._form(name, make.text(size), count, make.text(last))
        elif option == "max_items":
            for value in (make.array(b"0", amount), at_path((Wildcard.KEY,), b"0", amount)):
                yield self._json(group, at_path(rule.path, value))
        elif option == "max_json_bytes":
            for value in (
                at_path(("_",), string(amount - 8)),
                string(amount - 2),
                Repeat(b"1", amount),
            ):
                yield self._json(group, at_path(rule.path, value))
        else:
            yield self._json(group, at_path(rule.path, string(size), count, string(last)))
            if option == "max_count":
                yield self._json(group, at_path(rule.path, b"0", count))
            elif option == "max_total_bytes" and (link := size - len(_LINK)) >= 0:
                # Under a pixel rule only an image or a link gets as far as the total.
                item, final = (
                    (b'"' + _LINK, make.text(max(n, 0)), b'"') for n in (link, last - len(_LINK))
                )
                yield self._json(group, at_path(rule.path, item, count, final))

    def _for_media(
        self, group: str, name: str, rule: BoundRule, option: str, amount: int
    ) -> Iterator[Scenario]:
        """Images that declare their size, and have no more than a header and some padding."""
        each, count, size = amount, 1, 0
        if option == "max_decoded_bytes":
            each, size = 1, amount
        elif option == "max_total_pixels":
            each = min(amount, rule.options.get("max_pixels", amount))
            count = -(-amount // max(each, 1))
        is_text = not (self._format.is_one_file or self._format.media_type == MULTIPART)
        item, last = (
            make.image(n, size, as_text=is_text)
            for n in (each, amount - each * (count - 1) if not size else 1)
        )
        if self._format.is_one_file:
            yield replace(self._base, body=last)
        elif self._format.flat:
            yield self._form(name, item, count, last, is_file=True)
        elif group != "query":
            yield self._json(
                group, at_path(rule.path, (b'"', item, b'"'), count, (b'"', last, b'"'))
            )

    def _for_settings(self) -> dict[str, Callable[[int], Iterable[Scenario]]]:
        base, families = self._base, self._format.families
        forms: dict[str, Callable[[int], Iterable[Scenario]]] = {
            "max_parts": lambda n: [self._form("_", b"", n, b"")],
            "max_part_bytes": lambda n: [self._form("_", b"", 1, make.text(n))],
        }
        if not families:
            return {"max_body": lambda n: [replace(base, body=make.text(n))]}
        if self._format.flat:  # what follows the last field counts towards the body alone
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
            self._format.rule_group or "", (1, 2)
        )
        builders: dict[str, Callable[[int], Iterable[Scenario]]] = {
            "max_body": lambda n: [self._padded(root, n, padding) for root in (b"{}", b"[]")],
            "max_depth": lambda n: anywhere((Repeat(b"[", n - levels), Repeat(b"]", n - levels))),
            "max_values": lambda n: anywhere(make.array(b"[]", n - values)),
            "max_number_chars": lambda n: anywhere(Repeat(b"1", n)),
            "max_key_bytes": lambda n: anywhere((b"{", string(n), b":0}")),
            "max_string_bytes": lambda n: anywhere(string(n)),
            "max_container_items": lambda n: anywhere(make.array(b"0", n)),
        }
        if "lines" in families:
            builders["max_lines"] = lambda n: [replace(base, body=Repeat(b"{}\n", n))]
            if self._settings.oversized_lines == "refuse":
                builders["max_line"] = lambda n: [self._padded(b"{}", n, b" ")]
        return builders | (forms if "form" in families else {})

    def _form(
        self, name: str, value: Payload, count: int, last: Payload, *, is_file: bool = False
    ) -> Scenario:
        if self._format.media_type != URLENCODED:
            return replace(
                self._base,
                content_type=_MULTIPART,
                body=make.form(name, value, count, last, is_file=is_file),
            )
        head = quote(name).encode() + b"="
        body = (Repeat((head, value, b"&"), count - 1), head, last, b"&") if count else b""
        return replace(self._base, content_type=URLENCODED, body=body)

    def _padded(self, root: bytes, size: int, padding: bytes) -> Scenario:
        scenario = self._json("", root)
        return replace(
            scenario, body=(scenario.body, Repeat(padding, max(size - size_of(scenario.body), 0)))
        )

    def _anywhere(self, value: Payload) -> Iterator[Scenario]:
        paths: list[Path] = [("_",), (Wildcard.ITEM,), (Wildcard.ITEM, "_")]
        return (self._json("", at_path(path, value)) for path in paths)

    def _json(self, group: str, document: Payload) -> Scenario:
        """For RPC, the id comes last, as some clients send it."""
        name = json.dumps(group.partition(".")[2] or "load").encode()
        if self._format.rule_group == "tools":
            document = (
                b'{"method":"tools/call","params":{"name":%b,"arguments":' % name,
                document,
                b"}",
            )
        elif self._format.rule_group == "methods":
            document = b'{"method":%b,"params":' % name, document
        else:
            return replace(self._base, body=document)
        return replace(self._base, body=(document, b',"jsonrpc":"2.0","id":1}'))
