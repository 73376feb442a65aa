"""Guarding one parameter's validation, which the app's own validator still does, once."""

import json
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import partial
from typing import Any, NamedTuple

from fastapi import HTTPException
from pydantic_core import PydanticCustomError, ValidationError
from starlette.requests import HTTPConnection, Request
from starlette.types import Scope

from limits_middleware.asgi.ticket import Ticket
from limits_middleware.fastapi.costs import BYTES_PER_LEVEL, Costs
from limits_middleware.fastapi.late_rules import RuleCheck, scan
from limits_middleware.fastapi.lookahead import LookAhead, Mistakes, TooManySteps
from limits_middleware.fastapi.parameters import Parameter
from limits_middleware.fastapi.types import Kind, Type
from limits_middleware.fastapi.values import ABSENT, find
from limits_middleware.limits.limit import MIB
from limits_middleware.refusal import LimitExceeded, Refusal, citation, past
from limits_middleware.rules.table import CONTAINERS, DEPTH, FREE, KEY, VALUES
from limits_middleware.scan.cost import json_cost, too_costly
from limits_middleware.scan.plan import Plan

_LITTLE = 8 * MIB  # Errors and instances that take no more than this need no look beforehand.
_MOST_ERRORS = 5000  # This is for the errors that we can't foresee, such as a validator's.
_INSTANCES_PER_BYTE = 100  # The models of a wrong body may take this many times its size.


class Context(NamedTuple):
    """The request that is being validated."""

    scope: Scope
    checks: Mapping[int, tuple["Check", Mapping[Type, list[Plan]]]]
    """By the id of a parameter's field: its check, and the Rules that are left for that."""


current: ContextVar[Context] = ContextVar("limits_middleware.validation")


class GuardedAdapter:
    """It takes the place of a field's TypeAdapter, and does nothing outside a protected route."""

    def __init__(self, plain: Any, key: int) -> None:
        self.plain = plain
        self._key = key

    def __getattr__(self, name: str) -> Any:
        return getattr(self.__dict__.get("plain"), name)

    def validate_python(self, value: Any, **options: Any) -> Any:
        return self._validate(partial(self.plain.validate_python, **options), value)

    def validate_strings(self, value: Any, **options: Any) -> Any:
        return self._validate(partial(self.plain.validate_strings, **options), value)

    def _validate(self, validate: Callable[[Any], Any], value: Any) -> Any:
        context = current.get(None)
        if context is None or self._key not in context.checks:
            return validate(value)
        check, plans = context.checks[self._key]
        return check.run(validate, value, context.scope, plans)


async def check_as_sent(connection: HTTPConnection) -> None:
    """A dependency for an app that has ``dependency_overrides``.

    FastAPI then makes new validators for each dependency on every request, which we can't guard.
    """
    context = current.get(None)
    if context is None or not isinstance(connection, Request):
        return
    for check, plans in context.checks.values():
        parameter = check.parameter
        value = None
        if plans and parameter.is_json:
            with suppress(ValueError):
                value = await connection.json()
            value = value if parameter.is_whole else find(value, [[n] for n in parameter.names])[1]
            validation = _Validation(parameter, check.costs, context.scope["limits"])
            with _reporting(context.scope):
                validation.check_rules(plans, value, is_validated=False)


class Check:
    """``is_counted`` says that the scanner has counted the very value that will be validated."""

    def __init__(self, parameter: Parameter, *, is_counted: bool) -> None:
        self.parameter = parameter
        self.costs = Costs(parameter.type)
        self._has_json_text = Kind.JSON in self.costs.kinds
        self._is_counted = is_counted and not self._has_json_text
        # A form or a query has few values, so only the JSON in one of them can cost much.
        self.is_bounded = self.costs.is_bounded or not (parameter.is_json or self._has_json_text)

    def run(
        self,
        validate: Callable[[Any], Any],
        value: Any,
        scope: Scope,
        plans: Mapping[Type, list[Plan]],
    ) -> Any:
        ticket: Ticket = scope["limits"]
        is_complete = True
        if plans or self._could_cost_much(ticket):
            validation = _Validation(self.parameter, self.costs, ticket)
            with _reporting(scope):
                if self._could_cost_much(ticket):
                    validation.bound(validate, value)
                is_complete = validation.check_rules(plans, value, is_validated=False)
        try:
            result = validate(value)
        except ValidationError as error:
            if error.error_count() > _MOST_ERRORS and ticket.route.enforced:
                raise _too_many_errors(()) from None
            raise
        if not is_complete:
            with _reporting(scope):
                validation.check_rules(plans, result, is_validated=True)
        return result

    def _could_cost_much(self, ticket: Ticket) -> bool:
        """Whether it would, if every value in the body were as wrong as it can be."""
        if self.is_bounded:
            return False
        tally = ticket.verdict.tally_of(ticket.route.plan.json) if self._is_counted else None
        if tally is None:
            return True
        costs = self.costs
        errors = costs.tries * (tally[VALUES] + tally[CONTAINERS] * costs.most_fields)
        each = costs.largest_error + tally[DEPTH] * (BYTES_PER_LEVEL + 2 * tally[KEY])
        return errors * each > _LITTLE


