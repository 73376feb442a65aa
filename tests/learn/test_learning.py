"""record=, and the policy that `limits-middleware learn` makes of it."""

import asyncio
import json
import random
import re
import time
import tracemalloc
from contextlib import asynccontextmanager
from itertools import islice, product
from string import ascii_lowercase

import httpx
import pytest
from fastapi import FastAPI, Request, Response

from benchmarks.servers import asgi, running
from limits_middleware import (
    LimitExceeded,
    LimitsMiddleware,
    Policy,
    PolicyError,
    Rule,
    limits,
    protect,
)
from limits_middleware.cli.main import main
from tests.support.harness import Spy, call, dumps, route

JSON = {"content-type": "application/json"}


def service():
    app, api = FastAPI(), FastAPI()

    @api.post("/users/{name}/notes")
    @api.post("/users/me/notes")
    @api.post("/search")
    async def take(request: Request):
        return Response(status_code=400 if b"bad" in await request.body() else 200)

    app.mount("/api", api)
    return app


@asynccontextmanager
async def recording(app):
    """Runs the app's lifespan, at whose end the sizes are saved."""
    inbox, outbox = asyncio.Queue(), asyncio.Queue()
    task = asyncio.create_task(app({"type": "lifespan"}, inbox.get, outbox.put))
    await inbox.put({"type": "lifespan.startup"})
    await outbox.get()

    async def post(value, path="/api/search", client=1, headers=JSON):
        body = value if isinstance(value, bytes | list) else dumps(value)
        return await call(
            app, body, request=f"POST {path}", headers=headers, client=(f"10.0.0.{client}", 1)
        )

    yield post
    await inbox.put({"type": "lifespan.shutdown"})
    await task


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "sizes"


@pytest.fixture
def recorded(folder):
    def start(**settings):
        return recording(
            LimitsMiddleware(service(), Policy(mode="report", **settings), record=folder)
        )

    return start


@pytest.fixture
def learn(folder, capsys):
    def learn():
        assert main(["learn", str(folder)]) == 0
        (path := folder.with_name("limits.toml")).write_text(text := capsys.readouterr().out)
        return Policy.from_toml(path), text

    return learn


def admits(policy, value, path="/api/search", **options):
    try:
        policy.check(f"POST {path}", value, **options)
    except LimitExceeded:
        return False
    return True


def text(rng, typical):
    return "".join(rng.choices("aé ", k=1 + int(typical * rng.lognormvariate(0, 1))))


def varied(rng):
    if rng.random() < 0.2:
        return f"/api/search?q={'x' * rng.randrange(99)}", {
            "words": [text(rng, 5)] * rng.randrange(9)
        }
    note = {
        "lang": rng.choice(["en", "fr"]),
        "text": text(rng, 400),
        "content": rng.choice([text(rng, 50), [{"part": text(rng, 90)}] * rng.randrange(40)]),
        "by_user": {f"user-{rng.randrange(90)}": text(rng, 300) for _ in range(rng.randrange(4))},
    }
    return f"/api/users/u{rng.randrange(999)}/notes", note | (
        {"rare": text(rng, 20)} if rng.random() < 0.01 else {}
    )


