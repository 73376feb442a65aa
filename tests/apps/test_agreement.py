"""The guard and the app agree: whatever is sent, no handler sees a value over its cap.

Forms, queries and paths are mutated from a seed. AGREEMENT_ROUNDS makes the run longer.
"""

import asyncio
import logging
import os
import random
import warnings
from collections import Counter
from typing import Annotated

import litestar
import pytest
from django import http as django_http
from django import urls as django_urls
from django.test import override_settings
from fastapi import FastAPI
from litestar.enums import RequestEncodingType
from litestar.params import Body
from starlette.applications import Starlette
from starlette.responses import Response
from starlette.routing import Route

from limits_middleware import LimitsMiddleware, Policy, RoutePolicy, Rule
from tests.support import frameworks
from tests.support.harness import call, route, send, split_at_random

CAP, LONG = 20, b"L" * 60
ROUNDS = int(os.environ.get("AGREEMENT_ROUNDS", "1500"))
RULES = {"note": Rule(max_chars=CAP)}
PATHS = {"/notes": "form", "/multipart": "multipart", "/urlencoded": "urlencoded"}
POLICY = Policy(
    [RoutePolicy(path, format=kind, fields=RULES, query=RULES) for path, kind in PATHS.items()]
)
seen = []


async def sizes(values):
    return [len(await value.read() if hasattr(value, "read") else value) for value in values]


def on_starlette():
    async def notes(request):
        seen.extend(await sizes(request.query_params.getlist("note")))
        async with request.form() as form:
            seen.extend(await sizes(form.getlist("note")))
        return Response()

    return Starlette(
        routes=[Route(path, notes, methods=["POST", "PUT", "PATCH"]) for path in PATHS]
    )


def django_notes(request, **parameters):
    seen.extend(
        len(value)
        for given in (request.POST, request.FILES, request.GET)
        for value in given.getlist("note")
    )
    return django_http.HttpResponse()


urlpatterns = [django_urls.path(path[1:], django_notes) for path in (*PATHS, "/i/<i>")]


def on_litestar():
    async def note(request, values):
        values = values if isinstance(values, list) else [values]
        seen.extend(await sizes([*values, *request.query_params.getall("note", [])]))

    @litestar.post("/notes", status_code=200)
    async def notes(request: litestar.Request) -> None:
        await note(request, (await request.form()).getall("note", []))

    @litestar.post("/multipart", status_code=200)
    async def multipart(
        request: litestar.Request,
        data: Annotated[dict, Body(media_type=RequestEncodingType.MULTI_PART)],
    ) -> None:
        await note(request, data.get("note", []))

    @litestar.post("/urlencoded", status_code=200)
    async def urlencoded(
        request: litestar.Request,
        data: Annotated[dict, Body(media_type=RequestEncodingType.URL_ENCODED)],
    ) -> None:
        await note(request, data.get("note", []))

    return litestar.Litestar([notes, multipart, urlencoded], logging_config=None)


@pytest.fixture(autouse=True)
def django_project():
    frameworks.on_django()
    logging.disable()
    with override_settings(ROOT_URLCONF=__name__):
        yield
    logging.disable(logging.NOTSET)


PART = b'Content-Disposition: form-data; name="note"\r\n\r\n' + LONG
NAMES = [
    b"note",
    b"x",
    b"x",
    b"NOTE",
    b"no\\te",
    b"n%6Fte",
    "note".encode("utf-16-le"),
    b"%22note%22",
]
MARKS = [bytes([byte]) for byte in b"\"'\\;=*<>()& \t\r\n\0\x0b\x0c\x1c\x85\xa0,:-+%?#/"]
MARKS += [
    b"\r\n",
    b"\r\n ",
    b'\\"',
    b"\\\\",
    "\u2003".encode(),
    b"\xc2\xa0",
    b"%20",
    b"%26",
    b"%00",
]
IN_BODY = [
    b"--B",
    b"\r\n--B\r\n",
    b"\n--B\n",
    b"--B--",
    b"\r\n--C\r\n",
    PART,
    b"&note=" + LONG,
    b";note=" + LONG,
    LONG,
]
IN_BODY += [
    b"; name=note",
    b'; name="note"',
    b"; name*=utf-8''note",
    b"; name*0=no; name*1=te",
    b'; filename="f"',
]
IN_BODY += [
    b'\r\nContent-Disposition: form-data; name="note"',
    b"\r\nContent-Transfer-Encoding: base64",
    b"\r\n\r\n",
]
IN_TYPE = [
    b"; boundary=C",
    b"; boundary*=utf-8''C",
    b'; x="; boundary=C"',
    b"; charset=utf-16-le",
    b"; charset=utf-7",
    b"C",
]
IN_PATH = [b"/", b"//", b"/api", b"api", b"/x", b"/.", b"/..", b"\n", b" ", b"\t", b";a"]
TYPES = [
    b"multipart/form-data; boundary=B",
    b'multipart/form-data; boundary="B"',
    b"application/x-www-form-urlencoded",
]


def mutated(rng, text, pieces, most):
    for _ in range(rng.randrange(most + 1)):
        edges = [at for at in range(len(text) + 1) if not text[max(at - 1, 0) : at + 1].isalpha()]
        at, piece = rng.choice([0, len(text), *edges]), rng.choice(rng.choice([pieces, MARKS]))
        text = (
            text[:at] + rng.choice([piece, piece, piece, b""]) + text[at + rng.choice([0, 0, 1]) :]
        )
    return text