class _Refused(LimitExceeded, HTTPException):
    """It passes through the app's own code, which may take any other exception for a crash."""

    def __init__(self, refusal: Refusal) -> None:
        HTTPException.__init__(self, refusal.status, refusal.detail)
        self.refusal = refusal


@contextmanager
def _reporting(scope: Scope) -> Iterator[None]:
    """In a dry run, the first refusal is reported and nothing is raised."""
    ticket: Ticket = scope["limits"]
    try:
        try:
            yield
        except RecursionError:
            raise LimitExceeded(past("max_depth", ticket.route.settings.max_depth)) from None
    except LimitExceeded as error:
        if ticket.route.enforced:
            raise _Refused(error.refusal) from None
        if ticket.verdict.refusal is None:
            ticket.verdict = ticket.verdict._replace(refusal=error.refusal)
            ticket.report(scope)


class _Validation:
    """What is done around one validation."""

    def __init__(self, parameter: Parameter, costs: Costs, ticket: Ticket) -> None:
        self._parameter = parameter
        self._costs = costs
        self._ticket = ticket
        self._budget = ticket.gate.process.budget
        self._parsed: dict[str | bytes, Any] = {}

    def check_rules(
        self, plans: Mapping[Type, list[Plan]], value: Any, *, is_validated: bool
    ) -> bool:
        """Returns whether all of them could be judged."""
        parse = None if is_validated else self._parse
        check = RuleCheck(self._costs, plans, self._parameter.pointer, parse)
        check.check(self._parameter.type, value)
        return check.is_complete

    def bound(self, validate: Callable[[Any], Any], value: Any) -> None:
        """Returns if the whole value may be validated. Raises the answer to it otherwise."""
        ahead, mistakes = self._look(value, _LITTLE)
        if mistakes is None:
            if ahead.has_dropped_uncounted:
                ahead, _ = self._look(value, self._budget * 8)
            if ahead.instance_bytes + ahead.dropped_bytes > max(self._budget, _LITTLE):
                raise LimitExceeded(too_costly(self._budget))
            if Kind.JSON in self._costs.kinds:  # The scanner couldn't charge for these models.
                self._ticket.add_cost(ahead.instance_bytes)
        elif not self._is_affordable(ahead, mistakes) and self._ticket.route.enforced:
            ahead, fewer = self._look(mistakes.shown, _LITTLE)
            if fewer is None or not self._is_affordable(ahead, fewer):
                raise _too_many_errors(mistakes.first)
            validate(mistakes.shown)  # This raises the app's own errors, unless we were wrong.

    def _is_affordable(self, ahead: LookAhead, mistakes: Mistakes) -> bool:
        room = min(_INSTANCES_PER_BYTE * self._ticket.verdict.size, self._budget) + _LITTLE
        has_few_errors = mistakes.size <= _LITTLE and mistakes.errors <= _MOST_ERRORS
        return has_few_errors and not ahead.has_dropped_uncounted and ahead.instance_bytes <= room

    def _look(self, value: Any, enough: int) -> tuple[LookAhead, Mistakes | None]:
        most = self._ticket.gate.limits.MAX_VALIDATION_STEPS
        ahead = LookAhead(self._costs, enough, most, self._parse)
        try:
            return ahead, ahead.look(self._parameter.type, value)
        except TooManySteps:
            detail = f"The body would take too long to validate{citation(most)}"
            refusal = Refusal(422, detail, "validation", most.name, int(most), most.unit)
            raise LimitExceeded(refusal) from None

    def _parse(self, text: str | bytes) -> Any:
        """For ``Json[...]``. The text gets the route's settings, and its parse is charged."""
        if text not in self._parsed:
            data = text.encode("utf-8", "replace") if isinstance(text, str) else text
            plan = self._ticket.route.plan
            tally = plan.json.new_tally()
            scan(plan, tally, FREE, data)
            cost = json_cost(len(data), tally)
            if cost > max(self._budget, _LITTLE):
                raise LimitExceeded(too_costly(self._budget))
            self._ticket.add_cost(cost)
            try:
                self._parsed[text] = json.loads(data)
            except ValueError:
                self._parsed[text] = ABSENT
        return self._parsed[text]


def _too_many_errors(first: tuple[str | int, ...]) -> ValidationError:
    error = PydanticCustomError("too_many_errors", "There are too many mistakes here to list")
    details: Any = {"type": error, "loc": first, "input": None}
    return ValidationError.from_exception_data("request", [details])
