"""The examples in the README and docs. Run as a module, this rewrites their tables."""

import ast
import asyncio
import inspect
import json
import os
import re
import shutil
import subprocess
import sys
from itertools import pairwise
from pathlib import Path

import httpx
import pytest
from fastapi.testclient import TestClient
from mcp import Client

from benchmarks.servers import ROOT, asgi, demo, running
from limits_middleware import Policy, Rule
from limits_middleware.limits import memory_service
from limits_middleware.refusal import format_amount
from limits_middleware.rules.options import (
    OPTIONS,
    PROCESS_SETTINGS,
    ROUTE_SETTINGS,
    SETTINGS,
    ProcessSettings,
    RouteSettings,
)
from tests.support import frameworks
from tests.support.harness import call, dumps
from tests.support.pictures import data_url, png_claiming

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
LIMITS_PAGE = ROOT / "docs" / "limits.md"
DEMO_PAGE = ROOT / "docs" / "demo.md"
POLICY_PAGE = ROOT / "docs" / "policy.md"
ORIGIN = {"origin": "https://app.example", "content-type": "application/json"}


def blocks(language):
    """The code of each block, by its page and heading."""
    for page in PAGES:
        for section in re.split(r"^#+ (?=.*\n\n)", page.read_text(), flags=re.MULTILINE):
            for code in re.findall(
                rf"^```{language}\n(.*?)^```", section, re.DOTALL | re.MULTILINE
            ):
                yield f"{page.stem}: {section.splitlines()[0]}", code


PYTHON, CONSOLE = dict(blocks("python")), dict(blocks("console"))
[(_, POLICY)] = blocks("toml")


def run(name):
    frameworks.on_django()  # a project's settings
    exec(PYTHON[name], namespace := {"__name__": "example"})
    return namespace.get("app")


def post(app, path, value):
    return asyncio.run(call(app, dumps(value), request=f"POST {path}", headers=ORIGIN))


@pytest.mark.parametrize("name", PYTHON)
def test_python_examples_run(name, tmp_path, monkeypatch):
    assert len(PYTHON) == len([*blocks("python")]), "one example for each heading"
    monkeypatch.chdir(tmp_path)
    run(name)


def test_the_readme_guards_an_app():
    app = run("README: One line")
    assert post(app, "/users/7/notes", {"text": "é"}).json == 1
    assert post(app, "/users/7/notes", {"text": "x" * 65537}).json["pointer"] == "/text"


def test_the_fastapi_recipe():
    app = run("recipes: FastAPI")
    assert post(app, "/notes", {"text": "é" * 10_000}).json == 10_000
    refused = post(app, "/notes", {"text": "x" * 10_001})
    assert (refused.status, refused.headers["access-control-allow-origin"]) == (
        413,
        ORIGIN["origin"],
    )


async def test_the_mcp_recipe(tmp_path):
    (tmp_path / "main.py").write_text(PYTHON["recipes: An MCP server"])
    with running(asgi("uvicorn", "main:app", "--reload"), cwd=tmp_path) as server:
        async with Client(f"{server.url}/mcp") as client:
            refused = await client.call_tool("add_note", {"text": "x" * 5_000_000})
            assert refused.content[0].text == "text is longer than 10,000 chars."
            assert not (await client.call_tool("add_note", {"text": "x"})).is_error


def test_the_preset_example():
    def ask(*contents):
        messages = [{"role": "user", "content": content} for content in contents]
        return post(app, "/v1/chat/completions", {"messages": messages, "max_tokens": 9999})

    app = run("presets: Presets")
    app.post("/v1/chat/completions")(lambda: "hi")
    assert ask("text").headers["limits-clamped"] == "/max_tokens=4096"
    image = {"type": "image_url", "image_url": data_url(png_claiming(12_000, 9_000))}
    assert ask([image]).json["error"]["param"] == "messages[0].content[0].image_url"


