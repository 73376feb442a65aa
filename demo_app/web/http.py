"""``POST /NAME``, the import and the export."""

from collections.abc import Awaitable, Callable, Mapping
from typing import Any

import orjson
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response, StreamingResponse

from demo_app.errors import Problem
from demo_app.operations.exporting import export
from demo_app.operations.importing import Import
from demo_app.service import status_of
from demo_app.web.calls import Calls, parse
from limits_middleware import LimitExceeded, aread_batches

Endpoint = Callable[[Request], Awaitable[Response]]


def reply(document: Any, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    media_type = "application/json" if status == 200 else "application/problem+json"
    headers = {"retry-after": "1"} if status == 503 else headers
    return Response(
        orjson.dumps(document, option=orjson.OPT_APPEND_NEWLINE), status, headers, media_type
    )


async def problem_handler(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        return reply(
            Problem(error.status_code, error.detail).to_problem(), error.status_code, error.headers
        )
    assert isinstance(error, Problem)
    return reply(error.to_problem(), error.status)


def operation_endpoint(calls: Calls, name: str) -> Endpoint:
    async def endpoint(request: Request) -> Response:
        # Not request.body(), which would keep the bytes for as long as the call takes.
        arguments = parse(b"".join([chunk async for chunk in request.stream()]))
        return reply(await calls.run(name, arguments, request.scope))

    return endpoint


def export_endpoint(calls: Calls) -> Endpoint:
    async def endpoint(request: Request) -> Response:
        await calls.in_thread(calls.memory.usage.record, "export", 200, {})
        return StreamingResponse(export(calls.memory.context), media_type="application/x-ndjson")

    return endpoint


def import_endpoint(calls: Calls) -> Endpoint:
    async def endpoint(request: Request) -> Response:
        memory = calls.memory
        admission = request.scope["limits"]
        job = Import(memory.context)
        status = 200
        problem = {}
        try:
            async for batch in aread_batches(
                request.stream(),
                limits=memory.policy.limits,
                dropped=admission.skipped_lines,
                sent_as=admission.sent_as,
            ):
                await calls.in_thread(job.store, batch)
        except (Problem, LimitExceeded) as error:  # the answer must still say where to resume
            status = status_of(error)
            problem = (error if isinstance(error, Problem) else error.refusal).to_problem()
        await calls.in_thread(memory.usage.record, "import", status, job.result())
        return reply(problem | job.result(), status)

    return endpoint
