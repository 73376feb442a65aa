import re
import shutil
import subprocess
import sys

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
    page, errors, urls = browser.new_page(viewport={"width": 320, "height": 640}), [], []
    page.on("pageerror", lambda error: errors.append(error.message))
    page.on("request", lambda request: urls.append(request.url))
    page.goto(server.url)
    expect(page.locator("#health")).to_contain_text("It is up")
    yield page
    page.close()
    assert not errors
    assert all(url.startswith("http://127.0.0.1:") for url in urls)


def submit(page, label, text):
    page.get_by_label(label, exact=True).fill(text)
    page.keyboard.press("Enter")


def open_workspace(page, server, name, facts=0):
    passage = "\n".join(f"kumquat {number}" for number in range(facts))
    httpx.post(f"{server.url}/remember_extracted", json={"text": passage, "workspace": name})
    page.get_by_label("Workspace").fill(name)
    expect(page.locator("#listed")).to_contain_text(f"“{name}” has {facts} memories")


def stored(server, workspace):
    listing = {"workspace": workspace, "count": True}
    return httpx.post(f"{server.url}/list_memories", json=listing).json()["total"]


def totals(server):
    status = httpx.get(f"{server.url}/status").json()
    return status["facts"], status["sources"]


def named(page, name):
    return page.get_by_role("button", name=name, exact=True)


def test_remembering_and_recalling_in_a_workspace_that_the_address_keeps(page, server):
    items, listed = page.locator("#memories li"), page.locator("#listed")
    open_workspace(page, server, "trials of the page")
    for fact in ("Alice maintains <b>Atlas</b>.", "kumquat " + "é" * 17_000 + " the end"):
        submit(page, "A fact", fact)
        expect(items.first).to_contain_text(fact)
    expect(page.locator("#saved p")).to_have_text("Remembered in “trials of the page”.")
    page.locator("#saved").get_by_text("Raw answer").click()
    expect(page.locator("#saved pre")).to_contain_text('"new": true')
    page.reload()
    expect(listed).to_contain_text("“trials of the page” has 2 memories")
    submit(page, "A query", "kumquat")
    named(page, "Read").click()
    expect(items).to_contain_text([fact])
    submit(page, "A query", " ".join(f"w{number}" for number in range(99)))
    expect(listed).to_contain_text("were used (MAX_QUERY_TERMS)")
    submit(page, "A query", "atlas")
    expect(items).to_have_count(1)
    page.get_by_label("Workspace").fill("another")
    expect(listed).to_contain_text("Nothing in “another” matches.")
    expect(items).to_have_count(0)


@pytest.mark.parametrize("query", ["", "kumquat"])
def test_paging_both_ways_on_controls_that_stay_put_and_undoing(page, server, query):
    def place_of(name):
        return named(page, name).first.evaluate("one => one.getBoundingClientRect().top + scrollY")

    items, listed = page.locator("#memories li"), page.locator("#listed")
    open_workspace(page, server, name := f"fruit {query}".strip(), 35)
    submit(page, "A query", query)
    places = set()
    for control, number in (*(("Next page", n) for n in (2, 3, 4)), ("Previous page", 3)):
        expect(named(page, control)).to_be_enabled()
        named(page, control).click()
        expect(listed).to_contain_text(f"This is page {number}.")
        expect(items).to_have_count(5 if number == 4 else 10)
        places.add((place_of("Next page"), place_of("Previous page")))
    assert len(places) == 1
    named(page, "Forget").first.dblclick()
    expect(named(page, "Undo")).to_be_visible()
    assert stored(server, name) == 34
    named(page, "Recall").click()
    expect(listed).to_contain_text("This is page 1.")
    named(page, "Undo").dblclick()
    expect(listed).to_contain_text("Brought a memory back")
    for control, number in (
        ("Next page", 2),
        ("Next page", 3),
        ("Previous page", 2),
        ("Recall", 1),
    ):
        named(page, control).dblclick(delay=80)
        expect(listed).to_contain_text(f"This is page {number}.")
    page.get_by_label("A fact", exact=True).fill("One more.")
    named(page, "Remember").dblclick(delay=80)
    expect(page.locator("#saved")).to_contain_text("Remembered in")
    assert stored(server, name) == 36


def test_a_fact_whose_save_fails_is_kept_whatever_happens_next(page, server):
    unsaved, held = page.get_by_label("A fact that was not saved", exact=True), []
    open_workspace(page, server, "drafts")
    page.route("**/remember", lambda route, _request: held.append(route))
    for fact in ("The first.", "The second."):
        submit(page, "A fact", fact)
    page.get_by_label("A fact", exact=True).fill("The third is begun")
    submit(page, "A query", "unheard")
    expect(page.locator("#listed")).to_contain_text("Nothing in")
    held[0].abort()
    held[1].fulfill(status=502, body="<h1>Bad</h1>")
    expect(page.locator("#unsaved li")).to_contain_text(
        ["can't be reached", "A proxy answered 502"]
    )
    expect(page.get_by_label("A fact", exact=True)).to_have_value("The third is begun")
    page.unroute("**/remember")
    page.reload()
    expect(unsaved.last).to_have_value("The second.")
    expect(page.get_by_label("A fact", exact=True)).to_have_value("The third is begun")
    named(page, "Try again").first.dblclick()
    expect(page.locator("#memories")).to_contain_text("The first.")
    expect(unsaved).to_have_value("The second.")
    named(page, "Discard").dblclick()
    expect(unsaved).to_have_count(0)
    assert stored(server, "drafts") == 1


