"""The report page in the Chromium on PATH. Only `make test-browser` runs it."""

import shutil
import time

import pytest
from playwright.sync_api import expect, sync_playwright

from megatron_mpo.cli import main
from tests.support import reports
from tests.support.reports import CLOSING, MARKUP

SIZE = 100_000  # steps, and evaluated examples
OFFLINE = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]


@pytest.fixture(scope="module")
def report(checkpoint, tmp_path_factory):
    folder = tmp_path_factory.mktemp("report")
    reports.evaluate_pairs(folder, checkpoint())
    reports.repeat_examples(folder / "eval", SIZE)
    long = reports.write_run(folder / MARKUP / "long", steps=SIZE, lr=0.1, every_key=True)
    short = reports.write_run(folder / "short", steps=200, lr=0.2)
    main(["report", "--html", str(long), str(short), str(folder / "eval")])
    return long / "report.html"


@pytest.fixture(scope="module")
def browser(report):
    chromium = shutil.which("chromium")
    assert chromium, "This test needs chromium on PATH."
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=OFFLINE)


@pytest.fixture
def page(browser, report):
    """The report, which may fetch nothing, log nothing and open no dialog."""
    page, events = browser.new_page(offline=True), []
    page.on("request", lambda request: request.url.startswith(("file:", "data:")) or events.append(request.url))
    for kind in ("console", "pageerror", "dialog"):
        page.on(kind, lambda event: events.append(event))
    page.goto(report.as_uri())
    yield page
    page.close()
    assert events == []


def test_a_long_run_opens_quickly(page, report):
    began = time.perf_counter()
    page.reload()
    page.evaluate("new Promise(done => requestAnimationFrame(() => requestAnimationFrame(done)))")
    seconds = time.perf_counter() - began
    print(f"\n{report.stat().st_size / 1e6:.2f} MB, drawn in {seconds:.2f} s")
    assert report.stat().st_size < 2e6 and seconds < 5


def test_users_text_is_shown_as_it_was_written_beside_its_picture(page):
    assert MARKUP in page.title()
    expect(page.locator(".prompt").first).to_contain_text(CLOSING)
    expect(page.locator(".sides").first).to_contain_text(MARKUP)
    assert page.evaluate("[...document.images].map(image => image.naturalWidth)") == [64] * 6
    expect(token := page.locator(".text small").first).to_be_hidden()
    page.get_by_label("Show special tokens").press("Space")
    expect(token).to_be_visible()


def test_the_keyboard_reaches_every_part_and_reads_a_chart(page):
    for key in ("Tab", "Tab", "Enter", "Tab"):  # to the link to the curves, and on to the first of them
        page.keyboard.press(key)
    reading = page.locator(".plot:focus + output")
    expect(reading).to_contain_text("at step 100,000")
    page.keyboard.press("Home")
    expect(reading).to_contain_text("at step 1 (")
    page.keyboard.press("ArrowRight")
    expect(reading).not_to_contain_text("at step 1 (")
    for _ in range(60):
        page.keyboard.press("Tab")
        if page.locator("details:not([open]) > summary:focus").count():
            page.keyboard.press("Enter")
    expect(page.locator("details:not([open])")).to_have_count(0)


def test_the_pointer_reads_a_spike(page):
    (plot := page.locator("figure", has_text="grad_norm").locator(".plot")).scroll_into_view_if_needed()
    plot.hover(position={"x": reports.SPIKE * plot.bounding_box()["width"], "y": 5})
    expect(page.locator("output", has_text="777 at step 61,803")).to_be_visible()


@pytest.mark.parametrize("width", [320, 1280])
def test_nothing_is_wider_than_the_window(page, width):
    page.set_viewport_size({"width": width, "height": 700})
    page.evaluate("document.querySelectorAll('details').forEach(each => each.open = true)")
    assert page.evaluate("document.documentElement.scrollWidth") <= width


@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_text_has_the_contrast_that_wcag_asks_for(page, scheme):
    def luminance(selector, name):
        colour = page.locator(selector).first.evaluate(f"each => getComputedStyle(each).{name}")
        channels = [int(each) / 255 for each in colour[4:-1].split(",")]
        linear = [each / 12.92 if each <= 0.04045 else ((each + 0.055) / 1.055) ** 2.4 for each in channels]
        return sum(weight * each for weight, each in zip((0.2126, 0.7152, 0.0722), linear, strict=True)) + 0.05

    page.emulate_media(color_scheme=scheme)
    backgrounds = [luminance(each, "backgroundColor") for each in ("body", ".card")]
    assert (backgrounds[0] > 0.5) == (scheme == "light")
    for text in (luminance(each, "color") for each in ("h1", "a", ".note", ".text small", ".plot .x", ".c1")):
        assert all(max(text / each, each / text) >= 4.5 for each in backgrounds)
