"""Which defaults the objects of a document still need."""

import re
from typing import NamedTuple

from limits_middleware.refusal import name_of
from limits_middleware.rules.table import Default, Node
from limits_middleware.scan.clamp import read_number

Path = tuple[bytes | int, ...]

# Some servers, such as Ollama, read only the older of these. OpenAI's own models refuse to get
# both, and its newer ones refuse the older field.
_NEWER_AND_OLDER = (b"max_completion_tokens", b"max_tokens")
_OPENAIS_MODEL = re.compile(r"(?:.*/)?(?:gpt-[4-9]|gpt-\d\d(?!-turbo)|o\d|chatgpt)", re.IGNORECASE)


class _Object(NamedTuple):
    node: Node
    path: Path
    has: dict[bytes | int, float]
    """By key: its latest value, or 0 if that won't do. Of a repeated key, the last counts."""


class Defaults:
    """Tell it of each object with defaults, and of each watched value in one."""

    def __init__(self) -> None:
        self._open: list[_Object] = []

    def open(self, node: Node, path: Path) -> None:
        self._open.append(_Object(node, path, {}))

    def for_value(self, node: Node, path: Path, text: str | bytes) -> int | None:
        """The number to write in place of this value, if it is null and needs one."""
        is_null = text == b"null"
        if self._open and (inside := self._open[-1]).path == path[:-1]:
            if node.defaults_for is not None:
                inside.has[path[-1]] = text != node.defaults_for
            elif any(path[-1] in one.keys and len(one.keys) > 1 for one in inside.node.defaults):
                # A server that reads one field or else the other takes 0 for absent.
                inside.has[path[-1]] = float(read_number(text) or 0)
                return None  # Another field of its pool may yet come.
            else:
                inside.has[path[-1]] = True
        return node.default if is_null else None

    def close(self, model: str) -> tuple[Path, list[Default]]:
        """The object's path, and what to put in. ``model`` is the one that the request names."""
        node, path, has = self._open.pop()
        missing = []
        for default in () if any(map(has.get, node.kind_keys)) else node.defaults:
            wanted = default
            is_presets_amount = name_of(default.amount) == "LLM_MAX_OUTPUT_TOKENS"
            if (
                is_presets_amount
                and default.keys == _NEWER_AND_OLDER
                and not _OPENAIS_MODEL.match(model)
            ):
                asked = has.get(default.keys[0], 0)
                amount = int(asked) if 1 <= asked < default.amount else default.amount
                wanted = Default(default.keys[1:], amount)
            if not any(map(has.get, wanted.keys)):
                missing.append(wanted)
        return path, missing