async def test_the_django_recipe():
    transport = httpx.ASGITransport(run("recipes: Django"))
    async with httpx.AsyncClient(transport=transport, headers={"origin": ORIGIN["origin"]}) as http:
        for size, status in ((200, 200), (201, 413)):
            answer = await http.post(
                "http://127.0.0.1/upload", data={"note": "é" * size}, files={"file": b"x"}
            )
            assert (answer.status_code, answer.headers["access-control-allow-origin"]) == (
                status,
                ORIGIN["origin"],
            )


def test_the_tenants_recipe():
    def statuses(key, times):
        asks = (http.post("/v1/chat/completions", json={}, headers=key) for _ in range(times))
        return [answer.status_code for answer in asks]

    http = TestClient(run("quotas: Tenants and quotas"))
    pro, free = {"x-api-key": "key-1"}, {"x-api-key": "key-2"}
    assert (statuses(free, 3), statuses(pro, 3)) == ([200, 200, 429], [200] * 3)
    assert statuses({"x-api-key": "made-up"}, 1) == [401]
    for key, used, left in ((free, 60_000, 0), (pro, 90_000, 1_910_000)):
        tokens = http.get("/usage", headers=key).json()[1]
        assert (tokens["period"], tokens["used"], tokens["remaining"]) == ("month", used, left)


def test_the_handlers_own_cap():
    app = run("recipes: A cap that only the handler can see")
    assert post(app, "/print?first=1&last=50", {}).status == 200
    assert post(app, "/print?first=1&last=51", {}).json["limit"] == "MAX_PAGES"


@pytest.fixture(scope="module")
def demo_server(tmp_path_factory):
    with running(demo(tmp_path_factory.mktemp("demo") / "memory.db")) as server:
        yield server


@pytest.mark.parametrize("name", CONSOLE)
def test_console_examples_print_what_they_show(name, demo_server, tmp_path):
    """In the output, ``...`` stands for anything."""
    (tmp_path / "limits.toml").write_text(POLICY)
    if "main:app" in CONSOLE[name]:
        (tmp_path / "main.py").write_text(PYTHON[name])
        with running(asgi("uvicorn", "main:app"), cwd=tmp_path) as server:
            return assert_prints(CONSOLE[name], server, tmp_path)
    return assert_prints(CONSOLE[name], demo_server, tmp_path)


def assert_prints(example, server, tmp_path):
    lines = example.replace("localhost:8000", f"127.0.0.1:{server.port}").splitlines()
    script = "\n".join(line[2:] for line in lines if line.startswith("$ "))
    expected = "\n".join(line for line in lines if not line.startswith("$ "))
    env = os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    printed = subprocess.check_output(["bash", "-ec", script], cwd=tmp_path, env=env, text=True)
    assert re.fullmatch(re.escape(expected).replace(r"\.\.\.", ".*"), printed.strip(), re.DOTALL), (
        printed
    )


@pytest.mark.skipif(not shutil.which("promtool"), reason="it needs Prometheus's promtool")
def test_the_alerts_fire(tmp_path):
    series = {
        'limits_concurrency_limit{job="a", route="r"}': "9x20",
        'limits_waiting_requests{job="a"}': "9x20",
        'limits_decisions_total{job="a", decision="refused", limit="DEFAULT_BUDGET"}': "0+99x20",
        'limits_memory_in_use_bytes{job="a"}': "99x20",
        'limits_max_memory_bytes{job="a"}': "100x20",
        'limits_quota_store_down{job="a"}': "1x20",
    }
    [(_, rules)] = blocks("yaml")
    firing = {"expr": 'count(ALERTS{alertstate="firing"})', "eval_time": "20m"}
    test = {
        "interval": "1m",
        "input_series": [{"series": name, "values": values} for name, values in series.items()],
        "promql_expr_test": [firing | {"exp_samples": [{"value": rules.count("- alert:")}]}],
    }
    (tmp_path / "rules.yml").write_text(rules)
    (tmp_path / "test.yml").write_text(json.dumps({"rule_files": ["rules.yml"], "tests": [test]}))
    subprocess.run(["promtool", "test", "rules", "test.yml"], cwd=tmp_path, check=True)
    observing = (ROOT / "docs" / "observing.md").read_text()
    assert all(name in observing for name in re.findall(r"limits_\w+", rules))


