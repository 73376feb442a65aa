"""Rules, compiled into the table that the scanners walk.

The table is a deterministic automaton over paths. A scanner is always at one node,
which has the tightest caps of every rule whose path matches there, so a scanner
never compares paths. Each cap has a *slot*: its index in ``Table.maxima``, and in the
tally where a scanner keeps the largest (or, for an aggregate, the running) measure.
"""

from array import array
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property

from limits_middleware.rules.amounts import UNLIMITED
from limits_middleware.rules.errors import PolicyError
from limits_middleware.rules.options import OF_NUMBERS, TOTALS, RouteSettings
from limits_middleware.rules.paths import Wildcard
from limits_middleware.rules.rule import BoundRule
from limits_middleware.rules.trie import Reached, Trie

# The slots of every table. scan/json/c/scanner.h repeats these and the shapes.
NO_CAP, VALUES, DEPTH, NUMBER, KEY, STRINGS, CONTAINERS, MEMBERS, WIDEST = range(9)

STRING = 1
ARRAY = 2
OBJECT = 4
ANYTHING = STRING | ARRAY | OBJECT

FREE = 0
"""The node for values that no path reaches."""

LANE = "lane"
"""In place of a rule's role for tokens: a string there names the request's lane."""

KEY_SHOWN = 72
"""A scanner reports this many bytes of a key: more than a pointer will show."""

_LONGEST_CHARACTER = 4  # in UTF-8
_MAX_NODES = 100_000
_OF_TEXT = {"input", "sent"}  # The other roles for tokens are those of numbers.
_ZERO = array("q", [0])
_MEDIA_OPTIONS = ("max_decoded_bytes", "max_pixels", "max_total_pixels")
STRING_OPTIONS = {"max_bytes", "max_chars", "max_total_bytes", *OF_NUMBERS, *_MEDIA_OPTIONS}


@dataclass(frozen=True, slots=True)
class Cap:
    """A rule's option or a route's setting, with its amount and the path that it is for."""

    rule: str
    amount: int
    where: str = ""


@dataclass(frozen=True, slots=True)
class Media:
    """The slots for a value that is a file, or a file as base64."""

    decoded_cap: int
    pixels_cap: int
    pixel_totals: tuple[int, ...]
    only_images: bool
    any_data_url: bool


@dataclass(frozen=True, slots=True)
class Default:
    """The amount to put in under the first of the keys, if an object has none of them."""

    keys: tuple[bytes, ...]
    amount: int


@dataclass(slots=True)
class Node:
    """What applies to a value at one place. Caps are slots; children are node indexes."""

    shapes: int = ANYTHING
    watched: bool = False  # the scanner stops where such a value opens and closes
    bytes_cap: int = NO_CAP
    chars_cap: int = NO_CAP
    json_cap: int = NO_CAP
    items_cap: int = NO_CAP
    totals: tuple[int, ...] = ()
    counts: tuple[int, ...] = ()
    item: int = FREE
    other_key: int = FREE
    keys: dict[bytes, int] = field(default_factory=dict)
    # The scanners read no further than this.
    clamp_min: int | None = None
    clamp_max: int | None = None
    clamp_negative: bool = False
    max_value: int | None = None
    default: int | None = None  # what a null here becomes
    defaults: tuple[Default, ...] = ()  # for the members of an object here
    defaults_for: str | None = None
    kind_keys: tuple[bytes, ...] = ()  # the members that have a ``defaults_for``
    media: Media | None = None
    token_role: str = ""  # what a number here says about tokens
    described: int = ANYTHING  # ``shapes``, before a string was let in for the JSON inside it
    may_embed_json: bool = False
    names_lane: bool = False


