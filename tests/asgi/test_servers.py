"""Real clients against real servers."""

import json
import os
import random
import signal
import socket
import subprocess
import threading
import time
import urllib.error
import urllib.request

import httpx
import openai
import pytest
import requests
from websockets.exceptions import ConnectionClosed, InvalidStatus
from websockets.sync.client import connect

from benchmarks.servers import asgi, running
from tests.support.frameworks import digest

HUGE = b"x" * (50 * 2**20)
SERVERS = {
    "uvicorn": asgi("uvicorn", "tests.support.served:fastapi_app"),
    "uvicorn h11": asgi(
        "uvicorn", "tests.support.served:fastapi_app", "--http", "h11", "--loop", "asyncio"
    ),
    "granian": asgi("granian", "tests.support.served:fastapi_app"),
    "granian rust": asgi("granian", "tests.support.served:fastapi_app", "--task-impl", "rust"),
    "hypercorn": asgi("hypercorn", "tests.support.served:fastapi_app"),
    "hypercorn trio": asgi("hypercorn", "tests.support.served:fastapi_app", "-k", "trio"),
}


@pytest.fixture(scope="module", params=SERVERS)
def server(request):
    with running(SERVERS[request.param]) as started:
        yield started


def curl(*arguments, body=None):
    command = ["curl", "--silent", "--show-error", "--max-time", "30", *map(str, arguments)]
    done = subprocess.run(command, input=body, capture_output=True, check=False)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def pieces():
    return (HUGE[: 2**20] for _ in range(50))


async def test_every_client_reads_the_413_for_a_huge_body(server):
    url, problems = f"{server.url}/ignore", []

    async def async_pieces():
        for piece in pieces():
            yield piece

    problems += [httpx.post(url, content=body).json() for body in (HUGE, pieces())]
    async with httpx.AsyncClient() as client:
        problems += [(await client.post(url, content=b)).json() for b in (HUGE, async_pieces())]
    with pytest.raises(urllib.error.HTTPError) as caught:
        urllib.request.urlopen(url, HUGE, timeout=30)
    with caught.value as answer:
        problems.append(json.load(answer))
    for flags in ([], ["-H", "Expect:"], ["-H", "Transfer-Encoding: chunked"]):
        problems.append(curl(url, "--data-binary", "@-", *flags, body=HUGE))
    assert [(p["status"], p["limit"]) for p in problems] == [(413, "DEFAULT_MAX_BODY")] * 8
    assert "Traceback" not in server.log


def test_the_413_arrives_even_if_the_server_is_paused_while_it_discards_the_body(server):
    def pieces_with_a_pause():
        yield from [HUGE[: 2**20]] * 30
        time.sleep(0.1)  # The server has caught up, and is waiting for more.
        os.killpg(server.process.pid, signal.SIGSTOP)
        threading.Timer(1.3, os.killpg, [server.process.pid, signal.SIGCONT]).start()
        yield from [HUGE[: 2**20]] * 30

    with pytest.raises(urllib.error.HTTPError) as caught:
        urllib.request.urlopen(f"{server.url}/ignore", pieces_with_a_pause(), timeout=30)
    with caught.value as answer:
        assert json.load(answer)["rule"] == "max_body"


def test_a_client_that_expects_continue_reads_the_413_whether_or_not_it_waits(server):
    request = urllib.request.Request(f"{server.url}/ignore", HUGE, {"Expect": "100-continue"})
    for _ in range(3):
        with pytest.raises(urllib.error.HTTPError) as caught:
            urllib.request.urlopen(request, timeout=30)  # it sends without waiting
        with caught.value as answer:
            assert json.load(answer)["rule"] == "max_body"


def test_daphne_closes_a_websocket_with_a_code_that_it_allows():
    with (
        running(asgi("daphne", "tests.support.served:fastapi_app")) as server,
        websocket(server, "raw") as peer,
    ):
        peer.send("12345")
        with pytest.raises(ConnectionClosed) as caught:
            peer.recv(5)
        assert caught.value.rcvd.code == 4009
        assert "Traceback" not in server.log


def test_http2_delivers_the_refusal_and_spares_the_connection(server):
    if "uvicorn" in server.process.args:
        pytest.skip("uvicorn speaks HTTP/1 only")
    with httpx.Client(http1=False, http2=True, base_url=server.url) as client:
        for body in (HUGE[: 12 * 2**20], b'{"t":"%b"}' % HUGE[: 2**20]):
            answer = client.post("/echo", content=body)
            assert (answer.http_version, answer.status_code) == ("HTTP/2", 413)
            assert client.post("/echo", json={"n": 9}).json() == {"n": 5}
    flags = ["--http2-prior-knowledge", "--data-binary", "@-"]
    assert curl(f"{server.url}/echo", *flags, body=HUGE)["status"] == 413


def test_a_stalled_body_is_cut_but_a_stream_is_not(server):
    with socket.create_connection(("127.0.0.1", server.port), timeout=5) as stalled:
        stalled.sendall(b"POST /echo HTTP/1.1\r\nHost: a\r\nContent-Length: 8\r\n\r\n{")
        assert stalled.makefile("rb").read().startswith(b"HTTP/1.1 408")
    assert httpx.post(f"{server.url}/sse").text.count("data:") == 3


