"""The page, in a real browser."""

import io
import re
import shutil
import subprocess
import sys

import numpy as np
import pytest
from PIL import Image
from playwright.sync_api import expect, sync_playwright

from aotpress.events import Event
from aotpress.store import open_store
from aotpress.ui import views
from aotpress.ui.press import Run
from aotpress.workflow import Result
from processes import TESTS, environment


@pytest.fixture(scope="module")
def browser():
    chromium = shutil.which("chromium") or shutil.which("chromium-browser")
    if not chromium:
        subprocess.run([sys.executable, "-m", "playwright", "install", "chromium"], check=True)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium)


@pytest.fixture
def url(tmp_path):
    variables = environment(PYTHONUNBUFFERED=1, CUDA_VISIBLE_DEVICES="")
    command = [sys.executable, TESTS.parent / "app.py"]
    with subprocess.Popen(command, cwd=tmp_path, env=variables, stdout=subprocess.PIPE, text=True) as app:
        try:
            yield next(match.group() for line in app.stdout if (match := re.search(r"http://127\S+", line)))
        finally:
            app.kill()


def test_one_click_publishes_even_if_the_tab_closes_and_the_next_one_skips(browser, url, tmp_path):
    page = browser.new_page()
    page.goto(url)
    expect(page.get_by_label("ddpm-cifar10")).to_be_checked(timeout=30_000)
    expect(page.get_by_role("checkbox", checked=True)).to_have_count(1)
    page.get_by_label("ddpm-cifar10").uncheck()
    page.get_by_label("tiny-flux", exact=True).check()
    page.get_by_role("button", name="Compile & publish").click()
    expect(page.get_by_role("log")).to_contain_text(re.compile(r"capture: [\d.]+ s"), timeout=120_000)
    expect(page.get_by_role("button", name="Compile & publish")).to_be_disabled()
    page.close()

    page = browser.new_page()
    page.goto(url)
    expect(page.locator(".verdict .published")).to_be_visible(timeout=400_000)
    expect(page.get_by_role("log")).to_contain_text("verified: maxdiff")
    pictures = page.locator(".sample img")
    expect(pictures).to_have_count(2)
    contents = (page.request.get(each.get_attribute("src")).body() for each in pictures.all())
    eager, compiled = (np.asarray(Image.open(io.BytesIO(content)), float) for content in contents)
    assert np.abs(eager - compiled).max() <= 1 < eager.std()
    assert len(list(tmp_path.glob("packages/tiny-flux/*/manifest.json"))) == 1

    page.get_by_label("ddpm-cifar10").uncheck()
    page.get_by_label("tiny-flux", exact=True).check()
    page.get_by_role("button", name="Compile & publish").click()
    expect(page.locator(".verdict .skipped")).to_be_visible(timeout=30_000)
    expect(page.get_by_role("log")).not_to_contain_text("compile")


def test_markup_shows_as_text():
    markup = "<img src=x>"
    run = Run([markup], [Event(markup, "start", markup)])
    verdict = views.verdict(Result(markup, "failed", markup), open_store("./packages"))
    for html in (views.log(run), views.progress(run), verdict):
        assert "<img" not in html
        assert "&lt;img src=x&gt;" in html