def random_request(rng):
    def pairs():
        names = rng.choices(NAMES, k=rng.randrange(1, 3))
        return [(name, b"ok" if name == b"note" and rng.random() < 0.7 else LONG) for name in names]

    def urlencoded():
        return b"&".join(b"%b=%b" % pair for pair in pairs())

    content_type, body = rng.choice(TYPES), urlencoded()
    if rng.random() < (0.9 if b"multipart" in content_type else 0.1):
        frame = b"--B\r\nContent-Disposition: form-data; name=%b\r\n\r\n%b\r\n"
        parts = [frame % (rng.choice([b'"%b"', b"%b"]) % name, value) for name, value in pairs()]
        body = b"".join(parts) + b"--B--\r\n"
    if rng.random() < 0.05:
        content_type = b"text/plain; boundary=B"
    root = rng.choice(["", "/api"])
    path = (rng.choice(["", root]) + rng.choice(list(PATHS))).encode()
    body = mutated(rng, body, IN_BODY, 3)
    return split_at_random(body, rng), {
        "path": mutated(rng, path, IN_PATH, rng.choice([0, 0, 2])).decode("utf-8", "replace"),
        "root_path": root,
        "query_string": mutated(rng, urlencoded(), IN_BODY, 2) if rng.random() < 0.2 else b"",
        "headers": {
            "content-type": mutated(rng, content_type, IN_TYPE, rng.choice([0, 0, 2])).decode(
                "latin-1"
            ),
            "content-length": str(len(body)),
        },
    }


@pytest.mark.parametrize("build", [on_starlette, frameworks.on_django, on_litestar])
async def test_no_handler_sees_a_value_over_its_cap(build):
    rng, outcomes, bare = random.Random(build.__name__), Counter(), build()
    guarded = LimitsMiddleware(bare, POLICY)
    for _ in range(ROUNDS):
        chunks, request = random_request(rng)
        seen.clear()
        try:
            status = (await call(guarded, chunks, **request)).status
        except Exception:  # some parsers fail on some of these, which lets no value through
            status = 500
        assert max(seen, default=0) <= CAP, (b"".join(chunks), request)
        outcomes[status, bool(seen)] += 1
    assert min(outcomes[200, True], outcomes[413, False], outcomes[400, False]) > ROUNDS / 100


@pytest.mark.parametrize("wrapped", [False, True])
@pytest.mark.parametrize(
    ("build", "path", "script_name"),
    [
        (frameworks.on_django, "/api/notes", "/api"),
        (on_litestar, "/apinotes", None),
        (on_litestar, "/x/api/notes", None),
    ],
)
async def test_a_path_is_read_as_the_router_reads_it(build, path, script_name, wrapped):
    async def opaque(scope, receive, send):
        await app(scope, receive, send)

    request = {
        "path": path,
        "root_path": "" if script_name else "/api",
        "query_string": b"note=" + LONG,
    }
    with override_settings(FORCE_SCRIPT_NAME=script_name):
        app = build()
        assert (await call(app, **request)).status == 200
        assert (
            await call(LimitsMiddleware(opaque if wrapped else app, POLICY), **request)
        ).status == 413


async def test_one_routers_reading_is_not_forced_on_another():
    app = FastAPI()
    app.post("/x/api/notes")(lambda: 1)
    app.post("/notes")(lambda: 1)
    guarded = LimitsMiddleware(app, route("/notes", max_body=1))
    assert (await call(guarded, b"12", path="/x/api/notes", root_path="/api")).status == 200


def fastapi_with(path):
    app = FastAPI()
    app.post(path)(lambda i: 1)
    app.put(path)(lambda i: 1)
    return app


@pytest.mark.parametrize(
    ("build", "narrow", "wider", "safe"),
    [
        (lambda: fastapi_with("/i/{i}"), "POST /i/{i:int}", r"POST /i/\+1", "POST /i/{i}"),
        (lambda: fastapi_with("/i/{i:path}"), "POST /i/{i}", "POST /i/1/1", "POST /i/{i:path}"),
        (on_starlette, "POST /notes", "PUT /notes", "/notes"),
        (frameworks.on_django, "POST /notes", "PUT /notes", "/notes"),
        (frameworks.on_django, "/i/{i:int}", r"POST /i/\+1", "/i/{i}"),
    ],
)
def test_a_route_that_is_narrower_than_the_apps_is_a_warning(build, narrow, wider, safe):
    with pytest.warns(UserWarning, match=f"narrower than the app's: {wider} reaches"):
        LimitsMiddleware(build(), route(narrow, fields=RULES))
    with warnings.catch_warnings(action="error", category=UserWarning):
        LimitsMiddleware(build(), route(safe, fields=RULES))
        LimitsMiddleware(fastapi_with("/i/{i:int}"), route("POST /i/{i:int}", fields=RULES))


def test_a_custom_verb_after_a_parameter_can_be_guarded():
    policy = route("POST /models/{name}:predict", max_body=1)
    assert send(policy, b"12", request="POST /models/a:predict")[0].status == 413
    assert send(policy, b"12", request="POST /models/a:explain")[0].status == 200


def test_a_django_converter_that_raises_does_not_stop_the_start(monkeypatch):
    app = frameworks.on_django()
    monkeypatch.setattr("django.urls.is_valid_path", {}.__getitem__)
    guarded = LimitsMiddleware(app, route("POST /notes", max_body=1))
    assert asyncio.run(call(guarded, b"12", request="POST /notes")).status == 413