def test_a_client_that_leaves_mid_body_leaves_no_trace(server):
    before = server.log
    with socket.create_connection(("127.0.0.1", server.port)) as leaver:
        leaver.sendall(b"POST /ignore HTTP/1.1\r\nHost: a\r\nContent-Length: 8\r\n\r\n{")
        time.sleep(0.1)
    time.sleep(0.1)
    assert httpx.post(f"{server.url}/ignore").status_code == 200
    assert "limits_middleware" not in server.log.removeprefix(before)
    assert "Traceback" not in server.log.removeprefix(before)


async def test_the_openai_client_shows_our_message(server):
    def ask(client, size):
        return client.chat.completions.create(
            model="m", messages=[{"role": "user", "content": "x" * size}]
        )

    options = {"base_url": f"{server.url}/v1", "api_key": "unused"}
    with openai.OpenAI(**options) as client:
        with pytest.raises(openai.APIStatusError, match=r"content is larger than 1 MiB") as caught:
            ask(client, 2**20 + 1)
        assert (caught.value.code, caught.value.param) == ("MAX_FACT_BYTES", "messages[0].content")
        assert ask(client, 2**20).choices[0].message.content == "hi"
    async with openai.AsyncOpenAI(**options) as client:
        with pytest.raises(openai.APIStatusError, match="DEFAULT_MAX_BODY"):
            await ask(client, 30_000_000)
        assert (await ask(client, 1)).choices[0].message.content == "hi"


def websocket(server, path):
    return connect(f"ws://127.0.0.1:{server.port}/ws/{path}", proxy=None)


@pytest.mark.parametrize(
    ("path", "fine", "wrong", "code", "reason"),
    [
        ("raw", "éé", "ééé", 1009, "max_body"),
        ("raw", b"1234", b"12345", 1009, "max_body"),
        ("json", '{"t":"éé"}', '{"t":[]}', 1008, "shape"),
        ("json", b'{"t":"1"}', b'{"t":', 1007, "malformed"),
        ("json", '{"t":"1"}', "{}", 1009, "max_bytes"),  # the handler's own LimitExceeded
    ],
)
def test_a_websocket_is_closed_with_a_reason(server, path, fine, wrong, code, reason):
    with websocket(server, path) as peer:
        peer.send(fine)
        assert peer.recv(5) == fine
        peer.send(wrong)
        with pytest.raises(ConnectionClosed) as caught:
            peer.recv(5)
    assert (caught.value.rcvd.code, caught.value.rcvd.reason.partition(":")[0]) == (code, reason)
    assert wrong == "{}" or httpx.get(f"{server.url}/closes").json()[-1] == code


def test_jsonrpc_on_a_websocket_replies_and_stays_open(server):
    with websocket(server, "rpc") as peer:
        for text in ("12345", "x" * 2000):
            peer.send(json.dumps({"method": "m", "params": {"t": text}, "id": 3}))
            reply = json.loads(peer.recv(5))
            assert (reply["id"], reply["error"]["code"]) == (3, -32602)
        peer.send('{"method":"m","params":{"n":9}}')
        assert peer.recv(5) == '{"method":"m","params":{"n":5}}'


def test_websocket_queries_and_report_mode(server):
    with pytest.raises(InvalidStatus) as caught:
        websocket(server, "raw?q=12")
    assert caught.value.response.status_code in (403, 413)
    with websocket(server, "report") as peer:
        for text in ('{"t":"12345"}', '{"n":9}'):
            peer.send(text)
            assert peer.recv(5) == text


def test_a_response_that_has_begun_is_aborted(server):
    def slowly(*chunks):
        for chunk in chunks:
            yield chunk
            time.sleep(0.1)

    assert httpx.post(f"{server.url}/duplex/", content=slowly(b"1234", b"5678")).text == "12345678"
    with pytest.raises(httpx.TransportError) as caught:
        httpx.post(f"{server.url}/duplex/", content=slowly(b"1234", b"56789"))
    assert not isinstance(caught.value, httpx.TimeoutException)


@pytest.mark.parametrize("app", ["fastapi_app", "django_app"])
def test_uploads_arrive_unchanged(app, tmp_path):
    data = random.Random(0).randbytes(3 * 2**20)
    (tmp_path / "é.bin").write_bytes(data)
    with running(asgi("uvicorn", f"tests.support.served:{app}")) as server:
        url = f"{server.url}/upload"
        for note, expected in (("éé", ["éé", digest(data)]), ("12345", "/note")):
            form = {"data": {"note": note}, "files": {"file": ("é.bin", data)}}
            answers = [httpx.post(url, **form).json(), requests.post(url, **form).json()]
            answers.append(curl(url, "-F", f"note={note}", "-F", f"file=@{tmp_path}/é.bin"))
            assert [a["pointer"] if isinstance(a, dict) else a for a in answers] == [expected] * 3
