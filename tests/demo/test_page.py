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
        "MEDIA_BYTES",
        "FACT_BYTES",
    ):
        page.get_by_label(f"At the cap: MAX_{name}").click()
        expect(status).to_contain_text("200 from", timeout=20_000)
        page.get_by_label(f"One past: MAX_{name}").click()
        if name == "RECALL_LIMIT":
            expect(status).to_contain_text("limit clamped to 1,000")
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
    submit(page, "A fact", "Hung.")
    expect(status).to_contain_text("timed out", timeout=20_000)


def test_it_asks_for_the_token_and_follows_a_change_of_limits(page, tmp_path):
    port, command = free_port(), demo(tmp_path / "memory.db", "--token", "s3cret")
    with running(command, port=port) as server:
        page.goto(server.url)
        submit(page, "The token", "s3cret")
        expect(page.locator("#fact-cap")).to_contain_text("1 MiB")
    with running(command, {"LIMITS_MAX_FACT_BYTES": "3 KiB"}, port=port):
        expect(page.locator("#MAX_FACT_BYTES")).to_contain_text("3 KiB", timeout=20_000)
        page.get_by_label("One past: MAX_FACT_BYTES").click()
        expect(page.locator("#answer")).to_contain_text("larger than 3 KiB")