def test_trying_the_caps_with_large_text_on_a_narrow_screen_leaves_nothing_behind(page, server):
    page.add_style_tag(content="html { font-size: 200% }")
    open_workspace(page, server, "tries", 2)
    before = totals(server)
    names = (
        "RECALL_LIMIT METADATA_BYTES QUERY_CHARS FRAGMENTS FRAGMENT_BYTES MEDIA_BYTES FACT_BYTES"
    )
    for name in (f"MAX_{name}" for name in names.split()):
        outcome = page.locator(f"#tried-{name} p")
        page.get_by_label(f"At the cap: {name}").dblclick()
        expect(outcome).to_have_text("Admitted in “tries”.", timeout=20_000)
        page.get_by_label(f"One past: {name}").dblclick()
        expect(outcome).to_contain_text("lowered to 1,000" if "RECALL" in name else f"({name})")
    expect(page.locator("#MAX_FACT_BYTES td").nth(2)).to_have_text("1")
    expect(page.locator("#refusals")).to_contain_text("MAX_FACT_BYTES (1)")
    assert page.evaluate("document.documentElement.scrollWidth") <= 320
    assert totals(server) == before


def test_the_table_has_only_the_limits_that_the_service_uses(page):
    expect(page.locator("#limits tr").first).to_contain_text("MAX_FACT_BYTES")
    expect(page.locator("#limits")).not_to_contain_text("LLM_")
    page.get_by_label("Filter").fill("query terms")
    expect(page.locator("#limits tr:visible")).to_have_count(1)


def test_a_whole_load_run_shows_all_three_protections_and_leaves_nothing(page, server):
    before = totals(server)
    script = f"from benchmarks.load_demo import *; sys.exit(load_demo({server.url!r}))"
    run = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, check=False
    )
    assert run.returncode == 0, run.stdout + run.stderr
    expect(page.locator("#health")).to_contain_text("It has held.")
    expect(page.locator("#refusals")).to_contain_text("MAX_FACT_BYTES")
    for key in ("answered", "refused", "waiting"):
        expect(page.locator(f"#chart-{key}")).to_contain_text(re.compile("peak [1-9]"))
    expect(page.locator("#chart-memory")).to_contain_text(re.compile(r"MiB, of a ceiling of 1 GiB"))
    assert totals(server) == before
    expect(page.locator("#MAX_SERVICE_MEMORY")).to_contain_text("1 GiB")


def test_an_outage_is_a_gap_and_the_page_follows_a_new_service(page, tmp_path):
    def pieces():
        return page.locator("#chart-memory .line").get_attribute("d").count("M")

    notice, health = page.locator("#notice"), page.locator("#health")
    port, command = free_port(), demo(tmp_path / "memory.db", "--token", "s3cret")
    with running(command, port=port) as server:
        page.goto(server.url)
        submit(page, "The token", "guess")
        expect(notice).to_contain_text("That token is wrong")
        submit(page, "The token", "s3cret")
        expect(page.locator("#listed")).to_contain_text("has 0 memories")
        expect(page.locator("#chart-answered")).to_contain_text("Answered: 0 a second")
        expect(health).to_contain_text("It has held.")
        server.kill()
    expect(notice).to_contain_text("Check that it is running")
    expect(health).to_have_text("No: it is not answering.")
    expect(page.locator("figcaption")).to_contain_text([": –"] * 5)
    assert pieces() == 1
    odd = {"FACT": "1500", "MEDIA": "1001", "TOTAL_MEDIA": "2503"}
    with running(command, {f"LIMITS_MAX_{k}_BYTES": v for k, v in odd.items()}, port=port):
        expect(health).to_contain_text("But it has been down.", timeout=20_000)
        assert pieces() == 2
        expect(page.locator("#MAX_FACT_BYTES")).to_contain_text("1,500 bytes")
        for name in (f"MAX_{key}_BYTES" for key in odd):
            page.get_by_label(f"At the cap: {name}").click()
            expect(page.locator(f"#tried-{name}")).to_contain_text("Admitted")
            page.get_by_label(f"One past: {name}").click()
            expect(page.locator(f"#tried-{name}")).to_contain_text(f"({name})")


def test_a_link_comes_back_once_both_of_its_memories_have(page, server):
    def call(name, **arguments):
        return httpx.post(f"{server.url}/{name}", json=arguments | {"workspace": "links"}).json()

    first, second = (call("remember", fact=fact)["id"] for fact in ("a cause", "an effect"))
    call("relate", **{"from": first, "to": second, "relation": "supports"})
    page.get_by_label("Workspace").fill("links")
    expect(named(page, "Forget")).to_have_count(2)
    for control in ("Forget", "Undo"):
        for left in (1, 0):
            named(page, control).first.click()
            expect(named(page, control)).to_have_count(left)
    assert len(call("why", decision=first)["edges"]) == 1
