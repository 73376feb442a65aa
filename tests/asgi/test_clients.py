"""Who counts as one client."""

import anyio
import pytest

from limits_middleware import LimitsMiddleware, Policy
from tests.support.guarded import Guarded, flood
from tests.support.harness import Spy, call, send


def by_name(scope):
    return scope["user"]


@pytest.mark.parametrize(
    ("client", "first", "same", "other"),
    [
        ("address", ("10.0.0.1", 1), ("10.0.0.1", 2), ("10.0.0.2", 1)),
        ("address", ("10.0.0.1", 1), ("::ffff:10.0.0.1", 1), ("::ffff:10.0.0.2", 1)),
        ("address", ("10.0.0.1", 1), ("64:ff9b::a00:1", 1), ("64:ff9b::a00:2", 1)),
        ("address", ("10.0.0.1", 1), ("64:ff9b:1::a00:1", 1), ("64:ff9b:1::a00:2", 1)),
        ("address", ("10.0.0.1", 1), ("::10.0.0.1", 1), ("::10.0.0.2", 1)),
        ("address", ("10.0.0.1", 1), ("2002:a00:1:7::1", 1), ("2002:a00:2:7::1", 1)),
        ("address", ("10.0.0.1", 1), ("2001:0:1:1::f5ff:fffe", 1), ("2001:0:1:1::f5ff:fffd", 1)),
        ("address", ("2001:db8::1", 1), ("2001:DB8:0:0:f::%eth0", 1), ("2001:db8:0:1::1", 1)),
        ("address", None, None, ("no:address", 1)),
        (
            " Header: X-Api-Key",
            {"x-api-key": "SECRET"},
            {"X-API-Key": "SECRET"},
            {"x-api-key": "b"},
        ),
        ("header:X-Api-Key", {}, {"x-api-key": ""}, {"x-api-key": "127.0.0.1"}),
        (by_name, "ann", "ann", "b"),
    ],
)
async def test_who_counts_as_one_client(client, first, same, other, caplog):
    def options(who):
        return {{dict: "headers", str: "user"}.get(type(who), "client"): who}

    guarded = Guarded(client=client, max_concurrent_per_client=1)
    async with anyio.create_task_group() as tasks:
        await flood(guarded, tasks, 1, b"", "first", **options(first))
        answer = await call(guarded.app, **options(same))
        await flood(guarded, tasks, 1, b"", "other", **options(other))
        guarded.spy.gate.set()
    assert (answer.status, answer.headers["retry-after"]) == (429, "1")
    assert answer.json["detail"] == "This client has more than 1 request at once."
    assert guarded.running == ["first0", "other0"]
    assert "SECRET" not in caplog.text + answer.body.decode()


def test_a_client_function_that_raises_is_logged_and_the_address_applies(caplog):
    assert send(Policy(client=by_name), b"{}")[0].status == 200
    assert "the client function failed" in caplog.text


def test_a_failure_that_quotes_an_identity_is_logged_without_it(caplog):
    policy = Policy(client=lambda scope: {}[scope["user"]])
    assert send(policy, b"{}", user="sec".upper() + "RET")[0].status == 200
    assert "the client function failed" in caplog.text
    assert "SECRET" not in caplog.text


def test_a_peer_without_a_host():
    assert send(Policy(), b"{}", client=(None, 0))[0].status == 200


@pytest.mark.parametrize(("peer", "lines"), [("10.0.0.2", 1), ("192.168.7.7", 0), ("8.8.8.8", 0)])
async def test_a_proxy_that_is_not_trusted_is_logged_once(peer, lines, caplog):
    app = LimitsMiddleware(Spy())
    for _ in range(250):
        await call(app, headers={"x-forwarded-for": "192.168.7.7"}, client=(peer, 1))
    assert caplog.text.count("--forwarded-allow-ips") == lines
