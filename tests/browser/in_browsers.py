"""The report page in the Chromium and the Firefox on PATH. Only `make test-browser` runs it."""

import json
import shutil
import time

import pytest
import yaml
from PIL import Image
from selenium import webdriver
from selenium.webdriver import ActionChains, Keys

from megatron_mpo.cli import main
from tests.support import reports, rows
from tests.support.ranks import on_ranks
from tests.support.reports import CLOSING, MARKUP

STEPS, PHONE, DESK = 5000, (390, 800), (1440, 900)
LONG_NAME = "qwen3_vl_8b-mpo-lr1e-6-beta0.1-seed1234"
OFFLINE = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]


def report(*folders):
    main(["report", "--html", *map(str, folders)])
    return folders[0] / "report.html"


@pytest.fixture(scope="module")
def folder(checkpoint, tmp_path_factory):
    """Two long runs, an evaluation of pairs, and one of answers whose data has moved."""
    folder = tmp_path_factory.mktemp("report")
    reports.evaluate_pairs(folder, checkpoint())
    reports.write_run(folder / LONG_NAME, steps=STEPS, lr=0.1, every_key=True)
    lines = rows.read_jsonl(reports.write_run(folder / MARKUP / "other", steps=STEPS, lr=0.2) / "metrics.jsonl")
    evaluations = [{"eval/step": 25 * n, "eval/loss": 2.0 if n == 100 else 0.35} for n in range(1, 201)]
    rows.write_jsonl(folder / MARKUP / "other/metrics.jsonl", [x for x in lines if "step" in x] + evaluations)

    (data := folder / "data").mkdir()
    Image.new("RGB", (1000, 1400), "white").save(data / "page.png")
    rows.write_jsonl(
        data / "qa.jsonl", [{"question": f"sum {n}", "image": "page.png", "answer": 70 + n} for n in range(4)]
    )
    flags = ["--pretrained-checkpoint", checkpoint(drift=0.1), "--reference-checkpoint", checkpoint(), "--on-policy"]
    flags += ["--valid-data-path", data / "qa.jsonl", "--rewards", "answer", "--max-new-tokens", 3]
    on_ranks(
        1, main, ["eval", *map(str, flags), "--max-pixels", "20000", "--output", str(answers := folder / "answers")]
    )
    lines = rows.read_jsonl(answers / "examples.jsonl")
    lines[0] |= {"generated/accuracy": 1.0, "generated/reward": 1.0}
    lines[1] |= {"generated/text": "", "reference/generated/text": "71 "}
    rows.write_jsonl(answers / "examples.jsonl", lines)
    data.rename(folder / "moved")
    config = answers / "run_config.yaml"
    config.write_text(config.read_text().replace(str(data), str(folder / "moved")))
    report(folder / LONG_NAME, folder / MARKUP / "other", folder / "eval", answers)
    return folder


@pytest.fixture(scope="module", params=["chromium", "firefox"])
def browser(request):
    is_chromium = request.param == "chromium"
    options = webdriver.ChromeOptions() if is_chromium else webdriver.FirefoxOptions()
    program = shutil.which(request.param) or shutil.which(f"{request.param}-esr")
    driver = shutil.which("chromedriver" if is_chromium else "geckodriver")
    assert program and driver, f"This test needs {request.param} and its driver on PATH."
    options.binary_location, options.enable_bidi = program, True
    for argument in ["--headless", *(["--no-sandbox", *OFFLINE] if is_chromium else [])]:
        options.add_argument(argument)
    service = (webdriver.ChromeService if is_chromium else webdriver.FirefoxService)(driver)
    with (webdriver.Chrome if is_chromium else webdriver.Firefox)(options=options, service=service) as browser:
        yield browser


class Page:
    def __init__(self, browser, file, size):
        self.browser, self.size, self.run = browser, size, browser.execute_script
        browser.get(file.as_uri())
        viewport = dict(zip(("width", "height"), size, strict=True))
        browser.browsing_context.set_viewport(context=browser.current_window_handle, viewport=viewport)

    def all(self, selector, within=None):
        return (within or self.browser).find_elements("css selector", selector)

    def texts(self, selector, within=None):
        return [each.text for each in self.all(selector, within)]

    def chart(self, title):
        return next(x for x in self.all(".chart") if self.texts("figcaption", x)[0].split(" (")[0] == title)

    def scroll_to(self, element):
        self.run("arguments[0].scrollIntoView({block: 'center'})", element)
        return element

    def is_in_view(self, element):
        box = self.run("return arguments[0].getBoundingClientRect().toJSON()", element)
        is_whole = self.run("return arguments[0].scrollWidth <= arguments[0].clientWidth + 1", element)
        return (
            is_whole and min(box["left"], box["top"], self.size[0] - box["right"], self.size[1] - box["bottom"]) >= -1
        )


