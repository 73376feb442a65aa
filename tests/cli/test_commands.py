import gzip
import json
import socket
import subprocess

import httpx
import pytest
import yaml

from benchmarks.servers import ROOT, free_port, running
from limits_middleware import LimitExceeded, Policy
from limits_middleware.cli.main import main
from tests.support import schema_app
from tests.support.harness import COMMAND

POLICY = """
max_body = "1 MiB"
max_values = 5000
idle_timeout = 0.3

[[route]]
match = "POST /echo"
max_string_bytes = 300
max_container_items = 9000
query = { q = { max_chars = 3, max_count = 2 } }
[route.fields]
t = { max_bytes = 10 }
n = { clamp_max = 5 }
meta = { max_json_bytes = 50 }
rows = { max_items = 9 }
"rows[*].data" = { max_bytes = 4, max_total_bytes = 10 }
"rows[*].path" = { max_count = 2 }

[[route]]
match = "POST /upload"
format = "form"
fields = { file = { max_bytes = 100, max_count = 1 } }

[[route]]
match = "POST /sse"
format = "jsonl"
max_line = "100 kB"
max_lines = 3

[[route]]
match = "POST /ignore"
tools.save.text = { max_chars = 5 }
"""


@pytest.fixture
def policy(tmp_path):
    (tmp_path / "limits.toml").write_text(POLICY)
    return str(tmp_path / "limits.toml")


@pytest.fixture
def run(capsys):
    def run(*arguments):
        try:
            code = main([str(argument) for argument in arguments])
        except SystemExit as error:
            code = error.code
        return code, *capsys.readouterr()

    return run


def test_check(run, policy, tmp_path):
    (body := tmp_path / "body").write_bytes(gzip.compress(b'{"t":"12345678","n":9}'))
    flags = (body, "-H", "Content-Encoding: gzip")
    code, out, _ = run("check", policy, "POST /echo", *flags)
    assert code == 0
    assert all(text in out for text in ("POST /echo", "admitted", "80%", "'/n' to 5"))
    code, out, _ = run("check", policy, "POST /echo?q=four", *flags, "--json")
    assert (code, json.loads(out)["refusal"]["pointer"]) == (1, "?q")
    assert "none matched" in run("check", policy, "GET /other")[1]
    piped = subprocess.run(
        [*COMMAND, "check", policy, "POST /echo", "-"], input=b"{", capture_output=True, check=False
    )
    assert (piped.returncode, b"400 malformed" in piped.stdout) == (1, True)


def test_inventory(run, policy):
    assert json.loads(run("inventory", policy, "--json")[1]) == Policy.from_toml(policy).inventory()
    assert "rows[*].data" in run("inventory", policy)[1]
    assert "MAX_FACT_BYTES" in run("inventory", policy, "--all")[1]


def test_a_long_list_of_matches_is_shown_by_its_first(run, tmp_path):
    (policy := tmp_path / "llm.toml").write_text('preset = "openai"')
    for shown in (run("inventory", policy), run("check", policy, "POST /v1/chat/completions")):
        assert "POST /v1/chat/completions | ... " in shown[1]
        assert "{prefix:path}/chat" not in shown[1]


def test_derive_prints_a_policy_that_loads(run, tmp_path):
    (document := tmp_path / "api.json").write_text(
        json.dumps(schema_app.app.openapi()), "utf-8-sig"
    )
    (in_yaml := tmp_path / "api.YML").write_text(yaml.dump(schema_app.app.openapi()), "utf-16")
    for source in ("tests.support.schema_app:app", document, in_yaml):
        code, out, err = run("derive", source)
        (tmp_path / "derived.toml").write_text(out)
        derived = {r.match: r for r in Policy.from_toml(tmp_path / "derived.toml").routes}
        assert derived.pop("POST /notes/special").settings == {"format": "json"}
        assert {*derived} == {r.match for r in schema_app.DERIVED.routes if r.fields}
        assert derived["POST /notes/{id}"].fields["text"].max_chars == 1_000_000
        deep = {"tree": {"children": [{"children": [{"children": [{"name": "long"}]}]}]}}
        with pytest.raises(LimitExceeded, match="name"):
            Policy([*derived.values()]).check("POST /notes/7", deep)
        loose = out.partition("#   POST /notes/{id}: ")[2].splitlines()[0].split(", ")
        assert sorted(loose) == ["either", "free", "loose"]
        assert (code, "Fields without a bound" in err) == (0, True)
        assert 'match = "POST /api/login"' in run("derive", source, "--prefix", "api/")[1]
    assert "[route.tools.save]" in run("derive", "tests.support.schema_app:server")[1]


