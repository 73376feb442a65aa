"""Paths into a JSON document: ``fragments[*].content``, ``*``, ``["a.b"]``, ``$``."""

import json
import re
from enum import Enum
from functools import lru_cache
from typing import TypeAlias

from limits_middleware.rules.errors import PolicyError


class Wildcard(Enum):
    ITEM = "[*]"
    KEY = "*"


Path: TypeAlias = tuple[str | Wildcard, ...]

_PLAIN_KEY = r'[^.\[\]*"\s](?:[^.\[\]*"]*[^.\[\]*"\s])?'
_STEP = re.compile(rf'\.?(\[\*\])|\.?\[("(?:[^"\\]|\\.)*")\]|\.(\*|{_PLAIN_KEY})')


def parse_path(text: object) -> Path:
    if not isinstance(text, str) or not text:
        raise PolicyError(f"a path is a string like 'items[*].name' or '$', not {text!r}.")
    return _parse_path(text)


@lru_cache(maxsize=8192)  # A route's paths are read again for each plan that it runs under.
def _parse_path(text: str) -> Path:
    rest = text[1:] if text == "$" or text.startswith(("$.", "$[")) else f".{text}"
    steps: list[str | Wildcard] = []
    while rest:
        match = _STEP.match(rest)
        if match is None:
            raise _unreadable(text)
        item, quoted, key = match.groups()
        if item:
            steps.append(Wildcard.ITEM)
        elif quoted:
            try:
                steps.append(json.loads(quoted))
            except ValueError:
                raise _unreadable(text) from None
        else:
            steps.append(Wildcard.KEY if key == "*" else key)
        rest = rest[match.end() :]
    if len(steps) == 1 and text.startswith("/"):
        raise _unreadable(text)  # a JSON pointer: it would silently match nothing
    return tuple(steps)


def format_path(path: Path) -> str:
    text = ""
    for step in path:
        if step is Wildcard.ITEM:
            text += "[*]"
        elif step is Wildcard.KEY:
            text += ".*"
        elif re.fullmatch(r"[\w-]+", step):
            text += f".{step}"
        else:
            text += f"[{json.dumps(step, ensure_ascii=False)}]"
    return text.removeprefix(".") or "$"


def parse_name(text: object) -> Path:
    """A form field or query parameter. Such names are flat, so ``tags[]`` is just a name."""
    if not isinstance(text, str) or not text:
        raise PolicyError(f"a name is a string that isn't empty, not {text!r}.")
    if text == "*" or (text.startswith('["') and text.endswith('"]')):
        return parse_path(text)
    if "[*]" in text or text == "$":
        raise PolicyError(
            "forms and queries have names, not paths. To count a name, use max_count."
        )
    return (text,)


def _unreadable(text: str) -> PolicyError:
    guess = re.sub(r"\[\d*\]|/\d+(?=/|$)", "[*]", text.strip()).replace("/", ".")
    guess = re.sub(r"\[\*(?!\])", "[*]", re.sub(r"\s*\.[.\s]*", ".", guess)).strip(".")
    guess = re.sub(r"\](?=\w)", "].", guess)
    advice = 'Join keys with ".", and use [*] for any item, * for any key, ["a.b"] for an odd key.'
    if guess != text and re.fullmatch(f"(?:{_STEP.pattern})+", f".{guess}"):
        advice = f"Did you mean {guess!r}?"
    return PolicyError(f"can't read the path {text!r}. {advice}")