def test_links_lead_somewhere():
    for page in PAGES:
        for target, anchor in re.findall(r"\]\((?!http)([^)#]+)#?([^)]*)\)", page.read_text()):
            headings = re.findall(r"^#+ (.*)", (page.parent / target).read_text(), re.MULTILINE)
            slugs = [
                re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings
            ]
            assert not anchor or anchor in slugs, (page, target, anchor)


def limits_page(page):
    """The demo's own limits are on its page, and the settings' defaults on the policy's."""
    policy = Policy()
    rows = {row["limit"]: row for row in policy.inventory(whole_table=True)}
    names = [n for n in policy.limits if hasattr(memory_service, n) == (page is DEMO_PAGE)]
    of_settings = {f"DEFAULT_{name.upper()}" for name in SETTINGS if OPTIONS[name].is_public}
    names = [name for name in names if name not in of_settings]
    before, rule, _ = page.read_text().rpartition("|---|---|---|---|\n")
    lines = []
    for row in (rows[name] for name in names):
        value = "off" if row["value"] is None else format_amount(row["value"], row["unit"])
        past = row["overflow"].replace("setting", "")
        lines.append(f"| {row['limit']} | {value} | {past} | {row['reason']} |\n")
    return "".join((before, rule, *lines))


def described(kind):
    """The docstring of each of a class's fields, as Markdown."""
    [definition] = ast.parse(inspect.getsource(kind)).body
    for field, after in pairwise(definition.body):
        if isinstance(field, ast.AnnAssign) and OPTIONS[field.target.id].is_public:
            yield field.target.id, after.value.value.replace("``", "`")


def default_of(name):
    option, compiled = OPTIONS[name], Policy().compiled
    value = getattr(compiled.default.settings if name in ROUTE_SETTINGS else compiled.process, name)
    if name in ("max_memory", "budget", "errors"):
        return "varies"
    if option.default == "auto":
        return '`"auto"`'
    if value in (None, ()) or (option.unit and value == option.off):
        return "none"
    return (
        format_amount(value, option.unit)
        if option.unit not in ("", "share")
        else f"`{json.dumps(value)}`"
    )


COMMON = {
    *("max_bytes", "max_chars", "max_json_bytes", "max_total_bytes", "max_items", "max_count"),
    *(
        "max_value",
        "forbid",
        "clamp_max",
        "clamp_min",
        "default",
        "max_decoded_bytes",
        "max_pixels",
    ),
    *("max_body", "max_string_bytes", "max_container_items", "max_concurrent", "max_wait", "quota"),
    *("format", "errors", "mode", "max_memory", "client", "quota_store"),
}


def policy_page():
    options = [*described(Rule)]
    settings = [*described(RouteSettings), *described(ProcessSettings)]
    text = POLICY_PAGE.read_text()
    for title, listed in (("options", options), ("settings", settings)):
        for kind in ("Common", "Rarer"):
            rows = [
                ["Option", "Past it", ""]
                if listed is options
                else ["Setting", "Default", "Past it", ""]
            ]
            rows.append(["---"] * len(rows[0]))
            for name, about in (row for row in listed if (row[0] in COMMON) == (kind == "Common")):
                past, mark = (
                    OPTIONS[name].overflow or OPTIONS[name].status or "",
                    " †" * (name in PROCESS_SETTINGS),
                )
                rows.append(
                    [
                        f"`{name}`{mark}",
                        *([] if listed is options else [default_of(name)]),
                        past,
                        about,
                    ]
                )
            before, marker, after = text.partition(f"<!-- {kind} {title} -->\n")
            table = "".join(f"| {' | '.join(map(str, row))} |\n" for row in rows)
            text = before + marker + table + re.sub(r"\A(\|.*\n)*", "", after)
    return text


def test_the_tables_are_the_codes():
    for page in (LIMITS_PAGE, DEMO_PAGE):
        assert page.read_text() == limits_page(page)
    assert POLICY_PAGE.read_text() == policy_page()


if __name__ == "__main__":
    for page in (LIMITS_PAGE, DEMO_PAGE):
        page.write_text(limits_page(page))
    POLICY_PAGE.write_text(policy_page())
