"""The constant table: the only place where a cap's number is written.

These are the defaults. A policy may give any of them another value, so a service
reads ``policy.limits``. Bytes are UTF-8 bytes; chars are Unicode code points.
"""

import json
import re
import sys
from collections.abc import Callable, Mapping
from typing import Any, Self

_KIB = 1024
_MIB = 1024 * _KIB
_GIB = 1024 * _MIB


class Limit(int):
    """An ``int`` that knows its name, so that a refusal can say which limit was met.

    ``overflow`` is what happens past it, ``reason`` is why it exists (for operators),
    and ``hint`` is what a refused client can do about it.
    """

    name: str
    unit: str
    overflow: str
    reason: str
    hint: str

    def __new__(
        cls,
        name: str,
        value: int,
        unit: str = "bytes",
        hint: str = "",
        *,
        overflow: str = "refuse",
        reason: str = "",
    ) -> Self:
        # A name travels in environment variables, metric labels and close frames.
        if not isinstance(name, str) or not re.fullmatch(r"[A-Za-z_]\w{0,63}", name, re.ASCII):
            raise ValueError(f"{name!r} can't name a limit: use up to 64 letters, digits and _")
        if isinstance(value, bool) or not isinstance(value, int) or value < 0:
            raise ValueError(f"{name} must be a whole number of 0 or more, not {value!r}")
        self = super().__new__(cls, value)
        vars(self).update(name=name, unit=unit, hint=hint, overflow=overflow, reason=reason)
        return self

    def __getnewargs__(self) -> tuple[Any, ...]:
        return self.name, int(self)

    def __setattr__(self, name: str, value: object) -> None:
        raise AttributeError("a Limit is immutable")

    def __repr__(self) -> str:
        return f"Limit({self.name!r}, {int(self)}, unit={self.unit!r})"

    def __str__(self) -> str:
        return str(int(self))


def _entry(overflow: str) -> Callable[..., Limit]:
    def make(name: str, value: int, unit: str, reason: str, hint: str = "") -> Limit:
        return Limit(name, value, unit, hint, overflow=overflow, reason=reason)

    return make


_refused, _clamped, _cut = _entry("refuse"), _entry("clamp"), _entry("cut short")
_split, _dropped, _setting = _entry("split"), _entry("drop"), _entry("setting")

# fmt: off

# The middleware's defaults.
DEFAULT_MAX_BODY = _refused("DEFAULT_MAX_BODY", 10 * _MIB, "bytes",
    "A body, on the wire and inflated; one WebSocket message.", "Send less in one request.")
DEFAULT_MAX_DEPTH = _refused("DEFAULT_MAX_DEPTH", 128, "levels",
    "JSON nesting; parsers recurse on it.", "Flatten it.")
DEFAULT_MAX_VALUES = _refused("DEFAULT_MAX_VALUES", 1_000_000, "items",
    "Scalars and containers in a document; tiny ones cost most to parse.",
    "Send less in one request.")
DEFAULT_MAX_NUMBER_CHARS = _refused("DEFAULT_MAX_NUMBER_CHARS", 1_000, "chars",
    "One number as written; converting it takes quadratic time.", "Use fewer digits.")
DEFAULT_MAX_KEY_BYTES = _refused("DEFAULT_MAX_KEY_BYTES", 64 * _KIB, "bytes",
    "An object's key or a form field's name.", "Use a shorter key.")
DEFAULT_MAX_LINE = _refused("DEFAULT_MAX_LINE", 8 * _MIB, "bytes",
    "One line of JSON Lines, without its line end.", "Split the record.")
DEFAULT_MAX_PARTS = _refused("DEFAULT_MAX_PARTS", 1_000, "items",
    "Fields and files in a form.", "Send fewer in one request.")
MAX_PART_HEADER_BYTES = _refused("MAX_PART_HEADER_BYTES", 8 * _KIB, "bytes",
    "The headers of one multipart part.", "Use a shorter field or file name.")