@pytest.mark.parametrize("clients", [1, 50])
@pytest.mark.parametrize("with_protect", [False, True])
async def test_the_learned_policy_fits_the_traffic(folder, learn, clients, with_protect):
    rng, report = random.Random(clients), Policy(mode="report")
    past = [varied(rng) for _ in range(2000)]
    async with recording(
        (protect if with_protect else LimitsMiddleware)(service(), report, record=folder)
    ) as post:
        for path, value in past:
            await post(value, path, rng.randrange(clients))
    policy, written = learn()
    fresh = [varied(rng) for _ in range(2000)]
    assert sum(admits(policy, value, path) for path, value in fresh) >= 1998

    notes, path = [value for _, value in past if "text" in value], "/api/users/7/notes"
    # Each field is refused by a cap of its own, not by that of the body.
    policy = policy.merge(Policy.from_toml(own(folder, 'max_body = "1 GiB"\nmax_values = 9999999')))
    for key in ("lang", "text", "content", "rare"):
        largest = max(len(n[key].encode()) for n in notes if isinstance(n.get(key), str))
        assert not admits(policy, {key: "x" * 100 * largest}, path), key
    largest = max(len(value.encode()) for note in notes for value in note["by_user"].values())
    assert admits(policy, {"by_user": {"anyone": "x" * largest}}, path)
    for value in (
        {"by_user": {"anyone": "x" * 100 * largest}},
        {"by_user": dict.fromkeys(map(str, range(300)))},
        {"content": [{}] * 3900},
        {"unseen": "x" * 2000},
        {"unseen": [0] * 2000},
    ):
        assert not admits(policy, value, path)
    assert not admits(policy, {}, f"/api/search?q={'x' * 9800}")
    assert admits(policy, {"unseen": "x" * 2000}, "/api/users/me/notes")
    assert not admits(policy, {"unseen": [0] * 4000}, "/api/users/me/notes")
    assert "/api/users/me/notes (0)" in written
    samples = re.search(r'{name}/notes"  # ([\d,]+) samples', written)[1]
    assert 200 < int(samples.replace(",", "")) <= len(notes), "a slow machine looks at fewer"
    assert len(written.splitlines()) < 45
    assert "user-" not in written + (folder / "sizes-1.json").read_text()


def own(folder, settings):
    (path := folder.with_name("own.toml")).write_text(
        f'[[route]]\nmatch = "/{{any:path}}"\n{settings}'
    )
    return path


async def test_only_sizes_of_accepted_requests_and_recurring_keys_are_kept(recorded, folder, learn):
    async with recorded() as post:
        for number in range(40):
            await post(
                {"text": "private", "ann@example.com": 1, f"once_{number}": 1},
                "/api/users/ann/notes",
            )
            await post({"text": "bad" * 9999, "rejected": 1}, "/api/users/ann/notes")
    saved = (folder / "sizes-1.json").read_text()
    assert "text" in saved
    assert [
        word for word in ("private", "ann", "once", "rejected", "10.0.0") if word in saved
    ] == []
    assert not admits(learn()[0], {"text": "x" * 700}, "/api/users/bob/notes")


@pytest.mark.parametrize(("clients", "repeats"), [(1, 1), (2, 20), (9, 20)])
async def test_one_clients_outlier_sets_no_cap(recorded, learn, clients, repeats):
    async with recorded() as post:
        for number in range(300):
            await post({"text": "x" * number}, client=number % clients)
        for _ in range(repeats):
            await post({"text": "x" * 99_000, "own": "x" * 99_000}, client=0)
    policy, written = learn()
    assert "text reached 99,000" in written
    assert [admits(policy, {key: "x" * 9000}) for key in ("text", "own")] == [False, False]


async def test_learning_loosens_no_rule_and_takes_nothing_for_what_it_is_not(folder, learn):
    own = route("POST /api/search", fields={"params.a": Rule(max_bytes=100)})
    upload = {"content-type": "application/octet-stream"}
    async with recording(LimitsMiddleware(service(), own, record=folder)) as post:
        for _ in range(40):
            await post(
                {"jsonrpc": "2.0", "params": {"a": "x" * 90}}, "/api/search?a=1&sk_live_token"
            )
            await post({"a": 1}, "/api/users/me/notes", headers=upload)
    merged = own.merge(learn()[0])
    assert [admits(merged, {"params": {"a": "x" * size}}) for size in (100, 101)] == [True, False]
    assert admits(merged, b"\x89PNG", "/api/users/me/notes")
    assert "sk_live" not in (folder / "sizes-1.json").read_text()


async def test_learning_loosens_no_setting(recorded, learn):
    own = {"max_body": 8192, "max_values": 100, "max_string_bytes": 3000, "max_key_bytes": 20}
    async with recorded(**own) as post:
        for _ in range(40):
            await post({"text": "x" * 2500, "n": [0] * 50})
    policy = learn()[0]
    assert admits(policy, {"text": "x" * 3000, "n": [0] * 97})
    for value in ({"text": "x" * 3001}, {"n": [0] * 99}, {"k" * 21: 0}, b"{}" + b" " * 8191):
        assert not admits(policy, value)
    assert not admits(policy, b" " * 8193, "/elsewhere")


