"""From recorded sizes to a policy: each cap is a usual size with headroom, rounded up."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from limits_middleware.learn.measure import Measure
from limits_middleware.learn.tree import Field, RouteSizes
from limits_middleware.limits.limit import KIB
from limits_middleware.policy.matching import Match
from limits_middleware.policy.route import RoutePolicy
from limits_middleware.policy.schemas.places import Place
from limits_middleware.policy.schemas.stating import flat_name, rules_for
from limits_middleware.refusal import format_amount
from limits_middleware.rules.amounts import UNLIMITED
from limits_middleware.rules.options import OPTIONS
from limits_middleware.rules.paths import Path, Wildcard, format_path
from limits_middleware.rules.rule import Rule, options_of

ENOUGH = 30  # requests, for a route to get caps of its own
_PLENTY = 200  # with fewer samples, a larger one is likelier still to come
_HEADROOM = 4
_WIDE_HEADROOM = 16
_SMALLEST_CAP = 64
_CLOSE_ENOUGH = 32  # a field needs no rule if the route's own bound is within this many times it
_FORMATS = ("json", "jsonl", "jsonrpc", "form", "raw", "unread")
_OVERALL = {"max_bytes": "string", "max_items": "container"}  # what each option measures
_OF_JSON = {"string": "max_string_bytes", "container": "max_container_items"}
_UNSEEN_IN_A_QUERY = 2 * KIB  # It has room for a cursor or a token.
_OF_THE_POLICY = {  # the measure of each, and its least
    "max_body": ("body", 64 * KIB),
    "max_string_bytes": ("string", 4 * KIB),
    "max_container_items": ("container", 1024),
    "max_depth": ("depth", 32),
    "max_key_bytes": ("key", 256),
    "max_number_chars": ("number", _SMALLEST_CAP),
}


@dataclass
class Learned:
    settings: dict[str, Any] = field(default_factory=dict)
    routes: list[RoutePolicy] = field(default_factory=list)
    comments: dict[tuple[str, str, str], str] = field(default_factory=dict)
    outliers: list[str] = field(default_factory=list)
    too_few: dict[str, int] = field(default_factory=dict)
    """The routes with too little traffic, and their samples."""


class _Seen(NamedTuple):
    """A measure, without its outliers."""

    size: int = 0
    samples: int = 0

    def cap(self, least: int = _SMALLEST_CAP, in_force: int = UNLIMITED) -> int:
        """No more than a cap that is in force already, unless the traffic was larger than that."""
        headroom = _HEADROOM if self.samples >= _PLENTY else _WIDE_HEADROOM
        cap = max(least, 1 << max(self.size * headroom - 1, 0).bit_length())
        return min(cap, in_force) if self.size <= in_force else cap

    def described(self, unit: str) -> str:
        if not self.samples:
            return "never seen"
        return f"largest {format_amount(self.size, unit)}, {format_amount(self.samples, 'samples')}"


def learn(routes: Mapping[str, RouteSizes]) -> Learned:
    learned = Learned()
    busy = {name for name, route in routes.items() if route.whole.samples >= ENOUGH}
    # The first match wins, so a concrete path goes before a template that would take its requests.
    for name in sorted(
        routes, key=lambda name: (":path}" in name, name.partition(" | ")[0].count("{"), name)
    ):
        if name in busy:
            route = _Route(name, routes[name], learned).policy()
        else:
            learned.too_few[name] = routes[name].whole.samples
            route = RoutePolicy(name.split(" | "))
        is_in_the_way = any(
            Match.parse(wide).covers(Match.parse(own))
            for other in busy - {name}
            for wide in other.split(" | ")
            if "{" in wide
            for own in name.split(" | ")
        )
        if route.settings or route.query or is_in_the_way:
            learned.routes.append(route)
    if busy:
        _bound_the_other_routes(
            [route for route in routes.values() if route.whole.samples], learned
        )
    return learned


def _bound_the_other_routes(routes: list[RouteSizes], learned: Learned) -> None:
    caps: dict[str, int] = {}
    for setting, (kind, least) in _OF_THE_POLICY.items():
        seen = _of_all_routes([r.whole.sizes[kind] for r in routes if kind in r.whole.sizes])
        in_force = max(route.caps.get(setting, UNLIMITED) for route in routes)
        # These are for routes of which we know little, so they have the wide headroom.
        caps[setting] = min(_Seen(seen.size).cap(least, in_force), caps.get("max_body", UNLIMITED))
        learned.settings[setting] = _written(setting, caps[setting])
        learned.comments["", "", setting] = seen.described(OPTIONS[setting].unit)


def _of_all_routes(measures: list[Measure]) -> _Seen:
    """A route with few samples can't show its own outliers, but all the routes together can."""
    together = _joined(measures)
    sizes = (
        m.usual() if m.samples >= ENOUGH else min(m.largest, together.usual()) for m in measures
    )
    return _Seen(max(sizes, default=0), together.samples)