def test_derive_reads_yaml_words_as_words(run, tmp_path):
    parameter = "{name: on, in: query, schema: {type: string, maxLength: 3}}"
    text = "openapi: 3.1.0\ninfo: {version: 2026-01-01}\n"
    text += f"paths: {{/x: {{get: {{parameters: [{parameter}]}}}}}}"
    (tmp_path / "api.yaml").write_text(text)
    assert "on = { max_chars = 3 }" in run("derive", tmp_path / "api.yaml")[1]


def test_audit_lists_what_is_unbounded_and_fails_for_what_matches_nothing(run, tmp_path):
    def audit(text, source="tests.support.schema_app:app"):
        (path := tmp_path / "audited.toml").write_text(text)
        code, out, _ = run("audit", path, source, "--json")
        assert code == run("audit", path, source)[0]
        return code, json.loads(out)

    notes = '[[route]]\nmatch = "POST /notes/{n}"\n'
    code, bare = audit("")
    assert (code, bare["bounded"], bare["unbounded"]["POST /login"]) == (0, 0, ["user"])
    code, some = audit(notes + 'fields = { text.max_bytes = 1, "free.any.key".max_bytes = 1 }')
    assert (code, "text" in some["unbounded"]["POST /notes/{id}"]) == (0, False)
    _, most = audit(
        notes + 'max_string_bytes = 9\nmax_container_items = 9\nquery."*".max_bytes = 9'
    )
    assert [*most["unbounded"]] == ["POST /login"]
    for text, said in (
        (notes.replace("{n}", "7") + 'fields."tree.nme".max_bytes = 1', "Did you mean 'tree.name'"),
        (notes + "query.page.clamp_max = 1", "page is not in"),
        ('[[route]]\nmatch = "POST /logn"', "Did you mean 'POST /login'"),
        (notes + '[[route]]\nmatch = "POST /notes/1"', "an earlier route takes"),
    ):
        code, found = audit(text)
        assert (code, said in found["matching_nothing"][0]) == (1, True)
    mcp = '[[route]]\nmatch = "/mcp"\ntools.save.text.max_bytes = 1\ntools.sve.text.max_bytes = 1'
    code, found = audit(mcp, "tests.support.schema_app:server")
    assert (code, found["unbounded"]) == (1, {"save": ["tags", "tags[*]"]})
    assert (
        "title"
        not in audit("", "tests.support.protected_app:PROTECTED")[1]["unbounded"]["POST /notes"]
    )


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["check", "{policy}", "/echo"], "like 'POST /path'"),
        (["check", "{policy}", "POST /echo", "missing.json"], "can't read missing.json"),
        (["inventory", "missing.toml"], "missing.toml: can't be read"),
        (["derive", "tests.support.harness:Spy"], "no OpenAPI document"),
        (["derive", "{policy}"], "is not JSON"),
        (["learn", "nowhere"], "has no recorded sizes"),
        (["serve", "nowhere:app"], "can't load nowhere:app"),
        (["load", "ftp://127.0.0.1", "--policy", "{policy}"], "write the URL like"),
        (["load", "127.0.0.1", "--policy", "{policy}", "--duration", "inf"], "must be from"),
        ([], "required"),
    ],
)
def test_usage_errors(run, policy, arguments, message):
    code, _, err = run(*(argument.format(policy=policy) for argument in arguments))
    assert (code, message in err) == (2, True), err