class Table:
    """``roots`` has the first node of each named set of rules: a tool's, or a route's fields.

    ``any_string`` names the setting that caps each string without a cap of its own.
    """

    def __init__(
        self, settings: RouteSettings | None = None, any_string: str = "max_string_bytes"
    ) -> None:
        self.caps = [Cap("", UNLIMITED)] * (WIDEST + 1)
        self.roots: dict[str | None, int] = {}
        self.costs: list[tuple[int, int]] = []
        """For each ``cost`` option, the slot that counts its matches, and the cost of one."""
        self.token_roles: set[str] = set()
        self.text_slots = (NO_CAP, NO_CAP)
        """For the values that are a model's input: the slots of their bytes, and of their count."""
        self._slots: dict[tuple[int | str, str], int] = {}
        self._any_string = self._any_container = self._numeric_string = NO_CAP
        if settings is not None:
            self.caps[VALUES] = Cap("max_values", settings.max_values)
            self.caps[DEPTH] = Cap("max_depth", settings.max_depth)
            self.caps[NUMBER] = Cap("max_number_chars", settings.max_number_chars)
            self.caps[KEY] = Cap("max_key_bytes", settings.max_key_bytes)
            self._any_string = self._add(Cap(any_string, getattr(settings, any_string)))
            self._any_container = self._add(
                Cap("max_container_items", settings.max_container_items)
            )
            self._numeric_string = self._add(self.caps[NUMBER])
        self.nodes = [Node(bytes_cap=self._any_string, items_cap=self._any_container)]

    @cached_property
    def maxima(self) -> list[int]:
        """Ask for it only once all the rules have been added."""
        return [int(cap.amount) for cap in self.caps]

    @cached_property
    def key_room(self) -> int:
        """How much of a key a scanner keeps: enough to tell it from every key in the table.

        Ask for it only once all the rules have been added.
        """
        longest = max((len(key) for node in self.nodes for key in node.keys), default=0)
        return max(longest + 1, KEY_SHOWN) + _LONGEST_CHARACTER  # the last one may be cut

    def new_tally(self) -> "array[int]":
        return _ZERO * len(self.caps)

    def added_cost(self, tally: "array[int]") -> int:
        return sum(tally[slot] * each for slot, each in self.costs)

    def add_rules(
        self, name: str | None, rules: Sequence[BoundRule], *, json_in_strings: bool = False
    ) -> None:
        """With ``json_in_strings``, the root's members may be strings with their JSON inside."""
        self._prefix = f"{name}: " if name else ""
        # The rules of a pool stand in for the one that has a default.
        having = [rule for rule in rules if "default" in rule.options]
        pooled = {rule.given.pool: rule.options["default"] for rule in having if rule.given.pool}
        self._default_of = {
            id(rule): rule.options.get("default", pooled.get(rule.given.pool or ""))
            for rule in rules
        }
        root = self._build(Trie(rules))
        if json_in_strings:
            node = self.nodes[root]
            node.other_key = node.other_key or self._build(Trie([]))
            for index in (*node.keys.values(), node.other_key):
                child = self.nodes[index]
                own_cap = child.bytes_cap != self._any_string or child.chars_cap or child.totals
                if not own_cap and not child.watched:
                    child.may_embed_json = child.watched = True
                    child.shapes |= STRING
        self.roots[name] = root

    def _build(self, trie: Trie) -> int:
        """Add a node for each set of rules that some path reaches. Returns the root's index."""
        indexes: dict[object, int] = {}
        pending: list[tuple[Node, Reached]] = []

        def index_of(reached: Reached) -> int:
            # Meeting a set again is what makes a cycle of a recursive schema.
            if reached.key not in indexes:
                if len(self.nodes) >= _MAX_NODES:
                    raise PolicyError("these paths overlap in too many ways. Use fewer * steps.")
                indexes[reached.key] = len(self.nodes)
                self.nodes.append(self._measure(reached.rules, self._prefix))
                pending.append((self.nodes[-1], reached))
            return indexes[reached.key]

        root = index_of(trie.start())
        for node, reached in pending:  # The list grows as we go.
            node.shapes = node.described = _shapes(reached)
            self._add_defaults(node, reached.rules_of_members())
            for step, below in trie.steps_from(reached).items():
                if step is Wildcard.ITEM:
                    node.item = index_of(below)
                elif step is Wildcard.KEY:
                    node.other_key = index_of(below)
                else:
                    node.keys[_encoded(step)] = index_of(below)
        return root

    def _add_defaults(self, node: Node, members: list[BoundRule]) -> None:
        def keys(rules: Iterable[BoundRule]) -> tuple[bytes, ...]:
            return tuple(dict.fromkeys(_encoded(str(rule.path[-1])) for rule in rules))

        for rule in (rule for rule in members if "default" in rule.options):
            pool = (other for other in members if other.given.pool == (rule.given.pool or ""))
            node.defaults += (Default(keys([rule, *pool]), rule.options["default"]),)
            node.kind_keys = keys(other for other in members if other.given.defaults_for)
            node.watched = True

    def _measure(self, rules: Sequence[BoundRule], prefix: str) -> Node:
        if not rules:
            return Node(bytes_cap=self._any_string, items_cap=self._any_container)

        def slots(option: str) -> list[int]:
            found = (self._slot(rule, option, prefix) for rule in rules if option in rule.options)
            return list(dict.fromkeys(found))  # two rules of a pool count one value once

        def tightest(choices: list[int], default: int = NO_CAP) -> int:
            return min(choices, key=lambda slot: self.caps[slot].amount, default=default)

        def amounts(option: str) -> list[int]:
            return [rule.options[option] for rule in rules if option in rule.options]

        low = max(amounts("clamp_min"), default=None)
        high = min(amounts("clamp_max"), default=None)
        if low is not None and high is not None and low > high:
            raise PolicyError(f"{rules[0].text!r}: clamp_min ({low}) is above clamp_max ({high}).")
        roles = {rule.token_role for rule in rules if rule.token_role}
        names_lane = LANE in roles
        roles.discard(LANE)
        text_slots = self._note_roles(roles)
        most = min(amounts("max_value"), default=None)
        defaults = (self._default_of.get(id(rule)) for rule in rules)
        default = min((amount for amount in defaults if amount is not None), default=None)
        kind = next((rule.given.defaults_for for rule in rules if rule.given.defaults_for), None)
        clamped = (low, high, most, default, kind) != (None,) * 5 or bool(roles - _OF_TEXT)
        chars = slots("max_chars")
        media = None
        if any(slots(option) for option in _MEDIA_OPTIONS):
            if clamped:
                raise PolicyError(f"{rules[0].text!r}: a value can't be both clamped and decoded.")
            of_pixels = [r for r in rules if r.options.keys() & {"max_pixels", "max_total_pixels"}]
            media = Media(
                tightest(slots("max_decoded_bytes")),
                tightest(slots("max_pixels")),
                tuple(slots("max_total_pixels")),
                only_images=any(rule.given.only_images is not False for rule in of_pixels),
                any_data_url=all(
                    r.given.any_data_url or r.given.only_images is False for r in of_pixels
                ),
            )
        has_own_cap = chars or slots("max_decoded_bytes")
        return Node(
            watched=clamped or media is not None or names_lane,
            names_lane=names_lane and not clamped,
            media=media,
            token_role=min(roles - _OF_TEXT, default=""),
            clamp_negative=any(rule.given.clamp_negative for rule in rules),
            bytes_cap=tightest(slots("max_bytes"), NO_CAP if has_own_cap else self._any_string),
            chars_cap=tightest([*chars, self._numeric_string] if clamped else chars),
            json_cap=tightest(slots("max_json_bytes")),
            items_cap=tightest(slots("max_items"), self._any_container),
            totals=(*slots("max_total_bytes"), *text_slots[:1]),
            counts=(*slots("forbid"), *slots("max_count"), *slots("cost"), *text_slots[1:]),
            clamp_min=low,
            clamp_max=high,
            max_value=most,
            default=default,
            defaults_for=kind,
        )

    def _note_roles(self, roles: set[str]) -> tuple[int, ...]:
        if roles and not self.token_roles:
            self.text_slots = (len(self.caps), len(self.caps) + 1)
            self.caps += [Cap("tokens", UNLIMITED)] * 2
        self.token_roles |= roles
        if "input" in roles:
            return self.text_slots
        return self.text_slots[:1] if "sent" in roles else ()

    def _slot(self, rule: BoundRule, option: str, prefix: str) -> int:
        # One slot for each rule, however many nodes it reaches: its totals are shared.
        is_pooled = rule.given.pool is not None and option in TOTALS
        place = f"{prefix}pool {rule.given.pool}" if is_pooled else prefix + rule.text
        key = place if is_pooled else id(rule), option
        if key not in self._slots and option == "cost":
            self._slots[key] = len(self.caps)
            self.costs.append((len(self.caps), int(rule.options[option])))
            self.caps.append(Cap(option, UNLIMITED, prefix + rule.text))
        elif key not in self._slots:
            self._slots[key] = self._add(Cap(option, rule.options[option], place))
        return self._slots[key]

    def _add(self, cap: Cap) -> int:
        if cap.amount == UNLIMITED:
            return NO_CAP
        self.caps.append(cap)
        return len(self.caps) - 1


def _encoded(key: str) -> bytes:
    return key.encode("utf-8", "surrogatepass")


def _shapes(reached: Reached) -> int:
    onward = 0
    for step in reached.described_steps():
        onward |= ARRAY if step is Wildcard.ITEM else OBJECT
    shapes = onward
    for rule in reached.rules:
        if rule.given.any_shape:
            continue
        if not rule.options or "max_json_bytes" in rule.options:
            return ANYTHING
        if STRING_OPTIONS & rule.options.keys() or rule.given.any_string:
            shapes |= STRING
        if "max_items" in rule.options and not onward:
            shapes |= ARRAY | OBJECT
    return shapes or ANYTHING
