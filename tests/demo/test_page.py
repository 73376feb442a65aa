import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

CHROMIUM = (
    shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
)
QUIET = [
    "--disable-gpu",
    "--disable-quic",
    "--disable-background-networking",
    "--disable-component-update",
]


@pytest.mark.skipif(CHROMIUM is None, reason="Chromium is not installed")
def test_the_page(server, tmp_path):
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=CHROMIUM, args=QUIET).new_page()
        errors, urls = [], []
        page.on("pageerror", lambda error: errors.append(error.message))
        page.on("request", lambda request: urls.append(request.url))
        page.goto(server.url)
        status, answer = page.get_by_role("status"), page.locator("#answer")

        page.get_by_label("A fact").fill("Alice maintains <b>Atlas</b>.")
        page.get_by_role("button", name="Remember").click()
        expect(status).to_have_text("200 from POST /remember")
        page.get_by_label("A query").fill("who maintains atlas?")
        page.keyboard.press("Enter")
        expect(answer).to_contain_text("Alice maintains <b>Atlas</b>.")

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
            expect(answer).to_contain_text("clamped" if name == "RECALL_LIMIT" else f"MAX_{name}")
            expect(page.locator(f"#MAX_{name} td").nth(3)).to_have_text("1")
        expect(page.locator("#budget")).to_contain_text("in use")
        page.screenshot(path=tmp_path / "page.png")
    assert not errors
    assert all(url.startswith(server.url) for url in urls)
