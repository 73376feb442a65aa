"""The memory service's entries in the constant table."""

from collections.abc import Callable, Mapping

from limits_middleware.limits.limit import (
    GIB,
    KIB,
    MIB,
    clamped,
    cut,
    dropped,
    refused,
    setting,
    split,
)

# fmt: off

# Refused.
MAX_FACT_BYTES = refused("MAX_FACT_BYTES", MIB, "bytes",
    "A fact, or a passage to extract from; bounds allocation per write.",
    "Split it into smaller facts.")
MAX_EMBEDDABLE_TEXT_BYTES = refused("MAX_EMBEDDABLE_TEXT_BYTES", 2 * KIB, "bytes",
    "A fact that is to be embedded; about a 512-token model window.",
    'Shorten it, or store it with "embed": false.')
MAX_METADATA_BYTES = refused("MAX_METADATA_BYTES", 64 * KIB, "bytes",
    "Metadata as compact JSON; it would otherwise carry what the fact cap keeps out.",
    "Keep metadata to lookup keys.")
MAX_RELATION_BYTES = refused("MAX_RELATION_BYTES", 512, "bytes",
    "A relation's label.", "Use a shorter label.")
MAX_LINKS = refused("MAX_LINKS", 256, "items",
    "Links given with one fact.", "Add the rest with relate.")
MAX_NAME_BYTES = refused("MAX_NAME_BYTES", 4 * KIB, "bytes",
    "An id, handle, path, media type, workspace or entity name.", "Use a shorter one.")
MAX_TTL_SECONDS = refused("MAX_TTL_SECONDS", 100 * 365 * 86_400, "seconds",
    "A fact's or a source's time to live.", "Leave it out to keep the fact for good.")
MAX_FRAGMENTS = refused("MAX_FRAGMENTS", 1_024, "items",
    "Fragments in one compile; bounds work per call.", "Compile them in several calls.")
MAX_FRAGMENT_BYTES = refused("MAX_FRAGMENT_BYTES", MIB, "bytes",
    "A fragment's content, without its media.", "Split it into smaller fragments.")
MAX_MEDIA_BYTES = refused("MAX_MEDIA_BYTES", 4 * MIB, "bytes",
    "A fragment's base64 text; ordinary screenshots exceed the text cap.",
    "Downscale or compress the image.")
MAX_TOTAL_MEDIA_BYTES = refused("MAX_TOTAL_MEDIA_BYTES", 64 * MIB, "bytes",
    "All base64 text of a request; the caps per item alone allow far more.",
    "Send fewer images in one call.")
MAX_MEDIA_PIXELS = refused("MAX_MEDIA_PIXELS", 50_000_000, "pixels",
    "A fragment's image; a small file can hold one that a reader can't afford to open.",
    "Downscale the image.")
MAX_INGEST_FILES = refused("MAX_INGEST_FILES", 64, "items",
    "Fragments that name a path; bounds file work per call.", "Name fewer files in one call.")
MAX_INGEST_FILE_BYTES = refused("MAX_INGEST_FILE_BYTES", MIB, "bytes",
    "One such file; never cut, since a prefix must not pass for the file.", "Split the file.")
MAX_TOTAL_INGEST_BYTES = refused("MAX_TOTAL_INGEST_BYTES", 64 * MIB, "bytes",
    "All such files; raising the cap per file must not loosen it.",
    "Name fewer files in one call.")
MAX_TRANSCRIPT_BYTES = refused("MAX_TRANSCRIPT_BYTES", 8 * MIB, "bytes",
    "A transcript, inline or by path.", "Compile it in parts.")
MAX_IMPORT_BODY_BYTES = refused("MAX_IMPORT_BODY_BYTES", GIB, "bytes",
    "The body of one import.", "Import it in parts.")
MAX_QUERY_CHARS = refused("MAX_QUERY_CHARS", 4_096, "chars", "A query.", "Use a shorter query.")
MAX_CURSOR_BYTES = refused("MAX_CURSOR_BYTES", 65_536, "bytes",
    "A continuation cursor, before decoding.", "Pass next_cursor as it was given.")
MAX_STORE_FACTS = refused("MAX_STORE_FACTS", 100_000, "items",
    "Facts in the store; a full store evicts nothing.", "Forget some facts first.")
MAX_STORE_BYTES = refused("MAX_STORE_BYTES", GIB, "bytes",
    "What callers have put in the store.", "Forget some facts or sources first.")
MAX_PENDING_WRITES = refused("MAX_PENDING_WRITES", 32, "items",
    "Writes waiting for the store.", "Try again shortly.")
MAX_EXPORTS = refused("MAX_EXPORTS", 4, "items", "Exports under way at once.", "Try again shortly.")
MAX_BODY_BUDGET_CHARS = refused("MAX_BODY_BUDGET_CHARS", 100_000, "chars",
    "The largest body_budget.", "Read long texts with retrieve_source.")
MAX_RELATION_BUDGET_CHARS = refused("MAX_RELATION_BUDGET_CHARS", 100_000, "chars",
    "The largest relation_budget.", "Recall fewer memories.")
MAX_RELATION_EDGE_CAP = refused("MAX_RELATION_EDGE_CAP", 1_024, "items",
    "The largest relation_edge_cap.", "Recall fewer memories.")

