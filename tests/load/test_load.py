"""The load tool proves what it says. Each test starts its own server on loopback."""

import json
import os
import subprocess
import sys
import time
from contextlib import contextmanager

import pytest

from benchmarks.servers import asgi, running
from limits_middleware.cli.main import main
from limits_middleware.fastapi.routes import protection_of
from limits_middleware.load.client import send
from limits_middleware.load.watch import rss_meter
from tests.support import load_app

NOTE = {"title": "t", "text": "x", "tags": [{"name": "a", "weight": 1}]}
SMALL = {"max_body": "2 MiB", "max_spool": "24 MiB", "budget": "32 MiB", "max_wait": 1}


@pytest.fixture
def serving(tmp_path, capsys):
    """Gives a function that runs the tool, and returns its exit code and its results by name."""

    @contextmanager
    def serving(settings, *, guarded=True, **env):
        def load(*flags, samples=(), as_text=False):
            for number, (request, body) in enumerate(samples):
                (file := tmp_path / f"{number}.json").write_text(
                    json.dumps(body, indent=1), "utf-8-sig"
                )
                flags += ("--sample", request, file)
            arguments = [server.url, "--policy", policy, "--duration", 0, *flags]
            code = main(["load", *map(str, arguments), *([] if as_text else ["--json"])])
            out, load.err = capsys.readouterr()
            return code, out if as_text else {
                r["scenario"].partition(": ")[2]: r for r in json.loads(out)["scenarios"]
            }

        settings = {"idle_timeout": 2.5} | settings  # A run waits for its slow body to be cut.
        protection = protection_of(load_app.build(settings))
        (policy := tmp_path / "limits.toml").write_text(
            protection.in_force(protection.policy).to_toml()
        )
        env["GUARD"] = json.dumps(settings) if guarded else ""
        with running(asgi("uvicorn", "tests.support.load_app:app"), env) as server:
            load.server = server
            yield load

    return serving


SAMPLE = [("POST /users/7/notes", NOTE)]


def outcomes(results, word=""):
    return {result["outcome"] for name, result in results.items() if word in name}


def test_only_a_sample_gets_a_request_at_the_cap_to_the_handler(serving):
    with serving({}) as load:
        code, results = load("--at-cap", "--only", "/notes: text")
        assert (code, outcomes(results, "at the cap")) == (0, {"inconclusive"})
        assert "--sample" in results["text max_bytes, at the cap"]["advice"]
        code, results = load("--at-cap", "--only", "/notes: t", samples=SAMPLE)
        assert (code, len(results), outcomes(results)) == (0, 7, {"held"})
        assert load("--at-cap", "--only", "text max_bytes, at the cap", samples=SAMPLE)[0] == 2
        mistyped = load("--only", "/user/7", samples=[("POST /user/7/notes", NOTE)])[1]
        assert "no such path" in mistyped["the sample itself"]["advice"]
        form = [("POST /upload", {"name": "n", "file": "@content"})]
        code, results = load("--at-cap", "--only", "/upload: name", samples=form)
        assert (code, len(results), outcomes(results)) == (0, 2, {"held"})
        assert outcomes(load("--only", "pixel bomb")[1]) == {"held"}


def test_a_run_that_never_meets_the_guard_proves_nothing(serving):
    with serving({}, KEYS="1") as load:
        code, out = load("--only", "/notes", as_text=True)
        assert (code, "got through" in out, "add credentials with -H" in out) == (2, False, True)
        assert load("--only", "/notes", "-H", "Key: 1")[0] == 0


@pytest.mark.parametrize("guarded", [True, False])
def test_websockets_and_the_verdict(serving, guarded, monkeypatch):
    monkeypatch.setenv("COLUMNS", "60")
    with serving(SMALL, guarded=guarded) as load:
        assert load("--only", "/work: max_body")[0] == int(not guarded)
        code, results = load("--only", "WS /ws: t")
        assert (code, outcomes(results)) == ((0, {"held"}) if guarded else (1, {"failed"}))
        code, out = load("--only", "POST /u", "--neighbour", samples=SAMPLE, as_text=True)
    lines = out.splitlines()
    assert (code, "FAILED" in lines[0]) == (int(not guarded), not guarded)
    assert max(map(len, lines)) <= 60
    assert len(out.rpartition("\n\n")[2].splitlines()) <= 20


