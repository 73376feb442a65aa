"""Which defaults the objects of a document still need."""

from typing import NamedTuple

from limits_middleware.rules.table import Default, Node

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
                inside.has[path[-1]] = not is_null
                return None  # Another field of its pool may yet come.
            else:
                inside.has[path[-1]] = True
        return node.default if is_null else None

    def close(self) -> tuple[Path, list[Default]]:
        node, path, has = self._open.pop()
        if any(map(has.get, node.kind_keys)):
            return path, []
        return path, [one for one in node.defaults if not any(map(has.get, one.keys))]
