"""Where vendors and gateways say what an answer used, and how those numbers add up.

An answer may say it several times, in several places, and each time for the whole request so far.
So the places are never added together: the largest counts.
"""

from limits_middleware.scan.verdict import Tokens

_TEXT_KEYS = (
    *("content", "refusal", "reasoning", "reasoning_content", "audio.transcript"),
    *("function_call.arguments", "tool_calls[*].function.arguments", "tool_calls[*].custom.input"),
)
_TEXTS = (
    *(f"choices[*].{part}.{key}" for part in ("delta", "message") for key in _TEXT_KEYS),
    *("choices[*].text", "output[*].content[*].text", "content[*].text", "message.content"),
    *("delta", "delta.text", "delta.thinking", "delta.partial_json"),
)

_OPENAI = {"total_tokens": "total", "prompt_tokens": "prompt", "completion_tokens": "written"}
_USUAL = _OPENAI | {
    "input_tokens": "read",
    "cache_creation_input_tokens": "put in a cache",
    "cache_read_input_tokens": "from a cache",
    "output_tokens": "written",
}
_BEDROCK = {"totalTokens": "total", "inputTokens": "prompt", "outputTokens": "written"}
# Anthropic's stream begins with a count of the output, before anything has been written.
_AT_THE_START = {key: role for key, role in _USUAL.items() if role not in ("written", "total")}

_PLACES = {
    "usage": _USUAL | _BEDROCK,
    "usage.iterations[*]": _USUAL,  # With compaction, the outer numbers leave some of these out.
    "message.usage": _AT_THE_START,
    "response.usage": _USUAL,
    "choices[*].usage": _USUAL,  # Moonshot
    "choices[*].delta.usage": _USUAL,
    "delta.usage": _USUAL,
    "x_groq.usage": _USUAL,
    "meta_info": _OPENAI,  # SGLang
    "[*].meta_info": _OPENAI,
    "usageMetadata": {"totalTokenCount": "total"},  # Gemini
    "timings": {
        "prompt_n": "read",
        "cache_n": "from a cache",
        "predicted_n": "written",
    },  # llama.cpp
    "$": {"prompt_eval_count": "prompt", "eval_count": "written"},  # Ollama
}
_WITH_SEPARATE_ITEMS = ("usage.iterations[*]", "[*].meta_info")

ONLY_COUNTED = "only counted"
ROLES = {
    **dict.fromkeys(_TEXTS, "sent"),
    **dict.fromkeys(("input_tokens", "count"), ONLY_COUNTED),
    **{
        f"{place}.{key}": f"{place} {role}"
        for place, roles in _PLACES.items()
        for key, role in roles.items()
    },
}
"""By path: the name under which the scanner is to note a number."""
ERRORS = ("error", "response.error", "code")
"""An event with one of these reports a failure."""


def final_total(found: Tokens) -> int:
    """It is 0 unless the answer has given a total, which it does only at its end."""
    total = max(_amount(found, place, "total") for place in _PLACES) if found.numbers else 0
    if not total:
        return 0
    return max(total, *(sum(_at(found, place)) for place in _WITH_SEPARATE_ITEMS))


def read_and_written(found: Tokens) -> tuple[int, int]:
    reports = [_at(found, place) for place in _PLACES]
    return max(read for read, _ in reports), max(written for _, written in reports)


def _at(found: Tokens, place: str) -> tuple[int, int]:
    """A ``prompt`` includes what was cached, and what was ``read`` does not."""
    parts = (_amount(found, place, role) for role in ("read", "put in a cache", "from a cache"))
    return _amount(found, place, "prompt") or sum(parts), _amount(found, place, "written")


def _amount(found: Tokens, place: str, role: str) -> int:
    numbers = found.all(f"{place} {role}")
    return sum(numbers) if place in _WITH_SEPARATE_ITEMS else max(numbers, default=0)
