"""Which defaults the objects of a document still need."""

from typing import NamedTuple

from limits_middleware.rules.table import Default, Node
from limits_middleware.scan.clamp import read_number

Path = tuple[bytes | int, ...]


class _Object(NamedTuple):
    node: Node
    path: Path
    has: dict[bytes | int, bool]
    """By key: whether its latest value will do. A parser keeps the last of a repeated key."""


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
                inside.has[path[-1]] = (read_number(text) or 0) != 0
                return None  # Another field of its pool may yet come.
            else:
                inside.has[path[-1]] = True
        return node.default if is_null else None

    def close(self) -> tuple[Path, list[Default]]:
        node, path, has = self._open.pop()
        if any(map(has.get, node.kind_keys)):
            return path, []
        return path, [one for one in node.defaults if not any(map(has.get, one.keys))]
