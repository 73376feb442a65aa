"""Plans and reloading: several policies, under one budget."""

import signal
import sys
import time

import anyio
import httpx
import pytest

from benchmarks.servers import running
from limits_middleware import LimitsMiddleware, Policy
from tests.support.guarded import LARGE, until
from tests.support.harness import Spy, call


async def test_each_request_gets_its_plan_under_one_budget(caplog):
    spy, plans = (
        Spy(anyio.Event()),
        {"pro": Policy(budget="1 GiB", max_wait=0), "wrong": "pro", "free": None},
    )
    app = LimitsMiddleware(
        spy, Policy(max_body=1, budget="6 MiB"), policy_for=lambda scope: plans[scope["plan"]]
    )
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(lambda: call(app, LARGE, plan="pro"))
        await until(lambda: spy.calls)
        assert (await call(app, LARGE, plan="pro")).json["rule"] == "budget"
        for plan in ("free", "wrong", "unknown"):
            assert (await call(app, b"12", plan=plan)).json["rule"] == "max_body"
        spy.gate.set()
    assert "policy_for failed" in caplog.text
    assert "and not a Policy" in caplog.text
    with pytest.raises(TypeError, match="policy_for must be a function"):
        LimitsMiddleware(spy, policy_for="pro")


async def test_a_new_policy_spares_requests_in_flight_and_keeps_their_seats():
    spy, answers = Spy(anyio.Event()), []
    app = LimitsMiddleware(spy, Policy(max_concurrent=1))

    async def slow():
        answers.append(await call(app, [b"12", 0.1, b"34"]))

    async with anyio.create_task_group() as tasks:
        tasks.start_soon(slow)
        await anyio.sleep(0.01)
        app.policy = new = Policy(max_body=1, max_concurrent=1, max_wait=0)
        await until(lambda: spy.calls)
        assert [(await call(app, body)).json["rule"] for body in (b"12", b"1")] == [
            "max_body",
            "max_concurrent",
        ]
        spy.gate.set()
    assert (answers[0].status, spy.body, app.policy) == (200, b"1234", new)
    with pytest.raises(TypeError, match="must be a Policy"):
        app.policy = "limits.toml"
    with pytest.warns(UserWarning, match="budget keeps its first value"):
        app.policy = Policy(budget=1)


def test_serve_reloads_on_sighup_and_keeps_the_old_policy_if_the_new_one_is_wrong(tmp_path):
    def reload(text, logged):
        policy.write_text(text)
        server.process.send_signal(signal.SIGHUP)
        deadline = time.monotonic() + 10
        while logged not in server.log:
            assert time.monotonic() < deadline, server.log
            time.sleep(0.02)
        return httpx.post(f"{server.url}/echo", content=b"123").status_code

    (policy := tmp_path / "limits.toml").write_text("max_body = 9")
    (tmp_path / "main.py").write_text("from starlette.responses import Response\napp = Response()")
    command = [sys.executable, "-m", "limits_middleware.cli.main", "serve", "main:app"]
    with running([*command, "--policy", policy, "--port", "{port}"], cwd=tmp_path) as server:
        assert "scanner is loaded" in server.log
        assert httpx.post(f"{server.url}/echo", content=b"123").status_code == 200
        assert reload("max_body = 2", "Reloaded") == 413
        assert reload("max_bdy = 9", "Did you mean 'max_body'") == 413
