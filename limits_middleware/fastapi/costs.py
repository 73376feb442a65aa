"""What can be known of a type's cost in validation, before there is a value."""

import json
from contextlib import suppress
from functools import cached_property
from graphlib import CycleError, TopologicalSorter
from typing import Any

from pydantic_core import SchemaValidator

from limits_middleware.fastapi.types import Kind, Type
from limits_middleware.fastapi.values import FieldTable
from limits_middleware.policy.schemas.shapes import reachable
from limits_middleware.rules.amounts import UNLIMITED

# In bytes. benchmarks/adoption.py holds these against measured peaks.
ERROR_BYTES = 900  # This is one error, once FastAPI has made a dict of it.
BYTES_PER_LEVEL = 60  # Each error also lists the keys above it, and has two copies of each.
_INSTANCE_BYTES = 450
_FIELD_BYTES = 40
_COPIED_DEFAULT_BYTES = 60

JSON_TYPES: frozenset[type] = frozenset((dict, list, str, int, float, bool, type(None)))
_NULL: frozenset[type] = frozenset({type(None)})
_PLAIN_LEAVES: dict[str, set[type]] = {
    "str": {str},
    "int": {int},
    "float": {int, float},
    "bool": {bool},
}
_NOT_CONSTRAINTS = {"type", "metadata", "ref", "serialization", "strict"}
_CONSTRAINTS_IN_CONFIG = ("str_max_length", "str_min_length", "allow_inf_nan")


class Costs:
    def __init__(self, root: Type) -> None:
        self.nodes = reachable([root], Type.children)
        self.kinds = {node.kind for node in self.nodes}
        self.most_fields = max(len(node.fields) for node in self.nodes)
        self.passing = {node: _always_passing(node) for node in self.nodes}
        """For each type, the classes whose values need no look at all."""
        self.instance_bytes = {node: _instance_bytes(node) for node in self.nodes if node.fields}
        self.field_tables = {node: FieldTable(node.fields) for node in self.nodes}
        self.error_bytes = {node: _error_bytes(node) for node in self.nodes}
        self.largest_error = max(self.error_bytes.values())
        self._validators: dict[Type, SchemaValidator] = {}
        # How many branches of unions may try one value. A type that leads to a cycle gets no entry.
        self._tries: dict[Type, int] = {}
        for node in _outside_cycles({node: node.children() for node in self.nodes}):
            tries = [self._tries[child] for child in node.children()]
            self._tries[node] = sum(tries) if node.kind is Kind.UNION else max(tries, default=1)
        self.is_recursive = root not in self._tries
        self.tries = self._tries.get(root, UNLIMITED if Kind.UNION in self.kinds else 1)

    @cached_property
    def is_bounded(self) -> bool:
        """Whether its cost is the same, however large the value is."""
        has_extras = any(node.kind is Kind.FIELDS and node.inner for node in self.nodes)
        grows = self.kinds & {Kind.LIST, Kind.MAP, Kind.JSON}
        return not (grows or has_extras or self.is_recursive)

    @cached_property
    def repeated_instance_bytes(self) -> int:
        """For the largest model of which one value may have any number."""
        containers = (node for node in self.nodes if node.kind in (Kind.LIST, Kind.MAP))
        repeated = self.nodes if self.is_recursive else reachable(containers, Type.children)
        return max((self.instance_bytes.get(node, 0) for node in repeated), default=0)

    def recursive_unions(self) -> list[str]:
        """The names of the unions whose time multiplies, since several models lead back."""
        parents: dict[Type, list[Type]] = {n: [] for n in self.nodes if n not in self._tries}
        for node in parents:
            for child in filter(parents.__contains__, node.children()):
                parents[child].append(node)
        cyclic = parents.keys() - set(_outside_cycles(parents))
        found = []
        for union in (node for node in cyclic if node.kind is Kind.UNION):
            models = [
                branch.bare for branch in union.inner if branch in cyclic and branch.bare.fields
            ]
            if len(models) > 1:
                names = (getattr(model.config.get("cls"), "__name__", "dict") for model in models)
                found.append(" | ".join(names))
        return sorted(found)

    def takes(self, leaf: Type, value: Any, *, was_text: bool = False) -> bool:
        """In the text of a ``Json[...]``, even a strict type takes a date as a string."""
        if leaf not in self._validators:
            config: Any = {key: given for key, given in leaf.config.items() if key != "cls"}
            self._validators[leaf] = SchemaValidator(dict(leaf.core), config)
        validator = self._validators[leaf]
        if not was_text:
            return validator.isinstance_python(value)
        try:
            validator.validate_json(json.dumps(value))
        except (ValueError, NotImplementedError):
            return False
        return True


def _outside_cycles(graph: dict[Type, list[Type]]) -> list[Type]:
    """The nodes that lead to no cycle, each after all that it leads to."""
    order: list[Type] = []
    sorter = TopologicalSorter(graph)
    with suppress(CycleError):  # It still gives all the nodes that it can.
        sorter.prepare()
    while ready := sorter.get_ready():
        order += ready
        sorter.done(*ready)
    return order


def _always_passing(node: Type) -> frozenset[type]:
    if node.kind in (Kind.UNKNOWN, Kind.BEFORE) or "missing" in node.core:
        return JSON_TYPES
    if node.kind is Kind.NULLABLE:
        return _always_passing(node.inner[0]) | _NULL
    if node.kind in (Kind.WRAPPER, Kind.AFTER) or node.core.get("root_model"):
        return _always_passing(node.inner[0])
    is_plain = node.core.keys() <= _NOT_CONSTRAINTS and node.config.keys().isdisjoint(
        _CONSTRAINTS_IN_CONFIG
    )
    return frozenset(_PLAIN_LEAVES.get(node.core.get("type", ""), ()) if is_plain else ())


def _instance_bytes(node: Type) -> int:
    copied = sum(
        isinstance(f.default, list | dict | set) or callable(f.default) for f in node.fields
    )
    whole = 0 if "array" in node.sizes else _INSTANCE_BYTES
    return whole + _FIELD_BYTES * len(node.fields) + _COPIED_DEFAULT_BYTES * copied


def _error_bytes(node: Type) -> int:
    """An error quotes the words or the pattern that were expected, three times over."""
    core = node.core
    quoted = [*core.get("expected", ()), *core.get("members", ()), core.get("pattern", "")]
    quoted += core["choices"] if node.kind is Kind.TAGGED else ()
    return ERROR_BYTES + 3 * sum(len(str(word)) for word in quoted)
