"""The steps before the guard, where a dependency says who the client is or which plan it has."""

from collections import deque
from functools import partial
from typing import Any

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from limits_middleware.asgi.clients import address_of
from limits_middleware.asgi.gate import Gate
from limits_middleware.asgi.held import receive_first, take_thread_first
from limits_middleware.asgi.ticket import Ticket
from limits_middleware.fastapi.lookup import Lookup, LookupRun
from limits_middleware.fastapi.outermost import Visit
from limits_middleware.fastapi.routes import VISIT
from limits_middleware.middleware import LimitsMiddleware
from limits_middleware.scan.headers import BodyHeaders
from limits_middleware.scan.inspection import Inspection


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
        visit.answers = await _solve(lookup, run, guard.gate, scope)
        if run.failures:
            send = partial(_send_uncounted_if_broken, scope, send)
        if not lookup.is_shared:
            await run.close()
        if visit.seated is not None and not _keeps_its_seat(lookup, guard.gate, scope):
            visit.seated.close()
        await guard(scope, receive, send)
    except BaseException as error:
        await run.close(error)
        raise
    await run.close()


async def _solve(lookup: Lookup, run: LookupRun, gate: Gate, scope: Scope) -> dict[str, Any]:
    """The route may get these results, so they come from the query as its rules leave it."""
    route = gate.view.find_route(gate.policy, scope) if lookup.reads_query else None
    if route is None or not route.enforced:
        return await run.solve(lookup)
    as_sent = scope.get("query_string", b"")
    inspection = Inspection(route.plan, BodyHeaders(), as_sent)
    deque(inspection.begin(), maxlen=0)
    verdict = inspection.verdict()
    if verdict.refusal is not None:
        return {}
    scope["query_string"] = as_sent if verdict.query is None else verdict.query
    try:
        return await run.solve(lookup)
    finally:
        scope["query_string"] = as_sent


async def _send_uncounted_if_broken(scope: Scope, send: Send, message: Message) -> None:
    """Only its handler's answer shows whether an error of the app's own was the client's fault."""
    account = scope["limits"].account
    if message.get("status", 0) >= 500 and account is not None:
        account.give_back()
    await send(message)


def _keeps_its_seat(lookup: Lookup, gate: Gate, scope: Scope) -> bool:
    """A request that holds a connection mustn't queue behind those that wait for one."""
    has_no_body = not BodyHeaders.read(scope["headers"]).least_size and scope["method"] == "GET"
    holds_connection = lookup.keeps_open and lookup.is_shared
    return gate.view.needs_thread(scope) and (has_no_body or holds_connection)