@pytest.mark.parametrize("share", [0.75, 1])
@pytest.mark.parametrize("more", [{}, {"client": "header:Key"}, {"max_spool": 0}])
def test_a_noisy_neighbour_finds_a_guard_without_shares(serving, share, more):
    with serving(SMALL | more | {"client_share": share}) as load:
        code, results = load("--neighbour", "--only", "stalls")
    [result] = results.values()
    assert (code, result["outcome"]) == ((1, "failed") if share == 1 else (0, "held")), result


def test_the_neighbour_does_not_wait_for_a_refusal_that_never_comes(serving):
    with serving(SMALL | {"max_spool": 0, "max_wait": "none"}) as load:
        code, results = load("--neighbour", "--only", "stalls", samples=SAMPLE)
    [result] = results.values()
    assert (code, "shorter max_wait" in result["advice"]) == (2, True)


@pytest.mark.parametrize(
    ("client", "said"), [("address", "by its address"), ("header:Key", "the same key")]
)
def test_it_says_when_the_two_were_one_client(serving, client, said):
    with serving(SMALL | {"client": client}) as load:
        code, results = load("--neighbour", "--only", "stalls", "--polite-header", "Other: 1")
    [result] = results.values()
    assert (code, said in result["failure"]) == (1, True)


@pytest.mark.parametrize("guarded", [True, False])
def test_quotas(serving, guarded):
    with serving({"quota": ["20 requests/hour", "1 MiB/hour"]}, guarded=guarded) as load:
        assert load("--only", "quota")[0] == 2
        code, results = load("--only", "quota", samples=SAMPLE)
    assert (code, len(results), outcomes(results)) == (
        (0, 2, {"held"}) if guarded else (2, 2, {"inconclusive"})
    )


def test_a_quota_that_is_announced_but_not_kept_fails(serving, monkeypatch):
    monkeypatch.setattr("limits_middleware.load.traffic._announced", lambda _, quota: quota.amount)
    with serving({"quota": "20 requests/hour"}, guarded=False) as load:
        code, results = load("--only", "quota", samples=SAMPLE)
    assert (code, outcomes(results)) == (1, {"failed"})


@pytest.mark.parametrize("guarded", [True, False])
def test_a_rate_past_capacity(serving, guarded):
    with serving({}, guarded=guarded) as load:
        code, results = load("--rate", 100, "--only", "rate", samples=[("POST /work", {})])
    [result] = results.values()
    assert (code, result["goodput"] < 30 < result["offered"]) == (int(not guarded), True), result
    assert "all that time allows" in " ".join(load.err.split())


def test_a_rate_that_was_not_offered_proves_nothing(serving, monkeypatch):
    async def slowly(*arguments, **keywords):
        time.sleep(0.05)
        return await send(*arguments, **keywords)

    monkeypatch.setattr("limits_middleware.load.traffic.send", slowly)
    with serving({}) as load:
        code, results = load("--rate", 100, "--only", "rate", samples=SAMPLE)
    [result] = results.values()
    assert (code, "lower --rate" in result["advice"]) == (2, True)


def test_the_gates(serving):
    with serving({}) as load:
        watched = ("--only", "deep", "--probe", "/docs", "--pid", load.server.process.pid)
        assert load(*watched, "--max-rss", "9GiB", "--max-probe-ms", 50_000)[0] == 0
        for flag, amount in (("--max-rss", "2MiB"), ("--max-probe-ms", 0.01)):
            code, results = load(*watched, flag, amount)
            assert (code, flag in results["deep nesting"]["failure"]) == (1, True)


def test_the_policy_can_come_from_the_app(serving, capsys):
    with serving({}) as load:
        flags = [
            "--app",
            "tests.support.load_app:guarded",
            "--only",
            "text max_bytes",
            "--duration",
            "0",
        ]
        assert main(["load", load.server.url, *flags]) == 0
    assert "all held" in capsys.readouterr().out


