"""What an inspection works from: a Format, its Reader, and a route's Plan."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

from limits_middleware.rules.options import RouteSettings
from limits_middleware.rules.table import FREE, Table
from limits_middleware.scan.cost import raw_cost
from limits_middleware.scan.headers import BodyHeaders
from limits_middleware.scan.json.engine import prepare
from limits_middleware.scan.steps import STEP_BYTES, Step
from limits_middleware.scan.verdict import Caller, Findings, Verdict


class Reader:
    """Measures one body in one format. This base class reads nothing; a format overrides it.

    A reader raises LimitExceeded while its steps are taken, and never from its constructor.
    """

    @property
    def caller(self) -> Caller | None:
        return None

    @property
    def seeks_caller(self) -> bool:
        """Whether more input, passed to ``seek_caller``, could still change ``caller``."""
        return False

    def feed(self, data: bytes) -> Iterable[Step]:
        """Check the next bytes."""
        return ()

    def replay(self, data: bytes) -> Iterable[Step]:
        """Check bytes that were parked, after this reader has asked for them with REPLAY."""
        return ()

    def cut_off(self) -> Iterable[Step]:
        """The body crosses max_body here. Judge what is parked, since that came first."""
        return ()

    def seek_caller(self, data: bytes) -> Iterable[Step]:
        """Read on after a refusal, only to learn whom to reply to."""
        return ()

    def finish(self) -> Iterable[Step]:
        """The body ends here. This is not called for an empty one, which always passes."""
        return ()

    def cost(self, size: int) -> int:
        """The memory that an app should need to read and parse these ``size`` bytes."""
        return raw_cost(size)

    def cost_of_values(self) -> int:
        """The part of that cost which is for the values of one JSON document, and not its text."""
        return 0


@dataclass(frozen=True)
class Format:
    """One row of the table in scan/formats."""

    reader: Callable[["Plan", Findings, BodyHeaders], Reader]
    families: frozenset[str] = frozenset()
    """The families of options that apply under it; see rules/options.py."""
    rule_group: str | None = None
    """The rules that it applies: "fields", "tools" or "methods"."""
    dialect: str = "problem"
    media_type: bytes = b"application/json"
    strict: bool = True
    """It refuses what it can't read, and the app gets the decoded body, not the one sent."""
    inflates: bool = True
    transcodes: bool = True
    flat: bool = False
    """Its fields are plain names, not paths."""
    is_one_file: bool = False
    """It applies no fields, except the caps for a file on ``$``."""
    as_form: "Format | None" = None
    """For a list of formats: the one for a body that is labelled a form."""
    by_label: Callable[["Plan", BodyHeaders], "Format"] | None = None
    """For a list that ends in "auto": the format for a request with these headers."""
    json_in_strings: bool = False
    plain_json: bool = False
    """One UTF-8 JSON document needs nothing but the scanner."""
    glance: Callable[["Plan", bytes], Verdict | None] | None = None
    """How it admits a small body that came whole; see glance.py."""

    @property
    def is_rpc(self) -> bool:
        """Whether the body names the call whose rules apply."""
        return self.rule_group not in (None, "fields")


class Plan:
    """A route's settings and rules, ready to inspect with.

    There is a table for JSON, one for forms and, if it has rules, one for the query.
    ``max_drain`` bounds how far a refused body is read for its caller.
    """

    def __init__(
        self,
        settings: RouteSettings,
        format: Format,
        json: Table,
        form: Table,
        query: Table | None,
        max_drain: int,
    ) -> None:
        self.settings = settings
        self.format = format
        self.max_drain = max_drain
        self.json = json
        self.form = form
        self.query = query
        self.root = json.roots.get(None, FREE)
        self.new_scanner, self.spans, cost, self.lines = prepare(json)
        # The scanner's own cost knows nothing of what is added afterwards, in Python.
        is_all = format.plain_json and settings.cost_factor == 1 and not json.costs
        self.whole_cost = cost if is_all and not any(node.watched for node in json.nodes) else None
        self.clamps = any(n.clamp_min is not None or n.clamp_max is not None for n in json.nodes)
        self.fills_query = bool(query and query.nodes[query.roots[None]].defaults)
        self.fills_body = any(node.defaults for node in json.nodes)
        self.blank_tally = json.new_tally()
        may_glance = format.glance and not json.token_roles
        self.glance_size = min(int(settings.max_body), STEP_BYTES) if may_glance else 0
