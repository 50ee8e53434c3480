"""The report and the page of trends in a real browser."""

import json
import shutil

import pytest

from harness.comparison.history.history import History
from harness.model.records import Metric, RankResult
from harness.report.files import write_reports, write_whole
from harness.report.trends import render_trends
from tests.support.made_up_histories import write_night
from tests.support.made_up_runs import attempt, noisy, timed, write_run

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def browser():
    api = pytest.importorskip("playwright.sync_api")
    chromium = shutil.which("chromium") or shutil.which("google-chrome")
    if not chromium:
        pytest.skip("needs chromium on PATH: apt-get install chromium")
    # The browser's own background traffic has nowhere to go.
    offline = ["--host-resolver-rules=MAP * ~NOTFOUND", "--no-proxy-server"]
    with api.sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=offline)


@pytest.fixture
def open_page(browser):
    """Opens a file, and checks afterwards that it fetched nothing and raised nothing."""
    pages, surprises = [], []

    def open_page(path, **options):
        page = browser.new_page(**options)
        page.on(
            "request", lambda request: request.url == path.as_uri() or surprises.append(request)
        )
        page.on("console", surprises.append)
        page.on("pageerror", surprises.append)
        page.goto(path.as_uri())
        pages.append(page)
        return page

    yield open_page
    for page in pages:
        page.close()
    assert surprises == []


@pytest.fixture
def open_report(open_page, tmp_path):
    def open_report(run, **options):
        return open_page(*write_reports(run, ["html"], tmp_path / "report"), **options)

    return open_report


def visible_cases(page):
    return page.locator("#cases table[data-page] tbody tr:visible th").all_inner_texts()


def test_the_verdict_comes_first_and_a_failure_has_its_evidence(open_report, full_run):
    page = open_report(full_run)
    assert page.inner_text("body").startswith("FAILED\n\n1 new failure, 1 regression")
    page.get_by_role("link", name="HANG").click()
    failure = page.locator(":target")
    assert "rank 2 never entered all_gather #42" in failure.inner_text()
    assert "next_batch (zero.py:48)" in failure.inner_text()
    assert failure.locator(".timeline .track").count() == 4
    assert failure.locator(".timeline .bad").first.inner_text() == "rank 2 (node-a, GPU 1)"
    failure.get_by_text("Log of rank 2").click()
    assert "step 1999 of the invented log" in failure.inner_text()


def test_a_passing_case_shows_its_metrics_warnings_and_log(open_report, tmp_path):
    ranks = [RankResult(0, "a", log="evidence/rank0.log")]
    metrics = [Metric(0, "step", "s", 0.25), Metric(0, "loss", "", 1.5)]
    passed = attempt("a[n=1]", "s", metrics=metrics, rank_results=ranks, warnings=["no seed"])
    run = write_run(tmp_path / "run", [passed])
    (run.path / "evidence").mkdir()
    (run.path / ranks[0].log).write_text("<b>all is well</b>")
    page = open_report(run)
    assert "all is well" not in page.inner_text("body")
    page.get_by_role("link", name="250 ms").click()
    shown = page.inner_text(":target")
    assert all(text in shown for text in ("loss\t1.5", "no seed", "<b>all is well</b>"))


def test_six_stacks_fit_a_laptop(open_report, six_stacks):
    page = open_report(six_stacks, viewport={"width": 1100, "height": 800})
    table = page.locator("#cases .scroll").first
    assert table.evaluate("box => box.scrollWidth <= box.clientWidth")
    assert table.locator("td", has_text="slower").get_attribute("data-stack") == "torch-2.9.0"


def test_charts_draw_each_stack(open_report, full_run):
    page = open_report(full_run)
    sweep = page.locator("#bandwidth figure").first
    old, new = (sweep.locator(f".stack-{n} path.line").bounding_box() for n in (0, 1))
    assert new["height"] / old["height"] == pytest.approx(0.8, abs=0.03)
    steps = page.locator("#training figure", has_text="ranks=4: step time")
    assert [steps.locator(f".stack-{n} rect").count() for n in (0, 1)] == [6, 5]
    bar, label = (
        steps.locator(".stack-0 text", has_text="260 ms"),
        steps.get_by_text("stage=3 bf16", exact=True),
    )
    assert bar.bounding_box()["y"] == pytest.approx(label.bounding_box()["y"], abs=15)