DEFAULT_IDLE_TIMEOUT = _refused("DEFAULT_IDLE_TIMEOUT", 30, "seconds",
    "Silence while a body arrives.", "Send it again without pausing.")
DEFAULT_MIN_RATE = _refused("DEFAULT_MIN_RATE", 240, "bytes/s",
    "The slowest that a body may arrive, on average.", "Send it again, faster.")
MIN_RATE_GRACE = _setting("MIN_RATE_GRACE", 10, "seconds",
    "How long a body may take before its rate is judged.")
DEFAULT_MAX_WAIT = _refused("DEFAULT_MAX_WAIT", 10, "seconds",
    "How long a request waits for room in the budget.")
SMALL_REQUEST_COST = _setting("SMALL_REQUEST_COST", _MIB, "bytes",
    "Up to this cost, a request doesn't queue behind large ones.")
DEFAULT_SPOOL_AFTER = _setting("DEFAULT_SPOOL_AFTER", _MIB, "bytes",
    "A held body larger than this goes to a temporary file.")
DEFAULT_MAX_SPOOL = _refused("DEFAULT_MAX_SPOOL", 4 * _GIB, "bytes",
    "All the temporary files of one process.")
DEFAULT_MAX_DRAIN = _cut("DEFAULT_MAX_DRAIN", 256 * _MIB, "bytes",
    "What is discarded after a refusal, so that the client can read it.")
MAX_DRAIN_SECONDS = _cut("MAX_DRAIN_SECONDS", 10, "seconds", "How long that may take.")
MAX_DRAIN_IDLE_SECONDS = _cut("MAX_DRAIN_IDLE_SECONDS", 1, "seconds", "The silence that ends it.")

# JSON Lines batches.
MAX_JSONL_LINE_BYTES = _refused("MAX_JSONL_LINE_BYTES", 8 * _MIB, "bytes",
    "One JSON Lines record; refused, or skipped and reported.", "Split the record.")
MAX_BATCH_BYTES = _split("MAX_BATCH_BYTES", 8 * _MIB, "bytes",
    "One batch of records; the rest comes in later batches.")
MAX_BATCH_EVENTS = _split("MAX_BATCH_EVENTS", 1_000, "items", "Records in one batch.")

# The memory service: refused.
MAX_FACT_BYTES = _refused("MAX_FACT_BYTES", _MIB, "bytes",
    "A fact, or a passage to extract from; bounds allocation per write.",
    "Split it into smaller facts.")
MAX_EMBEDDABLE_TEXT_BYTES = _refused("MAX_EMBEDDABLE_TEXT_BYTES", 2 * _KIB, "bytes",
    "A fact that is to be embedded; about a 512-token model window.",
    'Shorten it, or store it with "embed": false.')
MAX_METADATA_BYTES = _refused("MAX_METADATA_BYTES", 64 * _KIB, "bytes",
    "Metadata as compact JSON; it would otherwise carry what the fact cap keeps out.",
    "Keep metadata to lookup keys.")
MAX_RELATION_BYTES = _refused("MAX_RELATION_BYTES", 512, "bytes",
    "A relation's label.", "Use a shorter label.")
MAX_LINKS = _refused("MAX_LINKS", 256, "items",
    "Links given with one fact.", "Add the rest with relate.")
MAX_NAME_BYTES = _refused("MAX_NAME_BYTES", 4 * _KIB, "bytes",
    "An id, handle, path, media type or entity name.", "Use a shorter one.")
MAX_TTL_SECONDS = _refused("MAX_TTL_SECONDS", 100 * 365 * 86_400, "seconds",
    "A fact's time to live.", "Leave it out to keep the fact for good.")
MAX_FRAGMENTS = _refused("MAX_FRAGMENTS", 1_024, "items",
    "Fragments in one compile; bounds work per call.", "Compile them in several calls.")
MAX_FRAGMENT_BYTES = _refused("MAX_FRAGMENT_BYTES", _MIB, "bytes",
    "A fragment's content, without its media.", "Split it into smaller fragments.")