@pytest.fixture(params=[PHONE, DESK], ids=["phone", "desk"])
def page(browser, folder, request):
    return Page(browser, folder / LONG_NAME / "report.html", request.param)


def logged(run, key, step):
    return next(x[key] for x in rows.read_jsonl(run / "metrics.jsonl") if x.get("step") == step)


def test_the_page_opens_with_each_verdict_its_weights_and_its_data(page, folder, checkpoint):
    assert page.is_in_view(page.all("#verdict strong")[0])
    *_, pairs, answers = page.texts("#verdict li")
    assert "No clear difference from chance" in pairs and "50.0% (95% interval 18.8% to 81.2%)" in pairs
    assert "No clear difference from the reference" in answers and "gain of +0.0 points (95% interval" in answers
    assert str(checkpoint(drift=0.1)) in answers and f"4 examples of {folder}/moved/qa.jsonl" in answers


def test_model_reference_and_gain_are_side_by_side_and_no_number_is_cut(page):
    row = page.all("#sources tbody")[0]
    assert page.texts("tr.first th", row) == ["generated/accuracy", "Model", "Reference", "Gain"]
    assert [page.is_in_view(cell) for cell in page.all("td", page.scroll_to(row))] == [True] * 3
    page.run("document.querySelectorAll('details').forEach(each => each.open = true)")
    assert page.run("return document.documentElement.scrollWidth") <= page.size[0]


@pytest.mark.parametrize("step", [500, 2501])
def test_any_step_is_read_for_all_runs_at_once(page, folder, step):
    page.scroll_to(page.all("#step")[0]).send_keys(str(step))
    chart = page.scroll_to(page.chart("loss"))
    for run, reading in zip((LONG_NAME, f"{MARKUP}/other"), page.texts("output", chart), strict=False):
        assert reading.startswith(f"{logged(folder / run, 'loss', step):.4g} at step {step:,}, local mean ")
    assert page.texts(".readings bdi", chart)[0] == f"{LONG_NAME}, training"
    assert all(map(page.is_in_view, page.all(".readings li", chart)))


def test_the_pointer_reads_the_step_under_it_at_any_height(page, folder):
    (plot,) = page.all(".plot", chart := page.scroll_to(page.chart("loss")))
    ActionChains(page.browser).move_to_element_with_offset(plot, 0, -60).perform()
    step = int(page.all("#step")[0].get_property("value"))
    assert abs(step - STEPS / 2) <= 2 * STEPS / plot.size["width"]
    assert [f"at step {step:,}," in each for each in page.texts("output", chart)[:2]] == [True, True]


def test_the_keyboard_reads_a_chart_in_view(page):
    (plot,) = page.all(".plot", chart := page.chart("grad_norm"))
    page.run("arguments[0].focus()", plot)
    for key, step in ((Keys.LEFT, "4,999"), (Keys.HOME, "1"), (Keys.RIGHT, "2")):
        ActionChains(page.browser).send_keys(key).perform()
        assert all(f"at step {step}," in x.text and page.is_in_view(x) for x in page.all("output", chart))


def test_each_dot_is_a_measured_value(page):
    page.scroll_to(page.all("#step")[0]).send_keys("2500")
    chart = page.chart("loss")
    assert page.texts("output", chart)[-1] == "2 at step 2,500"
    dots = page.all(".dot", chart)[-1].get_attribute("d").removesuffix("h0").split("h0")
    assert len(dots) == 200 and len({dot.split(",")[1] for dot in dots}) == 2