async def test_what_two_clients_send_is_no_outlier(recorded, learn):
    async with recorded() as post:
        for number in range(300):
            await post({"text": "x" * (99_000 if number < 2 else number)}, client=number % 9)
    assert admits(learn()[0], {"text": "x" * 99_000})


async def test_it_survives_a_restart_and_says_when_there_is_too_little(recorded, folder, learn):
    for said in ("Too little traffic to learn from", "Learned from 40 requests"):
        async with recorded() as post:
            for _ in range(20):
                await post({"text": "x"})
        assert said in learn()[1]
    assert len([*folder.glob("*.json")]) == 1


async def test_a_damaged_file_is_named_and_kept(recorded, folder, capsys):
    folder.mkdir()
    (folder / "sizes-1.json").write_text("{")
    async with recorded() as post:
        await post({})
    assert (main(["learn", str(folder)]), (folder / "sizes-1.json").read_text()) == (2, "{")
    assert "sizes-1.json is damaged" in capsys.readouterr().err
    with pytest.raises(PolicyError, match="can't write to"):
        LimitsMiddleware(Spy(), record=folder / "sizes-1.json")


async def test_forms_lines_and_tools(recorded, learn):
    upload = httpx.Request("POST", "http://a", data={"note": "hi"}, files={"file": b"x" * 9000})
    form, lines = (
        {"content-type": upload.headers["content-type"]},
        {"content-type": "application/jsonl"},
    )
    tool = {"name": "save", "arguments": {"text": "x" * 9000}}
    async with recorded() as post:
        for _ in range(40):
            await post(upload.read(), headers=form)
            await post([b'{"a": "x"}\n', b"{}"], "/api/users/me/notes", headers=lines)
            await post(
                {"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": tool},
                "/api/users/1/notes",
            )
    policy, _ = learn()
    assert admits(policy, upload.read(), headers=form)
    assert not admits(policy, upload.read().replace(b"hi", b"x" * 200), headers=form)
    assert [
        admits(policy, b'{}\n{"a": "%b"}' % (b"x" * n), "/api/users/me/notes") for n in (1, 100)
    ] == [True, False]
    assert [
        admits(policy, {key: "x" * 9000}, "/api/users/1/notes", tool="save")
        for key in ("text", "new")
    ] == [True, False]


async def test_its_files_and_memory_are_bounded(recorded, folder, learn):
    small = {limits.MAX_RECORDED_PATHS.name: 100, limits.RECORD_MEMORY.name: "1 MiB"}
    async with recorded(limits=small) as post:
        for number in range(300):
            await post({f"a{number // 3}": {f"b{n}": {"c": "x" * 500} for n in range(20)}})
        for client in (1, 2):
            await post(dumps([[]] * 150_000), "/api/users/1/notes", client)
    saved = (folder / "sizes-1.json").read_text()
    assert saved.count('"samples"') <= 110
    assert "unread" in json.loads(saved)["routes"]["POST /api/users/{name}/notes"]["whole"]["sizes"]
    assert admits(learn()[0], {"a99": {"b1": {"c": "x" * 500}}})


async def test_it_samples_but_looks_at_the_largest_body(recorded, learn, monkeypatch):
    monkeypatch.setattr("limits_middleware.learn.recorder._CPU_SAVED_UP", 0.2)
    async with recorded() as post:
        for _ in range(1000):
            await post({"rows": [0] * 900})
        for client, size in ((1, 80_000), (2, 99_000)):
            await post({"text": "x" * size}, client=client)
    policy, written = learn()
    assert int(written.split()[3].replace(",", "")) < 900
    assert admits(policy, {"text": "x" * 99_000})


async def test_an_app_without_routes_has_ids_taken_out_of_its_paths(folder, learn):
    app = LimitsMiddleware(Spy(), Policy(mode="report"), record=folder)
    for number in range(40):
        await call(app, b'{"a": "x"}', request=f"POST /v1/users/{number}")
        await call(app, request=f"GET /v1/users/{number}")
        await call(app, b"{}", request=f"POST /{'x' * (number % 20 + 1)}")
    app.app.recorder.close()
    assert [route.match for route in learn()[0].routes] == ["POST /v1/users/{p3}"]


