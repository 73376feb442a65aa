import re
import shutil

import httpx
import pytest
from playwright.sync_api import expect, sync_playwright

from benchmarks.servers import demo, free_port, running

CHROMIUM = (
    shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
)
QUIET = [
    "--disable-gpu",
    "--disable-quic",
    "--disable-background-networking",
    "--disable-component-update",
]


pytestmark = pytest.mark.skipif(CHROMIUM is None, reason="Chromium is not installed")


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=CHROMIUM, args=QUIET)


@pytest.fixture
def page(browser, server):
    page, errors, urls = browser.new_page(viewport={"width": 360, "height": 640}), [], []
    page.on("pageerror", lambda error: errors.append(error.message))
    page.on("request", lambda request: urls.append(request.url))
    page.goto(server.url)
    expect(page.locator("#budget")).to_contain_text("in use")
    yield page
    page.close()
    assert not errors
    assert all(url.startswith("http://127.0.0.1:") for url in urls)


def submit(page, label, text):
    page.get_by_label(label, exact=True).fill(text)
    page.keyboard.press("Enter")


def test_remembering_and_recalling(page):
    status, answer = page.get_by_role("status"), page.locator("#answer")
    for fact in ("Alice maintains <b>Atlas</b>.", "A long\nfact " + "é" * 9000):
        submit(page, "A fact", fact)
        expect(status).to_have_text("200 from POST /remember")
    submit(page, "A query", "who maintains atlas?")
    expect(answer.get_by_role("listitem")).to_contain_text(["Alice maintains <b>Atlas</b>."])
    submit(page, "A query", "unheard")
    expect(answer).to_have_text("No memories match.")


def test_the_trials_on_a_narrow_screen_leave_nothing_behind(page, server):
    status, answer = page.get_by_role("status"), page.locator("#answer")
    before = httpx.get(f"{server.url}/status").json()
    for name in (
        "RECALL_LIMIT",
        "METADATA_BYTES",
        "QUERY_CHARS",
        "FRAGMENTS",
        "FRAGMENT_BYTES",
        "MEDIA_BYTES",
        "FACT_BYTES",
    ):
        page.get_by_label(f"At the cap: MAX_{name}").click()
        expect(status).to_contain_text("200 from", timeout=20_000)
        page.get_by_label(f"One past: MAX_{name}").click()
        if name == "RECALL_LIMIT":
            expect(status).to_contain_text("limit clamped to 1,000 (MAX_RECALL_LIMIT)")
        else:
            expect(answer).to_contain_text(f"MAX_{name}")
        expect(page.locator(f"#MAX_{name} td").nth(3)).to_have_text("1")
        for part in (
            status,
            answer,
            page.get_by_label(f"One past: MAX_{name}"),
            page.locator(f"#try-MAX_{name}"),
        ):
            expect(part).to_be_in_viewport(ratio=0.95)
    assert page.evaluate("document.documentElement.scrollWidth") <= 360
    after = httpx.get(f"{server.url}/status").json()
    assert (after["facts"], after["sources"]) == (before["facts"], before["sources"])


def test_a_late_answer_is_ignored_and_none_times_out(page):
    status, held = page.get_by_role("status"), []
    page.route("**/remember", lambda route, _request: held.append(route))
    submit(page, "A fact", "Slow.")
    submit(page, "A query", "unheard")
    expect(status).to_have_text("200 from POST /recall")
    with page.expect_response("**/remember"):
        held[0].fulfill(json={"id": "late"})
    page.wait_for_timeout(300)
    expect(status).to_have_text("200 from POST /recall")
    page.evaluate("AbortSignal.timeout = ((timeout) => () => timeout(300))(AbortSignal.timeout)")
    submit(page, "A fact", "Hung.")
    expect(status).to_contain_text("timed out")
    expect(page.get_by_label("A fact", exact=True)).to_have_value("Hung.")


def test_workspaces_pages_long_facts_and_forgetting(page, server):
    answer, long = page.locator("#answer"), "kumquat " + "x" * 17_000 + " the end"
    passage = "\n".join(f"kumquat {number}" for number in range(11))
    httpx.post(f"{server.url}/remember_extracted", json={"text": passage, "workspace": "fruit"})
    submit(page, "A query", "kumquat")
    expect(answer).to_have_text("No memories match.")
    page.get_by_label("Workspace").fill("fruit")
    submit(page, "A fact", long)
    expect(page.get_by_role("status")).to_have_text("200 from POST /remember")
    expect(page.get_by_label("A fact", exact=True)).to_have_value("")
    submit(page, "A query", "kumquat")
    expect(answer.get_by_role("listitem")).to_have_count(10)
    answer.get_by_role("button", name="Forget").first.click()
    expect(answer).to_contain_text("Forgotten.")
    answer.get_by_role("button", name="Next page").click()
    expect(answer.get_by_role("listitem")).to_contain_text(["kumquat 10", "This one is long."])
    expect(answer).to_be_focused()
    answer.get_by_role("button", name="Read it").click()
    expect(answer).to_contain_text(long)
    listed = httpx.post(f"{server.url}/list_memories", json={"workspace": "fruit"}).json()
    assert len(listed["memories"]) == 11


def test_a_cut_is_told_and_counted_and_the_table_has_a_filter(page):
    expect(page.locator("#limits tr").first).to_contain_text("MAX_FACT_BYTES")
    submit(page, "A query", " ".join(f"w{number}" for number in range(99)))
    expect(page.locator("#answer")).to_contain_text("were used (MAX_QUERY_TERMS)")
    page.get_by_label("Filter").fill("query terms")
    expect(page.locator("#limits tr:visible")).to_have_count(1)
    expect(page.locator("#MAX_QUERY_TERMS td").nth(3)).to_have_text("1")


def test_the_charts_move(page, server):
    expect(page.locator("#chart-memory")).to_contain_text(
        re.compile(r"System memory: [\d.,]+ [MG]iB")
    )
    with httpx.Client(base_url=server.url) as http:
        for query in ["a", 5 * [[]]] * 10:
            http.post("/recall", json={"query": query})
    for key in ("admitted", "refused"):
        expect(page.locator(f"#chart-{key}")).to_contain_text(re.compile("peak [1-9]"))


def test_it_says_what_went_wrong_and_follows_odd_limits(page, tmp_path):
    status, notice = page.get_by_role("status"), page.get_by_role("alert")
    port, command = free_port(), demo(tmp_path / "memory.db", "--token", "s3cret")
    with running(command, port=port) as server:
        page.goto(server.url)
        submit(page, "The token", "guess")
        expect(notice).to_contain_text("That token is wrong")
        submit(page, "The token", "s3cret")
        expect(page.locator("#fact-cap")).to_contain_text("1 MiB")
        page.route("**/recall", lambda route: route.fulfill(status=502, body="<h1>Bad</h1>"))
        submit(page, "A query", "x")
        expect(status).to_contain_text("A proxy answered 502")
    expect(notice).to_contain_text("Check that it is running")
    odd = {"FACT": "1500", "MEDIA": "1001", "TOTAL_MEDIA": "2503"}
    with running(command, {f"LIMITS_MAX_{k}_BYTES": v for k, v in odd.items()}, port=port):
        expect(page.locator("#MAX_FACT_BYTES")).to_contain_text("1,500 bytes", timeout=20_000)
        for name in (f"MAX_{key}_BYTES" for key in odd):
            page.get_by_label(f"At the cap: {name}").click()
            expect(status).to_contain_text("200 from")
            page.get_by_label(f"One past: {name}").click()
            expect(page.locator("#answer")).to_contain_text(f"({name})")
