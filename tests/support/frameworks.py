"""The same small app in each framework. ``ran`` records which handlers were called."""

import hashlib
import json

import anyio
import django
import fastapi
import litestar
from django import http as django_http
from django import urls as django_urls
from django.conf import settings
from django.core.asgi import get_asgi_application
from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import JSONResponse, StreamingResponse
from starlette.routing import Route

ran = []
SSE = "text/event-stream"


async def events():
    for number in range(3):
        await anyio.sleep(0.05)
        yield f"data: {number}\n\n"


def digest(data):
    return hashlib.sha256(data).hexdigest()


async def echo(request: Request):
    ran.append("echo")
    try:
        return JSONResponse(await request.json())
    except ValueError:
        return JSONResponse("the app's own answer", 400)


async def ignore(request: Request):
    ran.append("ignore")
    return JSONResponse("unread")


async def sse(request: Request):
    await request.body()
    return StreamingResponse(events(), media_type=SSE)


async def upload(request: Request):
    async with request.form() as form:
        return JSONResponse([form["note"], digest(await form["file"].read())])


ENDPOINTS = {"/echo": echo, "/ignore": ignore, "/sse": sse, "/upload": upload}


def on_starlette(**options):
    return Starlette(
        routes=[Route(p, e, methods=["POST"]) for p, e in ENDPOINTS.items()], **options
    )


def on_fastapi():
    app, router = fastapi.FastAPI(), fastapi.APIRouter()
    for path, endpoint in ENDPOINTS.items():
        router.post(path)(endpoint)
    app.include_router(router)
    return app


def on_litestar():
    @litestar.post("/echo", status_code=200)
    async def echo(request: litestar.Request) -> object:
        ran.append("echo")
        return await request.json()

    @litestar.post("/ignore", status_code=200)
    async def ignore() -> str:
        ran.append("ignore")
        return "unread"

    @litestar.post("/sse", status_code=200)
    async def sse(body: bytes) -> litestar.response.Stream:
        return litestar.response.Stream(events(), media_type=SSE)

    @litestar.post("/upload", status_code=200)
    async def upload(request: litestar.Request) -> list:
        form = await request.form()
        return [form["note"], digest(await form["file"].read())]

    return litestar.Litestar([echo, ignore, sse, upload], logging_config=None)


def django_echo(request):
    ran.append("echo")
    try:
        return django_http.JsonResponse(json.loads(request.body), safe=False)
    except ValueError:
        return django_http.HttpResponseBadRequest("the app's own answer")


def django_ignore(request):
    ran.append("ignore")
    return django_http.HttpResponse("unread")


def django_upload(request):
    return django_http.JsonResponse(
        [request.POST["note"], digest(request.FILES["file"].read())], safe=False
    )


urlpatterns = [
    django_urls.path("echo", django_echo),
    django_urls.path("ignore", django_ignore),
    django_urls.path(
        "sse", lambda _: django_http.StreamingHttpResponse(events(), content_type=SSE)
    ),
    django_urls.path("upload", django_upload),
]


def on_django():
    if not settings.configured:
        settings.configure(ROOT_URLCONF=__name__, ALLOWED_HOSTS=["*"], LOGGING_CONFIG=None)
        django.setup()
    return get_asgi_application()


def bare():
    async def app(scope, receive, send):
        response = await ENDPOINTS[scope["path"]](Request(scope, receive))
        await response(scope, receive, send)

    return app


FRAMEWORKS = [on_starlette, on_fastapi, on_litestar, on_django, bare]
