"""The steps before the guard, where a dependency says who the client is or which plan it has."""

from functools import partial
from typing import Any

from starlette.types import ASGIApp, Receive, Scope, Send

from limits_middleware.asgi.clients import address_of
from limits_middleware.asgi.gate import Gate
from limits_middleware.asgi.held import receive_first, take_thread_first
from limits_middleware.asgi.ticket import Ticket
from limits_middleware.fastapi.lookup import Lookup, LookupRun
from limits_middleware.fastapi.outermost import Visit
from limits_middleware.fastapi.routes import VISIT
from limits_middleware.middleware import LimitsMiddleware
from limits_middleware.scan.headers import BodyHeaders


def after_lookup(lookup: Lookup, app: Any, guard: LimitsMiddleware, scope: Scope) -> ASGIApp:
    """``guard``, behind the lookup. What must come even before that goes by the address."""
    steps: ASGIApp = partial(_look_up_and_guard, lookup, app, guard)
    if scope["type"] != "http":
        return steps
    gate = guard.gate
    visit: Visit = scope[VISIT]
    new_ticket = partial(Ticket, gate, scope, gate.policy, address_of(scope))
    if lookup.needs_thread:
        ticket = scope["limits"] = new_ticket()
        visit.seated = ticket.lease
        steps = partial(take_thread_first, steps, ticket)
    # A session that the lookup leaves open shouldn't have to wait for a slow upload.
    if lookup.keeps_open and lookup.is_shared and _may_receive_first(gate, scope):
        scope["limits"] = new_ticket()
        steps = partial(receive_first, steps, scope["limits"])
    return steps


def _may_receive_first(gate: Gate, scope: Scope) -> bool:
    headers = BodyHeaders.read(scope["headers"])
    usual = gate.view.find_route(gate.policy, scope)
    fits = 0 < headers.length <= usual.settings.max_body
    # A plan may allow a larger body, so then we have to ask for the plan first.
    has_plans = scope[VISIT].protection.has_plans
    return usual.holds and (fits or (not has_plans and headers.least_size > 0))


async def _look_up_and_guard(
    lookup: Lookup, app: Any, guard: LimitsMiddleware, scope: Scope, receive: Receive, send: Send
) -> None:
    visit: Visit = scope[VISIT]
    run = LookupRun(app, scope, guard.gate.observer)
    try:
        visit.answers = await run.solve(lookup)
        if not lookup.is_shared:
            await run.close()
        if visit.seated is not None and not _keeps_its_seat(lookup, guard.gate, scope):
            visit.seated.close()
        await guard(scope, receive, send)
    except BaseException as error:
        await run.close(error)
        raise
    await run.close()


def _keeps_its_seat(lookup: Lookup, gate: Gate, scope: Scope) -> bool:
    """A request that holds a connection mustn't queue behind those that wait for one."""
    has_no_body = not BodyHeaders.read(scope["headers"]).least_size and scope["method"] == "GET"
    holds_connection = lookup.keeps_open and lookup.is_shared
    return gate.view.needs_thread(scope) and (has_no_body or holds_connection)
