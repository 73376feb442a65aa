"""What was said in a transcript: ``User:`` and ``Assistant:`` turns, or agents' JSON Lines."""

import json
import re
from collections.abc import Iterator
from itertools import chain, pairwise
from typing import Any

_TURN_START = re.compile(r"^(?:user|assistant|system|tool):", re.IGNORECASE | re.MULTILINE)
_LINE = re.compile(r"[^\r\n]+")
_OPENS_LIKE_JSON = re.compile(r"\s*\{")
_RECORD = re.compile(r'^\{"[^\n]{0,999}?"(?:role|message|payload)":', re.MULTILINE)
_LONE_SURROGATE = re.compile("[\ud800-\udfff]")
_MOST_VALUES = 500_000  # in a line that we parse; many more would take more than its cost
_DEEPEST = 8
_OF_BYTES = ("image", "audio", "document", "file")  # kinds of part that say nothing as text
# A record with one of these keys and nothing said is an agent's own bookkeeping.
_OF_AN_AGENT = frozenset(("sessionId", "session_id", "uuid", "messageId", "payload", "leafUuid"))
_SAID = ("summary", "content", "message", "result", "text")


def turns(text: str) -> Iterator[str]:
    # A log may have stray lines, even at its start. A conversation may quote a record.
    record = _RECORD.search(text)
    start = _TURN_START.search(text)
    if _OPENS_LIKE_JSON.match(text) or (record and (not start or record.start() < start.start())):
        found = (turn for line in _LINE.finditer(text) for turn in _of_line(line[0]))
    else:
        starts = chain([0], (start.start() for start in _TURN_START.finditer(text)), [len(text)])
        found = (text[start:end] for start, end in pairwise(starts))
    # An agent that cuts its output short may leave half of an emoji.
    return (_LONE_SURROGATE.sub("\ufffd", turn) for turn in map(str.strip, found) if turn)


def _of_line(line: str) -> list[str]:
    """A line that is no record of a kind that we know is kept as it is."""
    try:
        record: Any = json.loads(line) if sum(map(line.count, "[{,")) <= _MOST_VALUES else None
    except (ValueError, RecursionError):
        return [line]
    match record:
        case {"message": {"content": _} as message} | {"payload": {"role": _} as message}:
            return _of_message(message, record.get("type"))
        case {"role": str(), "content": _} | {"role": str(), "tool_calls": _}:
            return _of_message(record, None)
        case {"payload": {"type": str(kind)} as part} if "_call" in kind:
            return _of_message({"content": [part]}, "assistant")
        case {"type": str(kind)} if record.keys() & _OF_AN_AGENT:
            said = (record[key] for key in _SAID if isinstance(record.get(key), str))
            return [f"{kind.capitalize()}: {words}" for words in said]
    return [line]


def _of_message(message: dict[str, Any], default_role: object) -> list[str]:
    """A tool's result is a turn of its own, whoever's message carries it."""
    role = str(message.get("role") or default_role or "user").capitalize()
    content = message.get("content")
    calls = message.get("tool_calls")
    said = []
    results = []
    for part in chain(_listed(content), _listed(calls)):
        match part:
            case {"type": str(kind)} if kind.endswith(("result", "output")):
                result = part.get("content", part.get("output", part.get("result")))
                results.append(f"Tool: {_text(result, 1)}")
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
            return f"[calls {name}: {_values(_unpacked(given), depth + 1)}]"
        case {"source": {"type": "text", "data": str(text)}}:
            return text
        case {"type": str(kind)} if any(word in kind for word in _OF_BYTES):
            return f"[{kind}]"
    return _values(part, depth)


def _values(given: object, depth: int) -> str:
    if not isinstance(given, dict | list):
        return "" if given is None else str(given)
    if depth > _DEEPEST:
        return "..."
    if isinstance(given, list):
        return ", ".join(_values(inner, depth + 1) for inner in given)
    return ", ".join(f"{key}={_values(inner, depth + 1)}" for key, inner in given.items())


def _unpacked(arguments: object) -> object:
    """Some agents write a call's arguments as JSON inside a string."""
    try:
        return json.loads(arguments) if isinstance(arguments, str) else arguments
    except (ValueError, RecursionError):
        return arguments
