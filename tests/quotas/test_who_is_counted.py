"""Which client a request is counted for, and which requests a policy-wide quota leaves alone."""

from ipaddress import ip_address
from types import SimpleNamespace
from unittest.mock import patch

import pytest
from fastapi import Depends, FastAPI, Header, Request
from fastapi.testclient import TestClient
from starlette.authentication import UnauthenticatedUser

from limits_middleware import LimitsMiddleware, Policy, RoutePolicy, protect
from tests.support.harness import Spy, call


def client_of(policy, *paths):
    app = protect(FastAPI(), policy)
    for path in paths or ["/"]:
        app.get(path)(lambda: "ok")
    return TestClient(app, raise_server_exceptions=False)


class ObjectId:
    def __init__(self, text):
        self.text = text

    def __str__(self):
        return self.text


@pytest.mark.parametrize("as_dependency", [True, False])
@pytest.mark.parametrize(
    "user",
    [
        lambda name: SimpleNamespace(username=name),
        lambda name: SimpleNamespace(id=None, email=name),
        lambda name: SimpleNamespace(id=ObjectId(name)),
        lambda name: {"sub": name, "email": "shared"},
    ],
)
def test_a_user_is_named_by_the_first_field_that_it_has(user, as_dependency):
    async def dependency(name: str = Header()):
        return user(name)

    def function(scope):
        return user(Request(scope).headers["name"])

    http = client_of(
        Policy(quota="1/day", client=Depends(dependency) if as_dependency else function)
    )
    names = ["ann", "ann", "bob"]
    assert [http.get("/", headers={"name": name}).status_code for name in names] == [200, 429, 200]


@pytest.mark.parametrize("user", [object(), {"name": "ann"}, SimpleNamespace(id=object())])
def test_one_that_cannot_be_named_is_an_error_and_never_the_address(user):
    app = client_of(Policy(quota="1/day", client=Depends(lambda: user))).app
    for _ in range(2):
        with pytest.raises(TypeError, match="no id, username, sub or email"):
            TestClient(app).get("/")


def test_a_user_who_has_not_logged_in_is_an_address():
    http = client_of(Policy(quota="1/day", client=lambda scope: UnauthenticatedUser()))
    assert [http.get("/").status_code for _ in range(2)] == [200, 429]


@pytest.mark.parametrize("as_dependency", [True, False])
def test_a_probe_uses_no_policy_wide_quota_and_runs_no_lookup(as_dependency):
    def lookup():
        lookups.append(None)
        return "ann"

    lookups = []
    client = Depends(lookup) if as_dependency else lambda scope: lookup()
    policy = Policy([RoutePolicy("GET /ping", quota="1/day")], quota="1/day", client=client)
    http = client_of(policy, "/", "/healthz", "/ping")
    assert [http.get("/healthz").status_code for _ in range(3)] == [200] * 3
    assert lookups == []
    paths = ["/", "/", "/healthz", "/ping", "/ping"]
    assert [http.get(path).status_code for path in paths] == [200, 429, 200, 200, 429]
    assert len(lookups) == 4


def test_under_a_preset_tokens_hold_back_only_the_routes_that_use_them():
    http = client_of(Policy.preset("openai", quota="100 tokens/month"), "/items")

    @http.app.post("/v1/chat/completions")
    def chat():
        return {"usage": {"total_tokens": 20}}

    @http.app.post("/summary")
    def summarize(request: Request):
        request.scope["limits"].settle(tokens=80)

    assert http.post("/v1/chat/completions/", json={"max_tokens": 50}).status_code == 200
    assert [http.post("/summary").status_code for _ in range(2)] == [200, 429]
    assert http.post("/v1/chat/completions", json={}).status_code == 429
    assert http.get("/items").status_code == 200


@pytest.mark.parametrize("address", ["2001:db8::7", "10.0.0.7"])
async def test_the_name_that_the_log_gives_an_address_finds_its_usage(address):
    spy = Spy()
    guard = LimitsMiddleware(spy, Policy(quota="5/minute"))
    await call(guard, client=(address, 1))
    assert (await guard.usage(spy.scope["limits"].client))[0]["used"] == 1


async def test_a_client_that_has_no_name_is_read_and_reset_by_its_address():
    guard = LimitsMiddleware(Spy(), Policy(client="header:X-Tenant", quota="5/day"))
    await call(guard)
    assert (await guard.usage("127.0.0.1"))[0]["used"] == 0  # That is a tenant's name.
    assert (await guard.usage(ip_address("127.0.0.1")))[0]["used"] == 1
    await guard.reset(ip_address("127.0.0.1"))
    assert (await guard.usage(ip_address("127.0.0.1")))[0]["used"] == 0


@pytest.mark.parametrize(
    ("period", "span"),
    [("second", "a second"), ("minute", "60 seconds"), ("hour", "60 minutes"), ("week", "7 days")],
)
async def test_a_refusal_says_how_long_in_plain_words(period, span):
    guard = LimitsMiddleware(Spy(), Policy(quota=f"1/{period}"))
    with patch("time.time", lambda: 1e9):
        await call(guard)
        assert (await call(guard)).json["detail"].endswith(f"starts again in {span}.")


async def test_a_day_and_a_calendar_day_are_counted_apart():
    guard = LimitsMiddleware(Spy(), Policy(quota="5/day"))
    await call(guard)
    assert (await guard.usage("127.0.0.1", Policy(quota="5/calendar day")))[0]["used"] == 0


async def test_usage_without_a_plan_covers_those_that_have_been_seen():
    pro = Policy(quota="5/hour")
    guard = LimitsMiddleware(Spy(), policy_for=lambda scope: pro)
    await call(guard)
    assert [(row["period"], row["used"]) for row in await guard.usage("127.0.0.1")] == [("hour", 1)]