async def test_one_off_paths_do_not_crowd_out_a_route_and_audit_reads_the_recording(
    folder, learn, capsys
):
    app = LimitsMiddleware(Spy(), Policy(mode="report"), record=folder)
    for name in map("".join, islice(product(ascii_lowercase, repeat=3), 5000)):
        await call(app, b'{"a": "x"}', request=f"POST /{name}")
    for _ in range(100):
        await call(app, b'{"a": "x"}', request="POST /orders?_sort=id")
    app.app.recorder.close()
    policy, _ = learn()
    assert [route.match for route in policy.routes] == ["POST /orders"]
    assert admits(policy, {}, f"/orders?_next={'x' * 300}"), "what was never seen has room"
    assert main(["audit", str(folder.with_name("limits.toml")), str(folder)]) == 0
    assert "2 of 2 fields" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("body", "label", "size"),
    [
        (b"a=" + b"%D0%B0" * 500_000, "application/x-www-form-urlencoded", 1_000_000),
        (dumps({"a": "é" * 9000, "b": ["xy"] * 20_000}), "application/json", 18_000),
    ],
    ids=["a form", "JSON"],
)
async def test_a_body_is_measured_without_being_parsed(folder, body, label, size):
    app = LimitsMiddleware(service(), Policy(mode="report"), record=folder)
    await call(app, b"{}", request="POST /api/search")
    tracemalloc.start()
    await call(app, body, request="POST /api/search", headers={"content-type": label})
    app.app.recorder.close()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    whole = json.loads((folder / "sizes-1.json").read_text())["routes"]["POST /api/search"]["whole"]
    assert whole["sizes"]["string"]["bins"] == [[1, size]]
    assert peak < 3 * len(body) + 300_000


def test_workers_share_a_folder(tmp_path, folder, learn):
    (tmp_path / "main.py").write_text(
        "from fastapi import FastAPI\nfrom limits_middleware import protect\nimport os\n"
        "app = protect(FastAPI(), record='sizes')\n"
        "@app.post('/x')\ndef x(body: dict): return os.getpid()\n"
    )
    with running(asgi("uvicorn", "main:app", "--workers", "2"), cwd=tmp_path) as server:
        workers, deadline = [], time.monotonic() + 30
        with httpx.Client(headers={"connection": "close"}) as client:
            while (len(workers) < 40 or len(set(workers)) < 2) and time.monotonic() < deadline:
                workers.append(client.post(f"{server.url}/x", json={"text": "x"}).json())
                time.sleep(0.02)
    assert len([*folder.glob("*.json")]) == 2
    assert f"Learned from {len(workers):,} requests" in learn()[1]


async def test_calls_without_arguments_and_blank_lines_are_learned_from(recorded, learn):
    async with recorded() as post:
        for _ in range(40):
            await post({"jsonrpc": "2.0", "id": 1, "method": "ping"})
            await post(
                b"\n\n", "/api/users/me/notes", headers={"content-type": "application/jsonl"}
            )
    assert {route.settings["format"] for route in learn()[0].routes} == {"jsonrpc", "jsonl"}


async def test_learning_loosens_no_cap_on_a_form_or_a_query(folder, learn):
    own = route("POST /api/search", max_part_bytes=100, query={"*": Rule(max_bytes=100)})
    form = {"content-type": "application/x-www-form-urlencoded"}
    async with recording(LimitsMiddleware(service(), own, record=folder)) as post:
        for _ in range(40):
            await post(b"a=" + b"x" * 90, f"/api/search?q={'x' * 90}", headers=form)
    policy = learn()[0]
    for size in (100, 101):
        text = "x" * size
        for name in ("a", "new"):
            assert admits(policy, f"{name}={text}".encode(), headers=form) == (size == 100)
        assert admits(policy, b"", f"/api/search?new={text}") == (size == 100)