@pytest.mark.parametrize(
    "host",
    [
        "example.com",
        "192.0.2.1",
        "127.0.0.1.example.com",
        "0.0.0.0",
        "[2001:db8::1]",
        "localhost@example.com",
    ],
)
def test_load_will_not_aim_elsewhere_unless_told_to(run, policy, monkeypatch, host):
    def no_network(address, *_, **__):
        tried.append(address)
        raise OSError("the test allows no connection")

    tried = []
    monkeypatch.setattr(socket, "create_connection", no_network)
    monkeypatch.setattr(socket, "getaddrinfo", no_network)
    code, _, err = run("load", f"http://{host}", "--policy", policy)
    assert (code, "--allow-remote" in err, tried) == (2, True, [])
    assert (
        "no server answers"
        in run("load", f"http://{host}", "--policy", policy, "--allow-remote")[2]
    )


def test_load_says_when_the_server_is_not_there(run, policy):
    code, _, err = run("load", f"127.0.0.1:{free_port()}", "--policy", policy)
    assert (code, "no server answers" in err) == (2, True)


def test_serve_guards_an_app_and_load_finds_that_it_holds(run, policy):
    serve = [*COMMAND, "serve", "tests.support.served:api", "--policy", policy, "--port"]
    with running([*serve, "{port}"]) as server:
        assert httpx.post(f"{server.url}/echo", json={"n": 9}).json() == {"n": 5}
        flags = (
            "--policy",
            policy,
            "--duration",
            6,
            "--probe",
            "/closes",
            "--pid",
            server.process.pid,
        )
        code, out, _ = run("load", server.url, *flags, "--json")
        report = json.loads(out)
        assert (code, report["passed"], report["peak_rss"] > 2**20) == (0, True, True)
        names = " ".join(result["scenario"] for result in report["scenarios"])
        for name in (
            "gzip bomb",
            "deep nesting",
            "tiny values",
            "slow",
            "abandoned",
            "max_total_bytes",
        ):
            assert name in names
        assert "at the cap" not in names
        # Arrays meet max_values first, and forms meet max_body.
        left_out = [line.split(": ")[1] for line in report["left_out"]]
        assert left_out == [
            "max_container_items",
            "max_parts",
        ]
        for result in report["scenarios"]:
            assert all(answer.startswith(result["expected"]) for answer in result["answers"]), (
                result
            )
            assert result["probe_ms"] or "slow" in result["scenario"]
        code, out, _ = run(
            "load", server.url, *flags, "--at-cap", "--only", "/echo: t max_bytes", "-v"
        )
        assert (code, "held: t max_bytes, at the cap" in out) == (0, True)
        second = subprocess.run(
            [*serve, str(server.port)], cwd=ROOT, capture_output=True, check=False
        )
        assert (second.returncode, b"address already in use" in second.stderr) == (2, True)


def test_check_refuses_what_could_not_fit_the_budget(run, tmp_path):
    (policy := tmp_path / "small.toml").write_text('budget = "16 MiB"')
    (body := tmp_path / "body").write_text(json.dumps([[]] * 900_000))
    code, out, _ = run("check", policy, "POST /x", body)
    assert (code, "413 budget" in out) == (1, True)


def test_the_inventory_of_an_app_without_a_body_cap(run, tmp_path, monkeypatch):
    (tmp_path / "uncapped.py").write_text(
        "from fastapi import FastAPI\nfrom limits_middleware import Policy, protect\n"
        "app = protect(FastAPI(), Policy(max_body=None, quota='1 queries/day'))\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    routes = json.loads(run("inventory", "uncapped:app", "--json")[1])["routes"]
    assert {(row["max_body"], row["quota"]) for row in routes} == {("none", "1 query/day")}
