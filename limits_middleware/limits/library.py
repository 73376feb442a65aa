"""The library's own entries in the constant table."""

from limits_middleware.limits.limit import (
    GIB,
    KIB,
    MIB,
    UNLIMITED,
    cut,
    dropped,
    refused,
    setting,
    split,
)

# fmt: off

# The middleware's defaults.
DEFAULT_MAX_BODY = refused("DEFAULT_MAX_BODY", 10 * MIB, "bytes",
    "A body, on the wire and inflated; one WebSocket message.", "Send less in one request.")
DEFAULT_MAX_DEPTH = refused("DEFAULT_MAX_DEPTH", 128, "levels",
    "JSON nesting; parsers recurse on it.", "Flatten it.")
DEFAULT_MAX_VALUES = refused("DEFAULT_MAX_VALUES", UNLIMITED, "items",
    "Scalars and containers in a document. It is off, since the budget decides what can be parsed.",
    "Send less in one request.")
DEFAULT_MAX_NUMBER_CHARS = refused("DEFAULT_MAX_NUMBER_CHARS", 1_000, "chars",
    "One number as written; converting it takes quadratic time.", "Use fewer digits.")
DEFAULT_MAX_KEY_BYTES = refused("DEFAULT_MAX_KEY_BYTES", 64 * KIB, "bytes",
    "An object's key or a form field's name.", "Use a shorter key.")
DEFAULT_MAX_LINE = refused("DEFAULT_MAX_LINE", 8 * MIB, "bytes",
    "One line of JSON Lines, without its line end.", "Split the record.")
DEFAULT_MAX_PARTS = refused("DEFAULT_MAX_PARTS", 50_000, "items",
    "Fields and files in a form; each takes time to read.", "Send fewer in one request.")
MAX_PART_HEADER_BYTES = refused("MAX_PART_HEADER_BYTES", 8 * KIB, "bytes",
    "The headers of one multipart part.", "Use a shorter field or file name.")
DEFAULT_MAX_BATCH = refused("DEFAULT_MAX_BATCH", 10_000, "items",
    "Calls in one RPC batch.", "Send fewer in one batch.")
DEFAULT_MAX_WATCHED_VALUES = refused("DEFAULT_MAX_WATCHED_VALUES", 20_000, "items",
    "A document's values under a clamp or a decoded or pixel cap, and MCP arguments.",
    "Send less in one request.")
DEFAULT_MAX_TINY_MEMBERS = refused("DEFAULT_MAX_TINY_MEMBERS", 10_000, "items",
    "Joined compressed streams of under 64 bytes; each needs a new decoder.",
    "Compress the body as a whole.")
DEFAULT_IDLE_TIMEOUT = refused("DEFAULT_IDLE_TIMEOUT", 30, "seconds",
    "Silence while a body arrives.", "Send it again without pausing.")
DEFAULT_MIN_RATE = refused("DEFAULT_MIN_RATE", 240, "bytes/s",
    "The slowest that a body may arrive, on average.", "Send it again, faster.")
MIN_RATE_GRACE = setting("MIN_RATE_GRACE", 10, "seconds",
    "How long a body may take before its rate is judged.")
DEFAULT_MAX_WAIT = refused("DEFAULT_MAX_WAIT", 10, "seconds",
    "How long a request waits for a seat and for memory.")
SMALL_REQUEST_COST = setting("SMALL_REQUEST_COST", MIB, "bytes",
    "Up to this cost, a request doesn't queue behind large ones.")
DEFAULT_SPOOL_AFTER = setting("DEFAULT_SPOOL_AFTER", MIB, "bytes",
    "A held body larger than this goes to a temporary file.")
DEFAULT_MAX_SPOOL = refused("DEFAULT_MAX_SPOOL", 4 * GIB, "bytes",
    "All the bodies that one process has on disk.")
DEFAULT_MAX_DRAIN = cut("DEFAULT_MAX_DRAIN", 256 * MIB, "bytes",
    "What is discarded after a refusal, so that the client can read it.")
MAX_DRAIN_SECONDS = cut("MAX_DRAIN_SECONDS", 10, "seconds", "How long that may take.")
MAX_DRAIN_IDLE_SECONDS = cut("MAX_DRAIN_IDLE_SECONDS", 1, "seconds", "The silence that ends it.")

# What protect() adds.
MAX_VALIDATION_STEPS = refused("MAX_VALIDATION_STEPS", 70_000_000, "steps",
    "The work that unions without a discriminator may cause, under `protect`: a second of CPU.",
    "Nest it less deeply, or send less in one request.")
MAX_VALIDATION_ERRORS = cut("MAX_VALIDATION_ERRORS", 10, "items",
    "The validation errors in a reply that would otherwise be large, under `protect`.")

# Recording sizes.
RECORD_MEMORY = dropped("RECORD_MEMORY", 128 * MIB, "bytes",
    "Copies of bodies; past it only a body's size is recorded.")
MAX_RECORDED_PATHS = dropped("MAX_RECORDED_PATHS", 10_000, "items",
    "Routes and fields that one process records by name.")

# Quotas.
MAX_QUOTA_COUNTS = dropped("MAX_QUOTA_COUNTS", 100_000, "items",
    "Counts in memory, one for each client and quota. A file keeps ten times as many.")
QUOTA_STORE_TIMEOUT = cut("QUOTA_STORE_TIMEOUT", 50, "milliseconds",
    "One call to the quota store; then the process counts for itself.")
QUOTA_STORE_PAUSE = setting("QUOTA_STORE_PAUSE", 2, "seconds",
    "How long a failing quota store is left alone.")

# JSON Lines batches.
MAX_JSONL_LINE_BYTES = refused("MAX_JSONL_LINE_BYTES", 8 * MIB, "bytes",
    "One JSON Lines record; refused, or skipped and reported.", "Split the record.")
MAX_BATCH_BYTES = split("MAX_BATCH_BYTES", 8 * MIB, "bytes",
    "One batch of records; the rest comes in later batches.")
MAX_BATCH_EVENTS = split("MAX_BATCH_EVENTS", 1_000, "items", "Records in one batch.")