MAX_MEDIA_BYTES = _refused("MAX_MEDIA_BYTES", 4 * _MIB, "bytes",
    "A fragment's base64 text; ordinary screenshots exceed the text cap.",
    "Downscale or compress the image.")
MAX_TOTAL_MEDIA_BYTES = _refused("MAX_TOTAL_MEDIA_BYTES", 64 * _MIB, "bytes",
    "All base64 text of a request; the caps per item alone allow far more.",
    "Send fewer images in one call.")
MAX_INGEST_FILES = _refused("MAX_INGEST_FILES", 64, "items",
    "Fragments that name a path; bounds file work per call.", "Name fewer files in one call.")
MAX_INGEST_FILE_BYTES = _refused("MAX_INGEST_FILE_BYTES", _MIB, "bytes",
    "One such file; never cut, since a prefix must not pass for the file.", "Split the file.")
MAX_TOTAL_INGEST_BYTES = _refused("MAX_TOTAL_INGEST_BYTES", 64 * _MIB, "bytes",
    "All such files; raising the cap per file must not loosen it.",
    "Name fewer files in one call.")
MAX_TRANSCRIPT_BYTES = _refused("MAX_TRANSCRIPT_BYTES", 8 * _MIB, "bytes",
    "A transcript, inline or by path.", "Compile it in parts.")
MAX_IMPORT_BODY_BYTES = _refused("MAX_IMPORT_BODY_BYTES", _GIB, "bytes",
    "The body of one import.", "Import it in parts.")
MAX_QUERY_CHARS = _refused("MAX_QUERY_CHARS", 4_096, "chars", "A query.", "Use a shorter query.")
MAX_CURSOR_BYTES = _refused("MAX_CURSOR_BYTES", 65_536, "bytes",
    "A continuation cursor, before decoding.", "Pass next_cursor as it was given.")
MAX_STORE_FACTS = _refused("MAX_STORE_FACTS", 100_000, "items",
    "Facts in the store; a full store evicts nothing.", "Forget some facts first.")
MAX_STORE_BYTES = _refused("MAX_STORE_BYTES", _GIB, "bytes",
    "What callers have put in the store.", "Forget some facts or sources first.")
MAX_PENDING_WRITES = _refused("MAX_PENDING_WRITES", 32, "items",
    "Writes waiting for the store.", "Try again shortly.")
MAX_BODY_BUDGET_CHARS = _refused("MAX_BODY_BUDGET_CHARS", 100_000, "chars",
    "The largest body_budget.", "Read long texts with retrieve_source.")
MAX_RELATION_BUDGET_CHARS = _refused("MAX_RELATION_BUDGET_CHARS", 100_000, "chars",
    "The largest relation_budget.", "Recall fewer memories.")
MAX_RELATION_EDGE_CAP = _refused("MAX_RELATION_EDGE_CAP", 1_024, "items",
    "The largest relation_edge_cap.", "Recall fewer memories.")

# The memory service: clamped, and reported.
MAX_RECALL_LIMIT = _clamped("MAX_RECALL_LIMIT", 1_000, "items", "Memories in one answer.")
MAX_WHY_HOPS = _clamped("MAX_WHY_HOPS", 10, "hops", "The depth of a graph walk.")
MAX_TOKEN_BUDGET = _clamped("MAX_TOKEN_BUDGET", 10_000_000, "tokens", "A compiled context.")
DEFAULT_RECALL_LIMIT = _setting("DEFAULT_RECALL_LIMIT", 10, "items", "Memories in one recall.")
DEFAULT_LIST_LIMIT = _setting("DEFAULT_LIST_LIMIT", 100, "items", "Memories in one listing.")
DEFAULT_WHY_HOPS = _setting("DEFAULT_WHY_HOPS", 2, "hops", "The depth of a graph walk.")

# The memory service: cut short, and reported.
MAX_WHY_NODE_DEGREE = _cut("MAX_WHY_NODE_DEGREE", 64, "items",
    "Edges that a walk follows from one node; depth alone doesn't bound a hub.")