def test_the_wrong_answers_are_listed_with_the_expected_ones_and_where_they_are_now(page, folder):
    listed = page.all("#worst details")[-1]
    assert "3 of 4 prompts were answered wrongly" in page.texts("summary", listed)[0]
    assert page.texts(".chosen .text", listed) == ["71", "72", "73"]
    assert page.texts(".heading .origin", listed)[0] == f"{folder}/moved/qa.jsonl:2"
    first = page.all("li", listed)[0]
    assert page.texts(".empty", first) == ["(empty)"] and page.all(".side .space", first)[0].size["width"] > 2
    assert page.texts(".role", first) == ["user", "assistant"]


def test_a_picture_has_its_path_and_can_be_enlarged(page, folder):
    figure = page.scroll_to(page.all("#worst figure")[-1])
    assert figure.text == f"{folder}/moved/page.png"
    page.all("button", figure)[0].click()
    (large,) = page.all("dialog img")
    assert large.is_displayed() and large.size["height"] >= 1400
    ActionChains(page.browser).send_keys(Keys.ESCAPE).perform()
    assert not large.is_displayed()


def test_users_text_stays_text(page):
    assert MARKUP in page.browser.title and CLOSING in page.texts(".prompt")[0] and MARKUP in page.texts(".sides")[0]
    assert not (token := page.all(".text small")[0]).is_displayed()
    page.all("#tokens")[0].send_keys(Keys.SPACE)
    assert token.is_displayed()


def test_nine_runs_have_nine_colours_and_one_can_be_hidden(browser, tmp_path):
    page = Page(browser, report(*(reports.write_run(tmp_path / f"r{n}", steps=8, lr=n) for n in range(9))), PHONE)
    assert len({each.value_of_css_property("color") for each in page.all(".legend .swatch")}) == 9
    page.all("#run8")[0].send_keys(Keys.SPACE)
    shown = [each.value_of_css_property("display") != "none" for each in page.all("g", page.chart("grad_norm"))]
    assert shown == [True] * 8 + [False]


def test_a_flat_run_before_its_first_evaluation(browser, tmp_path):
    rows.write_jsonl(tmp_path / "metrics.jsonl", [{"step": n, "loss": 0.6931472 + n * 1e-8} for n in range(1, 9)])
    (tmp_path / "run_config.yaml").write_text(yaml.safe_dump({"dataset": {"valid_data_path": ["valid.jsonl"]}}))
    page = Page(browser, report(tmp_path), PHONE)
    assert page.texts("#verdict strong") == ["Not evaluated yet"] and "--valid-data-path" not in page.texts("main")[0]
    labels = page.texts(".y b")
    assert len(labels) == len(set(labels)) > 1


def test_a_long_run_opens_quickly(browser, tmp_path):
    file = report(reports.write_run(tmp_path / "long", steps=100_000, lr=0.1, every_key=True))
    began = time.perf_counter()
    Page(browser, file, DESK)
    print(f"\n{file.stat().st_size / 1e6:.1f} MB, opened in {(seconds := time.perf_counter() - began):.2f} s")
    values = len(json.loads((file.parent / "metrics.jsonl").read_text().partition("\n")[0])) * 100_000
    assert file.stat().st_size < 8 * values and seconds < 5


@pytest.mark.parametrize("scheme", ["light", "dark"])
@pytest.mark.parametrize("browser", ["chromium"], indirect=True)
def test_text_has_the_contrast_that_wcag_asks_for(browser, folder, scheme):
    def luminance(selector, name):
        colour = page.run(f"return getComputedStyle(arguments[0]).{name}", page.all(selector)[0])
        channels = [int(each) / 255 for each in colour[4:-1].split(",")]
        linear = [each / 12.92 if each <= 0.04045 else ((each + 0.055) / 1.055) ** 2.4 for each in channels]
        return sum(weight * each for weight, each in zip((0.2126, 0.7152, 0.0722), linear, strict=True)) + 0.05

    page = Page(browser, folder / LONG_NAME / "report.html", DESK)
    browser.execute_cdp_cmd(
        "Emulation.setEmulatedMedia", {"features": [{"name": "prefers-color-scheme", "value": scheme}]}
    )
    backgrounds = [luminance(each, "backgroundColor") for each in ("body", ".card")]
    assert (backgrounds[0] > 0.5) == (scheme == "light")
    for text in (luminance(each, "color") for each in ("h1", "a", ".note", ".text small", ".plot .x", ".c1")):
        assert all(max(text / each, each / text) >= 4.5 for each in backgrounds)
