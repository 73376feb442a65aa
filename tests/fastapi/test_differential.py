"""Generated models and bodies get the same status, value and validator calls as on bare FastAPI.

DIFFERENTIAL_SEEDS runs more seeds.
"""

import json
import os
import random
from collections import OrderedDict, deque
from collections.abc import Sequence
from dataclasses import make_dataclass
from datetime import date
from enum import Enum
from typing import Annotated, Any, Literal, NamedTuple, Optional

import pytest
from fastapi import Body
from pydantic import (
    AfterValidator,
    AliasChoices,
    AliasPath,
    BeforeValidator,
    ConfigDict,
    Field,
    Json,
    OnErrorOmit,
    PlainValidator,
    RootModel,
    ValidationError,
    WrapValidator,
    create_model,
    model_validator,
)
from typing_extensions import TypeAliasType, TypedDict

from limits_middleware import Rule
from tests.support.one_parameter import serving

SEEDS = int(os.environ.get("DIFFERENTIAL_SEEDS", "8"))
LARGE = 1500
JUNK = [None, "", " x ", "7", 7, -1, 0.5, True, [], [[]], {}, {"k" * 65: []}]
CONFIGS = [
    {},
    {"str_strip_whitespace": True},
    {"str_to_lower": True, "str_max_length": 9},
    {"strict": True},
    {"allow_inf_nan": False},
    {"extra": "forbid"},
    {"extra": "allow"},
    {"populate_by_name": True},
    {"coerce_numbers_to_str": True},
]
Colour = Enum("Colour", {"red": "red", "blue": "blue"})


