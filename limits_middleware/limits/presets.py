"""The presets' entries in the constant table. They are no lower than what the vendors admit."""

from collections.abc import Callable, Mapping

from limits_middleware.limits.limit import KIB, MIB, UNLIMITED, Limit, clamped, refused, setting

# fmt: off

LLM_MAX_BODY = refused("LLM_MAX_BODY", 32 * MIB, "bytes",
    "A request to a model.", "Send less in one request.")
LLM_MAX_MESSAGES = refused("LLM_MAX_MESSAGES", 100_000, "items",
    "Messages, or input items, in one request.", "Shorten the conversation.")
LLM_MAX_TEXT_BYTES = refused("LLM_MAX_TEXT_BYTES", 10 * MIB, "bytes",
    "One text: a message, a part of one, or a tool's result.", "Shorten it.")
LLM_MAX_TOTAL_TEXT_BYTES = refused("LLM_MAX_TOTAL_TEXT_BYTES", 24 * MIB, "bytes",
    "All such texts; several times the largest context window.", "Shorten the conversation.")
LLM_MAX_TOOLS = refused("LLM_MAX_TOOLS", 10_000, "items",
    "Tools in one request, deferred ones included.", "Offer fewer tools.")
LLM_MAX_IMAGE_BYTES = refused("LLM_MAX_IMAGE_BYTES", 25 * MIB, "bytes",
    "One image, decoded.", "Downscale or compress the image.")
LLM_MAX_FILE_BYTES = refused("LLM_MAX_FILE_BYTES", 32 * MIB, "bytes",
    "One document or recording, decoded; also an image, where they share a field.",
    "Split or compress the file.")
LLM_MAX_FILES = refused("LLM_MAX_FILES", 1_500, "items",
    "Images, documents and recordings in one request.", "Send fewer in one request.")
LLM_MAX_TOTAL_FILE_BYTES = refused("LLM_MAX_TOTAL_FILE_BYTES", 32 * MIB, "bytes",
    "All of them, as they are written in the request.", "Send fewer in one request.")
LLM_MAX_PIXELS = refused("LLM_MAX_PIXELS", 90_000_000, "pixels",
    "One image; decoding takes 4 bytes for each pixel.", "Downscale the image.")
LLM_MAX_TOTAL_PIXELS = refused("LLM_MAX_TOTAL_PIXELS", 2_400_000_000, "pixels",
    "All the images of one request.", "Send fewer or smaller images.")
LLM_MAX_OTHER_BYTES = refused("LLM_MAX_OTHER_BYTES", 2 * MIB, "bytes",
    "Any string or form field that a preset doesn't name.", "Shorten it.")
LLM_MAX_OTHER_ITEMS = refused("LLM_MAX_OTHER_ITEMS", 300_000, "items",
    "Any list or object that a preset doesn't name, such as a prompt's tokens.", "Shorten it.")
LLM_MAX_OUTPUT_TOKENS = clamped("LLM_MAX_OUTPUT_TOKENS", UNLIMITED, "tokens",
    "The output that one request may ask for. It is off until it is given a value.")
LLM_EXPECTED_OUTPUT_TOKENS = setting("LLM_EXPECTED_OUTPUT_TOKENS", 1_024, "tokens",
    "What a request that names no limit to its output reserves for it, of a quota in tokens.")
LLM_MAX_THINKING_TOKENS = refused("LLM_MAX_THINKING_TOKENS", UNLIMITED, "tokens",
    "A thinking budget, which must be below the output: one less than LLM_MAX_OUTPUT_TOKENS.",
    "Lower the budget.")
LLM_MAX_CHOICES = refused("LLM_MAX_CHOICES", 128, "items",
    "The answers that one request may ask for, with `n` or `best_of`.", "Ask for fewer.")
LLM_MAX_ARGUMENTS_BYTES = refused("LLM_MAX_ARGUMENTS_BYTES", 16 * KIB, "bytes",
    "The arguments for a chat template, or for a media processor.", "Send fewer.")
LLM_MAX_UPLOAD_BYTES = refused("LLM_MAX_UPLOAD_BYTES", 512 * MIB, "bytes",
    "An uploaded file or recording. It follows LLM_MAX_FILE_BYTES.",
    "Split or compress the file.")
LLM_MAX_UPLOAD_BODY = refused("LLM_MAX_UPLOAD_BODY", 513 * MIB, "bytes",
    "The request that carries an upload. It follows LLM_MAX_BODY.",
    "Split or compress the file.")
LLM_MAX_BATCH_BODY = refused("LLM_MAX_BATCH_BODY", 256 * MIB, "bytes",
    "A batch of requests. It follows LLM_MAX_BODY.", "Split the batch.")
LLM_MAX_BATCH_TEXT_BYTES = refused("LLM_MAX_BATCH_TEXT_BYTES", 256 * MIB, "bytes",
    "All its texts. It follows LLM_MAX_TOTAL_TEXT_BYTES.", "Split the batch.")
LLM_MAX_BATCH_FILE_BYTES = refused("LLM_MAX_BATCH_FILE_BYTES", 256 * MIB, "bytes",
    "All its files. It follows LLM_MAX_TOTAL_FILE_BYTES.", "Split the batch.")
LLM_MAX_BATCH_FILES = refused("LLM_MAX_BATCH_FILES", 500_000, "items",
    "Its files and links. It follows LLM_MAX_FILES.", "Split the batch.")
LLM_MAX_BATCH_PIXELS = refused("LLM_MAX_BATCH_PIXELS", 20_000_000_000, "pixels",
    "All its images. It follows LLM_MAX_TOTAL_PIXELS.", "Split the batch.")
LLM_MAX_BATCH_VALUES = refused("LLM_MAX_BATCH_VALUES", 1_500_000, "items",
    "Its models, output limits and files, which each take a closer look.", "Split the batch.")


def _following(own: Limit, other: Limit) -> Callable[[Mapping[str, int]], int]:
    """It keeps its own amount until the other is changed."""
    return lambda given: int(own) if given[other.name] is other else given[other.name]


def _below_output(given: Mapping[str, int]) -> int:
    most = given["LLM_MAX_OUTPUT_TOKENS"]
    return most if most == UNLIMITED else max(most - 1, 0)


FOLLOWING = {
    "LLM_MAX_THINKING_TOKENS": _below_output,
    "LLM_MAX_UPLOAD_BYTES": _following(LLM_MAX_UPLOAD_BYTES, LLM_MAX_FILE_BYTES),
    "LLM_MAX_UPLOAD_BODY": _following(LLM_MAX_UPLOAD_BODY, LLM_MAX_BODY),
    "LLM_MAX_BATCH_BODY": _following(LLM_MAX_BATCH_BODY, LLM_MAX_BODY),
    "LLM_MAX_BATCH_TEXT_BYTES": _following(LLM_MAX_BATCH_TEXT_BYTES, LLM_MAX_TOTAL_TEXT_BYTES),
    "LLM_MAX_BATCH_FILE_BYTES": _following(LLM_MAX_BATCH_FILE_BYTES, LLM_MAX_TOTAL_FILE_BYTES),
    "LLM_MAX_BATCH_FILES": _following(LLM_MAX_BATCH_FILES, LLM_MAX_FILES),
    "LLM_MAX_BATCH_PIXELS": _following(LLM_MAX_BATCH_PIXELS, LLM_MAX_TOTAL_PIXELS),
}