def test_a_client_on_a_larger_plan_is_not_judged_by_the_policys(serving, tmp_path):
    with serving({"quota": "5000/hour"}) as load:
        (tmp_path / "limits.toml").write_text('quota = "1000/hour"')
        code, results = load("--only", "quota", samples=SAMPLE)
    [result] = results.values()
    assert (code, result["answers"], "larger quota" in result["advice"]) == (2, {"200": 1}, True)
    assert "up to 1,001 real writes" in load.err


def test_what_does_not_fit_in_the_duration_is_left_out_and_named(serving):
    with serving({}) as load:
        flags = "--rate", 10, "--only", "/work: a rate", "--duration", 1
        code, out = load(*flags, samples=[("POST /work", {})], as_text=True)
    assert (code, "1 scenario didn't fit in --duration" in out) == (2, True), out


def test_a_slow_body_that_is_never_cut_fails(serving):
    with serving({"idle_timeout": 0.3}, guarded=False) as load:
        code, out = load("--only", "slow", "--duration", 12, as_text=True)
    assert (code, "FAILED: never cut" in out) == (1, True), out


def test_a_form_sample_is_sent_whole_and_one_that_never_runs_is_inconclusive(serving, tmp_path):
    samples = ["name=n&tag=a&note=&tag=b\r\n", "name=n&tag=a&note=&tag=b&file=@x"]
    samples.append(json.dumps({"name": "n", "tag": ["a", "b"], "note": ""}))
    with serving({}) as load:
        flags = "--at-cap", "--only", "/tags: ", "--sample", "POST /tags", (file := tmp_path / "s")
        for text in samples:
            file.write_text(text)
            results = (
                load(*flags[:2], "/tags: name", *flags[3:])[1]
                | load("--only", "itself", *flags[3:])[1]
            )
            assert results["name max_bytes, at the cap"]["outcome"] == "held"
            assert results["the sample itself"]["answers"] == {"200": 2}
        file.write_text("name=n&tag=wrong")
        code, out = load(*flags[1:], as_text=True)
        assert (code, "no sample reached a handler" in out) == (2, True)


@pytest.mark.parametrize("guarded", [True, False])
def test_overload_fails_a_bare_app_and_passes_a_protected_one(
    guarded, tmp_path, capsys, monkeypatch
):
    monkeypatch.setattr(
        "limits_middleware.load.overload.STAGES", [(0.5, 1), (3, 9 if guarded else 3)]
    )
    command = asgi("uvicorn", "tests.support.load_app:app")
    with running(command, {"GUARD": "{}" * guarded}) as server:
        flags = (
            f"--overload --probe /health --pid {server.process.pid} --json --plot {tmp_path}/a.svg"
        )
        code = main(["load", server.url, "--sample", "POST /query", "/dev/null", *flags.split()])
    out, progress = capsys.readouterr()
    [result] = json.loads(out)["scenarios"]
    assert (code, result["outcome"]) == ((0, "held") if guarded else (1, "failed")), result
    assert (20 < result["capacity"] <= 40, "3 times" in progress) == (True, True)
    assert result["goodput"] < 44  # Its handler can't serve over 40 a second.
    assert "Peak memory" in (tmp_path / "a.svg").read_text()


def test_a_header_replaces_the_tools_own_and_a_run_without_a_duration_waits(serving):
    with serving({"idle_timeout": 2}) as load:
        given = ("-H", "Host: service.example", "-H", "Content-Length: 1")
        code, results = load("--only", "slow", *given)
    assert (code, outcomes(results)) == (0, {"held"})


def test_the_rss_meter_follows_a_worker_that_is_replaced():
    def worker(mib):
        code = f"kept = b'x' * {mib} * 2**20; print(flush=True); input()"
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        process = subprocess.Popen([sys.executable, "-c", code], **pipes)
        process.stdout.readline()
        return process

    first = worker(1)
    measure = rss_meter(os.getpid())
    before = measure()
    first.communicate(b"\n")
    second = worker(200)
    time.sleep(1.1)
    after = measure()
    second.communicate(b"\n")
    assert after > before + 150 * 2**20