def _joined(measures: Iterable[Measure | None]) -> Measure:
    joined = Measure()
    for measure in filter(None, measures):
        joined.absorb(measure)
    return joined


def _written(option: str, amount: int) -> int | str:
    is_a_size = OPTIONS[option].unit == "bytes" and amount % KIB == 0
    return format_amount(amount, "bytes") if is_a_size else amount


class _Route:
    def __init__(self, name: str, sizes: RouteSizes, learned: Learned) -> None:
        self._name = name
        self._whole = sizes.whole
        self._learned = learned
        self._groups = {group: tree.settle() for group, tree in sizes.groups.items()}
        self._in_force = sizes.caps
        self._arguments: dict[str, Any] = {}
        self._max_body = UNLIMITED  # no cap inside the body is larger
        self._bound = {"string": UNLIMITED, "container": UNLIMITED}  # for what has no rule
        self._for_the_rest = dict(self._bound)  # the same, as it was in force

    def policy(self) -> RoutePolicy:
        self._comment("", "match", format_amount(self._whole.samples, "samples"))
        if "body" in self._whole.sizes:
            self._max_body = self._set("max_body", "body", 4 * KIB)
            self._learn_body()
        if "query" in self._groups:
            self._arguments["query"] = self._query(self._groups["query"])
        return RoutePolicy(self._name.split(" | "), **self._arguments)

    def _learn_body(self) -> None:
        formats = self._formats()
        groups = self._groups
        if formats and formats <= {"json", "form"}:
            return self._learn_fields(formats)
        if not formats <= {"jsonl", "jsonrpc"} or len(formats) > 1:
            said = {"raw": "neither JSON nor a form", "unread": "not read, or too large to read"}
            kinds = "; ".join(said.get(format, format) for format in sorted(formats))
            self._arguments.update(max_string_bytes=None, max_container_items=None)
            return self._comment("", "match", f"no caps for fields, as its bodies were: {kinds}")
        [format] = formats
        group = "fields" if format != "jsonrpc" else "tools" if "tools" in groups else "methods"
        self._arguments["format"] = "mcp" if group == "tools" else format
        if format == "jsonl":
            self._set("max_line", "line", 4 * KIB)
        self._set("max_values", "values", 1024)
        tree = groups.get(group, Field())  # There is none if no call had arguments.
        if group == "fields":
            self._bound_the_rest([tree])
            self._arguments[group] = self._rules(group, tree)
        else:
            # An MCP route has no rules for other methods, and no route has one for any name.
            rest = [tree.other, groups.get("methods") if group == "tools" else None]
            by_name = tree.keys
            self._bound_the_rest([*by_name.values()], filter(None, rest))
            rules = {name: self._rules(f"{group}.{name}", one) for name, one in by_name.items()}
            self._arguments[group] = {name: found for name, found in rules.items() if found}

    def _learn_fields(self, formats: set[str]) -> None:
        """The app may take a format that nobody has used yet. It gets the same caps, or "auto"."""
        self._arguments["format"] = (
            ("json", "form") if len(formats) > 1 else ("json", "form", "auto")
        )
        tree = Field()
        if "json" in formats:
            tree.absorb(self._groups["fields"])
            self._set("max_values", "values", 1024)
        form = self._groups.get("form", Field()) if "form" in formats else Field()
        for name, inner in form.keys.items():  # Each was noted as an array of strings.
            tree.keys.setdefault(name, Field()).absorb(inner.item or Field())
        if form.other is not None:
            tree.other = (tree.other or Field()).absorb(form.other.item or Field())
        if "form" in formats:  # One bound stands for both settings, so it may loosen neither.
            both = ("max_string_bytes", "max_part_bytes")
            tighter = min(self._in_force.get(setting, UNLIMITED) for setting in both)
            self._in_force = self._in_force | {"max_string_bytes": tighter}
        self._bound_the_rest([tree])
        if "form" in formats:  # Otherwise we know nothing of the files that a form may bring.
            self._arguments["max_part_bytes"] = self._arguments["max_string_bytes"]
        rules = self._rules("fields", tree)
        for name, inner in form.keys.items():
            repeats = self._seen(inner.measure("array"), "container", name)
            if repeats.size > 1:
                given = options_of(rules.get(format_path((name,)), Rule()))
                most = self._cap("fields", "max_count", (name,), repeats)
                rules[format_path((name,))] = Rule(**given, max_count=most)
        self._arguments["fields"] = rules

    def _formats(self) -> set[str]:
        """Leaving out one that a single client has used, seldom."""
        seen = {kind: measure for kind, measure in self._whole.sizes.items() if kind in _FORMATS}
        bodies = self._whole.sizes["body"]
        formats = set()
        for format, measure in seen.items():
            # With few clients, nothing tells a mistake from a rare need unless it is very rare.
            seldom = bodies.samples // (20 if len(bodies.clients) > 2 else 1000)
            if len(measure.clients) > 1 or measure.samples > seldom:
                formats.add(format)
            else:
                count = format_amount(measure.samples, "samples")
                self._learned.outliers.append(f"{self._name}: {count} of another format ({format})")
        return formats

    def _bound_the_rest(self, trees: list[Field], rest: Iterable[Field] = ()) -> None:
        """These settings are for fields that were never seen, or too seldom to be named."""
        unnamed = [f.other for tree in trees for f in tree.walk() if f.other and f.keys]
        fields = [inner for tree in (*unnamed, *rest) for inner in tree.walk()]
        for overall, setting in _OF_JSON.items():
            kinds = ("string",) if overall == "string" else ("array", "object")
            measures = [inner.sizes.get(kind) for inner in fields for kind in kinds]
            unplaced = self._whole.sizes.get(f"unplaced {overall}")
            seen = self._seen(_joined([*measures, unplaced]), overall, "any other field")
            least = KIB if overall == "string" else _SMALLEST_CAP
            self._for_the_rest[overall] = in_force = self._in_force.get(setting, UNLIMITED)
            self._bound[overall] = min(seen.cap(least, in_force), self._max_body)
            self._arguments[setting] = _written(setting, self._bound[overall])
            self._comment("", setting, f"any other field: {seen.described(OPTIONS[setting].unit)}")

    def _rules(self, group: str, tree: Field) -> dict[str, Rule]:
        return rules_for(self._as_place(group, tree, ()))

    def _as_place(self, group: str, tree: Field, path: Path) -> Place:
        """The shapes that were seen, which the rules must let through, and the caps."""
        inner: dict[str | Wildcard, Field | None] = {Wildcard.ITEM: tree.item}
        # `*` would also match the named keys, so it is only for an object that has none.
        inner.update(tree.keys.items() or [(Wildcard.KEY, tree.other)])
        below = {s: self._as_place(group, f, (*path, s)) for s, f in inner.items() if f is not None}
        found = Place(path, dict.fromkeys(tree.sizes, UNLIMITED), below=below)
        place = format_path(path)
        containers = map(tree.sizes.get, ("array", "object"))
        measures = {"string": tree.sizes.get("string"), "container": _joined(containers)}
        for option, overall in _OVERALL.items():
            measure = measures[overall]
            if measure is not None and measure.bins:
                seen = self._seen(measure, overall, place)
                # An object with a fixed set of keys doesn't grow as a list does.
                is_fixed = overall == "container" and tree.keys and not (tree.other or tree.item)
                if is_fixed and 2 * seen.size <= self._bound[overall] <= _SMALLEST_CAP:
                    continue
                if _needs_a_rule(seen, self._bound[overall]):
                    found.options[option] = self._cap(group, option, path, seen)
                    self._comment(group, place, seen.described(OPTIONS[option].unit))
        return found

    def _query(self, tree: Field) -> dict[str, Rule]:
        """``*`` also matches the named parameters, so it is as large as the largest of them."""
        strings = _joined(inner.sizes.get("string") for inner in tree.walk())
        seen = self._seen(strings, place="the query")
        self._comment("query", "*", seen.described("bytes"))
        bound = seen.cap(_UNSEEN_IN_A_QUERY, self._in_force.get("query max_bytes *", UNLIMITED))
        rules = {"*": Rule(max_bytes=_written("max_bytes", bound))}
        for name, inner in tree.keys.items():
            options: dict[str, Any] = {}
            text = self._seen((inner.item or Field()).measure("string"), "string", name)
            if _needs_a_rule(text, bound):
                options["max_bytes"] = self._cap("query", "max_bytes", (name,), text)
                self._comment("query", flat_name(name), text.described("bytes"))
            repeats = self._seen(inner.measure("array"), "container", name)
            if repeats.size > 1:
                options["max_count"] = self._cap("query", "max_count", (name,), repeats)
                self._comment("query", flat_name(name), repeats.described("items"))
            if options:
                rules[flat_name(name)] = Rule(**options)
        return rules

    def _cap(self, group: str, option: str, path: Path, seen: _Seen) -> int | str:
        in_body = group != "query"
        overall = _OVERALL.get(option, "")
        without_a_rule = self._for_the_rest.get(overall, UNLIMITED) if in_body else UNLIMITED
        in_force = self._in_force.get(f"{group} {option} {format_path(path)}", without_a_rule)
        most = self._max_body if in_body else UNLIMITED
        return _written(option, min(seen.cap(in_force=in_force), most))

    def _set(self, setting: str, kind: str, least: int) -> int:
        seen = self._seen(self._whole.sizes.get(kind, Measure()), place=f"the {kind}")
        cap = min(seen.cap(least, self._in_force.get(setting, UNLIMITED)), self._max_body)
        self._arguments[setting] = _written(setting, cap)
        self._comment("", setting, seen.described(OPTIONS[setting].unit))
        return cap

    def _seen(self, measure: Measure, overall: str = "", place: str = "") -> _Seen:
        """With a ``place``, its outliers are listed."""
        size = measure.usual()
        if overall in self._whole.sizes:  # a field that one client alone sends has no others
            size = min(size, self._whole.sizes[overall].usual())
        if place and size < measure.largest:
            count = format_amount(measure.samples_above(size), "samples")
            self._learned.outliers.append(
                f"{self._name}: {place} reached {measure.largest:,} ({count}); the rest {size:,}"
            )
        return _Seen(size, measure.samples)

    def _comment(self, group: str, key: str, text: str) -> None:
        comments = self._learned.comments
        place = (self._name, group, key)
        comments[place] = f"{comments[place]}; {text}" if place in comments else text


def _needs_a_rule(seen: _Seen, bound: int) -> bool:
    return bound != seen.cap() and not seen.cap() < bound <= _CLOSE_ENOUGH * seen.size
