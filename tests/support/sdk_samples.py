"""Requests made from the SDKs' own request types: one for each place where a value can stand."""

import collections.abc
import sys
import types
import typing

import typing_extensions

_UNIONS = (typing.Union, types.UnionType)
_LISTS = (list, collections.abc.Iterable, collections.abc.Sequence)
_WRAPPERS = ("Required", "NotRequired", "Annotated", "ReadOnly")


def leaves(kind, path=(), inside=()):
    """Each path to a plain value, with a sample of it. In a path, 0 is an item of a list."""
    if isinstance(kind, typing_extensions.TypeAliasType):
        kind = kind.__value__
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if isinstance(kind, str | typing.ForwardRef):  # a type that contains itself
        return
    if getattr(origin, "_name", getattr(origin, "__name__", "")) in _WRAPPERS:
        yield from leaves(arguments[0], path, inside)
    elif origin in _UNIONS:
        for argument in arguments:
            yield from leaves(argument, path, inside)
    elif origin is typing.Literal:
        yield path, arguments[0]
    elif origin in _LISTS or getattr(origin, "__name__", "") == "SequenceNotStr":
        yield from leaves(arguments[0], (*path, 0), inside)
    elif origin in (dict, collections.abc.Mapping):
        yield from leaves(arguments[1], (*path, "key"), inside)
    elif typing_extensions.is_typeddict(kind):
        if kind not in inside:
            for name, member in _members(kind).items():
                yield from leaves(member, (*path, name), (*inside, kind))
    elif kind in (object, typing.Any):
        yield from ((path, sample) for sample in ("text", [1], {"a": "b"}))
    elif kind in (str, int, float, bool, type(None)):
        yield path, {str: "text", int: 1, float: 0.5, bool: True}.get(kind)


def _members(kind):
    return typing_extensions.get_type_hints(kind, vars(sys.modules[kind.__module__]))


def nested(path, value):
    for step in reversed(path):
        value = [value] if step == 0 else {step: value}
    return value