# Clamped, and reported.
MAX_RECALL_LIMIT = clamped("MAX_RECALL_LIMIT", 1_000, "items", "Memories in one answer.")
MAX_WHY_HOPS = clamped("MAX_WHY_HOPS", 10, "hops", "The depth of a graph walk.")
MAX_TOKEN_BUDGET = clamped("MAX_TOKEN_BUDGET", 10_000_000, "tokens", "A compiled context.")
DEFAULT_RECALL_LIMIT = setting("DEFAULT_RECALL_LIMIT", 10, "items", "Memories in one recall.")
DEFAULT_LIST_LIMIT = setting("DEFAULT_LIST_LIMIT", 100, "items", "Memories in one listing.")
DEFAULT_WHY_HOPS = setting("DEFAULT_WHY_HOPS", 2, "hops", "The depth of a graph walk.")

# Cut short, and reported.
MAX_WHY_NODE_DEGREE = cut("MAX_WHY_NODE_DEGREE", 64, "items",
    "Edges that a walk follows from one node; depth alone doesn't bound a hub.")
MAX_WHY_NODES = cut("MAX_WHY_NODES", 500, "items", "Nodes of a whole walk, its seed included.")
MAX_WHY_EDGES = cut("MAX_WHY_EDGES", 2_000, "items", "Edges of a whole walk.")
MAX_ENTITY_RELATIONS = cut("MAX_ENTITY_RELATIONS", 64, "items",
    "Typed edges in an entity's profile, per direction.")
MAX_ENTITY_FACTS = cut("MAX_ENTITY_FACTS", 20, "items",
    "The newest facts that mention an entity, in its profile.")
MAX_ENTITY_SCAN_EDGES = cut("MAX_ENTITY_SCAN_EDGES", 4_096, "items",
    "Raw edges read to find them, per direction.")
MAX_QUERY_TERMS = cut("MAX_QUERY_TERMS", 32, "items",
    "Distinct words of a query, after function words are dropped.")
DEFAULT_BODY_BUDGET_CHARS = cut("DEFAULT_BODY_BUDGET_CHARS", 16_000, "chars",
    "Memory text in one recall.")
DEFAULT_RELATION_BUDGET_CHARS = cut("DEFAULT_RELATION_BUDGET_CHARS", 8_000, "chars",
    "Relations in one recall, as compact JSON.")
DEFAULT_RELATION_EDGE_CAP = cut("DEFAULT_RELATION_EDGE_CAP", 128, "items",
    "Relations in one recall.")
MAX_IMPORT_SKIPS = cut("MAX_IMPORT_SKIPS", 100, "items",
    "Skipped lines that an import lists; all are counted.")

# The whole service.
MAX_SERVICE_MEMORY = setting("MAX_SERVICE_MEMORY", GIB, "bytes",
    "Each worker's `max_memory`, unless the machine has less.")

# Split, or dropped and counted.
MAX_SOURCE_CHUNK_CHARS = split("MAX_SOURCE_CHUNK_CHARS", 8_192, "chars",
    "One read of a stored text; next_offset leads on.")
MAX_PAGE_BYTES = split("MAX_PAGE_BYTES", 4 * MIB, "bytes",
    "Stored text in one listing or walk; next_cursor or truncated says so.")
MAX_AUTOGRAPH_QUEUE = dropped("MAX_AUTOGRAPH_QUEUE", 64, "items",
    "Facts waiting for graph enrichment; further ones are dropped, and caught up later.")
MAX_USAGE_LOG_BYTES = dropped("MAX_USAGE_LOG_BYTES", MIB, "bytes",
    "The usage log, which keeps its newest whole entries and a sum for each earlier day.")
MAX_USAGE_DAYS = dropped("MAX_USAGE_DAYS", 30, "days", "How long those sums are kept.")

# Recomputed for each policy, so that they follow the caps inside them.
DERIVED: dict[str, Callable[[Mapping[str, int]], int]] = {
    "MAX_COMPILE_BODY_BYTES": lambda t: t["MAX_TOTAL_MEDIA_BYTES"] + 2 * t["MAX_TRANSCRIPT_BYTES"],
    "MAX_IMPORT_METADATA_BYTES": lambda t: 5 * t["MAX_METADATA_BYTES"],
    "INGEST_FILE_COST": lambda t: 8 * t["MAX_INGEST_FILE_BYTES"],
    "TRANSCRIPT_COST": lambda t: 16 * t["MAX_TRANSCRIPT_BYTES"],
}
MAX_COMPILE_BODY_BYTES = refused("MAX_COMPILE_BODY_BYTES",
    DERIVED["MAX_COMPILE_BODY_BYTES"](globals()), "bytes",
    "A compile request's body: total media + 2 x transcript.", "Compile it in several calls.")
MAX_IMPORT_METADATA_BYTES = refused("MAX_IMPORT_METADATA_BYTES",
    DERIVED["MAX_IMPORT_METADATA_BYTES"](globals()), "bytes",
    "Metadata in an import, as written: 5 x its cap, since an export spells out 1e15.",
    "Keep it within MAX_METADATA_BYTES.")
INGEST_FILE_COST = setting("INGEST_FILE_COST", DERIVED["INGEST_FILE_COST"](globals()), "bytes",
    "Charged to the budget for each path: 8 x a file, as text may be 4 bytes a character.")
TRANSCRIPT_COST = setting("TRANSCRIPT_COST", DERIVED["TRANSCRIPT_COST"](globals()), "bytes",
    "Charged to the budget for a transcript: 16 x its cap.")
