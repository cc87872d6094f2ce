import os
import re
import shutil
import signal
import urllib.error
import urllib.request
from contextlib import contextmanager

import psutil
import pytest
from support import ODD, error_of, read_rows, start

import chexds
from chexds.review.server import create_app

pytestmark = pytest.mark.slow
MARKUP = '<img src=x onerror="document.title=1">'


@pytest.fixture
def run(finished, tmp_path):
    """Beside its shards, which it has to find."""
    shutil.copytree(finished.parent / "shards", tmp_path / "shards/moved")
    copy = shutil.copytree(finished, tmp_path / "runs/run")
    header, *lines = (copy / "labels.csv").read_text().splitlines()
    quoted = '"' + MARKUP.replace('"', '""') + '"'
    lines = [f"{line},{quoted if number % 2 else 'b'}" for number, line in enumerate(lines)]
    (copy / "labels.csv").write_text("\n".join([f"{header},<i>ward", *lines]))
    return copy


@contextmanager
def reviewing(run):
    with start("review", run) as process:
        try:
            yield re.search(r"http://\S+", process.stdout.readline())[0], process
        finally:
            process.send_signal(signal.SIGINT)
        assert process.wait() == 0 and "Traceback" not in process.stdout.read()


def test_the_cases_are_the_runs_errors_and_can_be_filtered_and_sorted(run):
    client, results = create_app(run, None, False, "t").test_client(), chexds.Run(run)
    scores, labels, thresholds = results.predictions("val"), results.labels("val"), chexds.load(run).thresholds

    def cases(**query):
        return client.get("/t/val/cases", query_string=query).json["cases"]

    for column, name in enumerate(scores):
        wrong = (scores[name] >= (thresholds[name] or 0.5)) != (labels[name] == 1)
        assert {case["image"] for case in cases(finding=column)} == set(scores.index[wrong])
    highest = cases(kind="all", finding=0, order="highest", **{"by:sex": "F"})
    assert [case["image"] for case in highest] == list(
        scores.iloc[:, 0][labels["sex"] == "F"].sort_values(ascending=False, kind="stable").index
    )
    assert {case["outcome"] for case in cases(kind="alarms")} == {"false alarm"}
    assert [client.get(f"/t/{path}").status_code for path in ("train/cases", "val/999.png", "val/0/99.png")] == [
        404
    ] * 3


def test_other_shards_and_lost_shards_are_errors(run, shards, tmp_path):
    assert "are not the shards" in error_of("review", run, "--shards", shards)
    shutil.rmtree(tmp_path / "shards")
    assert "Name them with --shards" in error_of("review", run)


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs Chromium")
def test_the_page_in_a_browser(run, tmp_path):
    from playwright.sync_api import expect, sync_playwright

    with sync_playwright() as playwright:
        options = {"executable_path": shutil.which("chromium"), "env": {**os.environ, "HOME": str(tmp_path)}}
        page, errors = playwright.chromium.launch(**options).new_page(), []
        page.on("pageerror", lambda error: errors.append(error))
        with reviewing(run) as (address, process):
            assert {one.laddr.ip for one in psutil.Process(process.pid).net_connections()} == {"127.0.0.1"}
            for path in ("", "val/cases", "val/0.png", "marks.csv"):
                with pytest.raises(urllib.error.HTTPError, match="403"):
                    urllib.request.build_opener(urllib.request.ProxyHandler({})).open(
                        f"{address.rsplit('/', 2)[0]}/wrong/{path}"
                    )
            page.goto(address)
            expect(page.locator("[name=split]")).to_have_value("val")
            page.select_option("[name=kind]", "all")
            page.select_option("[name=finding]", label=ODD)
            page.select_option("[name='by:<i>ward']", MARKUP)
            expect(page.locator("#facts")).to_contain_text(MARKUP)
            expect(page.locator("#count")).to_have_text(
                f"1 to {(count := (chexds.Run(run).labels('val')['<i>ward'] == MARKUP).sum())} of {count}"
            )
            expect(page.locator("#finding")).to_have_text(ODD)
            expect(page.locator("#heatmap")).to_be_visible(timeout=60_000)
            assert page.evaluate("[image.naturalWidth, heatmap.naturalWidth]") == [32, 32]
            assert page.locator("b, i, img[src=x]").count() == 0 and page.title() == "chexds review"

            first = page.inner_text("#facts")
            page.keyboard.press("ArrowRight")
            assert (second := page.inner_text("#facts")) != first
            page.keyboard.press("+")
            assert page.evaluate("getComputedStyle(image).transform").startswith("matrix(1.5")
            page.keyboard.press("d")
            expect(page.locator("#marked")).to_have_text("1")
            page.set_viewport_size({"width": 390, "height": 800})
            assert page.evaluate("document.documentElement.scrollWidth") <= 390

        with reviewing(run) as (address, _):
            page.goto(address)
            page.select_option("[name=kind]", "marked")
            expect(page.locator("#count")).to_have_text("1 to 1 of 1")
            assert page.inner_text("#facts") == second
            with page.expect_download() as download:
                page.click("#export")
            [row] = read_rows(download.value.path())
            assert row["finding"] == f"'{ODD}" and row["image"] in second and row["split"] == "val"
            page.click("#doubt")
            expect(page.locator("#marked")).to_have_text("0")
        assert not errors
