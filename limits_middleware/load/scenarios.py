"""From a policy to scenarios.

Caps overlap, so a payload that is meant for one may cross another first. Each cap
offers a few candidates, and the policy's own inspection picks one that does cross it.
"""

from collections import deque
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import partial
from time import perf_counter
from typing import Any

from starlette.routing import PARAM_REGEX

from limits_middleware.load import payloads as make
from limits_middleware.load.building import LONGEST_QUERY, Builder
from limits_middleware.load.payloads import Repeat, size_of, string
from limits_middleware.load.samples import Sample
from limits_middleware.load.scenario import Ordinary, Scenario
from limits_middleware.policy.compiled import Route, for_a_form
from limits_middleware.policy.matching import Match
from limits_middleware.policy.policy import Policy
from limits_middleware.refusal import Refusal, name_of
from limits_middleware.rules.amounts import UNLIMITED
from limits_middleware.rules.options import OPTIONS
from limits_middleware.rules.rule import BoundRule
from limits_middleware.scan.headers import URLENCODED, BodyHeaders
from limits_middleware.scan.inspection import Inspection, inspect_whole
from limits_middleware.scan.plan import Format

_LARGEST_PAYLOAD = 2**31
_LARGEST_BOMB = 2**30
_BOMB_PIXELS = 12_000 * 9_000
# The next two estimate a scenario's time on loopback.
_PER_REQUEST = 0.004  # seconds
_BYTES_A_SECOND = 400e6
_SAMPLE_UUID = "00000000-0000-0000-0000-000000000001"
_NICKNAMES = {"max_depth": "deep nesting", "max_values": "a flood of tiny values"}


