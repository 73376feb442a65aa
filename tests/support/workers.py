"""An app for tests that run several workers."""

from starlette.applications import Starlette
from starlette.responses import JSONResponse
from starlette.routing import Route

from limits_middleware import LimitsMiddleware, Policy


async def budget(request):
    return JSONResponse(app.policy.limits.DEFAULT_BUDGET)


app = LimitsMiddleware(Starlette(routes=[Route("/budget", budget)]), Policy())