def test_the_filter(open_report, full_run):
    page = open_report(full_run)
    page.fill("#filter", "ZERO[ranks=4 stage=3 -fp8")
    assert visible_cases(page) == ["zero[ranks=4,stage=3,precision=bf16]"]
    page.fill("#filter", "")
    page.check("#notable")
    assert len(visible_cases(page)) == 2
    assert page.inner_text("#count") == "2 of 15 cases"


def test_the_filter_reaches_rows_beyond_the_first_page(open_report, tmp_path):
    page = open_report(write_run(tmp_path, [attempt(f"a[n={n}]", "s") for n in range(150, 0, -1)]))
    assert len(visible_cases(page)) == 100
    page.fill("#filter", "n=14")
    assert visible_cases(page) == ["a[n=14]"]
    page.fill("#filter", "")
    page.click("#more")
    assert len(visible_cases(page)) == 150


def test_hostile_text_stays_text(open_report, hostile_run):
    # Without the page's own policy, which would hide a fault in escaping.
    page = open_report(hostile_run, bypass_csp=True)
    assert page.evaluate("window.owned") is None
    assert (page.locator("script").count(), page.locator("img").count()) == (1, 0)
    assert "<script>window.owned=1</script>" in page.inner_text(".message")
    assert page.locator("svg").count() == 2


@pytest.mark.parametrize("run", ["full_run", "hostile_run"])
def test_a_phone_needs_no_sideways_scrolling(open_report, request, run):
    page = open_report(request.getfixturevalue(run), viewport={"width": 360, "height": 700})
    assert page.evaluate("document.documentElement.scrollWidth") == 360


def test_the_heat_map(open_report, tmp_path):
    run = write_run(tmp_path, [], stacks=[{"name": "s"}])
    results = [("a", "b", True, 40.0), ("a", "c", True, 10.0), ("c", "b", False, None)]
    pairs = [dict(zip(("a", "b", "ok", "busbw"), result, strict=True)) for result in results]
    (tmp_path / "doctor.json").write_text(json.dumps({"suspect_nodes": ["c"], "pairs": pairs}))
    suspect = open_report(run).locator(".heat tr").last
    assert suspect.locator(".bad").inner_text() == "c"
    assert suspect.locator("td").all_inner_texts() == ["10", "fail", ""]


def test_the_trends_lead_from_a_change_to_its_chart(open_page, tmp_path, hostile):
    for night in range(20):
        attempts = timed("a[n=1]", "s", noisy(0.2 if night < 15 else 0.3, 1, night))
        attempts += timed(f"b[n={hostile}]", "s", noisy(1, 1, night))
        packages = {"tokenizers": "0.21" if night < 15 else hostile}
        write_night(tmp_path, night, attempts, node={"packages": packages}, name=f"<i>{night}'")
    path = write_whole(tmp_path / "history.html", render_trends(History([tmp_path])))
    page = open_page(path, bypass_csp=True, viewport={"width": 1100, "height": 900})
    assert page.inner_text("body").startswith("FAILED\n\n1 case slower in <i>19'")
    assert "tokenizers: 0.21 to " in page.inner_text(".differences")
    assert (page.evaluate("window.owned"), page.locator("img, i").count()) == (None, 0)

    page.get_by_role("link", name="a[n=1]").click()
    chart = page.locator(":target svg")
    box = chart.bounding_box()
    turn = chart.locator(".turn").bounding_box()
    assert (turn["x"] + turn["width"] / 2 - box["x"]) / box["width"] == pytest.approx(
        15.5 / 20, 0.01
    )
    chart.hover(position={"x": box["width"] - 2, "y": 10})
    assert page.inner_text("#pointer") == f"<i>19': {noisy(300, 1, 19)[0]:.0f} ms"
    page.check("#notable")
    assert page.inner_text("#count") == "1 of 2 trends"
    page.set_viewport_size({"width": 360, "height": 700})
    assert page.evaluate("document.documentElement.scrollWidth") == 360