MAX_WHY_NODES = _cut("MAX_WHY_NODES", 500, "items", "Nodes of a whole walk, its seed included.")
MAX_WHY_EDGES = _cut("MAX_WHY_EDGES", 2_000, "items", "Edges of a whole walk.")
MAX_ENTITY_RELATIONS = _cut("MAX_ENTITY_RELATIONS", 64, "items",
    "Typed edges in an entity's profile, per direction.")
MAX_ENTITY_SCAN_EDGES = _cut("MAX_ENTITY_SCAN_EDGES", 4_096, "items",
    "Raw edges read to find them, per direction.")
MAX_QUERY_TERMS = _cut("MAX_QUERY_TERMS", 32, "items",
    "Distinct words of a query, after function words are dropped.")
DEFAULT_BODY_BUDGET_CHARS = _cut("DEFAULT_BODY_BUDGET_CHARS", 16_000, "chars",
    "Memory text in one recall.")
DEFAULT_RELATION_BUDGET_CHARS = _cut("DEFAULT_RELATION_BUDGET_CHARS", 8_000, "chars",
    "Relations in one recall, as compact JSON.")
DEFAULT_RELATION_EDGE_CAP = _cut("DEFAULT_RELATION_EDGE_CAP", 128, "items",
    "Relations in one recall.")
MAX_IMPORT_SKIPS = _cut("MAX_IMPORT_SKIPS", 100, "items",
    "Skipped lines that an import lists; all are counted.")

# The memory service: split, or dropped and counted.
MAX_SOURCE_CHUNK_CHARS = _split("MAX_SOURCE_CHUNK_CHARS", 8_192, "chars",
    "One read of a stored text; next_offset leads on.")
MAX_PAGE_BYTES = _split("MAX_PAGE_BYTES", 4 * _MIB, "bytes",
    "Stored text in one listing or walk; next_cursor or truncated says so.")
MAX_AUTOGRAPH_QUEUE = _dropped("MAX_AUTOGRAPH_QUEUE", 64, "items",
    "Facts waiting for graph enrichment; further enrichments are dropped, the facts never.")
MAX_USAGE_LOG_BYTES = _dropped("MAX_USAGE_LOG_BYTES", _MIB, "bytes",
    "The usage log, which keeps its newest whole entries.")

# Recomputed for each policy, so that they follow the caps inside them.
_DERIVED: dict[str, Callable[[Mapping[str, int]], int]] = {
    "MAX_COMPILE_BODY_BYTES": lambda t: t["MAX_TOTAL_MEDIA_BYTES"] + 2 * t["MAX_TRANSCRIPT_BYTES"],
}
MAX_COMPILE_BODY_BYTES = _refused("MAX_COMPILE_BODY_BYTES",
    _DERIVED["MAX_COMPILE_BODY_BYTES"](globals()), "bytes",
    "A compile request's body: total media + 2 x transcript.", "Compile it in several calls.")

# fmt: on

_TABLE: dict[str, Limit] = {k: v for k, v in globals().items() if isinstance(v, Limit)}


def clamp_recall_limit(limit: int) -> int:
    """``limit``, or the default MAX_RECALL_LIMIT if that is less."""
    return min(limit, int(MAX_RECALL_LIMIT))


def clamp_hops(hops: int) -> int:
    """``hops``, or the default MAX_WHY_HOPS if that is less."""
    return min(hops, int(MAX_WHY_HOPS))


def clamp_token_budget(tokens: int) -> int:
    """``tokens``, or the default MAX_TOKEN_BUDGET if that is less."""
    return min(tokens, int(MAX_TOKEN_BUDGET))


def metadata_bytes(meta: object) -> int:
    """The size of ``meta`` as compact UTF-8 JSON.

    What can't be serialised measures ``sys.maxsize``, so that a check fails closed.
    """
    try:
        text = json.dumps(meta, ensure_ascii=False, separators=(",", ":"))
    except (TypeError, ValueError, RecursionError):
        return sys.maxsize
    return len(text.encode("utf-8", "surrogatepass"))