class Generator:
    """Each of its kinds gives a type, and a function that makes a mostly valid value for it."""

    def __init__(self, rng):
        self.rng, self.calls, self._names = rng, [], iter(range(10**9))
        self._large = 0
        self._wrong = 0

    def body(self, make, *, is_large, wrong):
        """One container is large. ``wrong`` is the chance that any one value is replaced."""
        self._large, self._wrong = int(is_large), wrong
        return make()

    def any(self, depth):
        kinds = [self.container, self.model, self.union, self.validated, self.recursive, self.other]
        kind, make = self.rng.choice(kinds)(depth - 1) if depth else self.leaf()
        return kind, lambda: self.rng.choice(JUNK) if self.rng.random() < self._wrong else make()

    def name(self):
        return f"Type{next(self._names)}"

    def size(self):
        is_large, self._large = self._large, 0
        return LARGE if is_large else self.rng.randrange(3)

    def leaf(self):
        kind, values = self.rng.choice(
            [
                (str, [" ADA ", "x"]),
                (Annotated[str, Rule(max_bytes="1 MiB")], [" ADA "]),
                (Annotated[str, Field(max_length=3, pattern="^ ?a")], ["abc", "a"]),
                (int, [1, "2", 3.0]),
                (Annotated[int, Field(gt=0)], [1, 2]),
                (float, [0.5, 1, "inf"]),
                (bool, [True, "yes"]),
                (date, ["2026-01-01"]),
                (Colour, ["red"]),
                (Literal["a", "b"], ["a"]),
                (Any, JUNK),
            ]
        )
        if self.rng.random() < 0.3:
            kind = TypeAliasType(self.name(), kind)
        return kind, lambda: self.rng.choice(values)

    def container(self, depth):
        item, make = self.any(depth)
        maps = [dict[str, item], OrderedDict[str, item], dict[int, item]]
        lists = [list[item], tuple[item, ...], deque[item], Sequence[item], list[OnErrorOmit[item]]]
        if self.rng.random() < 0.3:
            return self.rng.choice(maps), lambda: {str(n): make() for n in range(self.size())}
        return self.rng.choice(lists), lambda: [make() for _ in range(self.size())]

    def model(self, depth, **more):
        shared, make = self.any(depth)
        other, make_other = self.any(0)
        alias, wrap = self.rng.choice(
            [
                (None, lambda v: {"b": v}),
                ("B", lambda v: {"B": v}),
                (AliasChoices("x", "y"), lambda v: {"y": v}),
                (AliasPath("p", 0), lambda v: {"p": [v]}),
            ]
        )
        kind = create_model(
            self.name(),
            __config__=ConfigDict(**self.rng.choice(CONFIGS)),
            __validators__=self.rng.choice([{}, {}, self.model_validators()]),
            a=(shared, ...),
            again=(Optional[shared], None),  # noqa: UP045
            b=(other, Field(validation_alias=alias)),
            made=(list, Field(default_factory=lambda: self.noted([]))),
            **more,
        )
        return kind, lambda: {"a": make(), **wrap(make_other())}

    def model_validators(self):
        before = model_validator(mode="before")(classmethod(lambda cls, given: self.noted(given)))
        after = model_validator(mode="after")(lambda made: self.noted(made) and made)
        return self.rng.choice([{"before": before}, {"after": after}])

    def union(self, depth):
        if self.rng.random() < 0.5:
            (one, make), (two, make_two) = self.any(depth), self.any(depth)
            mode = Field(union_mode=self.rng.choice(["smart", "left_to_right"]))
            kind = Annotated[list[one] | dict[str, two] | list[two], mode]
            return kind, lambda: [self.rng.choice([make, make_two])()]
        made = {tag: self.model(depth, tag=(Literal[tag], ...)) for tag in "xy"}
        either = made["x"][0] | made["y"][0]
        kind = Annotated[either, Field(discriminator=self.rng.choice(["tag", None]))]
        return kind, lambda: made[tag := self.rng.choice("xy")][1]() | {"tag": tag}

    def validated(self, depth):
        def lenient(given, handler):
            try:
                return handler(self.noted(given))
            except ValidationError as error:
                return [line["loc"] for line in error.errors()]

        inner, make = self.any(depth)
        validator, wrap = self.rng.choice(
            [
                (BeforeValidator(lambda v: self.noted(v)[0] if type(v) is list and v else v), True),
                (AfterValidator(self.noted), False),
                (PlainValidator(self.noted), False),
                (WrapValidator(lenient), False),
            ]
        )
        return Annotated[inner, validator], (lambda: [make()]) if wrap else make

    def recursive(self, depth):
        leaf, make_leaf = self.any(min(depth, 1))
        name = self.name()
        replies = self.rng.choice([list[name], list[OnErrorOmit[name]], list[Optional[name]]])  # noqa: UP045
        quoted = Optional[name]  # noqa: UP045
        kind = create_model(name, v=(leaf, ...), replies=(replies, []), quoted=(quoted, None))
        kind.model_rebuild(_types_namespace={name: kind})

        def make(levels=2):
            below = [make(levels - 1) for _ in range(self.size())] if levels else []
            is_wrong = self.rng.random() < self._wrong
            return {} if is_wrong else {"v": make_leaf(), "replies": below}

        return kind, make

    def other(self, depth):
        inner, make = self.any(depth)
        fields = [("a", inner), ("b", int)]
        return self.rng.choice(
            [
                lambda: (make_dataclass(self.name(), fields), lambda: {"a": make(), "b": 1}),
                lambda: (TypedDict(self.name(), dict(fields)), lambda: {"a": make(), "b": 1}),
                lambda: (NamedTuple(self.name(), fields), lambda: [make(), 1]),
                lambda: (tuple[inner, int], lambda: [make(), 1]),
                lambda: (RootModel[inner], make),
                lambda: (Json[inner], lambda: json.dumps(make())),
            ]
        )()

    def noted(self, value):
        self.calls.append(repr(value)[:200])
        return value


def outcome(generator, client, body):
    generator.calls.clear()
    client.got.clear()
    answer = client.post("/", json={"v": body})
    return answer, repr(client.got), generator.calls.copy()


@pytest.mark.filterwarnings("ignore::UserWarning:pydantic")
@pytest.mark.parametrize("seed", range(SEEDS))
def test_protect_changes_nothing_that_the_app_sees(seed):
    rng = random.Random(seed)
    statuses = set()
    for _ in range(12):
        generator = Generator(rng)
        kind, make = generator.container(rng.randrange(1, 4))
        annotation = Annotated[kind, Body(embed=True)]
        bare, guarded = serving(annotation, guard=lambda app, _: app), serving(annotation)
        for is_large, wrong in ((False, 0), (False, 0.2), (True, 0), (True, 0.001), (True, 0.5)):
            body = generator.body(make, is_large=is_large, wrong=wrong)
            try:
                theirs, their_value, their_calls = outcome(generator, bare, body)
            except ValueError:  # FastAPI can't write an error whose input is infinite.
                continue
            ours, value, calls = outcome(generator, guarded, body)
            assert (ours.status_code, value) == (theirs.status_code, their_value), kind
            statuses.add(ours.status_code)
            if len(theirs.content) < 20_000:
                assert (ours.content, calls) == (theirs.content, their_calls), kind
            elif len(theirs.json()["detail"]) < 500:
                assert calls == their_calls, kind
            else:  # Only the part that shows a mistake may have been validated.
                assert len(calls) <= len(their_calls), kind
    assert statuses == {200, 422}
