"""An app for tests that run several workers."""

import os

from starlette.applications import Starlette
from starlette.responses import JSONResponse
from starlette.routing import Route

from limits_middleware import LimitsMiddleware, Policy, RoutePolicy


async def budget(request):
    return JSONResponse(app.policy.limits.DEFAULT_BUDGET)


async def work(request):
    request.scope["limits"].settle(credits=2)
    return JSONResponse(os.getpid())


async def usage(request):
    if request.method == "DELETE":
        await app.reset("127.0.0.1")
    return JSONResponse([row["used"] for row in await app.usage("127.0.0.1")])


routes = [Route("/budget", budget), Route("/pid", work), Route("/work", work)]
plain = Starlette(routes=[*routes, Route("/usage", usage, methods=["GET", "DELETE"])])
app = LimitsMiddleware(plain, Policy([RoutePolicy("/work", quota=["60/hour", "999 credits/day"])]))
