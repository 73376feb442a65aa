"""Record, learn, audit and enforce, on Django with REST Framework."""

import json
import os
import subprocess

import httpx

from benchmarks.servers import ROOT, asgi, running
from limits_middleware import Policy
from tests.support.demo import until
from tests.support.harness import COMMAND

APP = "tests.support.django_project:app"


def saved(folder):
    routes = (json.loads(file.read_text())["routes"] for file in folder.glob("*.json"))
    return sum(route["whole"]["samples"] for found in routes for route in found.values())


def test_every_step(tmp_path):
    def command(*arguments):
        env = os.environ | {"SIZES": str(sizes)}
        return subprocess.check_output([*COMMAND, *arguments], cwd=ROOT, env=env, text=True)

    sizes, file, note = tmp_path / "sizes", tmp_path / "limits.toml", {"text": "x" * 200}
    with (
        running(asgi("uvicorn", APP), {"SIZES": str(sizes)}) as server,
        httpx.Client(base_url=server.url) as client,
    ):
        for number in range(32):
            client.post("/api/notes/", json=note)
            client.post("/api/notes/", data=note, files={"file": b"x" * 9000})
            client.patch(f"/api/notes/{number}/", json=note)
            client.post(f"/articles/a-{'b' * number}/", json=note)
        until(lambda: saved(sizes) == 4 * 32)  # Django has no shutdown at which to save.
    file.write_text(command("learn", sizes))
    formats = {
        route.matches[0]: route.settings["format"] for route in Policy.from_toml(file).routes
    }
    assert formats.keys() == {"/api/notes", "/api/notes/{pk}", "/articles/{slug}"}
    assert formats["/api/notes"] == ("json", "form")
    assert "(100%)" in command("audit", file, APP)

    long = {"text": "x" * 5000}
    with (
        running(asgi("uvicorn", APP), {"POLICY": str(file)}) as server,
        httpx.Client(base_url=server.url) as client,
    ):
        assert "Warning" not in server.log
        for method, path in (
            ("POST", "/api/notes/"),
            ("POST", "/api/notes.json"),
            ("PUT", "/api/notes/7/"),
            ("PATCH", "/api/notes/7.json"),
            ("POST", "/articles/new/"),
        ):
            for body, status in ((note, 200), (long, 413)):
                as_form = {"files": {"text": (None, body["text"])}}
                sent = (client.request(method, path, **how) for how in ({"json": body}, as_form))
                assert [answer.status_code for answer in sent] == [status, status], (method, path)
