"""What was said in a transcript: ``User:`` and ``Assistant:`` turns, or agents' JSON Lines."""

import re
from collections.abc import Iterator
from itertools import chain, pairwise
from typing import Any

import orjson

_TURN_START = re.compile(r"^(?:user|assistant|system|tool):", re.IGNORECASE | re.MULTILINE)
_LINE = re.compile(r"[^\n]+")
_OPENS_LIKE_JSON = re.compile(r"\s*\{")
_MOST_VALUES = 500_000  # in a line that we parse; many more would take more than its cost
_DEEPEST = 8
# A record with one of these keys and nothing said is an agent's own bookkeeping.
_OF_AN_AGENT = frozenset(("sessionId", "session_id", "uuid", "messageId", "payload", "snapshot"))


def turns(text: str) -> Iterator[str]:
    if _OPENS_LIKE_JSON.match(text):
        found = (turn for line in _LINE.finditer(text) for turn in _of_line(line[0]))
    else:
        starts = chain([0], (start.start() for start in _TURN_START.finditer(text)), [len(text)])
        found = (text[start:end] for start, end in pairwise(starts))
    return filter(None, map(str.strip, found))


def _of_line(line: str) -> list[str]:
    """A line that is no record of a kind that we know is kept as it is."""
    try:
        record: Any = orjson.loads(line) if sum(map(line.count, "[{,")) <= _MOST_VALUES else None
    except orjson.JSONDecodeError:
        return [line]
    match record:
        case {"message": {"content": _} as message} | {"payload": {"role": _} as message}:
            return _of_message(message, record.get("type"))
        case {"role": str(), "content": _} | {"role": str(), "tool_calls": _}:
            return _of_message(record, None)
        case {"payload": {"type": str(kind)} as part} if "_call" in kind:
            return _of_message({"content": [part]}, "assistant")
        case {"type": "summary", "summary": str(summary)}:
            return [f"Summary: {summary}"]
        case {"type": str()} if record.keys() & _OF_AN_AGENT:
            return []
    return [line]


def _of_message(message: dict[str, Any], default_role: object) -> list[str]:
    """A tool's result is a turn of its own, whoever's message carries it."""
    role = str(message.get("role") or default_role or "user").capitalize()
    content, calls = message.get("content"), message.get("tool_calls")
    said, results = [], []
    for part in chain(_listed(content), _listed(calls)):
        match part:
            case {"type": "tool_result", "content": result} | {"call_id": _, "output": result}:
                results.append(f"Tool: {_text(result)}")
            case _:
                said.append(_text(part))
    text = "\n".join(filter(None, said))
    return [*results, *([f"{role}: {text}"] if text or content == "" else [])]


def _listed(value: object) -> list[Any]:
    return value if isinstance(value, list) else [] if value is None else [value]


def _text(part: Any, depth: int = 0) -> str:
    match part:
        case str():
            return part
        case list() | dict() if depth > _DEEPEST:
            return "..."
        case list():
            return "\n".join(filter(None, (_text(inner, depth + 1) for inner in part)))
        case {"type": "thinking" | "redacted_thinking" | "reasoning"}:
            return ""
        case {"text": str(text)} if part.keys() <= {"text"} or "type" in part:
            return text
        case {"function": {"name": str(name), "arguments": given}} | (
            {"name": str(name), "input": given} | {"name": str(name), "arguments": given}
        ):
            return f"[calls {name}: {_text(_unpacked(given), depth + 1)}]"
        case {"type": str(kind)} if not depth or "source" in part or "image_url" in part:
            return f"[{kind}]"  # such as an image, whose bytes say nothing
        case dict():
            return ", ".join(f"{key}={_text(inner, depth + 1)}" for key, inner in part.items())
    return "" if part is None else str(part)


def _unpacked(arguments: object) -> object:
    """Some agents write a call's arguments as JSON inside a string."""
    try:
        return orjson.loads(arguments) if isinstance(arguments, str) else arguments
    except orjson.JSONDecodeError:
        return arguments