class Planner:
    def __init__(
        self, policy: Policy, *, at_cap: bool = False, samples: Sequence[Sample] = ()
    ) -> None:
        self.scenarios: list[Scenario] = []
        self.left_out: list[str] = []
        self.ordinary: list[Ordinary] = []
        self._at_cap = at_cap
        self._tried: set[object] = set()
        # The next two are of the latest inspection.
        self._read = 0
        self._seconds = 0.0
        compiled = policy.compiled
        # Of the many spellings of a preset's route, the first will do.
        routes = [
            (route, match)
            for route in compiled.routes
            for match in route.matches[: 1 if route.settings.optional else None]
        ]
        if not routes and not samples:
            routes = [(compiled.default, Match.parse("POST /"))]
        for sample in samples:
            self._add_sample(sample, f"{sample.method} {sample.path}", is_given=True)
        for route, match in routes:
            # Never DELETE: an unguarded app would carry it out.
            methods = ("POST", "PUT", "PATCH", "GET", "WS")
            method = next((method for method in methods if match.takes(method)), None)
            path = PARAM_REGEX.sub(lambda m: _SAMPLE_UUID if m[2] == ":uuid" else "1", match.path)
            if any(s.route is route and match.fits(s.path) for s in samples):
                continue
            if method is None:
                self.left_out.append(f"{route.name}: its method is not tried")
            elif method == "WS" and route.settings.optional:
                self.left_out.append(f"{route.brief}: the app may not have it")
            elif compiled.router.find(method, path) is not route:
                self.left_out.append(f"{route.name}: an earlier route hides it")
            else:
                name = route.name if len(route.matches) == 1 else f"{method} {match.path}"
                path += "/" if route.name.endswith("/") and path != "/" else ""
                self._add_sample(Sample(route, method, path), name, is_given=False)

    def _add_sample(self, sample: Sample, name: str, *, is_given: bool) -> None:
        route = sample.route
        if not route.enforced:
            self.left_out.append(f"{route.name}: it is a dry run, and refuses nothing")
            return
        self._route = route
        self._settings = route.settings
        self._sample = sample
        self._build = Builder(sample, name, route.plan.format)
        if is_given:  # A valid request says more than a made-up one.
            self._tried -= {route, (route.settings, sample.method != "WS")}
        if sample.method != "WS":
            self.ordinary.append(Ordinary(route, self._build.ordinary(), is_given))
        if is_given and sample.method != "WS":
            itself = replace(
                self._build.ordinary(), name=f"{name}: the sample itself", kind="sample"
            )
            self.scenarios.append(itself)
        self._add_route(route)

    def _add_route(self, route: Route) -> None:
        base = self._build.base
        if route in self._tried:  # one payload shows that a further match leads to the same route
            if base.method != "GET":
                self._add_max_body()
            return
        self._tried.add(route)
        for group, rules in route.rules.items():
            for rule in rules:
                self._add_rule(group, rule)
                if self._build.format.as_form is not None and group == "fields":
                    self._add_as_form(self._build.format.as_form, rule)
        if base.method != "GET":
            self._add_once()

    def _add_rule(self, group: str, rule: BoundRule) -> None:
        place = f"{group.partition('.')[2]} {'?' if group == 'query' else ''}{rule.text}".strip()
        for option, amount in rule.options.items():
            # A preset has each limit in many places. A route's first rule shows that it has them.
            if self._settings.optional and name_of(amount):
                key = name_of(amount), self._build.format.flat
                if key in self._tried and rule is not self._route.rules[group][0]:
                    continue
                self._tried.add(key)
            if OPTIONS[option].status is not None:
                self._add_cap(
                    f"{place} {option}",
                    option,
                    amount,
                    partial(self._build.for_rule, group, rule, option),
                )
            if option == "max_pixels":
                bombs = self._build.for_rule(group, rule, option, max(10 * amount, _BOMB_PIXELS))
                self._add(f"a pixel bomb in {place}", option, bombs)

    def _add_as_form(self, format: Format, rule: BoundRule) -> None:
        """The same caps again, for a route that takes forms as well as JSON."""
        flat = for_a_form(rule)
        if flat is not None:
            as_json = self._build
            self._build = Builder(self._sample, self._build.base.name, format)
            self._add_rule("fields", replace(flat, text=f"{rule.text} in a form"))
            self._build = as_json

    def _add_once(self) -> None:
        """What routes with the same settings have in common is tried on the first of them."""
        settings = self._settings
        route = self._route
        tried = self._tried
        is_http = self._build.base.method != "WS"
        if (settings, is_http) not in tried:
            tried.add((settings, is_http))
            for setting, build in self._build.for_settings().items():
                self._add_cap(
                    _NICKNAMES.get(setting, setting), setting, getattr(settings, setting), build
                )
            if is_http and self._build.format.inflates and settings.max_body < _LARGEST_BOMB:
                bombs = self._build.for_settings()["max_body"](
                    min(10 * settings.max_body, _LARGEST_BOMB)
                )
                zipped = (replace(s, body=make.gzipped(s.body), encoding=b"gzip") for s in bombs)
                self._add("gzip bomb", "max_body", zipped)
            if is_http:
                self._add_unfinished()
        else:  # one payload shows that this route has those settings too
            self._add_max_body()
        room = min(settings.max_body, _LARGEST_BOMB // 8) * 7 // 8  # what a whole-body cap lets in
        for option, value, name in (
            ("max_bytes", string(room), "a huge string"),
            ("max_json_bytes", make.array(b"[]", room // 3), "a huge flood"),
        ):
            found = [
                (g, r) for g, rules in route.rules.items() for r in rules if option in r.options
            ]
            if found and (settings, option) not in tried and not self._build.format.flat:
                group, rule = max(found, key=lambda pair: pair[1].options[option])
                is_line = "lines" in self._build.format.families  # then max_line has the say
                if group != "query" and not is_line and room > 2 * rule.options[option]:
                    tried.add((settings, option))
                    self._add(
                        f"{name} in {rule.text}",
                        option,
                        [self._build.grown(group, rule.path, value)],
                    )

    def _add_max_body(self) -> None:
        build = self._build.for_settings()["max_body"]
        self._add_cap("max_body", "max_body", self._settings.max_body, build)

    def _add_unfinished(self) -> None:
        base = replace(
            self._build.base, body=make.Repeat(b" ", min(self._settings.max_body, 2**20))
        )
        if self._build.format.flat:  # spaces would be a field, or no multipart at all
            filler = b"&" if self._build.format.media_type == URLENCODED else b"\n"
            base = replace(base, body=Repeat(filler, size_of(base.body)))
        self.scenarios.append(
            replace(base, name=f"{base.name}: an abandoned body", kind="abandoned")
        )
        patience = self._route.first_wait
        if patience < UNLIMITED:
            self.scenarios.append(
                replace(base, name=f"{base.name}: a slow body", kind="slow", patience=patience)
            )

    def _add_cap(
        self, name: str, rule: str, cap: int, build: Callable[[int], Iterable[Scenario]]
    ) -> None:
        if cap < UNLIMITED and self._add(name, rule, build(cap + 1), cap) and self._at_cap:
            past = self.scenarios[-1].expected
            for candidate in build(cap):
                if self._verdict(candidate) is None:
                    at_cap = f"{self._build.base.name}: {name}, at the cap"
                    return self._keep(candidate, name=at_cap, kind="at cap", expected=past)
        return None

    def _add(
        self, name: str, rule: str, candidates: Iterable[Scenario], cap: int | None = None
    ) -> bool:
        name = f"{self._build.base.name}: {name}"
        for candidate in candidates:
            if (
                size_of(candidate.body) <= _LARGEST_PAYLOAD
                and len(candidate.query) <= LONGEST_QUERY
            ):
                refusal = self._verdict(candidate)
                if refusal is not None and refusal.rule == rule and cap in (None, refusal.max):
                    self._keep(candidate, name=name, expected=refusal)
                    return True
        self.left_out.append(f"{name}: no payload was found that is refused for just this")
        return False

    def _verdict(self, scenario: Scenario) -> Refusal | None:
        headers = BodyHeaders(0, (scenario.content_type,), scenario.encoding)
        inspection = Inspection(self._route.plan, headers, scenario.query.encode())
        started = perf_counter()
        deque(inspect_whole(inspection, make.stream(scenario.body)), maxlen=0)
        self._read = inspection.verdict().size
        self._seconds = perf_counter() - started
        return inspection.refusal

    def _keep(self, scenario: Scenario, **changes: Any) -> None:
        """The one that was inspected last. A server must inspect it too, and it must be sent."""
        sent = size_of(scenario.body) if self._build.format.is_rpc else self._read
        seconds = _PER_REQUEST + self._seconds + sent / _BYTES_A_SECOND
        kept = replace(scenario, seconds=seconds, **changes)
        is_unanswered = (
            kept.method == "WS" and kept.kind == "at cap" and not self._build.format.is_rpc
        )
        self.scenarios.append(replace(kept, seconds=seconds + is_unanswered / 2))
