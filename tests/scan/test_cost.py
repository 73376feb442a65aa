"""What a request is charged."""

import pytest

from limits_middleware import Policy, PolicyError, Rule
from tests.support.forms import MULTIPART, multipart
from tests.support.guarded import MIB
from tests.support.harness import dumps, route, send, split


def test_cost_follows_what_was_counted():
    def cost(value, **settings):
        return send(Policy(**settings), dumps(value, ensure_ascii=False))[1].scope["limits"].cost

    plain = cost(["a" * 9999])
    assert 3 * 9999 < plain < 4 * 9999
    assert cost(["a" * 9995 + "😀"]) > 2.5 * plain
    assert cost([[]] * 2500) > 5 * plain
    assert cost(["a" * 9999], cost_factor=2) == 2 * plain
    assert send(Policy(), request="GET /x")[1].scope["limits"].cost == 0


def test_the_cost_option_is_charged_for_each_match():
    def added(body, fields=None, query=None, request="POST /x", **settings):
        priced = route(fields=fields, query=query, **settings)
        costs = [
            send(p, body, request=request)[1].scope["limits"].cost
            for p in (priced, route(**settings))
        ]
        return (costs[0] - costs[1]) / MIB

    rule, files = Rule(cost="1 MiB"), [{"path": "a"}, {"path": None}, {}, {"path": ["b"]}]
    assert added(dumps(files), {"[*].path": rule}) == 2
    assert added(split(dumps(files), 5), {"[*].path": rule}, cost_factor=3) == 2
    assert added(b'{"path":1}\n' * 3, {"path": rule}, format="jsonl") == 3
    assert added(b"path=1&path=2&other=3", {"path": rule}, format="form") == 2
    assert added(b"", query={"path": rule}, request="GET /x?path=a") == 1
    rows = route(fields={"path": rule}).merge(route(fields={"path": Rule(max_bytes=9)})).inventory()
    assert [(row["rule"], row["overflow"]) for row in rows[-2:]] == [
        ("max_bytes", "refuse 413"),
        ("cost", "charge"),
    ]
    with pytest.raises(PolicyError, match="needs hold"):
        route(fields={"path": rule}, hold=False)


@pytest.mark.parametrize("format", ["auto", "form"])
def test_a_file_costs_its_size_once(format):
    def cost(name):
        body = multipart((name, b"[]," * MIB))
        return send(Policy(format=format), body, headers=MULTIPART)[1].scope["limits"].cost / len(
            body
        )

    assert (round(cost(b"file"), 2), round(cost(b"text"), 2)) == (1, 3)


@pytest.mark.parametrize("format", ["auto", "json", "jsonl", "jsonrpc"])
def test_the_budget_and_not_a_count_decides_how_many_values_pass(format):
    def status(budget, body):
        return send(Policy(format=format, budget=budget), body)[0].status

    pairs = b'{"params":[%b[1,2]]}' % (b"[1,2]," * 20_000)
    assert [status(budget, pairs) for budget in ("8 MiB", "2 MiB")] == [200, 413]
    assert status("2 MiB", b'{"params":["%b"]}' % (b"x" * 2**20)) == 200
